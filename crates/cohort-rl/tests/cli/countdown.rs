//! The laboratory: a built-in model, puzzles and check, with no hub and no Python.

use crate::support::{Scratch, cohort};

#[test]
fn the_two_recipes_train_from_random_weights_without_a_download() {
    let scratch = Scratch::new();
    let small = ["data.limit=8", "rollout.prompts=2", "steps=2"];
    scratch.run(&["train", "countdown"]).refused(&["runs/countdown_base"]);
    scratch.run(&[&["train", "countdown_base"], &small[..]].concat()).ok();
    let rl = ["train", "countdown", "rollout.max_tokens=4", "output=rl"];
    scratch.run(&[&rl[..], &small].concat()).ok();

    let metrics = scratch.lines("rl/metrics.jsonl");
    assert_eq!(metrics.last().unwrap()["eval_count"], 8);
    // A run that is stored must find the same puzzles again.
    let sample = &scratch.lines("rl/rollouts.jsonl")[0];
    assert_eq!(sample["answer"], "4 * 5 = 20 , 20 / 4 = 5 , 5 - 4 = 1 , 1 * 6 = 6");

    let generate =
        |prompt| scratch.pipe(&["generate", "rl"], serde_json::json!({"prompt": prompt}).to_string());
    assert_eq!(
        generate("make 9 from 5 8 8 6 2 :").ok().lines()[0]["prompt_ids"].as_array().unwrap().len(),
        9
    );
    generate("What is 7 + 8?").refused(&[]);
}

#[test]
fn a_built_in_name_that_stands_for_no_weights_or_puzzles_is_refused() {
    cohort(&["train", "countdown", "model=builtin:countdown"]).refused(&["init=random"]);
    cohort(&["train", "countdown_base", "model=builtin:tiny"]).refused(&["builtin:countdown"]);
    cohort(&["train", "countdown_base", "data.train=builtin:countdown7"]).refused(&["builtin:countdown6"]);
}
