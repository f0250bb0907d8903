//! A reward that is a Python function, behind `shim.py`.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::child::{Attempt, PythonName, Resident, Timeout};
use crate::episode::Outcome;
use crate::rewards::worker::Judgement;
use crate::rewards::{Progress, RewardOptions};

pub(super) struct FunctionReward(Resident);

/// The shim's reply for one row.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Reward(Option<f64>),
    Error(String),
}

impl FunctionReward {
    pub fn start(function: PythonName, options: &RewardOptions) -> Attempt<Self> {
        let timeout = Timeout::Reward(options.timeout);
        let mut worker =
            Resident::new(include_str!("shim.py"), vec![function], options.python.clone(), timeout);
        worker.start(&|| false)?;
        Ok(Self(worker))
    }

    pub fn score(
        &mut self,
        rows: Vec<Value>,
        progress: Progress,
        stop: &dyn Fn() -> bool,
    ) -> Attempt<Vec<Judgement>> {
        self.0.start(stop)?;
        let request = json!({"rows": rows, "trainer_state": trainer_state(progress)});
        let verdicts: Vec<Verdict> = self.0.request(request, || false, stop)?;
        if verdicts.len() != rows.len() {
            return Err(
                format!("it returned {} rewards for {} completions", verdicts.len(), rows.len()).into()
            );
        }
        let judgement = |verdict| match verdict {
            Verdict::Reward(reward) => Ok(reward.map_or(Outcome::NoOpinion, Outcome::Value).into()),
            Verdict::Error(cause) => Err(cause),
        };
        Ok(verdicts.into_iter().map(judgement).collect())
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
