//! Tells the report how the run stands.

use super::{Recorder, Standing};
use crate::run_folder::report::Upkeep;
use crate::run_folder::status::{Stage, Status};
use crate::support::error::{Error, Result};

pub struct Reporting {
    status: Status,
    /// From the run's first result on. Until then, a run that fails must be able to take its files away.
    upkeep: Option<Upkeep>,
    has_tried_upkeep: bool,
}

impl Reporting {
    pub fn new(step: usize) -> Self {
        Self { status: Status::new(Stage::Running, step, None), upkeep: None, has_tried_upkeep: false }
    }

    pub fn advance(&mut self, standing: Standing) {
        self.status.step = standing.step;
        self.status.steps = Some(standing.last_step());
    }
}

/// After a panic, the thread would otherwise hold the folder's lock for a while.
impl Drop for Reporting {
    fn drop(&mut self) {
        self.upkeep.take().into_iter().for_each(Upkeep::abandon);
    }
}

impl Recorder<'_> {
    pub fn expect_steps(&mut self, left: usize) {
        let status = &mut self.reporting.status;
        status.steps = Some(status.step + left);
    }

    pub(super) fn update_report(&mut self) {
        let status = self.reporting.status.clone();
        if let Some(upkeep) = &self.reporting.upkeep {
            return upkeep.tell(status, self.logged.clone());
        }
        if self.folder.has_started() && !std::mem::replace(&mut self.reporting.has_tried_upkeep, true) {
            match Upkeep::start(&self.folder, status, self.logged.clone()) {
                Ok(upkeep) => self.reporting.upkeep = upkeep,
                Err(error) => self.warn_of_report(&error),
            }
        }
    }

    pub fn finish_report(&mut self, verdict: &Result<()>) {
        if !self.folder.has_started() {
            return;
        }
        let mut status = self.reporting.status.clone();
        let has_steps_left = status.steps.is_some_and(|steps| status.step < steps);
        status.state = match verdict {
            Ok(()) if !has_steps_left => Stage::Finished,
            Ok(()) | Err(Error::Interrupted | Error::OutputClosed) => Stage::Stopped,
            Err(_) => Stage::Failed,
        };
        status.reason = match verdict {
            Ok(()) => has_steps_left.then(|| "the program that started it asked it to stop".to_owned()),
            Err(Error::Interrupted) => Some("interrupted, by Ctrl-C or another signal".to_owned()),
            Err(error) => Some(error.to_string()),
        };
        if let Err(error) = Upkeep::finish(self.reporting.upkeep.take(), &self.folder, status) {
            self.warn_of_report(&error);
        }
    }

    fn warn_of_report(&self, error: &Error) {
        // A folder that is lost stops the run, with a message of its own.
        if self.folder.check().is_ok() {
            self.progress.say(format!("warning: the report is not up to date: {error}"));
        }
    }
}
