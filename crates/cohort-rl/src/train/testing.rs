//! Evaluation during a run, and the best model so far.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::snapshot::write_model;
use crate::data::Problems;
use crate::error::{Error, Result};
use crate::evaluation::{Evaluation, Figures};
use crate::figures::{headline, unscored_note};
use crate::run_folder::{self, ADAPTER, BEST, RunFolder};
use crate::session::Session;
use crate::settings::Settings;

pub struct Testing<'a> {
    settings: &'a Settings,
    /// `None` when the run has no test data.
    problems: Option<Problems>,
    pub history: History,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History {
    pub first: Option<Tested>,
    pub latest: Option<Tested>,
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
    pub accuracy: Option<f64>,
    pub reward: Option<f64>,
    pub count: usize,
}

impl Tested {
    fn new(step: usize, figures: &Figures) -> Self {
        Self { step, accuracy: figures.accuracy, reward: figures.reward, count: figures.count }
    }
}

#[derive(Serialize)]
struct AtStep<T> {
    step: usize,
    #[serde(flatten)]
    line: T,
}

impl<'a> Testing<'a> {
    pub fn new(settings: &'a Settings, problems: Option<Problems>) -> Self {
        Self { settings, problems, history: History::default() }
    }

    /// Gives the line for `metrics.jsonl`. Does nothing if the model of `step` has been evaluated.
    pub fn evaluate(
        &mut self,
        session: &mut Session,
        folder: &mut RunFolder,
        step: usize,
    ) -> Result<Option<Value>> {
        let Some(problems) = &self.problems else { return Ok(None) };
        if self.history.latest.is_some_and(|latest| latest.step == step) {
            return Ok(None);
        }
        let evaluation = Evaluation::run(session, self.settings, problems)?;
        let report = evaluation.report(self.settings, &session.judge);
        let fields: Map<String, Value> =
            serde_json::to_value(&report).and_then(serde_json::from_value).map_err(Error::failure)?;
        let line: Map<_, _> =
            fields.into_iter().map(|(name, value)| (format!("eval_{name}"), value)).collect();
        folder.append(
            run_folder::EVALUATIONS,
            evaluation.lines(&session.judge).map(|line| AtStep { step, line }),
        )?;

        let tested = Tested::new(step, &report.overall);
        let brief =
            |figures: &Figures| headline(figures.reward, figures.accuracy) + &unscored_note(figures.unscored);
        session.progress.say(format!("test after step {step}: {}", brief(&report.overall)));
        let earlier = std::mem::take(&mut self.history.sets);
        for (name, figures) in &report.sets {
            session.progress.say(format!("  {name}: {}", brief(figures)));
            let latest = Tested::new(step, figures);
            let first = earlier.get(name).map_or(latest, |change| change.first);
            self.history.sets.insert(name.clone(), Change { first, latest });
        }
        // An environment may never speak of success, and then its reward decides.
        let merit =
            |tested: Tested| (tested.accuracy, tested.reward.filter(|_| session.judge.metric.is_none()));
        if self.settings.save.best && self.history.best.is_none_or(|best| merit(tested) > merit(best)) {
            session.progress.activity(format!("saving {BEST}"));
            write_model(folder, BEST, &format!("{BEST}/{ADAPTER}"), &mut session.engine, &session.tokenizer)?;
            self.history.best = Some(tested);
        }
        self.history.first.get_or_insert(tested);
        self.history.latest = Some(tested);
        serde_json::to_value(AtStep { step, line }).map(Some).map_err(Error::failure)
    }
}
