//! Where a run stands between two steps. With the engine's state and the queue, that is a checkpoint.

use std::fs;
use std::path::Path;

use cohort_engine::{MemoryPlan, Split};
use serde::{Deserialize, Serialize};

use super::evaluations::History;
use super::health::Health;
use super::time_spent::TimeSpent;
use crate::model::{Device, Identity, Model, Teacher};
use crate::rollout::tasks::{ExampleSet, LoadedData, Reading, RunData, TaskSet, TestSet};
use crate::run_folder::{LogLengths, MODEL, unwritable};
use crate::settings::Settings;
use crate::settings::run_layout::checkpoint::{STATE, read_state};
use crate::support::error::{Error, Result};
use crate::support::figures::counted;
use crate::train::source::{Position, Ticket};

/// Stored runs depend on these names.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub steps: usize,
    /// AdamW's own count.
    pub updates: i32,
    pub position: Position,
    /// The tasks of those draws that no step has had, where rollouts outlast their step.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outstanding: Vec<Ticket>,
    /// Whether the latest step was supervised, and RL has yet to take over from it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ends_supervised: bool,
    pub evaluations: History,
    /// The recorder fills this in for a checkpoint.
    pub logs: LogLengths,
    #[serde(rename = "ground")]
    pub fingerprint: Fingerprint,
    #[serde(default)]
    pub health: Health,
    #[serde(default)]
    pub seconds: TimeSpent,
}

/// Changes with every step and evaluation.
#[derive(PartialEq)]
pub struct Milestone {
    steps: usize,
    last_evaluation: Option<usize>,
}

/// What must be the same, beside the settings, for a run to go on as it would have.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fingerprint {
    #[serde(flatten)]
    pub start: Identity,
    /// Checksums of the tasks.
    pub train: u32,
    test: u32,
    /// And of the examples and the teacher's weights, in a run that has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub examples: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    teacher: Option<u32>,
    /// The rules by which the tasks were read.
    #[serde(default)]
    pub reading: Reading,
    /// How many rewards a Rust program brought, which no setting names. The first release did not record this.
    own_rewards: Option<usize>,
    #[serde(flatten)]
    split: Split,
    /// Whether it had a GPU or several ranks, for which its split was made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_spread: bool,
}

impl State {
    pub fn read(folder: &Path) -> Result<Self> {
        read_state(folder)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(STATE);
        fs::write(&path, serde_json::to_vec_pretty(self).map_err(Error::failure)?)
            .map_err(|error| unwritable(&path, error))
    }

    pub fn milestone(&self) -> Milestone {
        let last_evaluation = self.evaluations.latest.as_ref().map(|latest| latest.step);
        Milestone { steps: self.steps, last_evaluation }
    }

    /// How many of its steps are of the kind that `steps` counts under these `settings`.
    pub fn counted_steps(&self, settings: &Settings) -> usize {
        let supervised = self.position.supervised;
        if settings.algorithm.is_supervised() { supervised } else { self.steps - supervised }
    }

    /// Whether the weights of the latest step have been evaluated.
    pub fn is_evaluated(&self) -> bool {
        self.milestone().last_evaluation == Some(self.steps)
    }
}

impl Fingerprint {
    pub fn new(
        model: &Model,
        teacher: Option<&Teacher>,
        data: &RunData,
        own_rewards: usize,
        plan: &MemoryPlan,
    ) -> Result<Self> {
        let fingerprint = Self {
            start: Identity::of(model)?,
            train: data.tasks.as_ref().map_or(0, TaskSet::checksum),
            test: data.test.as_ref().map_or(0, TestSet::checksum),
            examples: data.examples.as_ref().map(ExampleSet::checksum),
            teacher: teacher.map(Teacher::checksum).transpose()?,
            reading: data.reading,
            own_rewards: Some(own_rewards),
            split: plan.split,
            was_spread: is_spread(&model.device),
        };
        model.device.team.check_same(
            "the checksums",
            [
                ("the checksum of the model's weights", fingerprint.start.model),
                ("the checksum of data.train", fingerprint.train),
                ("the checksum of data.test", fingerprint.test),
                ("the checksum of the examples", fingerprint.examples.unwrap_or(0)),
                ("the checksum of the teacher's weights", fingerprint.teacher.unwrap_or(0)),
            ],
        )?;
        Ok(fingerprint)
    }

    /// A run repeats to the byte on one rank on the CPU. Any other is free to plan anew.
    pub fn split_on(&self, device: &Device) -> Option<Split> {
        (!self.was_spread && !is_spread(device)).then_some(self.split)
    }

    pub fn has_own_rewards(&self) -> bool {
        self.own_rewards.is_some_and(|count| count > 0)
    }

    /// Has the same tasks kept from the data again, if the first release chose them: it miscounted some prompts.
    pub fn pin_tasks(&self, train: &mut LoadedData, test: Option<&mut LoadedData>) {
        if self.reading != Reading::First {
            return;
        }
        train.recorded_checksum = Some(self.train);
        if let Some(test) = test {
            test.recorded_checksum = Some(self.test);
        }
    }

    /// `model` is the one that this was made of.
    pub fn check_is_as(&self, earlier: &Self, model: &Model, run: &Path) -> Result<()> {
        earlier.start.check_weights(model)?;
        let of_model = earlier.start.check_description(model).err().map(|change| change.to_string());
        let Some(change) = of_model.or_else(|| self.change_since(earlier)) else { return Ok(()) };
        Err(Error::input(format!("{change}, or start a new run with model={}", run.join(MODEL).display())))
    }

    /// What has changed, and how to undo it.
    fn change_since(&self, earlier: &Self) -> Option<String> {
        if let Some(count) = earlier.own_rewards.filter(|&count| Some(count) != self.own_rewards) {
            return Some(format!(
                "the run had {} written in Rust. Give the same to `Training::resume`",
                counted(count, "reward")
            ));
        }
        if self.teacher != earlier.teacher {
            return Some(
                "the teacher's weights have changed since the checkpoint. Name a copy of the old ones"
                    .to_owned(),
            );
        }
        let changed = [
            ("tasks in data.train", self.train != earlier.train),
            ("examples", self.examples != earlier.examples),
            ("tasks in data.test", self.test != earlier.test),
        ];
        let (what, _) = changed.into_iter().find(|&(_, is_changed)| is_changed)?;
        Some(format!("the {what} have changed since the checkpoint. Put the old data back"))
    }
}

fn is_spread(device: &Device) -> bool {
    device.is_gpu() || device.team.count() > 1
}
