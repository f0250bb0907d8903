//! From the `data` settings to tasks and examples that the model has room for.

mod checksum;
mod examples;
mod memory;
mod names;
mod read;
mod run_data;
mod test;

pub use cohort_tasks::Reading;
use cohort_tasks::{Limits, Prepared, Remarks, Rewards, Skipped, Task, WorkflowSpec};

pub use self::examples::{ExampleSet, token_rows};
pub use self::memory::MemoryInUse;
pub use self::read::{LoadedData, Set, read_as, read_test, read_warm_start};
pub use self::run_data::RunData;
pub use self::test::TestSet;
use crate::model::{Model, USUAL_PROMPT_TOKENS};
use crate::rollout::judge::Judge;
use crate::settings::Settings;
use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::figures::counted;

/// How many prompts of a data set are counted to find their usual length.
const COUNTED_PROMPTS: usize = 2000;

/// Tasks that are ready to be played. Never empty.
pub struct TaskSet {
    pub all: Vec<Task>,
    /// Empty unless they come from several sources.
    pub sets: Vec<Set>,
    /// What any turn of their episodes may take.
    pub limits: Limits,
    /// About nine in ten of their prompts have at most this many tokens.
    pub long_prompt: usize,
    pub reading: Reading,
    bytes: usize,
}

/// What tasks are prepared for.
struct Use<'a> {
    /// The setting that limits a reply to `completion` tokens.
    key: &'a str,
    completion: usize,
    checks: Vec<&'a Rewards>,
    /// How many of each set's usable tasks are kept.
    most: usize,
}

impl<'a> Use<'a> {
    fn training(settings: &Settings, judge: &'a Judge) -> Self {
        let completion = settings.rollout.max_tokens;
        Self { key: "rollout.max_tokens", completion, checks: vec![&judge.rewards], most: usize::MAX }
    }
}

pub fn prepare_train(data: LoadedData, settings: &Settings, model: &Model, judge: &Judge) -> Result<TaskSet> {
    let (task_set, account) = prepare(data, settings, model, &Use::training(settings, judge))?;
    tell(format!("training data: {account}"));
    Ok(task_set)
}

fn prepare_test(data: LoadedData, settings: &Settings, model: &Model, judge: &Judge) -> Result<TaskSet> {
    let columns = data.dataset.columns.join(", ");
    let purpose = Use {
        key: if settings.eval.max_tokens.is_some() { "eval.max_tokens" } else { "rollout.max_tokens" },
        completion: settings.eval_max_tokens(),
        checks: [&judge.rewards].into_iter().chain(&judge.metric).collect(),
        most: settings.eval.limit.unwrap_or(usize::MAX),
    };
    let (task_set, account) = prepare(data, settings, model, &purpose)?;
    tell(format!("test data: {account}"));
    if let Some(by) = &settings.eval.by
        && task_set.all.iter().all(|task| task.column(by).is_none())
    {
        return Err(Error::input(format!(
            "eval.by={by} is not a column of the test data, which has: {columns}"
        )));
    }
    Ok(task_set)
}

/// What a run with these settings would train on. Nothing is said of it.
pub fn training_tasks(settings: &Settings, model: &Model, judge: &Judge) -> Result<TaskSet> {
    let mut train = read::read_train(settings, Reading::LATEST)?;
    if let Some(share) = settings.data.holdout {
        train.dataset.split_off(share)?;
    }
    train.sets.clear();
    Ok(prepare(train, settings, model, &Use::training(settings, judge))?.0)
}

/// The tasks that can be used, and an account of them for the user.
fn prepare(data: LoadedData, settings: &Settings, model: &Model, purpose: &Use) -> Result<(TaskSet, String)> {
    let Use { key, completion, ref checks, most } = *purpose;
    let context = model.config.context();
    let wanted = settings.rollout.max_prompt_tokens;
    if completion >= context {
        return Err(Error::input(format!(
            "{key}={completion} leaves no room for a prompt in the model's context of {context} tokens; lower it{}",
            model.config.other_way_to_fit()
        )));
    }
    let room = context - completion;
    let LoadedData { dataset, sets, reading, recorded_checksum } = data;
    let mut limit = wanted.unwrap_or(usize::MAX).min(room);
    if let Some(recorded) = recorded_checksum {
        let highest = room.min(limit + checksum::MOST_DRIFT);
        let candidates = dataset.clone().prepare(&model.tokenizer, highest, 1, checks)?;
        limit = checksum::limit_that_keeps(recorded, &candidates, limit, most).unwrap_or(limit);
    }
    let bytes = dataset.bytes;
    // Where only the first tasks are kept, the longest of those must be known.
    let counts_every =
        if most == usize::MAX { dataset.tasks.len().div_ceil(COUNTED_PROMPTS).max(1) } else { 1 };
    let Prepared { mut tasks, mut prompt_tokens, skipped, remarks } =
        dataset.prepare(&model.tokenizer, limit, counts_every, checks)?;

    let mut shares = Vec::new();
    for set in &sets {
        let [start, end] =
            [set.indices.start, set.indices.end].map(|at| tasks.partition_point(|task| task.index < at));
        if start == end {
            return Err(Error::input(format!("no row of {} can be used: {skipped}", set.name)));
        }
        let kept = most.min(end - start);
        tasks.drain(start + kept..end);
        prompt_tokens.drain(start + kept..end);
        shares.push(format!("{} {kept}", set.name));
    }
    if sets.is_empty() {
        tasks.truncate(most);
        prompt_tokens.truncate(most);
    }
    let shares = if sets.is_empty() { String::new() } else { format!(" ({})", shares.join(", ")) };
    let account = with_remarks(format!("{}{shares}", counted(tasks.len(), "task")), &skipped, &remarks);

    let longest = prompt_tokens.iter().copied().max().unwrap_or(0);
    let sample = tasks.iter().zip(prompt_tokens).filter(|(task, _)| task.index.is_multiple_of(counts_every));
    let mut sample = Vec::from_iter(sample.map(|(_, tokens)| tokens));
    sample.sort_unstable();
    let long_prompt = (9 * sample.len()).div_ceil(10).checked_sub(1).map_or(longest, |at| sample[at]);
    let prompt = room.min(match settings.workflow.spec()? {
        WorkflowSpec::Single => longest,
        // The last role may quote the task and every reply before its own.
        WorkflowSpec::Chain(chain) => USUAL_PROMPT_TOKENS.max(longest + chain.roles() * completion),
        WorkflowSpec::Env(_) | WorkflowSpec::Agent(_) => wanted.unwrap_or(USUAL_PROMPT_TOKENS),
        WorkflowSpec::Tools(_) => {
            wanted.unwrap_or(USUAL_PROMPT_TOKENS) + settings.workflow.max_tokens.unwrap_or(0)
        }
    });
    let limits = Limits { prompt, completion, row: prompt + completion };
    Ok((TaskSet { all: tasks, sets, limits, long_prompt, reading, bytes }, account))
}

fn with_remarks(account: String, skipped: &Skipped, remarks: &Remarks) -> String {
    let skips = if skipped.total() > 0 { format!("; {skipped}") } else { String::new() };
    [vec![account + &skips], remarks.lines()].concat().join("\n")
}

impl TaskSet {
    pub fn checksum(&self) -> u32 {
        checksum::of_tasks(&self.all)
    }

    /// Of a run on these tasks.
    pub fn run_length(&self, settings: &Settings) -> usize {
        settings.run_length(self.all.len())
    }

    pub fn draws_per_epoch(&self, settings: &Settings) -> usize {
        settings.draws_per_epoch(self.all.len())
    }
}

/// The name of the set that has the row at `index`, if there are several.
pub fn set_of(sets: &[Set], index: usize) -> Option<&str> {
    sets.iter().find(|set| set.indices.contains(&index)).map(|set| set.name.as_str())
}
