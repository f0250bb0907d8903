//! The settings of every stage. The defaults together are GRPO.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Invalid;

/// One algorithm; docs/algorithms.md explains each field. `None` means off, unless a field says otherwise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// One weight per reward function; `None` is all 1.
    pub reward_weights: Option<Vec<f64>>,
    /// The length at which the overlong penalty reaches 1.
    pub overlong_max: Option<usize>,
    /// How many tokens before `overlong_max` the penalty starts.
    pub overlong_window: Option<usize>,
    pub invalid_penalty: f64,
    pub reward_bias: f64,
    pub reward_scale: f64,
    pub reward_clip: Option<f64>,
    pub kl_reward_coef: f64,
    pub mask_truncated: bool,

    pub group_by: GroupBy,
    pub unit: Unit,
    pub baseline: Baseline,

    pub scale: Scale,
    pub ddof: u8,
    pub eps: f64,
    pub mad_zero: MadZero,
    pub nonzero_boost: bool,
    pub step_weight: f64,
    pub gamma: f64,
    pub renorm: Renorm,
    pub renorm_eps: f64,
    pub adv_min: Option<f64>,
    pub adv_max: Option<f64>,

    pub select: Select,
    pub dropped: Dropped,
    pub prune_rate: f64,
    pub prune_metric: PruneMetric,
    pub prune_scope: PruneScope,
    /// Take more prompts per batch, so that pruning leaves the number of trained samples unchanged.
    pub allocation: bool,

    /// A token's advantage is `reward_coef` times its sample's, plus `teacher_coef` times the difference between
    /// the teacher's log-probability and the old policy's.
    pub reward_coef: f64,
    pub teacher_coef: f64,
    pub objective: Objective,
    pub ratio_level: RatioLevel,
    pub clip_low: f64,
    pub clip_high: f64,
    pub ratio_cap: Option<f64>,
    pub gate: Gate,
    pub ring_low: f64,
    pub ring_high: f64,
    pub weight: Weight,
    pub temp: f64,
    pub sapo_pos: f64,
    pub sapo_neg: f64,
    pub correction: Correction,
    pub correction_cap: f64,

    pub regularizer: Regularizer,
    pub reg_coef: f64,
    pub kl: Kl,
    pub kl_coef: f64,
    pub kl_ratio: bool,
    pub entropy_coef: f64,

    pub aggregate: Aggregate,
    /// The length that `fixed_len` divides by; `None` is the run's completion limit.
    pub max_len: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            reward_weights: None,
            overlong_max: None,
            overlong_window: None,
            invalid_penalty: 0.0,
            reward_bias: 0.0,
            reward_scale: 1.0,
            reward_clip: None,
            kl_reward_coef: 0.0,
            mask_truncated: false,
            group_by: GroupBy::Prompt,
            unit: Unit::Row,
            baseline: Baseline::Mean,
            scale: Scale::GroupStd,
            ddof: 1,
            eps: 1e-4,
            mad_zero: MadZero::MeanAbs,
            nonzero_boost: false,
            step_weight: 0.0,
            gamma: 1.0,
            renorm: Renorm::None,
            renorm_eps: 1e-8,
            adv_min: None,
            adv_max: None,
            select: Select::All,
            dropped: Dropped::Remove,
            prune_rate: 0.0,
            prune_metric: PruneMetric::Smallest,
            prune_scope: PruneScope::Batch,
            allocation: false,
            reward_coef: 1.0,
            teacher_coef: 0.0,
            objective: Objective::Ppo,
            ratio_level: RatioLevel::Token,
            clip_low: 0.2,
            clip_high: 0.2,
            ratio_cap: None,
            gate: Gate::None,
            ring_low: 0.6,
            ring_high: 2.0,
            weight: Weight::None,
            temp: 1.0,
            sapo_pos: 1.0,
            sapo_neg: 1.05,
            correction: Correction::None,
            correction_cap: 3.0,
            regularizer: Regularizer::None,
            reg_coef: 0.0,
            kl: Kl::K3,
            kl_coef: 0.0,
            kl_ratio: false,
            entropy_coef: 0.0,
            aggregate: Aggregate::SeqMean,
            max_len: None,
        }
    }
}

impl Settings {
    /// The preset of supervised steps.
    pub fn sft() -> Self {
        Self { objective: Objective::Nll, aggregate: Aggregate::TokenMean, ..Self::default() }
    }

    /// Every setting by name, in the order of the pipeline.
    pub fn to_map(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(map)) => map,
            _ => unreachable!("a struct of plain values serialises to a map"),
        }
    }

    /// The settings that differ from the defaults.
    pub fn overrides(&self) -> Map<String, Value> {
        let defaults = Self::default().to_map();
        self.to_map().into_iter().filter(|(name, value)| defaults[name] != *value).collect()
    }

    /// These settings with some replaced by name. The result is not yet validated.
    pub fn with(&self, overrides: &Map<String, Value>) -> Result<Self, Invalid> {
        let mut merged = self.to_map();
        let mut settings = self.clone();
        // One at a time, because serde's error does not say which field it was reading.
        for (name, value) in overrides {
            if !merged.contains_key(name) {
                return Err(Invalid::unknown(
                    "algorithm setting",
                    name,
                    name,
                    merged.keys().map(String::as_str),
                ));
            }
            merged.insert(name.clone(), value.clone());
            settings = Self::deserialize(&merged)
                .map_err(|error| Invalid::new(&[name], format!("{name} cannot be {value}: {error}")))?;
        }
        Ok(settings)
    }

    /// `name=value`, as a user would type it.
    pub(crate) fn spell(&self, name: &str) -> String {
        match &self.to_map()[name] {
            Value::String(word) => format!("{name}={word}"),
            value => format!("{name}={value}"),
        }
    }
}

/// Declares settings that take one of a few words.
macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($variant:ident),+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($variant),+ }
    )+};
}

choices! {
    /// Which samples are compared with each other.
    GroupBy { Prompt, PromptRole }
    /// Whether each turn or each episode is one value in a group's statistics.
    Unit { Row, Episode }
    /// What is subtracted from each value of a group.
    Baseline { None, Mean, LeaveOneOut, Median }
    /// What the centred value is divided by.
    Scale { None, GroupStd, BatchStd, Mad }
    /// What stands in for a median absolute deviation of 0.
    MadZero { MeanAbs, Eps }
    /// A second normalisation, over the whole batch.
    Renorm { None, Rows, Tokens, Minmax }
    /// Which samples are dropped.
    Select { All, DropPivot, Prune, MixedGroups, Balance }
    /// Whether a dropped sample leaves the loss, or stays in it with advantage 0.
    Dropped { Remove, Zero }
    /// Which samples pruning drops: by the size of their advantage, or at random.
    PruneMetric { Smallest, Largest, Random }
    /// Whether pruning drops its share of the whole batch, or of each group.
    PruneScope { Batch, Group }
    /// The loss of one token. `Nll` is supervised: it learns examples, each with an advantage of 1.
    Objective { Ppo, Sapo, Reinforce, Nll }
    /// Whether each token has its own probability ratio, or a sample's tokens share one.
    RatioLevel { Token, SeqMean, SeqSum }
    /// The ratios at which `reinforce` trains on a token.
    Gate { None, OneSide, TwoSide, Ring }
    /// The constant by which `reinforce` weighs a token.
    Weight { None, Ratio, ExpAdv }
    /// How the loss makes up for a sampler that differs from the old policy.
    Correction { None, TokenTruncate, TokenMask, SeqTruncate, SeqMask }
    /// A pull towards the sampled tokens, or towards the old policy.
    Regularizer { None, Logp, SqLogRatio }
    /// The estimator of the KL divergence from the reference.
    Kl { K1, K2, K3, K3Capped, Abs }
    /// How token losses become one number.
    Aggregate { SeqMean, TokenMean, FixedLen }
}
