//! From the `data` settings to rows that have become tasks.

use std::ops::Range;

use cohort_tasks::{
    Checked, DataOptions, Dataset, ExampleOptions, Notation, Reading, RewardSpec, Source, Split,
};

use super::names;
use crate::hub;
use crate::rollout::judge::is_choice;
use crate::settings::{ChoiceAnswer, Settings};
use crate::support::console::tell;
use crate::support::error::{Error, Result};

/// All that `data.train` or `data.test` names.
pub struct LoadedData {
    pub dataset: Dataset,
    /// Empty unless it names several sources.
    pub(super) sets: Vec<Set>,
    pub(super) reading: Reading,
    /// The checksum of the tasks that the first release kept, in a run that it began.
    pub recorded_checksum: Option<u32>,
}

/// One of several sources.
#[derive(Clone)]
pub struct Set {
    pub name: String,
    /// The values of `Task::index` that are its own.
    pub indices: Range<usize>,
}

/// The training data, and the test data if there is any. A run may have begun with an earlier `reading`.
pub fn read_as(settings: &Settings, reading: Reading) -> Result<(LoadedData, Option<LoadedData>)> {
    if reading == Reading::First {
        tell(
            "note: an earlier version of Cohort began this run, so its data is read as it was then. A new run may \
             show more options, take answers differently or keep more rows.",
        );
    }
    let mut train = read_train(settings, reading)?.told();
    let mut test = match (&settings.data.test, settings.data.holdout) {
        (Some(specs), _) => Some(read(settings, specs, Split::Test, reading)?.told()),
        (None, Some(share)) => {
            // A small source may go to the test data whole.
            train.sets.clear();
            Some(LoadedData::new(train.dataset.split_off(share)?, reading))
        }
        (None, None) => None,
    };
    // One judge serves both.
    if let Some(test) = &mut test {
        test.dataset.most_options = test.dataset.most_options.max(train.dataset.most_options);
        train.dataset.most_options = test.dataset.most_options;
    }
    Ok((train, test))
}

/// The test data. The training data is opened only to split it off.
pub fn read_test(settings: &Settings, reading: Reading) -> Result<LoadedData> {
    let test = match (&settings.data.test, settings.data.holdout) {
        (Some(specs), _) => Some(read(settings, specs, Split::Test, reading)?.told()),
        (None, Some(_)) => read_as(settings, reading)?.1,
        (None, None) => None,
    };
    test.ok_or_else(|| Error::input("there is nothing to evaluate on; set data.test, or data.holdout"))
}

/// The examples of a warm start, which has the `supervised` settings. No row that is held out for `test` is among them.
pub fn read_warm_start(
    settings: &Settings,
    supervised: &Settings,
    test: Option<&LoadedData>,
    reading: Reading,
) -> Result<LoadedData> {
    let mut examples = read_train(supervised, reading.for_examples())?.told();
    if let Some(test) = test.filter(|_| settings.data.holdout.is_some()) {
        examples.dataset.leave_out(&test.dataset);
    }
    Ok(examples)
}

pub(super) fn read_train(settings: &Settings, reading: Reading) -> Result<LoadedData> {
    let specs = settings.data.train.as_ref();
    let specs = specs.ok_or_else(|| Error::input("there is no training data; set data.train"))?;
    read(settings, specs, Split::Train, reading)
}

/// The sources of the training data are one data set, and share `data.limit`. Each test set has it to itself.
fn read(settings: &Settings, specs: &[String], split: Split, reading: Reading) -> Result<LoadedData> {
    let mut options = options(settings, split, reading)?;
    let mut loaded = LoadedData::new(Dataset::default(), reading);
    for (spec, name) in specs.iter().zip(names::of(specs)) {
        if options.limit == Some(0) {
            tell(format!("note: data.limit is reached before {spec}, so none of it is used"));
            continue;
        }
        let source = match Source::local(spec, split)? {
            Some(source) => source,
            None => {
                Source::Files(hub::dataset_files(spec, if split == Split::Train { "train" } else { "test" })?)
            }
        };
        let indices = loaded.dataset.append(&source, &options)?;
        if split == Split::Train {
            options.limit = options.limit.map(|limit| limit - indices.len());
        }
        if specs.len() > 1 {
            loaded.sets.push(Set { name, indices });
        }
    }
    Ok(loaded)
}

impl LoadedData {
    fn new(dataset: Dataset, reading: Reading) -> Self {
        Self { dataset, sets: Vec::new(), reading, recorded_checksum: None }
    }

    fn told(mut self) -> Self {
        std::mem::take(&mut self.dataset.remarks).lines().into_iter().for_each(tell);
        self
    }
}

fn options(settings: &Settings, split: Split, reading: Reading) -> Result<DataOptions> {
    let data = &settings.data;
    let judges = || settings.reward.iter().chain(&settings.eval.metric);
    let is_check = |setting| RewardSpec::parse(setting).is_ok_and(|spec| spec.is_answer_check());
    let checked = match (judges().any(is_choice), judges().any(is_check)) {
        (true, _) => Checked::AsLetters,
        (false, true) => Checked::AsValues,
        (false, false) => Checked::Not,
    };
    let notation = match data.choice_answer {
        ChoiceAnswer::Auto => None,
        ChoiceAnswer::Text => Some(Notation::Text),
        ChoiceAnswer::From0 => Some(Notation::From0),
        ChoiceAnswer::From1 => Some(Notation::From1),
    };
    let examples = settings.algorithm.is_supervised().then(|| ExampleOptions {
        completion: data.completion.clone(),
        text: data.text.clone(),
        loss_on: settings.sft.loss_on,
        min_reward: settings.sft.min_reward,
        are_optional: split == Split::Test,
        shares_settings: settings.warm_start.data.is_some(),
    });
    Ok(DataOptions {
        prompt: data.prompt.clone(),
        answer: data.answer.clone(),
        template: data.template.clone(),
        limit: data.limit,
        prompt_is_optional: settings.workflow.spec()?.is_interactive(),
        checked,
        notation,
        reading,
        examples,
        threads: settings.threads,
    })
}
