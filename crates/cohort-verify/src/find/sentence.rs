//! Sentences, clauses, and the phrases that announce an answer.

use super::tag::Tag;

/// Prose is searched in this many bytes at the end of a reply.
const WINDOW: usize = 8192;

const LONGEST_ASIDE: usize = 100;

const ALIGNMENTS: [&str; 5] = ["align", "aligned", "equation", "eqnarray", "gather"];
const SUBJECTS: [&str; 3] = ["answer", "option", "choice"];
const LINKS: [&str; 8] = ["is", "are", "would be", "will be", "should be", "must be", ":", "="];
const FILLERS: [&str; 6] = ["therefore", "thus", "then", "simply", "indeed", "clearly"];
/// "t" is the end of "isn't".
const DENIALS: [&str; 10] =
    ["not", "t", "cannot", "than", "never", "except", "eliminate", "eliminates", "eliminating", "check"];
pub const RETRACTIONS: [&str; 5] = ["wait", "actually", "correction", "mistake", "instead"];
const SIDE_CLAUSES: [&str; 8] =
    [" because ", " since ", " when ", " where ", ", which ", ", as ", ", not ", " and not "];

const OUTCOMES: [&str; 12] = [
    "means",
    "implies",
    "gives",
    "yields",
    "simplifies",
    "reduces",
    "equals",
    "equal",
    "results",
    "corresponds",
    "option",
    "choice",
];

pub fn has_digit(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_digit())
}

pub fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|letter: char| !letter.is_ascii_alphabetic()).filter(|word| !word.is_empty())
}

pub fn is_among(word: &str, listed: &[&str]) -> bool {
    listed.iter().any(|listed| word.eq_ignore_ascii_case(listed))
}

pub fn has_word(text: &str, listed: &[&str]) -> bool {
    words(text).any(|word| is_among(word, listed))
}

/// Whether what follows `lead` is denied, or only looked at: "cannot be", "rule out option".
pub fn denies(lead: &str) -> bool {
    let mut words = words(lead).rev().skip_while(|word| is_among(word, &["be", "equal", "option", "choice"]));
    match (words.next(), words.next()) {
        (Some("out"), Some(verb)) => verb.to_ascii_lowercase().starts_with("rul"),
        (word, _) => word.is_some_and(|word| is_among(word, &DENIALS)),
    }
}

/// The end of `text`, starting at a whole word.
pub fn ending(text: &str) -> &str {
    let text = text.trim_ascii_end();
    if text.len() <= WINDOW {
        return text;
    }
    text[text.ceil_char_boundary(text.len() - WINDOW)..]
        .split_once(char::is_whitespace)
        .map_or("", |(_, rest)| rest)
}

/// Drops Markdown emphasis, GSM8K's `<<2*3=6>>` notes, tags and special tokens, and sets formulas inline.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_display = false;
    while let Some(next) = rest.chars().next() {
        let until = |end: &str| Some(rest[..rest.floor_char_boundary(LONGEST_ASIDE)].find(end)? + end.len());
        let is_layout = || until("}").filter(|&end| has_word(&rest[..end], &ALIGNMENTS));
        let is_sign =
            |word| rest.strip_prefix(word).is_some_and(|next: &str| next.starts_with(char::is_numeric));
        let after_operand = plain.ends_with(|last: char| last.is_alphanumeric() || last == ')');
        let (length, replacement) = match rest.as_bytes() {
            [b'<', b'<', ..] => (until(">>"), ""),
            [b'<', b'|', ..] => (until("|>"), ""),
            [b'<' | b'[', ..] => match Tag::at_start_of(rest).filter(|tag| tag.is_markup(text)) {
                Some(tag) => (Some(tag.length), tag.in_prose()),
                None => (None, ""),
            },
            [b'*', b'*', b'0'..=b'9', ..] if after_operand => (Some(2), "^"),
            [b'*', b'*', ..] => (Some(2), ""),
            [b'`', ..] | [b'&', b'=', ..] | [b'&', b' ', b'=', ..] => (Some(1), ""),
            [b'\\', b'[', ..] => (Some(2), " $"),
            [b'\\', b']', ..] => (Some(2), "$ "),
            [b'$', b'$', ..] => {
                in_display = !in_display;
                (Some(2), if in_display { " $" } else { "$ " })
            }
            _ if rest.starts_with("\\begin{") || rest.starts_with("\\end{") => (is_layout(), " "),
            _ if is_sign("negative ") || is_sign("minus ") => (until(" "), "-"),
            _ if next == '—' => (Some(next.len_utf8()), " — "),
            _ => (None, ""),
        };
        match length {
            Some(_) => plain.push_str(replacement),
            // Chinese and Japanese put no spaces around a number.
            None if next >= '\u{3000}' => plain.extend([' ', next, ' ']),
            None => plain.push(next),
        }
        rest = &rest[length.unwrap_or(next.len_utf8())..];
    }
    plain
}

/// Without the punctuation and the formula delimiters around it.
pub fn trim(mut text: &str) -> &str {
    loop {
        let mut trimmed = text.trim().trim_start_matches([':', '"', '\'', '*', '_', '#']);
        trimmed = trimmed.trim_end_matches(['.', ',', ';', ':', '?', '"', '*', '_']);
        if !trimmed.contains('{') {
            trimmed = trimmed.trim_end_matches('}');
        }
        // An exclamation is likelier than a factorial, outside a formula.
        trimmed = trimmed.strip_suffix('!').filter(|_| !text.contains(['$', '\\'])).unwrap_or(trimmed);
        if trimmed.len() == text.len() {
            break;
        }
        text = trimmed;
    }
    let inside = |(open, close): (&str, &str)| {
        text.strip_prefix(open)?.strip_suffix(close).filter(|inside| !inside.contains(close))
    };
    [("$", "$"), ("\\(", "\\)")].into_iter().find_map(inside).map_or(text, str::trim)
}

/// The length of the first sentence or line. An "Or …" that follows belongs to it.
fn first_length(text: &str) -> usize {
    let end = |(at, mark): (usize, &str)| {
        let after = if mark == "\n" { &text[at + 1..] } else { text[at + 1..].trim_start_matches('$') };
        let numbers_item = at <= 2 && has_digit(&text[..at]) && after.starts_with(' ');
        let is_factorial =
            mark == "!" && after.trim_start_matches(' ').starts_with(|next: char| !next.is_uppercase());
        let stops =
            mark == "\n" || (after.starts_with(char::is_whitespace) && !numbers_item && !is_factorial);
        let goes_on =
            after.trim_start_matches(' ').get(..3).is_some_and(|next| is_among(next, &["or ", "or,"]));
        (stops && !goes_on).then_some(text.len() - after.len())
    };
    text.match_indices(['\n', '.', '?', '!']).find_map(end).unwrap_or(text.len())
}

/// The first sentence that says anything, and the text after it.
pub fn first(mut text: &str) -> Option<(&str, &str)> {
    while !text.is_empty() {
        let (sentence, rest) = text.split_at(first_length(text));
        if sentence.contains(char::is_alphanumeric) {
            return Some((sentence.trim(), rest));
        }
        text = rest;
    }
    None
}

pub fn split(text: &str) -> Vec<&str> {
    std::iter::successors(first(text), |(_, rest)| first(rest)).map(|(sentence, _)| sentence).collect()
}

/// Without a reason, condition or remark that follows the result.
pub fn main_clause(sentence: &str) -> &str {
    let is_side_clause = |&at: &usize| {
        let (main, side) = sentence.split_at(at);
        let has_verb = main.contains(" is ") || main.contains(" are ") || main.contains('=');
        let is_value = main.len() == 1 || main.ends_with([')', '$']) || has_digit(main);
        // "The remainder of 9 when halved is 1" has its result still to come.
        let is_subject = side.starts_with(" whe") && side.contains(" is ");
        // So have "…, which simplifies to 4" and "…, which is 4".
        let carries_on = side.contains(", so ")
            || (side.starts_with(", which") && (has_word(side, &OUTCOMES) || words(side).count() <= 2));
        (has_verb || (is_value && !is_subject)) && !carries_on
    };
    let cuts = SIDE_CLAUSES.iter().filter_map(|start| sentence.find(start));
    without_remark(cuts.filter(is_side_clause).min().map_or(sentence, |at| &sentence[..at]))
}

/// Without closing words in brackets after a number: "18 (9 eggs at $2)".
pub fn without_remark(sentence: &str) -> &str {
    let is_remark = |remark: &str| {
        trim(remark).ends_with(')')
            && !remark.contains('\\')
            && words(remark).any(|word| word.len() > 3)
            && !has_word(remark, &["or", "maybe", "option", "choice"])
    };
    sentence
        .rsplit_once(" (")
        .filter(|(main, remark)| has_digit(main) && is_remark(remark))
        .map_or(sentence, |(main, _)| main)
}

pub fn concludes(sentence: &str) -> bool {
    words(sentence).next().is_some_and(|word| is_among(word, &["so", "therefore", "thus", "hence"]))
}

/// What follows the last "the answer is" or "Answer:", and the text after that, unless it is taken back.
pub fn announced(text: &str) -> Option<(&str, &str)> {
    let lower = text.to_ascii_lowercase();
    let after_cue = |(at, subject): (usize, &str)| {
        let mut rest = lower[at + subject.len()..].trim_start_matches('s');
        // "Option: …" and "another choice is …" only list the options.
        if subject != "answer"
            && !words(&lower[..at])
                .next_back()
                .is_some_and(|word| is_among(word, &["correct", "right", "best", "final", "answer"]))
        {
            return None;
        }
        for aside in [" to the question", " to the problem", " to this question", " to this problem"] {
            rest = rest.strip_prefix(aside).unwrap_or(rest);
        }
        let is_heading = rest.starts_with('\n') && lower[..at].ends_with("final ");
        rest = rest.trim_start_matches([' ', '}', '"', '\'']);
        if !is_heading {
            rest = LINKS.iter().find_map(|link| after_word(rest, link))?;
        }
        rest = rest.trim_start_matches([' ', ',']);
        rest = FILLERS.iter().find_map(|filler| after_word(rest, filler)).unwrap_or(rest);
        Some(text.len() - rest.trim_start_matches([' ', ',', ':']).len())
    };
    let start =
        SUBJECTS.iter().filter_map(|subject| lower.rmatch_indices(subject).find_map(after_cue)).max()?;
    let (statement, after) = first(&text[start..])?;
    let concludes_anew =
        split(after).last().is_some_and(|last| concludes(last) && has_digit(last) && has_digit(statement));
    (!has_word(after, &RETRACTIONS) && !concludes_anew).then(|| (trim(main_clause(statement)), after))
}

fn after_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    text.strip_prefix(word).filter(|rest| word.len() == 1 || !rest.starts_with(char::is_alphabetic))
}
