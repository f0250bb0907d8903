//! Phi-3 and Phi-4: Llama with fused projections, and perhaps a window, partial RoPE or LongRoPE.
//!
//! LongRoPE has one set of factors for short sequences and one for long ones, and transformers changes over as a
//! sequence grows. A prefix could then not be shared, so here all sequences have the short set, and must be short. To
//! use the long set, [`lengthen_rope`] puts it in the place of the short one.

use serde::Deserialize;
use serde_json::{Map, Value, json};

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

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    config.refuse_if_on("lm_head_bias")?;
    let defaults = json!({"max_position_embeddings": 4096, SHORT_CONTEXT: 4096, "rms_norm_eps": 1e-5});
    let phi = Llama::read_as(Variant { rope: short_rope, ..Variant::PLAIN }, config.with_defaults(defaults))?;
    let attention =
        AttentionSpec { window: phi.window()?, projections: QkvProjections::Fused, ..phi.attention.clone() };
    let mlp = MlpSpec { is_fused: true, ..phi.mlp };
    let mut architecture = phi.with_layers(|_| pre_norm_layer(attention.clone(), mlp));
    if long_rope(&RopeOptions::of(&phi.config)?)?.is_some_and(|rope| rope.short_factor != rope.long_factor) {
        architecture.context = architecture.context.min(phi.config.size(SHORT_CONTEXT, LONGEST_CONTEXT)?);
    }
    Ok(architecture)
}

/// Edits a config so that every reader takes the long factors at every length. False if it has none.
pub fn lengthen_rope(config: &mut Map<String, Value>) -> bool {
    let mut has_long_factors = false;
    for (_, options) in
        config.iter_mut().filter(|(key, _)| ["rope_scaling", "rope_parameters"].contains(&key.as_str()))
    {
        if let Some(long) = options.get("long_factor").cloned() {
            options["short_factor"] = long;
            has_long_factors = true;
        }
    }
    has_long_factors
}

/// The first models of this family had two other names for it.
fn long_rope(options: &RopeOptions) -> Result<Option<LongRope>> {
    let is_long_rope =
        options.kind().is_some_and(|kind| ["longrope", "su", "yarn"].iter().any(|name| kind == name));
    is_long_rope.then(|| options.scaling()).transpose()
}

fn short_rope(config: &ConfigFile, head_dim: usize) -> Result<Rope> {
    let options = RopeOptions::of(config)?;
    let Some(scaling) = long_rope(&options)? else { return rope::partial(config, head_dim) };
    let width = options.width(head_dim)?;
    let divisors = &scaling.short_factor;
    if [divisors.len(), scaling.long_factor.len()] != [width / 2; 2] {
        return Err(format!("`short_factor` and `long_factor` must each have {} numbers", width / 2));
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
