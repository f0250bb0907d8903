//! The frequencies of the rotary position embedding.

use std::f32::consts::TAU;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::config_file::{ConfigFile, Result, unsupported};

/// Slows the low frequencies by `factor`, keeps the high ones, and blends those between.
#[derive(Deserialize)]
struct Llama3 {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

/// They are rounded to f32 at the same points as in transformers, since positions multiply any difference.
pub fn frequencies(config: &ConfigFile, head_dim: usize) -> Result<Arc<[f32]>> {
    // transformers 5 keeps everything in `rope_parameters`; 4 has `rope_scaling`, and the rest at the top.
    // Of the two, it reads only the first that is not empty.
    let scaling = config.optional::<Value>("rope_scaling")?.filter(|options| *options != json!({}));
    let nested = scaling.or(config.optional("rope_parameters")?).unwrap_or_default();
    let option = |key: &str| {
        let found = nested.get(key).filter(|value| !value.is_null());
        found.map_or_else(|| config.optional::<Value>(key), |value| Ok(Some(value.clone())))
    };
    if let Some(share) = option("partial_rotary_factor")?.filter(|share| share.as_f64() != Some(1.0)) {
        return Err(unsupported(&format!("`partial_rotary_factor` {share}")));
    }
    let theta = option("rope_theta")?.map_or(Some(10_000.0), |theta| theta.as_f64());
    let theta = theta.filter(|&theta| theta > 0.0).ok_or("`rope_theta` must be a positive number")?;
    let scaling = read_scaling(&nested)?;

    let plain = |i: usize| (theta.powf((i as f32 / head_dim as f32).into()) as f32).recip();
    let scaled = |frequency| scaling.as_ref().map_or(frequency, |scaling| scaling.apply(frequency));
    Ok((0..head_dim).step_by(2).map(plain).map(scaled).collect())
}

fn read_scaling(options: &Value) -> Result<Option<Llama3>> {
    match options.get("rope_type").or(options.get("type")) {
        None => Ok(None),
        Some(kind) if kind == "default" => Ok(None),
        Some(kind) if kind == "llama3" => {
            Llama3::deserialize(options).map(Some).map_err(|cause| format!("in the RoPE scaling: {cause}"))
        }
        Some(kind) => Err(unsupported(&format!("RoPE scaling with `rope_type` {kind}"))),
    }
}

impl Llama3 {
    fn apply(&self, frequency: f32) -> f32 {
        let turns = self.original_max_position_embeddings / (TAU / frequency);
        let kept =
            ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / self.factor + kept * frequency
    }
}
