//! The model reads the prompt that the user meant.

use serde_json::{Value, json};

use crate::parrot::{Parrot, Tensor, safetensors};
use crate::replies::{stage, train};
use crate::support::Scratch;

const RENDERED: &str = "<|turn|>user\n6 * 7?<|end_of_turn|>\n<|turn|>assistant\n";

/// The first prompt of the run, as the model read it.
fn context(scratch: &Scratch) -> Value {
    scratch.lines("run/rollouts.jsonl")[0]["context"].clone()
}

fn prompt_ids(scratch: &Scratch, model: &str) -> Value {
    let output = scratch.pipe(&["generate", model, "threads=1"], r#"{"prompt": "6 * 7?"}"#);
    output.ok().lines()[0]["prompt_ids"].clone()
}

fn write_adapter(scratch: &Scratch) {
    let config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"],
                        "base_model_name_or_path": scratch.path("m")});
    let matrix = |name, shape: [usize; 2]| {
        Tensor::filled(
            &format!("base_model.model.model.layers.0.self_attn.q_proj.lora_{name}.weight"),
            &shape,
            0.1,
        )
    };
    scratch.write("adapter/adapter_config.json", config.to_string());
    scratch.write(
        "adapter/adapter_model.safetensors",
        safetensors(&[matrix("A", [1, 32]), matrix("B", [32, 1])]),
    );
}

#[test]
fn an_adapters_own_template_is_used_and_saved() {
    let template = "Task: {{ messages[-1].content }} Working:";
    let in_config = json!({"chat_template": template}).to_string();
    for (file, content) in [("chat_template.jinja", template), ("tokenizer_config.json", &in_config)] {
        let scratch = stage(&Parrot::saying(&["fine"]));
        scratch.write("m/chat_template.jinja", "The base model's.");
        write_adapter(&scratch);
        scratch.write(&format!("adapter/{file}"), content);
        train(&scratch, &["model=adapter"]).exits(0, &["note: the adapter has"]);
        assert_eq!(context(&scratch), "Task: 6 * 7? Working:");
        for saved in ["model=run/model", "model=run/adapter", "run"] {
            assert_eq!(
                prompt_ids(&scratch, saved),
                scratch.lines("run/rollouts.jsonl")[0]["prompt_ids"],
                "{saved}"
            );
        }
    }
}

#[test]
fn an_adapter_without_a_template_keeps_its_models() {
    let scratch = stage(&Parrot::saying(&["fine"]));
    write_adapter(&scratch);
    scratch.write("adapter/tokenizer_config.json", "{}");
    assert_eq!(prompt_ids(&scratch, "model=adapter"), prompt_ids(&scratch, "model=m"));
}

#[test]
fn rendered_text_is_wrapped_again_only_on_demand() {
    let quoting = format!("What does {RENDERED} mean?");
    let wrapped = |text: &str| RENDERED.replace("6 * 7?", text);
    for (prompt, chat, expected) in [
        (RENDERED, "auto", RENDERED.to_owned()),
        (RENDERED, "false", RENDERED.to_owned()),
        (RENDERED, "true", wrapped(RENDERED)),
        (&quoting, "auto", wrapped(&quoting)),
        ("<|begin|>Once", "false", "<|begin|>Once".to_owned()),
        ("Once", "false", "<|begin|>Once".to_owned()),
    ] {
        let scratch = stage(&Parrot::saying(&["fine"]));
        scratch.write("task.jsonl", json!({"prompt": prompt, "answer": 42}).to_string());
        let output = train(&scratch, &[&format!("data.chat={chat}")]).ok();
        assert_eq!(context(&scratch), expected, "data.chat={chat}");
        assert_eq!(output.stderr.contains("through the chat template already"), prompt == RENDERED);
    }
}

#[test]
fn a_role_with_a_system_text_heeds_data_chat() {
    let roles = "workflow.roles=[{name: a, system: Add., prompt: '{{ prompt }}'}]";
    for (chat, expected) in [
        ("data.chat=false", "<|begin|>Add.\n\n6 * 7?".to_owned()),
        ("data.chat=auto", format!("<|turn|>system\nAdd.<|end_of_turn|>\n{RENDERED}")),
    ] {
        let scratch = stage(&Parrot::saying(&["fine"]));
        train(&scratch, &[roles, chat, "system_prompt=Unused."]).ok();
        assert_eq!(context(&scratch), expected);
    }
}

#[test]
fn a_token_without_an_embedding_costs_only_its_row() {
    let scratch = stage(&Parrot::saying(&["fine"]));
    scratch.write("m/special_tokens_map.json", r#"{"mask_token": "<mask>"}"#);
    scratch.write(
        "task.jsonl",
        "{\"question\": \"<mask>?\", \"answer\": 1}\n{\"question\": \"6 * 7?\", \"answer\": 42}",
    );
    train(&scratch, &[]).exits(0, &["line 1", "`<mask>`", "outside the model's vocabulary"]);
    assert_eq!(context(&scratch), RENDERED);
}

#[test]
fn a_users_template_past_a_limit_is_refused() {
    let scratch = stage(&Parrot::saying(&["fine"]));
    let template = format!("{{{{ prompt{} }}}}", "|trim".repeat(10_000));
    train(&scratch, &[&format!("data.template={template}")]).refused(&["data.template", "operators"]);
    let roles = format!("workflow.roles=[{{name: a, prompt: '{template}'}}]");
    train(&scratch, &[&roles]).refused(&["the role `a`", "operators"]);
}
