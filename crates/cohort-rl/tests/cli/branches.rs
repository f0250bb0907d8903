//! `--from`: a new run that begins at another's checkpoint.

use std::fs;

use crate::runs::{Run, column, workspace};
use crate::supervised::comparable;
use crate::support::{Output, Scratch, model};

const KEEPING: &str = "steps=4 save.every=1 save.keep=9";

impl Scratch {
    fn try_branch(&self, step: usize, settings: &str) -> Output {
        let command = format!("train --from run/checkpoints/step-{step} output=branch {settings}");
        self.run(&Vec::from_iter(command.split_whitespace()))
    }

    #[track_caller]
    fn branch(&self, step: usize, settings: &str) -> Run {
        fs::remove_dir_all(self.path("branch")).ok();
        self.try_branch(step, settings).exits(0, &["branching off"]);
        self.finished("branch")
    }
}

fn tasks_of(run: &Run, step: usize) -> Vec<serde_json::Value> {
    column(run.groups_of(step).into_iter().map(|group| group[0]), "task")
}

#[test]
fn with_the_same_settings_a_branch_is_the_rest_of_its_run() {
    for settings in [
        "algorithm.kl_coef=0.1 optimizer.schedule=cosine",
        "algorithm=sft lora.rank=2",
        "warm_start.steps=1 algorithm.kl_coef=0.1",
        "warm_start.steps=3 algorithm.kl_coef=0.1",
    ] {
        let scratch = workspace(7, 0);
        let run = scratch.train("run", &format!("{KEEPING} {settings}"));
        let branch = scratch.branch(2, "");
        assert_eq!(comparable(&branch), comparable(&run)[2..], "{settings}");
        assert!(branch.weights == run.weights, "{settings}");
    }
}

#[test]
fn under_other_settings_it_keeps_its_place_in_the_data_and_then_needs_its_parent_no_more() {
    let scratch = workspace(20, 3);
    let run = scratch.train("run", &format!("{KEEPING} sync.offset=1"));
    let branch = scratch
        .branch(2, "rollout.prompts=6 algorithm=dr_grpo optimizer.lr=1e-4 sync=null data.test=test.jsonl");
    assert_eq!(tasks_of(&branch, 3), [tasks_of(&run, 3), tasks_of(&run, 4)].concat());
    assert_eq!((branch.metric("step"), branch.metric("lr")), (vec![3.0, 4.0], vec![1e-4; 2]));
    assert_eq!(column(&branch.evaluations, "step"), [2, 4]);

    fs::remove_dir_all(scratch.path("run")).unwrap();
    assert!(scratch.resumed_after("branch", 3).weights == branch.weights);
}

#[test]
fn a_recipe_takes_the_place_of_the_runs_settings_but_not_of_its_model() {
    let scratch = workspace(7, 5);
    scratch.train("run", &format!("{KEEPING} algorithm=sft lora.rank=2"));
    let recipe = "{data: {train: test.jsonl, chat: false}, reward: length, steps: 1, rollout: {max_tokens: 4}, \
                  algorithm.kl_coef: 0.1}";
    scratch.write("rl.yaml", recipe);
    let branch = scratch.branch(4, "rl.yaml");
    assert_eq!(
        (branch.metric("step"), branch.metric("rows"), branch.metric("kl")),
        (vec![5.0], vec![40.0], vec![0.0])
    );
}

#[test]
fn from_examples_to_rl_a_default_rate_is_that_of_rl_and_no_warm_start_comes_late() {
    let scratch = workspace(7, 0);
    scratch.train("run", &format!("{KEEPING} algorithm=sft optimizer.lr=null"));
    assert_eq!(scratch.branch(2, "").metric("lr"), [2e-5; 2]);
    assert_eq!(scratch.branch(2, "algorithm=grpo steps=2").metric("lr"), [1e-6; 2]);
    let late = scratch.run(&["train", "--from", "branch", "warm_start.steps=5", "steps=3", "output=late"]);
    late.exits(0, &["takes no warm start", "step 5/5: reward"]);
    fs::remove_dir_all(scratch.path("branch")).unwrap();
    scratch.try_branch(2, "algorithm=grpo warm_start.steps=5").refused(&["warm_start=null"]);
}

#[test]
fn what_a_checkpoint_cannot_go_on_with_is_refused() {
    let scratch = workspace(7, 5);
    scratch.train("run", KEEPING);
    scratch.try_branch(4, "").refused(&["leaves it none to take", "raise `steps`"]);
    scratch.try_branch(2, "lora.rank=2").refused(&["`lora` settings", "model=run/checkpoints/step-2"]);
    scratch
        .try_branch(2, &format!("model={}", model("qwen3")))
        .refused(&["not those that the run started from"]);
    scratch.try_branch(7, "").refused(&["run/checkpoints/step-7"]);
    scratch.write("run/checkpoints/step-3/adam_mean.safetensors", "");
    scratch.try_branch(3, "").refused(&["damaged"]);
    assert!(!scratch.path("branch").exists());
    scratch.try_branch(2, "data.train=test.jsonl").exits(0, &["starts at its beginning"]);
}
