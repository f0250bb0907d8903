//! Model folders: saved, spelt another way, unsupported and damaged.

use std::collections::BTreeMap;
use std::fs;

use cohort_engine::{CHECKPOINT_WEIGHTS, Export, ModelConfig, Precision, StatePiece, Weights};
use cohort_ops::Dither;
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::compare::{assert_identical, assert_refused, assert_same_samples, bits};
use crate::fixtures::{
    Weight, edited, families, model, random_batch, read_json, read_weights, recorded_tensors, with_weights,
};
use crate::setup::{PRECISIONS, Setup, group, log_probs, plain, sample, train};

fn stays_f32(tensor: &str) -> bool {
    tensor.ends_with("A_log") || tensor.ends_with("linear_attn.norm.weight")
}

fn is_untrained(tensor: &str) -> bool {
    ["model.visual.", "mtp.", "vision_tower.", "multi_modal_projector."]
        .iter()
        .any(|start| tensor.starts_with(start))
}

#[test]
fn a_saved_model_has_the_tensors_of_the_original_and_its_untrained_ones_unchanged() {
    // transformers 5 writes the experts of the first one by one, where Qwen publishes them fused. The second has shards.
    for family in families().filter(|family| !["qwen3_5_moe_text", "llama"].contains(family)) {
        let folder = TempDir::new().unwrap();
        let mut engine = Setup::of(family).load();
        train(&mut engine, &random_batch(2, 3));
        engine.save_model(Some(folder.path())).unwrap();
        let [original, saved] =
            [&model(family), folder.path()].map(|folder| read_weights(&folder.join("model.safetensors")));
        assert_eq!(Vec::from_iter(saved.keys()), Vec::from_iter(original.keys()));
        for (name, weight) in &original {
            assert_eq!(saved[name].shape, weight.shape, "{family}: {name}");
            assert_eq!(saved[name] == *weight, is_untrained(name), "{family}: {name}");
        }
    }
}

#[test]
fn after_an_update_sampling_equals_sampling_from_the_saved_model() {
    let batch = random_batch(2, 3);
    let requests = group(&batch[0].prompt, plain(12), 3);
    let formats = [(Precision::F32, Dtype::F32, "float32"), (Precision::Bf16, Dtype::BF16, "bfloat16")];
    for (family, (precision, dtype, dtype_name)) in families().flat_map(|family| formats.map(|f| (family, f)))
    {
        let name = format!("{family} {precision:?}");
        let folder = TempDir::new().unwrap();
        let mut engine = Setup { precision, ..Setup::of(family) }.load();
        // This leaves the prompt in the cache, as the old weights saw it.
        let before = sample(&mut engine, &requests);
        (0..3).for_each(|_| train(&mut engine, &batch));
        engine.save_model(Some(folder.path())).unwrap();

        let mut reloaded = Setup { precision, ..Setup::at(&folder) }.load();
        let after = sample(&mut engine, &requests);
        assert_ne!(after[0].logprobs, before[0].logprobs, "{name}");
        assert_same_samples(&name, &sample(&mut reloaded, &requests), &after);

        let mut rounded = engine.parameters().unwrap();
        for (name, weights) in rounded.iter_mut().filter(|(name, _)| !stays_f32(name)) {
            for (i, weight) in weights.iter_mut().enumerate() {
                *weight = precision.round_weight(*weight, Dither::of_tensor(name).skip(i));
            }
        }
        assert_identical(&name, &reloaded.parameters().unwrap(), &rounded);

        let stored = read_weights(&folder.path().join("model.safetensors"));
        for (tensor, weight) in stored.iter().filter(|(tensor, _)| !is_untrained(tensor)) {
            assert_eq!(weight.dtype, if stays_f32(tensor) { Dtype::F32 } else { dtype }, "{name}: {tensor}");
        }
        let mut config = read_json(&model(family).join("config.json"));
        let key = if config.get("dtype").is_some() { "dtype" } else { "torch_dtype" };
        config[key] = dtype_name.into();
        if let Some(of_text) = config.pointer_mut("/text_config/dtype") {
            *of_text = dtype_name.into();
        }
        let saved = read_json(&folder.path().join("config.json"));
        assert!(
            config.as_object().unwrap().iter().all(|(key, value)| saved[key] == *value),
            "{name}: {saved}"
        );
    }
}

#[test]
fn the_parameter_count_is_pytorchs() {
    for family in families() {
        let expected: usize = recorded_tensors(family, "gradient").values().map(Vec::len).sum();
        assert_eq!(ModelConfig::read(&model(family)).unwrap().parameters(), expected, "{family}");
    }
}

fn assert_runs_like(family: &str, folder: &TempDir) {
    let scores = |setup: Setup| bits(&log_probs(&mut setup.load(), &random_batch(2, 2), Weights::Policy));
    assert_eq!(scores(Setup::at(&folder)), scores(Setup::of(family)), "{family}");
}

#[test]
fn both_spellings_of_a_config_are_one_model() {
    let mut rope = read_json(&model("llama").join("config.json"))["rope_scaling"].take();
    rope["rope_theta"] = 1000.into();
    let cases = [
        ("llama", json!({"rope_parameters": rope, "rope_scaling": null, "rope_theta": null})),
        ("llama", json!({"head_dim": null})),
        (
            "qwen2",
            json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5000}, "rope_theta": null}),
        ),
        ("qwen3", json!({"rope_parameters": null, "rope_theta": 1000000, "layer_types": null})),
        ("qwen3", json!({"rope_scaling": {}})),
        ("smollm3", json!({"use_sliding_window": true, "sliding_window": null, "layer_types": null})),
        ("mistral", json!({"sliding_window": 8, "layer_types": ["full_attention", "full_attention"]})),
        ("smollm3", json!({"no_rope_layers": null, "layer_types": null})),
        ("smollm3", json!({"no_rope_layer_interval": 7})),
        ("smollm3", json!({"rope_parameters": {"rope_type": "default"}})),
        ("mistral", json!({"sliding_window": 400})),
        ("mistral_window", json!({"layer_types": ["sliding_attention", "sliding_attention"]})),
        ("qwen3_moe", json!({"num_local_experts": null, "num_experts": 6})),
        ("qwen3_5", json!({"text_config": {"layer_types": null, "full_attention_interval": 2}})),
        ("qwen3_5", json!({"text_config": {"tie_word_embeddings": false}})),
        (
            "gemma3",
            json!({"text_config": {
                "layer_types": null, "sliding_window_pattern": 2, "rope_parameters": null, "rope_theta": 5000,
                "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 8},
            }}),
        ),
    ];
    for (family, changes) in cases {
        assert_runs_like(family, &edited(family, changes));
    }
}

fn renamed(family: &str, from: &str, to: &str) -> TempDir {
    with_weights(family, |weights| {
        *weights =
            weights.iter().map(|(name, weight)| (name.replacen(from, to, 1), weight.clone())).collect();
    })
}

#[test]
fn every_spelling_of_the_tensors_is_one_model() {
    assert_runs_like("qwen3_5", &renamed("qwen3_5", "model.language_model.", "model."));
    assert_runs_like("qwen3_5_moe_text", &renamed("qwen3_5_moe_text", "model.", "model.language_model."));
    assert_runs_like("gemma3", &renamed("gemma3", "language_model.model.", "model.language_model."));
    assert_runs_like("granitemoe", &renamed("granitemoe", "input_linear.weight", "experts.gate_up_proj"));
}

#[test]
fn tensors_that_would_be_passed_over_are_named() {
    let with_copy = |family, of: &str, name: &str| {
        let folder = with_weights(family, |weights| drop(weights.insert(name.into(), weights[of].clone())));
        assert_refused(Setup::at(&folder).try_load(), name);
    };
    with_copy("qwen3_5", "model.language_model.norm.weight", "model.norm.weight");
    with_copy("qwen3_5", "model.language_model.norm.weight", "model.audio.norm.weight");
    with_copy("qwen3", "model.norm.weight", "mtp.norm.weight");
    with_copy("qwen3_moe", "model.norm.weight", "model.layers.0.mlp.experts.6.up_proj.weight");
}

/// The small Qwen3 models are published this way.
#[test]
fn a_tied_model_may_store_its_output_layer_too() {
    let folder = with_weights("qwen3", |weights| {
        weights.insert("lm_head.weight".into(), weights["model.embed_tokens.weight"].clone());
    });
    assert_runs_like("qwen3", &folder);
}

#[test]
fn tied_weights_may_be_stored_as_the_output_layer_alone() {
    let folder = with_weights("qwen3", |weights| {
        let embedding = weights.remove("model.embed_tokens.weight").unwrap();
        weights.insert("lm_head.weight".into(), embedding);
    });
    assert_runs_like("qwen3", &folder);
}

/// transformers then leaves the two apart.
#[test]
fn a_stored_output_layer_wins_over_a_config_that_ties_it() {
    let folder = edited("llama", json!({"tie_word_embeddings": true}));
    assert!(ModelConfig::read_with_weights(folder.path()).unwrap().has_wrong_tie);
    assert_runs_like("llama", &folder);

    let saved = TempDir::new().unwrap();
    Setup::at(&folder).load().save_model(Some(saved.path())).unwrap();
    assert_eq!(read_json(&saved.path().join("config.json"))["tie_word_embeddings"], false);
    assert_runs_like("llama", &saved);
}

#[test]
fn an_exported_checkpoint_is_the_model_that_the_run_would_have_saved() {
    for (family, precision) in
        ["qwen2", "qwen3_5", "qwen3_moe"].into_iter().flat_map(|f| PRECISIONS.map(|p| (f, p)))
    {
        let [saved, checkpoint, exported] = [(); 3].map(|()| TempDir::new().unwrap());
        let setup = Setup { precision, ..Setup::of(family) };
        let mut engine = setup.load();
        train(&mut engine, &random_batch(2, 3));
        engine.save_model(Some(saved.path())).unwrap();
        let mut weights = engine.state_layout().unwrap().header;
        let take = |piece: StatePiece| {
            weights.extend(piece.bytes().iter().filter(|_| piece.file == CHECKPOINT_WEIGHTS));
            Ok::<_, cohort_engine::Error>(())
        };
        engine.read_own_state(take).unwrap();
        fs::write(checkpoint.path().join(CHECKPOINT_WEIGHTS), weights).unwrap();
        let export = Export {
            config: engine.config().clone(),
            model: setup.folder.clone(),
            checkpoint: checkpoint.path().to_owned(),
            precision,
        };
        export.write(exported.path(), exported.path()).unwrap();
        for name in ["model.safetensors", "config.json"] {
            let read = |folder: &TempDir| fs::read(folder.path().join(name)).unwrap();
            assert!(read(&exported) == read(&saved), "{name} of {family} in {precision:?}");
        }
    }
}

#[test]
fn configs_that_would_run_wrongly_are_refused() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6});
    let cases = [
        ("llama", json!({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}), "gemma2"),
        ("qwen3", json!({"model_type": "qwen3_next"}), "qwen3_next"),
        (
            "qwen2",
            json!({"architectures": ["Qwen2ForSequenceClassification"]}),
            "Qwen2ForSequenceClassification",
        ),
        ("llama", json!({"hidden_act": "gelu"}), "gelu"),
        ("llama", json!({"mlp_bias": true}), "bias"),
        ("llama", json!({"attention_bias": true}), "bias"),
        ("qwen3", json!({"attention_bias": true}), "bias"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "dynamic"),
        ("llama", json!({"rope_scaling": {"type": "linear", "factor": 0}}), "positive"),
        ("llama", json!({"partial_rotary_factor": 0.4}), "partial_rotary_factor"),
        ("llama", json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding"),
        ("llama", json!({"rope_scaling": {"rope_type": "llama3"}}), "factor"),
        ("qwen2", json!({"rope_scaling": yarn}), "yarn"),
        ("qwen3", json!({"rope_parameters": yarn}), "yarn"),
        ("qwen3", json!({"rope_scaling": yarn}), "yarn"),
        ("qwen3", json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding"),
        ("mistral_window", json!({"layer_types": ["sliding_attention"]}), "layer_types"),
        ("mistral_window", json!({"sliding_window": 0}), "sliding_window"),
        ("qwen3_moe", json!({"num_experts_per_tok": 7}), "num_experts_per_tok"),
        ("qwen3_5_moe_text", json!({"norm_topk_prob": false}), "norm_topk_prob"),
        ("qwen3_5_moe_text", json!({"rope_parameters": yarn}), "yarn"),
        ("qwen3_5", json!({"quantization_config": {"quant_method": "fp8"}}), "quanti"),
        ("qwen3_5", json!({"architectures": ["Qwen3_5ForSequenceClassification"]}), "Classification"),
        ("qwen3_5", json!({"text_config": null}), "text_config"),
        ("qwen3_5", json!({"text_config": {"attn_output_gate": false}}), "attn_output_gate"),
        ("qwen3_5", json!({"text_config": {"linear_num_key_heads": 3}}), "linear_num_key_heads"),
        ("gemma3", json!({"text_config": {"final_logit_softcapping": 30.0}}), "final_logit_softcapping"),
        ("gemma3", json!({"text_config": {"use_bidirectional_attention": true}}), "bidirectional"),
        ("gemma3", json!({"text_config": {"hidden_activation": "relu"}}), "relu"),
        (
            "phi3",
            json!({"rope_parameters": {"type": "su", "short_factor": [1], "long_factor": [1]}}),
            "short_factor",
        ),
        ("smollm3", json!({"no_rope_layers": [1]}), "no_rope_layers"),
        ("granite", json!({"attention_bias": true}), "bias"),
        ("granite", json!({"logits_scaling": 0}), "logits_scaling"),
        ("olmo2", json!({"attention_bias": true}), "bias"),
        ("llama", json!({"quantization_config": {"quant_method": "awq", "bits": 4}}), "quanti"),
        ("llama", json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        ("qwen2", json!({"num_attention_heads": 0}), "num_attention_heads"),
        ("qwen3", json!({"head_dim": 23}), "head_dim"),
        ("llama", json!({"hidden_size": "large"}), "config.json"),
    ];
    for (family, changes, cause) in cases {
        assert_refused(Setup::at(&edited(family, changes)).try_load(), cause);
    }
}

#[test]
fn long_rope_keeps_to_the_short_context_unless_it_is_asked_for() {
    assert_refused(Setup { longest_row: 1281, ..Setup::of("phi3") }.plan(), "long_rope=true");
    let mut config = ModelConfig::read(&model("phi3")).unwrap();
    assert!(config.lengthen_rope().unwrap());
    assert_eq!(config.context(), 2048);
    assert!(!ModelConfig::read(&model("llama")).unwrap().lengthen_rope().unwrap());
}

#[test]
fn truncated_and_missing_files_are_named() {
    let files = [
        ("qwen2", "model.safetensors"),
        ("llama", "model-00002-of-00003.safetensors"),
        ("llama", "model.safetensors.index.json"),
        ("qwen3", "config.json"),
    ];
    for (family, name) in files {
        let folder = edited(family, json!({}));
        let file = folder.path().join(name);
        let bytes = fs::read(&file).unwrap();
        for len in [0, 5, 100, bytes.len() / 2, bytes.len() - 2] {
            fs::write(&file, &bytes[..len]).unwrap();
            assert_refused(Setup::at(&folder).try_load(), name);
        }
        fs::remove_file(&file).unwrap();
        assert_refused(Setup::at(&folder).try_load(), name.trim_end_matches(".index.json"));
    }
}

#[test]
fn weights_that_do_not_fit_the_config_are_named() {
    const NAME: &str = "model.layers.1.mlp.down_proj.weight";
    let edits: [fn(&mut BTreeMap<String, Weight>); 3] = [
        |weights| drop(weights.remove(NAME)),
        |weights| weights.get_mut(NAME).unwrap().shape.reverse(),
        |weights| weights.get_mut(NAME).unwrap().dtype = Dtype::I32,
    ];
    for edit in edits {
        assert_refused(Setup::at(&with_weights("qwen2", edit)).try_load(), NAME);
    }
    assert_refused(
        Setup::at(&edited("qwen2", json!({"tie_word_embeddings": false}))).try_load(),
        "lm_head.weight",
    );
}
