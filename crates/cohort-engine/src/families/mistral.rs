//! Mistral: Llama, perhaps with a sliding window.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::{Llama, pre_norm_layer};
use crate::decoder::Architecture;

pub fn read(config: ConfigFile) -> Result<Architecture> {
    let defaults =
        json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096});
    let mistral = Llama::read(config.with_defaults(defaults))?;
    let whole = mistral.with_layers(|_| pre_norm_layer(mistral.attention.clone(), mistral.mlp));
    let window = mistral.config.size_or("sliding_window", whole.context, usize::MAX)?;
    // If there are `layer_types`, they all say full attention.
    let is_windowed = window < whole.context && !mistral.config.has("layer_types");
    Ok(Architecture { sliding_window: is_windowed.then_some(window), ..whole })
}
