//! An episode of one reply to the task's prompt. It waits for nothing but the sampler, so it needs no thread.

use crate::episode::{Episode, Finish, Role, Task, Turn};
use crate::policy::Policy;
use crate::text::{Framing, Transcript};

/// What to ask the sampler, for every sample of one task.
pub struct SingleTurn {
    pub prompt_ids: Vec<u32>,
    pub max_tokens: usize,
}

impl SingleTurn {
    /// The error is the cause of the task's failure.
    pub fn new(policy: &Policy, task: &Task) -> Result<Self, String> {
        let prompt_ids = policy.encode(&Transcript::default(), &task.prompt, &Framing::default());
        let prompt_ids = prompt_ids.map_err(|refusal| refusal.to_string())?;
        Ok(Self { max_tokens: policy.room(prompt_ids.len()), prompt_ids })
    }

    /// The episode that the sampler's answer makes, or the cause of its failure.
    pub fn episode(
        &self,
        policy: &Policy,
        sample: usize,
        completion_ids: Vec<u32>,
        logprobs: Vec<f32>,
        finish: Finish,
        version: usize,
    ) -> Result<Episode, String> {
        let turn = policy.turn(Role::default(), self.prompt_ids.clone(), completion_ids, logprobs, finish);
        let turn = turn.map_err(|refusal| refusal.to_string())?;
        Ok(Episode::new(sample, vec![Turn { version, ..turn }]))
    }
}
