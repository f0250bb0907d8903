//! The frequencies of the rotary position embedding.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::config_file::{ConfigFile, Result, unsupported};
use crate::decoder::Rope;

/// What a config says of one rotary embedding.
pub struct RopeOptions<'a> {
    pub config: &'a ConfigFile,
    /// The object that has them. One that it lacks is looked for at the top of the config.
    pub nested: Value,
}

/// Slows the low frequencies by `factor`, keeps the high ones, and blends those between.
#[derive(Deserialize)]
struct Llama3 {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

/// Slows all frequencies alike.
#[derive(Deserialize)]
struct Linear {
    factor: f32,
}

/// For a family whose heads are turned whole.
pub fn whole(config: &ConfigFile, head_dim: usize) -> Result<Rope> {
    RopeOptions::of(config)?.whole(head_dim)
}

/// For one that turns as much of a head as `partial_rotary_factor` says.
pub fn partial(config: &ConfigFile, head_dim: usize) -> Result<Rope> {
    let options = RopeOptions::of(config)?;
    options.scaled(options.width(head_dim)?)
}

impl<'a> RopeOptions<'a> {
    pub fn of(config: &'a ConfigFile) -> Result<Self> {
        // transformers 5 keeps everything in `rope_parameters`; 4 has `rope_scaling`, and the rest at the top.
        // Of the two, it reads only the first that is not empty.
        let scaling = config.optional::<Value>("rope_scaling")?.filter(|options| *options != json!({}));
        Ok(Self { config, nested: scaling.or(config.optional("rope_parameters")?).unwrap_or_default() })
    }

    pub fn whole(&self, head_dim: usize) -> Result<Rope> {
        match self.get("partial_rotary_factor")?.filter(|share| share.as_f64() != Some(1.0)) {
            Some(share) => Err(unsupported(&format!("`partial_rotary_factor` {share}"))),
            None => self.scaled(head_dim),
        }
    }

    pub fn kind(&self) -> Option<&Value> {
        self.nested.get("rope_type").or(self.nested.get("type")).filter(|&kind| kind != "default")
    }

    /// How many values of a head are turned.
    pub fn width(&self, head_dim: usize) -> Result<usize> {
        let share = self.get("partial_rotary_factor")?.map_or(Some(1.0), |share| share.as_f64());
        let width = share.map(|share| (head_dim as f64 * share) as usize);
        width.filter(|width| (2..=head_dim).contains(width) && width % 2 == 0).ok_or_else(|| {
            format!("`partial_rotary_factor` must leave an even number of a head's {head_dim} values to turn")
        })
    }

    /// One over each frequency, before any scaling. Here and below, values are rounded to f32 at the same points as in
    /// transformers, since positions multiply any difference.
    pub fn periods(&self, width: usize) -> Result<impl Iterator<Item = f32> + use<>> {
        let theta = self.get("rope_theta")?.map_or(Some(10_000.0), |theta| theta.as_f64());
        let theta = theta.filter(|&theta| theta > 0.0).ok_or("`rope_theta` must be a positive number")?;
        Ok((0..width).step_by(2).map(move |i| theta.powf((i as f32 / width as f32).into()) as f32))
    }

    pub fn scaling<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.nested).map_err(|cause| format!("in the RoPE scaling: {cause}"))
    }

    fn get(&self, key: &str) -> Result<Option<Value>> {
        let found = self.nested.get(key).filter(|value| !value.is_null());
        found.map_or_else(|| self.config.optional(key), |value| Ok(Some(value.clone())))
    }

    fn scaled(&self, width: usize) -> Result<Rope> {
        let plain = self.periods(width)?.map(f32::recip);
        let frequencies = match self.kind() {
            None => plain.collect(),
            Some(kind) if kind == "llama3" => {
                let scaling = self.scaling::<Llama3>()?;
                plain.map(|frequency| scaling.apply(frequency)).collect()
            }
            Some(kind) if kind == "linear" => {
                let Linear { factor } = self.scaling()?;
                plain.map(|frequency| frequency / factor).collect()
            }
            Some(kind) => return Err(unsupported(&format!("RoPE scaling with `rope_type` {kind}"))),
        };
        checked(Rope { frequencies, factor: 1.0 })
    }
}

pub fn checked(rope: Rope) -> Result<Rope> {
    let is_sound =
        rope.frequencies.iter().chain([&rope.factor]).all(|value| value.is_finite() && *value >= 0.0);
    if is_sound { Ok(rope) } else { Err("the factors of the RoPE scaling must be positive numbers".into()) }
}

impl Llama3 {
    fn apply(&self, frequency: f32) -> f32 {
        let turns = self.original_max_position_embeddings / (TAU / frequency);
        let kept =
            ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / self.factor + kept * frequency
    }
}
