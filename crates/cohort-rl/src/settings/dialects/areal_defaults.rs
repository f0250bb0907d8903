//! What AReaL 1.0 takes for an option that is left out, in its own words. References and rules both read these.

use super::references::sections_of;
use super::translator::parse;
use crate::settings::schema::is_inside;
use crate::settings::{Entry, Source};

const GENERATION: &str =
    "n_samples=1 max_new_tokens=16384 min_new_tokens=0 max_tokens=32768 greedy=false top_p=1.0
                          top_k=100000000 temperature=1.0 stop=null";
const NORM: &str =
    "mean_level=batch mean_leave1out=false std_level=batch std_unbiased=true eps=1e-5 group_size=1";

const TIMER: &str = "freq_epochs=null freq_steps=null freq_secs=null";

/// By their sections.
const ALWAYS: &[(&str, &str)] = &[
    ("", "seed=1 total_train_epochs=1 total_train_steps=null tokenizer_path=null"),
    ("cluster", "n_nodes=32 n_gpus_per_node=8 fileroot=/tmp/areal/"),
    ("sglang", "context_length=32768"),
    ("vllm", "max_model_len=32768"),
    ("rollout", "max_head_offpolicyness=0 consumer_batch_size=1 use_lora=false"),
    ("saver", TIMER),
    ("evaluator", TIMER),
    ("recover", TIMER),
    ("gconfig", GENERATION),
    ("train_dataset", "path=null split=train batch_size=1 shuffle=true max_length=null"),
    (
        "actor",
        "path=null dtype=bfloat16 init_from_scratch=false temperature=1.0 max_new_tokens=1024
         use_lora=false lora_rank=32 lora_alpha=16 target_modules=[] peft_type=lora
         ppo_n_minibatches=4 eps_clip=0.2 eps_clip_higher=null c_clip=null importance_sampling_level=token
         reward_scaling=1.0 reward_bias=0.0 reward_clip=20.0 overlong_reward_penalty=false discount=1.0 gae_lambda=1.0
         kl_ctl=0.1 kl_estimator=k1 use_sapo_loss=false sapo_tau_pos=1.0 sapo_tau_neg=1.05
         recompute_logprob=false use_decoupled_loss=false",
    ),
    (
        "actor.optimizer",
        "type=adam lr=1e-3 weight_decay=0.01 beta1=0.9 beta2=0.999 eps=1e-8 gradient_clipping=1.0
         lr_scheduler_type=constant min_lr_ratio=0.0 warmup_steps_proportion=0.001",
    ),
];

/// These sections are off unless they are given, even if only as `{}`.
const OPTIONAL: &[(&str, &str)] = &[
    ("actor.reward_norm", NORM),
    ("actor.adv_norm", NORM),
    ("actor.rejection_sampling", "level=token action=mask metric=ratio agg=mean upper=5.0 lower=null"),
    ("eval_gconfig", GENERATION),
    ("valid_dataset", "split=test batch_size=1"),
];

pub fn is_optional_section(key: &str) -> bool {
    OPTIONAL.iter().any(|(section, _)| *section == key)
}

/// The defaults that hold beneath the `given` entries.
pub fn beneath(given: &[&Entry]) -> Vec<Entry> {
    let sections = ALWAYS.iter().chain(OPTIONAL.iter().filter(|(section, _)| is_on(given, section)));
    let origin = Source::Rule("AReaL's default".into());
    let defaults = sections.flat_map(|(section, values)| {
        parse(values, origin.clone().into()).map(move |entry| {
            let key = format!("{section}.{}", entry.key).trim_start_matches('.').to_owned();
            Entry { key, ..entry }
        })
    });
    // A section that is a reference has the values of the one that it names.
    let is_reference =
        |section: &str| given.iter().any(|entry| entry.key == section && entry.value.is_string());
    defaults.filter(|entry| !sections_of(&entry.key).any(is_reference)).collect()
}

fn is_on(given: &[&Entry], section: &str) -> bool {
    match given.iter().rfind(|entry| is_inside(&entry.key, section)) {
        Some(last) => last.key != section || !(last.value.is_null() || last.value == false),
        // In the versions that have `group_adv_norm`, `adv_norm` is a switch that is on by default.
        None => section == "actor.adv_norm" && given.iter().any(|entry| entry.key == "actor.group_adv_norm"),
    }
}
