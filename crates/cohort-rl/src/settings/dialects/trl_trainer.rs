//! Which of TRL's trainers a command is for. TRL says so by a subcommand, and its trainers share most options.

use super::rule::{self, Rule};
use super::translator::{Given, PRESET, Translator};
use super::{Dialect, owner, trl_distill, trl_mixture, trl_sampling, trl_sft};
use crate::settings::{Entry, Merged};
use crate::support::error::Result;

/// Options of `GRPOConfig` that the other trainers lack, and that would change their loss or their batch.
const GRPO_ONLY: &str = "epsilon epsilon_high delta scale_rewards importance_sampling_level use_bias_correction_kl
    mask_truncated_completions sapo_* normalize_advantages vllm_importance_sampling_* num_generations num_iterations
    generation_batch_size steps_per_generation";

/// The dialect of the trainer that Cohort's `own` settings or else the options point to, and the words that show
/// it. Options alone never turn a run into a supervised one, unless they `describe_the_run`.
pub fn recognise(entries: &[&Entry], own: &Merged, describe_the_run: bool) -> Option<(Dialect, String)> {
    if own.is_supervised() {
        return Some((Dialect::TrlSft, "algorithm=sft".into()));
    }
    let mut given = entries.iter().filter(|entry| !entry.value.is_null());
    if given.clone().any(|entry| is_grpos(entry)) {
        return None;
    }
    if own.value(PRESET) == "distill" {
        return Some((Dialect::TrlDistill, "algorithm=distill".into()));
    }
    let has_rewards = given.clone().any(|entry| rule::matches("reward reward_funcs", &entry.key));
    let is_rl = own.layer(PRESET).is_some() || has_rewards || own.has_own_reward();
    if is_rl || trl_sft::has_warm_start(own) || !describe_the_run {
        return None;
    }
    if let Some(entry) = given.clone().find(|entry| trl_distill::shows_in(entry)) {
        return Some((Dialect::TrlDistill, entry.key.clone()));
    }
    // DPO and its kin have `max_length` too, but also a `beta`.
    let sign = entries.iter().find(|entry| trl_sft::shows_in(entry));
    sign.filter(|_| !given.any(|entry| entry.key == "beta")).map(|entry| (Dialect::TrlSft, entry.key.clone()))
}

fn is_grpos(entry: &Entry) -> bool {
    rule::matches(GRPO_ONLY, &entry.key) || matches!(owner(entry), Some(Dialect::McGrpo | Dialect::Cppo))
}

/// The rule for an option that the dialect's trainer reads otherwise than GRPO does, or not at all, or that another
/// option overrules.
pub fn reading(translator: &Translator, entry: &Entry) -> Option<&'static Rule> {
    let readings = match translator.dialect {
        Dialect::TrlSft => trl_sft::READINGS,
        Dialect::TrlDistill => trl_distill::READINGS,
        _ => &[],
    };
    let has_examples = translator.dialect == Dialect::TrlSft
        || translator.own.is_supervised()
        || trl_sft::has_warm_start(&translator.own);
    if let Some(rule) = rule::find(readings, &entry.key) {
        Some(rule)
    } else if translator.dialect.preset().is_some() && is_grpos(entry) {
        Some(&OF_RL)
    } else if !has_examples && rule::find(trl_sft::RULES, &entry.key).is_some() {
        Some(&Rule::Lacking("only supervised steps read it; add algorithm=sft, or leave it out"))
    } else if translator.dialect != Dialect::TrlDistill && trl_distill::is_gkds(entry) {
        Some(&Rule::Lacking("only distillation reads it; add algorithm=distill, or leave it out"))
    } else if trl_sampling::overrules(translator, &entry.key)
        || trl_mixture::overrules(translator, &entry.key)
    {
        Some(&Rule::NoEffect)
    } else {
        None
    }
}

/// As any preset does, one that is named on top of a GRPO file sets that file's pipeline aside.
pub fn precedes_preset(translator: &Translator, option: &Given) -> bool {
    translator.own.layer(PRESET) > Some(option.layer)
}

pub const OF_RL: Rule = Rule::With(|translator, option| {
    if precedes_preset(translator, option) {
        translator.ignore(option);
    } else {
        translator.lack(option, "it is an option of RL, and this run learns from no reward; leave it out");
    }
    Ok(())
});

/// The dialect of a trainer stands for its algorithm, even where the defaults stay Cohort's.
pub fn choose_algorithm(translator: &mut Translator) -> Result<()> {
    let Some(preset) = translator.dialect.preset() else { return Ok(()) };
    let own = translator.own.entry(PRESET);
    if own.value == preset || translator.own.is_supervised() && translator.dialect == Dialect::TrlSft {
        return Ok(());
    }
    match translator.get("dialect").filter(|dialect| !dialect.is("cohort")) {
        Some(dialect) if translator.own.layer(PRESET) >= Some(dialect.layer) => {
            return Err(dialect
                .entry
                .fault(format!("it means algorithm={preset}, but {own}; give only one of them")));
        }
        Some(dialect) => translator.imply(&dialect, PRESET, preset),
        None => translator.default(PRESET, preset.into()),
    }
    Ok(())
}
