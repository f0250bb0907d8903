//! The options of TRL's trainers other than GRPO. `checks/test_trl_options.py` holds them against TRL itself.

use crate::dry_run::{DryRun, dry_run, refused};
use crate::support::{Scratch, model};

const BARE: &str = "--model_name_or_path m --dataset_name some/data";
const DEFAULTS: &str = "algorithm.preset=sft optimizer.lr=2e-5 optimizer.schedule=linear epochs=3 seed=42
    rollout.prompts=8 sft.loss_on=completions sft.max_tokens=1024 sft.too_long=cut sft.pack=false data.chat=false";
const OWN_RECIPE: &str = "model: m\ndata: {train: some/data}\nalgorithm: sft\n";

#[track_caller]
fn sft(options: &str) -> DryRun {
    dry_run(&format!("algorithm=sft {BARE} {options}"))
}

fn with_file(yaml: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("file.yaml", yaml);
    scratch
}

#[test]
fn an_sft_command_is_known_by_its_algorithm_its_dialect_or_its_options() {
    for sign in [
        "algorithm=sft",
        "algorithm=sft --seed 42 --report_to none",
        "algorithm=sft dialect=trl",
        "dialect=trl_sft",
        "--max_length 1024",
        "--loss_type nll",
        "--padding_free",
    ] {
        let run = dry_run(&format!("{BARE} {sign}")).has(DEFAULTS).says(&["dialect trl_sft"]);
        assert!(
            !run.stderr.contains("warning") && !run.stderr.contains("earlier versions"),
            "{}",
            run.stderr
        );
    }
    with_file("model_name_or_path: m\ndataset_name: d\n")
        .dry_run("--config file.yaml algorithm=sft")
        .has(DEFAULTS);
    dry_run(&format!("{BARE} --packing dialect=cohort"))
        .has("algorithm.preset=sft sft.loss_on=replies seed=0");
    dry_run("quickstart dialect=trl_sft").has("algorithm.preset=sft");
    refused(&format!("{BARE} --output_dir o"), &["add algorithm=sft, which needs no reward"]);
    refused(&format!("{BARE} dialect=trl_sft algorithm=grpo"), &["dialect=trl_sft", "grpo", "only one"]);
}

#[test]
fn a_borrowed_sft_flag_changes_only_what_it_names() {
    let scratch = with_file(OWN_RECIPE);
    let borrowed = scratch.dry_run("file.yaml --per_device_train_batch_size 4 --max_length 64 --packing");
    let own = scratch.dry_run("file.yaml rollout.prompts=4 sft.max_tokens=64 sft.too_long=cut sft.pack=true");
    assert_eq!(borrowed.settings, own.settings);
    let unchanged = "optimizer.lr=1e-4 optimizer.schedule=constant epochs=1 sft.loss_on=replies";
    dry_run("algorithm=sft model=m data.train=d --learning_rate 1e-4").has(unchanged);
    scratch.write("more.yaml", "extends: file.yaml\nalgorithm: sft\nlearning_rate: 1e-4\n");
    scratch.dry_run("more.yaml").has(unchanged);
}

#[test]
fn sft_options_never_turn_rl_into_supervised_steps() {
    let fix = ["max_length=64", "algorithm=sft"];
    refused("quickstart --max_length 64", &fix);
    for sign_of_rl in ["--reward_funcs accuracy", "--num_generations 4", "--beta 0.1", "algorithm=dapo"] {
        refused(&format!("{BARE} --max_length 64 {sign_of_rl}"), &fix);
    }
    dry_run(
        "quickstart warm_start.steps=2 --max_length 64 --per_device_train_batch_size 16 --num_generations 4",
    )
    .has("algorithm.preset=grpo sft.max_tokens=64 rollout.prompts=4");
}

#[test]
fn the_batch_counts_examples_and_a_step_is_an_update() {
    sft("--per_device_train_batch_size 2 --gradient_accumulation_steps 3 --num_processes 2 --max_steps 30
         --warmup_steps 5 --eval_strategy steps --save_steps 7 --dtype float32")
    .has("rollout.prompts=12 optimizer.minibatch_rows=null steps=30 optimizer.warmup=5 save.every=7")
    .has("data.test=some/data eval.every=10 eval.samples=1 precision=bf16")
    .says(&["12 examples"]);
    sft("--eval_strategy epoch").has("eval.every=epoch");
}

#[test]
fn the_options_choose_the_tokens_and_the_order() {
    for (options, settings) in [
        ("--assistant_only_loss", "sft.loss_on=replies"),
        ("--assistant_only_loss --completion_only_loss False", "sft.loss_on=replies"),
        ("--assistant_only_loss False --completion_only_loss False", "sft.loss_on=all"),
        ("--completion_only_loss", "sft.loss_on=completions"),
        ("--completion_only_loss None", "sft.loss_on=completions"),
        ("--max_length None", "sft.max_tokens=null"),
        ("--max_seq_length 2048 sft.too_long=skip", "sft.max_tokens=2048 sft.too_long=skip"),
        ("--packing --packing_strategy bfd --truncation_mode keep_end", "sft.pack=true"),
        ("--packing_strategy wrapped", "sft.pack=false"),
        (
            "--dataset_text_field body --chat_template_path other/model",
            "data.text=body chat_template=other/model",
        ),
        ("--shuffle_dataset False", "data.shuffle=true"),
        ("--train_sampling_strategy sequential", "data.shuffle=false"),
        ("--dataset_streaming", "data.shuffle=false"),
        ("--dataset_streaming --shuffle_dataset", "data.shuffle=true"),
    ] {
        sft(options).has(settings);
    }
    sft("--eos_token <|im_end|>").says(&["eos_token=<|im_end|>", "generation_config.json"]);
}

#[test]
fn what_would_train_something_else_is_refused_by_name() {
    for options in [
        "loss_type=dft truncation_mode=keep_end neftune_noise_alpha=5 label_smoothing_factor=0.1 beta=0.1",
        "loss_type=dapo num_generations=4 num_iterations=2 lmbda=1 dataset_kwargs.skip_prepare_dataset=true",
        "packing_strategy=wrapped dataset_kwargs.of_a_fork=false dataset_mixer.some=1",
        "metric_for_best_model=mean_token_accuracy greater_is_better=true average_tokens_across_devices=false",
    ] {
        let packing = if options.contains("packing_strategy") { "--packing" } else { "" };
        let line =
            format!("algorithm=sft {BARE} --load_best_model_at_end num_processes=2 {packing} {options}");
        refused(&line, &Vec::from_iter(options.split_whitespace()));
    }
    refused(&format!("{BARE} --assistant_only_loss maybe"), &["assistant_only_loss=maybe", "true or false"]);
    refused(&format!("{BARE} --max_length 0"), &["max_length=0"]);
}

#[test]
fn supervised_steps_on_top_of_a_grpo_file_set_its_pipeline_aside() {
    let file = "model_name_or_path: m\ndataset_name: d\nbeta: 0.1\nloss_type: dapo\nnum_iterations: 2\n\
                num_generations: 4\nsteps_per_generation: 4\nper_device_train_batch_size: 16\nmax_steps: 10\n";
    with_file(file)
        .dry_run("--config file.yaml algorithm=sft")
        .has("algorithm.objective=nll algorithm.kl_coef=0 optimizer.passes=1 rollout.prompts=16 steps=10");
}

#[test]
fn a_scripts_template_is_taken_and_its_mixture_is_refused_with_a_fix_that_works() {
    dry_run(&format!("{BARE} --reward_funcs accuracy --chat_template None"))
        .has("chat_template=null seed=42");
    let scratch =
        with_file(&format!("{OWN_RECIPE}chat_template: '{{{{ messages }}}}'\ndataset_mixer: {{a: 1}}\n"));
    scratch.try_dry_run("file.yaml").refused(&["dataset_mixer.a=1", "data.train=["]);
    scratch.dry_run("file.yaml data.train=[a,b]").has("algorithm.objective=nll");
}

#[test]
fn a_teacher_means_distillation_with_the_reverse_kl() {
    let command = format!("{BARE} --teacher_model_name_or_path t");
    dry_run(&format!("{command} --beta 1 --gradient_accumulation_steps 2"))
        .has("algorithm.preset=distill teacher=t algorithm.kl_coef=0 rollout.group_size=1 rollout.prompts=16")
        .has("rollout.max_tokens=512 optimizer.lr=1e-6 epochs=3");
    dry_run(&format!("{command} --lmbda 1 --beta 1 --temperature 1 --seq_kd --shuffle_dataset False"))
        .has("algorithm.preset=distill rollout.max_tokens=128 optimizer.lr=2e-5 data.shuffle=true");
    refused(&format!("{command} --beta 0.5"), &["beta=0.5", "reverse KL"]);
    refused(&format!("{command} --lmbda 0.5 --beta 1 --temperature 0.9"), &["lmbda=0.5", "temperature=0.9"]);
    refused(&format!("{command} --max_new_tokens 64"), &["add lmbda=1", "add beta=1", "add temperature=1"]);
    refused("quickstart --teacher_model_name_or_path t", &["algorithm=distill"]);
}

#[test]
fn an_sft_command_trains_and_resumes_when_it_is_repeated() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", "{\"body\": \"one two three four five six\"}\n".repeat(4));
    let command = format!(
        "train --model_name_or_path {} --dataset_name rows.jsonl --dataset_text_field body --max_length 4
         --per_device_train_batch_size 2 --save_steps 1 --output_dir run",
        model("qwen2")
    );
    let train =
        |more: &str| scratch.run(&Vec::from_iter(format!("{command} {more}").split_whitespace())).ok();
    train("--max_steps 1");
    train("--max_steps 2 --resume run");
    let metrics = scratch.lines("run/metrics.jsonl");
    assert_eq!(metrics.iter().filter(|line| line["loss"].as_f64() > Some(0.0)).count(), 2, "{metrics:?}");
}
