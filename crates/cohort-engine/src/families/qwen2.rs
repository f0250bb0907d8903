//! Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::{Llama, pre_norm_layer};
use crate::decoder::{Architecture, AttentionSpec};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    let qwen = read_shared(config)?;
    let attention = AttentionSpec { qkv_bias: true, ..qwen.attention.clone() };
    Ok(qwen.with_layers(|_| pre_norm_layer(attention.clone(), qwen.mlp)))
}

/// What Qwen3 has too.
pub fn read_shared(config: ConfigFile) -> Result<Llama> {
    let qwen = Llama::read(config.with_defaults(json!({"max_position_embeddings": 32768})))?;
    // Without `layer_types`, the layers from `max_window_layers` on are the sliding ones.
    let first_sliding = qwen.config.optional("max_window_layers")?.unwrap_or(28);
    if !qwen.config.has("layer_types") && qwen.layer_count > first_sliding {
        qwen.config.refuse_if_on("use_sliding_window")?;
    }
    Ok(qwen)
}
