//! A saved model holds its run's prompt, and Cohort reads it back. `checks/test_shipping.py` tries other programs.

use serde_json::Value;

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
fn a_run_that_an_earlier_version_began_from_a_checkpoint_keeps_its_prompts() {
    let scratch = workspace(7, 0);
    scratch.train("run", &settings("Rhyme."));
    // A checkpoint then had the files of the original.
    scratch.copy_folder(model("qwen2").as_ref(), "as-then");
    for name in ["config.json", "model.safetensors"] {
        scratch.write(&format!("as-then/{name}"), scratch.read(&format!("run/model/{name}")));
    }
    scratch.train("unbroken", "model=as-then data.chat=true steps=3");
    scratch.train("earlier", "model=as-then data.chat=true");
    let from_checkpoint = format!("model={CHECKPOINT} steps=3");
    scratch.resume("earlier", &from_checkpoint).refused(&["has changed since the checkpoint"]);
    edit_fingerprint(&scratch, "earlier/checkpoints/step-2", |fingerprint| {
        fingerprint.as_object_mut().unwrap().shift_remove("ignores_saved_prompt").unwrap();
    });
    scratch.resume("earlier", &from_checkpoint).ok();
    scratch.assert_same_run("earlier", "unbroken");
    assert_eq!(prompt(&scratch, "model=earlier"), (of_original(&scratch, ""), false));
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
