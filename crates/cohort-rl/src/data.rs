//! From the `data` settings to tasks that the model has room for.

use cohort_tasks::{DataOptions, Dataset, Limits, Prepared, Rewards, Source, Split, Task, WorkflowSpec};

use crate::console::tell;
use crate::error::{Error, Result};
use crate::figures::counted;
use crate::hub;
use crate::judge::Judge;
use crate::model::{Model, USUAL_PROMPT_TOKENS};
use crate::settings::Settings;

/// Tasks that are ready to be played. Never empty.
pub struct Problems {
    pub all: Vec<Task>,
    /// What any turn of their episodes may take.
    pub limits: Limits,
    /// Nine in ten of their prompts have at most this many tokens.
    pub long_prompt: usize,
}

/// The training data, and the test data if there is any.
pub fn read_both(settings: &Settings) -> Result<(Dataset, Option<Dataset>)> {
    let data = &settings.data;
    let spec =
        data.train.as_ref().ok_or_else(|| Error::input("there is no training data; set data.train"))?;
    let mut train = read(settings, spec, Split::Train)?;
    let test = match (&data.test, data.holdout) {
        (Some(spec), _) => Some(read(settings, spec, Split::Test)?),
        (None, Some(share)) => Some(train.split_off(share)?),
        (None, None) => None,
    };
    Ok((train, test))
}

/// The test data. The training data is opened only to split it off.
pub fn read_test(settings: &Settings) -> Result<Dataset> {
    let test = match (&settings.data.test, settings.data.holdout) {
        (Some(spec), _) => Some(read(settings, spec, Split::Test)?),
        (None, Some(_)) => read_both(settings)?.1,
        (None, None) => None,
    };
    test.ok_or_else(|| Error::input("there is nothing to evaluate on; set data.test, or data.holdout"))
}

fn read(settings: &Settings, spec: &str, split: Split) -> Result<Dataset> {
    let name = if matches!(split, Split::Train) { "train" } else { "test" };
    let source = match Source::local(spec, split)? {
        Some(source) => source,
        None => Source::Files(hub::dataset_files(spec, name)?),
    };
    let data = &settings.data;
    let (prompt, answer, template) = (data.prompt.clone(), data.answer.clone(), data.template.clone());
    let prompt_is_optional = settings.workflow.spec()?.is_interactive();
    Ok(Dataset::load(
        &source,
        &DataOptions { prompt, answer, template, limit: data.limit, prompt_is_optional },
    )?)
}

pub fn prepare_train(data: Dataset, settings: &Settings, model: &Model, judge: &Judge) -> Result<Problems> {
    let completion = ("rollout.max_tokens", settings.rollout.max_tokens);
    prepare("training", data, (settings, model), completion, &[&judge.rewards], usize::MAX)
}

pub fn prepare_test(data: Dataset, settings: &Settings, model: &Model, judge: &Judge) -> Result<Problems> {
    let key = if settings.eval.max_tokens.is_some() { "eval.max_tokens" } else { "rollout.max_tokens" };
    let checks: Vec<&Rewards> = [&judge.rewards].into_iter().chain(&judge.metric).collect();
    let most = settings.eval.limit.unwrap_or(usize::MAX);
    let tasks = prepare("test", data, (settings, model), (key, settings.eval_max_tokens()), &checks, most)?;
    if let Some(by) = &settings.eval.by
        && tasks.all.iter().all(|task| task.column(by).is_none())
    {
        let found: Vec<&str> = tasks.all[0].columns.keys().map(String::as_str).collect();
        let found = found.join(", ");
        return Err(Error::input(format!(
            "eval.by={by} is not a column of the test data, which has: {found}"
        )));
    }
    Ok(tasks)
}

/// Keeps the first `most` tasks that can be used. The setting `key` limits a reply to `completion` tokens.
fn prepare(
    name: &str,
    data: Dataset,
    (settings, model): (&Settings, &Model),
    (key, completion): (&str, usize),
    checks: &[&Rewards],
    most: usize,
) -> Result<Problems> {
    let (context, wanted) = (model.config.context, settings.rollout.max_prompt_tokens);
    if completion >= context {
        return Err(Error::input(format!(
            "{key}={completion} leaves no room for a prompt in the model's context of {context} tokens; lower it"
        )));
    }
    let room = context - completion;
    let Prepared { mut tasks, mut prompt_tokens, skipped } =
        data.prepare(&model.tokenizer, wanted.unwrap_or(usize::MAX).min(room), checks)?;
    tasks.truncate(most);
    let skips = if skipped.total() > 0 { format!("; {skipped}") } else { String::new() };
    tell(format!("{name} data: {}{skips}", counted(tasks.len(), "task")));

    prompt_tokens.truncate(most);
    prompt_tokens.sort_unstable();
    let [long_prompt, longest] = [9, 10].map(|tenths| prompt_tokens[(tenths * tasks.len()).div_ceil(10) - 1]);
    let prompt = room.min(match settings.workflow.spec()? {
        WorkflowSpec::Single => longest,
        // The last role may quote the task and every reply before its own.
        WorkflowSpec::Chain(chain) => USUAL_PROMPT_TOKENS.max(longest + chain.roles() * completion),
        WorkflowSpec::Env(_) | WorkflowSpec::Agent(_) => wanted.unwrap_or(USUAL_PROMPT_TOKENS),
    });
    Ok(Problems { all: tasks, limits: Limits { prompt, completion, row: prompt + completion }, long_prompt })
}

impl Problems {
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for task in &self.all {
            hasher.update(
                serde_json::json!([task.index, task.prompt, task.answer, task.columns])
                    .to_string()
                    .as_bytes(),
            );
        }
        hasher.finalize()
    }
}
