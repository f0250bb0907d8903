//! Checkpoints: a run that is stopped in any way goes on as if it never had been.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::runs::{REWARD, column, numbers, train_args, workspace};
use crate::support::{Output, Scratch, model};

const STALE: &str = "sync.interval=3 sync.offset=1";

impl Scratch {
    pub fn resume(&self, run: &str, settings: &str) -> Output {
        self.run(
            &["train", "--resume", run].into_iter().chain(settings.split_whitespace()).collect::<Vec<_>>(),
        )
    }

    #[track_caller]
    pub fn assert_same_run(&self, a: &str, b: &str) {
        let a = self.finished(a);
        let b = self.finished(b);
        assert!(a.weights == b.weights, "the weights differ");
        assert!(a.rollouts == b.rollouts && a.evaluations == b.evaluations, "the logs differ");
        assert_eq!(column(&a.steps, "reward"), column(&b.steps, "reward"));
    }

    pub fn copy_folder(&self, from: &std::path::Path, to: &str) {
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            let to = format!("{to}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                self.copy_folder(&entry.path(), &to)
            } else {
                self.write(&to, fs::read(entry.path()).unwrap())
            }
        }
    }
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one() {
    let scratch = workspace(7, 3);
    let mut random = fastrand::Rng::with_seed(1);
    let usual = "steps=16 precision=f32 data.test=test.jsonl eval.every=4 save.best=true algorithm.kl_coef=0.1 optimizer.schedule=cosine";
    for (number, kind) in ["", STALE, "lora.rank=2", &format!("lora.rank=2 {STALE}")].into_iter().enumerate()
    {
        let whole = format!("whole{number}");
        let broken = format!("broken{number}");
        scratch.train(&whole, &format!("{usual} {kind}"));
        let mut words = train_args(&broken, &format!("{usual} {kind} save.every=1"));
        for _ in 0..5 {
            // A step's line comes just before its checkpoint is written.
            let mut run = scratch
                .command(&[])
                .args(&words)
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap();
            let mut lines = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
            lines
                .by_ref()
                .filter(|line| line.starts_with("step ") || line.starts_with("model:"))
                .nth(random.usize(..4));
            std::thread::sleep(Duration::from_millis(random.u64(..60)));
            run.kill().and_then(|()| run.wait()).unwrap();
            words = ["train", "--resume", &broken].map(str::to_owned).into();
        }
        scratch.resume(&broken, "").ok();
        scratch.assert_same_run(&whole, &broken);
        let [a, b] = [&whole, &broken].map(|run| scratch.read(&format!("{run}/best/model.safetensors")));
        assert!(a == b, "the best models differ");
    }
}

/// An epoch is three steps, the last of them short.
#[test]
fn stopping_after_every_step_skips_and_repeats_no_prompt() {
    let scratch = workspace(7, 0);
    scratch.train("whole", "steps=9");
    scratch.train("broken", "steps=1");
    for steps in 2..=9 {
        scratch.resume("broken", &format!("steps={steps}")).ok();
    }
    let run = scratch.finished("broken");
    let mut tasks = numbers(run.rollouts.iter().filter(|row| row["sample"] == 0), "task");
    tasks.chunks_mut(7).for_each(|epoch| epoch.sort_by(f64::total_cmp));
    assert_eq!(tasks, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0].repeat(3));
    scratch.assert_same_run("whole", "broken");
}

#[test]
fn a_finished_run_can_be_moved_and_made_longer() {
    let scratch = workspace(7, 0);
    scratch.train("whole", "steps=6");
    scratch.train("short", "steps=3");
    fs::rename(scratch.path("short"), scratch.path("moved")).unwrap();
    scratch.resume("moved", "steps=6 threads=2").exits(0, &["resuming after step 3"]);
    scratch.assert_same_run("whole", "moved");

    scratch.train("stale", &format!("steps=2 {STALE}"));
    scratch.resume("stale", "steps=7").ok();
    assert_eq!(scratch.finished("stale").steps.len(), 7);
}

#[test]
fn damage_and_changes_are_named_and_leave_the_run_as_it_was() {
    let scratch = workspace(7, 0);
    scratch.train("whole", "steps=4");
    let run = scratch.train("run", "steps=4 save.every=1 save.keep=2");
    assert_eq!(fs::read_dir(scratch.path("run/checkpoints")).unwrap().count(), 2);

    scratch.resume("run", "optimizer.lr=0.5 seed=3").refused(&[
        "optimizer.lr=0.5",
        "seed=3",
        "the run has 0",
        "run/model:",
    ]);
    scratch.resume("absent", "").refused(&["no run to resume"]);
    let data = scratch.read("train.jsonl");
    scratch.write("train.jsonl", str::from_utf8(&data).unwrap().replace("3+1", "3+2"));
    scratch.resume("run", "").refused(&["data.train", "changed", "run/model"]);
    scratch.write("moved.jsonl", data);
    let name = "run/checkpoints/step-4/manifest.json";
    let manifest = String::from_utf8(scratch.read(name)).unwrap();
    scratch.write(name, manifest.replace("\"format\": 1", "\"format\": 99"));
    scratch.resume("run", "").refused(&["format 99", "upgrade"]);
    scratch.write(name, manifest);
    assert_eq!(scratch.finished("run").steps, run.steps);

    let name = "run/checkpoints/step-4/adam_mean.safetensors";
    let mut bytes = scratch.read(name);
    *bytes.last_mut().unwrap() ^= 1;
    scratch.write(name, bytes);
    scratch.run(&["export", "run/checkpoints/step-4", "out"]).refused(&["damaged", "adam_mean"]);
    scratch.resume("run", "data.train=moved.jsonl").exits(0, &["step-4 is damaged", "resuming after step 3"]);
    scratch.assert_same_run("whole", "run");
}

#[test]
fn a_full_disk_stops_the_run_with_its_last_checkpoint_whole() {
    let scratch = workspace(7, 0);
    scratch.train("whole", "steps=4");
    scratch.train("run", "steps=2");
    // No file may grow as large as the weights.
    let mut shell = std::process::Command::new("/bin/sh");
    let script = "trap '' XFSZ; ulimit -f 100; exec \"$0\" train --resume run steps=4 save.every=1";
    shell.args(["-c", script, env!("CARGO_BIN_EXE_cohort")]).current_dir(scratch.path(""));
    Output::of(&mut shell, b"").exits(1, &["cannot write"]);
    scratch.resume("run", "").exits(0, &["resuming after step 2"]);
    scratch.assert_same_run("whole", "run");
}

#[test]
fn a_run_in_progress_cannot_be_resumed() {
    let scratch = workspace(7, 0);
    let mut run =
        scratch.command(&[]).args(train_args("run", "steps=100000")).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(run.stderr.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().starts_with("step 1/"));
    let second = scratch.resume("run", "");
    run.kill().and_then(|()| run.wait()).unwrap();
    second.refused(&["still going"]);
}

#[test]
fn any_checkpoint_can_be_exported() {
    let scratch = workspace(7, 0);
    for kind in ["", "lora.rank=2"] {
        let long = format!("long{kind}");
        let short = format!("short{kind}");
        scratch.train(&long, &format!("steps=3 save.every=1 {kind}"));
        let expected = scratch.train(&short, &format!("steps=2 {kind}")).weights;
        scratch.run(&["export", &format!("{long}/checkpoints/step-2"), &format!("out{kind}")]).ok();
        assert!(scratch.read(&format!("out{kind}/model.safetensors")) == expected);
    }
    scratch.run(&["export", "long", "out"]).refused(&["never overwritten"]);
}

/// `tests/runs/format-N` is a run as the first release of that format left it. Never regenerate one.
#[test]
fn stored_runs_of_every_format_go_on() {
    let stored = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/runs");
    let scratch = workspace(7, 3);
    scratch.copy_folder(model("qwen2").as_ref(), "qwen2");
    scratch.copy_folder(&stored.join("format-1"), "run");
    scratch.resume("run", "").exits(0, &["resuming after step 2"]);
    let lines = |path: &std::path::Path| -> Vec<Value> {
        fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let found = lines(&scratch.path("run/metrics.jsonl"));
    let expected = lines(&stored.join("format-1-continued.jsonl"));
    assert_eq!(column(&found, "reward"), column(&expected, "reward"));
    for (found, expected) in found.iter().zip(&expected).filter(|(_, line)| line["kl"].is_number()) {
        let [found, expected] = [found, expected].map(|line| line["kl"].as_f64().unwrap());
        assert!((found - expected).abs() <= 1e-3 * expected + 1e-9, "{found} {expected}");
    }
    // It recorded no settings, but its new checkpoints do.
    let config = String::from_utf8(scratch.read("run/config.yaml")).unwrap();
    scratch.write("run/config.yaml", config.replace("seed: 0", "seed: 1"));
    scratch.resume("run", "").refused(&["seed=1"]);
}

/// A limit below the prompts' length stands for a correction that has made every prompt longer.
#[test]
fn a_run_of_the_first_release_keeps_its_tasks_when_their_tokens_are_counted_anew() {
    let stored = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/runs/format-1");
    let scratch = workspace(7, 3);
    scratch.copy_folder(model("qwen2").as_ref(), "qwen2");
    scratch.copy_folder(&stored, "as-stored");
    scratch.copy_folder(&stored, "run");
    let config = String::from_utf8(scratch.read("run/config.yaml")).unwrap();
    assert!(config.contains("max_prompt_tokens: null"));
    scratch.write("run/config.yaml", config.replace("max_prompt_tokens: null", "max_prompt_tokens: 1"));
    scratch.resume("as-stored", "").ok();
    scratch.resume("run", "").ok();
    scratch.assert_same_run("as-stored", "run");
}

/// Changes what a checkpoint says of where it began, and mends its manifest.
pub fn edit_fingerprint(scratch: &Scratch, checkpoint: &str, edit: impl FnOnce(&mut Value)) {
    let read =
        |name| serde_json::from_slice::<Value>(&scratch.read(&format!("{checkpoint}/{name}"))).unwrap();
    let mut state = read("state.json");
    edit(&mut state["ground"]);
    let mut manifest = read("manifest.json");
    manifest["files"]["state.json"] = crc32fast::hash(state.to_string().as_bytes()).into();
    scratch.write(&format!("{checkpoint}/state.json"), state.to_string());
    scratch.write(&format!("{checkpoint}/manifest.json"), manifest.to_string());
}

/// An adapter's checkpoint does not show whether the output layer was tied.
#[test]
fn a_run_of_the_first_release_keeps_the_tie_that_it_was_trained_with() {
    let scratch = workspace(7, 0);
    scratch.copy_folder(model("llama").as_ref(), "base");
    let mut config: Value = serde_json::from_slice(&scratch.read("base/config.json")).unwrap();
    config["tie_word_embeddings"] = true.into();
    scratch.write("base/config.json", config.to_string());
    let is_tied = |folder: &str| {
        let config: Value = serde_json::from_slice(&scratch.read(&format!("{folder}/config.json"))).unwrap();
        config["tie_word_embeddings"] == true
    };
    scratch.train("run", "model=base lora.rank=2 steps=1");
    scratch.resume("run", "steps=2").ok();
    assert!(!is_tied("run/model"));

    edit_fingerprint(&scratch, "run/checkpoints/step-2", |fingerprint| {
        fingerprint["model_files"] = Value::Null
    });
    for steps in [3, 4] {
        let exported = format!("before-{steps}");
        scratch.run(&["export", "run", &exported]).ok();
        scratch.resume("run", &format!("steps={steps}")).exits(0, &["keeps them tied"]);
        assert!(is_tied(&exported) && is_tied("run/model"), "step {steps}");
    }
}

#[test]
fn a_run_keeps_the_date_that_its_template_first_printed() {
    const MIDSUMMER_2001: u64 = 993_000_000;
    let scratch = workspace(7, 0);
    scratch.copy_folder(model("qwen2").as_ref(), "base");
    scratch.write("base/chat_template.jinja", "{{ strftime_now('%Y') }}");
    scratch.train("run", "model=base data.chat=true steps=1");
    edit_fingerprint(&scratch, "run/checkpoints/step-1", |fingerprint| {
        assert!(fingerprint["template_time"].is_object());
        fingerprint["template_time"]["secs_since_epoch"] = MIDSUMMER_2001.into();
    });
    scratch.resume("run", "steps=2").ok();
    scratch.resume("run", "steps=3").ok();
    let run = scratch.finished("run");
    assert_eq!([1, 2, 3].map(|step| run.rollouts_of(step)[0]["context"] == "2001"), [false, true, true]);
}

#[test]
fn resuming_never_costs_a_trained_model_or_somebody_elses_files() {
    let scratch = workspace(7, 0);
    let run = scratch.train("run", "save.every=0");
    scratch.resume("run", "steps=3").refused(&["no checkpoint", "model=run/model"]);
    assert_eq!(scratch.finished("run").steps, run.steps);

    scratch.write("mine/config.yaml", "steps: 1");
    scratch.try_train("mine", "--resume mine").refused(&["config.yaml"]);
    assert_eq!(scratch.read("mine/config.yaml"), b"steps: 1");
    scratch.try_train("new", "--resume new optimiser.lr=1").refused(&["optimizer.lr"]);
    scratch.try_train("new", "--resume new").ok();
    scratch.resume("new", "steps=1").refused(&["2 steps already"]);
    scratch.resume("new/checkpoints/step-2", "").refused(&["run's folder"]);
}

#[test]
fn the_starting_model_may_move_but_not_change() {
    let scratch = workspace(7, 0);
    scratch.copy_folder(model("qwen2").as_ref(), "base");
    scratch.train("whole", "lora.rank=2 steps=3");
    scratch.train("run", "lora.rank=2 model=base");
    fs::rename(scratch.path("base"), scratch.path("moved")).unwrap();
    scratch.resume("run", "model=whole/model").refused(&["not those that the run started from"]);
    scratch.run(&["export", "run", "out", "--model", "moved"]).ok();
    scratch.resume("run", "model=moved steps=3").ok();
    scratch.assert_same_run("whole", "run");
}

#[test]
fn an_edit_to_the_runs_settings_is_noticed() {
    let scratch = workspace(7, 0);
    scratch.train("whole", "steps=4");
    scratch.train("run", "workflow.max_turns=7");
    let config = String::from_utf8(scratch.read("run/config.yaml")).unwrap();
    let edit = |from: &str, to: &str| {
        assert!(config.contains(from), "{config}");
        scratch.write("run/config.yaml", config.replace(from, to));
    };
    for (from, to, named) in [
        ("lr: 0.001", "lr: 0.05", "optimizer.lr=0.05 (run/config.yaml), but the run has 0.001"),
        ("  lr: 0.001\n", "", "optimizer.lr="),
        ("[a-h]", "[a-z]", "reward="),
        ("system_prompt: null", "system_prompt: Be brief", "system_prompt="),
    ] {
        edit(from, to);
        scratch.resume("run", "steps=4").refused(&[named]);
    }
    // A tool that rewrites YAML drops the comment in the first line.
    let (_, uncommented) = config.split_once('\n').unwrap();
    scratch.write("run/config.yaml", uncommented.replace("steps: 2", "steps: 4"));
    scratch.resume("run", "").exits(0, &["note: steps=4 (run/config.yaml), but the run has 2"]);
    scratch.assert_same_run("whole", "run");
}

#[test]
fn an_edit_to_the_starting_models_description_is_noticed() {
    let scratch = workspace(7, 0);
    scratch.copy_folder(model("qwen3").as_ref(), "base");
    scratch.train("run", "model=base data.chat=true");
    for (file, from, to) in [("config.json", "1000000.0", "10.0"), ("chat_template.jinja", "brief", "long")] {
        let path = format!("base/{file}");
        let text = String::from_utf8(scratch.read(&path)).unwrap();
        scratch.write(&path, text.replace(from, to));
        let cause = format!("the model's {file} has changed");
        scratch.resume("run", "steps=3").refused(&[&cause]);
        scratch.run(&["export", "run", "out"]).refused(&[&cause]);
        scratch.write(&path, text);
    }
    fs::remove_file(scratch.path("base/chat_template.jinja")).unwrap();
    scratch.resume("run", "steps=3").refused(&["template"]);
    scratch.resume("run", &format!("steps=3 model={}", model("qwen3"))).ok();
}

#[test]
fn a_run_with_a_reward_in_rust_does_not_go_on_without_it() {
    let scratch = workspace(7, 0);
    let output = scratch.path("run").display().to_string();
    let data = format!("data.train={} device=cpu", scratch.path("train.jsonl").display());
    let words = train_args(&output, &data).split_off(1);
    cohort::Training::new(words)
        .reward("length", |sample| Some(sample.completion().len() as f64))
        .run()
        .unwrap();
    scratch.resume("run", "steps=3").refused(&["1 reward written in Rust", "Training::resume"]);
}

#[test]
fn an_export_goes_by_the_settings_that_the_run_was_trained_with() {
    let scratch = workspace(7, 0);
    let trained = scratch.train("run", "lora.rank=2 lora.alpha=7").weights;
    let config = String::from_utf8(scratch.read("run/config.yaml")).unwrap();
    assert!(config.contains("alpha: 7"), "{config}");
    scratch.write("run/config.yaml", config.replace("alpha: 7", "alpha: 70"));
    scratch.run(&["export", "run", "out"]).ok();
    assert!(scratch.read("out/model.safetensors") == trained);
}

#[test]
fn a_reward_from_another_folder_is_noted() {
    let scratch = workspace(7, 0);
    for folder in ["strict", "lenient"] {
        let script = format!("{folder}/reward.sh");
        scratch.write(&script, "#!/bin/sh\nwhile read -r line; do echo 1; done");
        fs::set_permissions(scratch.path(script), fs::Permissions::from_mode(0o755)).unwrap();
    }
    scratch.train("run", "reward=strict/reward.sh steps=1");
    let config = String::from_utf8(scratch.read("run/config.yaml")).unwrap();
    scratch.write("run/config.yaml", config.replace("strict/", "lenient/"));
    scratch.resume("run", "steps=2").exits(0, &["note: reward=", "lenient/", "but the run has", "strict/"]);
}

/// As a job script does, which passes `--resume` the first time too.
#[test]
fn a_command_of_another_trainers_can_be_repeated_to_resume() {
    let scratch = workspace(7, 0);
    let verl = "data.train_files=train.jsonl data.train_batch_size=3 data.max_response_length=6 \
                algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4 actor_rollout_ref.actor.clip_ratio=0.28 \
                actor_rollout_ref.actor.ppo_mini_batch_size=3 actor_rollout_ref.model.path=MODEL \
                trainer.total_training_steps=STEPS";
    let trl = "--dataset_name train.jsonl --per_device_train_batch_size 12 --num_generations 4 \
               --max_completion_length 6 --torch_dtype float32 --model_name_or_path MODEL --max_steps STEPS";
    for (name, command) in [("verl", verl), ("trl", trl)] {
        let train = |place: String, steps: &str| {
            let line = format!("train data.chat=false optimizer.schedule=constant {command} {place}");
            let line = line.replace("MODEL", &model("qwen2")).replace("STEPS", steps);
            scratch.run(&line.split_whitespace().chain([REWARD]).collect::<Vec<_>>())
        };
        train(format!("output={name}-whole"), "3").ok();
        train(format!("--resume {name}"), "1").ok();
        train(format!("--resume {name}"), "3").exits(0, &["resuming after step 1"]);
        scratch.assert_same_run(&format!("{name}-whole"), name);
        train(format!("--resume {name} optimizer.lr=0.5"), "3").refused(&["optimizer.lr=0.5"]);
    }
}

/// Its 6.5M parameters make a checkpoint that is large enough to be written while the run goes on.
pub fn with_wide_model(scratch: &Scratch) -> &'static str {
    scratch.copy_folder(model("qwen2").as_ref(), "wide");
    let mut config: Value = serde_json::from_slice(&scratch.read("wide/config.json")).unwrap();
    let layers = config["num_hidden_layers"].as_u64().unwrap();
    config["intermediate_size"] = (6_500_000 / 3 / layers / config["hidden_size"].as_u64().unwrap()).into();
    scratch.write("wide/config.json", config.to_string());
    "model=./wide init=random rollout.prompts=1 rollout.max_tokens=3"
}

#[test]
fn a_checkpoint_that_is_written_while_the_weights_change_holds_those_of_its_step() {
    let scratch = workspace(7, 0);
    let settings = with_wide_model(&scratch);
    scratch.train("overlapped", &format!("{settings} steps=3 save.every=1 save.keep=3"));
    scratch.train("last", &format!("{settings} steps=2"));
    for name in ["weights", "adam_mean", "adam_variance"] {
        let [a, b] = ["overlapped", "last"]
            .map(|run| scratch.read(&format!("{run}/checkpoints/step-2/{name}.safetensors")));
        assert!(a.len() > 25_000_000 && a == b, "{name}");
    }
    fs::remove_dir_all(scratch.path("overlapped/checkpoints/step-3")).unwrap();
    let weights = scratch.finished("overlapped").weights;
    assert!(
        !scratch.resume("overlapped", "").exits(0, &["resuming after step 2"]).stderr.contains("damaged")
    );
    assert!(scratch.finished("overlapped").weights == weights);
}
