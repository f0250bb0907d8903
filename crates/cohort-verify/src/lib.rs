//! Finds the final answer in a model's text and decides whether it is the gold one.
//!
//! `reply` sets thinking and tool calls aside. `find` picks one answer without seeing the gold, so naming several
//! never helps. `math` reads and compares answers. All work is bounded by counting, so a verdict is the same on every machine.

mod find;
mod math;
mod reply;

use serde::{Deserialize, Serialize};

use find::Choices;
pub use find::{InvalidChoices, last_answer_tags, last_box};
use math::Reading;
pub use reply::{CallSyntax, Reply, ReplyReader, THINK, TOOL_CALL, Tags, ToolCall, opened_thinking};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// One number, written out, in free text.
    Number,
    /// Any mathematical answer, in LaTeX or plain text.
    Math,
    /// The letter of one option.
    Choice,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Verdict {
    pub correct: bool,
    /// `None` when the completion states no final answer.
    pub extracted: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Verifier {
    kind: Kind,
    choices: Choices,
}

impl Verifier {
    /// Choices are A to E.
    pub fn new(kind: Kind) -> Self {
        Self { kind, choices: Choices::default() }
    }

    /// A verifier of choices among `letters`: `ABCD`, `a, b, c` or `A-J`.
    pub fn with_choices(letters: &str) -> Result<Self, InvalidChoices> {
        Ok(Self { kind: Kind::Choice, choices: letters.parse()? })
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// `gold` is as a data set has it: the bare answer, or a solution that ends in a box or a `####` line.
    pub fn judge(&self, gold: &str, completion: &str) -> Verdict {
        let extracted = self.extract(completion);
        let correct = extracted
            .as_ref()
            .is_some_and(|answer| self.gold(gold).is_some_and(|gold| self.accepts(&gold, answer)));
        Verdict { correct, extracted }
    }

    /// The final answer of a completion. A hedge comes back whole, as a list.
    pub fn extract(&self, completion: &str) -> Option<String> {
        let Reply { answer, .. } = ReplyReader { finds_calls: true, is_unfinished: false }.read(completion);
        let answer = find::statement(&answer);
        match self.kind {
            Kind::Choice => self.choices.chosen(&answer),
            kind => find::final_answer(&answer, kind),
        }
    }

    /// The answer inside a gold field, or `None` if it holds no answer of this kind.
    pub fn gold(&self, gold: &str) -> Option<String> {
        let answer = find::gold_answer(gold)?;
        match self.kind {
            Kind::Number => Reading::of(&answer).is_number().then_some(answer),
            // A worked solution with no box is no answer.
            Kind::Math => (!find::is_prose(&answer)).then_some(answer),
            Kind::Choice => self.choices.only(&answer).map(String::from),
        }
    }

    /// Whether a model could earn this `gold` by answering: not if it is a data structure, or equals nothing.
    pub fn can_match(&self, gold: &str) -> bool {
        self.gold(gold).is_some_and(|answer| {
            !find::is_record(gold) && !find::is_list_of_texts(&answer) && self.accepts(&answer, &answer)
        })
    }

    /// Whether two results of [`Self::extract`] are one answer, as in a majority vote.
    pub fn same(&self, a: &str, b: &str) -> bool {
        a == b || (self.accepts(a, b) && self.accepts(b, a))
    }

    fn accepts(&self, gold: &str, answer: &str) -> bool {
        match self.kind {
            Kind::Number => Reading::of(gold).accepts_number(answer),
            Kind::Math => Reading::of(gold).accepts(answer) || find::names_option(gold, answer),
            Kind::Choice => gold.eq_ignore_ascii_case(answer),
        }
    }
}
