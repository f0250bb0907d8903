//! Other trainers' options.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::dry_run::{DryRun, dry_run, refused};
use crate::support::{Scratch, model};

const TRL_FILE: &str = "
model_name_or_path: some/model
dataset_name: some/gsm8k
dataset_config: main
eval_strategy: steps
eval_steps: 30
per_device_train_batch_size: 12
gradient_accumulation_steps: 2
num_generations: 4
num_iterations: 3
num_train_epochs: 2
warmup_ratio: 0.05
epsilon: 0.1
beta: 0.02
reward_funcs: [accuracy, format]
use_vllm: true
gradient_checkpointing_kwargs: {use_reentrant: false}
";

fn with_trl_file(line: &str) -> DryRun {
    let scratch = Scratch::new();
    scratch.write("trl.yaml", TRL_FILE);
    scratch.dry_run(&format!("--config trl.yaml {line}"))
}

/// Asserts that `options` on the quickstart give the pipeline of `algorithm`.
#[track_caller]
fn assert_same_pipeline(options: &str, algorithm: &str) {
    let pipeline = |line| {
        let mut pipeline = dry_run(&format!("quickstart {line}")).get("algorithm").clone();
        pipeline["preset"].take();
        pipeline
    };
    assert_eq!(pipeline(options.to_owned()), pipeline(format!("algorithm={algorithm}")), "{options}");
}

#[test]
fn a_trl_file_brings_its_task_batch_schedule_and_defaults() {
    let run = with_trl_file("")
        .has(
            "model=some/model data.train=some/gsm8k:main data.test=some/gsm8k:main reward=[math,think_answer]
             rollout.prompts=6 rollout.group_size=4 optimizer.passes=3 optimizer.minibatch_rows=null
             eval.every=10 epochs=2 optimizer.warmup=0.05 algorithm.clip_low=0.1 algorithm.clip_high=0.1
             algorithm.kl_coef=0.02 algorithm.correction=none
             algorithm.aggregate=token_mean algorithm.kl_ratio=true optimizer.schedule=linear seed=42",
        )
        .says(&["dialect trl", "no effect here: gradient_checkpointing_kwargs.use_reentrant, use_vllm."]);
    assert_eq!(run.origin("kl_coef"), "trl.yaml, as beta=0.02");
    assert_eq!(run.origin("aggregate"), "TRL's default");
}

#[test]
fn trls_batch_is_a_number_of_completions_and_its_steps_are_updates() {
    with_trl_file("--num_generations 2").has("rollout.prompts=12");
    with_trl_file("rollout.group_size=2 num_processes=4").has("rollout.prompts=48");
    with_trl_file("--num_generations 2 rollout.prompts=5").has("rollout.prompts=5");
    with_trl_file("--max_steps 60 --warmup_steps 7").has("steps=20 epochs=null optimizer.warmup=3");
    with_trl_file("--steps_per_generation 4 --max_steps 60")
        .has("rollout.prompts=12 optimizer.minibatch_rows=24 steps=10");
    with_trl_file("--max_steps -1 --lr_scheduler_type constant").has("epochs=2 optimizer.warmup=0");
}

#[test]
fn the_dialect_decides_defaults_and_what_reward_names_mean() {
    with_trl_file("--mc=False")
        .has("algorithm.aggregate=seq_mean reward=[mc_grpo_gsm8k,mc_grpo_boxed] eval.metric=mc_grpo_gsm8k_eval")
        .says(&["dialect mc_grpo, inferred from mc"]);
    with_trl_file("--sample_num 0 --dataset_name some/MATH")
        .has("algorithm.aggregate=token_mean reward=[mc_grpo_math,cppo_format] data.limit=null");
    with_trl_file("--wandb_project MC-GRPO-x").says(&["dialect mc_grpo"]);
    with_trl_file("--mc=True dialect=trl").has("algorithm.aggregate=token_mean algorithm.baseline=median");
    with_trl_file("dialect=cohort").has("algorithm.aggregate=seq_mean seed=0");
    refused("quickstart dialect=pytorch", &["trl, trl_sft", "mc_grpo"]);
}

#[test]
fn a_borrowed_flag_changes_only_what_it_names() {
    let borrowed = dry_run("quickstart --num_generations=2 --beta 0.1 --learning_rate 3e-6 --bf16 top_k=-1");
    let own = dry_run("quickstart rollout.group_size=2 algorithm.kl_coef=0.1 optimizer.lr=3e-6");
    assert_eq!(borrowed.settings, own.settings);
}

#[test]
fn local_data_replaces_a_files_hub_data_and_is_never_its_own_test_set() {
    for line in ["--dataset_name rows.jsonl --save_strategy best", "data.train=rows.jsonl"] {
        with_trl_file(&format!("--mc=True {line}"))
            .has("data.train=rows.jsonl data.test=null save.best=false reward.0=mc_grpo_gsm8k")
            .says(&["nothing is evaluated"]);
    }
    with_trl_file("--eval_strategy no").has("data.test=null");
    with_trl_file("--do_eval False").has("data.test=null");
}

#[test]
fn options_add_up_to_the_presets_that_they_stand_for() {
    let rec = "algorithm.algorithm_type=rec algorithm.kl_loss_fn=k3 algorithm.kl_loss_fn_args.kl_coef=0";
    let loss = format!("{rec} algorithm.policy_loss_fn_args");
    for (options, algorithm) in [
        ("--mc=True --scale_rewards none", "mc_grpo"),
        ("--mc --loss_type dr_grpo", "mc_dr_grpo"),
        ("--loss_type dapo", "bnpo"),
        ("--loss_type dr_grpo --scale_rewards=False", "dr_grpo"),
        ("--loss_type cispo", "cispo"),
        ("--loss_type cispo --epsilon_high 4", "cispo algorithm.ratio_cap=4"),
        ("--loss_type sapo", "sapo"),
        ("--importance_sampling_level sequence --epsilon 3e-4 --epsilon_high 4e-4", "gspo"),
        ("--vllm_importance_sampling_mode sequence_mask", "grpo algorithm.correction=seq_mask"),
        ("--metric=smallest --pruning=0.5 --allocation", "cppo"),
        (
            "--pruning 0.75 --metric random",
            "bnpo algorithm={\"select\":prune,\"prune_rate\":0.75,\"prune_metric\":random}",
        ),
        ("--policy_loss none --scale_rewards=False", "bnpo algorithm.scale=none"),
        ("--policy_loss vanilla --clip_epsilon 0.2 --scale_rewards=True", "raft_weighted"),
        ("--policy_loss plusplus --clip_epsilon 0.2 --kl_coef 0.1", "raft_weighted_pp algorithm.kl_coef=0.1"),
        ("algorithm.algorithm_type=rec", "reinforce algorithm.kl=k2 algorithm.kl_coef=0.001"),
        (&format!("{loss}.clip_mode=two-side"), "rec_two_side_nois"),
        (&format!("{loss}.regularizer=k2 {loss}.regularizer_coef=0.1"), "opmd"),
        (&format!("{loss}.weight=advantage"), "red_weight"),
        (&format!("{rec} algorithm.advantage_fn_args.drop=balance"), "red_drop"),
        (
            &format!(
                "{loss}.clip_mode=one-side {loss}.weight=importance_sampling algorithm.advantage_fn_args.std_normalize=true"
            ),
            "rec_grpo",
        ),
        ("algorithm.adv_estimator=grpo +algorithm.compute_mean_std_cross_steps=False", "naive_grpo"),
        (
            "algorithm.adv_estimator=naive_grpo algorithm.norm_adv_by_std_in_grpo=False",
            "naive_grpo algorithm.scale=none",
        ),
        ("algorithm.adv_estimator=gigpo algorithm.gamma=0.9", "gigpo algorithm.gamma=0.9"),
        ("algorithm.adv_estimator=raft algorithm.policy_loss=plusplus", "raft_pp"),
    ] {
        assert_same_pipeline(options, algorithm);
    }
    dry_run("quickstart --mc --loss_type dr_grpo")
        .has("algorithm.preset=mc_dr_grpo")
        .says(&["algorithm=dr_grpo"]);
    dry_run("mc-grpo-gsm8k-qwen3-1.7b --mc=False").has("algorithm.baseline=mean algorithm.select=all");
}

#[test]
fn only_cohorts_own_name_for_a_preset_resets_a_files_options() {
    with_trl_file("--policy_loss none").has("algorithm.clip_low=0.1");
    with_trl_file("algorithm=grpo")
        .has("algorithm.clip_low=0.2 algorithm.aggregate=seq_mean algorithm.kl_coef=0.02");
}

#[test]
fn a_trinity_file_is_read_whole() {
    let scratch = Scratch::new();
    let file = json!({
        "project": "sums",
        "model": {"model_path": "${oc.env:COHORT_TEST_UNSET,some/model}", "max_response_tokens": 60, "max_model_len": 100},
        "algorithm": {"algorithm_type": "rec", "repeat_times": 4, "policy_loss_fn_args": {"clip_mode": "ring"}},
        "buffer": {"batch_size": 5, "total_steps": 7, "explorer_input": {
            "taskset": {"path": "some/sums", "subset_name": "easy", "split": "train"},
            "eval_tasksets": [{"path": "some/sums", "split": "dev"}],
            "default_workflow_type": "math_workflow",
        }},
        "synchronizer": {"sync_method": "nccl", "sync_interval": 6, "sync_offset": 2},
    });
    scratch.write("rec.yaml", file.to_string());
    scratch
        .dry_run("rec.yaml")
        .has(
            "model=some/model data.train=some/sums:easy:train data.test=some/sums::dev steps=7 sync.interval=6
             sync.offset=2 rollout.prompts=5 rollout.group_size=4 rollout.max_prompt_tokens=40
             algorithm.gate=ring algorithm.kl=k2 algorithm.kl_coef=0.001 optimizer.weight_decay=0.01
             reward=[trinity_accuracy,trinity_format] algorithm.ring_low=0.4 algorithm.ring_high=0.4
             data.shuffle=false eval.temperature=1 eval.every=100",
        )
        .says(&["dialect trinity", "KL term of 0.001"]);
    scratch
        .dry_run("rec.yaml model.max_response_tokens=null")
        .has("rollout.max_tokens=50 rollout.max_prompt_tokens=50");
    scratch.try_dry_run("rec.yaml explorer.over_rollout.ratio=0.1").refused(&["Cohort lacks"]);
}

#[test]
fn verls_switches_and_batches_are_read_as_verl_does() {
    let actor = "actor_rollout_ref.actor";
    let line = format!(
        "actor_rollout_ref.model.path=m data.train_files=[t.parquet] data.train_batch_size=32
         actor_rollout_ref.rollout.n=5 {actor}.ppo_mini_batch_size=8 {actor}.kl_loss_coef=0.01
         {actor}.use_kl_loss=True         {actor}.fsdp_config.param_offload=False trainer.logger=[console,wandb] trainer.test_freq=-1"
    );
    dry_run(&line)
        .has("data.train=t.parquet rollout.prompts=32 rollout.group_size=5 optimizer.minibatch_rows=40")
        .has("algorithm.kl_coef=0.01 eval.every=null reward=[math]")
        .says(&["dialect verl", "fsdp_config.param_offload"]);
    dry_run(&format!("{line} {actor}.use_kl_loss=False")).has("algorithm.kl_coef=0");
    dry_run("quickstart env.rollout.n=6 algorithm.adv_estimator=naive_grpo algorithm.gamma=0.9")
        .has("rollout.group_size=6")
        .says(&["gamma=0.9 has no effect"]);
}

const VERL: &str = "actor_rollout_ref.model.path=m data.train_files=t.parquet algorithm.adv_estimator=grpo";

/// In `options`, `actor`, `rollout` and `model` stand for those sections of `actor_rollout_ref`.
fn verl_line(options: &str) -> String {
    let in_full = |option: &str| match option.split('.').next() {
        Some("actor" | "rollout" | "model") => format!("actor_rollout_ref.{option}"),
        _ => option.to_owned(),
    };
    format!("{VERL} {}", options.split_whitespace().map(in_full).collect::<Vec<_>>().join(" "))
}

#[track_caller]
fn verl(options: &str) -> DryRun {
    dry_run(&verl_line(options))
}

/// The values are those of verl's `ppo_trainer.yaml`.
const VERLS_DEFAULTS: &str =
    "rollout.prompts=1024 rollout.group_size=1 rollout.max_tokens=512 rollout.max_prompt_tokens=512 epochs=30
     optimizer.minibatch_rows=256 optimizer.lr=1e-6 optimizer.weight_decay=0.01 optimizer.max_grad_norm=1
     optimizer.passes=1 optimizer.warmup=0 optimizer.schedule=constant rollout.temperature=1 rollout.top_p=1
     rollout.top_k=0 algorithm.clip_low=0.2 algorithm.clip_high=0.2 algorithm.ratio_cap=3 algorithm.kl_coef=0
     algorithm.kl_reward_coef=0 algorithm.entropy_coef=0 algorithm.aggregate=token_mean data.shuffle=true";

#[test]
fn what_a_verl_script_leaves_out_is_as_in_verl() {
    verl("").has(VERLS_DEFAULTS).says(&["rollout.prompts=1024 (verl's default), formerly 8"]);
    verl("algorithm.adv_estimator=null").has(VERLS_DEFAULTS).says(&["PPO with a critic"]);
    verl("rollout.n=5").has("optimizer.minibatch_rows=1280");
    dry_run(&format!("{VERL} rollout.group_size=4 actor_rollout_ref.actor.ppo_mini_batch_size=8"))
        .has("optimizer.minibatch_rows=32");
    verl("rollout.val_kwargs.n=4").has("eval.samples=4 eval.temperature=0");
    verl("algorithm.adv_estimator=raft").has("algorithm.preset=raft_pp algorithm.entropy_coef=0.001");
    verl("actor.policy_loss=vanilla").has("algorithm.objective=reinforce");
    verl("env.env_name=alfworld/AlfredTWEnv env.rollout.n=8 algorithm.adv_estimator=gigpo")
        .has("algorithm.invalid_penalty=0.1 algorithm.gamma=1 optimizer.minibatch_rows=256 steps=30");
}

#[test]
fn a_lone_rollout_has_its_reward_for_its_advantage_as_in_verl() {
    let raw = "rollout.group_size=1 algorithm.baseline=none algorithm.scale=none";
    for estimator in ["null", "grpo", "rloo", "reinforce_plus_plus_baseline"] {
        verl(&format!("algorithm.adv_estimator={estimator}")).has(raw).says(&["its reward is its advantage"]);
    }
    verl("rollout.n=1").has(raw).says(&["algorithm.baseline=none", "formerly mean"]);
    verl("rollout.n=2").has("algorithm.baseline=mean algorithm.scale=group_std");
    verl("env.env_name=alfworld/AlfredTWEnv").has("algorithm.baseline=mean");
}

#[test]
fn a_variable_in_the_runs_folder_draws_a_warning() {
    verl("trainer.default_local_dir=runs/${trainer.project_name}").says(&["no variable is filled in"]);
    dry_run("quickstart output=$HOME/run").says(&["named `$HOME/run`"]);
}

#[test]
fn a_value_counts_only_where_verl_would_read_it() {
    for (value, switch, without, with) in [
        ("actor.kl_loss_coef=0.1", "actor.use_kl_loss=True", "algorithm.kl_coef=0", "algorithm.kl_coef=0.1"),
        (
            "algorithm.kl_ctrl.kl_coef=0.1",
            "algorithm.use_kl_in_reward=True",
            "algorithm.kl_reward_coef=0",
            "algorithm.kl_reward_coef=0.1",
        ),
        (
            "actor.clip_ratio=0.3",
            "actor.clip_ratio_low=null",
            "algorithm.clip_low=0.2",
            "algorithm.clip_low=0.3",
        ),
        (
            "rollout.val_kwargs.temperature=0.6",
            "rollout.val_kwargs.do_sample=True",
            "eval.temperature=null",
            "eval.temperature=0.6",
        ),
        (
            "algorithm.gigpo.step_advantage_w=2 algorithm.gigpo.mode=mean_norm",
            "algorithm.adv_estimator=gigpo",
            "algorithm.step_weight=0 algorithm.scale=group_std",
            "algorithm.step_weight=2 algorithm.scale=none",
        ),
        (
            "actor.optim.lr_warmup_steps_ratio=0.1 actor.optim.lr_warmup_steps=0",
            "actor.optim.lr_warmup_steps=-1",
            "optimizer.warmup=0",
            "optimizer.warmup=0.1",
        ),
    ] {
        let value = format!("rollout.n=2 {value}");
        verl(&value).has(without).says(&["note: earlier versions", "only if"]);
        verl(&format!("{value} {switch}")).has(with);
    }
    verl("actor.optim.lr_warmup_steps_ratio=0.1 actor.optim.lr_warmup_steps=7").has("optimizer.warmup=7");
    dry_run("raft-math actor_rollout_ref.actor.kl_loss_coef=0.1").has("algorithm.kl_coef=0.1");
}

#[test]
fn verls_other_options_are_translated_accepted_or_said_to_be_lacking() {
    verl(
        "data.val_files=[a/test.parquet,b/test.parquet] model.lora_adapter_path=some/adapter model.lora_rank=8
         +data.apply_chat_template_kwargs.enable_thinking=False trainer.save_freq=20 data.seed=3 data.val_max_samples=9",
    )
    .has(
        "data.test=[a/test.parquet,b/test.parquet] lora.adapter=some/adapter lora.rank=null save.every=20 seed=3
         chat_template_kwargs.enable_thinking=false eval.limit=9",
    );
    verl(
        "rollout.mode=async rollout.max_model_len=2048 reward_model.reward_manager=naive critic.optim.lr=2e-5
         data.truncation=left data.filter_overlong_prompts=True actor.optim.betas=[0.9,0.999]",
    )
    .says(&["no effect here", "critic.optim.lr"]);
    for option in [
        "reward_model.reward_manager=batch",
        "+custom_reward_function.reward_kwargs.strict=true",
        "actor.policy_loss.loss_mode=clip_cov",
        "actor.something_of_a_fork=1",
        "actor_rollout_ref.ref.model.path=other",
        "rollout.multi_turn.enable=True",
        "rollout.val_kwargs.top_p=0.7 rollout.val_kwargs.do_sample=True",
        "algorithm.adv_estimator=null critic.optim.lr=2e-5",
    ] {
        refused(&verl_line(option), &["Cohort lacks"]);
    }
    refused(&verl_line("actor.kl_los_coef=1"), &["did you mean actor_rollout_ref.actor.kl_loss_coef?"]);
}

#[test]
fn a_run_resumes_with_the_reading_that_it_began_with() {
    let scratch = Scratch::new();
    scratch.write(
        "rows.jsonl",
        "{\"prompt\": \"1 + 1\", \"answer\": 2}\n{\"prompt\": \"2 + 3\", \"answer\": 5}\n",
    );
    let common = format!(
        "train actor_rollout_ref.model.path={} data.train_files=rows.jsonl algorithm.adv_estimator=grpo
         data.train_batch_size=2 trainer.save_freq=1 actor_rollout_ref.rollout.n=2 reward=math",
        model("qwen2")
    );
    let train = |more: &str| scratch.run(&format!("{common} {more}").split_whitespace().collect::<Vec<_>>());
    // What earlier versions made of the words that it is resumed with.
    train(
        r#"steps=1 output=run algorithm.kl_reward_coef=0.1 algorithm.clip_low=0.3 algorithm.clip_high=0.3
           rollout.max_tokens=4 rollout.max_prompt_tokens=null chat_template_kwargs.x="no""#,
    )
    .ok();
    let words =
        "algorithm.kl_ctrl.kl_coef=0.1 actor_rollout_ref.actor.clip_ratio=0.3 chat_template_kwargs={x:false}";
    train(&format!("{words} steps=2 --resume run")).refused(&["chat_template_kwargs"]);
    let words = words.replace("={x:false}", ".x=no chat_template_kwargs={y:false}");
    let resumed = train(&format!("{words} steps=2 --resume run")).ok();
    assert!(!resumed.stderr.contains("other values"), "{}", resumed.stderr);
    scratch.dry_run("run/config.yaml").has("steps=2 algorithm.clip_low=0.3 algorithm.kl_reward_coef=0.1");
}

const PLAIN_TRL: &str = "--model_name_or_path m --dataset_name some/data --reward_funcs accuracy_reward";

#[test]
fn text_goes_through_the_chat_template_only_where_the_trainer_would_send_it() {
    dry_run(PLAIN_TRL).has("data.chat=false").says(&["data.chat=true"]);
    dry_run(&format!("{PLAIN_TRL} data.chat=true")).has("data.chat=true");
    for more in [
        "--dataset_prompt_column problem",
        "--system_prompt Go.",
        "--reward_funcs accuracy",
        "--mc",
        "--pruning 0.5",
    ] {
        dry_run(&format!("{PLAIN_TRL} {more}")).has("data.chat=auto");
    }
    dry_run("gsm8k --num_generations 4").has("data.chat=auto");
}

/// The values are those of TRL's `GRPOConfig`, and of transformers' `TrainingArguments`.
#[test]
fn trls_defaults_and_units_hold_for_evaluating_saving_and_correcting() {
    let trl = |more: &str| dry_run(&format!("{PLAIN_TRL} {more}"));
    trl("--eval_strategy steps --num_generations 4 --temperature 0.9 --num_iterations 2 --save_steps 100")
        .has("eval.samples=4 eval.temperature=0.9 eval.every=5 save.every=50");
    trl("--vllm_importance_sampling_mode token_mask")
        .has("algorithm.correction=none")
        .says(&["use_vllm=True"]);
    trl("--vllm_importance_sampling_mode token_mask --use_vllm").has("algorithm.correction=token_mask");
    trl("--loss_type cispo --delta 2").has("algorithm.ratio_cap=5");
    trl("--dtype float32").has("precision=bf16");
    trl("--dtype float32 --bf16 False").has("precision=f32");
    trl("--dataset_name . --dataset_train_split hard").says(&["`hard` selects nothing"]);
    trl("--use_peft").says(&["dropout of 0.05"]);
}

#[test]
fn spellings_may_disagree_between_layers_but_not_within_one() {
    refused(
        "quickstart --num_generations 2 rollout.group_size=4",
        &["as num_generations=2", "rollout.group_size=4"],
    );
    refused("quickstart --kl_coef 0.1 --beta 0.2", &["kl_coef=0.1", "beta=0.2", "command line"]);
    refused("quickstart algorithm=dapo algorithm.adv_estimator=gigpo", &["dapo", "adv_estimator=gigpo"]);
    refused("quickstart --mc --pruning 0.5", &["mc=true", "pruning=0.5"]);
    dry_run("quickstart --beta 1e-1 algorithm.kl_coef=0.1 --num_generations 2 --num_generations 6")
        .has("algorithm.kl_coef=0.1 rollout.group_size=6");
    with_trl_file("--kl_coef 0.5").has("algorithm.kl_coef=0.5");
}

#[test]
fn what_would_change_the_result_and_is_lacking_is_refused_all_at_once() {
    let options =
        ["use_dora=true", "optim=adafactor", "loss_type=vespo", "env.env_name=Sokoban", "model_revision=v2"];
    refused(&format!("quickstart {}", options.join(" ")), &options);
    refused("quickstart --num_generations 0", &["num_generations=0", "from 1"]);
    dry_run("quickstart use_peft=false --report_to wandb tensorboard --delta None")
        .has("report_to=[wandb,tensorboard]")
        .says(&["no effect here: use_peft."]);
    dry_run("quickstart --use_peft --lora_r 4 --lora_target_modules v_proj o_proj --save_steps 7")
        .has("lora.rank=4 lora.alpha=32 lora.targets=[v_proj,o_proj] save.every=7");
}

pub fn shared(folder: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    root.join(std::env::var_os("COHORT_SHARED").unwrap_or("../shared".into())).join("data").join(folder)
}

#[test]
#[ignore = "needs other trainers' files in COHORT_SHARED"]
fn other_trainers_own_files_work_as_typed() {
    let scratch = Scratch::new();
    for file in fs::read_dir(shared("configs")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), scratch.path(file.file_name())).unwrap();
    }
    let common =
        "optimizer.schedule=cosine optimizer.warmup=0.1 optimizer.passes=2 epochs=1 seed=42 eval.every=50
                  algorithm.kl_coef=0.04 algorithm.kl_ratio=false rollout.max_prompt_tokens=512";
    scratch
        .dry_run(
            "--config mc-grpo-gsm8k-qwen3-1.7b.yaml --output_dir=results --num_generations=2 --loss_type dr_grpo
             --use_vllm=True --mc=True",
        )
        .has(common)
        .has("model=Qwen/Qwen3-1.7B output=results rollout.prompts=32 algorithm.preset=mc_dr_grpo")
        .has("data.train=openai/gsm8k:main data.test=openai/gsm8k:main reward=[mc_grpo_gsm8k] optimizer.lr=2e-6");
    scratch.dry_run("--config mc-grpo-math-qwen2.5-math-1.5b.yaml").has(common).has(
        "reward=[mc_grpo_math] data.test=HuggingFaceH4/MATH-500 rollout.prompts=1 algorithm.preset=grpo",
    );
    scratch
        .dry_run("--config cppo-gsm8k-qwen2.5-1.5b.yaml --save_strategy=best --metric=smallest --pruning=0.5 --allocation")
        .has(common)
        .has("reward=[mc_grpo_gsm8k,cppo_format] algorithm.preset=cppo save.best=true");

    let overrides = String::from_utf8(scratch.read("verl-alfworld-overrides.txt")).unwrap();
    scratch.dry_run(&overrides).has(
        "workflow.env=alfworld workflow.max_turns=50 workflow.history=2 steps=150 eval.limit=128 reward=[]
         data.train=builtin:alfworld data.test=builtin:alfworld",
    ).has(
        "algorithm.preset=naive_grpo algorithm.kl_coef=0.01 algorithm.invalid_penalty=0.1 rollout.prompts=16
         algorithm.entropy_coef=0.001 rollout.group_size=8 optimizer.minibatch_rows=256 eval.temperature=0.4",
    );
}

/// What verl makes of a script: `ppo_trainer.yaml` under the script's overrides, in Cohort's words.
fn as_verl_reads(script: &str) -> String {
    let given = |end: &str| {
        let mut overrides = script.lines().filter_map(|line| line.split_once('='));
        overrides.find(|(key, _)| key.ends_with(end)).map(|(_, value)| value)
    };
    let number = |end, default: f64| given(end).map_or(default, |text| text.parse().unwrap());
    let term =
        |switch, coefficient| if given(switch) == Some("True") { number(coefficient, 0.001) } else { 0.0 };
    let files = |end| {
        let files: Vec<_> =
            given(end).unwrap().split([',', '[', ']', '\'', ' ']).filter(|file| !file.is_empty()).collect();
        if files.len() == 1 { files[0].to_owned() } else { format!("[{}]", files.join(",")) }
    };
    let pipeline = match (given("adv_estimator").unwrap(), given("policy_loss")) {
        ("grpo", _) => "baseline=mean scale=group_std eps=1e-6 renorm=none objective=ppo ratio_cap=3",
        ("rloo", _) => "baseline=leave_one_out scale=none renorm=none objective=ppo ratio_cap=3",
        ("reinforce_plus_plus", _) => "baseline=none scale=none renorm=tokens objective=ppo ratio_cap=3",
        ("reinforce_plus_plus_baseline", _) => {
            "baseline=mean scale=none renorm=tokens objective=ppo ratio_cap=3"
        }
        ("raft", Some("vanilla")) => "baseline=none scale=none adv_min=0 objective=reinforce",
        ("raft", _) => "baseline=none scale=none adv_min=0 objective=ppo ratio_cap=3",
        _ => "baseline=none scale=none select=mixed_groups objective=ppo ratio_cap=3",
    };
    let group_size = number("rollout.n", 1.0);
    let numbers = [
        ("rollout.group_size", group_size),
        ("rollout.prompts", number("train_batch_size", 1024.0)),
        ("rollout.max_tokens", number("max_response_length", 512.0)),
        ("rollout.max_prompt_tokens", number("max_prompt_length", 512.0)),
        ("optimizer.minibatch_rows", number("ppo_mini_batch_size", 256.0) * group_size),
        ("optimizer.lr", number("optim.lr", 1e-6)),
        ("epochs", number("total_epochs", 30.0)),
        ("eval.every", number("test_freq", -1.0)),
        ("algorithm.kl_coef", term("use_kl_loss", "kl_loss_coef")),
        ("algorithm.kl_reward_coef", term("use_kl_in_reward", "kl_ctrl.kl_coef")),
        // Minimal-RL's default, where its option shows that the script is its.
        (
            "algorithm.entropy_coef",
            number("entropy_coeff", if given("policy_loss").is_some() { 0.001 } else { 0.0 }),
        ),
    ];
    let texts = [
        ("model", given("model.path").unwrap().to_owned()),
        ("data.train", files("train_files")),
        ("data.test", files("val_files")),
        ("data.shuffle", given("data.shuffle").unwrap_or("true").into()),
        ("lora.rank", given("lora_rank").unwrap_or("null").into()),
        ("lora.alpha", given("lora_alpha").unwrap_or("null").into()),
        ("lora.adapter", given("lora_adapter_path").unwrap_or("null").into()),
    ];
    let stages = pipeline.split(' ').chain([
        "aggregate=token_mean",
        "ratio_level=token",
        "clip_low=0.2",
        "clip_high=0.2",
    ]);
    let numbers = numbers.map(|(key, value)| format!("{key}={value} ")).concat();
    let texts = texts.map(|(key, value)| format!("{key}={value} ")).concat();
    let stages: String = stages.map(|stage| format!("algorithm.{stage} ")).collect();
    format!("{numbers}{texts}{stages}optimizer.weight_decay=0.01 optimizer.schedule=constant")
}

#[test]
#[ignore = "needs other trainers' files in COHORT_SHARED"]
fn verls_example_scripts_load_with_the_values_that_verl_would_use() {
    let files: Vec<_> =
        fs::read_dir(shared("scripts/verl")).unwrap().map(|file| file.unwrap().path()).collect();
    assert!(!files.is_empty());
    for file in files {
        println!("{}", file.display());
        let script = fs::read_to_string(file).unwrap();
        let words: Vec<_> = ["train", "--dry-run"].into_iter().chain(script.lines()).collect();
        DryRun::of(Scratch::new().run(&words)).has(&as_verl_reads(&script));
    }
}
