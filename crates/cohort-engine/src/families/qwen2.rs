//! Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::{Llama, Variant, pre_norm_layer};
use crate::decoder::{Architecture, AttentionSpec};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    let qwen = read_shared(Variant::WINDOWED, config)?;
    with_attention(&qwen, &AttentionSpec { qkv_bias: true, ..qwen.attention.clone() })
}

/// What Qwen3 has too.
pub fn read_shared(variant: Variant, config: ConfigFile) -> Result<Llama> {
    Llama::read_as(
        variant,
        config.with_defaults(json!({"max_position_embeddings": 32768, "sliding_window": 4096})),
    )
}

/// Many configs name a window that they do not use.
pub fn window_in_use(model: &Llama) -> Result<Option<usize>> {
    if model.config.is_on("use_sliding_window")? { model.window() } else { Ok(None) }
}

pub fn with_attention(qwen: &Llama, attention: &AttentionSpec) -> Result<Architecture> {
    let first_sliding = qwen.config.optional("max_window_layers")?.unwrap_or(28);
    let windows = qwen.windows(window_in_use(qwen)?, |layer| layer >= first_sliding)?;
    Ok(qwen.with_layers(|layer| {
        pre_norm_layer(AttentionSpec { window: windows[layer], ..attention.clone() }, qwen.mlp)
    }))
}
