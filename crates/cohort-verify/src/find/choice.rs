//! Finds the letter of the option that a text chooses.

use std::fmt;
use std::str::FromStr;

use super::label::{flatten, labels};
use super::markup::{self, Marked};
use super::{is_prose, remark, sentence};
use crate::math::LONGEST_ANSWER;

/// The capital letters that name options.
#[derive(Clone, Debug)]
pub struct Choices(String);

impl Default for Choices {
    fn default() -> Self {
        Self("ABCDE".into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidChoices(String);

impl fmt::Display for InvalidChoices {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{:?} is not a set of choices: give two or more different letters, as in ABCD or A-J",
            self.0
        )
    }
}

impl std::error::Error for InvalidChoices {}

impl FromStr for Choices {
    type Err = InvalidChoices;

    fn from_str(text: &str) -> Result<Self, InvalidChoices> {
        let mut letters: Vec<char> = text.to_ascii_uppercase().replace([',', ' '], "").chars().collect();
        if let [first @ 'A'..='Z', '-' | '–', last @ 'A'..='Z'] = letters[..] {
            letters = (first..=last).collect();
        }
        let is_new_letter =
            |(at, letter): (usize, &char)| letter.is_ascii_uppercase() && !letters[..at].contains(letter);
        if letters.len() < 2 || !letters.iter().enumerate().all(is_new_letter) {
            return Err(InvalidChoices(text.into()));
        }
        Ok(Self(letters.into_iter().collect()))
    }
}

/// For a `math` problem whose gold answer is an option, such as `\text{(C)}`: whether `answer` names it.
pub fn names_option(gold: &str, answer: &str) -> bool {
    let plain = flatten(gold);
    let letter = plain.trim_matches(['(', ')', ' ', ',', '.']);
    let is_capital = letter.len() == 1 && letter.bytes().all(|letter| letter.is_ascii_uppercase());
    // A bare R may be a radius.
    let is_option = gold != letter || answer.contains(&format!("({letter})"));
    is_capital
        && is_option
        && Choices(format!("ABCDEFGH{letter}")).only(answer).is_some_and(|named| letter.starts_with(named))
}

impl Choices {
    /// The letter that `statement` names, if it names just one.
    pub fn only(&self, statement: &str) -> Option<char> {
        match self.named(statement)[..] {
            [letter] => Some(letter),
            _ => None,
        }
    }

    /// The chosen letter, or all the letters of a hedge.
    pub fn chosen(&self, reply: &str) -> Option<String> {
        let prose = || sentence::plain(sentence::ending(reply));
        let letters = match markup::marked(reply) {
            Some(marked) if marked.text().len() > LONGEST_ANSWER => return None,
            Some(Marked::Delimited(text)) => {
                let text = sentence::plain(text);
                let in_prose = || self.in_prose(&text);
                let argued = is_prose(&text).then(in_prose).flatten();
                argued.or_else(|| some(self.named(&text))).or_else(in_prose)
            }
            // A box that holds the option's value may have its letter beside it.
            Some(Marked::Boxed(text)) => some(self.named(&text)).or_else(|| self.in_prose(&prose())),
            None => self.in_prose(&prose()),
        };
        Some(letters?.iter().map(char::to_string).collect::<Vec<_>>().join(", "))
    }

    fn in_prose(&self, text: &str) -> Option<Vec<char>> {
        let text = remark::without_closing(text).trim_end();
        let sentences = sentence::split(text);
        // If several lines open with a letter, they list the options and choose none.
        let listed_if_opening = |line: Option<&str>| {
            self.opening(line?).map(|_| distinct(text.lines().filter_map(|line| self.opening(line))))
        };
        self.announced(text)
            .or_else(|| self.affirmed(&sentences))
            .or_else(|| listed_if_opening(text.lines().next_back()))
            .or_else(|| self.concluded(sentences.last()?))
            .or_else(|| listed_if_opening(text.trim_start().lines().next()))
    }

    /// "The answer is B", unless the next line goes on to another option.
    fn announced(&self, text: &str) -> Option<Vec<char>> {
        let (statement, after) = sentence::announced(text)?;
        let next_option = after.lines().next().and_then(|line| self.opening(line));
        Some(distinct(some(self.named(statement))?.into_iter().chain(next_option)))
    }

    /// "B is correct".
    fn affirmed(&self, sentences: &[&str]) -> Option<Vec<char>> {
        let phrases = ["is correct", "is the correct", "is the answer"];
        let affirming =
            sentences.iter().filter(|sentence| phrases.iter().any(|phrase| sentence.contains(phrase)));
        some(distinct(affirming.flat_map(|sentence| self.named(sentence))))
    }

    /// "So we get (B)", "So the largest is B".
    fn concluded(&self, last_sentence: &str) -> Option<Vec<char>> {
        let clause = sentence::main_clause(last_sentence);
        some(self.named(clause)).or_else(|| {
            let predicate = flatten(sentence::trim(clause.rsplit_once(" is ")?.1));
            matches!(predicate.trim().as_bytes(), [b'A'..=b'Z']).then(|| some(self.named(&predicate)))?
        })
    }

    /// The letter of a line such as "(B) 12".
    fn opening(&self, line: &str) -> Option<char> {
        let first = labels(&flatten(line), &self.0).into_iter().next()?;
        (first.opens && first.marked).then_some(first.letter)
    }

    /// The different letters that a statement offers as the answer.
    fn named(&self, statement: &str) -> Vec<char> {
        let labels = labels(&flatten(statement), &self.0);
        let Some(first) = labels.iter().position(|label| label.marked || label.opens) else {
            return Vec::new();
        };
        // After "(B)" comes the option's own text, in which bare letters are points or variables.
        let counts =
            |at: usize| labels[at].marked || labels[at].joined || (at >= first && !labels[first].marked);
        distinct((0..labels.len()).filter(|&at| counts(at)).map(|at| labels[at].letter))
    }
}

fn some(letters: Vec<char>) -> Option<Vec<char>> {
    (!letters.is_empty()).then_some(letters)
}

fn distinct(letters: impl Iterator<Item = char>) -> Vec<char> {
    let mut letters: Vec<char> = letters.collect();
    letters.sort_unstable();
    letters.dedup();
    letters
}
