//! Granite: Llama with multipliers for the embeddings, attention, each block's output and the logits.

use super::config_file::{ConfigFile, Result};
use super::llama::{Llama, pre_norm_layer};
use crate::decoder::{AfterBlock, Architecture, AttentionSpec};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    let granite = Llama::read(config)?;
    let factor = |key: &str| match granite.config.optional::<f32>(key)?.unwrap_or(1.0) {
        factor if factor.is_normal() && factor > 0.0 => Ok(factor),
        _ => Err(format!("`{key}` must be a positive number")),
    };
    let attention = AttentionSpec { scale: factor("attention_multiplier")?, ..granite.attention.clone() };
    let mut layer = pre_norm_layer(attention, granite.mlp);
    layer.mixer.after = AfterBlock::Scale(factor("residual_multiplier")?);
    layer.feed_forward.after = layer.mixer.after;
    Ok(Architecture {
        embedding_scale: factor("embedding_multiplier")?,
        logit_scale: factor("logits_scaling")?.recip(),
        ..granite.with_layers(|_| layer.clone())
    })
}
