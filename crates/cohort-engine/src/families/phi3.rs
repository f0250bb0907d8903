//! Phi-3 and Phi-4: Llama with fused projections, and perhaps a window, partial RoPE or LongRoPE.
//!
//! LongRoPE has one set of factors for short sequences and one for long ones, and transformers changes over as a
//! sequence grows. A prefix could then not be shared, so here all sequences have the one set or the other.

use serde::Deserialize;
use serde_json::json;

use super::config_file::{ConfigFile, Result};
use super::llama::{LONGEST_CONTEXT, Llama, Variant, pre_norm_layer};
use super::rope::{self, RopeOptions};
use crate::decoder::{Architecture, AttentionSpec, MlpSpec, QkvProjections, Rope};

/// The longest sequence that counts as short.
const SHORT_CONTEXT: &str = "original_max_position_embeddings";

#[derive(Deserialize)]
struct LongRope {
    /// Each has a divisor for every frequency.
    short_factor: Vec<f32>,
    long_factor: Vec<f32>,
    /// How far the context was stretched.
    factor: Option<f64>,
    attention_factor: Option<f64>,
}

#[derive(Clone, Copy)]
enum Length {
    Short,
    Long,
}

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    config.refuse_if_on("lm_head_bias")?;
    let defaults = json!({"max_position_embeddings": 4096, SHORT_CONTEXT: 4096, "rms_norm_eps": 1e-5});
    let variant =
        Variant { rope: |config, head_dim| rope_for(Length::Short, config, head_dim), ..Variant::PLAIN };
    let phi = Llama::read_as(variant, config.with_defaults(defaults))?;
    let attention =
        AttentionSpec { window: phi.window()?, projections: QkvProjections::Fused, ..phi.attention.clone() };
    let mlp = MlpSpec { is_fused: true, ..phi.mlp };
    let short = phi.with_layers(|_| pre_norm_layer(attention.clone(), mlp));
    if !is_long_rope(&RopeOptions::of(&phi.config)?) {
        return Ok(short);
    }
    let rope = Some(rope_for(Length::Long, &phi.config, attention.shape.head_dim)?);
    let long =
        phi.with_layers(|_| pre_norm_layer(AttentionSpec { rope: rope.clone(), ..attention.clone() }, mlp));
    let context = phi.config.size(SHORT_CONTEXT, LONGEST_CONTEXT)?.min(long.context);
    Ok(Architecture { context, with_long_rope: Some(Box::new(long)), ..short })
}

/// The first models of this family had two other names for it.
fn is_long_rope(options: &RopeOptions) -> bool {
    options.kind().is_some_and(|kind| ["longrope", "su", "yarn"].iter().any(|name| kind == name))
}

fn rope_for(length: Length, config: &ConfigFile, head_dim: usize) -> Result<Rope> {
    let options = RopeOptions::of(config)?;
    if !is_long_rope(&options) {
        return rope::partial(config, head_dim);
    }
    let scaling: LongRope = options.scaling()?;
    let (key, divisors) = match length {
        Length::Short => ("short_factor", &scaling.short_factor),
        Length::Long => ("long_factor", &scaling.long_factor),
    };
    let width = options.width(head_dim)?;
    if divisors.len() != width / 2 {
        return Err(format!("`{key}` has {} numbers, and must have {}", divisors.len(), width / 2));
    }
    let short_context = config.size(SHORT_CONTEXT, LONGEST_CONTEXT)? as f64;
    let context = config.size("max_position_embeddings", LONGEST_CONTEXT)? as f64;
    let stretch = scaling.factor.unwrap_or(context / short_context).max(1.0);
    rope::checked(Rope {
        frequencies: options
            .periods(width)?
            .zip(divisors)
            .map(|(period, divisor)| (divisor * period).recip())
            .collect(),
        factor: scaling.attention_factor.unwrap_or((1.0 + stretch.ln() / short_context.ln()).sqrt()) as f32,
    })
}
