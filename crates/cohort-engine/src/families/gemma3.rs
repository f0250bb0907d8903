//! The text model of Gemma 3. Each block has a norm before and after it, which multiplies by 1 + w. Most layers attend
//! within a window, and those have a RoPE of their own.

use cohort_ops::Nonlinearity;
use serde_json::{Map, Value, json};

use super::config_file::{ConfigFile, Result};
use super::llama::{FULL_ATTENTION, Llama, SLIDING_ATTENTION, Variant};
use super::rope::RopeOptions;
use crate::decoder::{AfterBlock, Architecture, AttentionSpec, LayerSpec, QueryKeyNorm, Rope, SublayerSpec};
use crate::weights::Form;

const VARIANT: Variant = Variant {
    rope: full_rope,
    activation_key: "hidden_activation",
    activation_names: &["gelu_pytorch_tanh", "gelu_new"],
    activation: Nonlinearity::Gelu,
    ..Variant::WINDOWED
};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    // The configs of the models with a vision tower leave out all that is as here.
    let config = config.with_defaults(json!({
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "tie_word_embeddings": true,
    }));
    config.refuse_if_on("attention_bias")?;
    config.refuse_if_on("use_bidirectional_attention")?;
    config.refuse_unless("final_logit_softcapping", &[])?;
    config.refuse_unless("attn_logit_softcapping", &[])?;
    let gemma = Llama::read_as(VARIANT, config)?;
    let full = AttentionSpec {
        scale: gemma.config.positive("query_pre_attn_scalar", 256.0)?.sqrt().recip(),
        norm: Some(QueryKeyNorm::EachHead),
        ..gemma.attention.clone()
    };
    let sliding_rope = sliding_rope(&gemma.config, full.shape.head_dim)?;
    let pattern = gemma.config.size_or("sliding_window_pattern", 6, usize::MAX)?;
    let windows = gemma.windows(gemma.window()?, |layer| (layer + 1) % pattern != 0)?;
    let layer = |layer: usize| {
        let attention = match windows[layer] {
            None => full.clone(),
            window => AttentionSpec { window, rope: Some(sliding_rope.clone()), ..full.clone() },
        };
        LayerSpec {
            mixer: SublayerSpec {
                norm_before: Some("input_layernorm"),
                after: AfterBlock::Norm("post_attention_layernorm"),
                ..SublayerSpec::of(attention)
            },
            feed_forward: SublayerSpec {
                norm_before: Some("pre_feedforward_layernorm"),
                after: AfterBlock::Norm("post_feedforward_layernorm"),
                ..SublayerSpec::of(gemma.mlp)
            },
        }
    };
    let plain = gemma.with_layers(layer);
    Ok(Architecture { embedding_scale: (plain.hidden as f32).sqrt(), norm_form: Form::CENTRED_GAIN, ..plain })
}

/// transformers 4 keeps its options at the top and in `rope_scaling`, which hold for these layers alone.
fn full_rope(config: &ConfigFile, head_dim: usize) -> Result<Rope> {
    let mut options = options_for(config, FULL_ATTENTION)?;
    options.extend(config.optional::<Map<_, _>>("rope_scaling")?.unwrap_or_default());
    options.entry("rope_theta").or_insert(config.optional("rope_theta")?.unwrap_or(json!(1e6)));
    // Scaling that is named only by `type` is one that transformers would pass over.
    if let Some(kind) = options.get("type").filter(|&kind| options.get("rope_type") != Some(kind)) {
        return Err(format!("the RoPE scaling has the `type` {kind}; name it as `rope_type` too"));
    }
    RopeOptions { config, nested: options.into() }.whole(head_dim)
}

fn sliding_rope(config: &ConfigFile, head_dim: usize) -> Result<Rope> {
    let mut options = options_for(config, SLIDING_ATTENTION)?;
    options.entry("rope_theta").or_insert(config.optional("rope_local_base_freq")?.unwrap_or(json!(1e4)));
    RopeOptions { config, nested: options.into() }.whole(head_dim)
}

/// transformers 5 has them by the type of layer.
fn options_for(config: &ConfigFile, layer_type: &str) -> Result<Map<String, Value>> {
    let by_type: Map<String, Value> = config.optional("rope_parameters")?.unwrap_or_default();
    if let Some(key) = by_type.keys().find(|key| ![FULL_ATTENTION, SLIDING_ATTENTION].contains(&key.as_str()))
    {
        return Err(format!(
            "`rope_parameters` has {key:?}; give it under {FULL_ATTENTION:?} or {SLIDING_ATTENTION:?}"
        ));
    }
    Ok(ConfigFile::new(by_type).optional(layer_type)?.unwrap_or_default())
}
