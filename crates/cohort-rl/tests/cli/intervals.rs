//! When a run evaluates and saves, and what it says at its end.

use serde_json::json;

use crate::dry_run::{dry_run, refused};
use crate::runs::{numbers, workspace};
use crate::support::Scratch;

/// The steps of the evaluations of `run`, and of its checkpoints.
fn milestones(scratch: &Scratch, run: &str) -> [Vec<usize>; 2] {
    let evaluated = numbers(&scratch.finished(run).evaluations, "step").into_iter().map(|step| step as usize);
    let names =
        scratch.path(run).join("checkpoints").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut saved =
        Vec::from_iter(names.filter_map(|name| name.to_str()?.strip_prefix("step-")?.parse().ok()));
    saved.sort_unstable();
    [evaluated.collect(), saved]
}

const BY_EPOCH: &str = "data.test=test.jsonl eval.every=epoch save.every=epoch save.keep=9";

/// Seven rows make epochs of three steps.
#[test]
fn an_epoch_ends_with_the_step_that_learns_its_last_rows() {
    let scratch = workspace(7, 1);
    for (run, settings) in [
        ("plain", "epochs=2.3"),
        ("ahead", "steps=7 sync.interval=2 sync.offset=2"),
        ("examples", "steps=7 algorithm=sft"),
    ] {
        scratch.train(run, &format!("{BY_EPOCH} {settings}"));
        assert_eq!(milestones(&scratch, run), [vec![0, 3, 6, 7], vec![3, 6, 7]], "{settings}");
    }
}

#[test]
fn a_resumed_run_knows_where_its_epochs_end() {
    let scratch = workspace(7, 1);
    scratch.train("run", &format!("{BY_EPOCH} steps=2"));
    scratch.run(&["train", "--resume", "run", "steps=4"]).ok();
    assert_eq!(milestones(&scratch, "run"), [vec![0, 2, 3, 4], vec![2, 3, 4]]);
}

#[test]
fn a_fraction_of_the_run_is_rounded_up_to_steps() {
    let scratch = workspace(7, 1);
    scratch.train("run", "steps=5 data.test=test.jsonl eval.every=0.3 save.every=0.5");
    assert_eq!(milestones(&scratch, "run"), [vec![0, 2, 4, 5], vec![3, 5]]);
}

#[test]
fn trls_strategies_are_intervals() {
    dry_run("quickstart --eval_strategy epoch --eval_steps 5 --save_strategy epoch --save_steps 5")
        .has("eval.every=epoch save.every=epoch");
    dry_run("quickstart --eval_steps 0.25 --save_steps 0.5 --num_iterations 2")
        .has("eval.every=0.25 save.every=0.5");
    for setting in ["eval.every=0", "eval.every=1.5", "save.every=often", "save.every=-1"] {
        refused(&format!("quickstart {setting}"), &[setting, "or epoch"]);
    }
}

#[test]
fn json_prints_the_outcome_and_nothing_else() {
    let scratch = workspace(4, 3);
    let tested =
        scratch.try_train("run", "--json data.test=test.jsonl eval.metric=number lora.rank=2 save.best=true");
    let lines = tested.ok().lines();
    let last = scratch.finished("run").evaluations.pop().unwrap();
    let expected = json!({
        "folder": "run", "steps": 2, "accuracy": last["eval_accuracy"], "reward": last["eval_reward"], "loss": null,
        "model": "run/model", "adapter": "run/adapter", "best": "run/best",
    });
    assert_eq!(lines, [expected]);
    let untested = scratch.try_train("bare", "--json").ok().lines().remove(0);
    assert!(
        ["accuracy", "reward", "adapter", "best"].iter().all(|name| untested[name].is_null()),
        "{untested}"
    );
    scratch.try_train("other", "--json --dry-run").refused(&["--json", "--dry-run"]);
}
