//! The user's own environment: a Python class behind `env_shim.py`.

use std::sync::Arc;

use cohort_verify::Reply;
use serde_json::{Value, json};

use super::{Environment, Step};
use crate::child::{Attempt, PythonName, Resident, Workers, show};
use crate::episode::Task;

pub(super) struct PythonEnv(Resident);

impl PythonEnv {
    pub fn new(class: &PythonName, workers: &Arc<Workers>) -> Self {
        Self(workers.resident(include_str!("env_shim.py"), vec![class.clone()]))
    }
}

impl Environment for PythonEnv {
    fn reset(&mut self, task: &Task, seed: u32, stop: &dyn Fn() -> bool) -> Attempt<String> {
        self.0.start(stop)?;
        self.0.request(json!({"task": task.briefing(), "seed": seed}), || false, stop)
    }

    fn step(&mut self, reply: &str, stop: &dyn Fn() -> bool) -> Attempt<Step> {
        let Reply { thinking, answer, .. } = Reply::read(reply);
        self.0.request(json!({"reply": reply, "thinking": thinking, "answer": answer}), || false, stop)
    }

    fn close(&mut self, stop: &dyn Fn() -> bool) {
        if self.0.is_running()
            && let Err(cause) = self.0.request::<Value>(json!({}), || false, stop)
            && !stop()
        {
            show(&format!("warning: the environment failed in `close`: {cause}"));
        }
    }

    fn check(&mut self, _: &Task) -> Attempt<()> {
        self.0.start(&|| false)
    }
}
