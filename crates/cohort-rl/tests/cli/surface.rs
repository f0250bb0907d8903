//! The names that users' programs depend on. None may ever leave `surface.txt`; a new one is added there on purpose.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::runs::workspace;
use crate::support::{cohort, model};

fn first_words(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| line.split_whitespace().next())
}

fn commands_and_flags() -> Vec<String> {
    let help = cohort(&["--help"]).ok().stdout;
    let commands = help.split("\n\n").find_map(|part| part.strip_prefix("Commands:")).unwrap();
    let with_flags = |command: &str| {
        let help = cohort(&["help", command]).ok().stdout;
        let options = help.lines().filter(|line| line.trim_start().starts_with('-'));
        let flags = options.filter_map(|line| line.split_whitespace().find(|word| word.starts_with("--")));
        Vec::from_iter(flags.map(|flag| format!("command {command}: {flag}")))
    };
    first_words(commands).filter(|&command| command != "help").flat_map(with_flags).collect()
}

fn built_ins() -> Vec<String> {
    let mut names = Vec::new();
    for listing in ["algorithms", "recipes"] {
        names.extend(first_words(&cohort(&[listing]).ok().stdout).map(|name| format!("{listing}: {name}")));
    }
    let refusal = cohort(&["train", "quickstart", "reward=unheard_of", "--dry-run"]).refused(&[]).stderr;
    let rewards = refusal.split_once("built-in rewards are").unwrap().1.split('`').skip(1).step_by(2);
    names.extend(rewards.map(|name| format!("rewards: {name}")));
    names
}

fn settings() -> Vec<String> {
    let yaml = cohort(&["train", "agent_quickstart", "--dry-run"]).ok().stdout;
    let settings: Value = serde_saphyr::from_str(&yaml).unwrap();
    let sections = settings.as_object().unwrap().iter().filter(|(_, value)| value.is_object());
    let nested = sections.flat_map(|(name, section)| fields(&format!("settings of {name}"), section));
    nested.chain(fields("settings", &settings)).collect()
}

fn fields(of: &str, object: &Value) -> Vec<String> {
    object.as_object().unwrap().keys().map(|key| format!("{of}: {key}")).collect()
}

fn outputs() -> Vec<String> {
    let scratch = workspace(4, 4);
    let mut names = Vec::new();
    scratch.train(
        "run",
        "steps=1 data.test=[test.jsonl,train.jsonl] eval.samples=2 eval.by=answer eval.metric=number save.every=1",
    );
    let with_experts = scratch.train("experts", &format!("steps=1 model={}", model("granitemoe")));
    names.extend(fields("metrics.jsonl", &with_experts.steps[0]));
    for entry in scratch.path("run").read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".jsonl") {
            names.extend(scratch.lines(&format!("run/{name}")).iter().flat_map(|line| fields(&name, line)));
        }
        names.extend(Some(format!("run folder: {name}")).filter(|_| !name.starts_with('.')));
    }
    let teacher = format!("algorithm=distill teacher={}", model("qwen2"));
    for (run, settings) in [("supervised", "algorithm=sft"), ("distilled", &teacher)] {
        scratch.train(run, &format!("steps=1 data.test=test.jsonl {settings}"));
        let metrics = scratch.lines(&format!("{run}/metrics.jsonl"));
        names.extend(metrics.iter().flat_map(|line| fields("metrics.jsonl", line)));
        names.extend(fields("output of eval", &scratch.run(&["eval", run, "--json"]).ok().lines()[0]));
    }
    names.extend(fields("output of train", &scratch.try_train("told", "steps=1 --json").ok().lines()[0]));
    let model = format!("model={}", model("qwen2"));
    for (command, input) in [
        (&["generate", &model, "rollout.max_tokens=2"][..], r#"{"prompt": "1"}"#),
        (&["score", &model], r#"{"prompt_ids": [1], "completion_ids": [2]}"#),
        (&["verify"], r#"{"gold": "1", "completion": "1", "kind": "number"}"#),
        (&["loss"], r#"{"settings": {}, "rows": [{"prompt": 0, "rewards": [0], "logp": [-1]}]}"#),
        (&["eval", "run", "--json"], ""),
    ] {
        let line = &scratch.pipe(command, input).ok().lines()[0];
        names.extend(fields(&format!("output of {}", command[0]), line));
    }
    names
}

/// The package's exports, and the public members of its classes. Those of the configs are TRL's.
fn python() -> Vec<String> {
    let source = |file: &str| {
        std::fs::read_to_string(format!("{}/../../python/cohort/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    let mut names = Vec::new();
    for (module, file) in [("cohort", "__init__.py"), ("cohort.trl", "trl/__init__.py")] {
        let source = source(file);
        let exports = source.split_once("__all__").unwrap().1.split('"').skip(1).step_by(2);
        names.extend(exports.map(|name| format!("Python, {module}: {name}")));
    }
    for (class, file) in [("Run", "_run.py"), ("Trainer", "trl/_trainer.py")] {
        let source = source(file);
        let body = source.split_once(&format!("\nclass {class}:")).unwrap().1.split("\n\n\n").next().unwrap();
        let members = body.lines().filter_map(|line| line.strip_prefix("    def ")?.split('(').next());
        let public = members.filter(|name| !name.starts_with('_'));
        names.extend(public.map(|name| format!("Python, {class}: {name}")));
    }
    names
}

#[test]
fn the_public_names_are_those_on_record() {
    let found =
        BTreeSet::from_iter([commands_and_flags(), built_ins(), settings(), outputs(), python()].concat());
    let on_record = |line: &str| {
        let (kind, names) = line.split_once(": ").unwrap();
        Vec::from_iter(names.split(' ').map(|name| format!("{kind}: {name}")))
    };
    let recorded = BTreeSet::from_iter(include_str!("surface.txt").lines().flat_map(on_record));
    let lost = Vec::from_iter(recorded.difference(&found));
    let new = Vec::from_iter(found.difference(&recorded));
    assert!(lost.is_empty(), "programs depend on these, so they must keep working: {lost:#?}");
    assert!(new.is_empty(), "add these to surface.txt, if they are to be kept for good: {new:#?}");
}
