//! The text model of Qwen3.5, with or without experts. Most layers are Gated DeltaNet, and the others attention with a
//! gate on its output. Its norms multiply by 1 + w.
//!
//! Its RoPE has sections for the three axes of a video. Text has the same position on all, so they make no difference.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::{Llama, Variant, pre_norm_layer};
use super::{experts, rope};
use crate::decoder::{
    Architecture, AttentionSpec, BlockSpec, DeltaNetSpec, ExpertsSpec, QkvProjections, QueryKeyNorm,
};
use crate::weights::Form;

const MOST_TAPS: usize = 8;
const VARIANT: Variant =
    Variant { other_layer_type: Some("linear_attention"), rope: rope::partial, ..Variant::PLAIN };

pub fn read(config: ConfigFile) -> Result<Architecture> {
    let qwen = read_shared(config.with_defaults(json!({"num_key_value_heads": 4})))?;
    with_feed_forward(&qwen, qwen.mlp)
}

pub fn read_with_experts(config: ConfigFile) -> Result<Architecture> {
    let qwen = read_shared(config.with_defaults(json!({
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        // No layer has a dense feed-forward, so its configs give no width for one.
        "intermediate_size": 1,
    })))?;
    let config = &qwen.config;
    config.refuse_unless("norm_topk_prob", &[json!(true)])?;
    config.refuse_unless("mlp_only_layers", &[json!([])])?;
    config.refuse_unless("decoder_sparse_step", &[json!(1)])?;
    let experts = ExpertsSpec {
        shared_intermediate: Some(config.size("shared_expert_intermediate_size", 1 << 20)?),
        ..experts::read(config, "num_experts", "moe_intermediate_size")?
    };
    with_feed_forward(&qwen, experts)
}

fn read_shared(config: ConfigFile) -> Result<Llama> {
    config.refuse_if_on("attention_bias")?;
    config.refuse_if_on("use_sliding_window")?;
    config.refuse_unless("attn_output_gate", &[json!(true)])?;
    config.refuse_unless("output_gate_type", &[json!("silu"), json!("swish")])?;
    let defaults = json!({"head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25});
    Llama::read_as(VARIANT, config.with_defaults(defaults))
}

fn with_feed_forward(qwen: &Llama, feed_forward: impl BlockSpec + Copy + 'static) -> Result<Architecture> {
    let attention = AttentionSpec {
        norm: Some(QueryKeyNorm::EachHead),
        projections: QkvProjections::WithGates,
        ..qwen.attention.clone()
    };
    let delta_net = delta_net(&qwen.config)?;
    let interval = qwen.config.size_or("full_attention_interval", 4, usize::MAX)?;
    let is_recurrent = qwen.other_layers(|layer| (layer + 1) % interval != 0)?;
    let layer = |layer: usize| match is_recurrent[layer] {
        true => pre_norm_layer(delta_net, feed_forward),
        false => pre_norm_layer(attention.clone(), feed_forward),
    };
    Ok(Architecture { norm_form: Form::CENTRED_GAIN, ..qwen.with_layers(layer) })
}

fn delta_net(config: &ConfigFile) -> Result<DeltaNetSpec> {
    let spec = DeltaNetSpec {
        key_heads: config.size_or("linear_num_key_heads", 16, 1 << 10)?,
        key_dim: config.size_or("linear_key_head_dim", 128, 1 << 10)?,
        value_heads: config.size_or("linear_num_value_heads", 32, 1 << 10)?,
        value_dim: config.size_or("linear_value_head_dim", 128, 1 << 10)?,
        taps: config.size_or("linear_conv_kernel_dim", 4, MOST_TAPS)?,
    };
    if !spec.value_heads.is_multiple_of(spec.key_heads) || spec.taps == 1 {
        return Err("`linear_num_key_heads` must divide `linear_num_value_heads`, and `linear_conv_kernel_dim` must be \
                    at least 2"
            .into());
    }
    Ok(spec)
}
