//! verl's advantage estimators and the terms of its loss.

use super::rule::Rule::*;
use super::translator::{Given, PRESET, Translator};
use crate::settings::Merged;
use crate::support::error::Result;

pub const ESTIMATOR: &str = "algorithm.adv_estimator adv_estimator";
pub const POLICY_LOSS: &str = "algorithm.policy_loss actor_rollout_ref.actor.policy_loss";
pub const ENTROPY: &str = "actor_rollout_ref.actor.entropy_coeff";
pub const NO_CRITIC: &str = "Cohort trains no critic; add algorithm.adv_estimator=grpo, which needs none";

pub const GROUPINGS: &[(&str, &str)] = &[
    ("true", "algorithm.group_by=prompt_role"),
    ("false", "algorithm.unit=episode algorithm.group_by=prompt"),
];
pub const KL_ESTIMATORS: &[(&str, &str)] = &[
    ("low_var_kl", "algorithm.kl=k3_capped"),
    ("k3", "algorithm.kl=k3_capped"),
    ("kl", "algorithm.kl=k1"),
    ("k1", "algorithm.kl=k1"),
    ("mse", "algorithm.kl=k2"),
    ("k2", "algorithm.kl=k2"),
    ("abs", "algorithm.kl=abs"),
];
pub const AGGREGATIONS: &[(&str, &str)] = &[
    ("token-mean", "algorithm.aggregate=token_mean"),
    ("seq-mean-token-mean", "algorithm.aggregate=seq_mean"),
    ("seq-mean-token-sum-norm", "algorithm.aggregate=fixed_len"),
];

/// A term that has a switch and a coefficient in verl, and only a coefficient here.
pub struct Term {
    pub switch: &'static str,
    pub coefficient: &'static str,
    setting: &'static str,
    is_on_by_default: bool,
    default: f64,
}

pub const KL_LOSS: Term = Term {
    switch: "actor_rollout_ref.actor.use_kl_loss",
    coefficient: "actor_rollout_ref.actor.kl_loss_coef",
    setting: "algorithm.kl_coef",
    is_on_by_default: false,
    default: 0.001,
};
pub const KL_REWARD: Term = Term {
    switch: "algorithm.use_kl_in_reward",
    coefficient: "algorithm.kl_ctrl.kl_coef",
    setting: "algorithm.kl_reward_coef",
    is_on_by_default: false,
    default: 0.001,
};
pub const PENALTY: Term = Term {
    switch: "actor_rollout_ref.actor.use_invalid_action_penalty",
    coefficient: "actor_rollout_ref.actor.invalid_action_penalty_coef",
    setting: "algorithm.invalid_penalty",
    is_on_by_default: true,
    default: 0.1,
};

impl Term {
    /// A recipe that has the term has turned it on.
    pub fn is_on(&self, translator: &Translator) -> bool {
        match translator.get(self.switch) {
            Some(switch) => switch.is("true"),
            None => self.is_on_by_default || translator.own.value(self.setting) != 0.0,
        }
    }

    pub fn turn(&self, translator: &mut Translator, switch: &Given) -> Result<()> {
        if !switch.switch()? {
            translator.set(switch, self.setting, 0);
        } else if translator.get(self.coefficient).is_none() {
            translator.imply(switch, self.setting, self.default);
        }
        Ok(())
    }

    pub fn weigh(&self, translator: &mut Translator, coefficient: &Given) -> Result<()> {
        if self.is_on(translator) {
            translator.pass(coefficient, self.setting);
        } else {
            let condition = format!("{}=True", self.switch);
            translator.disregard(coefficient, self.setting, coefficient.number()?, &condition);
        }
        Ok(())
    }
}

/// Whether the user has named an algorithm, in verl's words or in Cohort's.
pub fn is_named(translator: &Translator) -> bool {
    translator.get(ESTIMATOR).is_some() || translator.own.layer(PRESET).is_some()
}

pub fn defaults(translator: &mut Translator) {
    if !is_named(translator) {
        translator.corrected_defaults("algorithm.preset=step_grpo");
        translator.note("verl's default is PPO with a critic, which Cohort lacks, so this is verl's GRPO.");
    }
    if super::verl::is_agent_run(translator) {
        translator.corrected_defaults(&format!("{}={}", PENALTY.setting, PENALTY.default));
    }
    // The forks keep the entropy bonus that verl had when they were made.
    if translator.get("env.* *policy_loss").is_some() {
        translator.defaults("algorithm.entropy_coef=0.001");
    } else if translator.has(ESTIMATOR, "raft") || translator.has(ESTIMATOR, "reinforce_rej") {
        translator.corrected_defaults("algorithm.entropy_coef=0.001");
    } else if translator.get(ENTROPY).is_none() && translator.own.layer("algorithm.entropy_coef").is_none() {
        translator.note(format!(
            "as in today's verl, there is no entropy bonus. Early versions and Minimal-RL have one: for their \
             scripts, add {ENTROPY}=0.001."
        ));
    }
}

pub fn estimator(translator: &mut Translator, option: &Given) -> Result<()> {
    // Minimal-RL's loss is clipped, unless it is `vanilla`.
    let loss = translator.get("*policy_loss");
    if let Some(loss) = loss.as_ref().filter(|loss| !loss.is("vanilla") && !loss.is("plusplus")) {
        return Err(loss.entry.fault("it must be vanilla or plusplus"));
    }
    let is_vanilla = loss.as_ref().is_some_and(|loss| loss.is("vanilla"));
    if option.is("raft") && loss.is_none() {
        translator.correct(option, PRESET, "raft_pp", "raft");
        return Ok(());
    }
    translator.choose(
        option,
        &[
            ("grpo", "algorithm.preset=step_grpo"),
            ("naive_grpo", "algorithm.preset=naive_grpo"),
            ("gigpo", "algorithm.preset=gigpo"),
            ("reinforce_plus_plus", "algorithm.preset=reinforce_pp"),
            ("reinforce_plus_plus_baseline", "algorithm.preset=reinforce_pp_baseline"),
            ("rloo", "algorithm.preset=rloo"),
            ("raft", if is_vanilla { "algorithm.preset=raft" } else { "algorithm.preset=raft_pp" }),
            ("reinforce_rej", "algorithm.preset=reinforce_rej"),
        ],
    );
    if is_vanilla && !option.is("raft") {
        translator.correct(option, "algorithm.objective", "reinforce", "ppo");
    }
    match option.entry.text().as_str() {
        "rloo" => {
            translator.imply(option, "algorithm.ratio_level", "token");
            translator.imply(option, "algorithm.ratio_cap", 3);
            translator.imply(option, "algorithm.kl", "k3_capped");
            translator.imply(option, "algorithm.aggregate", "token_mean");
        }
        "gigpo" if translator.takes_defaults && translator.own.layer("algorithm.gamma").is_none() => {
            translator.correct(option, "algorithm.gamma", 1.0, 0.95);
        }
        "reinforce_plus_plus" if KL_REWARD.is_on(translator) => translator.note(
            "verl charges each token with the KL from there on. Cohort charges all with that of the whole \
             completion.",
        ),
        "reinforce_rej" => translator.note(
            "rewards of 0 and 1 become -1 and 1, as the method intends. Minimal-RL's code leaves them, which \
             algorithm.reward_bias=0 algorithm.reward_scale=1 reproduces.",
        ),
        _ => {}
    }
    Ok(())
}

/// verl samples one rollout of a prompt by default, and takes its reward for its advantage. Cohort's baselines
/// would make that 0. A rollout of several turns has several rows, and so is no group of one.
pub fn groups_of_one(translator: &mut Translator) -> Result<()> {
    const KEYS: [&str; 2] = ["algorithm.baseline", "algorithm.scale"];
    let is_users_choice = KEYS.iter().chain([&PRESET]).any(|key| translator.own.layer(key).is_some());
    if !translator.takes_defaults_of(super::Dialect::Verl) || is_users_choice {
        return Ok(());
    }
    let merged = Merged::new(&translator.layers())?;
    if merged.value("rollout.group_size") != 1 || merged.has_own_reward() || merged.value(KEYS[0]) == "none" {
        return Ok(());
    }
    for key in KEYS.into_iter().filter(|key| merged.value(key) != "none") {
        match translator.get(ESTIMATOR) {
            Some(estimator) => translator.correct(&estimator, key, "none", merged.value(key)),
            None => translator.corrected_defaults(&format!("{key}=none")),
        }
    }
    translator.note(
        "each prompt gets one rollout, so its reward is its advantage, as in verl. To compare rollouts, add \
         actor_rollout_ref.rollout.n=8.",
    );
    Ok(())
}

fn is_other_than_gigpo(translator: &Translator) -> bool {
    translator.get(ESTIMATOR).is_some_and(|estimator| !estimator.is("gigpo"))
}

pub fn group_scale(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.has(ESTIMATOR, "gigpo") && !option.switch()? {
        translator.disregard(option, "algorithm.scale", "none", "the estimator is grpo");
        return Ok(());
    }
    OneOf(&[("true", ""), ("false", "algorithm.scale=none")]).apply(translator, option)
}

pub fn gigpo_scale(translator: &mut Translator, option: &Given) -> Result<()> {
    if is_other_than_gigpo(translator) && option.is("mean_norm") {
        translator.disregard(option, "algorithm.scale", "none", "the estimator is gigpo");
        return Ok(());
    }
    OneOf(&[("mean_norm", "algorithm.scale=none"), ("mean_std_norm", "")]).apply(translator, option)
}

pub fn step_weight(translator: &mut Translator, option: &Given) -> Result<()> {
    if is_other_than_gigpo(translator) {
        translator.disregard(option, "algorithm.step_weight", option.number()?, "the estimator is gigpo");
    } else {
        translator.pass(option, "algorithm.step_weight");
    }
    Ok(())
}

/// verl falls back on it for a bound that is null, and by default neither is.
pub fn clip_ratio(translator: &mut Translator, option: &Given) -> Result<()> {
    let ratio = option.number()?;
    for side in ["low", "high"] {
        let setting = format!("algorithm.clip_{side}");
        let bound = translator.history(&format!("actor_rollout_ref.actor.clip_ratio_{side}")).next().cloned();
        match bound {
            Some(bound) if !bound.entry.value.is_null() => {}
            None if translator.takes_defaults => {
                translator.disregard(option, &setting, ratio, &format!("clip_ratio_{side}=null"));
            }
            _ => translator.imply(option, &setting, ratio),
        }
    }
    Ok(())
}
