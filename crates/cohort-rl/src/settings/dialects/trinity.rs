//! Trinity-RFT: the `algorithm:` block of its REC example, its synchroniser, and the rest of such a file.

use serde_json::Value;

use super::rule::Rule::*;
use super::rule::Table;
use super::translator::{Given, PRESET, Translator};
use super::trl_task::data_spec;
use crate::settings::{Layer, Merged};
use crate::support::error::Result;

pub const TEMPLATE: &str = "model.custom_chat_template explorer.rollout_model.chat_template";
const STEPS: &str = "buffer.total_steps trainer.total_steps";
const TASKSET_TEMPERATURE: &str = "buffer.explorer_input.taskset.rollout_args.temperature";

pub const RULES: Table = &[
    ("algorithm.algorithm_type algorithm_type", With(algorithm_type)),
    ("algorithm.repeat_times repeat_times", Is("rollout.group_size")),
    ("algorithm.policy_loss_fn_args.clip_mode", With(clip_mode)),
    ("algorithm.policy_loss_fn_args.epsilon_low", Is("algorithm.clip_low")),
    ("algorithm.policy_loss_fn_args.epsilon_high", Is("algorithm.clip_high")),
    ("algorithm.policy_loss_fn_args.epsilon_low_prime", Is("algorithm.ring_low")),
    ("algorithm.policy_loss_fn_args.epsilon_high_prime", Is("algorithm.ring_high")),
    ("algorithm.policy_loss_fn_args.weight", OneOf(WEIGHTS)),
    ("algorithm.policy_loss_fn_args.temp", Is("algorithm.temp")),
    ("algorithm.policy_loss_fn_args.regularizer", OneOf(REGULARIZERS)),
    ("algorithm.policy_loss_fn_args.regularizer_coef", Is("algorithm.reg_coef")),
    ("algorithm.advantage_fn_args.std_normalize", OneOf(SCALES)),
    ("algorithm.advantage_fn_args.drop", OneOf(DROPS)),
    ("algorithm.kl_loss_fn", OneOf(KL_ESTIMATORS)),
    ("algorithm.kl_loss_fn_args.kl_coef", With(kl_coef)),
    (
        "algorithm.entropy_loss_fn_args.entropy_coef",
        If(|translator| !translator.has("algorithm.entropy_loss_fn", "none"), &Is("algorithm.entropy_coef")),
    ),
    ("algorithm.optimizer.lr", Is("optimizer.lr")),
    ("algorithm.optimizer.weight_decay", Is("optimizer.weight_decay")),
    ("algorithm.optimizer.lr_warmup_steps", Positive("optimizer.warmup")),
    ("algorithm.optimizer.lr_warmup_steps_ratio", If(has_no_warmup_steps, &Is("optimizer.warmup"))),
    ("algorithm.optimizer.lr_scheduler_type algorithm.optimizer.warmup_style", Optional("optimizer.schedule")),
    ("algorithm.optimizer.min_lr_ratio", Optional("optimizer.min_lr_ratio")),
    ("algorithm.optimizer.betas", With(super::adam::betas)),
    ("trainer.grad_clip trainer.actor_grad_clip", Is("optimizer.max_grad_norm")),
    ("synchronizer.sync_interval sync_interval", Is("sync.interval")),
    ("synchronizer.sync_offset sync_offset", Is("sync.offset")),
    ("model.model_path", Is("model")),
    (TEMPLATE, With(super::template)),
    ("model.chat_template_path", Optional("chat_template")),
    ("model.max_response_tokens explorer.rollout_model.max_response_tokens", Optional("rollout.max_tokens")),
    ("model.max_prompt_tokens explorer.rollout_model.max_prompt_tokens", Optional("rollout.max_prompt_tokens")),
    ("model.max_model_len", With(total_length)),
    ("model.temperature", With(temperature)),
    ("model.top_p buffer.explorer_input.taskset.rollout_args.top_p", Optional("rollout.top_p")),
    ("model.top_k buffer.explorer_input.taskset.rollout_args.top_k", With(super::top_k)),
    ("buffer.batch_size", Is("rollout.prompts")),
    (STEPS, Optional("steps")),
    ("buffer.total_epochs", Epochs(STEPS)),
    ("buffer.explorer_input.taskset.path", With(taskset)),
    ("buffer.explorer_input.taskset.subset_name buffer.explorer_input.taskset.split", Read),
    ("buffer.explorer_input.taskset.format.prompt_key", Is("data.prompt")),
    ("buffer.explorer_input.taskset.format.response_key", Is("data.answer")),
    ("buffer.explorer_input.taskset.format.system_prompt", Is("system_prompt")),
    (TASKSET_TEMPERATURE, Optional("rollout.temperature")),
    ("buffer.explorer_input.taskset.task_selector.selector_type", OneOf(ORDERS)),
    ("buffer.explorer_input.eval_tasksets", With(eval_tasksets)),
    ("buffer.explorer_input.default_workflow_type *.taskset.default_workflow_type", With(workflow)),
    ("explorer.eval_interval", Is("eval.every")),
    ("trainer.save_interval", With(super::save_interval)),
    ("trainer.max_checkpoints_to_keep", Positive("save.keep")),
    ("explorer.rollout_model.seed", Is("seed")),
    ("explorer.rollout_model.enable_thinking", Is("chat_template_kwargs.enable_thinking")),
    ("mode", Only("both")),
    ("synchronizer.sync_style", Only("fixed")),
    ("algorithm.policy_loss_fn algorithm.advantage_fn", Only("rec")),
    ("algorithm.kl_penalty_fn", Only("none")),
    ("algorithm.sample_strategy", Only("default")),
    ("algorithm.entropy_loss_fn", OneOf(&[("default", ""), ("none", "")])),
    ("algorithm.advantage_fn_args.epsilon", Only("1e-6")),
    ("algorithm.loss_agg_mode", Only("token-mean")),
    ("algorithm.optimizer.optimizer_type", Only("adam")),
    ("model.repetition_penalty", Only("1")),
    ("algorithm.kl_loss_fn_args.adaptive explorer.rollout_model.ignore_eos model.tinker.enable", Only("false")),
    ("buffer.trainer_input.experience_buffer.storage_type", Only("queue")),
    ("buffer.explorer_input.taskset.storage_type", Only("file")),
    ("buffer.train_batch_size model.lora_configs model.rope_* stages", Only("null")),
    (
        "project name checkpoint_root_dir cluster.* monitor.* synchronizer.sync_method synchronizer.sync_timeout
         buffer.max_retry_* buffer.explorer_input.taskset.name buffer.trainer_input.experience_buffer.name
         buffer.trainer_input.experience_buffer.path explorer.runner_* explorer.max_timeout explorer.rollout_model.*
         trainer.trainer_type trainer.use_dynamic_bsz trainer.max_token_len_per_gpu
         trainer.ppo_max_token_len_per_gpu trainer.ulysses_sequence_parallel_size",
        NoEffect,
    ),
    (
        "group ray_namespace continue_from_checkpoint log.* model.critic_model_path model.logprobs
         model.min_response_tokens model.enable_prompt_truncation model.tinker.* algorithm.kl_penalty_fn_args.*
         algorithm.optimizer.clip_grad buffer.explorer_input.taskset.rollout_args.logprobs
         buffer.trainer_input.experience_buffer.max_* buffer.trainer_input.experience_buffer.capacity
         explorer.max_retry_times explorer.max_repeat_times_per_runner explorer.concurrent_mode
         explorer.eval_on_startup explorer.dynamic_timeout.* trainer.trainer_strategy trainer.enable_preview
         trainer.save_hf_checkpoint trainer.save_strategy trainer.fix_actor_microbatch_loss_scale",
        NoEffect,
    ),
    (
        "buffer.* explorer.* synchronizer.* data_processor.* service.* algorithm.optimizer.*
         algorithm.policy_loss_fn_args.* algorithm.advantage_fn_args.* algorithm.kl_loss_fn_args.*
         algorithm.entropy_loss_fn_args.* algorithm.sample_strategy_args.*",
        Unknown,
    ),
];

const ORDERS: &[(&str, &str)] = &[("sequential", "data.shuffle=false"), ("shuffle", "data.shuffle=true")];
const GATES: &[(&str, &str)] = &[
    ("none", "algorithm.gate=none"),
    ("one-side", "algorithm.gate=one_side"),
    ("two-side", "algorithm.gate=two_side"),
    ("ring", "algorithm.gate=ring"),
    ("gspo-one-side", "algorithm.gate=one_side algorithm.ratio_level=seq_mean algorithm.aggregate=seq_mean"),
];
const WEIGHTS: &[(&str, &str)] = &[
    ("none", "algorithm.weight=none"),
    ("importance_sampling", "algorithm.weight=ratio"),
    ("gspo_importance_sampling", "algorithm.weight=ratio"),
    ("advantage", "algorithm.weight=exp_adv"),
];
const REGULARIZERS: &[(&str, &str)] = &[
    ("none", "algorithm.regularizer=none"),
    ("forward-kl", "algorithm.regularizer=logp"),
    ("k2", "algorithm.regularizer=sq_log_ratio"),
];
const SCALES: &[(&str, &str)] = &[
    ("true", "algorithm.scale=group_std algorithm.ddof=0 algorithm.eps=1e-6"),
    ("false", "algorithm.scale=none"),
];
const DROPS: &[(&str, &str)] =
    &[("balance", "algorithm.select=balance algorithm.dropped=zero"), ("none", "algorithm.select=all")];
const KL_ESTIMATORS: &[(&str, &str)] = &[
    ("k1", "algorithm.kl=k1"),
    ("k2", "algorithm.kl=k2"),
    ("k3", "algorithm.kl=k3"),
    ("low_var_kl", "algorithm.kl=k3_capped"),
    ("abs", "algorithm.kl=abs"),
    ("none", "algorithm.kl_coef=0"),
];

pub fn defaults(translator: &mut Translator) {
    translator.defaults("optimizer.weight_decay=0.01 seed=42");
    translator.corrected_defaults("rollout.prompts=1 rollout.group_size=2 data.shuffle=false");
    if translator.get("*algorithm_type").is_none() && translator.own.layer(PRESET).is_none() {
        translator.note("Trinity-RFT's default is PPO with a critic, which Cohort lacks, so this is GRPO.");
    }
}

/// Arguments that are given replace all of the loss's usual ones, so its constructor's ring holds.
fn clip_mode(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.choose(option, GATES);
    for (side, usual) in [("low", 0.6), ("high", 2.0)] {
        let setting = format!("algorithm.ring_{side}");
        if option.is("ring") && translator.get(&format!("*.epsilon_{side}_prime")).is_none() {
            let own = translator.own.layer(&setting).map(|_| translator.own.value(&setting));
            match own {
                Some(own) => translator.imply(option, &setting, own),
                None => translator.correct(option, &setting, 0.4, usual),
            }
        }
    }
    Ok(())
}

fn has_no_warmup_steps(translator: &Translator) -> bool {
    translator.get("algorithm.optimizer.lr_warmup_steps").is_none_or(|steps| steps.is("-1"))
}

/// A task set's own comes first.
fn temperature(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.get(TASKSET_TEMPERATURE).is_none() {
        translator.pass(option, "rollout.temperature");
    }
    Ok(())
}

fn algorithm_type(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.choose(option, &[("rec", "algorithm.preset=reinforce")]);
    translator.defaults("algorithm.kl_coef=0.001");
    if translator.get("algorithm.kl_loss_fn").is_none() {
        translator.imply(option, "algorithm.kl", "k2");
    }
    let coefficient =
        translator.get("*kl_coef").is_some() || translator.own.layer("algorithm.kl_coef").is_some();
    if !coefficient && !translator.has("algorithm.kl_loss_fn", "none") {
        translator.note("as in Trinity-RFT, a KL term of 0.001 is on; algorithm.kl_coef=0 turns it off.");
    }
    Ok(())
}

fn kl_coef(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.has("algorithm.kl_loss_fn", "none") {
        translator.ignore(option);
    } else {
        translator.pass(option, "algorithm.kl_coef");
    }
    Ok(())
}

/// The prompt and the response each get what the other leaves, or else half.
fn total_length(translator: &mut Translator, option: &Given) -> Result<()> {
    const PROMPT: &str = "rollout.max_prompt_tokens";
    const RESPONSE: &str = "rollout.max_tokens";
    let limit = |names| translator.get(names).map(|given| given.count()).transpose();
    let total = option.count()?;
    match (limit("*.max_prompt_tokens")?, limit("*.max_response_tokens")?) {
        (Some(_), Some(_)) => translator.ignore(option),
        (None, Some(response)) => translator.imply(option, PROMPT, total.saturating_sub(response)),
        (prompt, None) => {
            let prompt_tokens = prompt.unwrap_or(total / 2);
            let formerly = translator.own.value(RESPONSE);
            translator.correct(option, RESPONSE, total.saturating_sub(prompt_tokens), formerly);
            if prompt.is_none() {
                translator.correct(option, PROMPT, prompt_tokens, translator.own.value(PROMPT));
            }
        }
    }
    Ok(())
}

fn taskset(translator: &mut Translator, option: &Given) -> Result<()> {
    let text = |name| translator.get(name).map(|option| option.entry.text());
    let subset = text("*.taskset.subset_name");
    let split = text("*.taskset.split");
    let spec = data_spec(translator, option.entry.text(), subset, split);
    translator.set(option, "data.train", spec);
    Ok(())
}

fn eval_tasksets(translator: &mut Translator, option: &Given) -> Result<()> {
    let subsets = option.inner_texts("/subset_name")?;
    let splits = option.inner_texts("/split")?;
    let mut specs = Vec::new();
    for (index, path) in option.inner_texts("/path")?.into_iter().enumerate() {
        let path = path.ok_or_else(|| option.entry.fault("each test set needs its path"))?;
        if splits[index].is_none() {
            translator.note(format!(
                "{path} names no split, so its test split is used. Trinity-RFT would take train."
            ));
        }
        specs.push(data_spec(translator, path, subsets[index].clone(), splits[index].clone()));
    }
    if specs.is_empty() {
        translator.set(option, "data.test", Value::Null);
        return Ok(());
    }
    translator.set(option, "data.test", specs);
    if translator.takes_defaults {
        let temperature = translator.get("model.temperature").map_or(Ok(1.0), |given| given.number())?;
        translator.corrected_defaults(&format!("eval.every=100 eval.temperature={temperature}"));
    }
    for (pointer, key) in
        [("/repeat_times", "eval.samples"), ("/rollout_args/temperature", "eval.temperature")]
    {
        let texts = option.inner_texts(pointer)?;
        if texts.iter().any(|text| *text != texts[0]) {
            translator.lack(option, format!("all test sets share one {key}; give each the same"));
        } else if let Some(text) = &texts[0] {
            translator.imply(option, key, text.as_str());
        }
    }
    Ok(())
}

/// The maths workflow brings its prompt and rewards, which the built-in recipe has.
fn workflow(translator: &mut Translator, option: &Given) -> Result<()> {
    if !option.is("math_workflow") {
        translator.lack(option, "only math_workflow works here");
    }
    let recipe = Merged::new(&Layer::recipe("rec-gsm8k")?)?;
    for key in ["system_prompt", "reward"] {
        translator.imply(option, key, recipe.value(key));
    }
    Ok(())
}
