//! Granite: Llama with multipliers for the embeddings, attention, each block's output and the logits, and perhaps with
//! experts.

use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::experts;
use super::llama::{Llama, pre_norm_layer};
use crate::decoder::{AfterBlock, Architecture, AttentionSpec, BlockSpec, ExpertsSpec};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    let granite = Llama::read(config)?;
    with_feed_forward(&granite, granite.mlp)
}

pub fn read_with_experts(config: ConfigFile) -> Result<Architecture> {
    let granite =
        Llama::read(config.with_defaults(json!({"num_local_experts": 8, "num_experts_per_tok": 2})))?;
    let experts = ExpertsSpec {
        router_module: "block_sparse_moe.router",
        experts_module: "block_sparse_moe.experts",
        ..experts::read(&granite.config, "num_local_experts", "intermediate_size")?
    };
    with_feed_forward(&granite, experts)
}

fn with_feed_forward(granite: &Llama, feed_forward: impl BlockSpec + 'static) -> Result<Architecture> {
    granite.config.refuse_if_on("attention_bias")?;
    let factor = |key: &str| granite.config.positive(key, 1.0);
    let attention = AttentionSpec { scale: factor("attention_multiplier")?, ..granite.attention.clone() };
    let mut layer = pre_norm_layer(attention, feed_forward);
    layer.mixer.after = AfterBlock::Scale(factor("residual_multiplier")?);
    layer.feed_forward.after = layer.mixer.after;
    Ok(Architecture {
        embedding_scale: factor("embedding_multiplier")?,
        logit_scale: factor("logits_scaling")?.recip(),
        ..granite.with_layers(|_| layer.clone())
    })
}
