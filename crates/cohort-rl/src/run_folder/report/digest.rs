//! What the page needs of one run. It follows the logs as they grow, and holds a bounded part of their samples.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value};

use super::changes::{Comparison, Evaluations};
use super::extremes::Extremes;
use super::groups::ChosenGroups;
use super::metrics::{Metrics, Table};
use super::samples::{Assembler, Group, Sample};
use super::tail::Tail;
use crate::run_folder::status::Status;
use crate::run_folder::{CONFIG, EVALUATIONS, LogLengths, METRICS, ROLLOUTS, WARNINGS};
use crate::settings;
use crate::support::error::{Error, Result};

/// The bytes of a page that hold the highest and lowest samples. Groups and test tasks each get half as many.
const SAMPLE_BYTES: usize = 3 << 20;
/// The runs of a page share those bytes, but none gets less than one part in this many.
const MOST_SHARES: usize = 16;

pub struct Digest {
    folder: PathBuf,
    settings: Map<String, Value>,
    budget: usize,
    tails: Tails,
    metrics: Metrics,
    warnings: Vec<Value>,
    assembler: Assembler,
    extremes: Extremes,
    chosen: ChosenGroups,
    evaluations: Evaluations,
    /// Whether the logs have samples that have not been read.
    is_behind: bool,
}

struct Tails {
    metrics: Tail,
    warnings: Tail,
    rollouts: Tail,
    evaluations: Tail,
}

/// A run as the page's scripts get it.
#[derive(Serialize)]
pub struct Run<'a> {
    path: String,
    status: Status,
    settings: &'a Map<String, Value>,
    first_step: Option<usize>,
    end_of_warm_start: Option<usize>,
    seconds: f64,
    training: Table,
    tests: &'a Table,
    warnings: &'a [Value],
    is_behind: bool,
    extremes: &'a Extremes,
    chosen: &'a ChosenGroups,
    /// Those of all samples in `extremes` and `chosen`, by their ids.
    groups: BTreeMap<usize, &'a Group>,
    comparisons: Vec<Comparison<'a>>,
}

impl Digest {
    /// For a page about that many `runs`. It has read no log yet.
    pub fn open(folder: &Path, runs: usize) -> Result<Self> {
        if !folder.join(CONFIG).is_file() {
            return Err(Error::input(format!("{} is no run folder: it has no {CONFIG}", folder.display())));
        }
        let budget = SAMPLE_BYTES / runs.min(MOST_SHARES);
        Ok(Self {
            folder: folder.to_owned(),
            settings: settings::as_written(&folder.join(CONFIG))?,
            budget,
            tails: Tails {
                metrics: Tail::new(METRICS),
                warnings: Tail::new(WARNINGS),
                rollouts: Tail::new(ROLLOUTS),
                evaluations: Tail::new(EVALUATIONS),
            },
            metrics: Metrics::default(),
            warnings: Vec::new(),
            assembler: Assembler::default(),
            extremes: Extremes::new(budget),
            chosen: ChosenGroups::new(budget / 2),
            evaluations: Evaluations::default(),
            is_behind: false,
        })
    }

    /// Reads the two small logs up to `lengths`.
    pub fn read_figures(&mut self, lengths: &LogLengths) -> Result<()> {
        let Self { folder, tails, metrics, warnings, .. } = self;
        self.is_behind = tails.rollouts.is_behind(lengths);
        tails.metrics.read(folder, lengths, |line| metrics.add(line))?;
        tails.warnings.read(folder, lengths, |line| warnings.extend(serde_json::from_str(line).ok()))
    }

    /// Reads all logs up to `lengths`.
    pub fn read_all(&mut self, lengths: &LogLengths) -> Result<()> {
        self.read_figures(lengths)?;
        let Self { folder, tails, metrics, assembler, extremes, chosen, evaluations, .. } = self;
        let mut keep = |whole: Option<Vec<Arc<Sample>>>| {
            if let Some(group) = whole {
                extremes.add(&group);
                chosen.add(group);
            }
        };
        tails.rollouts.read(folder, lengths, |line| keep(assembler.add(line)))?;
        keep(assembler.finish());
        self.is_behind = false;
        tails.evaluations.read(folder, lengths, |line| evaluations.add(line, metrics))
    }

    pub fn training_steps(&self) -> usize {
        self.metrics.training.steps.len()
    }

    pub fn find_status(&self) -> Status {
        Status::find(&self.folder, &self.settings, self.metrics.logged)
    }

    /// Each point of its curves is the mean of `steps_per_point` steps.
    pub fn run(&self, status: Status, steps_per_point: usize) -> Run<'_> {
        let samples = self.extremes.stretches.samples().chain(self.chosen.stretches.samples());
        Run {
            path: self.folder.display().to_string(),
            status,
            settings: &self.settings,
            first_step: self.metrics.training.steps.first().copied(),
            end_of_warm_start: self.metrics.end_of_warm_start(),
            seconds: self.metrics.seconds,
            training: self.metrics.training.averaged(steps_per_point),
            tests: &self.metrics.tests,
            warnings: &self.warnings,
            is_behind: self.is_behind,
            extremes: &self.extremes,
            chosen: &self.chosen,
            groups: samples.map(|sample| (sample.group.id, sample.group.as_ref())).collect(),
            comparisons: self.evaluations.compare(&self.metrics, self.budget / 2),
        }
    }
}
