//! Supervised steps: as a run of their own, and as a warm start.

use std::fs;

use serde_json::{Value, json};

use crate::runs::{Run, column, numbers, workspace};
use crate::support::{Scratch, model};

const SFT: &str = "algorithm=sft reward=null";
const WARM: &str = "warm_start.steps=2 warm_start.lr=1e-2 algorithm.kl_coef=0.1 save.every=1 save.keep=9";

/// Without their times.
pub fn comparable(run: &Run) -> Vec<Value> {
    let lines = run.steps.iter().chain(&run.evaluations).map(|line| line.as_object().unwrap().clone());
    lines.map(|line| line.into_iter().filter(|(name, _)| !name.contains("seconds")).collect()).collect()
}

impl Scratch {
    /// Resumes `run` as if it had been killed just after the checkpoint of `step`.
    #[track_caller]
    pub fn resumed_after(&self, run: &str, step: usize) -> Run {
        for later in step + 1..10 {
            fs::remove_dir_all(self.path(format!("{run}/checkpoints/step-{later}"))).ok();
        }
        self.run(&["train", "--resume", run]).exits(0, &[&format!("resuming after step {step}")]);
        self.finished(run)
    }
}

#[test]
fn supervised_steps_lower_the_loss_and_eval_finds_the_same() {
    let scratch = workspace(7, 4);
    let settings = format!("{SFT} epochs=2 data.test=[test.jsonl,train.jsonl] save.best=true");
    let summary = scratch.try_train("run", &settings).exits(0, &["step 6/6: loss"]).stdout;
    let run = scratch.finished("run");
    assert_eq!(run.metric("examples"), [3.0, 3.0, 1.0, 3.0, 3.0, 1.0]);
    assert!(run.rollouts.is_empty());
    let [before, after] = numbers(&run.evaluations, "eval_loss")[..] else { panic!("{:?}", run.evaluations) };
    assert!(after < before - 0.5, "{before} {after}");
    assert!(summary.contains(&format!("Test loss:     {before:.3} before, {after:.3} after")), "{summary}");
    assert!(summary.contains("(step 6: loss") && !summary.contains("accuracy"), "{summary}");

    let report = &scratch.run(&["eval", "run", "--json"]).ok().lines()[0];
    assert_eq!((&report["loss"], &report["count"]), (&json!(after), &json!(11)));
    assert_eq!(report["sets"], run.evaluations[1]["eval_sets"]);
}

#[test]
fn a_check_adds_accuracy_and_a_recipes_kl_term_is_left_behind() {
    let scratch = workspace(6, 3);
    scratch.write("rl.yaml", "algorithm.kl_coef: 0.5");
    let settings =
        "--config rl.yaml algorithm=sft reward=exact data.test=test.jsonl steps=40 optimizer.lr=1e-2";
    let run = scratch.train("run", settings);
    assert_eq!(numbers(&run.evaluations, "eval_accuracy"), [0.0, 1.0]);
    assert!(run.steps[0].get("kl").is_none());
}

#[test]
fn a_supervised_run_resumes_to_the_byte_unless_its_examples_have_changed() {
    let scratch = workspace(7, 4);
    let whole = scratch
        .train("run", &format!("{SFT} steps=4 data.test=test.jsonl save.every=1 save.keep=9 lora.rank=2"));
    let resumed = scratch.resumed_after("run", 2);
    assert!(resumed.weights == whole.weights && comparable(&resumed) == comparable(&whole));
    scratch.write("train.jsonl", r#"{"question": "1+1?", "answer": 2}"#);
    scratch.run(&["train", "--resume", "run", "steps=5"]).refused(&["the examples have changed"]);
}

#[test]
fn a_runs_own_rollouts_are_learnt_above_a_reward() {
    let scratch = workspace(6, 0);
    let first = scratch.train("first", "");
    let good = Vec::from_iter(first.rollouts.iter().filter(|line| line["reward"].as_f64() >= Some(1.0)));
    assert!(!good.is_empty() && good.len() < first.rollouts.len());

    let settings = format!("{SFT} data.train=first/rollouts.jsonl rollout.prompts=99 steps=1");
    scratch.try_train("second", &settings).refused(&["sft.min_reward"]);
    let skipped = format!("skipped {} rows with less than sft.min_reward", first.rollouts.len() - good.len());
    scratch.try_train("second", &format!("{settings} sft.min_reward=1")).exits(0, &[&skipped]);
    let logp = scratch.logprobs(&model("qwen2"), "", &good);
    let logp = Vec::from_iter(logp.iter().flat_map(|row| row.as_array().unwrap()).filter_map(Value::as_f64));
    let loss = scratch.finished("second").metric("loss")[0];
    assert!((loss + logp.iter().sum::<f64>() / logp.len() as f64).abs() < 1e-6);

    scratch.write(
        "other.jsonl",
        r#"{"prompt_ids": [1], "completion_ids": [2], "context": "Hello", "reward": 1}"#,
    );
    let foreign = format!("{settings} sft.min_reward=1 data.train=other.jsonl");
    scratch.try_train("third", &foreign).refused(&["other.jsonl, line 1", "another tokenizer"]);
}

#[test]
fn a_warm_start_is_a_supervised_run_from_whose_model_rl_starts_afresh() {
    let scratch = workspace(7, 4);
    let both = format!("{WARM} precision=f32 data.test=test.jsonl");
    let summary = scratch.try_train("both", &both).exits(0, &["step 2/4: loss", "step 3/4: reward"]).stdout;
    assert!(summary.contains("after the warm start"), "{summary}");
    let run = scratch.finished("both");
    assert_eq!(column(&run.evaluations, "step"), [0, 2, 4]);
    // The reference is the warmed model.
    assert_eq!(run.steps[2]["kl"], 0.0);
    assert!(run.steps[3]["kl"].as_f64() > Some(0.0));
    let state: Value = serde_json::from_slice(&scratch.read("both/checkpoints/step-4/state.json")).unwrap();
    assert_eq!(state["updates"], 2);

    let alone =
        scratch.train("alone", &format!("{SFT} precision=f32 optimizer.lr=1e-2 optimizer.schedule=linear"));
    assert_eq!(comparable(&alone), comparable(&run)[..2]);
    let first_batch = run.rollouts_of(3);
    assert_eq!(
        scratch.logprobs("alone/model", "precision=f32", &first_batch),
        column(first_batch, "logprobs")
    );
}

#[test]
fn a_warm_start_resumes_to_the_byte_from_any_step() {
    for settings in ["data.test=test.jsonl", "lora.rank=2 sync.interval=2 sync.offset=1"] {
        let scratch = workspace(7, 4);
        let whole = scratch.train("run", &format!("{WARM} steps=3 {settings}"));
        for step in [4, 3, 2, 1] {
            let resumed = scratch.resumed_after("run", step);
            assert_eq!(comparable(&resumed), comparable(&whole), "{settings}, after step {step}");
            assert!(resumed.weights == whole.weights && resumed.rollouts == whole.rollouts);
        }
    }
}

#[test]
fn a_warm_start_never_sees_held_out_rows_and_may_have_data_of_its_own() {
    let scratch = workspace(12, 0);
    let rows = scratch.lines("train.jsonl").into_iter().rev();
    scratch.write(
        "copy.jsonl",
        rows.map(|row| format!("{}\n", json!({"prompt": row["question"], "completion": "2"})))
            .collect::<String>(),
    );
    for data in ["", "warm_start.data=copy.jsonl"] {
        let settings = format!("warm_start.steps=1 data.holdout=0.25 {data} --preview");
        scratch.try_train("run", &settings).exits(0, &["warm start: 9 examples", "training data: 9 tasks"]);
    }
    let turns = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]);
    scratch.write("chats.jsonl", format!("{}\n", json!({"messages": turns})).repeat(4));
    let run = scratch.train("run", "warm_start.data=chats.jsonl data.prompt=question data.answer=parity");
    assert_eq!(column(&run.steps, "examples"), [json!(3), json!(1), Value::Null, Value::Null]);
}

#[test]
fn a_base_model_learns_to_stop_where_its_template_ends_a_turn() {
    let scratch = workspace(3, 0);
    scratch.write("turns.jinja", "{% for message in messages %}{{ message.content }}<|turn|>{% endfor %}");
    let settings =
        format!("{SFT} data.chat=true chat_template=turns.jinja steps=40 optimizer.lr=1e-2 save.every=40");
    scratch.try_train("run", &settings).exits(0, &["ends a reply with <|turn|>"]);
    let reply_of = |model| {
        scratch.pipe(&["generate", model, "rollout.temperature=0"], r#"{"prompt": "1+1?"}"#).ok().lines()
    };
    let reply = &reply_of("model=run/model")[0];
    assert_eq!((&reply["text"], &reply["finish"]), (&json!("1"), &json!("stop")));

    scratch
        .run(&["train", "--from", "run", "algorithm=grpo", "reward=exact", "steps=1", "output=branch"])
        .ok();
    assert_eq!(reply_of("model=branch/model")[0]["finish"], "stop");
}

#[test]
fn settings_that_would_have_no_effect_are_refused() {
    let scratch = workspace(3, 0);
    scratch.try_train("run", "algorithm=sft warm_start.steps=1").refused(&["warm_start=null"]);
    scratch.try_train("run", "sft.loss_on=all").refused(&["algorithm=sft"]);
    scratch.try_train("run", "reward=null").refused(&["reward=number", "algorithm=sft"]);
    scratch.write("test.jsonl", r#"{"question": "Why?"}"#);
    scratch
        .try_train("run", &format!("{SFT} data.test=test.jsonl"))
        .refused(&["no replies to measure the loss on"]);
}

#[test]
fn a_run_with_no_signal_suggests_a_warm_start() {
    workspace(3, 0).try_train("run", "reward=exact").exits(0, &["no learning signal", "warm_start.steps"]);
}
