//! What the data and a teacher take of the memory budget, and the model's plan for the rest.

use std::fmt;

use cohort_engine::{MemoryPlan, Split, Workload};

use super::{ExampleSet, Reading, TaskSet, TestSet};
use crate::model::{Model, Teacher};
use crate::support::error::Result;

/// Less than this lies within the plan's allowance for the program itself.
const NOTABLE_BYTES: u64 = 10_000_000;

/// It displays as clauses to follow the plan.
pub struct MemoryInUse<'a> {
    model: &'a Model,
    data_bytes: u64,
    teacher_bytes: u64,
}

/// Something that takes a notable part of the budget.
struct Share {
    name: &'static str,
    bytes: u64,
    /// How to make it smaller.
    cut: &'static str,
}

impl<'a> MemoryInUse<'a> {
    pub fn beside(model: &'a Model) -> Self {
        Self { model, data_bytes: 0, teacher_bytes: 0 }
    }

    /// A run of the first reading must still fit the budget that it fitted.
    pub fn with_tasks(self, tasks: Option<&TaskSet>) -> Self {
        self.with_data(tasks.filter(|tasks| tasks.reading > Reading::First).map(|tasks| tasks.bytes))
    }

    pub fn with_examples(self, examples: Option<&ExampleSet>) -> Self {
        self.with_data(examples.map(|examples| examples.bytes))
    }

    /// Its tasks and its examples come of one reading, whose bytes are counted once.
    pub fn with_test(self, test: Option<&TestSet>) -> Self {
        match test {
            Some(TestSet { examples: Some(examples), .. }) => self.with_examples(Some(examples)),
            _ => self.with_tasks(test.and_then(|test| test.tasks.as_ref())),
        }
    }

    pub fn with_teacher(self, teacher: Option<&Teacher>) -> Self {
        Self { teacher_bytes: teacher.map_or(0, |teacher| teacher.plan.total_bytes()), ..self }
    }

    /// A GPU's budget is of its own memory.
    fn with_data(self, bytes: Option<usize>) -> Self {
        let bytes = bytes.filter(|_| !self.model.device.is_gpu()).unwrap_or(0);
        Self { data_bytes: self.data_bytes + bytes as u64, ..self }
    }

    /// The model's plan for what these leave of the budget.
    pub fn plan(&self, workload: &Workload, split: Option<Split>) -> Result<MemoryPlan> {
        let device = &self.model.device;
        let plan = MemoryPlan::new(&self.model.config, device.profile, workload, self.bytes_left(), split);
        plan.map_err(|error| device.explain(self.shares().fold(error, |error, share| share.added_to(error))))
    }

    pub fn bytes_left(&self) -> u64 {
        self.model.device.budget.saturating_sub(self.shares().map(|share| share.bytes).sum())
    }

    fn shares(&self) -> impl Iterator<Item = Share> + use<> {
        let data = Share { name: "the data", bytes: self.data_bytes, cut: "less data (`data.limit`)" };
        let teacher = Share { name: "the teacher", bytes: self.teacher_bytes, cut: "a smaller teacher" };
        [data, teacher].into_iter().filter(|share| share.bytes >= NOTABLE_BYTES)
    }
}

impl Share {
    fn added_to(&self, error: cohort_engine::Error) -> cohort_engine::Error {
        let cohort_engine::Error::TooLarge { cause, least, cuts } = error else { return error };
        cohort_engine::Error::TooLarge {
            cause: format!("{} takes {:.2} GB, and for the rest {cause}", self.name, self.gigabytes()),
            least: ((least + self.gigabytes()) * 100.0).round() / 100.0,
            cuts: format!("{}, {cuts}", self.cut),
        }
    }

    /// Rounded up to hundredths.
    fn gigabytes(&self) -> f64 {
        (self.bytes as f64 / 1e7).ceil() / 100.0
    }
}

impl fmt::Display for MemoryInUse<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.shares().try_for_each(|share| write!(f, ", and {:.2} GB for {}", share.gigabytes(), share.name))
    }
}
