//! AReaL's files and overrides.

use std::fs;

use serde_json::json;

use crate::dialects::shared;
use crate::dry_run::{DryRun, dry_run, refused};
use crate::support::{Output, Scratch, model};

const FILE: &str = "
experiment_name: sums
seed: 7
total_train_epochs: 3
tokenizer_path: ${actor.path}
cluster: {n_nodes: 2, fileroot: /nowhere}
rollout:
  trial_name: ${experiment_name}-${seed}
  max_head_offpolicyness: 3
  scheduling_spec: ${actor.scheduling_spec}
gconfig: {n_samples: 6, max_new_tokens: 300, temperature: 0.8}
actor:
  path: some/model
  optimizer: {lr: 2e-6, beta2: 0.95}
  temperature: ${gconfig.temperature}
  max_new_tokens: ${gconfig.max_new_tokens}
  eps_clip: 0.3
  kl_ctl: 0
  use_decoupled_loss: true
  rejection_sampling: {upper: 4}
  reward_norm:
    mean_level: group
    std_level: group
    group_size: ${gconfig.n_samples}
  adv_norm: {}
train_dataset: {path: openai/gsm8k, type: rl, batch_size: 10, max_length: 200}
valid_dataset:
  path: ${train_dataset.path}
evaluator: {freq_epochs: 1, freq_steps: null}
saver: {freq_steps: 20}
";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("areal.yaml", FILE);
    scratch
}

#[track_caller]
fn with_file(line: &str) -> DryRun {
    scratch().dry_run(&format!("--config areal.yaml {line}"))
}

#[track_caller]
fn refused_with_file(line: &str, words: &[&str]) {
    scratch().try_dry_run(&format!("--config areal.yaml {line}")).refused(words);
}

#[test]
fn a_file_brings_its_task_loss_staleness_and_defaults() {
    let run = with_file("")
        .has(
            "model=some/model data.train=openai/gsm8k:main:train data.test=openai/gsm8k:main:test reward=[math]
             seed=7 epochs=3 sync.max_staleness=3 eval.every=epoch save.every=20 eval.samples=6 eval.temperature=0.8
             rollout.prompts=10 rollout.group_size=6 rollout.max_tokens=300 rollout.max_prompt_tokens=200
             rollout.top_k=0 optimizer.lr=2e-6 optimizer.beta2=0.95 optimizer.weight_decay=0.01 optimizer.warmup=0.001
             optimizer.minibatch_rows=15 algorithm.clip_low=0.3 algorithm.clip_high=0.3 algorithm.reward_clip=20
             algorithm.baseline=mean algorithm.scale=group_std algorithm.ddof=1 algorithm.eps=1e-5
             algorithm.renorm=tokens algorithm.renorm_eps=1e-5 algorithm.aggregate=token_mean
             algorithm.correction=token_mask algorithm.correction_cap=4",
        )
        .says(&["dialect areal", "cluster.fileroot, cluster.n_nodes,", "marti_gsm8k --config"]);
    assert!(run.get("data.template").as_str().unwrap().ends_with(r"\boxed{}."));
    assert_eq!(run.origin("max_staleness"), "areal.yaml, as rollout.max_head_offpolicyness=3");
    assert_eq!(run.origin("weight_decay"), "AReaL's default, as actor.optimizer.weight_decay=0.01");
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
}

#[test]
fn what_is_left_out_is_areals_default() {
    let least = "actor.path=some/model train_dataset.path=openai/gsm8k";
    refused(least, &["actor.kl_ctl=0.1 (AReaL's default)", "algorithm.kl_coef=0.1"]);
    dry_run(&format!("{least} actor.kl_ctl=0")).has(
        "seed=1 epochs=1 optimizer.lr=1e-3 rollout.prompts=1 rollout.group_size=1 rollout.max_tokens=16384
         sync.max_staleness=0 data.test=null lora.rank=null algorithm.baseline=none algorithm.scale=none
         algorithm.renorm=none algorithm.correction=none",
    );
}

#[test]
fn references_are_followed_after_the_overrides() {
    with_file("actor.path=other/model gconfig.n_samples=8 gconfig.temperature=0.5 +actor.c_clip=3").has(
        "model=other/model rollout.group_size=8 rollout.temperature=0.5 algorithm.ratio_cap=3
         optimizer.minibatch_rows=20",
    );
    with_file("actor.path=org/${experiment_name}-${seed} seed=9").has("model=org/sums-9 seed=9");
    with_file("~actor.eps_clip ~actor.adv_norm").has("algorithm.clip_low=0.2 algorithm.renorm=none");
    with_file("train_dataset.batch_size=${actor.lora_rank}").has("rollout.prompts=32");
    with_file("eval_gconfig=${gconfig} eval_gconfig.n_samples=2")
        .has("eval.samples=2 eval.temperature=0.8 eval.max_tokens=300");
    with_file("tokenizer_path=${nothing} tokenizer_path=null actor.optimizer.beta2=???")
        .has("optimizer.beta2=0.95");

    let scratch = scratch();
    let mut command =
        scratch.command(&["train", "--config", "areal.yaml", "seed=${oc.env:LUCK}", "--dry-run"]);
    DryRun::of(Output::of(command.env("LUCK", "13"), &[])).has("seed=13");

    refused_with_file("actor.path=${tokenizer_path}", &["circle", "actor.path -> tokenizer_path"]);
    refused_with_file("gconfig.top_p=${gconfig.topp}", &["gconfig.top_p=${gconfig.topp}", "has no value"]);
    refused_with_file("gconfig.top_k=${sglang.top_k}", &["sglang.top_k, which has no value"]);
}

#[test]
fn cohorts_own_settings_win_and_stay_text() {
    let run = with_file(
        "model=mine steps=5 rollout.group_size=2 rollout.temperature=1 system_prompt=${seed}",
    )
    .has("model=mine steps=5 epochs=null rollout.group_size=2 optimizer.minibatch_rows=5 eval.samples=2");
    assert_eq!(run.get("system_prompt"), "${seed}");
    with_file("algorithm=dr_grpo")
        .has("algorithm.preset=dr_grpo algorithm.renorm=none algorithm.correction=none");
    refused("quickstart rollout.grup_size=2", &["did you mean rollout.group_size?"]);
}

#[test]
fn a_placeholder_for_the_test_data_follows_the_training_data() {
    let scratch = scratch();
    for file in ["sums/train.jsonl", "sums/test.jsonl"] {
        scratch.write(file, r#"{"question": "1 + 1?", "answer": "2"}"#);
    }
    scratch.write("placeholder.yaml", "extends: areal.yaml\ntrain_dataset.path: /path/to/gsm8k");
    scratch.dry_run("placeholder.yaml data.train=sums").has("data.test=sums reward=[math]");
    scratch
        .dry_run("placeholder.yaml data.train=sums/train.jsonl")
        .has("data.test=null")
        .says(&["To evaluate"]);
    scratch
        .dry_run("placeholder.yaml data.train=sums data.holdout=0.5")
        .has("data.test=null data.holdout=0.5");
}

#[test]
fn one_borrowed_option_changes_only_what_it_names() {
    let mut expected = dry_run("quickstart").settings;
    expected["sync"]["max_staleness"] = json!(2);
    assert_eq!(dry_run("quickstart rollout.max_head_offpolicyness=2").settings, expected);
    dry_run("quickstart actor.use_lora=true").has("lora.rank=32 lora.alpha=16 lora.targets=null");
}

#[test]
fn the_reward_follows_from_the_data_and_a_recipe_brings_the_chain() {
    with_file("train_dataset.path=some/amc12-full").has("reward=[choice]").says(&["marti_amc12 --config"]);
    with_file("reward_fn_path=areal.reward.amc12.some_function").has("reward=[choice]");
    with_file("reward_fn_path=my.module.judge reward=number").has("reward=[number]");
    with_file("train_dataset.path=some/riddles reward=exact").has("data.template=null");
    refused_with_file(
        "train_dataset.path=math/data/countdown/train.jsonl",
        &["leave the reward to a script", "reward="],
    );
    refused_with_file("reward_fn_path=my.module.judge", &["reward=file.py:function"]);

    let chain = with_file("marti_gsm8k").has("algorithm.group_by=prompt_role optimizer.minibatch_rows=45");
    assert_eq!(chain.get("workflow.roles"), dry_run("marti_gsm8k").get("workflow.roles"));
    with_file("workflow=areal.workflow.rlvr.RLVRWorkflow eval_workflow=${workflow}").has("workflow=single");
    with_file("tir.max_turns=2 workflow.env=doors").has("workflow.env=doors");
}

#[test]
fn normalisations_become_the_stages_that_give_the_same_advantages() {
    let cases = [
        ("reward_norm=null", "baseline=none scale=none renorm=tokens"),
        ("adv_norm=null", "baseline=mean scale=group_std renorm=none"),
        ("reward_norm.std_level=null", "baseline=mean scale=none"),
        ("reward_norm.std_unbiased=false", "scale=group_std ddof=0"),
        ("reward_norm.mean_leave1out=true", "baseline=mean scale=group_std"),
        ("reward_norm.mean_leave1out=true reward_norm.std_level=None", "baseline=leave_one_out scale=none"),
        ("reward_norm.std_level=batch", "baseline=mean scale=none renorm=tokens"),
        ("reward_norm.std_level=batch adv_norm=null", "baseline=mean scale=none renorm=rows"),
        ("reward_norm=null reward_norm={} adv_norm=false", "baseline=none renorm=rows"),
        ("reward_norm=null group_reward_norm=true", "baseline=mean scale=group_std eps=1e-9"),
    ];
    assert_actors_become(&cases);
}

#[test]
fn losses_become_the_same_objective_and_correction() {
    let cases = [
        ("eps_clip_higher=0.5", "clip_low=0.3 clip_high=0.5"),
        ("importance_sampling_level=sequence", "ratio_level=seq_mean aggregate=token_mean"),
        (
            "use_sapo_loss=true use_decoupled_loss=false sapo_tau_neg=2",
            "objective=sapo sapo_neg=2 correction=none",
        ),
        ("rejection_sampling.action=clamp", "correction=token_truncate correction_cap=4"),
        ("rejection_sampling=null behav_imp_weight_cap=2", "correction=token_mask correction_cap=2"),
        ("behave_imp_weight_mode=token_truncate", "correction=token_truncate correction_cap=5"),
        ("overlong_reward_penalty=true overlong_tokens=50", "overlong_max=300 overlong_window=50"),
        ("dynamic_sampling=true group_size=6", "select=mixed_groups"),
    ];
    assert_actors_become(&cases);
    with_file("actor.rejection_sampling=null async_training=false")
        .has("algorithm.correction=none sync.max_staleness=0");
    with_file("actor.kl_ctl=0.01 algorithm.kl_coef=0.02")
        .has("algorithm.kl_coef=0.02 algorithm.kl_reward_coef=0");
}

/// Each case has options inside `actor`, and the settings inside `algorithm` that they stand for.
#[track_caller]
fn assert_actors_become(cases: &[(&str, &str)]) {
    let inside = |section, words: &str| format!("{section}.{}", words.replace(' ', &format!(" {section}.")));
    for (options, settings) in cases {
        with_file(&inside("actor", options)).has(&inside("algorithm", settings));
    }
}

#[test]
fn what_would_train_otherwise_is_refused_by_name() {
    let cases = [
        ("critic.path=some/model critic.eps_clip=0.5", "critic=null"),
        ("actor.m2_threshold=0.04", "M2PO"),
        ("actor.discount=0.9", "only 1 works"),
        ("actor.rejection_sampling.level=sequence", "only token works"),
        ("actor.rejection_sampling=null", "algorithm.correction=none"),
        ("actor.prox_logp_method=loglinear", "recompute"),
        ("actor.adv_norm.mean_level=group", "use reward_norm"),
        ("actor.reward_norm.mean_level=batch", "only with mean_level=group"),
        ("actor.reward_norm.group_size=3", "gconfig.n_samples"),
        ("actor.reward_norm=group", "must be a map"),
        ("actor.temperature=1", "gconfig.temperature"),
        ("actor.use_decoupled_loss=maybe", "true or false"),
        ("actor.use_sapo_loss=true", "use_decoupled_loss=false"),
        (
            "actor.overlong_reward_penalty=true actor.overlong_tokens=50 actor.max_new_tokens=100",
            "max_new_tokens=300",
        ),
        ("actor.optimizer.warmup_steps_proportion=5", "below 1"),
        ("actor.eps_clp=0.1", "did you mean actor.eps_clip?"),
        ("actor.something_new=1", "nothing like it"),
        ("tokenizer_path=other/model", "tokenizer_path=null"),
        ("teacher.path=big/model", "algorithm=distill"),
        ("train_dataset.type=dpo", "rl, sft"),
        ("train_dataset.path=some/geometry3k", "images"),
        ("workflow=my.module.Agent", "workflow.agent"),
    ];
    for (options, fix) in cases {
        refused_with_file(options, &[fix]);
    }
    with_file("critic.path=some/model critic=null").has("model=some/model");
}

#[test]
fn a_supervised_file_may_call_its_actor_model() {
    let scratch = Scratch::new();
    let file = "tokenizer_path: ${model.path}\nmodel: {path: some/model, optimizer: {lr: 3e-5}}
train_dataset: {path: openai/gsm8k, type: sft, batch_size: 12, max_length: 99}";
    scratch.write("sft.yaml", file);
    scratch.dry_run("--config sft.yaml").has(
        "model=some/model algorithm.preset=sft optimizer.lr=3e-5 rollout.prompts=12 sft.max_tokens=99 data.chat=false
         data.template=null reward=[] optimizer.minibatch_rows=null",
    );
}

#[test]
fn a_run_from_a_file_trains_and_resumes_with_the_same_command() {
    let scratch = scratch();
    let model = format!("actor.path={}", model("qwen2"));
    let command =
        "train --config areal.yaml data.train=builtin:arithmetic valid_dataset=null gconfig.max_new_tokens=4
                   train_dataset.batch_size=2";
    for rest in ["output=run steps=1", "--resume run steps=2"] {
        let words = command.split_whitespace().chain(rest.split(' ')).chain([model.as_str()]);
        scratch.run(&words.collect::<Vec<_>>()).ok();
    }
    let steps = scratch.lines("run/metrics.jsonl").into_iter().map(|line| line["step"].clone());
    assert_eq!(steps.collect::<Vec<_>>(), [1, 2]);
}

#[test]
#[ignore = "needs other trainers' files in COHORT_SHARED"]
fn areals_own_files_work_as_typed() {
    let scratch = Scratch::new();
    for file in fs::read_dir(shared("scripts/areal")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), scratch.path(file.file_name())).unwrap();
    }
    let common = "sync.max_staleness=2 rollout.prompts=256 rollout.group_size=4 rollout.max_tokens=1024 reward=[math]
                  algorithm.clip_high=0.4 algorithm.reward_scale=10 algorithm.renorm=tokens algorithm.correction_cap=5";
    scratch.dry_run("--config gsm8k_grpo.yaml").has(common).has("optimizer.lr=1.7e-5 lora.rank=null");
    scratch
        .dry_run("--config gsm8k_grpo_lora.yaml")
        .has(common)
        .has("optimizer.lr=1.7e-4 lora.rank=16 lora.alpha=16");

    let chain =
        scratch.dry_run("marti_gsm8k --config config_marti_grpo-gsm8k.yaml").has("sync.max_staleness=2");
    let recipe = dry_run("marti_gsm8k");
    for section in ["algorithm", "rollout", "optimizer", "workflow", "reward", "epochs", "seed"] {
        assert_eq!(chain.get(section), recipe.get(section), "{section}");
    }
}

#[test]
fn a_slip_in_one_of_its_sections_is_refused() {
    for (word, fix) in [
        ("teacher.model=other", "teacher=MODEL"),
        ("ref.model=other", "ref.model"),
        ("saver.freq_step=5", "saver.freq_steps"),
        ("evaluator.every=5", "evaluator.every"),
    ] {
        crate::support::cohort(&["train", "quickstart", word, "--dry-run"]).refused(&[fix]);
    }
}
