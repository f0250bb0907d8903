//! A run that cannot be learning says so.

use crate::runs::{numbers, workspace};
use crate::support::{Output, Scratch};

const EARLY: &str = "{use: regex, pattern: '[a-h]', name: early}";
/// A random model never writes the answer, and its replies differ in length.
const ALL_WRONG: &str = "reward=[exact,length] rollout.max_tokens=60 rollout.group_size=8 rollout.retries=0";

fn warnings(output: &Output) -> Vec<&str> {
    output.stderr.lines().filter(|line| line.starts_with("warning: the reward `")).collect()
}

/// With answers that no reply of a random model is.
fn hard_tasks() -> Scratch {
    let scratch = workspace(0, 0);
    scratch.write("train.jsonl", "{\"question\": \"Who?\", \"answer\": \"Rumpelstiltskin\"}\n".repeat(6));
    scratch
}

#[test]
fn each_reward_that_never_varies_is_named_once() {
    let scratch = workspace(6, 0);
    scratch.reward_for("\"parity\":1");
    scratch.write("silent.sh", "while read -r _; do echo null; done");
    let rewards = format!(
        "reward=[{EARLY}, {{use: regex, pattern: '^', name: always}}, {{command: [sh, reward.sh], name: parity}}, \
         {{command: [sh, silent.sh]}}, {{use: regex, pattern: '^', name: logged, weight: 0}}]"
    );
    let output = scratch.try_train_with("run", "steps=7", &[&rewards]).ok();
    let expected =
        [("`always`", "every completion 1"), ("`parity`", "of one prompt"), ("`silent`", "no opinion")];
    let found = warnings(&output);
    assert_eq!(found.len(), expected.len(), "{found:?}");
    for (warning, (name, symptom)) in found.iter().zip(expected) {
        assert!(
            warning.contains(name) && warning.contains("5 steps") && warning.contains(symptom),
            "{warning}"
        );
    }
    assert!(warnings(&scratch.run(&["train", "--resume", "run", "steps=14"]).ok()).is_empty());
}

#[test]
fn without_a_baseline_a_reward_of_the_prompt_alone_does_teach() {
    let scratch = workspace(6, 0);
    let reward = scratch.reward_for("\"parity\":1");
    assert!(warnings(&scratch.try_train_with("run", "algorithm=raft", &[reward]).ok()).is_empty());
}

#[test]
fn shaping_that_alone_separates_wrong_answers_is_named() {
    let scratch = hard_tasks();
    let warning = ["100.0% of the learning signal", "every answer is wrong", "only shaping (`length`)"];
    scratch.try_train("reward", ALL_WRONG).exits(0, &warning);
    let overlong = format!("{ALL_WRONG} reward=exact algorithm.overlong_max=60 algorithm.overlong_window=60");
    scratch.try_train("penalty", &overlong).exits(0, &["every answer is wrong", "a penalty"]);
    let unchecked = scratch.try_train("unchecked", &format!("{ALL_WRONG} reward=length")).ok();
    assert!(!unchecked.stderr.contains("every answer is wrong"));
}

#[test]
fn mixed_groups_go_by_the_answer_check() {
    let scratch = hard_tasks();
    for preset in ["dapo", "reinforce_rej"] {
        let output = scratch.try_train(preset, &format!("{ALL_WRONG} algorithm={preset}"));
        output.exits(0, &["note: algorithm.select=mixed_groups", "all right or all wrong, and"]);
        let advantages = numbers(&scratch.finished(preset).rollouts, "advantage");
        assert_eq!(advantages, [0.0; 48]);
    }
    let logged_only = "reward=[{use: exact, weight: 0}, length]";
    let output =
        scratch.try_train_with("length", &format!("{ALL_WRONG} algorithm=dapo"), &[logged_only]).ok();
    assert!(
        !output.stderr.contains("note: algorithm") && scratch.finished("length").metric("grad_norm")[0] > 0.0
    );
}

#[test]
fn rewards_and_the_metric_know_how_far_the_run_is_in_every_evaluation() {
    let scratch = workspace(7, 2);
    // 0.03 after 3 steps, and 0.00006 more in a run of 6.
    let fields = r#"done=${line##*\"steps_done\":}; all=${line##*\"steps\":}"#;
    let reply = r#"echo "0.0${done%%[!0-9]*}00${all%%[!0-9]*}""#;
    scratch.write("clock.sh", format!("while read -r line; do {fields}; {reply}; done"));
    let clocks = ["reward={command: [sh, clock.sh]}", "eval.metric={command: [sh, clock.sh]}"];
    let read = |name: &str| {
        let run = scratch.finished(name);
        let times =
            |field| numbers(&run.evaluations, field).iter().map(|x| (x * 1e5).round()).collect::<Vec<_>>();
        assert_eq!(times("eval_reward"), times("eval_accuracy"));
        times("eval_reward")
    };
    for (name, length) in [("steps", "steps=3"), ("epochs", "epochs=1 sync.offset=2")] {
        scratch.try_train_with(name, &format!("data.test=test.jsonl eval.every=2 {length}"), &clocks).ok();
        assert_eq!(read(name), [3.0, 2003.0, 3003.0]);
    }

    // The evaluation after step 2 is the first thing that the resumed run does.
    let settings = "data.test=test.jsonl epochs=1 sync.offset=2 save.every=2";
    scratch.try_train_with("resumed", settings, &clocks).ok();
    std::fs::remove_dir_all(scratch.path("resumed/checkpoints/step-3")).unwrap();
    scratch.run(&["train", "--resume", "resumed", "eval.every=2"]).exits(0, &["resuming after step 2"]);
    assert_eq!(read("resumed"), [3.0, 2003.0, 3003.0]);
}
