//! The user's own rewards: a command that speaks JSON Lines, or a Python function.

mod command;
mod function;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use super::worker::{Judge, Judgement};
use super::{RewardOptions, ScoringRequest};
use crate::child::{Attempt, Program, Setback};
use crate::episode::{Episode, Task, with_plain_names};
use command::CommandReward;
use function::FunctionReward;

/// After this many time-outs in a row the rest of a collection is not tried, which bounds what a hang costs.
const MOST_TIMEOUTS: usize = 2;

pub(super) struct External {
    process: Process,
    closing: Arc<AtomicBool>,
    /// The causes of the latest time-outs in a row, in this collection.
    timeouts: Vec<String>,
}

enum Process {
    Command(CommandReward),
    Function(FunctionReward),
}

impl External {
    pub fn start(program: Program, options: &RewardOptions, closing: Arc<AtomicBool>) -> Attempt<Self> {
        let process = match program {
            Program::Command(words) => Process::Command(CommandReward::start(words, options.timeout)?),
            Program::Python(function) => Process::Function(FunctionReward::start(function, options)?),
        };
        Ok(Self { process, closing, timeouts: Vec::new() })
    }

    fn score(&mut self, batch: &ScoringRequest, earlier: &mut [Judgement]) -> Attempt<Vec<Judgement>> {
        if let Some(cause) = self.timeouts.get(MOST_TIMEOUTS - 1) {
            return Err(cause.as_str().into());
        }
        let stop = || self.closing.load(Ordering::Relaxed);
        let judgements = match &mut self.process {
            Process::Command(command) => command.score(&requests(batch), earlier, &stop),
            Process::Function(function) => function.score(requests(batch), batch.progress, &stop),
        };
        match &judgements {
            Err(Setback::Late(cause)) => self.timeouts.push(cause.clone()),
            _ => self.timeouts.clear(),
        }
        judgements
    }
}

impl Judge for External {
    fn judge(&mut self, batch: &ScoringRequest, collection: &mut Vec<Judgement>) {
        if batch.opens_collection {
            self.timeouts.clear();
        }
        let count = batch.rows().count();
        if count > 0 {
            let judgements = self.score(batch, collection);
            collection.extend(judgements.unwrap_or_else(|cause| vec![Err(cause.to_string()); count]));
        }
    }

    fn conclude(&mut self, collection: &mut [Judgement]) {
        if let Process::Command(command) = &mut self.process {
            command.conclude(collection, &|| self.closing.load(Ordering::Relaxed));
        }
    }
}

fn requests(batch: &ScoringRequest) -> Vec<Value> {
    let request = |(task, episode): (&Task, &Episode)| {
        let (completion, completion_ids) = episode.completion();
        json!({
            "prompt": task.prompt,
            "completion": completion,
            "completion_ids": completion_ids,
            "answer": task.answer,
            "columns": with_plain_names(&task.columns),
            "steps_done": batch.progress.steps_done,
            "steps": batch.progress.steps,
        })
    };
    batch.rows().map(request).collect()
}
