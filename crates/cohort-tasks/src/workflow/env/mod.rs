//! Environments: the model replies to an observation, and gets the next one, until the episode is over.

mod alfworld;
mod doors;
mod python;

use std::path::Path;
use std::sync::Arc;

use cohort_verify::Reply;
use serde::Deserialize;

use super::{Job, Player, WorkflowOptions};
use crate::child::{Attempt, Program, PythonName, Setback, Workers};
use crate::episode::{Ending, Feedback, Message, Prompt, Role, Task, Turn};
use crate::error::{Error, Result, excerpt, listing, suggestion};
use crate::hash::stable_hash;
use crate::policy::Session;

const ALFWORLD: &str = "alfworld";
const BUILT_IN: &[BuiltIn] = &[
    BuiltIn {
        name: ALFWORLD,
        is_in_process: false,
        make: |options, workers| Box::new(alfworld::AlfWorld::new(options, workers)),
    },
    BuiltIn { name: "doors", is_in_process: true, make: |_, _| Box::<doors::Doors>::default() },
    BuiltIn { name: "doors_sparse", is_in_process: true, make: |_, _| Box::new(doors::Doors::sparse()) },
];

#[derive(Clone, Debug)]
pub struct EnvSpec(Kind);

#[derive(Clone, Debug)]
enum Kind {
    BuiltIn(&'static BuiltIn),
    Python(PythonName),
}

#[derive(Debug)]
struct BuiltIn {
    name: &'static str,
    is_in_process: bool,
    make: fn(&WorkflowOptions, &Arc<Workers>) -> Box<dyn Environment>,
}

/// One instance plays one episode after another. `stop` turns true when a call should be given up.
trait Environment: Send {
    /// Equal tasks and seeds give equal starts.
    fn reset(&mut self, task: &Task, seed: u32, stop: &dyn Fn() -> bool) -> Attempt<String>;

    fn step(&mut self, reply: &str, stop: &dyn Fn() -> bool) -> Attempt<Step>;

    /// The episode is over, however it ended.
    fn close(&mut self, _stop: &dyn Fn() -> bool) {}

    /// What the model is shown. `recent` is the window of `workflow.history`.
    fn prompt(&self, recent: &[Exchange], observation: &str) -> Prompt {
        conversation(recent, observation)
    }

    /// Finds what would fail in every episode.
    fn check(&mut self, _example: &Task) -> Attempt<()> {
        Ok(())
    }
}

#[derive(Default, Deserialize)]
struct Step {
    observation: String,
    reward: f64,
    done: bool,
    invalid: bool,
    success: Option<bool>,
}

struct Exchange {
    observation: String,
    reply: String,
}

impl EnvSpec {
    pub fn parse(text: &str) -> Result<Self> {
        let built_in = BUILT_IN.iter().find(|built_in| built_in.name == text).map(Kind::BuiltIn);
        built_in.or_else(|| PythonName::parse(text).map(Kind::Python)).map(Self).ok_or_else(|| {
            let names = BUILT_IN.iter().map(|built_in| built_in.name);
            let name = excerpt(text);
            let hint = suggestion(text, names.clone());
            let names = listing(names);
            Error::input(format!(
                "there is no environment `{name}`{hint}. Give `file.py:Class`, or one of {names}"
            ))
        })
    }

    /// The setting with a full path, if it names a file in `folder`.
    pub fn anchored(&self, folder: &Path) -> Option<serde_json::Value> {
        let Kind::Python(class) = &self.0 else { return None };
        Some(Program::Python(class.clone()).anchored(folder))
    }

    pub(super) fn is_in_process(&self) -> bool {
        matches!(self.0, Kind::BuiltIn(BuiltIn { is_in_process: true, .. }))
    }

    pub(super) fn is_alfworld(&self) -> bool {
        matches!(self.0, Kind::BuiltIn(BuiltIn { name: ALFWORLD, .. }))
    }

    pub(super) fn player(&self, options: &WorkflowOptions, workers: &Arc<Workers>) -> impl Player + use<> {
        let environment: Box<dyn Environment> = match &self.0 {
            Kind::BuiltIn(built_in) => (built_in.make)(options, workers),
            Kind::Python(class) => Box::new(python::PythonEnv::new(class, workers)),
        };
        let thinking_note = match self.0 {
            Kind::BuiltIn(_) => {
                "the environment reads its action from what a reply says outside its thinking"
            }
            Kind::Python(_) => "`step` gets a reply with its thinking; `reply.answer` is the part after that",
        };
        EnvPlayer { environment, thinking_note, max_turns: options.max_turns, history: options.history }
    }
}

struct EnvPlayer {
    environment: Box<dyn Environment>,
    /// What the user is told when the model first thinks.
    thinking_note: &'static str,
    max_turns: usize,
    history: Option<usize>,
}

impl Player for EnvPlayer {
    fn play(
        &mut self,
        job: &Job,
        session: &Arc<Session>,
        stop: &dyn Fn() -> bool,
    ) -> Attempt<(Vec<Turn>, Ending)> {
        let episode = self.take_turns(job, session, stop);
        self.environment.close(stop);
        episode
    }

    fn check(&mut self, example: &Task) -> Attempt<()> {
        self.environment.check(example)
    }
}

impl EnvPlayer {
    fn take_turns(
        &mut self,
        job: &Job,
        session: &Arc<Session>,
        stop: &dyn Fn() -> bool,
    ) -> Attempt<(Vec<Turn>, Ending)> {
        let blame = |call| {
            move |setback: Setback| {
                setback.reworded(|cause| format!("the environment failed in `{call}`: {cause}"))
            }
        };
        let mut observation = self.environment.reset(job.task, job.seed, stop).map_err(blame("reset"))?;
        let mut past = Vec::<Exchange>::new();
        let mut feedback = Vec::new();
        let mut success = None;
        while past.len() < self.max_turns {
            let recent = &past[self.history.map_or(0, |window| past.len().saturating_sub(window))..];
            let prompt = match self.environment.prompt(recent, &observation) {
                Prompt::Messages(messages) if !session.is_chat() => Prompt::Text(
                    messages.iter().map(|message| message.content.as_str()).collect::<Vec<_>>().join("\n"),
                ),
                prompt => prompt,
            };
            let reply = session.ask(Role::default(), &prompt)?;
            if Reply::read(&reply).thinking.is_some() {
                session.note(self.thinking_note);
            }
            let step = self.environment.step(&reply, stop).map_err(blame("step"))?;
            let state = stable_hash(observation.as_bytes());
            feedback.push(Feedback { state, reward: step.reward, invalid: step.invalid });
            past.push(Exchange { observation: std::mem::replace(&mut observation, step.observation), reply });
            success = success.max(step.success);
            if step.done {
                break;
            }
        }
        let reward: f64 = feedback.iter().map(|feedback| feedback.reward).sum();
        if !reward.is_finite() {
            return Err(format!("the environment's rewards add up to {reward}").into());
        }
        let turns =
            session.take_turns().into_iter().zip(feedback).map(|(turn, feedback)| Turn { feedback, ..turn });
        Ok((turns.collect(), Ending { reward: Some(reward), success, ..Ending::default() }))
    }
}

/// Observations as the user's messages, and replies as the assistant's.
fn conversation(recent: &[Exchange], observation: &str) -> Prompt {
    if recent.is_empty() {
        return Prompt::Text(observation.to_owned());
    }
    let earlier = recent.iter().flat_map(|Exchange { observation, reply }| {
        [Message::new("user", observation), Message::new("assistant", reply)]
    });
    Prompt::Messages(earlier.chain([Message::new("user", observation)]).collect())
}
