//! OLMo 2: a norm after each block and none before it, and norms across all heads of the queries and of the keys.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::Llama;
use crate::decoder::{AfterBlock, Architecture, AttentionSpec, LayerSpec, QueryKeyNorm, SublayerSpec};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    let olmo = Llama::read(config.with_defaults(json!({"rms_norm_eps": 1e-5})))?;
    let attention = AttentionSpec { norm: Some(QueryKeyNorm::AllHeads), ..olmo.attention.clone() };
    let layer = LayerSpec {
        mixer: SublayerSpec {
            after: AfterBlock::Norm("post_attention_layernorm"),
            ..SublayerSpec::of(attention)
        },
        feed_forward: SublayerSpec {
            after: AfterBlock::Norm("post_feedforward_layernorm"),
            ..SublayerSpec::of(olmo.mlp)
        },
    };
    Ok(olmo.with_layers(|_| layer.clone()))
}
