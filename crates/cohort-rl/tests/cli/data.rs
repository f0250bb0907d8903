//! Data as people write it, and rows that cannot be used.

use std::process::Command;

use serde_json::{Value, json};

use crate::runs::{assert_close, column, numbers, workspace};
use crate::support::{Scratch, model};

fn write_rows(scratch: &Scratch, name: &str, rows: impl IntoIterator<Item = Value>) {
    scratch.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
}

/// `sums/` has 2 rows in each split, and `products/` has 3.
fn two_sets() -> Scratch {
    let scratch = Scratch::new();
    for (name, rows) in [("sums", 2), ("products", 3)] {
        for split in ["train", "test"] {
            let row = |i| json!({"question": format!("{name} {i}"), "answer": i});
            write_rows(&scratch, &format!("{name}/{split}.jsonl"), (0..rows).map(row));
        }
    }
    scratch
}

#[test]
fn lists_are_trained_on_together_and_tested_by_name() {
    let scratch = two_sets();
    let lists = "data.train=[sums/train.jsonl,products] data.test=[sums/test.jsonl,products/test.jsonl]";
    let settings = format!("{lists} eval.metric=number rollout.prompts=5 steps=1");
    let output = scratch.try_train_with("run", &settings, &[scratch.reward_for("products")]);
    let output = output.exits(0, &["training data: 5 tasks (sums 2, products 3)", "  sums: reward 0.000"]);
    assert!(output.stdout.contains("  products: 1.000 before, 1.000 after"), "{}", output.stdout);
    let run = scratch.finished("run");
    assert_eq!(run.groups_of(1).len(), 5);
    let last = &run.evaluations[1];
    let figures = ["/eval_reward", "/eval_count", "/eval_sets/sums/count", "/eval_sets/products/reward"];
    assert_close(&figures.map(|name| last.pointer(name).unwrap().as_f64().unwrap()), &[0.6, 5.0, 2.0, 1.0]);
    let sets = column(&scratch.lines("run/evaluations.jsonl")[..5], "set");
    assert_eq!(sets, ["sums", "sums", "products", "products", "products"]);
    assert!(
        String::from_utf8_lossy(&scratch.read("run/tensorboard/events.out.tfevents.cohort"))
            .contains("eval_sets/sums/reward")
    );

    // The run's config.yaml has full paths, and they give the same names.
    assert_eq!(scratch.run(&["eval", "run", "--json"]).ok().lines()[0]["sets"], last["eval_sets"]);
    let text = scratch.run(&["eval", "run", "eval.limit=1"]).ok().stdout;
    assert!(text.contains("by test set\n  products      1 task"), "{text}");
    scratch.run(&["train", "--resume", "run", "steps=2"]).exits(0, &["  products: reward 1.000"]);

    let [listed, single] = ["[sums]", "sums"]
        .map(|sums| scratch.run(&["eval", "run", &format!("data.test={sums}")]).ok().stdout);
    assert!(listed == single && !single.contains("sums"), "{listed}");
    scratch.write("blank.csv", "question,answer\na,\n");
    scratch.run(&["eval", "run", "data.test=[sums,blank.csv]"]).refused(&["no row of blank"]);
}

#[test]
fn choice_knows_as_many_letters_as_there_are_options() {
    let scratch = Scratch::new();
    let options = Vec::from_iter((0..10).map(|n| format!("n{n}")));
    write_rows(&scratch, "train.jsonl", [json!({"question": "Last?", "options": options, "answer": "n9"})]);
    let output = scratch.try_train("run", "reward=choice --preview").exits(0, &["first 10 letters"]);
    assert!(output.stdout.contains("(J) n9\nAnswer: J"), "{}", output.stdout);
}

#[test]
fn rewards_are_told_how_far_the_run_is_wherever_they_are_called() {
    let scratch = workspace(7, 1);
    // Gives 100 times the steps that are done, plus the run's length.
    let script = r#"while read -r line; do
        steps=${line##*'"steps":'}; done=${line##*'"steps_done":'}
        echo $((100 * ${done%%[!0-9]*} + ${steps%%[!0-9]*}))
    done"#;
    scratch.write("told.sh", script);
    let reward = ["reward={command: [sh, told.sh]}"];
    let preview = scratch.try_train_with("run", "epochs=2 --preview", &reward).ok().stdout;
    assert!(preview.contains("reward: 6\n"), "{preview}");

    scratch.try_train_with("run", "epochs=1 data.test=test.jsonl eval.every=2", &reward).ok();
    assert_eq!(numbers(&scratch.finished("run").evaluations, "eval_reward"), [3.0, 203.0, 303.0]);
    let told = |words: &[&str]| {
        scratch.run(&[&["eval", "run", "--json"], words].concat()).ok().lines()[0]["reward"].clone()
    };
    assert_eq!(told(&[]), 303.0);
    assert_eq!(told(&[&format!("model={}", model("qwen2")), "steps=9"]), 9.0);
}

#[test]
fn data_that_does_not_fit_the_budget_is_named() {
    let scratch = Scratch::new();
    let notes = "x".repeat(1 << 20);
    write_rows(&scratch, "train.jsonl", (0..30).map(|i| json!({"question": i, "notes": notes})));
    let refusal = scratch.try_train("run", "memory=220MB").refused(&["the data takes 0.04 GB", "data.limit"]);
    scratch.try_train("few", "memory=220MB data.limit=3 steps=1").ok();
    let least = refusal.stderr.split('`').find(|word| word.starts_with("memory=")).unwrap();
    scratch.try_train("run", &format!("{least} steps=1")).exits(0, &["0.04 GB for the data"]);
}

/// The run was stored, after one of its five steps, by the last version that had no `Reading`.
#[test]
fn a_run_whose_tasks_would_now_be_read_differently_goes_on_as_it_began() {
    let scratch = Scratch::new();
    let stored = format!("{}/tests/cli/data/first-reading/.", env!("CARGO_MANIFEST_DIR"));
    let copy = Command::new("cp").args(["-R", &stored, &model("qwen2")]).arg(scratch.path("")).status();
    assert!(copy.unwrap().success());
    let resume = |steps| scratch.run(&["train", "--resume", "run", steps]);
    resume("steps=3").exits(0, &["note: an earlier version", "8 tasks", "resuming after step 1"]);

    let table = String::from_utf8(scratch.read("train.csv")).unwrap();
    scratch.write("train.csv", table.replace("quince", "medlar"));
    resume("steps=5").refused(&["data.train have changed"]);
    scratch.write("train.csv", table);

    resume("steps=5").exits(0, &["resuming after step 3"]);
    let mut rollouts = scratch.lines("run/rollouts.jsonl");
    rollouts.retain(|line| line["sample"] == 0);
    // As that version went on itself.
    assert_eq!(column(&rollouts, "task"), [0, 7, 9, 5, 4, 8, 3, 1, 4, 0]);
    assert_eq!(rollouts[9]["context"], "Fruit?");

    let held_out = |run| scratch.run(&["eval", run, "data.holdout=0.5"]).ok().stderr;
    assert!(held_out("run").contains("earlier version"));

    let anew = scratch.run(&["train", "run/config.yaml", "output=anew", "steps=1"]);
    anew.exits(0, &["12 tasks", "options are shown", "list of one", "no answer are kept", "double quote"]);
    let resumed = scratch.run(&["train", "--resume", "anew", "steps=2"]).exits(0, &["12 tasks"]);
    assert!(!(resumed.stderr + &held_out("anew")).contains("earlier version"));
}
