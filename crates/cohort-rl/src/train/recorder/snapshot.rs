//! A run between two steps, and how it is written: as a model, or as a checkpoint.

use cohort_engine::Engine;
use cohort_tasks::Tokenizer;

use super::{Recorder, State};
use crate::run_folder::checkpoint::{Order, Writing};
use crate::run_folder::{LogLengths, RunFolder};
use crate::support::error::Result;
use crate::train::source::Queue;

pub struct Snapshot<'a> {
    pub state: &'a State,
    pub engine: &'a mut Engine,
    queue: &'a Queue,
}

impl<'a> Snapshot<'a> {
    pub fn new(state: &'a State, engine: &'a mut Engine, queue: &'a Queue) -> Self {
        Self { state, engine, queue }
    }

    /// Whether a step failed after it had changed the weights. No checkpoint can hold that.
    pub fn is_mid_step(&self) -> bool {
        self.engine.updates() != self.state.updates
    }

    /// `logs` is what a run that resumes from it cuts its logs back to.
    pub fn begin_checkpoint(
        &mut self,
        recorder: &Recorder,
        order: &Order,
        logs: &LogLengths,
    ) -> Result<Writing> {
        let state = State { logs: logs.clone(), ..self.state.clone() };
        Writing::begin(order, &recorder.team, self.engine, |new| {
            self.queue.copy_to(new, state.position.queued_after(state.steps))?;
            state.write(new)?;
            recorder.copy_reference_to(new)
        })
    }
}

/// Saves the model under `name`, and its adapter, if it has one, under `adapter_name`.
pub fn write_model(
    folder: &RunFolder,
    name: &str,
    adapter_name: &str,
    engine: &mut Engine,
    tokenizer: &Tokenizer,
) -> Result<()> {
    folder.replace(name, |sink| {
        engine.save_model(sink.folder())?;
        sink.write(|new| Ok(tokenizer.save(new)?))
    })?;
    if engine.config().adapter.is_none() {
        return Ok(());
    }
    folder.replace(adapter_name, |sink| {
        engine.save_adapter(sink.folder())?;
        sink.write(|new| Ok(tokenizer.save_beside_adapter(new)?))
    })
}
