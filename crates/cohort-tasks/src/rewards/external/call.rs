//! One call of a user's reward, and what came of it.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use crate::child::Attempt;
use crate::episode::{Episode, Outcome, Task, with_plain_names};
use crate::rewards::ScoringRequest;
use crate::rewards::lane::{Judged, Judgement};

pub(super) struct Call {
    pub batch: Arc<ScoringRequest>,
    /// One for each of the batch's rows, as earlier tries have left them.
    pub judgements: Vec<Judgement>,
    /// Which of the batch's rows it asks about, in rising order. A retry has only those that failed.
    pub rows: Vec<usize>,
    /// How many tries came before it.
    pub retries: u32,
    pub due: Instant,
    /// After a crash, so that the call that caused it cannot take others with it again.
    pub goes_alone: bool,
}

pub(super) struct Ended {
    pub call: Call,
    /// One for each of its rows, unless the process failed.
    pub answers: Attempt<Vec<Answer>>,
}

#[derive(Clone)]
pub(super) enum Answer {
    Final(Judgement),
    /// A failure that may pass, such as a lost connection.
    Raised(String),
}

impl Call {
    pub fn new(batch: Arc<ScoringRequest>) -> Self {
        let rows = Vec::from_iter(0..batch.rows().count());
        let judgements = vec![Ok(Outcome::Failed.into()); rows.len()];
        Self { batch, judgements, rows, retries: 0, due: Instant::now(), goes_alone: false }
    }

    /// With no further try.
    pub fn judged(self) -> Judged {
        Judged { position: self.batch.position, judgements: self.judgements }
    }

    /// What the reward is told of each row.
    pub fn requests(&self) -> Vec<Value> {
        let batch = &self.batch;
        let request = |(task, episode): (&Task, &Episode)| {
            let (completion, completion_ids) = episode.completion();
            let mut request = json!({
                "prompt": task.prompt,
                "completion": completion,
                "completion_ids": completion_ids,
                "answer": task.answer,
                "columns": with_plain_names(&task.columns),
                "steps_done": batch.progress.steps_done,
                "steps": batch.progress.steps,
            });
            if let Some(tool_use) = &episode.ending.tool_use {
                request["prompt"] = json!(tool_use.prompt);
                request["completion_ids"] = episode.ids_after_prompt().into();
                request["messages"] = json!(tool_use.messages);
                request["environment"] = json!(tool_use.environment);
            }
            request
        };
        let all = Vec::from_iter(batch.rows());
        self.rows.iter().map(|&row| request(all[row])).collect()
    }
}
