//! Refuses values out of range and combinations that make no sense.

use crate::{Correction, Gate, MadZero, Objective, Regularizer, Scale, Select, Settings, Unit, Weight};

/// Settings that cannot run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Invalid {
    /// The names of the settings involved, so that the caller can say where each came from.
    pub settings: Vec<String>,
    /// The cause and the fix.
    pub message: String,
}

impl Invalid {
    pub(crate) fn new(settings: &[&str], message: String) -> Self {
        Self { settings: settings.iter().map(|&name| name.to_owned()).collect(), message }
    }

    /// `word`, given for `setting`, is not a `kind` that is `known`.
    pub(crate) fn unknown<'a>(
        kind: &str,
        setting: &str,
        word: &str,
        known: impl Iterator<Item = &'a str>,
    ) -> Self {
        let hint = cohort_spelling::hint(word, known).unwrap_or_else(|| {
            "`cohort algorithms` lists the algorithms, and `cohort algorithms grpo` lists their settings"
                .into()
        });
        Self::new(&[setting], format!("there is no {kind} {word:?}; {hint}"))
    }
}

/// The values that a number may take, and how to say so.
type Range = (fn(f64) -> bool, &'static str);

const ANY: Range = (|_| true, "a finite number");
const POSITIVE: Range = (|x| x > 0.0, "above 0");
const NOT_NEGATIVE: Range = (|x| x >= 0.0, "0 or more");
const FRACTION: Range = (|x| (0.0..=1.0).contains(&x), "from 0 to 1");
const PROPER_FRACTION: Range = (|x| (0.0..1.0).contains(&x), "at least 0 and below 1");
const BIT: Range = (|x| x == 0.0 || x == 1.0, "0 or 1");

impl Settings {
    /// Checks each value, then their combination.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.check_ranges()?;
        self.check_combination()
    }

    /// Checks that `reward_weights` fits a task with `count` reward functions.
    pub fn validate_reward_count(&self, count: usize) -> Result<(), Invalid> {
        match self.reward_weights.as_ref().map(Vec::len) {
            Some(weights) if weights != count => Err(Invalid::new(
                &["reward_weights"],
                format!("reward_weights needs one weight per reward: {count}, not {weights}"),
            )),
            _ => Ok(()),
        }
    }

    fn check_ranges(&self) -> Result<(), Invalid> {
        let count = |count: Option<usize>| count.map(|count| count as f64);
        let numbers = [
            ("overlong_max", count(self.overlong_max), POSITIVE),
            ("overlong_window", count(self.overlong_window), POSITIVE),
            ("invalid_penalty", Some(self.invalid_penalty), NOT_NEGATIVE),
            ("reward_bias", Some(self.reward_bias), ANY),
            ("reward_scale", Some(self.reward_scale), POSITIVE),
            ("reward_clip", self.reward_clip, POSITIVE),
            ("kl_reward_coef", Some(self.kl_reward_coef), NOT_NEGATIVE),
            ("ddof", Some(self.ddof.into()), BIT),
            ("eps", Some(self.eps), NOT_NEGATIVE),
            ("step_weight", Some(self.step_weight), NOT_NEGATIVE),
            ("gamma", Some(self.gamma), FRACTION),
            ("renorm_eps", Some(self.renorm_eps), NOT_NEGATIVE),
            ("adv_min", self.adv_min, ANY),
            ("adv_max", self.adv_max, ANY),
            ("prune_rate", Some(self.prune_rate), PROPER_FRACTION),
            ("reward_coef", Some(self.reward_coef), NOT_NEGATIVE),
            ("teacher_coef", Some(self.teacher_coef), NOT_NEGATIVE),
            ("clip_low", Some(self.clip_low), FRACTION),
            ("clip_high", Some(self.clip_high), NOT_NEGATIVE),
            ("ratio_cap", self.ratio_cap, POSITIVE),
            ("ring_low", Some(self.ring_low), FRACTION),
            ("ring_high", Some(self.ring_high), NOT_NEGATIVE),
            ("temp", Some(self.temp), POSITIVE),
            ("sapo_pos", Some(self.sapo_pos), POSITIVE),
            ("sapo_neg", Some(self.sapo_neg), POSITIVE),
            ("correction_cap", Some(self.correction_cap), POSITIVE),
            ("reg_coef", Some(self.reg_coef), NOT_NEGATIVE),
            ("kl_coef", Some(self.kl_coef), NOT_NEGATIVE),
            ("entropy_coef", Some(self.entropy_coef), ANY),
            ("max_len", count(self.max_len), POSITIVE),
        ];
        let weights =
            self.reward_weights.iter().flatten().map(|&weight| ("reward_weights", Some(weight), ANY));
        for (name, value, range) in numbers.into_iter().chain(weights) {
            let Some(value) = value else { continue };
            let (allows, wanted) = if value.is_finite() { range } else { ANY };
            if !(value.is_finite() && allows(value)) {
                return Err(Invalid::new(&[name], format!("{name} must be {wanted}, not {value}")));
            }
        }
        Ok(())
    }

    fn check_combination(&self) -> Result<(), Invalid> {
        let reinforce = self.objective == Objective::Reinforce;
        let selects_rows = matches!(self.select, Select::DropPivot | Select::Prune | Select::Balance);
        let conflicts = [
            (
                self.overlong_max.is_some() != self.overlong_window.is_some(),
                ["overlong_max", "overlong_window"],
                "overlong shaping needs both; set both or neither",
            ),
            (
                self.overlong_window > self.overlong_max,
                ["overlong_max", "overlong_window"],
                "the window is the last part of the length, so it cannot be the larger",
            ),
            (
                self.scale == Scale::Mad && self.mad_zero == MadZero::Eps && self.eps == 0.0,
                ["mad_zero", "eps"],
                "most groups would be divided by 0; raise eps or use mad_zero=mean_abs",
            ),
            (
                self.adv_min.zip(self.adv_max).is_some_and(|(min, max)| min > max),
                ["adv_min", "adv_max"],
                "adv_min cannot be the larger",
            ),
            (
                selects_rows && self.unit == Unit::Episode,
                ["select", "unit"],
                "this selection drops single rows; use unit=row, or select=all or mixed_groups",
            ),
            (
                self.objective == Objective::Ppo
                    && self.ratio_cap.is_some_and(|cap| cap <= 1.0 + self.clip_high),
                ["ratio_cap", "clip_high"],
                "for objective=ppo, ratio_cap must be above 1 + clip_high",
            ),
            (
                self.reward_coef == 0.0 && self.teacher_coef == 0.0,
                ["reward_coef", "teacher_coef"],
                "every advantage would be 0; raise one of them",
            ),
            (
                self.is_supervised() && self.needs_teacher(),
                ["teacher_coef", "objective"],
                "a teacher judges the model's own samples, and supervised steps draw none; use algorithm=distill",
            ),
            (
                self.is_supervised() && self.correction != Correction::None,
                ["correction", "objective"],
                "examples have no sampler to correct for; use correction=none",
            ),
            (
                self.is_supervised() && self.regularizer != Regularizer::None,
                ["regularizer", "objective"],
                "examples have no old policy to stay near; use regularizer=none",
            ),
            (
                self.is_supervised() && self.kl_ratio,
                ["kl_ratio", "objective"],
                "examples have no old policy to take a ratio against; use kl_ratio=false",
            ),
            (
                self.reward_coef == 0.0 && self.select != Select::All,
                ["select", "reward_coef"],
                "rows would be selected by rewards that otherwise do not count; use select=all",
            ),
            (
                !reinforce && self.gate != Gate::None,
                ["gate", "objective"],
                "only objective=reinforce has a gate; use that, or gate=none",
            ),
            (
                !reinforce && self.weight != Weight::None,
                ["weight", "objective"],
                "only objective=reinforce has a weight; use that, or weight=none",
            ),
        ];
        match conflicts.into_iter().find(|(holds, ..)| *holds) {
            None => Ok(()),
            Some((_, names @ [first, second], why)) => {
                let first = self.spell(first);
                let second = self.spell(second);
                Err(Invalid::new(&names, format!("{first} does not go with {second}: {why}")))
            }
        }
    }
}
