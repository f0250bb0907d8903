//! `cohort eval`, and evaluation during training.

use serde_json::Value;

use crate::runs::{assert_close, mean, numbers, workspace};
use crate::support::{Output, Scratch, model};

fn eval(scratch: &Scratch, settings: &str) -> Output {
    let model = format!("model={}", model("qwen2"));
    let usual = ["eval", &model, "data.chat=false", "rollout.max_tokens=24", "threads=1"];
    scratch.run(&usual.into_iter().chain(settings.split_whitespace()).collect::<Vec<_>>())
}

#[test]
fn the_figures_follow_from_the_samples() {
    let scratch = workspace(0, 30);
    let settings = "data.train=absent.jsonl data.test=test.jsonl reward=number eval.samples=6 eval.by=parity";
    // A random model is right only where the gold answer is one that it happens to give.
    eval(&scratch, &format!("{settings} eval.results=guesses.jsonl")).ok();
    let rigged = |(mut row, guesses): (Value, &[Value])| {
        let guess = guesses.iter().find_map(|guess| guess["extracted"].as_str()?.parse::<u8>().ok());
        row["answer"] = guess.unwrap_or(0).into();
        format!("{row}\n")
    };
    let rows = scratch.lines("test.jsonl").into_iter();
    scratch.write(
        "test.jsonl",
        rows.zip(scratch.lines("guesses.jsonl").chunks(6)).map(rigged).collect::<String>(),
    );

    let report = eval(&scratch, &format!("{settings} eval.results=out.jsonl --json")).ok().lines().remove(0);
    let samples = scratch.lines("out.jsonl");
    let correct = |task: &[Value]| task.iter().filter(|sample| sample["correct"] == true).count() as f64;
    let correct: Vec<f64> = samples.chunks(6).map(correct).collect();
    let over_tasks = |figure: fn(f64) -> f64| mean(&correct.iter().copied().map(figure).collect::<Vec<_>>());
    let accuracy = over_tasks(|correct| correct / 6.0);
    assert!(accuracy > 0.05 && accuracy < 0.95, "{accuracy}");
    for (name, expected) in [
        ("/count", 30.0),
        ("/accuracy", accuracy),
        ("/reward", accuracy),
        ("/pass_at/1", accuracy),
        ("/pass_at/2", over_tasks(|correct| 1.0 - (6.0 - correct) * (5.0 - correct) / 30.0)),
        ("/pass_at/6", over_tasks(|correct| correct.min(1.0))),
        ("/by/1/count", 15.0),
        ("/by/0/accuracy", correct.iter().step_by(2).sum::<f64>() / 90.0),
    ] {
        assert_close(&[report.pointer(name).unwrap().as_f64().unwrap()], &[expected]);
    }
    let text = eval(&scratch, settings).ok().stdout;
    let headline = format!("{:.1}% (95% interval", 100.0 * accuracy);
    for words in [&headline, "pass@4", "majority", "by parity", "15 tasks"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn accuracy_is_null_without_a_check() {
    let report =
        eval(&workspace(0, 5), "data.test=test.jsonl reward=length eval.limit=3 --json").ok().lines();
    assert!(report[0]["accuracy"].is_null() && report[0]["reward"].is_number() && report[0]["count"] == 3);
}

#[test]
fn a_run_is_evaluated_as_it_evaluated_itself_and_keeps_its_best_model() {
    let scratch = workspace(30, 0);
    let settings = "data.holdout=0.5 eval.every=4 eval.samples=4 save.best=true steps=12 optimizer.lr=2e-2";
    // The rewards teach what the first metric counts, and what the second forbids.
    for (name, pattern, improves) in [("rising", "[a-h]", true), ("falling", "^[^a-h]*$", false)] {
        let metric = format!("eval.metric={{use: regex, pattern: '{pattern}'}}");
        scratch.try_train_with(name, settings, &[&metric]).ok();
        let run = scratch.finished(name);
        let history = numbers(&run.evaluations, "eval_accuracy");
        assert_eq!(history[3] > history[0], improves, "{history:?}");
        let accuracy = |args: &[&str]| numbers(&scratch.run(args).ok().lines(), "accuracy")[0];
        assert_eq!(accuracy(&["eval", name, "--json"]), history[3]);
        let best = accuracy(&["eval", name, &format!("model={name}/best"), "--json"]);
        assert_eq!(best, history.into_iter().fold(0.0, f64::max));

        let tested = numbers(&scratch.lines(&format!("{name}/evaluations.jsonl")), "task");
        assert_eq!(tested.len(), 4 * 15 * 4);
        assert!(numbers(&run.rollouts, "task").iter().all(|task| !tested.contains(task)));
    }
}

#[test]
fn it_needs_test_data_and_overwrites_nothing() {
    let scratch = workspace(3, 3);
    eval(&scratch, "reward=number data.train=train.jsonl").refused(&["data.test"]);
    eval(&scratch, "reward=number data.test=test.jsonl eval.results=train.jsonl")
        .refused(&["eval.results", "new file"]);
    assert_eq!(scratch.lines("train.jsonl").len(), 3);
}
