//! Where a run stands between two steps. With the engine's state and the queue, that is a checkpoint.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use cohort_engine::{MemoryPlan, Split};
use serde::{Deserialize, Serialize};

use super::health::Health;
use super::rollouts::Position;
use super::testing::History;
use crate::checkpoint;
use crate::data::Problems;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::run_folder::{MODEL, unwritable};

const FILE: &str = "state.json";

/// Stored runs depend on these names.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub steps: usize,
    /// AdamW's own count.
    pub updates: i32,
    pub position: Position,
    pub evaluations: History,
    /// The length of each log, in bytes.
    pub logs: BTreeMap<String, u64>,
    pub ground: Ground,
    #[serde(default)]
    pub health: Health,
}

/// What must be the same, beside the settings, for a run to go on as it would have.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ground {
    /// Checksums of the starting weights and of the tasks.
    model: u32,
    train: u32,
    test: u32,
    /// These decide how a gradient is rounded.
    micro_batch_tokens: usize,
    recompute: bool,
    /// Whether it had a GPU or several ranks, for which its split was made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_spread: bool,
}

/// The checkpoint that a run goes on from.
#[derive(Serialize, Deserialize)]
pub struct Resumed {
    pub folder: PathBuf,
    pub state: State,
    /// Later ones, which are in the way once the run has begun.
    pub damaged: Vec<PathBuf>,
}

impl State {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let state = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        state.map_err(|error| Error::input(format!("cannot read {}: {error}", path.display())))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(FILE);
        fs::write(&path, serde_json::to_vec_pretty(self).map_err(Error::failure)?)
            .map_err(|error| unwritable(&path, error))
    }
}

impl Resumed {
    pub fn latest(run: &Path) -> Result<Option<Self>> {
        let (Some(folder), damaged) = checkpoint::latest(run)? else {
            if run.join(MODEL).exists() {
                return Err(Error::input(format!(
                    "{0} has a trained model but no checkpoint, so it cannot go on; start a new run with model={0}/{MODEL}",
                    run.display()
                )));
            }
            return Ok(None);
        };
        let state = State::read(&folder)?;
        Ok(Some(Self { folder, state, damaged }))
    }
}

impl Ground {
    pub fn new(model: &Model, train: &Problems, test: Option<&Problems>, plan: &MemoryPlan) -> Result<Self> {
        let ground = Self {
            model: model.checksum()?,
            train: train.checksum(),
            test: test.map_or(0, Problems::checksum),
            micro_batch_tokens: plan.micro_batch_tokens,
            recompute: plan.recompute,
            was_spread: is_spread(&model.device),
        };
        model.device.team.check_same([
            ("the checksum of the model's weights", ground.model),
            ("the checksum of data.train", ground.train),
            ("the checksum of data.test", ground.test),
        ])?;
        Ok(ground)
    }

    /// A run repeats to the byte on one rank on the CPU. Any other is free to plan anew.
    pub fn split_on(&self, device: &Device) -> Option<Split> {
        (!self.was_spread && !is_spread(device)).then_some((self.micro_batch_tokens, self.recompute))
    }

    pub fn check_model_is(&self, checksum: u32) -> Result<()> {
        if checksum == self.model {
            return Ok(());
        }
        Err(Error::input(
            "the weights of `model` are not those that the run started from; name a copy of those",
        ))
    }

    pub fn check_is_as(&self, earlier: &Self, run: &Path) -> Result<()> {
        earlier.check_model_is(self.model)?;
        let changed = [("data.train", self.train != earlier.train), ("data.test", self.test != earlier.test)];
        changed.into_iter().find(|&(_, is_changed)| is_changed).map_or(Ok(()), |(key, _)| {
            Err(Error::input(format!(
                "the tasks in {key} have changed since the checkpoint. Put the old data back, or start a new \
                 run with model={}",
                run.join(MODEL).display()
            )))
        })
    }
}

fn is_spread(device: &Device) -> bool {
    device.is_gpu() || device.team.count() > 1
}
