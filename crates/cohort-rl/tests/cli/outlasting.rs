//! Rollouts that outlast their step: `sync.max_staleness`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::runs::{Run, column, numbers, train_args, workspace};
use crate::support::Scratch;
use crate::workflows::{CHAIN, DOORS};

/// A random model writes one of these letters every so often, so its replies have very different lengths.
pub const VARIED: &str = "sync.max_staleness=2 rollout.max_tokens=60 rollout.stop=[q,x,z] precision=f32";

fn steps_behind(row: &Value) -> u64 {
    row["step"].as_u64().unwrap() - 1 - row["version"].as_u64().unwrap()
}

/// The log has each of that many `tasks` once in each of the `epochs`, and no row that is over two steps stale.
#[track_caller]
pub fn assert_sound(run: &Run, tasks: usize, epochs: usize) {
    let firsts = run.rollouts.iter().filter(|row| row["sample"] == 0 && row["turn"] == 0);
    let mut drawn = numbers(firsts, "task");
    drawn.chunks_mut(tasks).for_each(|epoch| epoch.sort_by(f64::total_cmp));
    assert_eq!(drawn, Vec::from_iter((0..tasks).map(|task| task as f64)).repeat(epochs));
    assert!(run.rollouts.iter().filter(|row| row["kept"] == true).all(|row| steps_behind(row) <= 2));
    assert!(run.metric("staleness").iter().all(|&steps| steps <= 2.0));
}

#[test]
fn a_reply_goes_on_with_the_new_weights_and_each_token_keeps_its_own_log_probability() {
    let scratch = workspace(20, 0);
    let run = scratch.train("run", &format!("{VARIED} epochs=1 save.every=1 save.keep=9 optimizer.lr=0.02"));
    assert_sound(&run, 20, 1);
    assert!(run.metric("logprob_gap").iter().all(|&gap| gap == 0.0));

    let rows = Vec::from_iter(&run.rollouts);
    let weights = |version| match version {
        0 => crate::support::model("qwen2"),
        steps => format!("run/checkpoints/step-{steps}"),
    };
    let scores =
        Vec::from_iter((0..7).map(|version| scratch.logprobs(&weights(version), "precision=f32", &rows)));
    let mut spanning = 0;
    for (i, row) in rows.iter().enumerate() {
        let drawn_by = |(token, logprob): (usize, &Value)| {
            (0..7).find(|&version| scores[version][i][token] == *logprob).expect("no weights gave it")
        };
        let versions = Vec::from_iter(row["logprobs"].as_array().unwrap().iter().enumerate().map(drawn_by));
        assert!(versions.is_sorted() && row["version"] == versions[0], "{versions:?} {row}");
        spanning += usize::from(versions.first() != versions.last());
    }
    assert!(spanning >= 3, "{spanning}");
}

#[test]
fn with_weights_that_stay_it_draws_the_same_replies_in_fewer_passes() {
    let scratch = workspace(60, 0);
    let [waiting, outlasting] = [0, 4].map(|staleness| {
        scratch.train(
            &format!("run{staleness}"),
            &format!("{VARIED} steps=20 optimizer.lr=0 sync.max_staleness={staleness}"),
        )
    });
    let replies = |run: &Run| {
        BTreeSet::from_iter(
            run.rollouts.iter().map(|row| format!("{} {}", row["task"], row["completion_ids"])),
        )
    };
    assert_eq!(replies(&outlasting), replies(&waiting));
    let passes = |run: &Run| run.metric("sampling_passes").iter().sum::<f64>();
    assert!(passes(&outlasting) < passes(&waiting) / 2.0, "{} {}", passes(&outlasting), passes(&waiting));
}

#[test]
fn every_workflow_and_dynamic_sampling_draw_each_task_once_an_epoch_beside_evaluations() {
    let doors = format!("{DOORS} data.limit=7 data.test=builtin:seeds eval.limit=2 rollout.max_tokens=8");
    for (settings, words) in [
        ("", &[][..]),
        ("algorithm=dapo rollout.group_size=2", &[]),
        ("algorithm.correction=token_mask lora.rank=2 warm_start.steps=1", &[]),
        ("rollout.max_tokens=8", &[CHAIN]),
        (&doors, &[]),
    ] {
        let scratch = workspace(7, 3);
        let settings = format!("{VARIED} epochs=3 data.test=test.jsonl eval.every=2 {settings}");
        scratch.try_train_with("run", &settings, words).ok();
        let mut run = scratch.finished("run");
        run.steps.retain(|step| step.get("staleness").is_some());
        assert_sound(&run, 7, 3);
        assert!(
            run.evaluations.len() > 2 && run.rollouts.iter().any(|row| steps_behind(row) > 0),
            "{settings}"
        );
    }
}

#[test]
fn killing_it_at_any_moment_skips_no_task_and_trains_none_twice() {
    let scratch = workspace(11, 3);
    let mut random = fastrand::Rng::with_seed(2);
    let mut words =
        train_args("run", &format!("{VARIED} epochs=8 save.every=1 data.test=test.jsonl eval.every=5"));
    let mut outstanding = 0;
    for _ in 0..10 {
        let mut command = scratch.command(&[]);
        let mut run = command.args(&words).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
        lines.by_ref().filter(|line| line.starts_with("step ")).nth(random.usize(..3));
        std::thread::sleep(Duration::from_millis(random.u64(..60)));
        run.kill().and_then(|()| run.wait()).unwrap();
        outstanding += most_outstanding(&scratch);
        words = ["train", "--resume", "run"].map(str::to_owned).into();
    }
    scratch.resume("run", "").ok();
    let run = scratch.finished("run");
    assert_sound(&run, 11, 8);
    assert_eq!(column(&run.steps, "step"), Vec::from_iter(1..=32));
    assert!(outstanding > 10, "{outstanding}");
}

/// In any of the run's checkpoints.
fn most_outstanding(scratch: &Scratch) -> usize {
    let states = scratch.path("run/checkpoints").read_dir().into_iter().flatten().flatten();
    let states = states.filter_map(|entry| std::fs::read(entry.path().join("state.json")).ok());
    let count = |state: Vec<u8>| {
        serde_json::from_slice::<Value>(&state).unwrap()["outstanding"].as_array().map_or(0, Vec::len)
    };
    states.map(count).max().unwrap_or(0)
}

#[test]
fn a_finished_run_can_be_made_longer_and_a_branch_skips_no_task() {
    let scratch = workspace(12, 0);
    scratch.train("run", &format!("{VARIED} steps=6 save.every=1 save.keep=9"));
    scratch.resume("run", "steps=8").ok();
    let run = scratch.finished("run");
    assert_sound(&run, 12, 2);

    scratch
        .run(&[
            "train",
            "--from",
            "run/checkpoints/step-2",
            "output=branch",
            "sync.max_staleness=0",
            "steps=6",
        ])
        .ok();
    let branch = scratch.finished("branch");
    let before = run.rollouts.iter().filter(|row| row["step"].as_u64() <= Some(2));
    let tasks = BTreeSet::from_iter(before.chain(&branch.rollouts).map(|row| row["task"].as_u64()));
    assert_eq!(tasks.len(), 12);
}

#[test]
fn it_is_refused_beside_a_schedule_of_older_weights() {
    workspace(3, 0).try_train("run", "sync.max_staleness=2 sync.offset=1").refused(&[
        "sync.max_staleness=2",
        "sync.offset=1",
        "keep one",
    ]);
}

#[test]
fn a_run_says_where_its_time_went() {
    let scratch = workspace(6, 2);
    scratch.write("slow.sh", "while read -r line; do sleep 0.05; echo 1; done");
    let output =
        scratch.try_train_with("run", "data.test=test.jsonl", &["reward={command: [sh, slow.sh]}"]).ok();
    let line = output.stdout.lines().find(|line| line.starts_with("Time:")).unwrap();
    assert!(
        ["sampling", "waiting", "updating", "evaluating", "saving"].iter().all(|part| line.contains(part)),
        "{line}"
    );
    for step in scratch.finished("run").steps {
        let [sampling, waiting, rollout] = ["sampling_seconds", "waiting_seconds", "rollout_seconds"]
            .map(|name| step[name].as_f64().unwrap());
        // The reward sleeps 0.6 s in all, and has at most the time of the sampler's passes to itself.
        assert!(
            sampling > 0.0 && waiting >= 0.6 - sampling && (sampling + waiting - rollout).abs() < 1e-9,
            "{step}"
        );
        let shares = step["share_of_seconds"].as_object().unwrap();
        assert!(
            (shares.values().filter_map(Value::as_f64).sum::<f64>() - 1.0).abs() < 1e-9 && shares.len() == 5
        );
    }
}

/// The task `0+1?` is held up until the first step has been logged, which it would prevent if the step waited for it.
const HELD_UP: &str = r#"
import asyncio, glob, os, tempfile, time

def is_free(question):
    return question != "0+1?" or os.path.exists("run/metrics.jsonl")

class Game:
    def reset(self, task):
        self.question = task["question"]
        self.turns = 0
        return self.question

    def step(self, reply):
        while not is_free(self.question):
            time.sleep(0.01)
        self.turns += 1
        return "more", len(reply), self.turns == 2, {"success": False}

class Ordered(Game):
    """No episode goes on before all four that are held up have had their first turn."""
    def step(self, reply):
        if self.question == "0+1?":
            tempfile.mkdtemp(prefix="waiting", dir=".")
        while len(glob.glob("waiting*")) < 4:
            time.sleep(0.01)
        return super().step(reply)

class Flaky(Game):
    def reset(self, task):
        assert int(task["question"].split("+")[0]) % 4, "not this one"
        time.sleep(0.5)
        return super().reset(task)

async def judge(completions, question, **_):
    while not is_free(question[0]):
        await asyncio.sleep(0.01)
    return [len(completion) for completion in completions]

def whole_step(completions, **_):
    return [len(completions) + len(completion) / 1000 for completion in completions]
"#;

#[test]
#[ignore = "needs Python"]
fn a_slow_environment_or_reward_works_on_through_an_update() {
    for settings in ["workflow.env=slow.py:Ordered reward=null data.chat=true", "reward=slow.py:judge"] {
        let scratch = workspace(12, 0);
        scratch.write("slow.py", HELD_UP);
        let run =
            scratch.train("run", &format!("sync.max_staleness=2 steps=4 data.shuffle=false {settings}"));
        assert_sound(&run, 12, 1);
        let held_up = Vec::from_iter(run.rollouts.iter().filter(|row| row["task"] == 0));
        assert!(held_up.iter().all(|row| row["step"] != 1 && row["reward"].is_number()), "{settings}");
        assert!(held_up.iter().all(|row| (row["version"] == 0) == (row["turn"] == 0)), "{settings}");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_reward_that_takes_a_whole_step_gets_a_steps_worth_of_groups() {
    let scratch = workspace(12, 0);
    scratch.write("slow.py", HELD_UP);
    let reward = "reward={use: 'slow.py:whole_step', batch: step}";
    scratch.try_train_with("run", &format!("{VARIED} steps=4"), &[reward]).ok();
    let run = scratch.finished("run");
    assert_sound(&run, 12, 1);
    let with_company = numbers(&run.rollouts, "reward").iter().filter(|&&reward| reward >= 12.0).count();
    assert!(with_company >= 36, "{with_company}");
}

#[test]
#[ignore = "needs Python"]
fn a_few_failures_do_not_stop_the_run_by_being_the_first_to_end() {
    let scratch = workspace(16, 0);
    scratch.write("slow.py", HELD_UP);
    let settings = "workflow.env=slow.py:Flaky reward=null data.chat=true rollout.group_size=2 data.shuffle=false \
                    sync.max_staleness=4 epochs=1";
    scratch.try_train("run", settings).exits(0, &["not this one"]);
    assert_eq!(scratch.finished("run").metric("failed_episodes").iter().sum::<f64>(), 8.0);
    let always = "workflow.env=slow.py:Flaky data.train=always.jsonl";
    scratch.write("always.jsonl", "{\"question\": \"4+1?\"}\n".repeat(16));
    scratch.try_train("broken", &format!("{settings} {always}")).exits(1, &["most episodes fail"]);
}
