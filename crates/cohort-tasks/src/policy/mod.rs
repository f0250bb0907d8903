//! The model as workflows see it: something that takes a call and sends tokens back, from another thread.

mod incoming;
mod session;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use tokio::sync::mpsc::UnboundedSender;

use crate::episode::{Episode, Failure, Feedback, Finish, Prompt, Role, Turn};
use crate::text::{Framing, Tokenizer, Transcript};
pub(crate) use incoming::Incoming;
pub(crate) use session::{Question, Refusal, Session};

#[derive(Clone)]
pub struct Policy {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) limits: Limits,
    pub(crate) events: Sender<Event>,
    /// The number of the job whose calls it takes.
    pub(crate) job: usize,
}

/// In tokens.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub prompt: usize,
    pub completion: usize,
    /// A prompt and its completion together.
    pub row: usize,
}

/// What the sampler's thread hears from the others.
pub enum Event {
    Call(Call),
    /// The job of this number is over.
    Ended(usize, Result<Episode, Failure>),
}

/// A request for one completion.
pub struct Call {
    /// The number of the job that makes it.
    pub job: usize,
    pub prompt_ids: Vec<u32>,
    pub max_tokens: usize,
    /// What the caller would like, if it said.
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    /// Task, sample and turn: what tells this call's random draws from any other's.
    pub coordinates: [usize; 3],
    /// Whether it wants each token as it is drawn, and not all at the end.
    pub is_watched: bool,
    replies: UnboundedSender<Drawn>,
}

pub enum Drawn {
    Token {
        id: u32,
        logprob: f32,
        /// As a [`Turn`] has it.
        version: usize,
    },
    End(Finish),
    /// The sampler cannot take the call, for this reason.
    Refused(String),
}

impl Policy {
    pub fn new(tokenizer: Arc<Tokenizer>, limits: Limits) -> (Self, Receiver<Event>) {
        let (events, inbox) = mpsc::channel();
        (Self { tokenizer, limits, events, job: 0 }, inbox)
    }

    pub(crate) fn encode(
        &self,
        transcript: &Transcript,
        prompt: &Prompt,
        framing: &Framing,
    ) -> Result<Vec<u32>, Refusal> {
        let limit = self.limits.prompt;
        let rendered =
            self.tokenizer.render_within(prompt, framing, limit)?.ok_or(Refusal::TooLong { limit })?;
        match transcript.encode(&self.tokenizer, &rendered)? {
            ids if ids.is_empty() => Err(Refusal::Unreadable("the prompt is empty".to_owned())),
            ids if ids.len() > limit => Err(Refusal::TooLong { limit }),
            ids => Ok(ids),
        }
    }

    /// The most tokens that a reply to a prompt of this length may have.
    pub(crate) fn room(&self, prompt_tokens: usize) -> usize {
        self.limits.completion.min(self.limits.row - prompt_tokens)
    }

    pub(crate) fn turn(
        &self,
        role: Role,
        prompt_ids: Vec<u32>,
        completion_ids: Vec<u32>,
        logprobs: Vec<f32>,
        finish: Finish,
    ) -> Result<Turn, Refusal> {
        Ok(Turn {
            text: self.tokenizer.decode(&completion_ids)?,
            opening: self.tokenizer.opening(&prompt_ids)?,
            feedback: Feedback::default(),
            version: 0,
            role,
            prompt_ids,
            completion_ids,
            logprobs,
            finish,
        })
    }
}

impl Call {
    pub fn send(&self, drawn: Drawn) {
        self.replies.send(drawn).ok();
    }

    /// The caller has met a stop string, or gone away.
    pub fn is_abandoned(&self) -> bool {
        self.replies.is_closed()
    }
}
