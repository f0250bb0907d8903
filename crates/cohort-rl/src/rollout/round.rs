//! What a round of episodes asks of the sampler.

use cohort_engine::{Request, Sampling};
use cohort_tasks::{Call, Limits, Task};

use super::failures::Occasion;
use super::tasks::TaskSet;
use crate::settings::Settings;
use crate::support::random::Stream;

/// How some tasks are played: for one step, or for one evaluation.
#[derive(Clone)]
pub struct Round {
    pub(super) activity: String,
    pub(super) samples: usize,
    sampling: Sampling,
    pub(super) stop: Vec<String>,
    pub(super) limits: Limits,
    stream: Stream,
    seed: u64,
    step: usize,
    pub occasion: Occasion,
}

impl Round {
    pub fn training(settings: &Settings, tasks: &TaskSet, step: usize) -> Self {
        let samples = settings.algorithm.rollouts_per_prompt(settings.rollout.group_size);
        let others_follow = tasks.all.len() > 1 && settings.steps != Some(1);
        Self {
            activity: format!("sampling for step {step}"),
            samples,
            sampling: sampling(settings),
            stop: settings.rollout.stop.clone(),
            limits: tasks.limits,
            stream: Stream::Rollout,
            seed: settings.seed,
            step,
            occasion: Occasion { data: "training", others_follow },
        }
    }

    /// Every evaluation makes the same random draws, so two of them differ only by the model.
    pub fn evaluation(settings: &Settings, tasks: &TaskSet) -> Self {
        let sampling = Sampling { temperature: settings.eval_temperature(), ..sampling(settings) };
        Self {
            activity: "evaluating".to_owned(),
            samples: settings.eval.samples,
            sampling,
            stop: settings.rollout.stop.clone(),
            limits: tasks.limits,
            stream: Stream::Evaluation,
            seed: settings.seed,
            step: 0,
            occasion: Occasion { data: "test", others_follow: false },
        }
    }

    /// The same, drawn as training draws.
    pub fn at_training_temperature(settings: &Settings, tasks: &TaskSet) -> Self {
        Self { sampling: sampling(settings), ..Self::evaluation(settings, tasks) }
    }

    /// Whether an update will learn from it.
    pub(super) fn is_for_training(&self) -> bool {
        matches!(self.stream, Stream::Rollout)
    }

    /// The same for all episodes of the task, so that they start alike.
    pub(super) fn seed_of(&self, task: &Task) -> u32 {
        Stream::Start.key(self.seed, &[self.stream as usize, self.step, task.index]) as u32
    }

    /// The run decides how to sample, whatever a caller would like: the trainer must see what the sampler saw.
    /// `coordinates` are the task, the sample and the turn.
    pub(super) fn request(&self, prompt_ids: &[u32], max_tokens: usize, coordinates: [usize; 3]) -> Request {
        let key = self.stream.key(self.seed, &[&[self.step][..], &coordinates].concat());
        let sampling = Sampling { max_tokens, ..self.sampling };
        Request { prompt: prompt_ids.to_vec(), sampling, key }
    }

    pub(super) fn overrules(&self, call: &Call) -> bool {
        call.temperature.is_some_and(|wish| wish != self.sampling.temperature)
            || call.top_p.is_some_and(|wish| wish != self.sampling.top_p)
    }
}

pub fn sampling(settings: &Settings) -> Sampling {
    let rollout = &settings.rollout;
    Sampling {
        temperature: rollout.temperature,
        top_p: rollout.top_p,
        top_k: rollout.top_k,
        min_p: rollout.min_p,
        max_tokens: rollout.max_tokens,
    }
}
