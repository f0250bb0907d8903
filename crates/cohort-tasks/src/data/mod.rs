//! Data sets: files become rows, rows become tasks, and tasks that cannot be used are skipped and counted.

mod answer;
mod arrow;
mod batches;
mod choices;
mod columns;
mod conversation;
mod demonstrations;
mod examples;
mod games;
mod json;
mod layout;
mod literal;
mod media;
mod names;
mod notation;
mod orders;
mod parallel;
mod parquet;
mod prepare;
mod records;
mod remarks;
mod rows;
mod saved;
mod shape;
mod slips;
mod source;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::countdown::puzzles;
use crate::episode::{Prompt, Task};
use crate::error::{Error, Result};
use crate::example::Demonstration;
use crate::hash::stable_hash;
use crate::text::PromptTemplate;
use batches::{ReadRow, UnreadRow, batches};
pub use columns::Columns;
use demonstrations::{Plan, Read};
pub use examples::{Encoding, Examples};
pub use games::Games;
use layout::Layout;
pub use media::refuse_media;
pub use notation::Notation;
use parallel::in_parallel;
pub use prepare::Prepared;
pub use remarks::{Remarks, Skipped};
pub(crate) use rows::shortest_float;
use rows::{Location, Rows};
pub use shape::ExampleOptions;
pub use source::{Source, Split};

/// What a task takes beside its text, at the most: itself, its location, the allocator's rounding, and its entries
/// in the lists that load, measure and shuffle it.
const TASK_OVERHEAD_BYTES: usize = size_of::<Task>() + 240;
const MESSAGE_OVERHEAD_BYTES: usize = 300;

/// The rules by which rows become tasks. A checkpoint has the checksum of its tasks and a position among them, so a
/// run keeps the rules that it began with. A change to the tasks of any file that could be read needs a new variant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reading {
    /// That of a checkpoint which names none.
    #[default]
    First,
    /// Options in all layouts, answers as letters, lists and maps in text, stray quotes, rows with no answer.
    Second,
    /// The same tasks, but a file with images, video or audio is refused.
    Third,
}

impl Reading {
    pub const LATEST: Self = Self::Third;

    /// Supervised examples came with the second reading, and have never been read by the first.
    pub fn for_examples(self) -> Self {
        self.max(Self::Second)
    }
}

/// How the built-in checks will take the answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checked {
    Not,
    AsValues,
    AsLetters,
}

/// The settings that decide how rows become tasks.
#[derive(Clone, Debug)]
pub struct DataOptions {
    pub prompt: Option<String>,
    pub answer: Option<String>,
    pub template: Option<String>,
    /// Read only this many rows.
    pub limit: Option<usize>,
    /// Whether a row may lack a prompt, as it may when an environment or an agent writes them.
    pub prompt_is_optional: bool,
    pub checked: Checked,
    /// How answers name an option. `None`: as each file shows.
    pub notation: Option<Notation>,
    pub reading: Reading,
    /// Set if rows are also read as what supervised steps learn.
    pub examples: Option<ExampleOptions>,
    /// How many may work on the rows. `None`: one for each core.
    pub threads: Option<usize>,
}

impl Default for DataOptions {
    fn default() -> Self {
        Self {
            prompt: None,
            answer: None,
            template: None,
            limit: None,
            prompt_is_optional: false,
            checked: Checked::Not,
            notation: None,
            reading: Reading::LATEST,
            examples: None,
            threads: None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Dataset {
    pub tasks: Vec<Task>,
    pub skipped: Skipped,
    pub remarks: Remarks,
    /// The first file's columns, for messages.
    pub columns: Vec<String>,
    /// The most options that a question has.
    pub most_options: usize,
    /// The memory that loading and holding it takes. What is split off stays counted here.
    pub bytes: usize,
    /// By `Task::index`. Empty unless it was read for examples.
    demonstrations: BTreeMap<usize, Demonstration>,
    /// Where each row was read, by `Task::index`.
    locations: Arc<Vec<Location>>,
    /// `None` until something is read.
    reading: Option<Reading>,
    threads: Option<usize>,
}

impl Dataset {
    pub fn load(source: &Source, options: &DataOptions) -> Result<Self> {
        let mut dataset = Self::default();
        dataset.append(source, options).map(|_| dataset)
    }

    /// Reads `source` after the rows that it has. Returns the values of `Task::index` that went to it.
    pub fn append(&mut self, source: &Source, options: &DataOptions) -> Result<Range<usize>> {
        let template =
            options.template.as_deref().map(|text| PromptTemplate::new("data.template", text)).transpose()?;
        if template.as_ref().is_some_and(|template| template.variables.is_empty()) {
            return Err(Error::input(
                "data.template names no column, so every prompt would be the same; write a column as {{ question }}",
            ));
        }
        let limit = options.limit.unwrap_or(usize::MAX);
        let first = self.locations.len();
        self.reading = Some(options.reading);
        self.threads = options.threads;
        match source {
            Source::Arithmetic(split) => {
                self.extend(Rows::arithmetic(*split, limit)?, options, template.as_ref())?
            }
            Source::Seeds(split) => self.extend(Rows::seeds(*split, limit)?, options, template.as_ref())?,
            Source::Orders(split) => {
                let rows = Rows::made("builtin:orders", orders::rows(*split).take(limit))?;
                self.extend(rows, options, template.as_ref())?
            }
            Source::Countdown(size, split) => {
                let rows = Rows::made(&source.to_string(), puzzles::rows(*size, *split).take(limit))?;
                self.extend(rows, options, template.as_ref())?
            }
            Source::Games(games) => self.extend(games.rows(limit)?, options, template.as_ref())?,
            Source::Files(paths) => {
                let expected = names::expected_names(options, template.as_ref());
                for path in paths {
                    let wanted = limit - (self.locations.len() - first);
                    if wanted > 0 {
                        let rows = Rows::read(path, wanted, &expected, options)?;
                        self.extend(rows, options, template.as_ref())?;
                    }
                }
            }
        }
        if self.locations.len() == first {
            return Err(Error::input(format!("{source} has no rows")));
        }
        Ok(first..self.locations.len())
    }

    /// Removes about `share` of the tasks and returns them. The prompts alone decide which, so no seed or
    /// row order moves a task across, and a repeated prompt is never on both sides.
    pub fn split_off(&mut self, share: f64) -> Result<Self> {
        let mut counts = BTreeMap::new();
        for task in &self.tasks {
            *counts.entry(fingerprint(task)).or_insert(0) += 1;
        }
        // The last prompt always stays, so that something is left to train on.
        counts.pop_last();
        let wanted = ((self.tasks.len() as f64 * share).round() as usize).max(1);
        let mut taken = 0;
        let mut boundary = None;
        for (key, count) in counts {
            if taken < wanted {
                (taken, boundary) = (taken + count, Some(key));
            }
        }
        let boundary = boundary.ok_or_else(|| {
            Error::input("data.holdout needs at least two different prompts; add rows, or set data.test")
        })?;
        let tasks: Vec<Task> = self.tasks.extract_if(.., |task| fingerprint(task) <= boundary).collect();
        Ok(Self {
            demonstrations: tasks
                .iter()
                .filter_map(|task| self.demonstrations.remove_entry(&task.index))
                .collect(),
            tasks,
            locations: Arc::clone(&self.locations),
            columns: self.columns.clone(),
            most_options: self.most_options,
            reading: self.reading,
            threads: self.threads,
            ..Self::default()
        })
    }

    /// Leaves out each row that `other` has too, or whose question it asks. It may have read them in another way.
    pub fn leave_out(&mut self, other: &Self) {
        let marks = |task: &Task| {
            let question = match &task.prompt {
                Prompt::Text(text) => Some(text),
                Prompt::Messages(messages) => messages.last().map(|last| &last.content),
            };
            let question =
                question.filter(|text| !text.is_empty()).map(|text| stable_hash(text.trim().as_bytes()));
            question.into_iter().chain([stable_hash(json!(task.columns).to_string().as_bytes())])
        };
        let taken = BTreeSet::from_iter(other.tasks.iter().flat_map(marks));
        for task in self.tasks.extract_if(.., |task| marks(task).any(|mark| taken.contains(&mark))) {
            self.demonstrations.remove(&task.index);
        }
    }

    pub fn has_examples(&self) -> bool {
        !self.demonstrations.is_empty()
    }

    fn extend(
        &mut self,
        mut rows: Rows,
        options: &DataOptions,
        template: Option<&PromptTemplate>,
    ) -> Result<()> {
        if rows.len() == 0 {
            return Ok(());
        }
        rows.refuse_if_mostly_broken()?;
        let detect = |examples| Plan::detect(&mut rows, options, examples, template);
        if let Some(plan) = options.examples.as_ref().map(detect).transpose()?.flatten() {
            let mut reader = plan.reader(&mut rows)?;
            self.most_options = self.most_options.max(reader.most_options());
            // An example may go on from the row before it, so they are read in order.
            return self.add_rows(rows, |batch| {
                let read =
                    |row: UnreadRow| row.read(|index, row, mut remark| reader.read(index, row, &mut remark));
                batch.into_iter().map(read).collect()
            });
        }
        let layout = Layout::detect(&mut rows, options, template)?;
        self.most_options = self.most_options.max(layout.most_options);
        let read = |(): &mut (), row: UnreadRow| {
            row.read(|index, row, mut remark| {
                Ok(layout.task(index, row, &mut remark)?.map_or(Read::NoPrompt, Read::Task))
            })
        };
        self.add_rows(rows, |batch| in_parallel(batch, options.threads, || (), read))
    }

    fn add_rows(&mut self, mut rows: Rows, read: impl FnMut(Vec<UnreadRow>) -> Vec<ReadRow>) -> Result<()> {
        let count = rows.len();
        let locations = Arc::make_mut(&mut self.locations);
        let mut faults = Vec::new();
        for ReadRow { position, bytes: row_bytes, remarks, outcome } in
            batches(rows.take(), locations.len()).flat_map(read)
        {
            let location = rows.location(position);
            self.bytes += TASK_OVERHEAD_BYTES + row_bytes;
            remarks.into_iter().for_each(|remark| rows.remarks.add(remark, &location));
            match outcome {
                Ok(Read::Task(task)) => {
                    self.bytes += text_bytes(&task);
                    self.tasks.push(task);
                }
                Ok(Read::Example(task, demonstration)) => {
                    // Its text once more, and then its ids, which take about as much.
                    self.bytes += text_bytes(&task) + 2 * row_bytes + MESSAGE_OVERHEAD_BYTES;
                    self.demonstrations.insert(task.index, demonstration);
                    self.tasks.push(task);
                }
                Ok(Read::NextTurn(turn)) => {
                    if let Some(Demonstration::Sampled(turns)) = self.demonstrations.values_mut().next_back()
                    {
                        turns.push(turn);
                    }
                }
                Ok(Read::LowReward) => self.skipped.add_low_reward(&location),
                Ok(Read::Unwanted) => self.skipped.add_unwanted(&location),
                Ok(Read::NoPrompt) => self.skipped.add_no_prompt(&location),
                Err(cause) => faults.push(location.error(cause)),
            }
            locations.push(location);
        }
        self.skipped.add_broken(&faults, count)?;
        self.remarks.append(rows.remarks);
        if self.columns.is_empty() {
            self.columns = rows.columns;
        }
        Ok(())
    }
}

/// Of the prompt and the answer.
fn text_bytes(task: &Task) -> usize {
    let prompt = match &task.prompt {
        Prompt::Text(text) => text.capacity(),
        Prompt::Messages(messages) => {
            messages.iter().map(|message| MESSAGE_OVERHEAD_BYTES + message.content.capacity()).sum()
        }
    };
    prompt + task.answer.as_ref().map_or(0, String::capacity)
}

/// Without a prompt, the whole row tells one task from another.
fn fingerprint(task: &Task) -> u64 {
    let identity = if task.prompt.is_empty() { json!(task.columns) } else { json!(task.prompt) };
    stable_hash(identity.to_string().as_bytes())
}
