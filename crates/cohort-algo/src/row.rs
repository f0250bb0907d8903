//! What the pipeline knows of one completion.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::Settings;

/// One completion; in multi-turn work, one step of one agent. Token arrays are as long as `mask`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Row {
    /// Like the other keys, only ever compared for equality.
    #[serde(deserialize_with = "key")]
    pub prompt: u64,
    /// Unique across the batch. An episode's rows are in time order.
    #[serde(deserialize_with = "key")]
    pub episode: u64,
    #[serde(default, deserialize_with = "key")]
    pub role: u64,
    /// The environment's state before this step.
    #[serde(default, deserialize_with = "key")]
    pub state: u64,
    /// One per reward function. `None` is no opinion; NaN or an infinity leaves the whole row unscored.
    pub rewards: Vec<Option<f64>>,
    /// How many of the answer checks among those functions found the row right. `None` if none judged it.
    #[serde(skip)]
    pub passed_checks: Option<usize>,
    #[serde(default)]
    pub step_reward: f64,
    /// The environment refused this step's action.
    #[serde(default)]
    pub invalid: bool,
    /// The completion hit the length limit.
    #[serde(default)]
    pub truncated: bool,
    /// A uniform random number, for random selection.
    #[serde(default)]
    pub draw: f64,
    /// True for the tokens that the policy wrote.
    #[serde(deserialize_with = "bits")]
    pub mask: Vec<bool>,
    /// As reported during generation.
    pub sampler_logp: Vec<f64>,
    /// Under the weights at the start of the batch. Give it when [`Settings::recomputes_old`]; `None` is the
    /// sampler's.
    pub old_logp: Option<Vec<f64>>,
    /// Under the frozen reference. The loss needs it when [`Settings::needs_reference`], and the assessment
    /// only when [`Settings::reward_needs_logp`].
    pub ref_logp: Option<Vec<f64>>,
    /// Under the teacher. The loss needs it when [`Settings::needs_teacher`].
    pub teacher_logp: Option<Vec<f64>>,
}

impl Row {
    /// A reply of that many `tokens` from the data. Nothing sampled it, and no term of a supervised loss asks what did.
    pub fn example(tokens: usize) -> Self {
        Self { mask: vec![true; tokens], sampler_logp: vec![0.0; tokens], ..Self::default() }
    }

    pub(crate) fn old(&self) -> &[f64] {
        self.old_logp.as_deref().unwrap_or(&self.sampler_logp)
    }

    pub(crate) fn reference(&self) -> &[f64] {
        self.ref_logp.as_deref().expect("a KL term needs the row's reference log-probabilities")
    }

    pub(crate) fn teacher(&self) -> &[f64] {
        self.teacher_logp.as_deref().expect("distillation needs the teacher's log-probabilities of the row")
    }

    /// The positions that the policy wrote.
    pub(crate) fn written(&self) -> impl Iterator<Item = usize> {
        (0..self.mask.len()).filter(|&t| self.mask[t])
    }

    /// The positions in the loss: those written, or none of a row that `mask_truncated` hides.
    pub(crate) fn trained(&self, settings: &Settings) -> impl Iterator<Item = usize> {
        let hidden = settings.mask_truncated && self.truncated;
        self.written().filter(move |_| !hidden)
    }
}

/// Some languages print a hash with a sign, or a whole number with a point.
fn key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let number = serde_json::Number::deserialize(deserializer)?;
    let exact = number.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < 2f64.powi(53)).map(|x| x as i64);
    let key = number.as_u64().or(number.as_i64().or(exact).map(i64::cast_unsigned));
    key.ok_or_else(|| D::Error::custom(format!("a key is a whole number, not {number}")))
}

fn bits<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<bool>, D::Error> {
    let bit = |value| match value {
        0.0 => Ok(false),
        1.0 => Ok(true),
        _ => Err(D::Error::custom(format!("a mask holds 0 or 1, not {value}"))),
    };
    Vec::<f64>::deserialize(deserializer)?.into_iter().map(bit).collect()
}
