//! How a file's gold answers name an option. One row seldom tells, so the whole file decides.

use super::choices::{Choice, after_letter, bare_label, letter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    /// Its letter, or whatever the file calls it.
    Label,
    Text,
    From0,
    From1,
}

impl Notation {
    /// Of the option that `gold` names.
    pub(super) fn position(self, gold: &str, choices: &[Choice]) -> Option<usize> {
        let index = |first: usize| gold.trim_end_matches(".0").parse::<usize>().ok()?.checked_sub(first);
        let only = |is_it: &dyn Fn(usize, &Choice) -> bool| {
            let mut found = (0..choices.len()).filter(|&at| is_it(at, &choices[at]));
            found.next().filter(|_| found.next().is_none())
        };
        let is_gold = |label: &str| bare_label(label).eq_ignore_ascii_case(bare_label(gold));
        let position = match self {
            Self::Label => only(&|_, choice| choice.label.as_deref().is_some_and(is_gold)).or_else(|| {
                only(&|at, choice| is_gold(letter(at)) || after_letter(at, gold) == Some(choice.text.trim()))
            }),
            Self::Text => only(&|_, choice| choice.text.trim() == gold)
                .or_else(|| only(&|_, choice| choice.text.trim().to_lowercase() == gold.to_lowercase())),
            Self::From0 => index(0),
            Self::From1 => index(1),
        };
        position.filter(|&at| at < choices.len())
    }

    pub(super) fn is_index(self) -> bool {
        matches!(self, Self::From0 | Self::From1)
    }

    fn meaning(self) -> &'static str {
        match self {
            Self::Label => "an option's label (label)",
            Self::Text => "an option's text (text)",
            Self::From0 => "a position that counts from 0 (from_0)",
            Self::From1 => "a position that counts from 1 (from_1)",
        }
    }
}

/// What each notation makes of the answers of a file.
pub(super) struct Survey {
    /// The likeliest first.
    notations: [Notation; 4],
    positions: Vec<[Option<u8>; 4]>,
}

impl Survey {
    /// `indexes_are_likely` prefers a position to an option's text, where an answer could be either.
    pub fn new(indexes_are_likely: bool, is_numbered_from_1: bool) -> Self {
        use Notation::{From0, From1, Label, Text};
        let [likely, other] = if is_numbered_from_1 { [From1, From0] } else { [From0, From1] };
        let notations =
            if indexes_are_likely { [Label, likely, other, Text] } else { [Label, Text, likely, other] };
        Self { notations, positions: Vec::new() }
    }

    pub fn add(&mut self, gold: &str, choices: &[Choice]) {
        self.positions
            .push(self.notations.map(|notation| notation.position(gold, choices).map(|at| at as u8)));
    }

    /// The notation that explains most answers, and what to tell the user if another explains as many differently.
    pub fn verdict(&self) -> (Notation, Option<String>) {
        let explained = |k: usize| self.positions.iter().filter(|row| row[k].is_some()).count();
        let best = (0..self.notations.len()).rev().max_by_key(|&k| explained(k)).unwrap_or_default();
        let notation = self.notations[best];
        if notation == Notation::Label || 2 * explained(best) <= self.positions.len() {
            return (Notation::Label, None);
        }
        let is_rival = |&k: &usize| {
            explained(k) == explained(best) && self.positions.iter().any(|row| row[k] != row[best])
        };
        let doubt = (0..self.notations.len()).find(is_rival).map(|rival| {
            format!(
                "each answer is read as {}, but could be {}; say which with data.choice_answer",
                notation.meaning(),
                self.notations[rival].meaning()
            )
        });
        (notation, doubt)
    }
}
