//! TRL's `DistillationConfig`, and its `GKDConfig` where that describes the same training.

use super::rule::Rule::*;
use super::rule::{self, Table};
use super::translator::{Given, Translator};
use super::{trl_task, trl_trainer};
use crate::settings::Entry;
use crate::support::error::Result;

pub const RULES: Table = &[
    ("teacher_model_name_or_path", Optional("teacher")),
    ("teacher_model_name_or_path.*", Lacking("there is one teacher here; name it with teacher=MODEL")),
    ("teacher_model_revision teacher_model_init_kwargs.revision", Only("main")),
    (
        "teacher_model_init_kwargs.dtype teacher_model_init_kwargs.torch_dtype
         teacher_model_init_kwargs.attn_implementation teacher_model_init_kwargs.trust_remote_code",
        NoEffect,
    ),
    ("teacher_model_init_kwargs*", Unknown),
];

pub const GKD_RULES: Table = &[
    ("lmbda", With(lmbda)),
    ("max_new_tokens", Is("rollout.max_tokens")),
    // It concerns the steps that the student does not sample, and `lmbda=1` leaves none.
    ("seq_kd", NoEffect),
];

/// These take the place of GRPO's and SFT's rules for the same options.
pub const READINGS: Table = &[
    ("beta", With(beta)),
    ("loss_type", trl_trainer::OF_RL),
    ("shuffle_dataset", If(|translator| !is_gkd(translator), &Is("data.shuffle"))),
    ("max_length max_seq_length", Lacking("give max_prompt_length and max_completion_length instead")),
];

/// Where the defaults of GKD describe another loss than ours.
const GKD_DEFAULTS: [(&str, &str); 3] = [("lmbda", "0.5"), ("beta", "0.5"), ("temperature", "0.9")];

pub fn defaults(translator: &mut Translator) {
    translator.defaults("rollout.group_size=1");
    trl_task::leave_text_unwrapped(translator);
    translator.note(
        "TRL sums the reverse KL over the vocabulary. Cohort estimates it from the sampled tokens, which is noisier.",
    );
    let Some(sign) = gkd_option(translator) else {
        return translator.defaults("rollout.max_tokens=512");
    };
    translator.defaults("rollout.max_tokens=128 optimizer.lr=2e-5");
    for (name, default) in GKD_DEFAULTS {
        if translator.get(name).is_none() {
            translator
                .lack(&sign, format!("it is GKD's, where {name} is {default} by default; add {name}=1"));
        }
    }
    if let Some(temperature) = translator.get("temperature").filter(|temperature| !temperature.is("1")) {
        translator.lack(&temperature, "GKD samples with it but leaves it out of the loss; only 1 works here");
    }
}

pub fn shows_in(entry: &Entry) -> bool {
    rule::find(RULES, &entry.key).is_some() || is_gkds(entry)
}

pub fn is_gkds(entry: &Entry) -> bool {
    rule::find(GKD_RULES, &entry.key).is_some()
}

fn gkd_option(translator: &Translator) -> Option<Given> {
    GKD_RULES.iter().find_map(|(names, _)| translator.get(names))
}

fn is_gkd(translator: &Translator) -> bool {
    gkd_option(translator).is_some()
}

fn lmbda(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.number()? != 1.0 {
        translator.lack(
            option,
            "the student samples every step here, so only 1 works. To learn the data's replies first, add \
             warm_start.steps=N",
        );
    }
    Ok(())
}

fn beta(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.number()? != 1.0 {
        translator.lack(
            option,
            "in distillation it chooses the divergence, and only 1, the reverse KL, works here. A penalty for \
             leaving the first model is kl_coef",
        );
    }
    Ok(())
}
