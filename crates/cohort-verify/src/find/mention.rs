//! Picks the result out of one sentence that mixes prose with numbers and formulas.

use std::ops::Range;

use super::sentence::{self, has_digit, has_word, is_among, words};
use crate::Kind;
use crate::math::{is_measure, is_operation, is_scale};

const OPERATORS: [char; 13] = ['!', '+', '-', '*', '/', '=', '^', '<', '>', '×', '÷', '−', '≈'];
/// A number after one of these was given in the question: "for the 2 shirts".
const GIVEN: [&str; 5] = ["the", "these", "those", "all", "per"];
const POSSESSIVES: [&str; 3] = ["his", "her", "their"];
const VERBS: [&str; 5] = ["is", "are", "was", "were", "be"];
const PREPOSITIONS: [&str; 7] = ["for", "in", "after", "of", "to", "with", "over"];
const CONNECTIVES: [&str; 7] = ["and", "or", "but", "so", "then", "total", "than"];
/// A number after one of these is only an operand.
const OPERATIONS: [&str; 8] =
    ["half of", "twice", "root of", "square of", "plus", "times", "divided by", "multiplied by"];

/// A number or formula, with the prose between it and the one before, and all that follows it.
struct Mention<'a> {
    lead: &'a str,
    text: &'a str,
    rest: &'a str,
    /// Nothing comes before it, and words follow: "72 clips in 2 months".
    opens: bool,
}

/// The last number or formula that the sentence asserts, with any alternatives that it offers.
pub fn conclusion(sentence: &str, kind: Kind) -> Option<String> {
    let mentions = mentions(sentence, kind);
    let closes = sentence::concludes(sentence) || sentence.contains(" so ");
    let is_aside =
        |at: usize| mentions[at].is_given() || (at > 0 && mentions[at].qualifies(&mentions[at - 1], closes));
    let mut asserted = (0..mentions.len()).rev().filter(|&at| !sentence::denies(mentions[at].lead));
    let last = asserted.clone().find(|&at| !is_aside(at)).or_else(|| asserted.next())?;

    let mut answer = mentions[last].in_full(kind)?;
    for pair in mentions[..=last].windows(2).rev() {
        let Some(joint) = pair[1].joint(&pair[0]) else { break };
        answer = format!("{}{joint}{answer}", result(pair[0].text, kind));
    }
    Some(answer)
}

impl Mention<'_> {
    fn follows(&self, listed: &[&str]) -> bool {
        words(self.lead).next_back().is_some_and(|word| is_among(word, listed))
    }

    fn is_given(&self) -> bool {
        (self.follows(&GIVEN) && !self.lead.ends_with(" is the "))
            || self.lead.ends_with("out of ")
            // "his 10-year-old son"
            || (self.follows(&POSSESSIVES) && self.text.contains('-'))
    }

    /// The second number in "2 * 13 = 26 inches in 13 years" or "So there are 144 ways to seat 7 people".
    fn qualifies(&self, earlier: &Self, sentence_closes: bool) -> bool {
        // What follows "The answer is" has lost its verb.
        let is_predicate =
            (earlier.follows(&VERBS) && (sentence_closes || !has_digit(self.text))) || earlier.opens;
        let starts_clause =
            has_word(self.lead, &VERBS) || has_word(self.lead, &CONNECTIVES) || self.lead.contains(',');
        (earlier.text.contains('=') || is_predicate)
            && !self.text.contains('=')
            && has_word(self.lead, &PREPOSITIONS)
            && self.lead.trim() != "to"
            && !starts_clause
    }

    /// With the following words that change or hedge it. `None` if they reject it.
    fn in_full(&self, kind: Kind) -> Option<String> {
        let result = result(self.text, kind);
        let rest = self.rest.trim_start();
        let lead = self.lead.trim_end();
        let is_operand =
            OPERATIONS.iter().any(|operation| lead.ends_with(operation)) && !self.text.contains('=');
        if has_word(rest, &["wrong", "incorrect"]) || rest.starts_with("is not") || is_operand {
            return None;
        }
        Some(match words(rest).next() {
            Some(word) if is_scale(word) || (is_operation(word) && rest.starts_with(word)) => {
                format!("{result} {word}")
            }
            Some(word) if word == "or" || rest.starts_with("and a half") => {
                format!("{result} {}", sentence::trim(rest))
            }
            _ => result.to_string(),
        })
    }

    /// How this continues a list, a range or a hedge that `earlier` is part of.
    fn joint(&self, earlier: &Self) -> Option<&'static str> {
        let between: Vec<&str> = words(self.lead).collect();
        let is_listed = match between[..] {
            ["and"] => true,
            // "2 hours and 30 minutes" is one amount.
            [unit] | [unit, "and"] if is_measure(unit) && !self.lead.contains([',', '=']) => {
                words(self.rest).next().is_some_and(|own| is_measure(own) && own != unit)
                    && !self.text.contains('=')
            }
            ["to"] => !has_word(earlier.lead, &["from", "add", "adding", "round", "rounding"]),
            // "Since 3^4 is 81, x = 4" lists nothing.
            [] => {
                earlier.text.trim_end_matches('$').ends_with(',')
                    && (earlier.text.contains('=') || !self.text.contains('='))
            }
            _ => false,
        };
        let is_hedge = between.len() <= 4 && has_word(self.lead, &["or", "maybe"]);
        if is_hedge { Some(" or ") } else { is_listed.then_some(", ") }
    }
}

/// A mention without its punctuation. Of a calculation, `number` wants only the outcome.
fn result(mention: &str, kind: Kind) -> &str {
    let mut text = sentence::trim(mention);
    if kind == Kind::Number && !["!=", "<=", ">="].iter().any(|sign| text.contains(sign)) {
        text = text.rsplit(['=', '≈']).next().unwrap_or(text);
        text = text.rsplit("\\approx").next().unwrap_or(text);
    }
    // A bracket of the prose: "(so 12)".
    while text.ends_with(')') && !text.ends_with("\\)") && !text.contains(['(', '[']) {
        text = &text[..text.len() - 1];
    }
    if !text.contains([')', ']']) {
        text = text.trim_start_matches('(');
    }
    // A label before a colon, or a noun after a hyphen: "Total:12", "3-mile".
    let is_word = |word: &str| word.len() > 2 && word.bytes().all(|letter| letter.is_ascii_alphabetic());
    text = text.split_once(':').filter(|(label, _)| is_word(label)).map_or(text, |(_, rest)| rest);
    text =
        text.split_once('-').filter(|(_, noun)| noun.split('-').all(is_word)).map_or(text, |(rest, _)| rest);
    sentence::trim(text)
}

fn mentions(sentence: &str, kind: Kind) -> Vec<Mention<'_>> {
    let wanted = |text: &str| {
        if kind == Kind::Number { has_digit(text) } else { text.contains(char::is_alphanumeric) }
    };
    let mut previous_end = 0;
    let mention = |Range { start, end }| {
        let lead = &sentence[std::mem::replace(&mut previous_end, end)..start];
        let text = &sentence[start..end];
        let rest = &sentence[end..];
        let opens = start == 0
            && words(rest).next().is_some_and(|word| !is_among(word, &PREPOSITIONS) && !word.ends_with("ed"));
        Mention { lead, text, rest, opens }
    };
    formulas(sentence).into_iter().filter(|range| wanted(&sentence[range.clone()])).map(mention).collect()
}

/// The stretches of the sentence that are not prose.
fn formulas(sentence: &str) -> Vec<Range<usize>> {
    let chunks = chunks(sentence);
    let text = |at: usize| chunks.get(at).map_or("", |chunk| &sentence[chunk.clone()]);
    let is_operator =
        |chunk: &str| !chunk.is_empty() && chunk.chars().all(|symbol| OPERATORS.contains(&symbol));
    let mut formulas: Vec<Range<usize>> = Vec::new();
    let mut continues = false;
    let mut open_brackets = 0;
    for (at, chunk) in chunks.iter().enumerate() {
        let previous = text(at.wrapping_sub(1));
        let own = text(at);
        let is_variable =
            sentence::trim(own).len() == 1 && (is_operator(previous) || is_operator(text(at + 1)));
        let is_option = own.starts_with('(') && own.get(2..3) == Some(")");
        // An operator only continues a formula: after a word, a dash is punctuation.
        let is_math = has_digit(own)
            || own.contains(['$', '\\', 'π', '√', '∞'])
            || is_variable
            || is_option
            || (continues && is_operator(own))
            || (own.len() <= 2 && own.starts_with('(') && is_operator(text(at + 1)));
        match formulas.last_mut() {
            Some(last) if is_math && continues => last.end = chunk.end,
            _ if is_math => {
                open_brackets = 0;
                formulas.push(chunk.clone());
            }
            _ => {}
        }
        open_brackets += own.matches(['(', '[']).count() as isize - own.matches([')', ']']).count() as isize;
        continues =
            is_math && (open_brackets > 0 || !own.trim_end_matches('$').ends_with([',', ':', ';', '.', '?']));
    }
    formulas
}

/// Splits at white space outside braces and matrices.
fn chunks(sentence: &str) -> Vec<Range<usize>> {
    let mut chunks = Vec::new();
    let mut start = 0;
    let mut depth = 0_usize;
    for (at, symbol) in sentence.char_indices().chain([(sentence.len(), ' ')]) {
        match symbol {
            '{' => depth += 1,
            '\\' if sentence[at..].starts_with("\\begin{") => depth += 1,
            '\\' if sentence[at..].starts_with("\\end{") => depth = depth.saturating_sub(1),
            '}' => depth = depth.saturating_sub(1),
            _ if symbol.is_whitespace() && (depth == 0 || at == sentence.len()) => {
                chunks.extend((start < at).then_some(start..at));
                start = at + symbol.len_utf8();
            }
            _ => {}
        }
    }
    chunks
}
