//! What the user is told about rows: those that were left out, and those that were not taken at face value.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use super::rows::Location;
use crate::error::{Error, Result, printable};

/// Each broken row has a cause of its own, so more than the first is named.
const BROKEN_ROWS_NAMED: usize = 10;

/// The rows that were left out. It displays as a line for the user.
#[derive(Clone, Debug, Default)]
pub struct Skipped {
    pub no_prompt: usize,
    pub no_answer: usize,
    pub too_long: usize,
    pub broken: usize,
    pub long_examples: usize,
    pub low_reward: usize,
    pub unwanted: usize,
    /// The first rows of each count, in the same order, and what is wrong with them.
    examples: [Vec<String>; 7],
}

impl Skipped {
    pub fn total(&self) -> usize {
        self.no_prompt
            + self.no_answer
            + self.too_long
            + self.broken
            + self.long_examples
            + self.low_reward
            + self.unwanted
    }

    pub(super) fn add_no_prompt(&mut self, location: &Location) {
        self.no_prompt += 1;
        self.examples[0].resize_with(1, || location.to_string());
    }

    pub(super) fn add_no_answer(&mut self, location: &Location, fault: &str) {
        self.no_answer += 1;
        self.examples[1].resize_with(1, || format!("{location}: {fault}"));
    }

    pub(super) fn add_too_long(&mut self, location: &Location, limit: usize) {
        self.too_long += 1;
        self.examples[2].resize_with(1, || format!("{location}; see rollout.max_prompt_tokens, now {limit}"));
    }

    pub(super) fn add_long_example(&mut self, location: &Location, limit: usize) {
        self.long_examples += 1;
        self.examples[4]
            .resize_with(1, || format!("{location}; see sft.max_tokens, now {limit}, and sft.too_long"));
    }

    pub(super) fn add_low_reward(&mut self, location: &Location) {
        self.low_reward += 1;
        self.examples[5].resize_with(1, || location.to_string());
    }

    pub(super) fn add_unwanted(&mut self, location: &Location) {
        self.unwanted += 1;
        self.examples[6].resize_with(1, || location.to_string());
    }

    /// Adds the `faults` among a file's `rows`, unless they are most of it.
    pub(super) fn add_broken(&mut self, faults: &[Error], rows: usize) -> Result<()> {
        if let Some(first) = faults.first() {
            refuse_mostly_broken(first, faults.len(), rows)?;
        }
        self.broken += faults.len();
        let room = BROKEN_ROWS_NAMED - self.examples[3].len();
        self.examples[3].extend(faults.iter().take(room).map(Error::to_string));
        Ok(())
    }
}

/// Then the fault lies with the file or the settings, and the rest is not the data that was meant.
pub(super) fn refuse_mostly_broken(first: &Error, broken: usize, rows: usize) -> Result<()> {
    match broken {
        _ if 2 * broken <= rows => Ok(()),
        1 => Err(Error::input(first)),
        _ => Err(Error::input(format!("{first}\n{broken} of {rows} rows are broken, too many to skip"))),
    }
}

impl Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let counts = [
            (self.no_prompt, "no prompt"),
            (self.no_answer, "no answer"),
            (self.too_long, "a prompt that is too long"),
            (self.broken, "a fault"),
            (self.long_examples, "too many tokens"),
            (self.low_reward, "less than sft.min_reward"),
            (self.unwanted, "a `label` of false"),
        ];
        let clauses = counts.iter().zip(&self.examples).filter(|((count, _), _)| *count > 0);
        let clauses = clauses.map(|((count, reason), examples)| {
            let rows = if *count == 1 { "row" } else { "rows" };
            let first = if *count == examples.len() { "" } else { "first: " };
            format!("{count} {rows} with {reason} ({first}{})", examples.join(";\n  "))
        });
        match clauses.collect::<Vec<_>>().join(", ").as_str() {
            "" => f.write_str("skipped no rows"),
            clauses => write!(f, "skipped {}", printable(clauses)),
        }
    }
}

/// Something about a row that is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Remark {
    StrayQuote,
    RowsInOneCell,
    Ragged,
    AmbiguousNumber,
    LostBackslash,
    LonePlaceholder,
    PrintedAnswer,
    SeveralAnswers,
    MapInText,
    MessagesInText,
    OptionsAdded,
    OptionsTidied,
    OptionsMissing,
    AnswerLettered,
    AnswerUnwrapped,
    NoAnswer,
    UserTwice,
    UnwantedLearnt,
    UnfinishedReply,
    Cut,
    ToolsUnseen,
}

impl Remark {
    fn text(self) -> &'static str {
        match self {
            Self::StrayQuote => {
                "warning: a double quote that does not enclose its cell is read as part of the text"
            }
            Self::RowsInOneCell => {
                "warning: a quoted cell holds what look like rows; is its quote a stray one?"
            }
            Self::Ragged => {
                "warning: a row has not as many cells as the header, so they may be in the wrong columns"
            }
            Self::AmbiguousNumber => {
                "warning: a spreadsheet may mean 1234 by `1.234`, or -3 by `(3)`, but such an answer is taken as \
                 it stands"
            }
            Self::LostBackslash => {
                "warning: a LaTeX command has lost its backslash to a control character; in JSON, write \
                 `\\\\boxed` and `\\\\frac` with two"
            }
            Self::LonePlaceholder => {
                "warning: a text begins with `<image>`, and its row has no image. The model reads the tag as text; \
                 remove it, and any row that needs its image"
            }
            Self::PrintedAnswer => {
                "warning: an answer looks like a value as Python prints it, such as `None` or `b'18'`, and is \
                 taken as it stands; store the bare answer, or an empty cell"
            }
            Self::SeveralAnswers => {
                "warning: an answer is a list of several, and a reply must give them all; if any one would do, \
                 store just one, or write a reward of your own"
            }
            Self::MapInText => "note: a map that is stored as text is read as a map",
            Self::MessagesInText => "note: chat messages that are stored as text are read as messages",
            Self::OptionsAdded => "note: the options are shown below the question",
            Self::OptionsTidied => {
                "note: options and their letters are shown once, and empty options not at all"
            }
            Self::OptionsMissing => {
                "warning: the answer must be a letter, but the prompt shows no options; store them as a list \
                 named `choices`, or show them in data.template"
            }
            Self::AnswerLettered => "note: the answer is read as the letter of its option",
            Self::AnswerUnwrapped => "note: an answer that is a list of one is read as its item",
            Self::UserTwice => "warning: the user has two messages in a row; is an assistant's turn missing?",
            Self::UnwantedLearnt => {
                "warning: a reply with a `weight` of 0 is learnt too; set sft.loss_on=replies"
            }
            Self::UnfinishedReply => {
                "warning: a reply was cut off at its token limit, and the model learns to stop there; remove the rows \
                 whose `finish` is `length`"
            }
            Self::Cut => {
                "warning: an example is cut at sft.max_tokens, so its end is not learnt; raise that, or set \
                 sft.too_long=skip"
            }
            Self::ToolsUnseen => {
                "warning: a row's `tools` and `chat_template_kwargs` count in the loss, but are not in the prompt \
                 that accuracy and rewards are measured on"
            }
            Self::NoAnswer => "note: rows with no answer are kept, since no built-in check needs one",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Remarks {
    /// How many rows each is about, and the first of them.
    of_rows: BTreeMap<Remark, (usize, Location)>,
    of_files: Vec<String>,
}

impl Remarks {
    pub(super) fn add(&mut self, remark: Remark, location: &Location) {
        self.of_rows.entry(remark).or_insert_with(|| (0, location.clone())).0 += 1;
    }

    pub(super) fn add_line(&mut self, line: String) {
        self.of_files.push(line);
    }

    pub(super) fn append(&mut self, other: Self) {
        for (remark, (count, location)) in other.of_rows {
            self.of_rows.entry(remark).or_insert((0, location)).0 += count;
        }
        self.of_files.extend(other.of_files);
    }

    /// Notes and warnings for the user.
    pub fn lines(&self) -> Vec<String> {
        let of_rows = self.of_rows.iter().map(|(remark, (count, location))| match count {
            1 => format!("{} ({location})", remark.text()),
            _ => format!("{} ({count} rows, first: {location})", remark.text()),
        });
        of_rows.chain(self.of_files.iter().cloned()).map(|line| printable(&line)).collect()
    }
}
