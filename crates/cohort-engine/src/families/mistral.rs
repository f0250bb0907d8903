//! Mistral: Llama, perhaps with a sliding window.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::{Llama, Variant, pre_norm_layer};
use crate::decoder::{Architecture, AttentionSpec};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    let defaults =
        json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096});
    let mistral = Llama::read_as(Variant::WINDOWED, config.with_defaults(defaults))?;
    let windows = mistral.windows(mistral.window()?, |_| true)?;
    Ok(mistral.with_layers(|layer| {
        pre_norm_layer(AttentionSpec { window: windows[layer], ..mistral.attention.clone() }, mistral.mlp)
    }))
}
