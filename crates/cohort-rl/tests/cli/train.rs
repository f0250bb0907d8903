//! `cohort train`: that it learns, repeats, and leaves a true record.

use serde_json::Value;

use crate::runs::{assert_close, column, mean, numbers, workspace};
use crate::support::model;

#[test]
fn training_raises_the_reward_and_says_how_to_try_the_model() {
    let scratch = workspace(12, 20);
    let settings = "steps=12 optimizer.lr=1e-2 rollout.group_size=8 data.test=test.jsonl eval.temperature=1";
    let output = scratch.try_train("my run's", settings).ok();
    let run = scratch.finished("my run's");
    let rewards = numbers(&run.evaluations, "eval_reward");
    assert!(rewards[1] > rewards[0] + 0.3, "{rewards:?}");
    assert!(output.stdout.contains(&format!("{:.3} before, {:.3} after", rewards[0], rewards[1])));
    assert!(output.stderr.contains("step 12/12: reward") && !output.stderr.contains('\x1b'));

    let binary = std::path::Path::new(env!("CARGO_BIN_EXE_cohort")).parent().unwrap();
    let mut shell = std::process::Command::new("/bin/sh");
    shell
        .args(["-c", output.stdout.lines().last().unwrap()])
        .current_dir(scratch.path(""))
        .env("PATH", binary);
    assert!(crate::support::Output::of(&mut shell, b"").ok().lines()[0]["text"].is_string());
}

#[test]
fn the_metrics_and_advantages_follow_from_the_rollouts() {
    let run = workspace(7, 0).train("run", "rollout.prompts=7 rollout.group_size=5");
    for (step, metrics) in (1..).zip(&run.steps) {
        let rows = run.rollouts_of(step);
        let groups = run.groups_of(step);
        assert_eq!(groups.iter().map(Vec::len).collect::<Vec<_>>(), [5; 7]);
        let mut flat = 0.0;
        for group in groups {
            let rewards = numbers(group.iter().copied(), "reward");
            let centred: Vec<f64> = rewards.iter().map(|reward| reward - mean(&rewards)).collect();
            let std = (centred.iter().map(|c| c * c).sum::<f64>() / 4.0).sqrt();
            let expected: Vec<f64> = centred.iter().map(|c| c / (std + 1e-4)).collect();
            assert_close(&numbers(group, "advantage"), &expected);
            flat += f64::from(std == 0.0);
        }
        let share = |holds: fn(&Value) -> bool| rows.iter().filter(|row| holds(row)).count() as f64 / 35.0;
        let early = share(|row| row["text"].as_str().unwrap().contains(|c| ('a'..='h').contains(&c)));
        let capital = share(|row| row["text"].as_str().unwrap().contains(|c: char| c.is_ascii_uppercase()));
        let tokens = rows.iter().map(|row| row["completion_ids"].as_array().unwrap().len()).sum::<usize>();
        for (name, expected) in [
            ("/step", step as f64),
            ("/reward", early + 0.5 * capital),
            ("/rewards/capital", capital),
            ("/no_signal_share", flat / 7.0),
            ("/trained_share", share(|row| row["advantage"] != 0.0)),
            ("/truncated_share", share(|row| row["finish"] == "length")),
            ("/completion_tokens", tokens as f64),
        ] {
            assert_close(&[metrics.pointer(name).unwrap().as_f64().unwrap()], &[expected]);
        }
    }
}

#[test]
fn sampler_and_trainer_agree_exactly_and_nothing_is_clipped() {
    let scratch = workspace(6, 0);
    for (family, precision) in [("llama", "bf16"), ("qwen2", "f32"), ("qwen2", "bf16"), ("qwen3", "bf16")] {
        let settings = format!(
            "precision={precision} data.chat=true rollout.temperature=0.7 rollout.top_p=0.9 rollout.top_k=200 \
             algorithm.clip_low=1e-9 algorithm.clip_high=1e-9"
        );
        let name = format!("{family}-{precision}");
        scratch.try_train_with(&name, &settings, &[&format!("model={}", model(family))]).ok();
        let run = scratch.finished(&name);
        assert_eq!((run.metric("logprob_gap"), run.metric("clipped_share")), (vec![0.0; 2], vec![0.0; 2]));
        assert!(run.metric("grad_norm").iter().all(|&norm| norm > 0.0));
    }
}

#[test]
fn less_memory_splits_a_batch_and_keeps_its_gradient_under_every_aggregation() {
    let scratch = workspace(7, 0);
    for aggregate in ["seq_mean", "token_mean", "fixed_len"] {
        let train = |name: &str, memory: &str| {
            let name = format!("{aggregate}-{name}");
            let batch = "rollout.prompts=7 rollout.group_size=5 rollout.max_tokens=30 reward=length";
            let settings = format!("{batch} precision=f32 steps=1 algorithm.aggregate={aggregate} {memory}");
            let run = scratch.train(&name, &format!("{settings} algorithm.entropy_coef=0.01"));
            let plan = scratch.lines(&format!("{name}/plan.json")).remove(0);
            let ways =
                (run.metric("completion_tokens")[0] / plan["micro_batch_tokens"].as_f64().unwrap()).ceil();
            (run.metric("grad_norm")[0], ways, plan)
        };
        let (whole, ways, plan) = train("whole", "");
        assert_eq!(ways, 1.0);
        let parts = ["weight_bytes", "gradient_bytes", "optimizer_bytes", "other_bytes"];
        let fixed: u64 = parts.iter().map(|part| plan[part].as_u64().unwrap()).sum();
        for (fewest, workspace_bytes) in [(3.0, 2_700_000), (7.0, 1_350_000)] {
            let (norm, ways, plan) =
                train(&fewest.to_string(), &format!("memory={}B", fixed + workspace_bytes));
            assert!(ways >= fewest, "nothing to compare with: {plan}");
            assert!((norm / whole - 1.0).abs() < 1e-5, "{aggregate}, {ways} ways: {norm} is not {whole}");
        }
    }
}

/// Without a baseline, the only gradient is that of the completions that are the end token alone.
#[test]
fn every_end_token_is_trained_on_also_when_it_is_the_pad_token() {
    let scratch = workspace(3, 0);
    let pad = 288;
    let end_of_turn = 290;
    for end in [pad, end_of_turn] {
        let reward = scratch.reward_for(&format!("\"completion_ids\":[{end}]"));
        let settings = "algorithm=reinforce algorithm.baseline=none steps=1 rollout.group_size=400 \
                        rollout.max_tokens=1 rollout.temperature=5";
        scratch.try_train_with(&format!("run{end}"), settings, &[reward]).ok();
        let run = scratch.finished(&format!("run{end}"));
        let ended = Vec::from_iter(run.rollouts.iter().filter(|row| row["advantage"] != 0.0));
        assert!(!ended.is_empty() && ended.iter().all(|row| row["finish"] == "stop"), "{end}");
        let [before, after] = [model("qwen2"), format!("run{end}/model")].map(|folder| {
            scratch.logprobs(&folder, "", &ended).iter().map(|logp| logp[0].as_f64().unwrap()).sum::<f64>()
        });
        assert!(after > before, "{end}: {before} before, {after} after");
    }
}

#[test]
fn a_step_leads_with_reward_and_accuracy_and_never_shows_the_loss() {
    let scratch = workspace(6, 4);
    let output = scratch.try_train("run", "eval.metric=number data.test=test.jsonl").ok();
    let run = scratch.finished("run");
    for (step, (reward, accuracy)) in (1..).zip(run.metric("reward").into_iter().zip(run.metric("accuracy")))
    {
        let lead = format!("step {step}/2: reward {reward:.3}, accuracy {:.1}%", 100.0 * accuracy);
        assert!(output.stderr.lines().any(|line| line.starts_with(&lead)), "{}", output.stderr);
    }
    assert_close(&run.metric("loss"), &[0.0; 2]);
    let shown = output.stderr + &output.stdout;
    assert!(!shown.split(|c: char| !c.is_alphabetic()).any(|word| word == "loss"), "{shown}");
}

#[test]
fn a_run_repeats_to_the_byte_from_its_config_and_on_more_threads() {
    let scratch = workspace(6, 0);
    let first = scratch.train("first", "");
    scratch.run(&["train", "first/config.yaml", "output=again", "threads=2"]).ok();
    let again = scratch.finished("again");
    assert!(first.weights == again.weights && first.rollouts == again.rollouts);
    assert_eq!(scratch.read("first/plan.json"), scratch.read("again/plan.json"));
    assert!(first.weights != scratch.train("other", "seed=1").weights);
}

#[test]
fn evaluating_does_not_change_the_training() {
    let scratch = workspace(6, 40);
    let evaluated = scratch.train("evaluated", "data.test=test.jsonl eval.every=1 eval.temperature=1");
    assert_eq!(evaluated.rollouts_of(1), scratch.train("plain", "").rollouts_of(1));
    assert_eq!(numbers(&evaluated.evaluations, "step"), [0.0, 1.0, 2.0]);
}

#[test]
fn each_epoch_has_every_task_once_and_may_end_in_a_short_batch() {
    let scratch = workspace(7, 0);
    let tasks = |name: &str, settings: &str| -> Vec<Vec<u64>> {
        let run = scratch.train(name, &format!("rollout.group_size=2 {settings}"));
        let task = |group: &Vec<&Value>| group[0]["task"].as_u64().unwrap();
        (1..=run.steps.len()).map(|step| run.groups_of(step).iter().map(task).collect()).collect()
    };
    let ordered = tasks("ordered", "epochs=1.5 data.shuffle=false");
    assert_eq!(ordered, [vec![0, 1, 2], vec![3, 4, 5], vec![6], vec![0, 1, 2], vec![3, 4, 5]]);

    let mut shuffled = tasks("shuffled", "epochs=2").concat();
    assert_ne!(shuffled[..7], shuffled[7..]);
    shuffled.chunks_mut(7).for_each(<[_]>::sort);
    assert_eq!(shuffled, (0..7).chain(0..7).collect::<Vec<_>>());
}

#[test]
fn the_learning_rate_warms_up_and_decays() {
    let scratch = workspace(6, 0);
    let rates = |name: &str, warmup: &str| {
        let settings =
            format!("steps=5 optimizer.lr=0.4 optimizer.schedule={name} optimizer.warmup={warmup}");
        scratch.train(name, &format!("{settings} rollout.prompts=1 rollout.max_tokens=2")).metric("lr")
    };
    assert_close(&rates("constant", "4"), &[0.1, 0.2, 0.3, 0.4, 0.4]);
    assert_close(&rates("linear", "0"), &[0.4, 0.32, 0.24, 0.16, 0.08]);
    assert_close(&rates("cosine", "0.4"), &[0.2, 0.4, 0.4, 0.3, 0.1]);
}

#[test]
fn rollouts_can_be_thinned_or_turned_off() {
    let scratch = workspace(6, 0);
    assert_eq!(column(&scratch.train("thin", "steps=3 save.rollouts=2").rollouts, "step"), [2; 12]);
    scratch.train("off", "save.rollouts=0");
    assert!(!scratch.path("off/rollouts.jsonl").exists());
}

#[test]
fn long_prompts_are_skipped_and_counted() {
    let scratch = workspace(12, 0);
    let output =
        scratch.try_train("run", "epochs=1 rollout.max_prompt_tokens=4").exits(0, &["10 tasks", "2 "]);
    assert!(output.stderr.contains("skipped"), "{}", output.stderr);
    assert!(numbers(&scratch.finished("run").rollouts, "task").iter().all(|&task| task < 10.0));
}

#[test]
fn a_preview_shows_the_first_steps_samples_and_writes_nothing() {
    let scratch = workspace(3, 0);
    let settings = "data.chat=true data.shuffle=false eval.metric=number";
    let shown = scratch.try_train("run", &format!("{settings} --preview")).ok().stdout;
    assert!(!scratch.path("run").exists());
    assert!(shown.contains("| <|turn|>user\n  | 0+1?") && shown.contains("extracted"), "{shown}");
    assert!(!shown.contains(|c: char| c.is_control() && !"\n\t".contains(c)));
    let rewards = |line: &str| line.strip_prefix("  reward: ")?.parse().ok();
    let rewards: Vec<f64> = shown.lines().filter_map(rewards).collect();
    assert_eq!(rewards, numbers(scratch.train("run", settings).groups_of(1).remove(0), "reward"));
}
