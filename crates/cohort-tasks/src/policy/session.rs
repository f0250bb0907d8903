//! One episode's access to the model. It records each turn with the context that it was sampled from.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use tokio::sync::mpsc;

use super::{Call, Event, Incoming, Policy};
use crate::episode::{Finish, Prompt, Role, Turn};
use crate::hash::stable_hash;
use crate::text::{Framing, Transcript};

pub(crate) struct Session {
    pub(super) policy: Policy,
    task: usize,
    sample: usize,
    most_turns: usize,
    record: Mutex<Record>,
}

struct Record {
    /// In the order they were asked for. `None` until a turn is finished.
    turns: Vec<Option<Turn>>,
    transcript: Transcript,
    /// How often each prompt was asked, by its hash.
    repeats: HashMap<u64, usize>,
    open_calls: usize,
    last_answered: Instant,
}

/// What a turn asks of the model.
#[derive(Clone, Default)]
pub(crate) struct Question {
    pub role: Role,
    pub framing: Framing,
    pub stop: Vec<String>,
    pub max_tokens: Option<usize>,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub is_streamed: bool,
    /// Whether other questions of the episode may race with it, so that their order must not decide its draws.
    pub may_race: bool,
}

pub(crate) enum Refusal {
    TooLong { limit: usize },
    TooManyTurns { limit: usize },
    Unreadable(String),
    Closed,
}

impl Session {
    pub fn new(policy: Policy, task: usize, sample: usize, most_turns: usize) -> Arc<Self> {
        let record = Record {
            turns: Vec::new(),
            transcript: Transcript::default(),
            repeats: HashMap::new(),
            open_calls: 0,
            last_answered: Instant::now(),
        };
        Arc::new(Self { policy, task, sample, most_turns, record: Mutex::new(record) })
    }

    /// Plays one turn, and gives its whole text.
    pub fn ask(self: &Arc<Self>, role: Role, prompt: &Prompt) -> Result<String, String> {
        self.ask_with(prompt, Question { role, ..Question::default() })
    }

    pub fn ask_with(self: &Arc<Self>, prompt: &Prompt, question: Question) -> Result<String, String> {
        let turn = self.begin(prompt, question).and_then(Incoming::wait);
        turn.map(|turn| turn.whole_text()).map_err(|refusal| refusal.to_string())
    }

    pub fn begin(self: &Arc<Self>, prompt: &Prompt, question: Question) -> Result<Incoming, Refusal> {
        let prompt_ids = self.policy.encode(&self.record().transcript, prompt, &question.framing)?;
        self.begin_after(prompt_ids, question)
    }

    /// `prompt_ids` must be within the policy's limit.
    pub fn begin_after(
        self: &Arc<Self>,
        prompt_ids: Vec<u32>,
        question: Question,
    ) -> Result<Incoming, Refusal> {
        let mut record = self.record();
        if record.turns.len() == self.most_turns {
            return Err(Refusal::TooManyTurns { limit: self.most_turns });
        }
        let number = record.turns.len();
        let turn = if question.may_race { record.name_by_content(&prompt_ids) } else { number };
        let room = self.policy.room(prompt_ids.len());
        let (replies, drawn) = mpsc::unbounded_channel();
        let call = Call {
            job: self.policy.job,
            prompt_ids: prompt_ids.clone(),
            max_tokens: question.max_tokens.map_or(room, |wanted| wanted.min(room)),
            temperature: question.temperature,
            top_p: question.top_p,
            coordinates: [self.task, self.sample, turn],
            is_watched: question.is_streamed || !question.stop.is_empty(),
            replies,
        };
        let unfinished = self.policy.turn(question.role, prompt_ids, Vec::new(), Vec::new(), Finish::Stop)?;
        self.policy.events.send(Event::Call(call)).map_err(|_| Refusal::Closed)?;
        record.turns.push(None);
        record.open_calls += 1;
        Ok(Incoming::new(Arc::clone(self), number, question.stop, drawn, unfinished))
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Whether text goes through the chat template.
    pub fn is_chat(&self) -> bool {
        self.policy.tokenizer.is_chat()
    }

    /// Tells the user, once in a run, something about how prompts are made or replies are read.
    pub fn note(&self, note: &str) {
        self.policy.tokenizer.notes.tell_once(note);
    }

    /// When the model last finished a call. `None` while it works on one.
    pub fn idle_since(&self) -> Option<Instant> {
        let record = self.record();
        (record.open_calls == 0).then_some(record.last_answered)
    }

    /// The finished turns.
    pub fn take_turns(&self) -> Vec<Turn> {
        self.record().turns.iter_mut().filter_map(Option::take).collect()
    }

    pub(super) fn keep(&self, number: usize, turn: Turn) {
        let mut record = self.record();
        if record.turns.len() < self.most_turns {
            record.transcript.add(&self.policy.tokenizer, &turn.prompt_ids, &turn.completion_ids);
        }
        record.turns[number] = Some(turn);
    }

    pub(super) fn close_call(&self) {
        let mut record = self.record();
        record.open_calls -= 1;
        record.last_answered = Instant::now();
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().expect("no holder panics")
    }
}

impl Record {
    fn name_by_content(&mut self, prompt_ids: &[u32]) -> usize {
        let hash = stable_hash(&prompt_ids.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
        let repeats = self.repeats.entry(hash).or_default();
        *repeats += 1;
        (hash as usize).wrapping_add(*repeats)
    }
}

impl From<crate::Error> for Refusal {
    fn from(error: crate::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::TooLong { limit } => write!(
                f,
                "a prompt has more than the {limit} tokens that rollout.max_prompt_tokens and the model's \
                 context allow"
            ),
            Self::TooManyTurns { limit } => write!(f, "the episode has had its workflow.max_turns={limit}"),
            Self::Unreadable(cause) => f.write_str(cause),
            Self::Closed => f.write_str(crate::child::ENDING),
        }
    }
}
