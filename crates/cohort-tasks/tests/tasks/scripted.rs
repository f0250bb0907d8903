//! A policy whose replies a test writes, in place of a model.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use cohort_tasks::{
    Call, ChatOptions, Drawn, Event, Finish, Group, Jobs, Limits, Policy, Prompt, Task, Tokenizer,
    WorkerLimit, Workflow, WorkflowOptions, WorkflowSpec,
};
use serde_json::Value;

use crate::support::model;

pub const PROMPT_LIMIT: usize = 20_000;

pub struct Script {
    pub tokenizer: Arc<Tokenizer>,
    pub policy: Policy,
    pub events: Receiver<Event>,
    plain: Tokenizer,
}

impl Script {
    pub fn new() -> Self {
        Self::with(Tokenizer::load(&model("qwen2"), ChatOptions::default()).unwrap())
    }

    pub fn with(tokenizer: Tokenizer) -> Self {
        let plain = Tokenizer::load(&model("qwen2"), ChatOptions { chat: Some(false), ..Default::default() })
            .unwrap();
        let tokenizer = Arc::new(tokenizer);
        let limits = Limits { prompt: PROMPT_LIMIT, completion: 500, row: 30_000 };
        let (policy, events) = Policy::new(Arc::clone(&tokenizer), limits);
        Self { tokenizer, policy, events, plain }
    }

    /// Writes `text` a character at a time, as no tokenizer would, and ends the turn.
    pub fn answer(&self, call: &Call, text: &str) {
        let pieces = text.chars().map(String::from).chain(["<|end_of_turn|>".to_owned()]);
        for id in pieces.flat_map(|piece| self.plain.encode_prompt(&Prompt::Text(piece)).unwrap()) {
            call.send(Drawn::Token { id, logprob: -1.0, version: 0 });
        }
        call.send(Drawn::End(Finish::Stop));
    }

    pub fn next_call(&self) -> Call {
        match self.events.recv_timeout(Duration::from_secs(60)).unwrap() {
            Event::Call(call) => call,
            Event::Ended(..) => panic!("an episode ended"),
        }
    }

    /// Plays each task `samples` times. `reply` gets a prompt's text, and its task, sample and turn.
    pub fn play(
        &self,
        (spec, options): (WorkflowSpec, WorkflowOptions),
        tasks: &[Task],
        samples: usize,
        mut reply: impl FnMut(&str, [usize; 3]) -> String,
    ) -> Vec<Group> {
        let mut workflow = Workflow::start(spec, &options, tasks.first()).unwrap();
        let begin = |(position, task): (usize, &Task)| {
            let jobs =
                Jobs { task, seed: task.index as u32, numbers: position * samples..(position + 1) * samples };
            workflow.play(jobs, &self.policy).expect("it has several turns")
        };
        let _playing = Vec::from_iter(tasks.iter().enumerate().map(begin));
        let mut groups: Vec<_> = tasks.iter().map(|task| Group::new(task.clone(), Vec::new())).collect();
        for _ in 0..tasks.len() * samples {
            let (job, outcome) = loop {
                match self.events.recv().unwrap() {
                    Event::Call(call) => {
                        let prompt = self.tokenizer.spell(&call.prompt_ids).unwrap();
                        self.answer(&call, &reply(&prompt, call.coordinates));
                    }
                    Event::Ended(job, outcome) => break (job, outcome),
                }
            };
            groups[job / samples].add(outcome);
        }
        groups
    }
}

pub fn options(max_turns: usize, history: Option<usize>) -> WorkflowOptions {
    WorkflowOptions {
        max_turns,
        max_tokens: None,
        history,
        timeout: Duration::from_secs(60),
        workers: WorkerLimit::Given(2),
        episodes_per_worker: 1,
        python: None,
    }
}

/// Tasks with these columns, and no prompt unless one is called so.
pub fn tasks(rows: impl IntoIterator<Item = Value>) -> Vec<Task> {
    let task = |(index, row): (usize, Value)| Task {
        index,
        prompt: Prompt::Text(row["prompt"].as_str().unwrap_or_default().to_owned()),
        answer: None,
        columns: row.as_object().unwrap().clone().into(),
    };
    rows.into_iter().enumerate().map(task).collect()
}
