//! Settings that run, but probably do not do what was meant.

use std::fmt;

use crate::{
    Aggregate, Baseline, Correction, Gate, MadZero, Objective, Regularizer, Renorm, Scale, Select, Settings,
    Weight,
};

/// The settings that turn rewards into a row's advantage.
const OF_ROW_ADVANTAGES: &[&str] = &[
    "overlong_max",
    "invalid_penalty",
    "reward_bias",
    "reward_scale",
    "reward_clip",
    "kl_reward_coef",
    "baseline",
    "scale",
    "step_weight",
    "renorm",
    "adv_min",
    "adv_max",
];

/// Something to tell the user before a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    /// The setting that it is about.
    pub setting: &'static str,
    pub message: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Settings {
    /// The known traps that these settings fall into, with groups of `group_size`.
    pub fn warnings(&self, group_size: usize) -> Vec<Warning> {
        if !self.learns_from_rewards() {
            return Vec::new();
        }
        let rollouts = self.rollouts_per_prompt(group_size);
        let centred = self.baseline != Baseline::None;
        let scaled_by_group = matches!(self.scale, Scale::GroupStd | Scale::Mad);
        let traps = [
            (
                rollouts == 1 && (centred || self.select == Select::MixedGroups),
                if centred { "baseline" } else { "select" },
                "compares the rollouts of a prompt, but a group size of 1 leaves nothing to compare: rewards \
                 will teach nothing. Use a group size of 2 or more.",
            ),
            (
                self.select == Select::DropPivot && !group_size.is_multiple_of(2),
                "select",
                "with an odd group size samples an even number of rollouts, which have no middle one. The \
                 lower median is the pivot, so advantages lean positive. Prefer an even group size.",
            ),
            (
                self.baseline == Baseline::Median
                    && self.select != Select::DropPivot
                    && rollouts.is_multiple_of(2),
                "baseline",
                "takes the lower median of an even number of rollouts, so advantages lean positive. Use an odd \
                 group size, or select=drop_pivot.",
            ),
            (
                self.scale == Scale::Mad && self.mad_zero == MadZero::Eps,
                "mad_zero",
                "divides by eps alone whenever most of a group shares one reward, which with right-or-wrong \
                 rewards is always. Advantages grow by 1/eps, and the KL term and all other groups hardly \
                 count. This reproduces the MC-GRPO code; mad_zero=mean_abs avoids it.",
            ),
            (
                !centred && scaled_by_group,
                "baseline",
                "with a scale taken from the group divides a group of equal rewards by eps alone, which \
                 makes its advantages huge. Use scale=none.",
            ),
            (
                self.renorm == Renorm::Minmax && self.adv_min.is_some_and(|min| min > 0.0),
                "adv_min",
                "gives even the worst answer that weight, where the best has 1, so wrong answers are \
                 reinforced along with right ones. Use raft_weighted or raft_pp unless you are reproducing \
                 raft_weighted_pp.",
            ),
            (
                self.invalid_penalty != 0.0 && centred && scaled_by_group,
                "invalid_penalty",
                "is scaled up in a group that all failed, where an invalid step then counts as much as a \
                 failure does elsewhere. scale=none keeps it small.",
            ),
        ];
        let warning =
            |(_, setting, what)| Warning { setting, message: format!("{} {what}", self.spell(setting)) };
        traps.into_iter().filter(|(holds, ..)| *holds).map(warning).collect()
    }

    /// The settings that differ from their defaults but that nothing reads. A preset may carry such settings
    /// (`kl`, while `kl_coef` is 0), so report only those that the user gave.
    pub fn unused(&self) -> Vec<Warning> {
        let clips = self.objective == Objective::Ppo || self.gate != Gate::None;
        let weighs_by_ratio = self.weight == Weight::Ratio;
        // Some settings, whether they are read, and the setting that decides it.
        let readers: [(&[&'static str], bool, &str); _] = [
            (OF_ROW_ADVANTAGES, !self.is_supervised(), "objective"),
            (&["reward_coef", "select"], !self.is_supervised(), "objective"),
            (OF_ROW_ADVANTAGES, self.reward_coef != 0.0, "reward_coef"),
            (&["eps"], self.scale != Scale::None, "scale"),
            (&["ddof"], matches!(self.scale, Scale::GroupStd | Scale::BatchStd), "scale"),
            (&["mad_zero"], self.scale == Scale::Mad, "scale"),
            (&["gamma"], self.step_weight != 0.0, "step_weight"),
            (&["renorm_eps"], self.renorm != Renorm::None, "renorm"),
            (&["dropped"], self.select != Select::All, "select"),
            (
                &["prune_rate", "prune_metric", "prune_scope", "allocation"],
                self.select == Select::Prune,
                "select",
            ),
            (&["select"], self.select != Select::Prune || self.prune_rate != 0.0, "prune_rate"),
            (&["ratio_level"], clips || weighs_by_ratio || self.objective == Objective::Sapo, "objective"),
            (&["clip_low", "clip_high"], clips, "objective"),
            (&["ratio_cap"], self.objective == Objective::Ppo || weighs_by_ratio, "objective"),
            (&["ring_low", "ring_high"], self.gate == Gate::Ring, "gate"),
            (&["temp"], self.weight == Weight::ExpAdv, "weight"),
            (&["sapo_pos", "sapo_neg"], self.objective == Objective::Sapo, "objective"),
            (&["correction_cap"], self.correction != Correction::None, "correction"),
            (&["regularizer"], self.reg_coef != 0.0, "reg_coef"),
            (&["reg_coef"], self.regularizer != Regularizer::None, "regularizer"),
            (&["kl", "kl_ratio"], self.kl_coef != 0.0, "kl_coef"),
            (&["max_len"], self.aggregate == Aggregate::FixedLen, "aggregate"),
        ];
        let changed = self.overrides();
        let mut warnings = Vec::new();
        for (settings, _, cause) in readers.into_iter().filter(|(_, read, _)| !read) {
            for &setting in settings.iter().filter(|&&setting| changed.contains_key(setting)) {
                let message = format!("{} has no effect with {}.", self.spell(setting), self.spell(cause));
                warnings.push(Warning { setting, message });
            }
        }
        warnings
    }
}
