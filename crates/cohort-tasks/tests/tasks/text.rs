//! Tokenizers and chat templates, against what transformers made of the same prompts.

use std::fs;

use cohort_tasks::{ChatOptions, Prompt, TokenCounter, Tokenizer, TokenizerFiles};
use serde_json::{Value, json};

use crate::support::*;

fn copy_of(name: &str) -> Folder {
    let folder = Folder::new();
    Tokenizer::load(&model(name), ChatOptions::default()).unwrap().save(folder.path()).unwrap();
    folder
}

fn plain(folder: &Folder) -> cohort_tasks::Result<Tokenizer> {
    Tokenizer::load(folder.path(), ChatOptions::default())
}

fn hello() -> Prompt {
    Prompt::Text("Hello".into())
}

#[test]
fn saved_tokenizers_agree_with_transformers() {
    let cases = fs::read_to_string(file("prompts.jsonl")).unwrap();
    assert_eq!(cases.lines().count(), 15);
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let folder = copy_of(case["model"].as_str().unwrap());
        if let Some(template) = case["template"].as_str() {
            folder.write("chat_template.jinja", template.replace('\n', "\r\n"));
        }
        let options = ChatOptions {
            chat: case["chat"].as_bool(),
            system_prompt: case["system"].as_str().map(str::to_owned),
            template_kwargs: case["kwargs"].as_object().cloned().unwrap_or_default(),
            ..ChatOptions::default()
        };
        let tokenizer = Tokenizer::load(folder.path(), options).unwrap();
        let prompt = Prompt::from_json(&case["prompt"]).unwrap();
        assert_eq!(tokenizer.render(&prompt).unwrap(), case["text"].as_str().unwrap());
        let ids = tokenizer.encode_prompt(&prompt).unwrap();
        assert_eq!(json!(ids), case["ids"]);
        assert_eq!(TokenCounter::new(&tokenizer).count_within(&prompt, 9999).unwrap(), Some(ids.len()));
        assert_eq!(tokenizer.decode(&ids).unwrap(), case["decoded"]);
    }
}

#[test]
fn counting_by_words_gives_the_length_of_the_ids() {
    let pieces = [
        "the",
        " the",
        " ",
        "  ",
        "\n",
        "7",
        "42",
        "'s",
        ".",
        "é",
        "e\u{301}",
        "猫",
        "\t",
        "<|im_end|>",
        "New York",
    ];
    let with_joined_words = copy_of("qwen2");
    with_joined_words.write("added_tokens.json", r#"{"New York": 291}"#);
    let mut bounded = 0;
    for folder in [copy_of("llama"), copy_of("qwen2"), copy_of("mistral"), with_joined_words] {
        for chat in [None, Some(false)] {
            let tokenizer =
                Tokenizer::load(folder.path(), ChatOptions { chat, ..ChatOptions::default() }).unwrap();
            let mut counter = TokenCounter::new(&tokenizer);
            let mut bounder = TokenCounter::new(&tokenizer);
            let mut longest = 0;
            for mut number in (0..1000_usize).map(|i| (i * 7_654_321) >> (i % 32)) {
                let mut text = String::new();
                while number > 0 {
                    text += pieces[number % pieces.len()];
                    number /= pieces.len();
                }
                let prompt = Prompt::Text(text);
                let length = tokenizer.encode_prompt(&prompt).unwrap().len();
                longest = length.max(longest);
                let bound = bounder.bound_within(&prompt, 999).unwrap().unwrap();
                assert!((length..=longest).contains(&bound), "{prompt:?}");
                bounded += usize::from(bound > length);
                assert_eq!(counter.count_within(&prompt, length).unwrap(), Some(length), "{prompt:?}");
                assert!(length == 0 || counter.count_within(&prompt, length - 1).unwrap().is_none());
            }
        }
    }
    assert!(bounded > 0, "some prompts need no counting");
}

#[test]
fn every_listed_end_token_counts_and_none_is_decoded() {
    let folder = copy_of("qwen2");
    assert_eq!(plain(&folder).unwrap().end_tokens(), [288, 290]);
    folder.write("generation_config.json", r#"{"eos_token_id": 40}"#);
    folder.write("config.json", r#"{"eos_token_id": [41]}"#);
    let tokenizer = plain(&folder).unwrap();
    assert_eq!(tokenizer.end_tokens(), [40, 41, 290]);
    assert_eq!(tokenizer.decode(&[39, 40]).unwrap(), "H");
}

#[test]
fn an_output_layer_wider_than_the_tokenizer_does_not_count_as_decodable() {
    assert_eq!(Tokenizer::load(&model("qwen2"), ChatOptions::default()).unwrap().decodable(), 291);
}

#[test]
fn truncation_left_in_the_file_cuts_no_prompt() {
    let folder = copy_of("llama");
    let whole = plain(&folder).unwrap().encode_prompt(&hello()).unwrap();
    let mut core: Value =
        serde_json::from_slice(&fs::read(folder.path().join("tokenizer.json")).unwrap()).unwrap();
    core["truncation"] = json!({"max_length": 3, "strategy": "LongestFirst", "stride": 0});
    folder.write("tokenizer.json", core.to_string());
    assert_eq!(plain(&folder).unwrap().encode_prompt(&hello()).unwrap(), whole);
}

#[test]
fn a_model_without_a_template_takes_text_and_refuses_chat() {
    let folder = copy_of("qwen3");
    fs::remove_file(folder.path().join("chat_template.jinja")).unwrap();
    let options = ChatOptions { system_prompt: Some("Be kind.".into()), ..ChatOptions::default() };
    let render = |options| Tokenizer::load(folder.path(), options).unwrap().render(&hello());
    assert_eq!(render(options.clone()).unwrap(), "Be kind.\n\nHello");
    assert_refused(render(ChatOptions { chat: Some(true), ..options }), &["no chat template"]);
}

#[test]
fn older_configs_name_their_templates_and_wrap_their_tokens() {
    let folder = copy_of("qwen2");
    let templates =
        json!([{"name": "tools", "template": "no"}, {"name": "default", "template": "{{ eos_token }}"}]);
    let config = json!({"chat_template": templates, "eos_token": {"content": "<|turn|>"}});
    folder.write("tokenizer_config.json", config.to_string());
    assert_eq!(plain(&folder).unwrap().render(&hello()).unwrap(), "<|turn|>");
}

#[test]
fn broken_model_files_are_named() {
    assert_refused(plain(&Folder::new()), &["no tokenizer.json"]);
    let folder = copy_of("qwen3");
    folder.write("chat_template.jinja", "{{ raise_exception('No system role') }}");
    assert_refused(plain(&folder).unwrap().render(&hello()), &["No system role"]);
    folder.write("chat_template.jinja", "{% if %}");
    assert_refused(plain(&folder), &["chat template", "syntax error"]);
    folder.write("tokenizer.json", "{");
    assert_refused(plain(&folder), &["tokenizer.json"]);
}

#[test]
fn tokens_declared_outside_the_tokenizer_get_the_ids_that_transformers_gives() {
    let listed = json!({"292": {"content": "<b>"}, "291": {"content": "<a>"}});
    for (file, content, expected) in [
        ("tokenizer_config.json", json!({"added_tokens_decoder": listed}), [291, 292]),
        (
            "tokenizer_config.json",
            json!({"additional_special_tokens": ["<a>"], "pad_token": "<b>"}),
            [292, 291],
        ),
        (
            "tokenizer_config.json",
            json!({"extra_special_tokens": {"x_token": "<a>"}, "y_token": "<b>"}),
            [292, 291],
        ),
        ("special_tokens_map.json", json!({"additional_special_tokens": ["<a>", "<b>"]}), [291, 292]),
        ("added_tokens.json", json!({"<a>": 292, "<b>": 291}), [292, 291]),
    ] {
        let folder = copy_of("qwen2");
        folder.write(file, content.to_string());
        let options = ChatOptions { chat: Some(false), ..ChatOptions::default() };
        let tokenizer = Tokenizer::load(folder.path(), options).unwrap();
        assert_eq!(tokenizer.encode_prompt(&Prompt::Text("<a><b>".into())).unwrap(), expected, "{content}");
        assert_eq!(tokenizer.decodable(), 293);
    }
}

#[test]
fn special_tokens_stay_in_a_reply_only_if_they_are_tags() {
    let folder = copy_of("qwen2");
    let special = ["</think>", "<action>", "</action>", "<s>", "</s>", "<file_sep>"];
    folder.write("tokenizer_config.json", json!({"additional_special_tokens": special}).to_string());
    let ids = Vec::from_iter(289..297);
    assert_eq!(plain(&folder).unwrap().decode(&ids).unwrap(), "</think><action></action>");
}

#[test]
fn a_long_prompt_is_refused_exactly_when_it_has_too_many_tokens() {
    let tokenizer = plain(&copy_of("qwen2")).unwrap();
    // Long enough to be counted in pieces, whose ends cut its tokens.
    let prompt = Prompt::Text("<|end_of_turn|>é".repeat(9000));
    let tokens = tokenizer.encode_prompt(&prompt).unwrap().len();
    assert!(tokenizer.encode_within(&prompt, tokens).unwrap().is_some());
    assert!(tokenizer.encode_within(&prompt, tokens - 1).unwrap().is_none());
}

#[test]
fn a_template_past_a_limit_is_refused() {
    let repeated = |step: &str, output: &str| {
        let start = "{% set n = namespace(x='a') %}{% for _ in range(60) %}";
        format!("{start}{{% set n.x = {step} %}}{{% endfor %}}{{{{ {output} }}}}")
    };
    let folder = copy_of("qwen3");
    for (source, cause) in [
        ("a".repeat(2 << 20), "1 MB"),
        (format!("{{{{ 'a'{} }}}}", "|trim".repeat(100_000)), "names and operators"),
        (format!("{{{{ 1{} }}}}", "+1".repeat(100_000)), "names and operators"),
        (format!("{{{{ {}1 }}}}", "not ".repeat(100_000)), "names and operators"),
        (format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(50_000)), "`elif`s"),
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}".into(), "steps"),
        (repeated("n.x + n.x", "n.x"), "steps"),
        (repeated("[n.x, n.x]", "n.x"), "steps"),
        (repeated("[n.x, n.x]", "n.x | tojson"), "steps"),
        (repeated("n", "n"), "levels deep"),
    ] {
        folder.write("chat_template.jinja", &source);
        assert_refused(plain(&folder).and_then(|tokenizer| tokenizer.render(&hello())), &[cause]);
    }
}

#[test]
fn tojson_takes_the_options_of_pythons() {
    let folder = copy_of("qwen3");
    folder.write(
        "chat_template.jinja",
        "{{ {'é😀': [1, 2]} | tojson(ensure_ascii=true, separators=(',', ':')) }}",
    );
    assert_eq!(plain(&folder).unwrap().render(&hello()).unwrap(), r#"{"\u00e9\ud83d\ude00":[1,2]}"#);
}

/// Its settings are nested, and only its processor has a template.
fn with_vision_tower() -> Folder {
    let folder = copy_of("qwen3");
    for name in ["chat_template.jinja", "generation_config.json"] {
        fs::remove_file(folder.path().join(name)).unwrap();
    }
    folder.write("config.json", r#"{"text_config": {"eos_token_id": 40, "vocab_size": 289}}"#);
    folder.write("chat_template.json", r#"{"chat_template": "Q: {{ messages[0].content }}"}"#);
    folder.write("preprocessor_config.json", r#"{"patch_size": 16}"#);
    folder
}

#[test]
fn a_model_with_a_vision_tower_is_read_by_its_text_config_and_its_processors_template() {
    let folder = with_vision_tower();
    let tokenizer = plain(&folder).unwrap();
    assert_eq!(tokenizer.end_tokens(), [40, 290]);
    assert_eq!(tokenizer.render(&hello()).unwrap(), "Q: Hello");
    assert_refused(tokenizer.encode_prompt(&Prompt::Text("<|turn|>".into())), &["vocabulary of 289"]);
    folder.write("config.json", "{}");
    assert_eq!(plain(&folder).unwrap().render(&hello()).unwrap(), "Hello");
}

#[test]
fn a_saved_processor_has_its_settings_and_the_template_that_was_used() {
    let files = TokenizerFiles::read(with_vision_tower().path()).unwrap().with_template("A: {{ messages }}");
    let saved = Folder::new();
    Tokenizer::new(files, ChatOptions::default()).unwrap().save(saved.path()).unwrap();
    let read = |name| serde_json::from_slice::<Value>(&fs::read(saved.path().join(name)).unwrap()).unwrap();
    assert_eq!(read("preprocessor_config.json"), json!({"patch_size": 16}));
    assert_eq!(read("chat_template.json"), json!({"chat_template": "A: {{ messages }}"}));
}

#[test]
fn a_processors_files_change_no_checksum_of_a_model_or_an_adapter() {
    let model = copy_of("qwen2");
    let adapter = copy_of("qwen2");
    let in_use = || {
        let files = TokenizerFiles::read(model.path()).unwrap().under_adapter(adapter.path()).unwrap();
        Vec::from_iter(files.in_use().map(|(name, bytes)| (name, bytes.to_vec())))
    };
    fs::remove_file(adapter.path().join("tokenizer_config.json")).unwrap();
    let before = in_use();
    model.write("preprocessor_config.json", "{}");
    model.write("chat_template.json", r#"{"chat_template": "other"}"#);
    adapter.write("processor_config.json", "{}");
    assert!(in_use() == before);
}

#[test]
fn a_template_whose_roles_take_turns_gets_several_results_as_one_message() {
    let strict = "{% for message in messages %}{% if not loop.first and loop.previtem.role == message.role %}\
                  {{ raise_exception('Take turns') }}{% endif %}[{{ message.content }}]{% endfor %}";
    let folder = copy_of("qwen3");
    folder.write("chat_template.jinja", strict);
    let template_kwargs = json!({"tools": [{"name": "add"}]}).as_object().unwrap().clone();
    let options = ChatOptions { may_train_on_tools: true, ..ChatOptions::default() };
    Tokenizer::load(folder.path(), options.clone()).unwrap().save(folder.path()).unwrap();
    let tokenizer = Tokenizer::load(folder.path(), ChatOptions { template_kwargs, ..options }).unwrap();
    let results = json!([{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]);
    let text = tokenizer.render(&Prompt::from_json(&results).unwrap()).unwrap();
    assert_mentions(&text, &["[<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>]"]);

    // A run that began from a checkpoint has the checksum of the template as an earlier release saved it.
    let saved = TokenizerFiles::read(folder.path()).unwrap();
    let counted = saved.in_use().find(|(name, _)| *name == "chat_template.jinja").unwrap().1;
    assert!(counted.starts_with(b"{#- For a template that has no place for tools"));
}
