//! AReaL normalises twice: the completions' rewards by `reward_norm`, then the tokens' advantages by `adv_norm`.

use super::areal_algorithm::same_as_samples;
use super::translator::{Given, Translator};
use super::trl_trainer::precedes_preset;
use crate::support::error::Result;

/// Older versions' switch for a `reward_norm` by group.
pub const BY_GROUP: &str = "actor.group_reward_norm";
pub const OPTIONS: &str = "actor.reward_norm.mean_level actor.reward_norm.std_level actor.reward_norm.mean_leave1out
    actor.reward_norm.std_unbiased actor.reward_norm.eps actor.reward_norm.group_size actor.group_reward_norm
    actor.adv_norm.mean_level actor.adv_norm.std_level actor.adv_norm.mean_leave1out actor.adv_norm.std_unbiased
    actor.adv_norm.eps actor.adv_norm.group_size";

/// What a mean or a standard deviation is taken over.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    Off,
    Group,
    Batch,
}

struct Norm {
    /// The option that speaks for the section, in the layer that last changed it.
    option: Given,
    mean: Level,
    std: Level,
    leaves_one_out: bool,
    is_unbiased: bool,
    eps: f64,
}

pub fn translate(translator: &mut Translator) -> Result<()> {
    let of_rewards = Norm::read(translator, "actor.reward_norm", BY_GROUP)?;
    let of_advantages = Norm::read(translator, "actor.adv_norm", "actor.group_adv_norm")?;
    if let Some(norm) = &of_rewards {
        within_groups(translator, norm)?;
    }
    over_batch(translator, of_rewards.as_ref(), of_advantages.as_ref());
    Ok(())
}

impl Norm {
    fn read(translator: &Translator, section: &str, older_switch: &str) -> Result<Option<Self>> {
        let last = translator.latest(&format!("{section}* {older_switch}"));
        let Some(last) = last.filter(|last| !precedes_preset(translator, last)) else { return Ok(None) };
        let key = |name| format!("{section}.{name}");
        let level = |name| match translator.get(&key(name)) {
            Some(level) if level.is("group") => Ok(Level::Group),
            Some(level) if level.is("batch") => Ok(Level::Batch),
            Some(level) if !level.is("none") => Err(level.entry.fault("it must be group, batch or null")),
            _ => Ok(Level::Off),
        };
        let levels = translator.latest(&key("*_level")).filter(|option| !option.is_default());
        Ok(Some(Self {
            option: Given { layer: last.layer, ..levels.unwrap_or(last) },
            mean: level("mean_level")?,
            std: level("std_level")?,
            leaves_one_out: translator.is_on(&key("mean_leave1out"))?,
            is_unbiased: translator.is_on(&key("std_unbiased"))?,
            eps: translator.get(&key("eps")).map_or(Ok(0.0), |eps| eps.number())?,
        }))
    }

    fn is_off(&self) -> bool {
        self.mean == Level::Off && self.std == Level::Off
    }

    /// Whether it leaves the batch with a mean of 0 and a sample deviation of 1, as Cohort's `renorm` does.
    fn standardises_batch(&self) -> bool {
        self.mean != Level::Off && self.std == Level::Batch && self.is_unbiased
    }

    fn renormalise(&self, translator: &mut Translator, over: &str) {
        translator.imply(&self.option, "algorithm.renorm", over);
        translator.imply(&self.option, "algorithm.renorm_eps", self.eps);
    }
}

fn within_groups(translator: &mut Translator, norm: &Norm) -> Result<()> {
    let Norm { option, mean, std, .. } = norm;
    if translator.is_on(BY_GROUP)? {
        translator.expand(option, "algorithm.baseline=mean algorithm.scale=group_std algorithm.eps=1e-9");
        return Ok(());
    }
    // AReaL takes the deviation around the mean that it subtracts, so leaving one out cancels in the quotient.
    let baseline = match mean {
        Level::Group if norm.leaves_one_out && *std != Level::Group => "leave_one_out",
        Level::Group => "mean",
        _ => "none",
    };
    translator.imply(option, "algorithm.baseline", baseline);
    translator.imply(option, "algorithm.scale", if *std == Level::Group { "group_std" } else { "none" });
    if *std == Level::Group {
        translator.imply(option, "algorithm.ddof", u8::from(norm.is_unbiased));
        translator.imply(option, "algorithm.eps", norm.eps);
    }
    match translator.get("actor.reward_norm.group_size") {
        Some(size) if *mean == Level::Group => return same_as_samples(translator, &size),
        _ if *std == Level::Group => {
            translator.lack(option, "std_level=group works only with mean_level=group")
        }
        _ => {}
    }
    Ok(())
}

/// `adv_norm` undoes any shift or factor that the whole batch shares, so it takes the place of `reward_norm`'s.
fn over_batch(translator: &mut Translator, of_rewards: Option<&Norm>, of_advantages: Option<&Norm>) {
    const TOKENS_FIX: &str = "adv_norm works here with both levels at batch and std_unbiased on, or as null. To \
                              compare the completions of a group, use reward_norm";
    const ROWS_FIX: &str =
        "without adv_norm, a level of batch needs std_level=batch, a mean_level, and std_unbiased on";
    let of_rewards = of_rewards.filter(|norm| norm.mean == Level::Batch || norm.std == Level::Batch);
    match (of_advantages, of_rewards) {
        (Some(norm), _) if norm.mean == Level::Batch && norm.standardises_batch() => {
            norm.renormalise(translator, "tokens");
        }
        (Some(norm), _) if !norm.is_off() => translator.lack(&norm.option, TOKENS_FIX),
        (_, Some(norm)) if norm.standardises_batch() => norm.renormalise(translator, "rows"),
        (_, Some(norm)) => translator.lack(&norm.option, ROWS_FIX),
        (Some(off), None) => translator.imply(&off.option, "algorithm.renorm", "none"),
        (None, None) => {}
    }
}
