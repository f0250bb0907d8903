//! The data's share of the memory budget.

use std::fmt;

use cohort_engine::{MemoryPlan, Split, Workload};

use super::{Reading, TaskSet};
use crate::model::Model;
use crate::support::error::Result;

/// Less than this lies within the plan's allowance for the program itself.
const NOTABLE_BYTES: usize = 10_000_000;

/// It displays as a clause to follow the plan.
pub struct DataMemory {
    bytes: u64,
}

impl DataMemory {
    /// A GPU's budget is of its own memory. A run of the first reading must still fit the budget that it fitted.
    pub fn new<'a>(model: &Model, sets: impl IntoIterator<Item = &'a TaskSet>) -> Self {
        let counts = |set: &&TaskSet| !model.device.is_gpu() && set.reading > Reading::First;
        let bytes: usize = sets.into_iter().filter(counts).map(|set| set.bytes).sum();
        Self { bytes: if bytes < NOTABLE_BYTES { 0 } else { bytes as u64 } }
    }

    /// The model's plan for what the data leaves of the budget.
    pub fn plan(&self, model: &Model, workload: &Workload, split: Option<Split>) -> Result<MemoryPlan> {
        let device = &model.device;
        let left = device.budget.saturating_sub(self.bytes);
        let with_data = |error| match error {
            cohort_engine::Error::TooLarge { cause, least, cuts } if self.bytes > 0 => {
                cohort_engine::Error::TooLarge {
                    cause: format!("the data takes {:.2} GB, and for the rest {cause}", self.gigabytes()),
                    least: ((least + self.gigabytes()) * 100.0).round() / 100.0,
                    cuts: format!("less data (`data.limit`), {cuts}"),
                }
            }
            other => other,
        };
        let plan = MemoryPlan::new(&model.config, device.profile, workload, left, split);
        plan.map_err(|error| device.explain(with_data(error)))
    }

    /// Rounded up to hundredths.
    fn gigabytes(&self) -> f64 {
        (self.bytes as f64 / 1e7).ceil() / 100.0
    }
}

impl fmt::Display for DataMemory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.bytes == 0 { Ok(()) } else { write!(f, ", and {:.2} GB for the data", self.gigabytes()) }
    }
}
