//! A reward that is a Python function, behind `shim.py`.
//!
//! A request begins a call or waits a moment, and its reply has the verdicts that are ready by then. Those of a
//! plain function are ready at once. An async function's calls go on while later ones begin.

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::call::{Answer, Call, Ended};
use super::{Process, TICK};
use crate::child::{Attempt, PythonName, Resident, Setback, Timeout, Timer};
use crate::episode::{Outcome, Part};
use crate::rewards::{Logs, Progress, RewardOptions};

pub(super) struct FunctionReward {
    resident: Resident,
    kwargs: Map<String, Value>,
    /// How many rows its open calls may hold together.
    room: usize,
    open: BTreeMap<u64, OpenCall>,
    calls_begun: u64,
    timeout: Timeout,
    /// Starts over when any call begins or ends, since calls may queue for the function's own semaphore.
    patience: Timer,
    /// Whether its calls have been seen to block, as on a subprocess. Then each may hold up all the others.
    has_blocked: bool,
}

struct OpenCall {
    call: Call,
    answers: Vec<Answer>,
}

/// The shim's word on the next row of a call.
#[derive(Deserialize)]
struct Verdict {
    call: u64,
    reward: Option<f64>,
    error: Option<String>,
    #[serde(default)]
    may_pass: bool,
    #[serde(default)]
    logs: Logs,
}

impl FunctionReward {
    pub fn start(function: PythonName, kwargs: Map<String, Value>, options: &RewardOptions) -> Attempt<Self> {
        let timeout = Timeout::Reward(options.timeout);
        let mut resident =
            Resident::new(include_str!("shim.py"), vec![function], options.python.clone(), timeout);
        resident.start(&|| false)?;
        if !kwargs.is_empty() {
            resident.request::<Value>(json!({"check": kwargs}), || false, &|| false)?;
        }
        Ok(Self {
            resident,
            kwargs,
            room: options.concurrency / options.workers,
            open: BTreeMap::new(),
            calls_begun: 0,
            timeout,
            patience: Timer::new(options.timeout),
            has_blocked: false,
        })
    }

    fn exchange(&mut self, request: Value, stop: &dyn Fn() -> bool) -> Vec<Ended> {
        let limit = self.timeout.limit();
        // The reply comes only after every call that could run has had its turn.
        let mut other_calls = Timer::new(limit * self.open.len().saturating_sub(1) as u32);
        let started = Instant::now();
        let verdicts: Vec<Verdict> =
            match self.resident.request(request, || !other_calls.left().is_zero(), stop) {
                Ok(verdicts) => verdicts,
                Err(setback) => return self.abandon(&setback),
            };
        if !self.has_blocked && started.elapsed() > TICK + limit / 10 {
            self.has_blocked = true;
            self.renew_patience();
        }
        for verdict in verdicts {
            self.renew_patience();
            match self.open.get_mut(&verdict.call) {
                Some(open) => open.answers.push(verdict.answer()),
                None => return self.abandon(&"it sent a reply to another request".into()),
            }
        }
        let answered = self.open.extract_if(.., |_, open| open.answers.len() >= open.call.rows.len());
        answered.map(|(_, OpenCall { call, answers })| Ended { call, answers: Ok(answers) }).collect()
    }

    fn renew_patience(&mut self) {
        let turns = if self.has_blocked { self.open.len() } else { 1 };
        self.patience = Timer::new(self.timeout.limit() * turns as u32);
    }

    /// Ends the process, and every open call with it.
    fn abandon(&mut self, setback: &Setback) -> Vec<Ended> {
        self.resident.retire();
        let open = mem::take(&mut self.open).into_values();
        open.map(|open| Ended { call: open.call, answers: Err(setback.clone()) }).collect()
    }
}

impl Process for FunctionReward {
    fn has_room_for(&self, call: &Call) -> bool {
        let all = || self.open.values().map(|open| &open.call).chain([call]);
        let rows: usize = all().map(|call| call.rows.len()).sum();
        self.open.is_empty() || rows <= self.room && all().all(|call| !call.goes_alone)
    }

    fn begin(&mut self, call: Call, stop: &dyn Fn() -> bool) -> Vec<Ended> {
        if self.open.is_empty()
            && let Err(setback) = self.resident.start(stop)
        {
            return vec![Ended { call, answers: Err(setback) }];
        }
        self.calls_begun += 1;
        let request = json!({
            "call": self.calls_begun,
            "rows": call.requests(),
            "trainer_state": trainer_state(call.batch.progress),
            "kwargs": self.kwargs,
        });
        self.open.insert(self.calls_begun, OpenCall { call, answers: Vec::new() });
        self.renew_patience();
        self.exchange(request, stop)
    }

    fn wait(&mut self, stop: &dyn Fn() -> bool) -> Option<Vec<Ended>> {
        if self.open.is_empty() {
            return None;
        }
        Some(match self.patience.left().is_zero() {
            true => self.abandon(&self.timeout.missed()),
            false => self.exchange(json!({"wait": TICK.as_secs_f64()}), stop),
        })
    }
}

impl Verdict {
    fn answer(self) -> Answer {
        match self.error {
            Some(cause) if self.may_pass => Answer::Raised(cause),
            Some(cause) => Answer::Final(Err(cause)),
            None => {
                let outcome = self.reward.map_or(Outcome::NoOpinion, Outcome::Value);
                Answer::Final(Ok(Part { logs: self.logs, ..outcome.into() }))
            }
        }
    }
}

/// The fields of transformers' `TrainerState` that have a meaning here.
fn trainer_state(progress: Progress) -> Value {
    let Progress { steps_done, steps, steps_per_epoch, rank, local_rank } = progress;
    let steps_per_epoch = if steps_per_epoch == 0 { steps.max(1) } else { steps_per_epoch };
    json!({
        "global_step": steps_done,
        "max_steps": steps,
        "epoch": steps_done as f64 / steps_per_epoch as f64,
        "num_train_epochs": steps.div_ceil(steps_per_epoch),
        "logging_steps": 1,
        "is_world_process_zero": rank == 0,
        "is_local_process_zero": local_rank == 0,
    })
}
