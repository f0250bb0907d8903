//! The test data in the forms that an evaluation measures: tasks to play, and examples to score.

use super::{ExampleSet, LoadedData, TaskSet, prepare_test};
use crate::model::Model;
use crate::rollout::judge::Judge;
use crate::settings::Settings;
use crate::support::error::{Error, Result};

/// It has at least one of the two.
pub struct TestSet {
    pub tasks: Option<TaskSet>,
    pub examples: Option<ExampleSet>,
}

impl TestSet {
    pub fn prepare(data: LoadedData, settings: &Settings, model: &Model, judge: &Judge) -> Result<Self> {
        let examples = data.dataset.has_examples().then(|| ExampleSet::for_testing(&data, settings, model));
        let examples = examples.transpose()?;
        let is_played = judge.has_an_opinion() || !settings.algorithm.is_supervised();
        if examples.is_none() && !is_played {
            return Err(Error::input(
                "the test data has no replies to measure the loss on, and nothing judges the model's own; set \
                 data.completion=COLUMN or a reward, or leave out data.test",
            ));
        }
        let tasks = is_played.then(|| prepare_test(data, settings, model, judge)).transpose()?;
        Ok(Self { tasks, examples })
    }

    pub fn longest_row(&self) -> usize {
        let of_tasks = self.tasks.as_ref().map(|tasks| tasks.limits.row);
        of_tasks.max(self.examples.as_ref().map(ExampleSet::longest)).unwrap_or(0)
    }

    pub fn task_count(&self) -> usize {
        self.tasks.as_ref().map_or(0, |tasks| tasks.all.len())
    }

    pub fn checksum(&self) -> u32 {
        self.tasks.as_ref().map_or(0, TaskSet::checksum)
            ^ self.examples.as_ref().map_or(0, ExampleSet::checksum)
    }
}
