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
    // The decoder has no window. Within the window's length none is needed, so that is as far as the model goes.
    let window = mistral.config.size_or("sliding_window", whole.context, usize::MAX)?;
    Ok(Architecture { context: whole.context.min(window), ..whole })
}
