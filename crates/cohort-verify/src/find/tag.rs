//! Tags such as `<SOLUTION>…</SOLUTION>` or `[ANSWER]…[/ANSWER]`, and which of them hold the answer.

use std::collections::HashMap;
use std::ops::Range;

use super::{remark, sentence};

const LONGEST_TAG: usize = 100;
/// Words that name an answer, though also the working that leads to one, or what a tool returned.
const OUTCOMES: [&str; 9] =
    ["solution", "result", "final", "output", "response", "conclusion", "choice", "option", "ans"];
/// Tags that style text or comment on it.
const ASIDES: [&str; 14] =
    ["b", "i", "u", "em", "strong", "sup", "sub", "span", "li", "td", "unit", "units", "confidence", "step"];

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
    /// All the text after the closing tag.
    after: &'a str,
}

impl<'a> Tag<'a> {
    pub fn at_start_of(text: &'a str) -> Option<Self> {
        let is_angled = text.starts_with('<');
        let window = text[..text.floor_char_boundary(LONGEST_TAG)].strip_prefix(['<', '['])?;
        let end = window.find(['<', '>', '[', ']', '\n'])?;
        let inside = window[..=end].strip_suffix(if is_angled { '>' } else { ']' })?;
        let label = inside.trim_start_matches('/');
        let has_attributes = label.contains("=\"") || label.contains("='");
        let name = if has_attributes { label.split(' ').next()? } else { label.trim_end_matches('/') };
        let is_name = name.starts_with(char::is_alphabetic)
            && name.chars().all(|letter| letter.is_alphanumeric() || "_-: ".contains(letter));
        is_name.then_some(Self { name, closes: inside.starts_with('/'), is_angled, length: end + 2 })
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

/// In the order in which they close.
fn elements(text: &str) -> Vec<Element<'_>> {
    let mut starts = HashMap::new();
    let mut elements = Vec::new();
    for (at, _) in text.match_indices(['<', '[']) {
        let Some(Tag { name, closes, length, .. }) = Tag::at_start_of(&text[at..]) else { continue };
        if !closes {
            starts.insert(name.to_ascii_lowercase(), at + length);
        } else if let Some(start) = starts.remove(&name.to_ascii_lowercase()) {
            elements.push(Element { name, inside: start..at, after: &text[at + length..] });
        }
    }
    elements
}
