//! The loop on several ranks, which are threads here. Calls that do not match would fail or hang.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use cohort_ops::Ranks;
use cohort_tasks::RewardSpec;
use serde_json::Value;
use tempfile::TempDir;

use super::{resolve_resuming, train};
use crate::ranks::Team;
use crate::settings::{Arguments, Purpose};
use crate::support::console::fall_silent;
use crate::support::jsonl::log_lines;

const USUAL: &str = "data.train=builtin:arithmetic data.chat=false data.limit=30 rollout.prompts=3 \
                     rollout.group_size=4 rollout.max_tokens=4 optimizer.lr=1e-3 precision=f32 device=cpu \
                     threads=1 memory=1GB";
const SAMPLES_PER_STEP: usize = 12;

/// Chance decides it for a random model. `in_second_step` happens once, while the second batch is scored.
fn reward(in_second_step: impl Fn() + Send + Sync + 'static) -> RewardSpec {
    let scored = AtomicUsize::new(0);
    RewardSpec::native("early", move |_, completion| {
        if scored.fetch_add(1, Ordering::SeqCst) == SAMPLES_PER_STEP {
            in_second_step();
        }
        Some(f64::from(completion.contains(|c| ('a'..='h').contains(&c))))
    })
}

/// Starts or resumes `run`, and gives the number of its steps or its error, on which all ranks must agree.
fn on_ranks(count: usize, run: &Path, settings: &str, reward: RewardSpec) -> Result<usize, String> {
    fall_silent();
    let model = format!("model={}/../../fixtures/models/qwen2", env!("CARGO_MANIFEST_DIR"));
    let words = format!("{USUAL} {settings}").split_whitespace().map(str::to_owned).chain([model]).collect();
    let resolved = resolve_resuming(&Arguments::of(words), run, Purpose::TrainWithOwnReward).unwrap();
    let rewards = [reward];
    let member = |ranks: Ranks| {
        fall_silent();
        let team = Team { local: ranks.own, neighbours: count, ranks };
        let finished = team.settle(train(&resolved, true, &rewards, &team));
        finished.map(|finished| finished.outcome.steps).map_err(|error| error.to_string())
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter(Ranks::of_threads(count).into_iter().map(|own| scope.spawn(|| member(own))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    results.dedup();
    assert_eq!(results.len(), 1, "{results:?}");
    results.remove(0)
}

fn column(log: &Path, name: &str) -> Vec<Value> {
    log_lines(log).map(|line| line[name].clone()).collect()
}

#[test]
fn ranks_sample_learn_and_resume_as_one_does() {
    let stale = "lora.rank=2 sync.interval=2 sync.offset=1 optimizer.minibatch_rows=8 save.every=1";
    let tested =
        "algorithm.kl_coef=0.1 data.test=builtin:arithmetic eval.limit=3 eval.every=2 save.best=true";
    for settings in [stale, tested] {
        let folder = TempDir::new().unwrap();
        let alone = folder.path().join("alone");
        let together = folder.path().join("together");
        for (count, run, steps) in [(1, &alone, 2), (1, &alone, 3), (2, &together, 2), (3, &together, 3)] {
            assert_eq!(on_ranks(count, run, &format!("{settings} steps={steps}"), reward(|| ())), Ok(steps));
        }
        for name in ["completion_ids", "advantage"] {
            let [expected, found] = [&alone, &together].map(|run| column(&run.join("rollouts.jsonl"), name));
            assert!(expected.len() == 3 * SAMPLES_PER_STEP && found == expected, "{settings}: {name}");
        }
        let [expected, found] =
            [&alone, &together].map(|run| column(&run.join("metrics.jsonl"), "grad_norm"));
        for (expected, found) in expected.iter().zip(&found).filter_map(|(a, b)| a.as_f64().zip(b.as_f64())) {
            assert!(expected > 0.0 && (found - expected).abs() < 1e-4 * expected, "{found} {expected}");
        }
    }
}

#[test]
fn ranks_share_a_warm_start_and_a_teacher_as_one_has_them() {
    let teacher = format!("teacher={}/../../fixtures/models/qwen3", env!("CARGO_MANIFEST_DIR"));
    let settings = format!(
        "warm_start.steps=2 algorithm.kl_coef=0.1 algorithm.teacher_coef=0.5 {teacher} data.test=builtin:arithmetic \
         eval.limit=3 save.every=1"
    );
    let folder = TempDir::new().unwrap();
    let alone = folder.path().join("alone");
    let together = folder.path().join("together");
    for (count, run, steps) in [(1, &alone, 1), (1, &alone, 2), (2, &together, 1), (4, &together, 2)] {
        assert_eq!(on_ranks(count, run, &format!("{settings} steps={steps}"), reward(|| ())), Ok(2 + steps));
    }
    for name in ["loss", "grad_norm", "kl", "teacher_kl", "eval_teacher_kl"] {
        let [expected, found] = [&alone, &together].map(|run| {
            Vec::from_iter(column(&run.join("metrics.jsonl"), name).iter().filter_map(Value::as_f64))
        });
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-3 * a.abs();
        assert!(expected.len() >= 2 && found.len() == expected.len(), "{name}");
        assert!(expected.iter().zip(&found).all(is_close), "{name}: {found:?} {expected:?}");
    }
}

#[test]
fn a_log_that_fails_on_the_leader_stops_all_ranks_with_the_step_saved() {
    let folder = TempDir::new().unwrap();
    let run = folder.path().join("run");
    let log = run.join("rollouts.jsonl");
    let block = move || fs::remove_file(&log).and_then(|()| fs::create_dir(&log)).unwrap();
    assert!(on_ranks(2, &run, "steps=4", reward(block)).unwrap_err().contains("rollouts.jsonl"));
    assert!(run.join("checkpoints/step-2").exists() && run.join("model/model.safetensors").exists());
}

#[test]
fn all_ranks_give_their_shards_to_a_rescue() {
    let folder = TempDir::new().unwrap();
    let run = folder.path().join("run");
    let lost = run.clone();
    let error = on_ranks(3, &run, "steps=4", reward(move || fs::remove_dir_all(&lost).unwrap())).unwrap_err();
    assert!(error.contains("moved or removed"), "{error}");

    let left: Vec<PathBuf> = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(left.len() == 1 && left[0] != run, "{left:?}");
    assert_eq!(on_ranks(3, &left[0], "steps=4", reward(|| ())), Ok(4));
    assert_eq!(on_ranks(3, &run, "steps=4", reward(|| ())), Ok(4));
    let [rescued, unbroken] =
        [&left[0], &run].map(|run| fs::read(run.join("model/model.safetensors")).unwrap());
    assert!(rescued == unbroken);
}
