//! The published algorithms, each as its differences from GRPO. `kl_coef` belongs to a recipe, not to these.

use serde_json::{Map, Value};

use crate::{
    Aggregate, Baseline, Correction, Dropped, Gate, GroupBy, Invalid, Kl, MadZero, Objective, RatioLevel,
    Regularizer, Renorm, Scale, Select, Settings, Unit, Weight,
};

/// A named algorithm.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    pub name: &'static str,
    /// One line.
    pub summary: &'static str,
    /// The paper or code that it follows.
    pub source: &'static str,
    build: fn() -> Settings,
}

impl Preset {
    /// The preset of that name, or an error that suggests the nearest.
    pub fn named(name: &str) -> Result<&'static Self, Invalid> {
        let names = PRESETS.iter().map(|preset| preset.name);
        let found = PRESETS.iter().find(|preset| preset.name == name);
        found.ok_or_else(|| Invalid::unknown("algorithm", "preset", name, names))
    }

    pub fn settings(&self) -> Settings {
        (self.build)()
    }

    /// Its settings that differ from the defaults.
    pub fn overrides(&self) -> Map<String, Value> {
        self.settings().overrides()
    }
}

fn grpo() -> Settings {
    Settings::default()
}

fn token_mean() -> Settings {
    Settings { aggregate: Aggregate::TokenMean, ..grpo() }
}

fn median_centred() -> Settings {
    Settings { baseline: Baseline::Median, scale: Scale::Mad, eps: 1e-3, select: Select::DropPivot, ..grpo() }
}

fn reinforce() -> Settings {
    Settings { scale: Scale::None, objective: Objective::Reinforce, ..token_mean() }
}

fn rec(gate: Gate, weight: Weight) -> Settings {
    Settings { gate, weight, ..reinforce() }
}

/// The loss that verl and its forks share.
fn verl() -> Settings {
    Settings { ratio_cap: Some(3.0), kl: Kl::K3Capped, ..token_mean() }
}

fn verl_on_raw_rewards() -> Settings {
    Settings { baseline: Baseline::None, scale: Scale::None, ..verl() }
}

fn raft_weighted() -> Settings {
    Settings { baseline: Baseline::None, renorm: Renorm::Minmax, ..reinforce() }
}

fn step_grpo() -> Settings {
    Settings { eps: 1e-6, ..verl() }
}

const MC_GRPO: &str = "MC-GRPO, arXiv 2601.22582";
const MC_GRPO_CODE: &str = "lotusroot-kim/MC-GRPO at da07745";
const REC: &str = "REC, arXiv 2509.24203; Trinity-RFT v0.6.0";
const REINFORCE_PP: &str = "REINFORCE++, arXiv 2501.03262";
const MINIMAL_RL: &str = "Minimal-RL, arXiv 2504.11343";
const CPPO_FORK: &str = "tztechno/forked_CPPO at 99671bf";
const VERL_AGENT: &str = "vanzll/verl-agent at d0b9724";

/// Every preset, family by family.
pub static PRESETS: &[Preset] = &[
    Preset {
        name: "grpo",
        summary: "Advantages are rewards standardised within their group; PPO's clipped loss",
        source: "DeepSeekMath, arXiv 2402.03300",
        build: grpo,
    },
    Preset {
        name: "bnpo",
        summary: "GRPO in which every token weighs the same, whatever its sample's length",
        source: "TRL v1.20.0",
        build: token_mean,
    },
    Preset {
        name: "dr_grpo",
        summary: "GRPO that divides neither by the group's spread nor by the sample's length",
        source: "Dr. GRPO, arXiv 2503.20783",
        build: || Settings { scale: Scale::None, aggregate: Aggregate::FixedLen, ..grpo() },
    },
    Preset {
        name: "dapo",
        summary: "A higher upper clip, and fresh prompts in place of groups with no signal",
        source: "DAPO, arXiv 2503.14476",
        build: || Settings { clip_high: 0.28, select: Select::MixedGroups, ..token_mean() },
    },
    Preset {
        name: "gspo",
        summary: "One ratio per sample, the geometric mean of its tokens', clipped tightly",
        source: "GSPO, arXiv 2507.18071",
        build: || Settings { ratio_level: RatioLevel::SeqMean, clip_low: 3e-4, clip_high: 4e-4, ..grpo() },
    },
    Preset {
        name: "cispo",
        summary: "Caps the importance weight, so that no token loses its gradient",
        source: "MiniMax-M1, arXiv 2506.13585",
        build: || Settings {
            objective: Objective::Reinforce,
            weight: Weight::Ratio,
            ratio_cap: Some(5.0),
            ..token_mean()
        },
    },
    Preset {
        name: "sapo",
        summary: "A smooth sigmoid in place of the clip",
        source: "SAPO, arXiv 2511.20347",
        build: || Settings { objective: Objective::Sapo, ..grpo() },
    },
    Preset {
        name: "rloo",
        summary: "Each sample is compared with the mean of the others, and has one ratio",
        source: "RLOO, arXiv 2402.14740",
        build: || Settings {
            baseline: Baseline::LeaveOneOut,
            scale: Scale::None,
            ratio_level: RatioLevel::SeqSum,
            ..grpo()
        },
    },
    Preset {
        name: "reinforce_pp",
        summary: "No group baseline: rewards are standardised over the batch's tokens",
        source: REINFORCE_PP,
        build: || Settings { renorm: Renorm::Tokens, ..verl_on_raw_rewards() },
    },
    Preset {
        name: "reinforce_pp_baseline",
        summary: "Subtracts the group's mean, then standardises over the batch's tokens",
        source: REINFORCE_PP,
        build: || Settings { scale: Scale::None, renorm: Renorm::Tokens, ..verl() },
    },
    Preset {
        name: "mc_grpo",
        summary: "Centres G + 1 rollouts on their median and trains on the other G; for small G",
        source: MC_GRPO,
        build: median_centred,
    },
    Preset {
        name: "mc_dapo",
        summary: "mc_grpo in which every token weighs the same",
        source: MC_GRPO,
        build: || Settings { aggregate: Aggregate::TokenMean, ..median_centred() },
    },
    Preset {
        name: "mc_dr_grpo",
        summary: "mc_grpo divided by the completion limit, not by the sample's length",
        source: MC_GRPO,
        build: || Settings { aggregate: Aggregate::FixedLen, ..median_centred() },
    },
    Preset {
        name: "mc_grpo_upstream_math",
        summary: "mc_grpo as its MATH code has it: ties multiply advantages by 1000",
        source: MC_GRPO_CODE,
        build: || Settings { mad_zero: MadZero::Eps, ..median_centred() },
    },
    Preset {
        name: "mc_grpo_upstream_gsm8k",
        summary: "mc_grpo as its GSM8K code has it: the same, with non-zero advantages boosted",
        source: MC_GRPO_CODE,
        build: || Settings { mad_zero: MadZero::Eps, nonzero_boost: true, ..median_centred() },
    },
    Preset {
        name: "cppo",
        summary: "Prunes the samples with the smallest advantages, and takes more prompts instead",
        source: "CPPO, arXiv 2503.22342",
        build: || Settings { select: Select::Prune, prune_rate: 0.5, allocation: true, ..token_mean() },
    },
    Preset {
        name: "reinforce",
        summary: "The plain policy gradient, with the group's mean as baseline",
        source: REC,
        build: reinforce,
    },
    Preset {
        name: "rec_grpo",
        summary: "GRPO's gradient, written as gated and weighted REINFORCE",
        source: REC,
        build: || Settings {
            scale: Scale::GroupStd,
            ddof: 0,
            eps: 1e-6,
            ..rec(Gate::OneSide, Weight::Ratio)
        },
    },
    Preset {
        name: "rec_one_side_is",
        summary: "rec_one_side_nois with importance weights",
        source: REC,
        build: || rec(Gate::OneSide, Weight::Ratio),
    },
    Preset {
        name: "rec_one_side_nois",
        summary: "REINFORCE that skips tokens already moved far enough in their direction",
        source: REC,
        build: || rec(Gate::OneSide, Weight::None),
    },
    Preset {
        name: "rec_two_side_is",
        summary: "rec_two_side_nois with importance weights",
        source: REC,
        build: || rec(Gate::TwoSide, Weight::Ratio),
    },
    Preset {
        name: "rec_two_side_nois",
        summary: "REINFORCE that skips every token whose ratio left the clip range",
        source: REC,
        build: || rec(Gate::TwoSide, Weight::None),
    },
    Preset {
        name: "rec_ring_is",
        summary: "rec_ring_nois with importance weights",
        source: REC,
        build: || rec(Gate::Ring, Weight::Ratio),
    },
    Preset {
        name: "rec_ring_nois",
        summary: "The two-sided gate, reopened for tokens that moved far the wrong way",
        source: REC,
        build: || rec(Gate::Ring, Weight::None),
    },
    Preset {
        name: "asymre",
        summary: "REINFORCE with a lowered baseline, which favours imitating the samples",
        source: REC,
        build: || Settings { regularizer: Regularizer::Logp, reg_coef: 0.1, ..reinforce() },
    },
    Preset {
        name: "opmd",
        summary: "REINFORCE with a squared penalty on moving from the sampling policy",
        source: REC,
        build: || Settings { regularizer: Regularizer::SqLogRatio, reg_coef: 0.1, ..reinforce() },
    },
    Preset {
        name: "red_drop",
        summary: "REINFORCE that drops bad samples until they no longer outnumber the good",
        source: REC,
        build: || Settings { select: Select::Balance, dropped: Dropped::Zero, ..reinforce() },
    },
    Preset {
        name: "red_weight",
        summary: "REINFORCE with samples weighted by the exponential of their advantage",
        source: REC,
        build: || Settings { weight: Weight::ExpAdv, ..reinforce() },
    },
    Preset {
        name: "raft",
        summary: "Rejection sampling: with 0/1 rewards, imitates the correct samples",
        source: MINIMAL_RL,
        build: || Settings { baseline: Baseline::None, adv_min: Some(0.0), kl: Kl::K3Capped, ..reinforce() },
    },
    Preset {
        name: "raft_pp",
        summary: "raft with PPO's ratio and clip",
        source: MINIMAL_RL,
        build: || Settings { adv_min: Some(0.0), ..verl_on_raw_rewards() },
    },
    Preset {
        name: "reinforce_rej",
        summary: "Maps 0/1 rewards to -1/+1, and ignores groups that are all right or all wrong",
        source: MINIMAL_RL,
        build: || Settings {
            reward_bias: -0.5,
            reward_scale: 2.0,
            select: Select::MixedGroups,
            dropped: Dropped::Zero,
            ..verl_on_raw_rewards()
        },
    },
    Preset {
        name: "raft_weighted",
        summary: "Imitates every sample, weighted from 0 for the batch's worst to 1 for its best",
        source: CPPO_FORK,
        build: raft_weighted,
    },
    Preset {
        name: "raft_weighted_pp",
        summary: "raft_weighted with weights of at least 0.8, which reinforces wrong answers too",
        source: CPPO_FORK,
        build: || Settings { adv_min: Some(0.8), adv_max: Some(1.2), ..raft_weighted() },
    },
    Preset {
        name: "step_grpo",
        summary: "Multi-turn GRPO in which each step is one sample",
        source: VERL_AGENT,
        build: step_grpo,
    },
    Preset {
        name: "naive_grpo",
        summary: "Multi-turn GRPO in which each episode is one sample",
        source: VERL_AGENT,
        build: || Settings { unit: Unit::Episode, ..step_grpo() },
    },
    Preset {
        name: "gigpo",
        summary: "step_grpo that also compares the steps taken from the same state",
        source: "GiGPO, arXiv 2505.10978",
        build: || Settings { step_weight: 1.0, gamma: 0.95, ..step_grpo() },
    },
    Preset {
        name: "dr_mas",
        summary: "step_grpo with separate statistics for each agent's role",
        source: "Dr. MAS, arXiv 2602.08847",
        build: || Settings { group_by: GroupBy::PromptRole, ..step_grpo() },
    },
    Preset {
        name: "marti",
        summary: "Groups by role, renormalises over tokens, and corrects for a stale sampler",
        source: "inclusionAI/AReaL, pull request 1129",
        build: || Settings {
            reward_bias: -0.5,
            reward_scale: 10.0,
            reward_clip: Some(20.0),
            group_by: GroupBy::PromptRole,
            eps: 1e-5,
            renorm: Renorm::Tokens,
            renorm_eps: 1e-5,
            correction: Correction::TokenMask,
            correction_cap: 5.0,
            ..token_mean()
        },
    },
    Preset {
        name: "sft",
        summary: "Supervised steps on the replies in the data, with no sampling and no reward",
        source: "the mean negative log-likelihood of the trained tokens",
        build: Settings::sft,
    },
    Preset {
        name: "distill",
        summary: "The model samples, and a teacher's log-probabilities give each token its advantage",
        source: "on-policy distillation with the reverse KL, as in GKD, arXiv 2306.13649",
        build: || Settings { reward_coef: 0.0, teacher_coef: 1.0, ..token_mean() },
    },
];
