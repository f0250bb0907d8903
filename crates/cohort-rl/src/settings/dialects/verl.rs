//! verl's Hydra overrides, with those of its forks verl-agent, Dr. MAS and Minimal-RL.

use serde_json::{Value, json};

use super::adam;
use super::references::place_in;
use super::rule::Rule::*;
use super::rule::Table;
use super::translator::{Given, Translator};
use super::verl_algorithm::{self as algorithm, *};
use crate::settings::Merged;
use crate::support::error::Result;

pub const TEMPLATE: &str = "actor_rollout_ref.model.custom_chat_template";
const MINIBATCH: &str = "actor_rollout_ref.actor.ppo_mini_batch_size";
const DEFAULT_MINIBATCH: u64 = 256;
const ROLLOUTS: &str = "actor_rollout_ref.rollout.n";
const WARMUP_STEPS: &str = "actor_rollout_ref.actor.optim.lr_warmup_steps";
const ADAPTER_PATH: &str = "actor_rollout_ref.model.lora_adapter_path";
const EVAL_TEMPERATURE: &str = "actor_rollout_ref.rollout.val_kwargs.temperature";
const EVAL_SAMPLES_AT_RANDOM: &str = "actor_rollout_ref.rollout.val_kwargs.do_sample";

pub const RULES: Table = &[
    (ESTIMATOR, With(estimator)),
    (POLICY_LOSS, Read),
    ("algorithm.norm_adv_by_std_in_grpo", With(group_scale)),
    ("algorithm.compute_mean_std_cross_steps", OneOf(&[("true", ""), ("false", "algorithm.unit=episode")])),
    ("algorithm.group_by_agent_id", OneOf(GROUPINGS)),
    ("algorithm.gigpo.step_advantage_w", With(step_weight)),
    ("algorithm.gigpo.mode", With(gigpo_scale)),
    (KL_LOSS.switch, With(|translator, option| KL_LOSS.turn(translator, option))),
    (KL_LOSS.coefficient, With(|translator, option| KL_LOSS.weigh(translator, option))),
    (KL_REWARD.switch, With(|translator, option| KL_REWARD.turn(translator, option))),
    (KL_REWARD.coefficient, With(|translator, option| KL_REWARD.weigh(translator, option))),
    (PENALTY.switch, With(|translator, option| PENALTY.turn(translator, option))),
    (PENALTY.coefficient, With(|translator, option| PENALTY.weigh(translator, option))),
    ("actor_rollout_ref.actor.kl_loss_type", OneOf(KL_ESTIMATORS)),
    (ENTROPY, Is("algorithm.entropy_coef")),
    ("actor_rollout_ref.actor.clip_ratio", With(clip_ratio)),
    ("actor_rollout_ref.actor.clip_ratio_low", Optional("algorithm.clip_low")),
    ("actor_rollout_ref.actor.clip_ratio_high", Optional("algorithm.clip_high")),
    ("actor_rollout_ref.actor.clip_ratio_c", Is("algorithm.ratio_cap")),
    ("actor_rollout_ref.actor.loss_agg_mode", OneOf(AGGREGATIONS)),
    ("actor_rollout_ref.actor.ppo_epochs", Is("optimizer.passes")),
    (MINIBATCH, Read),
    ("actor_rollout_ref.actor.grad_clip", Is("optimizer.max_grad_norm")),
    ("actor_rollout_ref.actor.optim.clip_grad", With(engines_grad_clip)),
    ("actor_rollout_ref.actor.optim.lr", Is("optimizer.lr")),
    ("actor_rollout_ref.actor.optim.weight_decay", Is("optimizer.weight_decay")),
    ("actor_rollout_ref.actor.optim.lr_warmup_steps_ratio", With(warmup)),
    (WARMUP_STEPS, With(warmup)),
    ("actor_rollout_ref.actor.optim.warmup_style actor_rollout_ref.actor.optim.lr_scheduler_type", With(schedule)),
    ("actor_rollout_ref.actor.optim.min_lr_ratio", Optional("optimizer.min_lr_ratio")),
    ("actor_rollout_ref.actor.optim.optimizer", With(adam::implementation)),
    ("actor_rollout_ref.actor.optim.betas", With(adam::betas)),
    (
        "actor_rollout_ref.actor.optim.override_optimizer_config.eps actor_rollout_ref.actor.optim.eps",
        Optional("optimizer.eps"),
    ),
    ("actor_rollout_ref.model.path", Is("model")),
    (TEMPLATE, With(super::template)),
    (ADAPTER_PATH, Optional("lora.adapter")),
    ("actor_rollout_ref.model.lora_rank actor_rollout_ref.model.lora_alpha actor_rollout_ref.model.target_modules", With(adapter)),
    ("env.rollout.n", Is("rollout.group_size")),
    (ROLLOUTS, With(rollouts)),
    ("actor_rollout_ref.rollout.temperature", Is("rollout.temperature")),
    ("actor_rollout_ref.rollout.top_p", Is("rollout.top_p")),
    ("actor_rollout_ref.rollout.top_k", With(super::top_k)),
    ("actor_rollout_ref.rollout.min_p", Optional("rollout.min_p")),
    ("actor_rollout_ref.rollout.stop", Optional("rollout.stop")),
    ("actor_rollout_ref.rollout.val_kwargs.n", With(eval_samples)),
    (EVAL_TEMPERATURE, With(eval_temperature)),
    (EVAL_SAMPLES_AT_RANDOM, With(eval_at_random)),
    ("actor_rollout_ref.rollout.val_kwargs.top_p actor_rollout_ref.rollout.val_kwargs.top_k", With(eval_cut_off)),
    ("data.train_files", If(reads_files, &Is("data.train"))),
    ("data.val_files", If(reads_files, &Is("data.test"))),
    ("data.prompt_key", Is("data.prompt")),
    ("data.train_batch_size", Is("rollout.prompts")),
    ("data.max_prompt_length", Is("rollout.max_prompt_tokens")),
    ("data.max_response_length", Is("rollout.max_tokens")),
    ("data.val_max_samples", Positive("eval.limit")),
    ("data.val_batch_size", If(is_agent_run, &Is("eval.limit"))),
    ("data.seed", Optional("seed")),
    ("data.apply_chat_template_kwargs.*", With(template_option)),
    ("custom_reward_function.path reward.custom_reward_function.path", With(custom_reward)),
    ("custom_reward_function.name reward.custom_reward_function.name", Read),
    ("trainer.total_epochs", With(total_epochs)),
    ("trainer.total_training_steps", Is("steps")),
    ("trainer.test_freq", With(test_freq)),
    ("trainer.save_freq", With(super::save_interval)),
    ("trainer.max_actor_ckpt_to_keep", Positive("save.keep")),
    ("trainer.logger", Is("report_to")),
    ("trainer.default_local_dir", Is("output")),
    ("env.env_name", With(environment)),
    ("env.max_steps", Is("workflow.max_turns")),
    ("env.history_length", Is("workflow.history")),
    // What Cohort has in one way only, or not at all.
    ("data.truncation", If(|translator| !translator.has("data.filter_overlong_prompts", "true"), &Only("error"))),
    ("algorithm.kl_penalty", If(|translator| KL_REWARD.is_on(translator), &OneOf(&[("kl", ""), ("k1", "")]))),
    ("algorithm.kl_ctrl.type", If(|translator| KL_REWARD.is_on(translator), &Only("fixed"))),
    ("actor_rollout_ref.actor.policy_loss.loss_mode", Only("vanilla")),
    ("actor_rollout_ref.rollout.stop_token_ids", Lacking(super::STOP_TOKENS)),
    ("actor_rollout_ref.actor.optim.num_cycles", Only("0.5")),
    ("trainer.critic_warmup *.rollout.over_sample_rate", Only("0")),
    ("actor_rollout_ref.rollout.do_sample", Only("true")),
    ("data.train_max_samples", Only("-1")),
    ("data.reward_fn_key", Only("data_source")),
    ("env.alfworld.eval_dataset", Only("eval_in_distribution")),
    ("reward_model.reward_manager reward_manager.name reward.reward_manager.name", OneOf(REWARD_MANAGERS)),
    ("trainer.resume_mode", OneOf(&[("auto", ""), ("disable", "")])),
    (
        "reward_model.enable reward.reward_model.enable critic.enable algorithm.use_pf_ppo trainer.val_only
         algorithm.filter_groups.enable algorithm.gigpo.enable_similarity algorithm.rollout_correction.bypass_mode
         actor_rollout_ref.rollout.ignore_eos actor_rollout_ref.rollout.use_fire_sampling
         actor_rollout_ref.rollout.multi_turn.enable actor_rollout_ref.rollout.skip_rollout
         reward_model.overlong_buffer.enable *.overlong_buffer_cfg.enable",
        Only("false"),
    ),
    (
        "actor_rollout_ref.ref.model.path algorithm.rollout_correction.rollout_is algorithm.rollout_is
         algorithm.rollout_correction.rollout_rs algorithm.rollout_correction.rollout_token_veto_threshold
         data.tokenizer data.custom_cls.* data.sampler.* data.datagen.* data.gen_batch_size data.tool_config_path
         actor_rollout_ref.rollout.agent.agent_loop_config_path reward_model.sandbox_fusion.url
         reward_manager.module.path reward_model.reward_loop_module_path",
        Only("null"),
    ),
    ("critic.*", If(|translator| !algorithm::is_named(translator), &Lacking(NO_CRITIC))),
    (REWARD_KWARGS, With(reward_kwarg)),
    // Machinery, and options that count only when one of the above is on.
    (
        "*_per_gpu *micro_batch_size *use_dynamic_bsz *.ulysses_sequence_parallel_size *.strategy *._target_
         *.use_torch_compile *_parallel_size *.gpu_memory_utilization *.enforce_eager *.free_cache_engine
         *.load_format *.layered_summon *.nccl_timeout *.trust_remote_code *.use_shm ray_init.* ray_kwargs.*
         global_profiler.* transfer_queue.* hydra.* actor_rollout_ref.hybrid_engine actor_rollout_ref.ref.*
         actor_rollout_ref.profiler.* reward_model.* reward_manager.* reward.reward_model.* reward.num_workers
         algorithm.lam algorithm.kl_ctrl.* algorithm.pf_ppo.* algorithm.filter_groups.* algorithm.raft_K
         algorithm.rollout_correction.* algorithm.gigpo.similarity_thresh env.seed env.resources_per_worker.*",
        NoEffect,
    ),
    (
        "actor_rollout_ref.actor.fsdp_config.* actor_rollout_ref.actor.megatron.* actor_rollout_ref.actor.profiler.*
         actor_rollout_ref.actor.checkpoint.* actor_rollout_ref.actor.policy_loss.* actor_rollout_ref.actor.shuffle
         actor_rollout_ref.actor.data_loader_seed actor_rollout_ref.actor.calculate_entropy
         actor_rollout_ref.actor.entropy_checkpointing actor_rollout_ref.actor.entropy_from_logits_with_chunking
         actor_rollout_ref.actor.use_fused_kernels actor_rollout_ref.actor.use_remove_padding
         actor_rollout_ref.actor.freeze_vision_tower actor_rollout_ref.actor.router_replay.*
         actor_rollout_ref.actor.optim.optimizer_impl actor_rollout_ref.actor.optim.total_training_steps
         actor_rollout_ref.model.use_* actor_rollout_ref.model.enable_* actor_rollout_ref.model.fused_kernel_options.*
         actor_rollout_ref.model.override_config.attn_implementation actor_rollout_ref.model.override_config.*drop
         actor_rollout_ref.model.override_config.attention_dropout",
        NoEffect,
    ),
    (
        "actor_rollout_ref.rollout.name actor_rollout_ref.rollout.mode actor_rollout_ref.rollout.dtype
         actor_rollout_ref.rollout.enable_* actor_rollout_ref.rollout.max_num_* actor_rollout_ref.rollout.max_model_len
         actor_rollout_ref.rollout.engine_kwargs.* actor_rollout_ref.rollout.multi_turn.* actor_rollout_ref.rollout.agent.*
         actor_rollout_ref.rollout.trace.* actor_rollout_ref.rollout.profiler.* actor_rollout_ref.rollout.prometheus.*
         actor_rollout_ref.rollout.disable_log_stats actor_rollout_ref.rollout.calculate_log_probs
         actor_rollout_ref.rollout.cudagraph_capture_sizes actor_rollout_ref.rollout.multi_stage_wake_up
         actor_rollout_ref.rollout.update_weights_* actor_rollout_ref.rollout.checkpoint_engine.*
         actor_rollout_ref.rollout.skip_* actor_rollout_ref.rollout.include_stop_str_in_output",
        NoEffect,
    ),
    (
        "data.filter_overlong_prompts* data.return_* data.dataloader_num_workers data.validation_shuffle
         data.image_* data.video_key trainer.project_name trainer.experiment_name trainer.n_gpus_per_node
         trainer.nnodes trainer.device trainer.val_before_train trainer.default_hdfs_dir trainer.balance_batch
         trainer.log_val_generations trainer.rollout_data_dir trainer.validation_data_dir trainer.esi_redundant_time
         trainer.del_local_ckpt_after_load trainer.remove_previous_ckpt_in_save trainer.max_critic_ckpt_to_keep
         trainer.ray_wait_register_center_timeout trainer.use_legacy_worker_impl trainer.profile_*
         trainer.npu_profile.* trainer.wandb_proxy",
        NoEffect,
    ),
    ("actor_rollout_ref.* trainer.* env.* algorithm.gigpo.* reward.reward_*", Unknown),
];

const REWARD_KWARGS: &str =
    "custom_reward_function.reward_kwargs.* reward.custom_reward_function.reward_kwargs.*";
const REWARD_MANAGERS: &[(&str, &str)] = &[("naive", ""), ("prime", ""), ("dapo", ""), ("episode", "")];

/// Those of `ppo_trainer.yaml`. verl picks a reward by each row's `data_source`; its usual ones check a maths
/// answer.
pub fn defaults(translator: &mut Translator) {
    translator.defaults("optimizer.weight_decay=0.01");
    translator.corrected_defaults(
        "rollout.prompts=1024 rollout.group_size=1 rollout.max_tokens=512 rollout.max_prompt_tokens=512",
    );
    let length = if is_agent_run(translator) { "steps=30" } else { "epochs=30" };
    translator.corrected_defaults(length);
    if !is_agent_run(translator) && !translator.own.has_own_reward() {
        translator.defaults("reward=math");
    }
    algorithm::defaults(translator);
}

/// verl counts a mini-batch in prompts, so this needs the final group size. verl-agent samples its groups apart
/// from `rollout.n`, which it leaves at 1, and so counts rows.
pub fn minibatch(translator: &mut Translator) -> Result<()> {
    const ROWS: &str = "optimizer.minibatch_rows";
    let merged = Merged::new(&translator.layers())?;
    let count = |key| merged.value(key).as_u64().unwrap_or(1);
    let rollouts = translator.get(ROLLOUTS).map_or(Ok(1), |rollouts| rollouts.count())?;
    let has_turns = merged.has_own_reward() || translator.get("env.rollout.n").is_some();
    let rows_of_one = if has_turns { rollouts } else { count("rollout.group_size") };
    if let Some(option) = translator.get(MINIBATCH) {
        let size = option.count()?;
        translator.correct(&option, ROWS, size * rows_of_one, size * rollouts);
    } else if translator.takes_defaults_of(super::Dialect::Verl)
        && (has_turns || count("rollout.prompts") > DEFAULT_MINIBATCH)
    {
        translator.corrected_defaults(&format!("{ROWS}={}", DEFAULT_MINIBATCH * rows_of_one));
    }
    Ok(())
}

fn rollouts(translator: &mut Translator, option: &Given) -> Result<()> {
    if !(option.is("1") && translator.get("env.rollout.n").is_some()) {
        translator.pass(option, "rollout.group_size");
    }
    Ok(())
}

/// verl's FSDP workers read `grad_clip` instead.
fn engines_grad_clip(translator: &mut Translator, option: &Given) -> Result<()> {
    let is_overruled = translator.get("actor_rollout_ref.actor.grad_clip").is_some();
    if is_overruled { NoEffect } else { Is("optimizer.max_grad_norm") }.apply(translator, option)
}

/// The older name wins, as in verl.
fn schedule(translator: &mut Translator, option: &Given) -> Result<()> {
    let older = translator.get("actor_rollout_ref.actor.optim.warmup_style");
    let is_overruled = older.is_some_and(|older| older.entry.key != option.entry.key);
    if is_overruled { NoEffect } else { Is("optimizer.schedule") }.apply(translator, option)
}

/// A number of steps that is not negative overrules the ratio.
fn warmup(translator: &mut Translator, option: &Given) -> Result<()> {
    let steps = translator.get(WARMUP_STEPS).map(|steps| steps.number()).transpose()?;
    let amount = option.number()?;
    if steps.is_some_and(|steps| steps >= 0.0) != (option.entry.key == WARMUP_STEPS) {
        if amount > 0.0 {
            translator.disregard(option, "optimizer.warmup", amount, "lr_warmup_steps is negative");
        }
    } else if amount > 0.0 {
        translator.pass(option, "optimizer.warmup");
    } else if translator.own.layer("optimizer.warmup").is_some() {
        translator.imply(option, "optimizer.warmup", 0);
    }
    Ok(())
}

/// Validation is greedy unless `do_sample` is on. Only the asynchronous rollout does not ask.
fn evaluates_at_random(translator: &Translator) -> bool {
    match translator.get(EVAL_SAMPLES_AT_RANDOM) {
        Some(switch) => switch.is("true"),
        None => !translator.takes_defaults || translator.has("actor_rollout_ref.rollout.mode", "async"),
    }
}

fn eval_at_random(translator: &mut Translator, option: &Given) -> Result<()> {
    if !option.switch()? {
        translator.set(option, "eval.temperature", 0);
    }
    Ok(())
}

fn eval_temperature(translator: &mut Translator, option: &Given) -> Result<()> {
    if evaluates_at_random(translator) {
        translator.pass(option, "eval.temperature");
    } else {
        translator.disregard(option, "eval.temperature", option.number()?, "val_kwargs.do_sample=True");
    }
    Ok(())
}

fn eval_samples(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.pass(option, "eval.samples");
    if translator.takes_defaults && !option.is("1") {
        translator.corrected_defaults("eval.temperature=0");
    }
    Ok(())
}

/// Cohort evaluates with the `top_p` and `top_k` of training.
fn eval_cut_off(translator: &mut Translator, option: &Given) -> Result<()> {
    let of_training = option.entry.key.replace("val_kwargs.", "");
    let off = if of_training.ends_with("top_p") { "1" } else { "-1" };
    let wanted = translator.get(&of_training).map_or(off.into(), |given| given.entry.text());
    if option.is(&wanted) || !evaluates_at_random(translator) {
        translator.ignore(option);
    } else {
        translator.lack(option, format!("evaluation has training's value, {wanted}; leave it out"));
    }
    Ok(())
}

fn reads_files(translator: &Translator) -> bool {
    !is_agent_run(translator)
}

fn template_option(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.pass(option, option.entry.key.trim_start_matches("data.apply_"));
    Ok(())
}

fn custom_reward(translator: &mut Translator, option: &Given) -> Result<()> {
    let name = translator
        .get("*custom_reward_function.name")
        .map_or("compute_score".into(), |name| name.entry.text());
    let function = format!("{}:{name}", option.entry.text());
    let mut kwargs = Value::Null;
    for given in
        translator.options().into_iter().filter(|given| super::matches(REWARD_KWARGS, &given.entry.key))
    {
        let names = given.entry.key.split('.').skip_while(|name| *name != "reward_kwargs").skip(1);
        *place_in(&mut kwargs, names) = given.entry.value.clone();
    }
    let reward = if kwargs.is_null() { function.into() } else { json!({"use": function, "kwargs": kwargs}) };
    translator.set(option, "reward", reward);
    Ok(())
}

/// `custom_reward` reads it.
fn reward_kwarg(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.get("*custom_reward_function.path").is_none() {
        translator.lack(option, "name the function that takes it with custom_reward_function.path");
    }
    Ok(())
}

fn test_freq(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.number()? > 0.0 {
        translator.pass(option, "eval.every");
    } else {
        translator.set(option, "eval.every", Value::Null);
    }
    Ok(())
}

/// verl-agent's environment has the tasks. Its data files only hold one batch of placeholders each.
pub fn is_agent_run(translator: &Translator) -> bool {
    translator.get("env.env_name").is_some()
}

fn environment(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.choose(option, &[("alfworld/AlfredTWEnv", "workflow.env=alfworld")]);
    translator.defaults("workflow.history=2 eval.by=task_type");
    Ok(())
}

fn total_epochs(translator: &mut Translator, option: &Given) -> Result<()> {
    const STEPS: &str = "trainer.total_training_steps";
    let counts_steps = is_agent_run(translator) && translator.get(STEPS).is_none();
    if counts_steps { Is("steps") } else { Epochs(STEPS) }.apply(translator, option)
}

/// A stored adapter has its own rank, alpha and targets.
fn adapter(translator: &mut Translator, option: &Given) -> Result<()> {
    let is_fresh = translator.get(ADAPTER_PATH).is_none()
        && translator.get("actor_rollout_ref.model.lora_rank").is_some_and(|rank| !rank.is("0"));
    match option.entry.key.rsplit('.').next() {
        _ if !is_fresh => translator.ignore(option),
        Some("lora_rank") => {
            translator.pass(option, "lora.rank");
            translator.defaults("lora.alpha=16");
        }
        Some("lora_alpha") => translator.pass(option, "lora.alpha"),
        _ if option.is("all-linear") => translator.set(option, "lora.targets", Value::Null),
        _ => translator.pass(option, "lora.targets"),
    }
    Ok(())
}
