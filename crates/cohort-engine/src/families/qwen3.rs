//! Qwen3: no biases, and a norm on each head of the queries and keys.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::Variant;
use super::qwen2;
use crate::decoder::{Architecture, AttentionSpec, QueryKeyNorm};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    let qwen = qwen2::read_shared(Variant::WINDOWED, config.with_defaults(json!({"head_dim": 128})))?;
    qwen2::with_attention(
        &qwen,
        &AttentionSpec { norm: Some(QueryKeyNorm::EachHead), ..qwen.attention.clone() },
    )
}
