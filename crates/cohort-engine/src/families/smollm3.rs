//! SmolLM3: Llama with no rotary embedding in every fourth layer.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::{Llama, Variant, pre_norm_layer};
use super::qwen2::window_in_use;
use crate::decoder::{Architecture, AttentionSpec};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": true,
    }));
    config.refuse_if_on("attention_bias")?;
    let smol = Llama::read_as(Variant::WINDOWED, config)?;
    let has_rope = layers_with_rope(&smol)?;
    let windows = smol.windows(window_in_use(&smol)?, |layer| !has_rope[layer])?;
    Ok(smol.with_layers(|layer| {
        let rope = smol.attention.rope.clone().filter(|_| has_rope[layer]);
        pre_norm_layer(AttentionSpec { rope, window: windows[layer], ..smol.attention.clone() }, smol.mlp)
    }))
}

fn layers_with_rope(smol: &Llama) -> Result<Vec<bool>> {
    // Despite its name, the list has a 1 for each layer that has RoPE.
    match smol.config.optional::<Vec<u8>>("no_rope_layers")? {
        Some(flags) if flags.len() < smol.layer_count => Err("`no_rope_layers` must list every layer".into()),
        Some(flags) => Ok(flags.iter().map(|&flag| flag != 0).collect()),
        None => {
            let interval = smol.config.size_or("no_rope_layer_interval", 4, usize::MAX)?;
            Ok((1..=smol.layer_count).map(|number| number % interval != 0).collect())
        }
    }
}
