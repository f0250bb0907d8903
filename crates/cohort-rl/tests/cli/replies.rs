//! A reply is read once, into thinking, answer and tool calls.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::parrot::Parrot;
use crate::support::{Output, Scratch};

const OPENING: &str = "<think>\n";

/// A folder with `parrot` as the model `m`, and one task whose answer is 42.
pub fn stage(parrot: &Parrot) -> Scratch {
    let scratch = Scratch::new();
    parrot.write(&scratch, "m");
    scratch.write("task.jsonl", r#"{"question": "6 * 7?", "answer": "42"}"#);
    scratch
}

/// One step of 16 samples, into the folder `run`.
pub fn train(scratch: &Scratch, settings: &[&str]) -> Output {
    let usual = "train model=m data.train=task.jsonl reward=number steps=1 rollout.prompts=1 rollout.group_size=16 \
                 rollout.max_tokens=8 threads=1 output=run";
    let key = |word: &str| word.split('=').next().map(str::to_owned);
    let usual = usual.split_whitespace().filter(|word| settings.iter().all(|own| key(own) != key(word)));
    scratch.run(&Vec::from_iter(usual.chain(settings.iter().copied())))
}

/// What each reward gave each different reply.
fn rewards_by_text(scratch: &Scratch) -> BTreeMap<String, Value> {
    let rows = scratch.lines("run/rollouts.jsonl");
    rows.iter().map(|row| (row["text"].as_str().unwrap().to_owned(), row["rewards"].clone())).collect()
}

#[test]
fn a_reply_earns_the_same_whether_the_model_or_its_template_opened_the_think_block() {
    let replies = [
        ("six sevens</think>\n<answer>42</answer>", [1.0, 1.0, 1.0, 1.0, 0.0]),
        ("perhaps \\boxed{42}, or <answer>42</answer>", [0.0; 5]),
        ("<answer>42</answer></think>\\boxed{41}", [0.0, 0.0, 0.0, 0.0, 1.0]),
    ];
    let names = ["number", "exact", "think_answer", "cppo_format", "boxed"];
    for (by_template, by_model) in [(OPENING, ""), ("", OPENING)] {
        let texts = replies.map(|(text, _)| format!("{by_model}{text}"));
        let scratch = stage(&Parrot::saying(&texts.each_ref().map(String::as_str)).opening(by_template));
        let output = train(&scratch, &[&format!("reward=[{}]", names.join(","))]).ok();
        assert_eq!(output.stderr.contains("note: the prompt opens a think block"), by_model.is_empty());
        let found = rewards_by_text(&scratch);
        for (text, (_, expected)) in texts.iter().zip(replies) {
            assert_eq!(json!(names.map(|name| &found[text][name])), json!(expected), "{text}");
        }
    }
}

#[test]
fn tags_that_are_special_tokens_still_mark_the_thinking() {
    let parrot = Parrot::default()
        .or_pieces(&["<think>", "It is 41.", "</think>", "<answer>", "42", "</answer>"])
        .special(&["<think>", "</think>", "<answer>", "</answer>"]);
    let scratch = stage(&parrot);
    train(&scratch, &["reward=[number,think_answer]"]).exits(0, &["note: tags such as <think> stay"]);
    let text = "<think>It is 41.</think><answer>42</answer>";
    assert_eq!(rewards_by_text(&scratch)[text], json!({"number": 1.0, "think_answer": 1.0}));
}

#[test]
fn a_chain_quotes_an_answer_apart_from_its_thinking() {
    let scratch = stage(&Parrot::saying(&["Not 41.</think>\n42"]).opening(OPENING));
    let roles = "workflow.roles=[{name: a, prompt: '{{ prompt }}'}, {name: b, prompt: '({{ a }})({{ a_thinking }})'}]";
    train(&scratch, &[roles]).exits(0, &["note: {{ ROLE }} quotes"]);
    let second = &scratch.lines("run/rollouts.jsonl")[1];
    assert!(second["context"].as_str().unwrap().contains("(42)(Not 41.)"), "{second}");
}

#[test]
fn a_gold_answer_that_no_reply_can_match_is_refused() {
    for (reward, gold) in [
        ("math", json!({"goal": 12, "pieces": [3, 4]})),
        ("choice", json!("{'a': 1}")),
        ("mc_grpo_gsm8k_eval", json!("\\pi")),
        ("exact", json!("<think>a</think>b")),
    ] {
        let scratch = stage(&Parrot::saying(&["12"]));
        scratch.write("task.jsonl", json!({"question": "Make 12.", "answer": gold}).to_string());
        train(&scratch, &[&format!("reward={reward}")]).refused(&[reward, "cannot check"]);
    }
}

#[test]
fn the_total_is_the_weighted_sum_of_the_rewards() {
    let scratch = stage(&Parrot::saying(&["\\boxed{42}", "\\boxed{41}", "42"]));
    train(&scratch, &["reward=[number, {use: boxed, weight: 0.25}]"]).ok();
    let rows = scratch.lines("run/rollouts.jsonl");
    let totals =
        BTreeMap::from_iter(rows.iter().map(|row| (row["text"].as_str().unwrap(), row["reward"].as_f64())));
    assert_eq!(json!(totals), json!({"\\boxed{42}": 1.25, "\\boxed{41}": 0.25, "42": 1.0}));
}
