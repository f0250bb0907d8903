//! How AReaL samples: `gconfig` for training, `eval_gconfig` for evaluation, and how stale a rollout may be.

use super::Dialect;
use super::rule::Rule::*;
use super::rule::Table;
use super::translator::{Given, Translator};
use crate::settings::Merged;
use crate::support::error::Result;

pub const GROUP_SIZE: &str = "gconfig.n_samples";
const TEMPERATURE: &str = "gconfig.temperature";
/// AReaL's "off" for `top_k`.
const ALL_TOKENS: f64 = 1e8;

pub const RULES: Table = &[
    ("rollout.max_head_offpolicyness max_head_offpolicyness", If(is_asynchronous, &Is("sync.max_staleness"))),
    ("async_training", OneOf(&[("true", ""), ("false", "sync.max_staleness=0")])),
    (GROUP_SIZE, Is("rollout.group_size")),
    ("eval_gconfig.n_samples", Is("eval.samples")),
    ("gconfig.temperature eval_gconfig.temperature", With(temperature)),
    ("gconfig.greedy", OneOf(&[("true", "rollout.temperature=0"), ("false", "")])),
    ("eval_gconfig.greedy", OneOf(&[("true", "eval.temperature=0"), ("false", "")])),
    ("actor.temperature", With(scoring_temperature)),
    ("gconfig.top_p", Is("rollout.top_p")),
    ("gconfig.top_k", With(top_k)),
    ("gconfig.stop", Optional("rollout.stop")),
    ("eval_gconfig.top_p eval_gconfig.top_k eval_gconfig.stop", With(as_in_training)),
    ("gconfig.max_new_tokens gconfig.max_tokens eval_gconfig.max_new_tokens eval_gconfig.max_tokens", Read),
    ("eval_gconfig", With(section)),
    ("gconfig.stop_token_ids eval_gconfig.stop_token_ids", With(stop_tokens)),
    (
        "gconfig.min_new_tokens gconfig.frequency_penalty eval_gconfig.min_new_tokens eval_gconfig.frequency_penalty",
        Only("0"),
    ),
    (
        "gconfig.ignore_eos gconfig.use_beam_search eval_gconfig.ignore_eos eval_gconfig.use_beam_search",
        Only("false"),
    ),
    (
        "gconfig.lora_name gconfig.skip_special_tokens eval_gconfig.lora_name eval_gconfig.skip_special_tokens",
        NoEffect,
    ),
];

pub fn translate_combinations(translator: &mut Translator, merged: &Merged) -> Result<()> {
    let prompt_tokens = merged.value("rollout.max_prompt_tokens").as_u64().unwrap_or(1);
    for (section, key) in [("gconfig", "rollout.max_tokens"), ("eval_gconfig", "eval.max_tokens")] {
        limit_completions(translator, section, key, prompt_tokens)?;
    }
    // Without a section of its own, evaluation samples as training does.
    if translator.takes_defaults_of(Dialect::Areal) && translator.get("eval_gconfig.*").is_none() {
        translator.default("eval.samples", merged.value("rollout.group_size"));
        translator.default("eval.temperature", merged.value("rollout.temperature"));
    }
    Ok(())
}

/// The option of a `section` that lets a completion have the fewest tokens.
pub fn tightest_limit(translator: &Translator, section: &str) -> Result<Option<Given>> {
    let limit = |name| translator.get(&format!("{section}.{name}"));
    Ok(match (limit("max_new_tokens"), limit("max_tokens")) {
        (Some(new), Some(total)) if total.count()? < new.count()? => Some(total),
        (new, total) => new.or(total),
    })
}

fn limit_completions(
    translator: &mut Translator,
    section: &str,
    key: &str,
    prompt_tokens: u64,
) -> Result<()> {
    let Some(last) = translator.latest(&format!("{section}.max_*")) else { return Ok(()) };
    let Some(option) = tightest_limit(translator, section)? else { return Ok(()) };
    let tokens = option.count()?;
    translator.set(&Given { layer: last.layer, ..option }, key, tokens);
    if let Some(total) = translator.get(&format!("{section}.max_tokens"))
        && total.count()? < tokens + prompt_tokens
        && !translator.is_replaced(&last, key)
    {
        translator.note(format!(
            "{} limits only the completion here. With one turn, AReaL counts the prompt too.",
            total.entry
        ));
    }
    Ok(())
}

/// Only older versions have the switch.
fn is_asynchronous(translator: &Translator) -> bool {
    !translator.has("async_training", "false")
}

/// The key of an optional section, which has a value of its own only if it is empty.
pub fn section(_: &mut Translator, option: &Given) -> Result<()> {
    if option.entry.value.is_object() { Ok(()) } else { Err(option.entry.fault("it must be a map, or null")) }
}

fn temperature(translator: &mut Translator, option: &Given) -> Result<()> {
    let key = if option.entry.key == TEMPERATURE { "rollout.temperature" } else { "eval.temperature" };
    let is_greedy = translator.has(&option.entry.key.replace("temperature", "greedy"), "true");
    if is_greedy { NoEffect } else { Is(key) }.apply(translator, option)
}

/// AReaL computes the loss at a temperature of its own, and Cohort at the one that it samples with.
fn scoring_temperature(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.has(TEMPERATURE, &option.entry.text())
        || translator.is_replaced(option, "rollout.temperature")
    {
        translator.ignore(option);
    } else if option.is_default() {
        translator.note(format!("the loss is computed at {TEMPERATURE}, and not at {}.", option.entry));
    } else {
        translator.lack(option, format!("the loss is computed at {TEMPERATURE}; give both the same value"));
    }
    Ok(())
}

fn top_k(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.number()? < ALL_TOKENS {
        return super::top_k(translator, option);
    }
    translator.set(option, "rollout.top_k", 0);
    Ok(())
}

fn as_in_training(translator: &mut Translator, option: &Given) -> Result<()> {
    let of_training = option.entry.key.trim_start_matches("eval_");
    let is_same = translator
        .get(of_training)
        .is_some_and(|other| other.entry.value == option.entry.value || other.is(&option.entry.text()));
    if is_same || translator.has("eval_gconfig.greedy", "true") && !of_training.ends_with("stop") {
        translator.ignore(option);
    } else {
        translator.lack(option, format!("evaluation has the value of {of_training}; give both the same"));
    }
    Ok(())
}

fn stop_tokens(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.items().is_empty() { NoEffect } else { Lacking(super::STOP_TOKENS) }.apply(translator, option)
}
