//! However a run ends, its work is kept.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::runs::{train_args, workspace};
use crate::support::{Output, Scratch};

const HOOKED: &str = "reward=[{use: regex, pattern: '[a-h]'}, {command: [sh, hook.sh], weight: 0}]";
const STEPS: &str = "steps=6";

impl Scratch {
    /// Makes a `HOOKED` run do `commands` once, while its third batch is scored. `$PPID` is the run.
    fn in_third_step(&self, commands: &str) {
        fs::remove_file(self.path("hooked")).ok();
        let once = format!("[ -e hooked ] || {{ : >hooked; {commands}; }}");
        let case = format!("case \"$line\" in *'\"steps_done\":2,'*) {once} ;; esac");
        self.write("hook.sh", format!("while read -r line; do {case}; echo 0; done"));
    }

    /// The weights of a `HOOKED` run to which nothing happens.
    fn unbroken(&self, settings: &str) -> Vec<u8> {
        self.in_third_step(":");
        self.try_train_with("unbroken", settings, &[HOOKED]).ok();
        let weights = self.finished("unbroken").weights;
        fs::remove_dir_all(self.path("unbroken")).unwrap();
        weights
    }

    /// Runs `script` in a shell in which `cohort` is the binary, and "$@" is `args`.
    fn shell(&self, script: &str, args: &[String]) -> Output {
        let cohort = self.command(&[]);
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("cohort() {{ \"$0\" \"$@\"; }}; {script}")]).arg(cohort.get_program());
        shell.args(args).current_dir(self.path("")).env("TMPDIR", self.path(""));
        shell.envs(cohort.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Output::of(&mut shell, b"")
    }

    /// Pastes the command that `stopped` printed into a shell.
    #[track_caller]
    fn go_on(&self, stopped: &Output) -> Output {
        let command = stopped.stderr.lines().find_map(|line| line.strip_prefix("to go on: "));
        self.shell(command.unwrap_or_else(|| panic!("no command in:\n{}", stopped.stderr)), &[])
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = self.path(folder).read_dir().unwrap();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }
}

fn hooked_args(output: &str, settings: &str) -> Vec<String> {
    [train_args(output, settings), vec![HOOKED.to_owned()]].concat()
}

/// The folder that `output` says the model is in.
#[track_caller]
fn named_model(output: &Output) -> &str {
    let place = output.stderr.lines().find_map(|line| line.split_once("the model is saved in "));
    place.unwrap_or_else(|| panic!("no model in:\n{}", output.stderr)).1
}

#[test]
#[cfg(target_os = "linux")]
fn every_signal_that_would_end_a_run_saves_it_first() {
    let scratch = workspace(6, 0);
    for signal in "HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU XFSZ ABRT IO PWR TERM 40".split(' ') {
        scratch.in_third_step(&format!("kill -{signal} $PPID"));
        let args = hooked_args(signal, "steps=100000");
        let stopped =
            scratch.shell("exec env --default-signal \"$0\" \"$@\"", &args).exits(130, &["to go on"]);
        let steps = scratch.finished(signal).steps.len();
        assert_eq!(named_model(&stopped), format!("{signal}/model"));
        assert_eq!(scratch.names_in(&format!("{signal}/checkpoints")), [format!("step-{steps}")]);
    }
}

#[test]
fn a_signal_that_was_inherited_as_ignored_stays_so() {
    let scratch = workspace(6, 0);
    scratch.in_third_step("kill -HUP $PPID");
    scratch.shell("trap '' HUP; exec \"$0\" \"$@\"", &hooked_args("run", STEPS)).ok();
    assert!(scratch.path("hooked").exists() && scratch.finished("run").steps.len() == 6);
}

#[test]
fn a_run_is_saved_when_nobody_reads_what_it_says() {
    let scratch = workspace(6, 0);
    let mut command = scratch.command(&[]);
    command.args(train_args("run", "steps=100000")).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut run = command.spawn().unwrap();
    drop(run.stdout.take());
    BufReader::new(run.stderr.take().unwrap())
        .lines()
        .find(|line| line.as_ref().unwrap().starts_with("step 2/"));
    assert!(Command::new("sh").args(["-c", &format!("kill {}", run.id())]).status().unwrap().success());
    assert_eq!(run.wait().unwrap().code(), Some(130));
    let steps = scratch.finished("run").steps.len();
    assert_eq!(scratch.names_in("run/checkpoints"), [format!("step-{steps}")]);
}

#[test]
fn the_printed_command_goes_on_whatever_the_folder_is_called() {
    let scratch = workspace(6, 0);
    let whole = scratch.unbroken(STEPS);
    for name in ["Ada's run $HOME *", "--run", "lr=1", "from windows\r"] {
        scratch.in_third_step("kill $PPID; sleep 1");
        let stopped = scratch.try_train_with(name, STEPS, &[HOOKED]).exits(130, &[]);
        scratch.go_on(&stopped).exits(0, &["resuming after step"]);
        assert!(scratch.finished(name).weights == whole, "{name}");
    }
}

#[test]
fn no_resume_is_offered_that_would_be_refused() {
    let scratch = workspace(6, 0);
    scratch.in_third_step("kill $PPID");
    let without = scratch.try_train_with("without", "steps=100000 save.every=0", &[HOOKED]);
    let without = without.exits(130, &["a new run can start with model=without/model"]);

    // The model's files are smaller than this limit, and a checkpoint's are larger.
    scratch.in_third_step("kill $PPID");
    let limited = scratch
        .shell("ulimit -f 300; cohort \"$@\"", &hooked_args("limited", "steps=100000 save.rollouts=0"));
    let limited = limited.exits(130, &["no new checkpoint could be written", "saved in limited/model"]);

    scratch.write("fails.sh", "while read -r _; do echo '{\"error\": \"the judge is down\"}'; done");
    let unscored = scratch.try_train_with("unscored", "", &["reward={command: [sh, fails.sh]}"]);
    let unscored = unscored.exits(1, &["nothing was learnt", "start a new run"]);
    for stopped in [without, limited, unscored] {
        assert!(!stopped.stderr.contains("--resume"), "{}", stopped.stderr);
    }
    scratch.run(&["train", "--resume", "unscored"]).exits(1, &["nothing was learnt"]);
}

#[test]
fn a_run_that_read_a_pipe_asks_for_its_rows_again() {
    let scratch = workspace(6, 0);
    let whole = scratch.unbroken(STEPS);
    scratch.in_third_step("kill $PPID; sleep 1");
    let fed = "cat train.jsonl >pipe.jsonl & cohort \"$@\"";
    let args = hooked_args("run", "steps=6 data.train=pipe.jsonl");
    let stopped = scratch.shell(&format!("mkfifo pipe.jsonl; {fed}"), &args);
    let stopped = stopped.exits(130, &["send the same rows to", "pipe.jsonl again"]);
    assert!(!stopped.stderr.contains("--resume"), "{}", stopped.stderr);
    scratch.shell(fed, &["train", "--resume", "run"].map(String::from)).ok();
    assert!(scratch.finished("run").weights == whole);
}

#[test]
fn weights_that_have_diverged_leave_the_earlier_checkpoint_alone() {
    let scratch = workspace(6, 0);
    // Each step multiplies the weights by -99, until they overflow. No reward varies, so no gradient does first.
    let settings = "optimizer.lr=1 optimizer.weight_decay=100 reward=math save.keep=1 steps=2";
    scratch.try_train("run", settings).ok();
    let stopped = scratch.run(&["train", "--resume", "run", "steps=100"]);
    let stopped = stopped.exits(
        1,
        &["output is not finite", "cohort train --from run/checkpoints/step-2 optimizer.lr=2.5e-1"],
    );
    assert!(!stopped.stderr.contains("--resume"), "{}", stopped.stderr);
    assert_eq!(scratch.names_in("run/checkpoints"), ["step-2"]);
    scratch.run(&["train", "--from", "run/checkpoints/step-2", "optimizer.lr=1e-3", "steps=3"]).ok();
    scratch.run(&["export", "run/checkpoints/step-2", "earlier"]).ok();
    scratch.try_train("again", "model=earlier steps=1").ok();
}

#[test]
fn a_run_that_gradients_stopped_goes_on_once_its_reward_is_mended() {
    let scratch = workspace(6, 0);
    let reward = |large: &str| {
        let case = format!("*'\"steps_done\":'[01],*) size=1 ;; *) size={large} ;;");
        let replies =
            format!("read -r line || exit; case \"$line\" in {case} esac; echo $size; read -r _; echo 0");
        scratch.write("reward.sh", format!("while :; do {replies}; done"));
    };
    reward("1e300");
    let stopped =
        scratch.try_train_with("run", "algorithm=dr_grpo steps=9", &["reward={command: [sh, reward.sh]}"]);
    let stopped = stopped.exits(1, &["3 updates in a row", "stopped after step 5"]);
    let again = scratch.go_on(&stopped).exits(1, &["3 updates in a row", "stopped after step 8"]);
    reward("1");
    scratch.go_on(&again).ok();
    assert_eq!(
        scratch.finished("run").metric("skipped_updates"),
        [0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0]
    );
}

#[test]
fn when_only_the_last_checkpoint_fails_the_model_is_said_to_be_saved() {
    let scratch = workspace(6, 0);
    let output = scratch.shell("ulimit -f 300; cohort \"$@\"", &train_args("run", ""));
    output.exits(1, &["no new checkpoint could be written", "the model is saved in run/model"]);
    assert!(scratch.finished("run").weights == scratch.train("whole", "").weights);
}

#[test]
fn a_step_whose_log_cannot_be_written_is_kept() {
    let scratch = workspace(6, 0);
    let whole = scratch.unbroken(STEPS);
    scratch.in_third_step("mv run/rollouts.jsonl aside; mkdir run/rollouts.jsonl");
    let stopped = scratch.try_train_with("run", STEPS, &[HOOKED]);
    let stopped = stopped.exits(1, &["cannot write run/rollouts.jsonl", "stopped after step 3"]);
    fs::remove_dir(scratch.path("run/rollouts.jsonl")).unwrap();
    scratch.go_on(&stopped).exits(0, &["resuming after step 3"]);
    assert!(scratch.finished("run").weights == whole);
}

#[test]
fn a_run_that_loses_its_folder_stops_in_mid_step_and_puts_its_work_elsewhere() {
    let other_run = "mkdir runs/a; echo other >runs/a/config.yaml";
    for (commands, cause, left) in [
        ("rm -r runs/a".to_owned(), "moved or removed", None),
        ("rm -r runs".to_owned(), "moved or removed", None),
        ("mv runs/a runs/b".to_owned(), "moved or removed", None),
        ("rm -r runs/a/*".to_owned(), "has lost its config.yaml", Some(vec![])),
        (format!("rm -r runs/a; {other_run}"), "replaced", Some(vec!["config.yaml".to_owned()])),
    ] {
        let scratch = workspace(6, 0);
        let whole = scratch.unbroken(STEPS);
        let second = scratch.unbroken("steps=2");
        // The run sees all the commands done or none, and its third step would never end.
        scratch.in_third_step(&format!("kill -STOP $PPID; {commands}; kill -CONT $PPID; read -r _ <never"));
        scratch.shell("mkfifo never", &[]).ok();
        let stopped = scratch.try_train_with("runs/a", STEPS, &[HOOKED]).exits(1, &[cause, "after step 2"]);
        let weights = format!("{}/model.safetensors", named_model(&stopped));
        assert!(scratch.read(&weights) == second, "{commands}");
        assert_eq!(scratch.path("runs/a").exists().then(|| scratch.names_in("runs/a")), left, "{commands}");
        scratch.go_on(&stopped).ok();
        assert!(scratch.read(&weights) == whole, "{commands}");
    }
}

#[test]
fn an_off_policy_run_that_loses_its_folder_and_queue_still_saves_its_model() {
    let scratch = workspace(6, 0);
    scratch.in_third_step("rm -r run; mkdir run");
    let stopped =
        scratch.try_train_with("run", "steps=6 sync.offset=1", &[HOOKED]).exits(1, &["after step 1"]);
    assert!(scratch.names_in("run").is_empty() && !stopped.stderr.contains("--resume"));
    let weights = scratch.read(&format!("{}/model.safetensors", named_model(&stopped)));
    assert!(weights == scratch.unbroken("steps=1 sync.offset=1"));
}
