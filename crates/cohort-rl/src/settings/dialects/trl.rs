//! TRL's `GRPOConfig` and script arguments, and what its forks MC-GRPO and CPPO add.

use serde_json::Value;

use super::rule::Rule::*;
use super::rule::Table;
use super::translator::{Given, PRESET, Translator};
use super::{
    Dialect, TEMPLATE, adam, trl_distill, trl_precision, trl_rewards, trl_sft, trl_task, trl_tools,
    verl_algorithm,
};
use crate::settings::{Entry, Layer};
use crate::support::error::Result;

pub const RULES: Table = &[
    ("model_name_or_path", Is("model")),
    ("output_dir", Is("output")),
    ("bf16", With(trl_precision::bf16)),
    ("fp16", With(trl_precision::fp16)),
    ("use_cpu no_cuda", OneOf(&[("true", "device=cpu"), ("false", "")])),
    ("torch_dtype dtype model_init_kwargs.torch_dtype model_init_kwargs.dtype", With(trl_precision::dtype)),
    ("dataset_name", With(trl_task::dataset)),
    ("dataset_config dataset_train_split dataset_test_split", Read),
    ("dataset_prompt_column", Is("data.prompt")),
    ("shuffle_dataset", Is("data.shuffle")),
    ("reward_funcs", With(trl_rewards::rewards)),
    (trl_rewards::OPTIONS, With(trl_rewards::option)),
    ("reward_weights", Is("algorithm.reward_weights")),
    ("eval_strategy evaluation_strategy do_eval", With(trl_task::evaluation)),
    ("num_generations_eval", Optional("eval.samples")),
    ("save_strategy", With(save_strategy)),
    ("load_best_model_at_end", OneOf(&[("true", "save.best=true"), ("false", "")])),
    ("use_peft", With(use_peft)),
    ("load_in_4bit", With(trl_precision::load_in_4bit)),
    ("bnb_4bit_quant_type use_bnb_nested_quant", If(|translator| translator.has("load_in_4bit", "true"), &Read)),
    ("lora_r lora_alpha lora_target_modules lora_dropout lora_modules_to_save", With(adapter_option)),
    ("router_aux_loss_coef", PassedOver("0", "Cohort adds no loss for balance among experts, and logs expert_imbalance")),
    ("save_total_limit", Is("save.keep")),
    ("num_generations", Is("rollout.group_size")),
    ("max_completion_length", Is("rollout.max_tokens")),
    ("max_tool_calling_iterations", If(trl_tools::has_tools, &With(trl_tools::iterations))),
    ("max_prompt_length", Is("rollout.max_prompt_tokens")),
    ("learning_rate", Is("optimizer.lr")),
    ("weight_decay", Is("optimizer.weight_decay")),
    ("max_grad_norm", Is("optimizer.max_grad_norm")),
    ("num_iterations", Is("optimizer.passes")),
    ("optim", With(adam::implementation)),
    ("adam_beta1", Is("optimizer.beta1")),
    ("adam_beta2", Is("optimizer.beta2")),
    ("adam_epsilon", Is("optimizer.eps")),
    ("per_device_train_batch_size gradient_accumulation_steps", Read),
    ("num_processes", Is("devices")),
    ("generation_batch_size steps_per_generation", Read),
    ("num_train_epochs", Epochs("max_steps")),
    ("max_steps warmup_steps warmup_ratio eval_steps save_steps", Read),
    ("loss_type", With(loss_type)),
    ("epsilon", With(epsilon)),
    ("epsilon_high", With(epsilon_high)),
    ("delta", With(delta)),
    ("scale_rewards", With(scale_rewards)),
    ("importance_sampling_level", OneOf(RATIO_LEVELS)),
    ("beta", With(beta)),
    ("use_bias_correction_kl", Is("algorithm.kl_ratio")),
    ("mask_truncated_completions", Is("algorithm.mask_truncated")),
    ("sapo_temperature_pos", Is("algorithm.sapo_pos")),
    ("sapo_temperature_neg", Is("algorithm.sapo_neg")),
    ("normalize_advantages", OneOf(RENORMS)),
    ("vllm_importance_sampling_mode vllm_importance_sampling_correction", With(correction)),
    ("vllm_importance_sampling_cap vllm_importance_sampling_clip_max", Optional("algorithm.correction_cap")),
    ("model_revision model_init_kwargs.revision", Only("main")),
    ("train_sampling_strategy", Only("random")),
    ("push_to_hub", PassedOver("false", "nothing is uploaded. `hf upload REPO RUN/model` does that afterwards")),
    ("data_seed", With(data_seed)),
    ("group_by_length", PassedOver("false", "nothing is padded, so batches are drawn whatever their lengths")),
    ("metric_for_best_model", If(trl_sft::keeps_best, &PassedOver("eval_reward", BEST_MODEL))),
    ("repetition_penalty top_entropy_quantile", Only("1")),
    ("label_smoothing_factor", Only("0")),
    ("multi_objective_aggregation", Only("sum_then_normalize")),
    ("use_dora use_rslora load_in_8bit sync_ref_model use_adaptive_entropy", Only("false")),
    ("dataset_configs", Lacking("replace it with dataset_config, which names one subset")),
    ("tokenizer_name_or_path", Lacking("the tokenizer is the model's; for another's template, give chat_template")),
    ("resume_from_checkpoint", Lacking("use --resume RUN, or --from CHECKPOINT for a new run")),
    (
        "optim_args off_policy_mask_threshold
         vllm_importance_sampling_clip_min *_regex neftune_noise_alpha reward_model_name_or_path
         lora_target_parameters optim_target_modules",
        Only("null"),
    ),
    (
        "use_vllm vllm_* use_transformers_* cache_implementation attn_implementation
         model_init_kwargs.attn_implementation trust_remote_code gradient_checkpointing* activation_checkpointing*
         use_liger_* torch_compile* torch_empty_cache_steps tf32 use_cache fsdp* deepspeed ds3_* ddp_*
         accelerator_config* local_rank dataloader_* pad_to_multiple_of remove_unused_columns disable_dropout
         cast_lm_head_to_fp32 full_determinism do_train per_device_eval_batch_size eval_accumulation_steps
         eval_on_start bf16_full_eval fp16_full_eval auto_find_batch_size greater_is_better overwrite_output_dir
         save_only_model save_safetensors logging_* log_* num_completions_to_print disable_tqdm
         run_name wandb_* hub_* lora_task_type ref_model_* entropy_coef_* entropy_target vespo_*",
        NoEffect,
    ),
    (
        "dataset_streaming streaming ignore_bias_buffers bnb_4bit_*
         transformers_continuous_batching_config* liger_kernel_config* parallelism_config*
         average_tokens_across_devices include_* batch_eval_metrics eval_delay eval_do_concat_batches
         eval_use_gather_object prediction_loss_only label_names do_predict debug skip_memory_metrics
         save_on_each_node restore_callback_states_from_checkpoint ignore_data_skip enable_jit_checkpoint trackio_*
         length_column_name overwrite_hub_revision push_to_hub_revision benchmarks callbacks
         dataset_num_proc preprocessing_num_workers dataset_batch_size use_liger
         use_flash_attention_2 model_init_kwargs.device_map model_init_kwargs.use_cache
         model_init_kwargs.trust_remote_code model_init_kwargs.low_cpu_mem_usage",
        NoEffect,
    ),
    ("model_init_kwargs*", Unknown),
];

pub const MC_GRPO_RULES: Table =
    &[("mc", With(median_centred)), ("eval_dataset_names", With(trl_task::test_sets))];

pub const CPPO_RULES: Table = &[
    ("pruning", With(pruning)),
    ("metric", Is("algorithm.prune_metric")),
    ("allocation", Is("algorithm.allocation")),
    ("sample_num", With(sample_num)),
    ("policy_loss", With(policy_loss)),
    ("clip_epsilon", With(clip_epsilon)),
];

const BEST_MODEL: &str = "the best model is that with the highest accuracy, or else reward";
const DROPOUT: &str = "adapters are trained without dropout";
pub const RATIO_LEVELS: &[(&str, &str)] =
    &[("token", "algorithm.ratio_level=token"), ("sequence", "algorithm.ratio_level=seq_mean")];
const RENORMS: &[(&str, &str)] =
    &[("true", "algorithm.renorm=rows algorithm.renorm_eps=1e-4"), ("false", "algorithm.renorm=none")];

pub fn defaults(translator: &mut Translator) {
    translator.defaults("optimizer.schedule=linear epochs=3 seed=42");
    match translator.dialect {
        Dialect::TrlSft => return trl_sft::defaults(translator),
        Dialect::TrlDistill => return trl_distill::defaults(translator),
        _ => {}
    }
    if translator.dialect != Dialect::McGrpo {
        translator.defaults("algorithm.aggregate=token_mean");
    }
    // The forks are of older versions, in which these two were as they are in Cohort.
    if translator.dialect == Dialect::Trl {
        translator.defaults("rollout.max_tokens=512");
        trl_task::leave_text_unwrapped(translator);
        if translator.history("max_completion_length").next().is_some_and(|limit| limit.entry.value.is_null())
        {
            translator.note("a completion always has a limit here; give max_completion_length a number.");
        }
        if translator.get("beta").is_some_and(|beta| !beta.is("0")) {
            translator.defaults("algorithm.kl_ratio=true");
        }
    }
}

/// Scripts built on TRL have a `chat_template` too, and there `None` is Python's.
pub fn read_none_as_no_template(layers: &mut [Layer]) {
    for entry in layers.iter_mut().flat_map(|layer| &mut layer.entries) {
        if entry.key == TEMPLATE && entry.text() == "None" {
            *entry = Entry::new(TEMPLATE, Value::Null, entry.origin.clone());
        }
    }
}

/// The forks' recipes have only TRL's keys, since their scripts add the rest, but they name their project.
pub fn fork_of_project(entry: &Entry) -> Option<Dialect> {
    let project = (entry.key == "wandb_project").then(|| entry.text().to_lowercase().replace('-', "_"))?;
    [Dialect::McGrpo, Dialect::Cppo].into_iter().find(|fork| project.starts_with(fork.names().0))
}

fn data_seed(translator: &mut Translator, option: &Given) -> Result<()> {
    let seed = translator.own.layer("seed").map(|_| translator.own.entry("seed").text());
    if seed.is_some_and(|seed| option.is(&seed)) {
        translator.ignore(option);
    } else {
        translator.note(format!("{} is passed over: `seed` fixes the order of the data too.", option.entry));
    }
    Ok(())
}

fn save_strategy(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.is("epoch") {
        translator.correct(option, "save.every", "epoch", Value::Null);
    } else {
        translator.choose(
            option,
            &[("best", "save.best=true"), ("no", ""), ("false", ""), ("steps", ""), ("epoch", "")],
        );
    }
    Ok(())
}

fn loss_type(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.choose(
        option,
        &[
            ("grpo", "algorithm.objective=ppo algorithm.aggregate=seq_mean"),
            ("bnpo", "algorithm.objective=ppo algorithm.aggregate=token_mean"),
            ("dapo", "algorithm.objective=ppo algorithm.aggregate=token_mean"),
            ("dr_grpo", "algorithm.objective=ppo algorithm.aggregate=fixed_len"),
            ("sapo", "algorithm.objective=sapo algorithm.aggregate=seq_mean"),
            ("cispo", "algorithm.objective=reinforce algorithm.weight=ratio algorithm.aggregate=token_mean"),
        ],
    );
    if option.is("cispo") && translator.get("epsilon_high").is_none() {
        translator.imply(option, "algorithm.ratio_cap", 5);
    }
    let left_out =
        [("dapo", "widen the clip or filter groups"), ("dr_grpo", "turn off the scaling of rewards")];
    if let Some((name, rest)) = left_out.iter().find(|(name, _)| option.is(name)) {
        translator.note(format!(
            "as in TRL, loss_type={name} only says how token losses are averaged. It does not {rest}, as \
             algorithm={name} does."
        ));
    }
    Ok(())
}

fn epsilon(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.pass(option, "algorithm.clip_low");
    if translator.get("epsilon_high").is_none() {
        translator.imply(option, "algorithm.clip_high", option.number()?);
    }
    Ok(())
}

/// CISPO bounds the ratio itself, not its distance from 1.
fn epsilon_high(translator: &mut Translator, option: &Given) -> Result<()> {
    let is_cispo = translator.pipeline_has("loss_type", "cispo") || translator.own.value(PRESET) == "cispo";
    translator.pass(option, if is_cispo { "algorithm.ratio_cap" } else { "algorithm.clip_high" });
    Ok(())
}

fn delta(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.pipeline_has("loss_type", "cispo") {
        translator.disregard(option, "algorithm.ratio_cap", option.number()?, "the loss is PPO's");
    } else {
        translator.pass(option, "algorithm.ratio_cap");
    }
    Ok(())
}

fn scale_rewards(translator: &mut Translator, option: &Given) -> Result<()> {
    let has_own_scale = [("mc", "true"), ("policy_loss", "vanilla"), ("policy_loss", "plusplus")];
    if has_own_scale.iter().any(|(name, word)| translator.pipeline_has(name, word)) {
        translator.ignore(option);
    } else {
        let group = "algorithm.scale=group_std";
        let none = "algorithm.scale=none";
        let batch = "algorithm.scale=batch_std";
        let choices = [("group", group), ("true", group), ("batch", batch), ("none", none), ("false", none)];
        translator.choose(option, &choices);
    }
    Ok(())
}

fn beta(translator: &mut Translator, option: &Given) -> Result<()> {
    let is_rloo = translator.own.value(PRESET) == "rloo";
    translator.pass(option, if is_rloo { "algorithm.kl_reward_coef" } else { "algorithm.kl_coef" });
    Ok(())
}

fn correction(translator: &mut Translator, option: &Given) -> Result<()> {
    const SETTING: &str = "algorithm.correction";
    let mode = translator.get("vllm_importance_sampling_mode");
    let kind = mode.as_ref().map_or("seq_mask".into(), |mode| mode.entry.text().replace("sequence_", "seq_"));
    let is_mode = option.entry.key.ends_with("_mode");
    if translator.has("vllm_importance_sampling_correction", "false") {
        translator.set(option, SETTING, "none");
    } else if translator.takes_defaults && !translator.has("use_vllm", "true") {
        translator.disregard(option, SETTING, kind, "use_vllm=True");
    } else if is_mode {
        translator.set(option, SETTING, kind);
    } else if option.switch()? && mode.is_none() {
        translator.imply(option, SETTING, kind);
    }
    Ok(())
}

/// The stages in which `mc_grpo` differs from `grpo`, as the one or the other has them.
fn median_centred(translator: &mut Translator, option: &Given) -> Result<()> {
    let stages =
        cohort_algo::Preset::named("mc_grpo").map_err(|error| option.entry.fault(error))?.overrides();
    let plain = cohort_algo::Settings::default().to_map();
    let is_on = option.switch()?;
    for (name, value) in stages {
        let key = format!("algorithm.{name}");
        if is_on && name == "eps" {
            translator.imply(option, &key, value);
        } else if is_on {
            translator.set(option, &key, value);
        } else if translator.own.value(&key) == value {
            translator.imply(option, &key, plain[&name].clone());
        }
    }
    if is_on {
        translator.note(
            "where a group's MAD is 0, as it mostly is, mc=True divides by the mean absolute deviation. The \
             MC-GRPO code divides by eps alone, which algorithm.mad_zero=eps reproduces.",
        );
    }
    Ok(())
}

fn pruning(translator: &mut Translator, option: &Given) -> Result<()> {
    translator.pass(option, "algorithm.prune_rate");
    if option.number()? != 0.0 {
        translator.set(option, "algorithm.select", "prune");
    }
    if translator.dialect == Dialect::Cppo {
        translator.defaults("algorithm.aggregate=token_mean");
    }
    Ok(())
}

fn sample_num(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.is("0") {
        translator.expand(option, "data.limit=null");
    } else {
        translator.pass(option, "data.limit");
    }
    Ok(())
}

/// Minimal-RL has an option of the same name, which its estimator's rule reads.
fn policy_loss(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.get(verl_algorithm::ESTIMATOR).is_none() {
        translator.choose(
            option,
            &[
                ("none", "algorithm.preset=bnpo"),
                ("vanilla", "algorithm.preset=raft_weighted"),
                ("plusplus", "algorithm.preset=raft_weighted_pp"),
            ],
        );
    }
    Ok(())
}

fn clip_epsilon(translator: &mut Translator, option: &Given) -> Result<()> {
    let epsilon = option.number()?;
    if translator.pipeline_has("policy_loss", "plusplus")
        || translator.own.value(PRESET) == "raft_weighted_pp"
    {
        translator.set(option, "algorithm.adv_min", 1.0 - epsilon);
        translator.set(option, "algorithm.adv_max", 1.0 + epsilon);
    } else {
        translator.note(format!("{} is read only with policy_loss=plusplus.", option.entry));
    }
    Ok(())
}

fn use_peft(translator: &mut Translator, option: &Given) -> Result<()> {
    if !option.switch()? {
        translator.ignore(option);
        return Ok(());
    }
    if translator.own.layer("lora.rank").is_none() {
        translator.defaults("lora.rank=16 lora.alpha=32 lora.targets=[q_proj,v_proj]");
    }
    if translator.takes_defaults && translator.get("lora_dropout").is_none() {
        translator.note(format!("TRL's default dropout of 0.05 is passed over: {DROPOUT}."));
    }
    Ok(())
}

fn adapter_option(translator: &mut Translator, option: &Given) -> Result<()> {
    match option.entry.key.as_str() {
        _ if !translator.has("use_peft", "true") => translator.ignore(option),
        "lora_r" => translator.pass(option, "lora.rank"),
        "lora_alpha" => translator.pass(option, "lora.alpha"),
        "lora_target_modules" if option.items() == ["all-linear"] => {
            translator.expand(option, "lora.targets=null")
        }
        "lora_target_modules" => translator.pass(option, "lora.targets"),
        "lora_dropout" => return PassedOver("0", DROPOUT).apply(translator, option),
        _ => translator.lack(option, "leave it out"),
    }
    Ok(())
}
