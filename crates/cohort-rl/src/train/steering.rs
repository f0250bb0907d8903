//! How a Python caller steers a run between two steps: it may ask for an evaluation, a checkpoint or the end.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Run;
use crate::support::caller;
use crate::support::error::Result;

/// What the caller says when the run begins.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    /// Then the run has no first and last evaluation of its own.
    asks_for_evaluations: bool,
    /// In the words of the caller's API, with FOLDER for the run's.
    pub how_to_resume: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Wish {
    GoOn,
    Evaluate,
    /// To keep the present model as the best.
    KeepBest,
    Save,
    Stop,
}

impl Run<'_> {
    pub(super) fn greet_caller(&mut self) -> Result<()> {
        let greeting = || {
            json!({
                "event": "begin",
                "folder": self.recorder.folder().path(),
                "step": self.state.steps,
                "steps": self.state.steps + self.source.length().saturating_sub(self.source.trained()),
                "steps_per_epoch": self.source.steps_per_epoch(),
                "updates_per_step": self.settings.updates_per_step(),
            })
        };
        self.terms = self.team.follow("the caller's terms", || caller::ask(greeting))?;
        Ok(())
    }

    pub(super) fn evaluates_at_both_ends(&self) -> bool {
        self.terms.as_ref().is_none_or(|terms| !terms.asks_for_evaluations)
    }

    /// Does what the caller asks, if there is one. Says whether the run may go on.
    pub(super) fn obey_caller(&mut self) -> Result<bool> {
        while self.terms.is_some() {
            let question = || json!({"event": "pause", "is_last": self.source.is_exhausted()});
            match self.team.follow("the caller's wish", || caller::ask(question))? {
                None | Some(Wish::GoOn) => break,
                Some(Wish::Stop) => return Ok(false),
                Some(Wish::Evaluate) => self.evaluate()?,
                Some(Wish::KeepBest) => {
                    self.save(|recorder, snapshot| recorder.write_best(snapshot.engine))?
                }
                Some(Wish::Save) => self.save(|recorder, snapshot| recorder.save_now(snapshot))?,
            }
        }
        Ok(true)
    }
}
