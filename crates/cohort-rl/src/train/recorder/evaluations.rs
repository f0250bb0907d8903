//! The evaluations of a run, and its best model so far.

use std::collections::BTreeMap;

use cohort_engine::Engine;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::snapshot::write_model;
use super::{Recorder, State};
use crate::rollout::evaluation::{Evaluation, Figures};
use crate::rollout::judge::Judge;
use crate::run_folder::{ADAPTER, BEST, EVALUATIONS};
use crate::support::caller;
use crate::support::error::{Error, Result};
use crate::support::figures::{Headline, unscored_note};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    pub first: Option<Tested>,
    pub latest: Option<Tested>,
    /// After a warm start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warmed: Option<Tested>,
    /// Of the model in `best/`.
    pub best: Option<Tested>,
    /// Each of several test sets, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sets: BTreeMap<String, Change>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Change {
    pub first: Tested,
    pub latest: Tested,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tested {
    /// The steps that were taken before it.
    pub step: usize,
    #[serde(flatten)]
    pub figures: Headline,
    pub count: usize,
}

impl Tested {
    fn new(step: usize, figures: &Figures) -> Self {
        Self { step, figures: figures.headline, count: figures.count }
    }
}

#[derive(Serialize)]
struct AtStep<T> {
    step: usize,
    #[serde(flatten)]
    line: T,
}

impl Recorder<'_> {
    /// Logs and shows an evaluation of the weights that `state` describes, and saves them if they are the best.
    /// Gives the history with it.
    pub fn record_evaluation(
        &mut self,
        evaluation: &Evaluation,
        judge: &Judge,
        state: &State,
        engine: &mut Engine,
    ) -> Result<History> {
        let step = state.steps;
        let earlier = &state.evaluations;
        self.folder.append(EVALUATIONS, evaluation.lines(judge).map(|line| AtStep { step, line }))?;

        let report = evaluation.report(self.settings, judge);
        let brief = |figures: &Figures| format!("{}{}", figures.headline, unscored_note(figures.unscored));
        self.progress.say(format!("test after step {step}: {}", brief(&report.overall)));
        let mut sets = BTreeMap::new();
        for (name, figures) in &report.sets {
            self.progress.say(format!("  {name}: {}", brief(figures)));
            let latest = Tested::new(step, figures);
            let first = earlier.sets.get(name).map_or(latest, |change| change.first);
            sets.insert(name.clone(), Change { first, latest });
        }

        let tested = Tested::new(step, &report.overall);
        // An environment may never speak of success, and then its reward decides.
        let merit = |Tested { figures, .. }| {
            let closeness = figures.loss.or(figures.teacher_kl).map(|distance| -distance);
            (figures.accuracy, figures.reward.filter(|_| judge.metric.is_none()), closeness)
        };
        let is_best = self.settings.save.best && earlier.best.is_none_or(|best| merit(tested) > merit(best));
        if is_best {
            self.write_best(engine)?;
        }
        self.log_metrics(&metrics_line(step, &report).map_err(Error::failure)?)?;
        self.log_warnings(step)?;
        let samples = || Vec::from_iter(evaluation.lines(judge));
        caller::notify(|| json!({"event": "evaluation", "metrics": report, "samples": samples()}));
        Ok(History {
            first: earlier.first.or(Some(tested)),
            latest: Some(tested),
            warmed: earlier.warmed,
            best: if is_best { Some(tested) } else { earlier.best },
            sets,
        })
    }

    pub fn write_best(&self, engine: &mut Engine) -> Result<()> {
        self.progress.activity(format!("saving {BEST}"));
        write_model(&self.folder, BEST, &format!("{BEST}/{ADAPTER}"), engine, &self.tokenizer)
    }
}

/// The report's fields, each with `eval_` before its name.
fn metrics_line(step: usize, report: &impl Serialize) -> serde_json::Result<Value> {
    let fields: Map<String, Value> = serde_json::from_value(serde_json::to_value(report)?)?;
    let line = Map::from_iter(fields.into_iter().map(|(name, value)| (format!("eval_{name}"), value)));
    serde_json::to_value(AtStep { step, line })
}
