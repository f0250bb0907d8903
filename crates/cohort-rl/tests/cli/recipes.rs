//! The built-in recipes.

use crate::dry_run::dry_run;
use crate::support::{Scratch, cohort, model};

fn names() -> Vec<String> {
    let list = cohort(&["recipes"]).ok().stdout;
    list.lines().map(|line| line.split_whitespace().next().unwrap().to_owned()).collect()
}

#[test]
fn every_recipe_file_is_listed_and_in_the_manual() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/recipes")).unwrap();
    let mut files: Vec<_> = folder.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    let mut listed: Vec<_> = names().iter().map(|name| format!("{name}.yaml")).collect();
    files.sort();
    listed.sort();
    assert_eq!(listed, files);
    for name in names() {
        assert!(include_str!("../../../../docs/recipes.md").contains(&format!("| `{name}` |")), "{name}");
    }
}

#[test]
fn a_printed_recipe_is_that_recipe_and_draws_no_warning() {
    for name in names() {
        let scratch = Scratch::new();
        scratch.write(&format!("{name}.yaml"), cohort(&["recipes", &name]).ok().stdout);
        let built_in = dry_run(&name);
        let is_expected = |line: &str| match name.as_str() {
            // The published run has this trap, and the recipe follows it.
            "alfworld" => line.contains("invalid_penalty=0.1 is scaled up"),
            "quickstart" => line.starts_with("note: earlier versions") || line.contains(", formerly "),
            _ => false,
        };
        assert!(built_in.stderr.lines().all(is_expected), "{name}: {}", built_in.stderr);
        assert_eq!(scratch.dry_run(&format!("{name}.yaml")).settings, built_in.settings, "{name}");
    }
    cohort(&["recipes", "gsm8"]).refused(&["did you mean gsm8k?"]);
}

#[test]
fn recipes_that_extend_another_keep_only_what_they_share() {
    dry_run("cppo-math").has(
        "algorithm.select=prune algorithm.allocation=true algorithm.baseline=mean algorithm.correction=none
         algorithm.kl_coef=0.04 optimizer.passes=2 optimizer.lr=1e-6 rollout.max_tokens=1024 eval.metric=math",
    );
    dry_run("reinforce-rej-math")
        .has("algorithm.reward_scale=2 algorithm.adv_min=null algorithm.entropy_coef=0.001");
}

#[test]
fn every_recipe_trains_offline_on_a_local_model_and_file() {
    let model = format!("model={}", model("llama"));
    let small = ["rollout.prompts=2", "rollout.max_tokens=4", "rollout.max_prompt_tokens=null", "steps=2"];
    // ALFWorld needs Python, and its games. Countdown's recipes have a test of their own.
    for name in names().into_iter().filter(|name| name != "alfworld" && !name.starts_with("countdown")) {
        let scratch = Scratch::new();
        let answer = match name.as_str() {
            "extraction" => "{}",
            _ if name.ends_with("amc12") => "B",
            _ => "2",
        };
        let rows = (0..20).map(|n| {
            format!("{{\"question\": \"{n} - {}\", \"answer\": \"{answer}\", \"seed\": {n}}}\n", n - 2)
        });
        scratch.write("rows.jsonl", rows.collect::<String>());
        // The tiny model's context has no room for the prompts.
        let task = [
            "train",
            &name,
            &model,
            "data.train=rows.jsonl",
            "system_prompt=Go.",
            "eval.limit=2",
            "output=run",
        ];
        scratch.run(&[&task[..], &small].concat()).ok();
        let steps = scratch.lines("run/metrics.jsonl").into_iter().filter(|line| line["groups"].is_number());
        assert_eq!(steps.count(), 2, "{name}");
    }
}
