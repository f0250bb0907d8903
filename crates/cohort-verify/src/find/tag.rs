//! Tags such as `<SOLUTION>…</SOLUTION>`, `[ANSWER]…[/ANSWER]` or `<|begin_of_box|>…<|end_of_box|>`, and which of
//! them hold the answer.

use std::collections::HashMap;
use std::ops::Range;

use super::{remark, sentence};

const LONGEST_TAG: usize = 100;
/// Words that name an answer, though also the working that leads to one, or what a tool returned.
const OUTCOMES: [&str; 12] = [
    "box",
    "verdict",
    "prediction",
    "solution",
    "result",
    "final",
    "output",
    "response",
    "conclusion",
    "choice",
    "option",
    "ans",
];
/// Tags that style text or comment on it.
const ASIDES: [&str; 14] =
    ["b", "i", "u", "em", "strong", "sup", "sub", "span", "li", "td", "unit", "units", "confidence", "step"];
/// Names of a thought, beside the `<think>` that `reply` has set aside.
const THOUGHTS: &[&str] = &["think", "thinking", "thought", "thoughts", "scratchpad"];
/// Names of the reasons for an answer.
const REASONS: &[&str] = &["reasoning", "reason", "explanation", "justification", "rationale", "analysis"];

pub struct Tag<'a> {
    name: &'a str,
    closes: bool,
    is_angled: bool,
    /// In bytes, with its brackets.
    pub length: usize,
}

/// A pair of tags.
struct Element<'a> {
    name: &'a str,
    inside: Range<usize>,
    /// With both tags.
    whole: Range<usize>,
    /// All the text after the closing tag.
    after: &'a str,
}

impl<'a> Tag<'a> {
    pub fn at_start_of(text: &'a str) -> Option<Self> {
        let is_angled = text.starts_with('<');
        let window = text[..text.floor_char_boundary(LONGEST_TAG)].strip_prefix(['<', '['])?;
        let end = window.find(['<', '>', '[', ']', '\n'])?;
        let inside = window[..=end].strip_suffix(if is_angled { '>' } else { ']' })?;
        let inside = inside.trim_matches('|');
        let after = |prefixes: &[&str]| prefixes.iter().find_map(|prefix| inside.strip_prefix(prefix));
        let closed = after(&["/", "end_of_", "end_"]);
        let label =
            closed.or_else(|| after(&["begin_of_", "start_of_", "begin_", "start_"])).unwrap_or(inside);
        let has_attributes = label.contains("=\"") || label.contains("='");
        let name = if has_attributes { label.split(' ').next()? } else { label.trim_end_matches('/') };
        let is_name = name.starts_with(char::is_alphabetic)
            && name.chars().all(|letter| letter.is_alphanumeric() || "_-: ".contains(letter));
        is_name.then_some(Self { name, closes: closed.is_some(), is_angled, length: end + 2 })
    }

    /// Unlike `0<x and y>1` or `[B]`, which nothing in `text` closes.
    pub fn is_markup(&self, text: &str) -> bool {
        let is_word = self.name.len() > 2 && !self.name.contains(' ');
        let closing = if self.is_angled { format!("</{}>", self.name) } else { format!("[/{}]", self.name) };
        self.closes || (self.is_angled && is_word) || text.contains(&closing)
    }

    /// What takes its place in plain text.
    pub fn in_prose(&self) -> &'static str {
        match self.name {
            "sup" if !self.closes => "^",
            "sub" if !self.closes => "_",
            "br" | "p" | "li" => "\n",
            "b" | "i" | "u" | "em" | "strong" | "span" | "sup" | "sub" => "",
            _ => " ",
        }
    }
}

impl Element<'_> {
    fn is_named(&self, words: &[&str]) -> bool {
        sentence::has_word(self.name, words)
    }

    /// `answer`, `final_answer`, `FinalAnswer`; but not `answer_explanation`.
    fn is_answer(&self) -> bool {
        self.name.to_ascii_lowercase().ends_with("answer")
    }

    /// Whether it holds a value or a short phrase, and no working.
    fn is_bare(&self, text: &str) -> bool {
        let inside = text[self.inside.clone()].trim();
        let is_word = |word: &&str| word.len() > 1 && word.chars().all(char::is_alphabetic);
        !inside.contains('\n') && inside.split_whitespace().filter(is_word).count() <= 4
    }

    /// Whether the text goes on to take it back, or to draw another conclusion.
    fn is_superseded(&self) -> bool {
        let after = sentence::plain(sentence::ending(self.after));
        let after = if remark::is_all(&after) { "" } else { remark::without_closing(&after) };
        let concludes = |last: &&str| sentence::concludes(last) && sentence::has_digit(last);
        sentence::has_word(after, &sentence::RETRACTIONS)
            || sentence::announced(after).is_some()
            || sentence::split(after).last().is_some_and(concludes)
    }
}

/// The inside of the last tags that hold the answer.
pub fn last_answer_tags(text: &str) -> Option<&str> {
    answer(text, false).map(|inside| &text[inside])
}

/// The less a tag's name says, the more its place and content must. Tags around the working mark nothing.
pub fn answer(text: &str, has_other_mark: bool) -> Option<Range<usize>> {
    let elements = elements(text);
    let is_filled = |element: &&Element| !text[element.inside.clone()].trim_start().is_empty();
    let named = || elements.iter().rfind(|element| element.is_answer());
    let outcome = || {
        let last = elements.iter().filter(is_filled).rfind(|element| element.is_named(&OUTCOMES))?;
        (last.is_bare(text) && !last.is_superseded()).then_some(last)
    };
    let closing = || {
        let last = elements.iter().filter(is_filled).rfind(|element| !element.is_named(&ASIDES))?;
        let is_end = remark::is_all(&sentence::plain(sentence::ending(last.after)));
        (!has_other_mark && last.is_bare(text) && is_end).then_some(last)
    };
    named().or_else(outcome).or_else(closing).map(|element| element.inside.clone())
}

/// What `text` says outside the tags that hold thoughts and reasons. `None` if it has no such tags.
pub fn outside_working(text: &str) -> Option<String> {
    let mut working = elements(text);
    working.retain(|element| element.is_named(THOUGHTS) || element.is_named(REASONS));
    working.sort_by_key(|element| element.whole.start);
    let mut outside = String::new();
    let mut end = 0;
    for Element { whole, .. } in &working {
        outside.push_str(&text[end..whole.start.max(end)]);
        outside.push('\n');
        end = end.max(whole.end);
    }
    (!working.is_empty()).then(|| outside + &text[end..])
}

/// Whether `text` opens a thought, and neither closes it nor gets to answer tags.
pub fn is_unfinished_thought(text: &str) -> bool {
    let opening = Tag::at_start_of(text.trim_start()).filter(|tag| !tag.closes);
    opening.is_some_and(|tag| sentence::is_among(tag.name, THOUGHTS))
        && !elements(text).iter().any(|element| element.is_named(THOUGHTS) || element.is_answer())
}

/// In the order in which they close.
fn elements(text: &str) -> Vec<Element<'_>> {
    let mut starts = HashMap::new();
    let mut elements = Vec::new();
    for (at, _) in text.match_indices(['<', '[']) {
        let Some(Tag { name, closes, length, .. }) = Tag::at_start_of(&text[at..]) else { continue };
        if !closes {
            starts.insert(name.to_ascii_lowercase(), at..at + length);
        } else if let Some(opening) = starts.remove(&name.to_ascii_lowercase()) {
            let end = at + length;
            elements.push(Element {
                name,
                inside: opening.end..at,
                whole: opening.start..end,
                after: &text[end..],
            });
        }
    }
    elements
}
