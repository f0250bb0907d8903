//! The options that people's scripts set, in each dialect. `checks/test_optimizer.py` holds their effect against PyTorch.

use std::fs;

use serde_json::json;

use crate::dialects::shared;
use crate::dry_run::{DryRun, dry_run, refused};
use crate::parrot::Parrot;
use crate::support::Scratch;

const TRL: &str =
    "dialect=trl --model_name_or_path m --dataset_name some/data --reward_funcs accuracy_reward";

#[track_caller]
fn trl(options: &str) -> DryRun {
    dry_run(&format!("{TRL} {options}"))
}

#[track_caller]
fn trl_refuses(options: &str, words: &[&str]) {
    refused(&format!("{TRL} {options}"), words);
}

#[test]
fn adams_constants_and_the_floor_have_a_name_in_each_dialect() {
    let verl = "actor_rollout_ref.actor.optim";
    for options in [
        "optimizer.beta1=0.8 optimizer.beta2=0.95 optimizer.eps=1e-15 optimizer.schedule=cosine optimizer.min_lr_ratio=0.1",
        "--adam_beta1 0.8 --adam_beta2 0.95 --adam_epsilon 1e-15 --lr_scheduler_type cosine_with_min_lr
         --lr_scheduler_kwargs {\"min_lr_rate\":0.1}",
        &format!(
            "{verl}.betas=[0.8,0.95] +{verl}.override_optimizer_config.eps=1e-15 {verl}.warmup_style=cosine
             {verl}.min_lr_ratio=0.1"
        ),
        "algorithm.optimizer.betas=[0.8,0.95] optimizer.eps=1e-15 algorithm.optimizer.lr_scheduler_type=cosine
         algorithm.optimizer.min_lr_ratio=0.1",
    ] {
        dry_run(&format!("quickstart {options}")).has(
            "optimizer.beta1=0.8 optimizer.beta2=0.95 optimizer.eps=1e-15 optimizer.schedule=cosine
             optimizer.min_lr_ratio=0.1",
        );
    }
    refused("quickstart --adam_beta2 1", &["adam_beta2=1", "below 1"]);
    refused("quickstart --adam_epsilon 0", &["adam_epsilon=0", "above 0"]);
    refused(&format!("quickstart {verl}.betas=0.9"), &["two numbers"]);
}

#[test]
fn a_floor_that_is_a_rate_is_measured_against_the_final_peak() {
    let cosine = "--lr_scheduler_type cosine_with_min_lr";
    trl(&format!("{cosine} lr_scheduler_kwargs.min_lr=1e-6 --learning_rate 4e-6"))
        .has("optimizer.min_lr_ratio=0.25");
    dry_run(&format!("algorithm=sft model=m data.train=d {cosine} lr_scheduler_kwargs.min_lr=1e-5"))
        .has("optimizer.min_lr_ratio=0.5");
    trl("--lr_scheduler_type polynomial --learning_rate 2e-7")
        .has("optimizer.schedule=linear optimizer.min_lr_ratio=0.5");
    trl("--lr_scheduler_type cosine lr_scheduler_kwargs.min_lr_rate=0.1")
        .has("optimizer.min_lr_ratio=0")
        .says(&["no effect here: lr_scheduler_kwargs.min_lr_rate"]);
    trl_refuses(cosine, &["add lr_scheduler_kwargs.min_lr_rate"]);
    trl_refuses(&format!("{cosine} lr_scheduler_kwargs.min_lr=1e-3"), &["min_lr=1e-3", "the peak"]);
    trl_refuses(&format!("{cosine} lr_scheduler_kwargs={{min_lr:1e-7,min_lr_rate:0.5}}"), &["only one"]);
    trl_refuses("--lr_scheduler_type cosine lr_scheduler_kwargs.num_cycles=2", &["num_cycles=2", "only 0.5"]);
    trl_refuses("--lr_scheduler_type polynomial lr_scheduler_kwargs.power=2", &["power=2", "only 1"]);
}

#[test]
fn what_saves_memory_or_uploads_is_passed_over_with_a_note() {
    let plain = trl("--use_peft").settings;
    for (option, note) in [
        ("optim=adamw_8bit", "runs as AdamW"),
        ("optim=paged_adamw_8bit", "runs as AdamW"),
        ("optim=paged_adamw_32bit", "runs as AdamW"),
        ("lora_dropout=0.1", "without dropout"),
        ("push_to_hub=true", "nothing is uploaded"),
        ("data_seed=7", "`seed` fixes the order"),
        ("fp16=true", "runs in bf16"),
        ("dtype=float16", "runs in bf16"),
    ] {
        assert_eq!(trl(&format!("--use_peft {option}")).says(&[option, note]).settings, plain, "{option}");
    }
    trl("--fp16 --bf16 False --dtype float32").has("precision=bf16");
    trl("--use_cpu").has("device=cpu");
    trl_refuses("optim=lion_8bit", &["lion_8bit", "only AdamW"]);
}

#[test]
fn min_p_and_stop_strings_have_a_name_in_each_dialect() {
    for options in [
        r#"rollout.min_p=0.1 rollout.stop=["</a>","\n"]"#,
        r#"--min_p 0.1 --generation_kwargs {"stop_strings":["</a>","\n"]}"#,
        r#"--min_p 0.5 generation_kwargs={"min_p":0.1,"stop":["</a>","\n"],"include_stop_str_in_output":true}"#,
        r#"+actor_rollout_ref.rollout.min_p=0.1 +actor_rollout_ref.rollout.stop=["</a>","\n"]"#,
    ] {
        let run = dry_run(&format!("quickstart {options}")).has("rollout.min_p=0.1");
        assert_eq!(*run.get("rollout.stop"), json!(["</a>", "\n"]), "{options}");
    }
    for text in ["Q:", "42", "{x}", "no"] {
        assert_eq!(*dry_run(&format!("quickstart rollout.stop={text}")).get("rollout.stop"), json!([text]));
    }
    dry_run(r"quickstart rollout.stop=\n").says(&["a backslash and an n"]);
    dry_run("quickstart rollout.min_p=1").says(&["rollout.min_p=1", "nothing to compare"]);
    refused("quickstart rollout.stop=[151645]", &["list of texts"]);
    refused("quickstart rollout.stop=", &["none empty"]);
    trl("--max_completion_length 9 --temperature 0.5 generation_kwargs={max_new_tokens:7,temperature:0.7}")
        .has("rollout.max_tokens=7 rollout.temperature=0.7");
    trl_refuses(
        r#"generation_kwargs={"num_beams":2,"suppress_tokens":[1],"eos_token_id":2}"#,
        &["num_beams", "suppress_tokens", "rollout.stop"],
    );
}

#[test]
fn each_dialects_template_makes_the_prompt() {
    const TEMPLATE: &str = "{{ 'Task:' }} {{ messages[-1].content }}";
    let scratch = Scratch::new();
    Parrot::saying(&["Yes."]).write(&scratch, "m");
    scratch.write("rows.jsonl", "{\"question\": \"Is it?\", \"answer\": 1}\n");
    scratch.write("task.jinja", TEMPLATE);
    for option in [
        format!("--chat_template={TEMPLATE}"),
        "--chat_template_path=task.jinja".into(),
        format!("actor_rollout_ref.model.custom_chat_template={TEMPLATE}"),
        format!("actor_rollout_ref.model.custom_chat_template=\"{TEMPLATE}\""),
        format!("model.custom_chat_template={TEMPLATE}"),
        format!("explorer.rollout_model.chat_template={TEMPLATE}"),
        "model.chat_template_path=task.jinja".into(),
    ] {
        let words =
            ["train", "model=m", "data.train=rows.jsonl", "reward=number", "threads=1", &option, "--preview"];
        let shown = scratch.run(&words).ok().stdout;
        assert!(shown.contains("Task: Is it?"), "{option}: {shown}");
    }
}

#[test]
fn a_mixture_of_whole_data_sets_is_a_list() {
    let scratch = Scratch::new();
    let with = |mixture: serde_json::Value, more: &str| {
        let mut file =
            json!({"model_name_or_path": "m", "dataset_name": "unread/data", "reward_funcs": ["accuracy"]});
        file.as_object_mut().unwrap().extend(mixture.as_object().unwrap().clone());
        scratch.write("mixed.yaml", file.to_string());
        scratch.try_dry_run(&format!("mixed.yaml {more}"))
    };
    let open_r1 = |weight: f64| {
        let first =
            json!({"id": "a/b", "config": "hard", "split": "dev", "columns": ["problem"], "weight": weight});
        json!({"dataset_mixture": {"datasets": [first, {"id": "c/d"}], "seed": 1, "test_split_size": 0.1}})
    };
    DryRun::of(with(open_r1(1.0), ""))
        .has("data.train=[a/b:hard:dev,c/d] data.holdout=0.1")
        .says(&["`columns`"]);
    with(open_r1(0.5), "").refused(&["weight cannot be honoured", "data.train=["]);
    DryRun::of(with(open_r1(0.5), "--dataset_name e/f")).has("data.train=e/f data.holdout=null");
    let files = json!({"path": "json", "data_files": {"train": ["x.jsonl", "y.jsonl"], "test": "z.jsonl"}});
    DryRun::of(with(json!({"datasets": [{"path": "a/b", "name": "hard"}, files]}), ""))
        .has("data.train=[a/b:hard,x.jsonl,y.jsonl] data.holdout=null");
    for (part, words) in [
        (json!({"path": "a/b", "fraction": 0.5}), "fraction"),
        (json!({"path": "a/b", "split": "train[:10%]"}), "split"),
        (json!({"path": "a/b", "data_files": "x.jsonl"}), "data_files"),
        (json!("a/b"), "needs its `path`"),
    ] {
        with(json!({"datasets": [part]}), "").refused(&[words]);
    }
}

#[test]
#[ignore = "needs other trainers' files in COHORT_SHARED"]
fn open_r1s_recipes_load_as_they_are() {
    let load = |name: &str| {
        let scratch = Scratch::new();
        let file = shared("scripts/open-r1").join(format!("{name}_grpo_config_demo.yaml"));
        scratch.write("recipe.yaml", fs::read(file).unwrap());
        scratch.dry_run("--config recipe.yaml").says(&["nothing is uploaded"]).has(
            "data.train=open-r1/OpenR1-Math-220k data.prompt=problem data.chat=auto rollout.prompts=4
             rollout.group_size=16 optimizer.schedule=cosine optimizer.warmup=0.1 save.every=epoch save.keep=1",
        )
    };
    load("Qwen2.5-1.5B-Instruct").has("optimizer.min_lr_ratio=0 chat_template=null");
    let distilled =
        load("DeepSeek-R1-Distill-Qwen-1.5B").has("optimizer.min_lr_ratio=0.1 rollout.temperature=0.7");
    assert!(distilled.get("chat_template").as_str().unwrap().contains("<｜Assistant｜>"));
}
