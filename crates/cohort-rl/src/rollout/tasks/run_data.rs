//! All the data of a run, once the model is known to have room for it.

use cohort_engine::{GroupTokens, Workload};
use cohort_tasks::{Reading, Task};

use super::{ExampleSet, TaskSet, TestSet};
use crate::model::Device;
use crate::settings::Settings;

/// It has tasks, examples, or both.
pub struct RunData {
    /// For RL.
    pub tasks: Option<TaskSet>,
    /// For supervised steps.
    pub examples: Option<ExampleSet>,
    pub test: Option<TestSet>,
    pub reading: Reading,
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

    /// The largest group. `None` where the prompts are not known beforehand.
    pub fn largest_group(&self, settings: &Settings) -> Option<GroupTokens> {
        let tasks = self.tasks.as_ref().filter(|_| settings.workflow.is_single())?;
        let completions = settings.rollout.group_size * tasks.limits.completion;
        Some(GroupTokens { prompt: tasks.limits.prompt, usual_prompt: tasks.long_prompt, completions })
    }

    pub fn workload(&self, settings: &Settings, device: &Device) -> Workload {
        let Settings { algorithm, rollout, eval, .. } = settings;
        let ranks = device.team.count();
        let task_count = self.tasks.as_ref().map_or(0, |tasks| tasks.all.len());
        let prompts = algorithm.prompts_per_batch(rollout.prompts).min(task_count).div_ceil(ranks);
        let sequences = prompts * algorithm.rollouts_per_prompt(rollout.group_size);
        let in_flight = sequences * (1 + settings.sync.max_staleness);
        let test_tasks = self.test.as_ref().map_or(0, TestSet::task_count);
        let test_sequences = (test_tasks.div_ceil(ranks) * eval.samples).min(device.profile.busy_sequences);
        let longest_example = self.examples.as_ref().map_or(0, ExampleSet::longest);
        let longest_test_row = self.test.as_ref().map_or(0, TestSet::longest_row);
        // How many turns an episode will have is not known beforehand.
        let is_predictable = settings.sync.is_on_policy() && settings.workflow.is_single();
        let predictable = self.tasks.as_ref().filter(|_| is_predictable);
        Workload::Training {
            longest_row: self.longest_sampled_row().max(longest_example).max(longest_test_row),
            sequences: in_flight.max(test_sequences),
            reference: algorithm.needs_reference(),
            ranks,
            group: self.largest_group(settings),
            fresh_tokens: predictable
                .map_or(0, |tasks| prompts * tasks.long_prompt + sequences * tasks.limits.completion),
        }
    }
}
