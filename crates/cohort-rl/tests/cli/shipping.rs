//! A saved model holds its run's prompt, and Cohort reads it back. `checks/test_shipping.py` tries other programs.

use std::fs;

use serde_json::{Value, json};

use crate::resume::edit_fingerprint;
use crate::runs::workspace;
use crate::support::{Scratch, model};

const CHECKPOINT: &str = "run/checkpoints/step-2";
const NOTE: &str = "note: the model was saved with";

fn settings(system_prompt: &str) -> String {
    format!("data.chat=true system_prompt={system_prompt} chat_template_kwargs.enable_thinking=false")
}

/// The ids of one prompt, and whether the user was told of a saved one.
fn prompt(scratch: &Scratch, words: &str) -> (Value, bool) {
    let args =
        Vec::from_iter(["generate", "rollout.max_tokens=1"].into_iter().chain(words.split_whitespace()));
    let output = scratch.pipe(&args, r#"{"prompt": "Why?"}"#).ok();
    (output.lines()[0]["prompt_ids"].clone(), output.stderr.contains(NOTE))
}

fn of_original(scratch: &Scratch, settings: &str) -> Value {
    prompt(scratch, &format!("model={} {settings}", model("qwen2"))).0
}

/// Makes `run`, which started from the folder `start`, what a release left that saved no settings with a model.
fn as_earlier_release_left(scratch: &Scratch, run: &str, start: &str) {
    let names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
    let file = |name: &str| fs::read(scratch.path(start).join(name)).unwrap();
    edit_fingerprint(scratch, &format!("{run}/checkpoints/step-2"), |fingerprint| {
        fingerprint.as_object_mut().unwrap().shift_remove("inherited_prompt").unwrap();
        fingerprint["model_files"] =
            names.map(|name| (name, crc32fast::hash(&file(name)))).into_iter().collect();
    });
    names[1..].iter().for_each(|name| scratch.write(&format!("{run}/model/{name}"), file(name)));
    fs::remove_file(scratch.path(format!("{run}/model/chat_template.jinja"))).ok();
    edit_config(scratch, run, "drop_saved: null\n", "");
}

fn edit_config(scratch: &Scratch, run: &str, from: &str, to: &str) {
    let name = format!("{run}/config.yaml");
    let config = text(scratch, &name);
    assert!(config.contains(from), "{config}");
    scratch.write(&name, config.replace(from, to));
}

fn text(scratch: &Scratch, name: &str) -> String {
    String::from_utf8(scratch.read(name)).unwrap()
}

#[test]
fn a_saved_model_is_prompted_as_in_its_run_unless_settings_say_otherwise() {
    let scratch = workspace(7, 0);
    scratch.train("run", &format!("{} lora.rank=2", settings("Rhyme.")));
    scratch.run(&["export", "run", "out"]).ok();
    let trained = of_original(&scratch, &settings("Rhyme."));
    assert_ne!(trained, of_original(&scratch, ""));
    for saved in ["run", "run/model", "run/adapter", CHECKPOINT, "out", "out/adapter"] {
        assert_eq!(prompt(&scratch, &format!("model={saved}")), (trained.clone(), true), "{saved}");
    }
    assert_eq!(prompt(&scratch, "run"), (trained, false));
    let own = "system_prompt=Count. chat_template_kwargs.enable_thinking=true";
    assert_eq!(prompt(&scratch, &format!("model=run {own}")), (of_original(&scratch, own), false));
    let original_template = format!("model=run chat_template={}", model("qwen2"));
    assert_eq!(prompt(&scratch, &original_template), (of_original(&scratch, ""), false));
}

#[test]
fn a_later_run_keeps_or_replaces_each_saved_setting() {
    let scratch = workspace(7, 0);
    scratch.train("run", &settings("Rhyme."));
    scratch.train("kept", "model=run data.chat=true");
    assert_eq!(scratch.read("kept/model/chat_template.jinja"), scratch.read("run/model/chat_template.jinja"));
    scratch.train("replaced", "model=run data.chat=true system_prompt=Count.");
    assert_eq!(prompt(&scratch, "model=replaced").0, of_original(&scratch, &settings("Count.")));
    assert!(!str::from_utf8(&scratch.read("replaced/model/chat_template.jinja")).unwrap().contains("Rhyme"));
}

#[test]
fn a_run_in_the_recipes_place_has_only_its_settings_and_what_it_inherited() {
    let scratch = workspace(7, 0);
    scratch.train("run", &settings("Rhyme."));
    scratch.train("heir", "model=run data.chat=true chat_template_kwargs.enable_thinking=false");
    let unthinking = of_original(&scratch, "chat_template_kwargs.enable_thinking=false");
    let rhyming = of_original(&scratch, "system_prompt=Rhyme.");
    for run in ["run", CHECKPOINT, "heir", "heir/checkpoints/step-2", "model=heir"] {
        assert_eq!(prompt(&scratch, run).0, of_original(&scratch, &settings("Rhyme.")), "{run}");
        assert_eq!(prompt(&scratch, &format!("{run} system_prompt=null")).0, unthinking, "{run}");
        assert_eq!(prompt(&scratch, &format!("{run} chat_template_kwargs=null")).0, rhyming, "{run}");
    }
    edit_config(&scratch, "run", "system_prompt: Rhyme.", "system_prompt: null");
    for run in ["run", CHECKPOINT] {
        assert_eq!(prompt(&scratch, run), (unthinking.clone(), false), "{run}");
    }
}

#[test]
fn null_drops_an_inherited_prompt_for_the_whole_of_a_run() {
    let scratch = workspace(7, 0);
    scratch.train("run", "data.chat=true system_prompt=Rhyme.");
    let dropped = "model=run data.chat=true system_prompt=null";
    scratch.train("unbroken", &format!("{dropped} steps=3"));
    scratch.train("dropped", dropped);
    scratch.resume("dropped", "steps=3").ok();
    scratch.assert_same_run("dropped", "unbroken");
    scratch.run(&["export", "dropped", "out"]).ok();
    scratch.run(&["train", "dropped/config.yaml", "output=again"]).ok();
    for saved in ["dropped", "out", "again"] {
        assert_eq!(
            prompt(&scratch, &format!("model={saved}")),
            (of_original(&scratch, ""), false),
            "{saved}"
        );
    }

    // The null in a run's config.yaml drops nothing.
    scratch.train("kept", "model=run data.chat=true");
    scratch.run(&["train", "kept/config.yaml", "output=kept-again"]).ok();
    assert_eq!(prompt(&scratch, "model=kept-again").0, prompt(&scratch, "run").0);
    scratch.resume("kept", "steps=3 system_prompt=null").refused(&["saved with its model"]);
    scratch.try_train("wrong", "drop_saved=steps").refused(&["it takes system_prompt"]);
}

#[test]
fn a_run_stays_whole_when_the_run_of_an_earlier_release_that_it_began_at_goes_on() {
    let scratch = workspace(7, 0);
    scratch.train("run", &settings("Rhyme."));
    as_earlier_release_left(&scratch, "run", &model("qwen2"));
    let plain = (of_original(&scratch, ""), false);
    assert_eq!(prompt(&scratch, &format!("model={CHECKPOINT}")), plain);
    assert_eq!(prompt(&scratch, CHECKPOINT).0, of_original(&scratch, &settings("Rhyme.")));

    let at_checkpoint = format!("model={CHECKPOINT} data.chat=true");
    scratch.train("of-checkpoint", &at_checkpoint);
    scratch.train("of-run", "model=run data.chat=true");
    scratch.train("earlier", &at_checkpoint);
    as_earlier_release_left(&scratch, "earlier", "run/model");
    for when in ["before", "after"] {
        for run in ["of-checkpoint", "of-run", "earlier"] {
            scratch.run(&["export", run, &format!("{run}-{when}")]).ok();
            assert_eq!(prompt(&scratch, &format!("model={run}-{when}")), plain, "{run} {when}");
        }
        scratch.resume("run", "steps=3 save.keep=5").ok();
    }
    // The template is the same too, but has moved to a file of its own with that of `run`.
    for name in ["model.safetensors", "generation_config.json"] {
        let [exported, saved] =
            ["-after", "/model"].map(|end| scratch.read(&format!("of-checkpoint{end}/{name}")));
        assert!(exported == saved, "{name}");
    }
    scratch.train("unbroken", &format!("{at_checkpoint} steps=3"));
    scratch.resume("earlier", "steps=3").ok();
    scratch.assert_same_run("earlier", "unbroken");
}

#[test]
fn a_change_of_the_template_or_the_end_tokens_is_still_noticed() {
    let scratch = workspace(7, 0);
    scratch.train("run", &settings("Rhyme."));
    scratch.train("heir", "model=run");
    for (name, from, to) in [
        ("chat_template.jinja", "Be brief", "Be long"),
        ("generation_config.json", "\"eos_token_id\": [", "\"eos_token_id\": [7,"),
        ("tokenizer_config.json", "\"bos_token\": null", "\"bos_token\": \"<|turn|>\""),
    ] {
        let path = format!("run/model/{name}");
        let whole = text(&scratch, &path);
        scratch.write(&path, whole.replace(from, to));
        scratch.run(&["export", "heir", "out"]).refused(&[&format!("{name} has changed")]);
        scratch.write(&path, whole);
    }
}

#[test]
fn an_option_to_which_the_template_gives_a_default_is_saved() {
    let scratch = workspace(7, 0);
    let template = "{% set style = style | default('plain') %}{{ style }}: {{ messages[0].content }}";
    scratch.write("styled.jinja", template);
    let styled = "data.chat=true chat_template=styled.jinja chat_template_kwargs.style=pirate";
    scratch.train("run", &format!("{styled} chat_template_kwargs.unread=1"));
    assert_eq!(prompt(&scratch, "model=run").0, of_original(&scratch, styled));
    assert!(!text(&scratch, "run/model/chat_template.jinja").contains("unread"));
}

#[test]
fn the_saved_prompt_is_said_not_to_apply_to_plain_text() {
    let scratch = workspace(7, 0);
    scratch.train("run", "system_prompt=Rhyme.");
    let said =
        scratch.try_train("heir", "model=run").exits(0, &["not apply to plain text", "system_prompt="]);
    assert!(!said.stderr.contains("in the same way"));
    assert_eq!(prompt(&scratch, "model=run data.chat=false").0, of_original(&scratch, "data.chat=false"));
}

#[test]
fn supervised_steps_leave_the_models_sampling_as_it_was() {
    let scratch = workspace(7, 0);
    scratch.copy_folder(model("qwen2").as_ref(), "base");
    let mut own = scratch.json("base/generation_config.json");
    for (run, does_sample, temperature) in [("greedy", false, 0.0), ("sampling", true, 0.6)] {
        own["do_sample"] = json!(does_sample);
        own["temperature"] = json!(0.6);
        scratch.write("base/generation_config.json", own.to_string());
        scratch.train(run, &format!("model=base algorithm=sft lora.rank=2 {}", settings("Rhyme.")));
        for saved in ["model", "adapter"] {
            assert_eq!(scratch.json(&format!("{run}/{saved}/generation_config.json")), own);
        }
        let line = format!("PARAMETER temperature {temperature}\n");
        assert!(text(&scratch, &format!("{run}/model/Modelfile")).contains(&line));
    }
    assert_eq!(prompt(&scratch, "model=sampling/adapter").0, of_original(&scratch, &settings("Rhyme.")));
}

#[test]
fn stop_strings_are_only_in_the_modelfile_and_the_user_is_told_how_to_pass_them() {
    let scratch = workspace(7, 0);
    scratch.try_train("run", "rollout.stop=END").exits(0, &["stop_strings=[...]"]);
    scratch.run(&["export", "run", "out"]).exits(0, &["stop_strings=[...]"]);
    assert!(!text(&scratch, "out/generation_config.json").contains("END"));
    assert!(text(&scratch, "out/Modelfile").contains(r#"PARAMETER stop """END""""#));
}

#[test]
fn an_export_that_is_named_like_a_file_says_what_it_is() {
    let scratch = workspace(7, 0);
    scratch.train("run", "");
    let command = "convert_hf_to_gguf.py './my model.gguf' --outfile './my model.gguf'/model.gguf";
    scratch
        .run(&["export", "run", "my model.gguf"])
        .exits(0, &["is a folder", "does not write GGUF", command]);
    assert!(scratch.path("my model.gguf/model.safetensors").is_file());
    scratch.run(&["export", "run", "x.pt"]).exits(0, &["x.pt is a folder"]);
    assert!(!scratch.run(&["export", "run", "qwen-0.5b"]).ok().stderr.contains("warning"));
}
