//! Qwen3: no biases, and a norm on each head of the queries and keys.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::pre_norm_layer;
use super::qwen2;
use crate::decoder::{Architecture, AttentionSpec, QueryKeyNorm};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    let qwen = qwen2::read_shared(config.with_defaults(json!({"head_dim": 128})))?;
    let attention = AttentionSpec { norm: Some(QueryKeyNorm::EachHead), ..qwen.attention.clone() };
    Ok(qwen.with_layers(|_| pre_norm_layer(attention.clone(), qwen.mlp)))
}
