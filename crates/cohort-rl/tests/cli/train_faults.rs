//! Runs that are refused, cannot learn, or are stopped.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::runs::{assert_close, column, mean, numbers, train_args, workspace};
use crate::support::{Scratch, model};

/// Copies a tiny model to `copy/`, and changes one of its files.
fn altered_model(scratch: &Scratch, file: &str, change: impl Fn(Vec<u8>) -> Vec<u8>) {
    for entry in std::fs::read_dir(model("qwen2")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let bytes = std::fs::read(entry.path()).unwrap();
        scratch.write(&format!("copy/{name}"), if name == file { change(bytes) } else { bytes });
    }
}

#[test]
fn bad_input_is_refused_before_the_weights_load_and_leaves_no_folder() {
    let scratch = workspace(6, 4);
    altered_model(&scratch, "model.safetensors", |bytes| bytes[..bytes.len() / 2].to_vec());
    scratch.try_train("run", "model=copy").refused(&["model.safetensors", "truncated"]);
    // Only loading finds that a tensor is missing.
    altered_model(&scratch, "model.safetensors", |mut bytes| {
        let name = bytes.windows(9).position(|word| word == b"down_proj").unwrap();
        bytes[name] = b'g';
        bytes
    });
    scratch.write("broken.jsonl", "{\"question\": \"1?\"}\n{\"question\": \n");
    scratch.write("odd.jsonl", "{\"colour\": \"red\", \"size\": \"4\"}\n");
    for (settings, words) in [
        ("", &["down_proj", "is missing"][..]),
        ("optimizer.lrr=1", &["optimizer.lr"]),
        ("rollout.top_p=2", &["rollout.top_p"]),
        ("algorithm=grpoo", &["grpo"]),
        ("model=./absent", &["absent"]),
        ("memory=10KB", &["memory"]),
        ("rollout.max_tokens=2048", &["rollout.max_tokens", "context of 2048"]),
        ("rollout.max_prompt_tokens=1", &["max_prompt_tokens"]),
        ("data.train=absent.jsonl", &["absent.jsonl"]),
        ("data.train=broken.jsonl", &["broken.jsonl", "line 2"]),
        ("data.test=odd.jsonl", &["colour", "size"]),
        ("data.test=test.jsonl eval.by=subject", &["eval.by=subject", "parity"]),
        ("reward=./absent.sh", &["absent.sh"]),
        ("output=train.jsonl", &["train.jsonl", "`output`"]),
    ] {
        scratch.try_train("run", &format!("model=copy {settings}")).refused(words);
        assert!(!scratch.path("run").exists(), "{settings}");
    }
}

#[test]
fn a_model_that_is_not_implemented_is_refused() {
    let scratch = workspace(6, 0);
    for (from, to) in [("\"qwen2\"", "\"mamba\""), ("\"silu\"", "\"gelu\"")] {
        altered_model(&scratch, "config.json", |bytes| {
            str::from_utf8(&bytes).unwrap().replace(from, to).into()
        });
        scratch.try_train("run", "model=copy").refused(&[to.trim_matches('"')]);
    }
}

#[test]
fn a_run_is_never_overwritten_but_may_share_a_folder_with_other_files() {
    let scratch = workspace(6, 0);
    scratch.write("run/notes.txt", "mine");
    let first = scratch.train("run", "");
    scratch.try_train("run", "seed=1").refused(&["already holds a run", "`output`"]);
    let after = scratch.finished("run");
    assert!(first.weights == after.weights && first.steps == after.steps);
    assert_eq!(scratch.read("run/notes.txt"), b"mine");
}

#[test]
fn a_gradient_that_is_not_finite_never_reaches_the_weights_and_soon_stops_the_run() {
    let scratch = workspace(6, 0);
    let huge = "reward={use: regex, pattern: '[a-h]', weight: 1e100}";
    let output = scratch.try_train_with("run", "algorithm=reinforce steps=9", &[huge]);
    output.exits(1, &["step 1: the gradient is not finite", "3 updates in a row", "saved in run/model"]);
    let run = scratch.finished("run");
    assert_eq!((run.metric("skipped_updates"), &run.steps[0]["grad_norm"]), (vec![1.0; 3], &Value::Null));
    assert!(run.weights == scratch.train("unchanged", "optimizer.lr=0").weights);
}

#[test]
fn a_run_that_cannot_learn_says_why() {
    let scratch = workspace(6, 0);
    let constant = "reward={use: regex, pattern: '^', weight: 0.35}";
    scratch.try_train_with("flat", "rollout.group_size=8", &[constant]).exits(0, &["the same reward, 0.35"]);
    let flat = scratch.finished("flat");
    assert_eq!((flat.metric("grad_norm"), flat.metric("trained_share")), (vec![0.0; 2], vec![0.0; 2]));
    assert_eq!(flat.metric("updates"), [1.0; 2]);

    scratch.try_train("greedy", "rollout.temperature=0").exits(0, &["no learning signal", "Greedy"]);
    scratch.try_train("cut", "rollout.max_tokens=1 rollout.top_k=3").exits(0, &["truncated", "max_tokens=1"]);
    scratch.try_train("cold", "rollout.temperature=1e-4").exits(0, &["entropy has collapsed"]);
    let healthy =
        scratch.try_train("healthy", "rollout.max_tokens=60 rollout.group_size=8 steps=1 reward=length");
    assert!(!healthy.ok().stderr.contains("warning"));
}

#[test]
fn a_reward_of_the_prompt_alone_teaches_nothing_and_is_named() {
    let scratch = workspace(6, 0);
    let reward = scratch.reward_for("\"parity\":1");
    scratch.try_train_with("run", "", &[reward]).exits(0, &["teach nothing", "depend on the prompt alone"]);
    assert!(scratch.finished("run").weights == scratch.train("unchanged", "optimizer.lr=0").weights);
}

#[test]
fn a_commands_null_nan_and_infinities_are_never_read_as_zero() {
    let scratch = workspace(3, 0);
    let replies = "1 null 2 NaN inf -Infinity 1e999 6";
    scratch
        .write("r.sh", format!("while :; do for r in {replies}; do read -r _ || exit; echo $r; done; done"));
    let settings = "algorithm=reinforce rollout.group_size=8 steps=1";
    scratch
        .try_train_with("run", settings, &["reward={command: [sh, r.sh]}"])
        .exits(0, &["reward 3.000, 15 unscored"]);
    let run = scratch.finished("run");
    assert_close(&numbers(&run.rollouts, "advantage"), &[-2.0, 0.0, -1.0, 0.0, 0.0, 0.0, 0.0, 3.0].repeat(3));
    assert_eq!((run.metric("unscored_rows"), run.metric("reward")), (vec![15.0], vec![3.0]));
}

#[test]
#[ignore = "needs Python"]
fn failed_rows_are_left_out_of_their_groups_and_counted() {
    let scratch = workspace(3, 0);
    let source = "def score(completions, answer, **_):\n    \
                  return [float('nan') if i % 4 < (0, 1, 3)[int(a)] else i % 4 for i, a in enumerate(answer)]\n";
    scratch.write("r.py", source);
    let settings = "algorithm=reinforce data.shuffle=false steps=1";
    scratch
        .try_train_with("run", settings, &["reward=[r.py:score, {use: regex, pattern: '^'}]"])
        .exits(0, &["score"]);
    let run = scratch.finished("run");
    let expected = [-1.5, -0.5, 0.5, 1.5, 0.0, -1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0];
    assert_close(&numbers(&run.rollouts, "advantage"), &expected);
    assert_eq!(column(&run.rollouts, "reward").iter().filter(|reward| reward.is_null()).count(), 4);
    assert_eq!(run.metric("unscored_rows"), [4.0]);
    assert_close(&run.metric("reward"), &[mean(&[1.0, 2.0, 3.0, 4.0, 2.0, 3.0, 4.0, 4.0])]);
}

#[test]
#[ignore = "needs Python"]
fn a_reward_that_keeps_failing_stops_the_run_with_its_work_saved() {
    let scratch = workspace(6, 0);
    scratch.write("r.py", "def score(completions, **_):\n    raise KeyError('gone')\n");
    let output = scratch.try_train("run", "reward=r.py:score steps=50");
    assert!(output.status != Some(0) && output.stderr.contains("KeyError: 'gone'"), "{}", output.stderr);
    let run = scratch.finished("run");
    assert!(run.steps.len() < 10 && run.rollouts.iter().all(|row| row["reward"].is_null()));
}

/// A run that ends only if it is stopped, which it also is when a test fails.
struct Endless(Child);

impl Drop for Endless {
    fn drop(&mut self) {
        self.0.kill().ok();
    }
}

#[test]
fn ctrl_c_saves_the_model_of_the_last_step() {
    let scratch = workspace(6, 0);
    let mut command = scratch.command(&[]);
    let mut run =
        Endless(command.args(train_args("run", "steps=100000")).stderr(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(run.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    lines.find(|line| line.starts_with("step 2/")).unwrap();
    // Twice, as `timeout` sends it. The run may be over by the second.
    let kill = format!("kill -INT {0} && (kill -INT {0} || true)", run.0.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(lines.filter(|line| line.contains("the model is saved in run/model")).count(), 1);
    assert_eq!(run.0.wait().unwrap().code(), Some(130));

    let stopped = scratch.finished("run");
    assert!(stopped.weights == scratch.train("whole", &format!("steps={}", stopped.steps.len())).weights);
}
