//! How a run draws and ends its replies, as `generation_config.json` tells it to other programs.

use serde_json::{Map, Value, json};

use super::files::{GENERATION_CONFIG, MODEL_CONFIG, SAVED_BY, TokenizerFiles};
use crate::data::shortest_float;
use crate::error::Result;

/// What is kept of the starting model's config. Its penalties, beams and banned tokens had no part in training.
const KEPT: [&str; 3] = ["bos_token_id", "pad_token_id", "cache_implementation"];

#[derive(Clone, Debug)]
pub struct Generation {
    /// `None` for a run that has drawn no replies. Its model keeps the generation config that it had.
    pub sampling: Option<Sampling>,
    /// Not for the generation config: with these in it, transformers refuses a plain call of `generate`.
    pub stop: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: usize,
    pub min_p: f32,
    pub repetition_penalty: f32,
    /// `None` leaves it to the program that runs the model.
    pub max_tokens: Option<usize>,
}

impl Sampling {
    /// As transformers reads the model's own generation config.
    pub(super) fn of_model(files: &TokenizerFiles) -> Result<Self> {
        let config = Value::Object(files.json(GENERATION_CONFIG)?);
        let number = |key: &str, default| config[key].as_f64().map_or(default, |number| number as f32);
        let count = |key: &str| config[key].as_u64().map(|count| count as usize);
        Ok(Self {
            temperature: if config["do_sample"] == true { number("temperature", 1.0) } else { 0.0 },
            top_p: number("top_p", 1.0),
            top_k: count("top_k").unwrap_or(50),
            min_p: number("min_p", 0.0),
            repetition_penalty: number("repetition_penalty", 1.0),
            max_tokens: count("max_new_tokens"),
        })
    }

    /// Every setting is written out, since each program has defaults of its own, such as a `top_k` of 40 or 50.
    pub(super) fn config(&self, files: &TokenizerFiles, end_tokens: &[u32]) -> Result<Map<String, Value>> {
        let sources = [files.json(GENERATION_CONFIG)?, files.json(MODEL_CONFIG)?, files.text_config()?];
        let kept = |key| sources.iter().find_map(|source| source.get(key).filter(|value| !value.is_null()));
        // transformers refuses a temperature of 0, and the others do not read `do_sample`.
        let (temperature, top_k) =
            if self.temperature == 0.0 { (1.0, 1) } else { (self.temperature, self.top_k) };
        let own = [
            ("eos_token_id", json!((!end_tokens.is_empty()).then_some(end_tokens))),
            ("do_sample", true.into()),
            ("temperature", shortest_float(temperature)),
            ("top_k", top_k.into()),
            ("top_p", shortest_float(self.top_p)),
            ("min_p", shortest_float(self.min_p)),
            ("repetition_penalty", shortest_float(self.repetition_penalty)),
            ("max_new_tokens", self.max_tokens.into()),
            (SAVED_BY.0, SAVED_BY.1.into()),
        ];
        let entries = KEPT.map(|key| (key, json!(kept(key)))).into_iter().chain(own);
        Ok(entries
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.to_owned(), value))
            .collect())
    }
}
