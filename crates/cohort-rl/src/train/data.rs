//! All the data of a run: first as it was read, and then as the model has room for it.

use cohort_engine::Workload;
use cohort_tasks::Task;

use super::recorder::Fingerprint;
use crate::model::{Device, Model};
use crate::ranks::Team;
use crate::rollout::judge::Judge;
use crate::rollout::tasks::{self, ExampleSet, LoadedData, Reading, TaskSet, TestSet};
use crate::settings::Settings;
use crate::support::error::Result;

pub struct ReadData {
    train: LoadedData,
    warm_start: Option<LoadedData>,
    test: Option<LoadedData>,
}

/// It has tasks, examples, or both.
pub struct RunData {
    /// For RL.
    pub tasks: Option<TaskSet>,
    /// For supervised steps.
    pub examples: Option<ExampleSet>,
    pub test: Option<TestSet>,
}

impl ReadData {
    /// As a run read it `earlier`, if this one goes on from that.
    pub fn read(settings: &Settings, earlier: Option<&Fingerprint>, team: &Team) -> Result<Self> {
        let reading = earlier.map_or(Reading::LATEST, |earlier| earlier.reading);
        let read = || {
            let (train, test) = tasks::read_as(settings, reading)?;
            let supervised = settings.supervised().filter(|_| settings.warm_start.is_wanted());
            let warm_start =
                supervised.map(|supervised| tasks::read_warm_start(settings, &supervised, test.as_ref()));
            Ok(Self { train, warm_start: warm_start.transpose()?, test })
        };
        let mut data = team.leader_first("the data's download", read)?;
        if let Some(earlier) = earlier {
            earlier.pin_tasks(&mut data.train, data.test.as_mut());
        }
        Ok(data)
    }

    /// The data that accuracy is wanted for.
    pub fn graded(&self) -> &LoadedData {
        self.test.as_ref().unwrap_or(&self.train)
    }

    pub fn without_test(self) -> Self {
        Self { test: None, ..self }
    }

    pub fn prepare(self, settings: &Settings, model: &Model, judge: &Judge) -> Result<RunData> {
        let Self { train, warm_start, test } = self;
        let examples_in = warm_start.as_ref().unwrap_or(&train);
        let examples =
            settings.supervised().map(|supervised| ExampleSet::for_training(examples_in, &supervised, model));
        let examples = examples.transpose()?;
        let tasks = (!settings.algorithm.is_supervised())
            .then(|| tasks::prepare_train(train, settings, model, judge));
        let tasks = tasks.transpose()?;
        let test = test.map(|test| TestSet::prepare(test, settings, model, judge)).transpose()?;
        Ok(RunData { tasks, examples, test })
    }
}

impl RunData {
    /// Those to train on, and then those to test on.
    pub fn task_sets(&self) -> impl DoubleEndedIterator<Item = &TaskSet> {
        self.tasks.iter().chain(self.test.iter().flat_map(|test| &test.tasks))
    }

    pub fn first_task(&self) -> Option<&Task> {
        self.task_sets().next()?.all.first()
    }

    /// Of the rows that the model samples, which a teacher then reads.
    pub fn longest_sampled_row(&self) -> usize {
        self.task_sets().map(|tasks| tasks.limits.row).max().unwrap_or(0)
    }

    pub fn workload(&self, settings: &Settings, device: &Device) -> Workload {
        let Settings { algorithm, rollout, eval, .. } = settings;
        let ranks = device.team.count();
        let task_count = self.tasks.as_ref().map_or(0, |tasks| tasks.all.len());
        let prompts = algorithm.prompts_per_batch(rollout.prompts).min(task_count).div_ceil(ranks);
        let sequences = prompts * algorithm.rollouts_per_prompt(rollout.group_size);
        let test_tasks = self.test.as_ref().map_or(0, TestSet::task_count);
        let test_sequences = (test_tasks.div_ceil(ranks) * eval.samples).min(device.profile.busy_sequences);
        let longest_example = self.examples.as_ref().map_or(0, ExampleSet::longest);
        let longest_test_row = self.test.as_ref().map_or(0, TestSet::longest_row);
        // How many turns an episode will have is not known beforehand.
        let is_predictable = settings.sync.is_on_policy() && settings.workflow.is_single();
        let predictable = self.tasks.as_ref().filter(|_| is_predictable);
        Workload::Training {
            longest_row: self.longest_sampled_row().max(longest_example).max(longest_test_row),
            sequences: sequences.max(test_sequences),
            reference: algorithm.needs_reference(),
            ranks,
            fresh_tokens: predictable
                .map_or(0, |tasks| prompts * tasks.long_prompt + sequences * tasks.limits.completion),
        }
    }
}
