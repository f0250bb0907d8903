//! A user's code in child processes, and the machine's limits on them.

use std::process::Command;

use crate::runs::{Run, train_args, workspace};
use crate::support::{Output, Scratch, model};
use crate::workflows::DOORS;

/// Pays the length of a reply. A task called `2+1?` cannot be played.
const GAME: &str = r#"
import os, signal, time

class Length:
    def reset(self, task):
        return task["question"]

    def step(self, reply):
        return "", len(reply), True, {"success": False}

class Picky(Length):
    def reset(self, task):
        assert task["question"] != "2+1?", "not this one"
        return task["question"]

class Suspending(Length):
    def step(self, reply):
        if not os.path.exists("suspended"):
            open("suspended", "w").close()
            os.kill(int(os.environ["COHORT_PID"]), signal.SIGSTOP)
            time.sleep(4)
            os.kill(int(os.environ["COHORT_PID"]), signal.SIGCONT)
            time.sleep(0.2)
        return super().step(reply)
"#;

/// Trains in a shell's place, after `preamble`. `launcher` goes before the command.
fn train_after(scratch: &Scratch, preamble: &str, launcher: &str, settings: &str) -> Output {
    scratch.write("game.py", GAME);
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{preamble} && exec {launcher} \"$@\""), "sh", env!("CARGO_BIN_EXE_cohort")]);
    shell.args(train_args("run", settings)).current_dir(scratch.path("")).env("CUDA_VISIBLE_DEVICES", "");
    Output::of(&mut shell, b"")
}

/// As a user who has no other process, and may have `limit` processes and threads.
fn train_with_processes(scratch: &Scratch, user: u32, limit: usize, settings: &str) -> Output {
    let preamble =
        format!("cp -r '{}' model && cp \"$1\" cohort && shift && chmod -R a+rwX .", model("qwen2"));
    let launcher =
        format!("prlimit --nproc={limit} setpriv --reuid {user} --regid {user} --clear-groups ./cohort");
    train_after(scratch, &preamble, &launcher, &format!("model=./model {settings}"))
}

#[track_caller]
fn assert_nothing_lost(run: &Run) {
    assert_eq!(run.metric("failed_episodes"), [0.0; 2]);
    assert_eq!(run.metric("unscored_rows"), [0.0; 2]);
}

#[test]
fn a_reward_is_not_late_for_the_time_that_the_run_was_suspended() {
    let scratch = workspace(6, 0);
    let script = "read -r line; kill -STOP $PPID; sleep 4; kill -CONT $PPID; sleep 0.2; echo 1
                  while read -r line; do echo 1; done";
    scratch.write("reward.sh", script);
    scratch.try_train_with("run", "reward_timeout=3", &["reward={command: [sh, reward.sh]}"]).ok();
    assert_nothing_lost(&scratch.finished("run"));
}

#[test]
#[ignore = "needs Python"]
fn an_environment_has_not_hung_for_the_time_that_the_run_was_suspended() {
    let scratch = workspace(6, 0);
    let settings = "workflow.env=game.py:Suspending workflow.workers=1 workflow.timeout=3";
    train_after(&scratch, "export COHORT_PID=$$", "", settings).ok();
    assert!(scratch.path("suspended").exists());
    assert_nothing_lost(&scratch.finished("run"));
}

#[test]
#[ignore = "needs Python"]
fn a_soft_limit_on_open_files_is_raised_and_a_hard_one_is_named() {
    let settings = "workflow.env=game.py:Length workflow.workers=12";
    let soft = workspace(6, 0);
    assert!(!train_after(&soft, "ulimit -Sn 40", "", settings).ok().stderr.contains("ulimit"));
    let hard = workspace(6, 0);
    train_after(&hard, "ulimit -n 40", "", settings).exits(0, &["only 1 at a time", "`ulimit -n` is 40"]);
    assert_nothing_lost(&hard.finished("run"));
    assert_eq!(hard.finished("run").rollouts, soft.finished("run").rollouts);
}

#[test]
#[ignore = "needs root, prlimit and setpriv"]
fn single_turns_need_no_thread() {
    let scratch = workspace(6, 0);
    let log = train_with_processes(&scratch, 54400, 16, "rollout.group_size=20").ok().stderr;
    assert!(!log.contains("ulimit"), "{log}");
    assert_eq!(scratch.finished("run").metric("episodes"), [60.0; 2]);
}

#[test]
#[ignore = "needs root, prlimit and setpriv"]
fn episodes_make_do_with_the_threads_that_the_system_allows() {
    let settings = format!("{DOORS} workflow.max_turns=1 rollout.group_size=20");
    let limited = workspace(0, 0);
    train_with_processes(&limited, 54401, 48, &settings).exits(0, &["at a time", "`ulimit -u` is 48"]);
    assert_eq!(limited.finished("run").rollouts, workspace(0, 0).train("run", &settings).rollouts);
}

#[test]
#[ignore = "needs root, prlimit, setpriv and /usr/bin/python3"]
fn workers_make_do_with_the_processes_that_the_system_allows() {
    let scratch = workspace(6, 0);
    let settings = "workflow.env=game.py:Length workflow.workers=12 python=/usr/bin/python3";
    train_with_processes(&scratch, 54402, 36, settings).exits(0, &["at a time", "`ulimit -u` is 36"]);
    assert_nothing_lost(&scratch.finished("run"));
}

#[test]
#[ignore = "needs Python"]
fn a_bad_task_is_named_and_costs_only_its_own_episodes_even_as_a_whole_first_step() {
    let scratch = workspace(0, 0);
    scratch.write("train.jsonl", "{\"question\": \"2+1?\"}\n{\"question\": \"3+1?\"}\n");
    let settings = "workflow.env=game.py:Picky workflow.workers=1 rollout.prompts=1 data.shuffle=false";
    train_after(&scratch, "true", "", settings).exits(0, &["(training task 0)", "not this one"]);
    assert_eq!(scratch.finished("run").metric("failed_episodes"), [4.0, 0.0]);
}

#[test]
#[ignore = "needs Python"]
fn a_reward_can_take_a_whole_step_and_log_beside_cohorts_own_fields() {
    let scratch = workspace(6, 5);
    let source = "
def score(completions, question, log_metric, log_extra):
    log_metric('reward', len(completions))
    log_extra('text', [f'{place} {asked}' for place, asked in enumerate(question)])
    return [0.5] * len(completions)";
    scratch.write("r.py", source);
    let settings = "steps=1 data.shuffle=false data.test=test.jsonl";
    scratch.try_train_with("run", settings, &["reward={use: 'r.py:score', batch: step}"]).ok();
    let metrics = scratch.lines("run/metrics.jsonl");
    let field = |name: &str| metrics.iter().find_map(|line| line.pointer(name)?.as_f64());
    assert_eq!(["/reward", "/logged/reward", "/eval_logged/reward"].map(field), [0.5, 12.0, 5.0].map(Some));
    let tasks = scratch.lines("train.jsonl");
    let rollouts = scratch.finished("run").rollouts;
    assert_eq!(rollouts.len(), 12);
    for (place, row) in rollouts.iter().enumerate() {
        let asked = tasks[place / 4]["question"].as_str().unwrap();
        assert_eq!(row["extra"]["text"], format!("{place} {asked}"));
    }
}
