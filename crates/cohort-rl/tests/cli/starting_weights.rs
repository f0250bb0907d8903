//! Weights from a run, from a checkpoint, or from nothing. `checks/test_random_init.py` compares the last with
//! transformers.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::runs::{column, numbers, workspace};
use crate::support::{Output, Scratch, model};

const STEP_2: &str = "run/checkpoints/step-2";
/// Leaves the checkpoints of steps 2 and 3.
const THREE_STEPS: &str = "steps=3 save.every=1 save.keep=2";

impl Scratch {
    fn words(&self, line: &str) -> Output {
        self.run(&Vec::from_iter(line.split_whitespace()))
    }

    fn try_score(&self, words: &str) -> Output {
        let row = json!({"prompt_ids": [5, 17, 40], "completion_ids": [90, 3, 200, 41]});
        self.pipe(&Vec::from_iter(["score"].into_iter().chain(words.split_whitespace())), row.to_string())
    }

    /// The log-probabilities of one row, under a model whose banner has `said`.
    #[track_caller]
    fn scores(&self, words: &str, said: &str) -> Vec<Value> {
        column(&self.try_score(words).exits(0, &[said]).lines(), "logprobs")
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    fn remove(&self, folder: &str) {
        fs::remove_dir_all(self.path(folder)).unwrap();
    }

    /// The folder `shape`, with a config and a tokenizer.
    fn add_shape(&self) {
        self.copy_folder(model("qwen2").as_ref(), "shape");
        fs::remove_file(self.path("shape/model.safetensors")).unwrap();
    }

    #[track_caller]
    fn assert_same_files(&self, a: &str, b: &str) {
        let files = |folder: &str| {
            let entries = self.path(folder).read_dir().unwrap().map(Result::unwrap);
            let files = entries.filter(|entry| entry.path().is_file());
            std::collections::BTreeMap::from_iter(
                files.map(|file| (file.file_name(), fs::read(file.path()).unwrap())),
            )
        };
        assert!(files(a) == files(b), "{a} and {b} differ");
    }
}

#[test]
fn a_checkpoint_is_the_model_that_its_export_is() {
    for kind in ["", "precision=f32", "lora.rank=2", "init=random", "model=tied", "chat_template=own.jinja"] {
        let scratch = workspace(7, 0);
        scratch.write("own.jinja", "{{ messages[0].content }} so:");
        scratch.copy_folder(model("llama").as_ref(), "tied");
        let mut config = scratch.json("tied/config.json");
        config["tie_word_embeddings"] = true.into();
        scratch.write("tied/config.json", config.to_string());
        scratch.train("run", &format!("{THREE_STEPS} {kind}"));
        scratch.words(&format!("export {STEP_2} out")).ok();

        for precision in ["precision=bf16", "precision=f32"] {
            let direct = scratch.scores(&format!("model={STEP_2} {precision}"), "(the checkpoint of step 2");
            assert_eq!(direct, scratch.scores(&format!("model=out {precision}"), "model: out, "), "{kind}");
            assert_ne!(
                direct,
                scratch.scores(&format!("model=run {precision}"), "(its model/, after step 3")
            );
        }
        scratch.train("direct", &format!("model={STEP_2} algorithm.kl_coef=0.1"));
        scratch.train("exported", "model=out algorithm.kl_coef=0.1");
        scratch.assert_same_files("direct/model", "exported/model");
        scratch.resume("direct", "model=out steps=3").ok();
    }
}

#[test]
fn a_run_stands_for_the_latest_weights_that_it_has_saved() {
    let scratch = workspace(7, 0);
    scratch.train("run", "");
    let after_two = scratch.scores("model=run/model", "model: run/model, ");
    assert_eq!(scratch.scores("model=run", "model: run (its model/, after step 2), "), after_two);

    // Killed after it was resumed, it has a model that is older than its checkpoints.
    let args = ["train", "--resume", "run", "steps=100000", "save.every=1", "save.keep=100000"];
    let mut going = scratch.command(&args).stderr(std::process::Stdio::null()).spawn().unwrap();
    while !scratch.path("run/checkpoints/step-4").exists() && going.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    going.kill().and_then(|()| going.wait()).unwrap();
    let later = scratch.scores("model=run", "model: run (the checkpoint of step ");
    assert_ne!(later, after_two);
    assert_eq!(scratch.scores("run", "(the checkpoint of step "), later);

    let steps = scratch.path("run/checkpoints").read_dir().unwrap().count() + 2;
    scratch.resume("run", &format!("steps={steps}")).ok();
    let finished = scratch.scores("model=run", &format!("(its model/, after step {steps})"));
    scratch.remove("run/model");
    assert_eq!(scratch.scores("model=run", &format!("(the checkpoint of step {steps})")), finished);
    scratch.remove("run/checkpoints");
    for words in ["model=run", "run"] {
        scratch.try_score(words).refused(&["no model/ and no checkpoint", "--resume"]);
    }
}

#[test]
fn a_checkpoint_takes_the_place_of_a_recipe() {
    for kind in ["", "lora.rank=2", "init=random"] {
        let scratch = workspace(7, 12);
        let settings = format!("{THREE_STEPS} data.test=test.jsonl eval.every=1 eval.temperature=1 {kind}");
        // With so many levels, different replies do not get the same mean by chance.
        let reward = "reward=[{use: regex, pattern: '[a-h]', name: a}, {use: regex, pattern: '[A-Z]', name: b, weight: 0.37}, \
                      {use: regex, pattern: '[0-9]', name: c, weight: 0.013}, {use: regex, pattern: '[p-t]', name: d, weight: 0.0007}]";
        scratch.try_train_with("run", &format!("{settings} optimizer.lr=3e-2"), &[reward]).ok();
        let rewards = numbers(&scratch.finished("run").evaluations, "eval_reward");
        assert!(rewards[2] != rewards[0] && rewards[3] != rewards[0], "{rewards:?}");
        for (name, step) in [(STEP_2, 2), ("run", 3)] {
            assert_eq!(
                scratch.words(&format!("eval {name} --json")).ok().lines()[0]["reward"],
                rewards[step]
            );
        }
        scratch.words(&format!("train {STEP_2}")).refused(&[&format!("model={STEP_2}"), "--from"]);
    }
}

#[test]
fn a_lora_run_gives_its_adapter_to_lora_settings_and_is_otherwise_merged() {
    let scratch = workspace(7, 0);
    let base = model("qwen2");
    scratch.write("own.jinja", "{{ messages[0].content }} so:");
    scratch.train("run", &format!("{THREE_STEPS} lora.rank=2 optimizer.lr=3e-2 chat_template=own.jinja"));
    scratch.words(&format!("export {STEP_2} out")).ok();
    assert_eq!(scratch.scores("model=run", "with its adapter merged"), scratch.scores("model=run/model", ""));

    for (name, folder, said) in [
        ("run", "run/adapter", "its adapter/, after step 3"),
        (STEP_2, "out/adapter", "the adapter in the checkpoint of step 2"),
    ] {
        let expected = scratch.scores(&format!("model={folder}"), "");
        for words in
            ["model=NAME lora.rank=2", "model=NAME lora.adapter=NAME", "model=BASE lora.adapter=NAME"]
        {
            assert_eq!(scratch.scores(&words.replace("NAME", name).replace("BASE", &base), said), expected);
        }
        scratch.train("direct", &format!("model={name} lora.rank=2"));
        scratch.train("by-folder", &format!("model={folder}"));
        scratch.assert_same_files("direct/adapter", "by-folder/adapter");
        assert_eq!(scratch.json("direct/adapter/adapter_config.json")["base_model_name_or_path"], base);
        assert_eq!(scratch.scores("direct", ""), scratch.scores("by-folder", ""));
        scratch.resume("direct", &format!("model={folder} steps=3")).ok();
        ["direct", "by-folder"].into_iter().for_each(|run| scratch.remove(run));
        scratch.try_train("other", &format!("model={name} lora.rank=4")).refused(&["rank 2", "RUN/model"]);
    }

    // Its settings name the adapter that it began with.
    scratch.train("further", "lora.adapter=run optimizer.lr=3e-2");
    assert_eq!(
        scratch.scores("--config further/config.yaml model=further", "its adapter/, after step 2"),
        scratch.scores("model=further/adapter", "")
    );
}

#[test]
fn a_new_adapter_names_a_base_that_transformers_can_load() {
    let scratch = workspace(7, 0);
    scratch.train("run", "");
    scratch.train("adapted", "model=run lora.rank=2");
    let base = &scratch.json("adapted/adapter/adapter_config.json")["base_model_name_or_path"];
    assert_eq!(Path::new(base.as_str().unwrap()), scratch.path("run/model").canonicalize().unwrap());
    assert_eq!(scratch.scores("adapted", ""), scratch.scores("model=adapted/adapter", ""));

    scratch
        .try_train("a", &format!("model={STEP_2} lora.rank=2"))
        .refused(&[&format!("cohort export {STEP_2}")]);
    scratch.try_train("a", "lora.adapter=run").refused(&["has no adapter", "model=run"]);
}

#[test]
fn a_run_never_goes_on_from_other_weights_than_it_started_from() {
    let scratch = workspace(7, 0);
    scratch.train("run", "save.keep=1");
    scratch.words("export run kept").ok();
    scratch.train("whole", "model=run steps=3 algorithm.kl_coef=0.1");
    scratch.train("of-run", "model=run algorithm.kl_coef=0.1");
    scratch
        .try_train("of-step", &format!("model={STEP_2} algorithm.kl_coef=0.1"))
        .exits(0, &["keeps a copy"]);
    scratch.resume("run", "steps=3").ok();

    scratch.resume("of-run", "steps=3").refused(&["not those that the run started from"]);
    scratch.resume("of-step", "steps=3").refused(&["no checkpoint", "step-2", "save.keep", "has step-3"]);
    for name in ["of-run", "of-step"] {
        let saved = scratch.scores(&format!("model={name}"), "");
        assert_eq!(scratch.scores(&format!("model={name}/checkpoints/step-2"), ""), saved);
        scratch.resume(name, "steps=3 model=kept").ok();
        scratch.assert_same_run("whole", name);
    }
}

#[test]
fn a_checkpoint_that_is_damaged_or_has_lost_its_model_is_refused() {
    let scratch = workspace(7, 0);
    scratch.copy_folder(model("qwen2").as_ref(), "base");
    let trained = scratch.train("run", &format!("model=base {THREE_STEPS}")).weights;
    scratch.train("lora", "model=base lora.rank=2");
    let of_step_2 = format!("model={STEP_2}");
    let expected = scratch.scores(&of_step_2, "");

    // Only an adapter needs the weights that its run started from.
    scratch.write("base/model.safetensors", trained);
    assert_eq!(scratch.scores(&of_step_2, ""), expected);
    scratch.try_score("model=lora/checkpoints/step-2").refused(&["not those that the run started from"]);
    let config = scratch.read("base/config.json");
    scratch.write("base/config.json", [&config[..], b"\n"].concat());
    scratch.try_score(&of_step_2).refused(&["base", "config.json has changed", "--model"]);
    scratch.write("base/config.json", config);

    scratch.copy_folder(&scratch.path(STEP_2), "elsewhere");
    for words in ["model=elsewhere", "elsewhere"] {
        assert_eq!(scratch.scores(words, "the checkpoint of step 2"), expected);
    }
    fs::remove_file(scratch.path("elsewhere/manifest.json")).unwrap();
    scratch.try_score("model=elsewhere").refused(&["is damaged", "manifest.json"]);

    scratch.remove("run/model");
    scratch.write("run/checkpoints/step-3/weights.safetensors", "cut");
    scratch.try_score("model=run/checkpoints/step-3").refused(&["is damaged", "weights.safetensors"]);
    assert_eq!(scratch.scores("model=run", "step-3 is damaged"), expected);

    let settings = String::from_utf8(scratch.read("run/config.yaml")).unwrap();
    scratch.write("run/config.yaml", settings.replace("/base", "/run"));
    scratch.try_score("model=run").refused(&["started from itself"]);
}

#[test]
fn a_checkpoint_of_the_first_release_is_a_model_while_it_lies_in_its_run() {
    let scratch = workspace(7, 3);
    scratch.copy_folder(model("qwen2").as_ref(), "qwen2");
    scratch.copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/runs/format-1"), "run");
    scratch.words("export run out").ok();
    assert_eq!(scratch.scores("model=run", "the checkpoint of step 2"), scratch.scores("model=out", ""));
    scratch.words(&format!("eval {STEP_2}")).ok();
    fs::rename(scratch.path(STEP_2), scratch.path("elsewhere")).unwrap();
    scratch.try_score("model=elsewhere").refused(&["its run's folder"]);
}

#[test]
fn random_weights_follow_from_the_seed_and_train_like_any() {
    let scratch = workspace(7, 0);
    scratch.add_shape();
    scratch.try_train("a", "model=shape").refused(&["no model.safetensors", "init=random"]);
    let random = "model=shape init=random algorithm.kl_coef=0.1";
    let drawn = scratch.scores(random, "model: shape (random weights, from seed 0)");
    assert_eq!(scratch.scores(&format!("{random} threads=3 model={}", model("qwen2")), ""), drawn);
    assert_ne!(scratch.scores(&format!("{random} seed=1"), "from seed 1"), drawn);

    let whole = scratch.train("whole", &format!("{random} steps=3"));
    assert!(whole.metric("kl")[0] == 0.0 && whole.metric("kl")[2] > 0.0);
    scratch.train("run", random);
    scratch.resume("run", "steps=3").ok();
    scratch.assert_same_run("whole", "run");
    scratch.words("export run out").ok();
    scratch.assert_same_files("out", "whole/model");
    assert_eq!(scratch.scores("run", ""), scratch.scores("model=out", ""));
}

#[test]
fn random_weights_never_replace_trained_ones_and_take_no_adapter() {
    let scratch = workspace(7, 0);
    scratch.add_shape();
    scratch.train("run", "model=shape init=random");
    for name in ["run", "run/model", STEP_2] {
        let again = format!("train run/config.yaml model={name} output=new");
        scratch.words(&again).refused(&["would discard", "init=pretrained"]);
        scratch.words(&format!("{again} init=pretrained")).ok();
        scratch.remove("new");
    }
    scratch.train("lora", "lora.rank=2");
    scratch.copy_folder(&scratch.path("lora/adapter"), "adapter");
    for words in ["lora.rank=2", "lora.adapter=adapter", "model=adapter"] {
        scratch.try_train("a", &format!("init=random {words}")).refused(&["adapter", "lora=null"]);
    }

    // A recipe that happens to have the name of a run's settings makes no run of its folder.
    scratch.copy_folder(&scratch.path("shape"), "mine/model");
    scratch.write("mine/config.yaml", "model: model\ninit: random");
    scratch.scores("mine/config.yaml", "random weights");
    for (key, value) in [("pad_token_id", 5000), ("initializer_range", -1)] {
        let mut config = scratch.json("shape/config.json");
        config[key] = value.into();
        scratch.write("mine/model/config.json", config.to_string());
        scratch.try_score("mine/config.yaml").refused(&["config.json", key]);
    }
}

#[test]
fn a_checkpoint_of_supervised_steps_ends_turns_as_its_run_learnt_to() {
    let scratch = workspace(7, 0);
    scratch.copy_folder(model("qwen2").as_ref(), "base");
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}\
                    {% if add_generation_prompt %}assistant: {% endif %}";
    scratch.write("base/chat_template.jinja", template);
    scratch
        .words("train model=base algorithm=sft data.train=train.jsonl rollout.prompts=2 steps=2 output=run")
        .ok();
    let end_tokens =
        |folder: &str| scratch.json(&format!("{folder}/generation_config.json"))["eos_token_id"].clone();
    assert_ne!(end_tokens("run/model"), end_tokens("base"));

    scratch.train("direct", &format!("model={STEP_2}"));
    scratch.train("saved", "model=run/model");
    scratch.assert_same_files("direct/model", "saved/model");
}

#[test]
fn a_teacher_can_be_a_run_or_a_checkpoint() {
    let scratch = workspace(7, 0);
    scratch.train("run", "optimizer.lr=3e-2");
    scratch.train("by-folder", "algorithm=distill teacher=run/model");
    for (output, teacher, said) in
        [("a", "run", "its model/, after step 2"), ("b", STEP_2, "the checkpoint of step 2")]
    {
        let banner = format!("teacher: {teacher} ({said})");
        scratch.try_train(output, &format!("algorithm=distill teacher={teacher}")).exits(0, &[&banner]);
        scratch.assert_same_run(output, "by-folder");
    }
}
