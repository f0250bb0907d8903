//! AReaL: its model, optimiser, run length and machinery. Its data, sampling and loss have a file each.

use serde_json::Value;

use super::rule::Rule::*;
use super::rule::{self, Rule, Table};
use super::translator::{Given, Translator};
use super::{Dialect, areal_algorithm, areal_sampling, areal_task, trl_precision};
use crate::settings::{Entry, Merged};
use crate::support::error::Result;

const MODEL: &str = "actor.path";
const STEPS: &str = "total_train_steps";
const USE_LORA: &str = "actor.use_lora";
const ADAPTER: &str = "actor.lora_rank actor.lora_alpha actor.target_modules";
/// verl has a section of this name too.
const CRITIC: &str = "critic.*";

pub const RULES: Table = &[
    (MODEL, Optional("model")),
    ("tokenizer_path", With(same_as_model)),
    ("ref.path", If(|translator| !translator.has(areal_algorithm::KL, "0"), &With(same_as_model))),
    ("actor.init_from_scratch", OneOf(&[("true", "init=random"), ("false", "")])),
    ("actor.dtype", With(trl_precision::dtype)),
    (USE_LORA, With(adapter)),
    (ADAPTER, If(has_adapter, &Read)),
    ("actor.peft_type", If(has_adapter, &Only("lora"))),
    ("actor.optimizer.lr", Is("optimizer.lr")),
    ("actor.optimizer.weight_decay", Is("optimizer.weight_decay")),
    ("actor.optimizer.beta1", Is("optimizer.beta1")),
    ("actor.optimizer.beta2", Is("optimizer.beta2")),
    ("actor.optimizer.eps", Is("optimizer.eps")),
    ("actor.optimizer.gradient_clipping", Is("optimizer.max_grad_norm")),
    ("actor.optimizer.lr_scheduler_type", Is("optimizer.schedule")),
    ("actor.optimizer.min_lr_ratio", If(has_floor, &Is("optimizer.min_lr_ratio"))),
    ("actor.optimizer.warmup_steps_proportion", With(warmup)),
    ("actor.optimizer.type", OneOf(&[("adam", ""), ("adam_bf16", "")])),
    ("total_train_epochs", Epochs(STEPS)),
    (STEPS, With(steps)),
    ("saver.freq_steps saver.freq_epochs", With(|translator, option| interval(translator, option, "save.every"))),
    (
        "evaluator.freq_steps evaluator.freq_epochs",
        With(|translator, option| interval(translator, option, "eval.every")),
    ),
    ("saver.freq_secs evaluator.freq_secs", PassedOver("null", "an interval is a number of steps, or an epoch")),
    ("stats_logger.wandb.mode", OneOf(WANDB_MODES)),
    ("recover.mode", With(recovery)),
    ("scheduler.type", OneOf(&[("local", ""), ("ray", ""), ("slurm", "")])),
    ("teacher.path", With(teacher)),
    ("defaults", Lacking("name the file that this one builds on with `extends: FILE`")),
    ("actor.is_critic", Only("false")),
    ("critic ref rollout.api_url rollout.provider_api_key", Only("null")),
    (
        "experiment_name trial_name allocation_mode enable_offload server_only total_train_n_seqs
         cluster.n_nodes cluster.n_gpus_per_node cluster.fileroot cluster.cluster_name cluster.name_resolve.*
         scheduler.endpoint scheduler.deploy_mode scheduler.functioncall_* scheduler.reward_* launcher.*
         sglang.* vllm.* perf_tracer* memory_profiler*",
        NoEffect,
    ),
    (
        "saver.experiment_name saver.trial_name saver.fileroot saver.mode
         evaluator.experiment_name evaluator.trial_name evaluator.fileroot evaluator.eval_before_train
         recover.* checkpointer.* stats_logger.experiment_name stats_logger.trial_name stats_logger.fileroot
         stats_logger.wandb.* stats_logger.swanlab* stats_logger.tensorboard* stats_logger.trackio*",
        NoEffect,
    ),
    ("ref.*", With(of_reference)),
    ("teacher.*", With(of_teacher)),
    (
        "rollout.experiment_name rollout.trial_name rollout.fileroot rollout.tokenizer_path rollout.backend
         rollout.max_concurrent_rollouts rollout.queue_size rollout.consumer_batch_size rollout.dump_to_file
         rollout.enable_rollout_tracing rollout.check_trajectory_format rollout.setup_timeout rollout.request_*
         rollout.pause_grace_period rollout.scheduling_* rollout.schedule_policy rollout.routing_strategy
         rollout.use_lora rollout.lora_name rollout.return_routed_experts rollout.poll_interval
         rollout.admin_api_key rollout._version rollout.openai* rollout.agent.*",
        NoEffect,
    ),
    (
        "actor.experiment_name actor.trial_name actor.backend actor.attn_impl actor.use_kernels actor.mb_spec*
         actor.pad_to_maximum actor.disable_dropout actor.gradient_checkpointing actor.grad_reduce_dtype
         actor.optimizer_dtype actor.weight_update_mode actor.fsdp* actor.archon* actor.megatron* actor.offload
         actor.enable_tree_training actor.scheduling_* actor.log_* actor.admin_api_key actor.request_timeout
         actor.setup_timeout actor._version actor.optimizer.offload actor.optimizer.initial_loss_scale
         actor.optimizer.min_loss_scale actor.optimizer.loss_scale_window actor.optimizer.hysteresis",
        NoEffect,
    ),
    ("actor.* gconfig.* eval_gconfig.* train_dataset.* valid_dataset.* saver.* evaluator.* stats_logger.*", Unknown),
];

const WANDB_MODES: &[(&str, &str)] =
    &[("online", "report_to=wandb"), ("shared", "report_to=wandb"), ("offline", ""), ("disabled", "")];

/// Those that no option states. The others are options, in `areal_defaults`.
pub fn defaults(translator: &mut Translator) {
    if !is_supervised(translator) {
        translator.defaults("algorithm.baseline=none algorithm.scale=none algorithm.aggregate=token_mean");
    }
}

pub fn is_supervised(translator: &Translator) -> bool {
    translator.has(areal_task::KIND, "sft") || translator.own.is_supervised()
}

/// The rule for an option that this run reads otherwise than its table says.
pub fn reading(translator: &Translator, entry: &Entry) -> Option<&'static Rule> {
    let is_of_rl = [areal_sampling::RULES, areal_algorithm::RULES]
        .iter()
        .any(|table| rule::find(table, &entry.key).is_some());
    if is_of_rl && is_supervised(translator) {
        Some(&NoEffect)
    } else if translator.dialect == Dialect::Areal && rule::matches(CRITIC, &entry.key) {
        Some(&Read)
    } else {
        None
    }
}

/// What several options decide together, some of it from the settings that the others became.
pub fn translate_combinations(translator: &mut Translator) -> Result<()> {
    let critic = translator.get("critic.path").or(translator.get(CRITIC));
    if let Some(option) = critic.filter(|_| translator.dialect == Dialect::Areal) {
        translator.lack(&option, "Cohort has no critic; add critic=null to train without one");
    }
    let merged = Merged::new(&translator.layers())?;
    areal_task::choose_task(translator, &merged);
    if !is_supervised(translator) {
        areal_sampling::translate_combinations(translator, &merged)?;
        areal_algorithm::translate_combinations(translator, &merged)?;
    }
    Ok(())
}

/// Cohort takes the tokenizer and the reference from the model.
fn same_as_model(translator: &mut Translator, option: &Given) -> Result<()> {
    let path = |option: &Given| option.entry.text().trim_end_matches('/').to_owned();
    let is_same =
        path(option).is_empty() || translator.get(MODEL).is_some_and(|model| path(&model) == path(option));
    if is_same || translator.is_replaced(option, "model") {
        translator.ignore(option);
    } else {
        translator.lack(option, format!("only the model's own works here; add {}=null", option.entry.key));
    }
    Ok(())
}

/// The reference has the actor's options. They steer only how it is run.
fn of_reference(translator: &mut Translator, option: &Given) -> Result<()> {
    let of_actor = option.entry.key.replacen("ref.", "actor.", 1);
    let is_known = super::find(&of_actor).is_some_and(|(_, rule)| !matches!(rule, Unknown));
    if is_known { NoEffect } else { Unknown }.apply(translator, option)
}

/// `teacher.path` answers for its whole section. Without it, Cohort's own `teacher` was meant.
fn of_teacher(translator: &mut Translator, option: &Given) -> Result<()> {
    let has_path = translator.get("teacher.path").is_some();
    if has_path { NoEffect } else { Lacking("name a teacher with teacher=MODEL") }.apply(translator, option)
}

fn has_adapter(translator: &Translator) -> bool {
    translator.has(USE_LORA, "true")
}

fn adapter(translator: &mut Translator, switch: &Given) -> Result<()> {
    if !translator.is_on(USE_LORA)? {
        translator.ignore(switch);
        return Ok(());
    }
    for (name, key) in ADAPTER.split(' ').zip(["lora.rank", "lora.alpha", "lora.targets"]) {
        let Some(option) = translator.get(name) else { continue };
        let is_all = option.items().iter().all(|item| item == "all-linear");
        let value = if is_all { Value::Null } else { option.entry.value.clone() };
        translator.imply(&Given { layer: option.layer.max(switch.layer), ..option }, key, value);
    }
    Ok(())
}

/// AReaL's linear schedule always falls to 0.
fn has_floor(translator: &Translator) -> bool {
    !translator.has("actor.optimizer.lr_scheduler_type", "linear")
}

/// From 1 on, Cohort's setting would count steps.
fn warmup(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.number()? >= 1.0 {
        return Err(option.entry.fault("it is a share of the run, and must be below 1"));
    }
    translator.pass(option, "optimizer.warmup");
    Ok(())
}

fn steps(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.pass(option, "steps");
    translator.note(format!(
        "{} is the length of the run and of its schedule. AReaL lays the schedule over total_train_epochs, and \
         stops at whichever ends first.",
        option.entry
    ));
    Ok(())
}

/// AReaL may count both steps and epochs. Cohort has one interval, and takes the steps.
fn interval(translator: &mut Translator, option: &Given, key: &str) -> Result<()> {
    let in_steps = option.entry.key.replace("freq_epochs", "freq_steps");
    if option.entry.key == in_steps {
        translator.set(option, key, option.count()?);
    } else if translator.get(&in_steps).is_some() {
        translator.note(format!("{} is passed over: {in_steps} gives the interval.", option.entry));
    } else if option.count()? == 1 {
        translator.set(option, key, "epoch");
    } else {
        translator.imply(option, key, "epoch");
        translator
            .note(format!("{} becomes every epoch. For a longer interval, give {in_steps}.", option.entry));
    }
    Ok(())
}

fn recovery(translator: &mut Translator, option: &Given) -> Result<()> {
    let off = if option.is("off") { "off" } else { "disabled" };
    PassedOver(off, "to go on with a run that has stopped, add --resume RUN").apply(translator, option)
}

fn teacher(translator: &mut Translator, option: &Given) -> Result<()> {
    const FIX: &str = "AReaL's loss for a teacher is not Cohort's. For Cohort's, add teacher=MODEL with \
                       algorithm=distill, or with algorithm.teacher_coef=0.1 to keep the rewards too";
    if translator.is_replaced(option, "teacher") { NoEffect } else { Lacking(FIX) }.apply(translator, option)
}
