//! Qwen3 with experts, in all layers or in some.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::{Variant, pre_norm_layer};
use super::{experts, qwen2};
use crate::decoder::{Architecture, AttentionSpec, ExpertsSpec, QueryKeyNorm};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    let defaults = json!({
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    });
    let qwen = qwen2::read_shared(Variant::PLAIN, config.with_defaults(defaults))?;
    let config = &qwen.config;
    let attention = AttentionSpec {
        norm: Some(QueryKeyNorm::EachHead),
        window: qwen2::window_in_use(&qwen)?,
        ..qwen.attention.clone()
    };
    // transformers 5 writes the first name, and 4 the second.
    let count_key = if config.has("num_local_experts") { "num_local_experts" } else { "num_experts" };
    let experts = ExpertsSpec {
        renormalises: config.is_on("norm_topk_prob")?,
        ..experts::read(config, count_key, "moe_intermediate_size")?
    };
    let interval = config.size_or("decoder_sparse_step", 1, usize::MAX)?;
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    Ok(qwen.with_layers(|layer| match (layer + 1) % interval == 0 && !dense_layers.contains(&layer) {
        true => pre_norm_layer(attention.clone(), experts),
        false => pre_norm_layer(attention.clone(), qwen.mlp),
    }))
}
