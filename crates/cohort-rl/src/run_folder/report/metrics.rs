//! `metrics.jsonl` as two tables: one of the training steps, and one of the tests.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::run_folder::status::Logged;
use crate::support::figures::mean;

#[derive(Default)]
pub struct Metrics {
    pub training: Table,
    pub tests: Table,
    pub logged: Logged,
    /// Of all steps together.
    pub seconds: f64,
}

/// A column has a value for each of `steps`. NaN, which JSON writes as `null`, stands where none was logged.
#[derive(Default, Serialize)]
pub struct Table {
    pub steps: Vec<usize>,
    columns: BTreeMap<String, Vec<f32>>,
}

impl Metrics {
    pub fn add(&mut self, line: &str) {
        let Ok(line) = serde_json::from_str::<Value>(line) else { return };
        let Some(step) = line["step"].as_u64().map(|step| step as usize) else { return };
        let mut figures = figures(&line);
        self.logged.step = step;
        if figures.iter().all(|(name, _)| name.starts_with("eval_")) {
            return self.tests.push(step, figures);
        }
        if line.get("examples").is_some() {
            self.logged.last_supervised_step = Some(step);
            // The loss of a supervised step says how the model does, unlike RL's.
            let losses = figures.iter_mut().filter(|(name, _)| name == "loss");
            losses.for_each(|(name, _)| "example_loss".clone_into(name));
        }
        self.seconds += line["seconds"].as_f64().unwrap_or(0.0);
        self.training.push(step, figures);
    }

    /// The step at which a warm start ended, once RL has followed it.
    pub fn end_of_warm_start(&self) -> Option<usize> {
        self.logged.last_supervised_step.filter(|&last| last < self.logged.step)
    }
}

impl Table {
    fn push(&mut self, step: usize, figures: Vec<(String, f64)>) {
        let earlier = self.steps.len();
        self.steps.push(step);
        self.columns.values_mut().for_each(|column| column.push(f32::NAN));
        for (name, figure) in figures {
            self.columns.entry(name).or_insert_with(|| vec![f32::NAN; earlier + 1])[earlier] = figure as f32;
        }
    }

    /// The means of each `width` steps, which stand at the last of them.
    pub fn averaged(&self, width: usize) -> Self {
        let bins = Vec::from_iter(self.steps.chunk_by(|a, b| a.div_ceil(width) == b.div_ceil(width)));
        let means = |mut rest: &[f32]| {
            let mean_of_bin = |bin: &&[usize]| {
                let logged = rest.split_off(..bin.len())?.iter().filter(|value| !value.is_nan());
                mean(logged.copied().map(f64::from))
            };
            Vec::from_iter(bins.iter().map(mean_of_bin).map(|mean| mean.unwrap_or(f64::NAN) as f32))
        };
        Self {
            steps: bins.iter().filter_map(|bin| bin.last().copied()).collect(),
            columns: self.columns.iter().map(|(name, column)| (name.clone(), means(column))).collect(),
        }
    }
}

/// The numbers in a line of `metrics.jsonl`, named by their path: `reward`, `rewards/math`.
pub fn figures(line: &Value) -> Vec<(String, f64)> {
    fn collect(path: String, value: &Value, found: &mut Vec<(String, f64)>) {
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, value)| collect(format!("{path}/{name}"), value, found))
            }
            Value::Array(items) => {
                items.iter().zip(0..).for_each(|(item, at)| collect(format!("{path}/{at}"), item, found))
            }
            _ => found.extend(value.as_f64().map(|figure| (path, figure))),
        }
    }
    let mut found = Vec::new();
    for (name, value) in line.as_object().into_iter().flatten().filter(|(name, _)| *name != "step") {
        collect(name.clone(), value, &mut found);
    }
    found
}
