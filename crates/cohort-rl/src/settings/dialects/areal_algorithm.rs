//! AReaL's actor: from rewards to advantages, and its loss.

use serde_json::Value;

use super::areal_sampling::{GROUP_SIZE, section, tightest_limit};
use super::rule::Rule::*;
use super::rule::Table;
use super::translator::{Given, Translator};
use super::trl_trainer::precedes_preset;
use super::{areal_norms, trl};
use crate::settings::Merged;
use crate::support::error::Result;

pub const KL: &str = "actor.kl_ctl";
const CLIP_HIGH: &str = "actor.eps_clip_higher";
const SAPO: &str = "actor.use_sapo_loss";
const OVERLONG: &str = "actor.overlong_reward_penalty";
const OVERLONG_MAX: &str = "actor.max_new_tokens";
const OVERLONG_WINDOW: &str = "actor.overlong_tokens";
const MINIBATCHES: &str = "actor.ppo_n_minibatches";
const DECOUPLED: &str = "actor.use_decoupled_loss";
const RECOMPUTE: &str = "actor.recompute_logprob";
const REJECTION: &str = "actor.rejection_sampling";
const REJECTION_ACTION: &str = "actor.rejection_sampling.action";
const REJECTION_CAP: &str = "actor.rejection_sampling.upper";
/// What older versions have in place of `rejection_sampling`.
const WEIGHT_CAP: &str = "actor.behave_imp_weight_cap actor.behav_imp_weight_cap";
const WEIGHT_MODE: &str = "actor.behave_imp_weight_mode";
/// Cohort's correction always has a cap, and no weight comes near this one.
const NO_CAP: f64 = 1e30;

pub const RULES: Table = &[
    ("actor.reward_bias", Is("algorithm.reward_bias")),
    ("actor.reward_scaling", Is("algorithm.reward_scale")),
    ("actor.reward_clip", Is("algorithm.reward_clip")),
    (OVERLONG, With(overlong)),
    (OVERLONG_MAX, If(shapes_overlong, &Read)),
    (OVERLONG_WINDOW, If(shapes_overlong, &Read)),
    ("actor.overlong_penalty_factor", If(shapes_overlong, &Only("1"))),
    (KL, With(kl)),
    (areal_norms::OPTIONS, Read),
    ("actor.reward_norm actor.rejection_sampling", With(section)),
    (
        "actor.adv_norm",
        With(|translator, option| option.switch().map(drop).or_else(|_| section(translator, option))),
    ),
    ("actor.dynamic_sampling", With(dynamic_sampling)),
    ("actor.group_size", If(reads_group_size, &With(same_as_samples))),
    ("dynamic_bs", PassedOver("false", SCRIPTS_FILTER)),
    ("actor.eps_clip", If(clips, &With(clip))),
    (CLIP_HIGH, If(clips, &Optional("algorithm.clip_high"))),
    ("actor.c_clip", If(clips, &Is("algorithm.ratio_cap"))),
    ("actor.importance_sampling_level", OneOf(trl::RATIO_LEVELS)),
    (SAPO, OneOf(&[("true", "algorithm.objective=sapo"), ("false", "")])),
    ("actor.sapo_tau_pos", If(|translator| !clips(translator), &Is("algorithm.sapo_pos"))),
    ("actor.sapo_tau_neg", If(|translator| !clips(translator), &Is("algorithm.sapo_neg"))),
    (MINIBATCHES, Read),
    (DECOUPLED, Read),
    (RECOMPUTE, Read),
    (REJECTION_ACTION, If(is_decoupled, &Read)),
    (REJECTION_CAP, If(is_decoupled, &Read)),
    (WEIGHT_CAP, If(is_decoupled, &Read)),
    (WEIGHT_MODE, If(is_decoupled, &Read)),
    // A sequence's weight is the geometric mean of its tokens' in AReaL, and their product in Cohort.
    ("actor.rejection_sampling.level", If(is_decoupled, &Only("token"))),
    ("actor.rejection_sampling.metric", If(is_decoupled, &Only("ratio"))),
    ("actor.rejection_sampling.lower", If(is_decoupled, &Only("null"))),
    ("actor.prox_logp_method", If(is_decoupled, &OneOf(&[("recompute", ""), ("metrics", "")]))),
    (
        "actor.m2_threshold",
        Lacking("Cohort lacks M2PO's mask; add actor.m2_threshold=null, and clip with actor.eps_clip"),
    ),
    ("actor.discount actor.gae_lambda", Only("1")),
    ("actor.mask_no_eos_with_zero actor.group_adv_norm", Only("false")),
    ("actor.kl_estimator actor.rejection_sampling.agg", NoEffect),
];

const SCRIPTS_FILTER: &str = "it acts only on a filter that AReaL's script brings. To drop the groups whose rewards are \
                              all equal, add algorithm.select=mixed_groups rollout.retries=0";

pub fn translate_combinations(translator: &mut Translator, merged: &Merged) -> Result<()> {
    areal_norms::translate(translator)?;
    correction(translator, merged)?;
    minibatches(translator, merged)
}

fn clips(translator: &Translator) -> bool {
    !translator.has(SAPO, "true")
}

fn clip(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.pass(option, "algorithm.clip_low");
    if translator.get(CLIP_HIGH).is_none() {
        translator.imply(option, "algorithm.clip_high", option.number()?);
    }
    Ok(())
}

fn shapes_overlong(translator: &Translator) -> bool {
    translator.has(OVERLONG, "true")
}

fn overlong(translator: &mut Translator, switch: &Given) -> Result<()> {
    if !translator.is_on(OVERLONG)? {
        translator.ignore(switch);
        return Ok(());
    }
    let (Some(length), Some(window)) = (translator.get(OVERLONG_MAX), translator.get(OVERLONG_WINDOW)) else {
        return Err(switch.entry.fault(format!("it needs {OVERLONG_WINDOW} and {OVERLONG_MAX}; give both")));
    };
    if let Some(limit) = tightest_limit(translator, "gconfig")?
        && !limit.is_default()
        && limit.count()? > length.count()?
    {
        let tokens = limit.count()?;
        let fix = format!(
            "past it, AReaL's penalty grows beyond 1 and Cohort's does not; add {OVERLONG_MAX}={tokens}"
        );
        translator.lack(&length, fix);
    }
    for (option, key) in [(length, "algorithm.overlong_max"), (window, "algorithm.overlong_window")] {
        translator.pass(&Given { layer: option.layer.max(switch.layer), ..option }, key);
    }
    Ok(())
}

/// AReaL charges each token for the divergence from there on, after it has normalised the rewards. Cohort has one
/// advantage for a whole completion.
fn kl(translator: &mut Translator, option: &Given) -> Result<()> {
    const KEYS: [&str; 2] = ["algorithm.kl_coef", "algorithm.kl_reward_coef"];
    let coefficient = option.number()?;
    if coefficient == 0.0 {
        KEYS.into_iter().for_each(|key| translator.imply(option, key, 0));
    } else if KEYS.into_iter().any(|key| translator.is_replaced(option, key)) {
        translator.ignore(option);
    } else {
        let fix = format!(
            "Cohort lacks a KL penalty in each token's return; add algorithm.kl_coef={coefficient} for one in the \
             loss, algorithm.kl_reward_coef={coefficient} for one in the completion's reward, or {KL}=0"
        );
        translator.lack(option, fix);
    }
    Ok(())
}

/// The versions that have it draw no further prompts.
fn dynamic_sampling(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.is_on(&option.entry.key)? {
        translator.set(option, "algorithm.select", "mixed_groups");
        translator.imply(option, "rollout.retries", 0);
    } else {
        translator.ignore(option);
    }
    Ok(())
}

fn reads_group_size(translator: &Translator) -> bool {
    translator.has("actor.dynamic_sampling", "true") || translator.has(areal_norms::BY_GROUP, "true")
}

/// AReaL cuts the batch into groups of this size, whatever their prompts.
pub fn same_as_samples(translator: &mut Translator, option: &Given) -> Result<()> {
    if !translator.has(GROUP_SIZE, &option.entry.text()) {
        translator.lack(
            option,
            format!("a group is the completions of one prompt; give it the value of {GROUP_SIZE}"),
        );
    }
    Ok(())
}

fn is_decoupled(translator: &Translator) -> bool {
    translator.has(DECOUPLED, "true")
}

/// How the decoupled loss weighs a token by the ratio of the recomputed policy to the sampler.
struct Weight {
    correction: &'static str,
    cap: f64,
}

fn correction(translator: &mut Translator, merged: &Merged) -> Result<()> {
    let weights = format!("{REJECTION}* {WEIGHT_CAP} {WEIGHT_MODE}");
    let last = translator.latest(&format!("{DECOUPLED} {RECOMPUTE} {weights}"));
    let Some(last) = last.filter(|last| !precedes_preset(translator, last)) else { return Ok(()) };
    let mut switches = [DECOUPLED, RECOMPUTE].into_iter().filter(|name| translator.has(name, "true"));
    let recomputing = switches.next().and_then(|name| translator.get(name));
    translator.is_on(RECOMPUTE)?;
    let weight = match translator.latest(&weights) {
        _ if !translator.is_on(DECOUPLED)? => None,
        Some(option) if option.entry.key == REJECTION && option.entry.value.is_null() => None,
        Some(option) if option.entry.key.starts_with(REJECTION) => {
            weight(translator, REJECTION_ACTION, REJECTION_CAP)?
        }
        Some(_) => weight(translator, WEIGHT_MODE, WEIGHT_CAP)?,
        None => None,
    };
    if let Some(sapo) = translator.get(SAPO).filter(|sapo| sapo.is("true") && is_decoupled(translator)) {
        return Err(sapo
            .entry
            .fault(format!("AReaL refuses it with the decoupled loss; add {DECOUPLED}=false")));
    }
    if let Some(Weight { correction, cap }) = weight {
        translator.imply(&last, "algorithm.correction", correction);
        translator.imply(&last, "algorithm.correction_cap", cap);
        return Ok(());
    }
    translator.imply(&last, "algorithm.correction", "none");
    // Fresh rollouts have the log-probabilities that recomputing them would give.
    let is_stale = merged.value("sync.max_staleness") != 0
        || merged.value("sync.offset") != 0
        || merged.value("sync.interval") != 1;
    if let Some(option) =
        recomputing.filter(|_| is_stale && !translator.is_replaced(&last, "algorithm.correction"))
    {
        let fix = format!(
            "Cohort recomputes the log-probabilities of stale rollouts only to weigh them; add {DECOUPLED}=true \
             {REJECTION_CAP}=5 for that, or algorithm.correction=none to keep the sampler's"
        );
        translator.lack(&option, fix);
    }
    Ok(())
}

/// From the options that give its `mode` and its `cap`.
fn weight(translator: &mut Translator, mode: &str, cap: &str) -> Result<Option<Weight>> {
    const USUAL_CAP: f64 = 5.0;
    let correction = match translator.get(mode) {
        Some(mode) if mode.is("disabled") => return Ok(None),
        Some(mode) if mode.is("clamp") || mode.is("token_truncate") => "token_truncate",
        Some(mode) if !(mode.is("mask") || mode.is("token_mask")) => {
            let words =
                if mode.entry.key == WEIGHT_MODE { "token_mask, token_truncate" } else { "mask, clamp" };
            translator.lack(&mode, format!("these work here: {words}"));
            "token_mask"
        }
        _ => "token_mask",
    };
    let cap = match translator.history(cap).next() {
        Some(cap) if cap.entry.value.is_null() => NO_CAP,
        Some(cap) => cap.number()?,
        None => USUAL_CAP,
    };
    Ok(Some(Weight { correction, cap }))
}

/// AReaL counts the updates of a batch, and Cohort the rows of an update.
fn minibatches(translator: &mut Translator, merged: &Merged) -> Result<()> {
    const ROWS: &str = "optimizer.minibatch_rows";
    let Some(option) = translator.latest(MINIBATCHES) else { return Ok(()) };
    let updates = option.count()?;
    let count = |key| merged.value(key).as_u64().unwrap_or(1);
    let roles = merged.value("workflow.roles").as_array().map_or(1, Vec::len) as u64;
    let rows = (count("rollout.prompts") * count("rollout.group_size") * roles).div_ceil(updates);
    translator.imply(&option, ROWS, if updates == 1 { Value::Null } else { rows.into() });
    if updates > 1 && merged.has_own_reward() && !translator.is_replaced(&option, ROWS) {
        translator.note(format!(
            "{} is {ROWS}={rows}, so episodes of several turns make more updates than that.",
            option.entry
        ));
    }
    Ok(())
}
