//! How a run draws and ends its replies, as `generation_config.json` tells it to other programs.

use serde_json::{Map, Value, json};

use super::files::{GENERATION_CONFIG, MODEL_CONFIG, TokenizerFiles};
use crate::error::Result;

/// Marks a generation config that was written here.
const SAVED_BY: (&str, &str) = ("saved_by", "cohort");
/// What is kept of the starting model's config. Its penalties, beams and banned tokens had no part in training.
const KEPT: [&str; 3] = ["bos_token_id", "pad_token_id", "cache_implementation"];

#[derive(Clone, Debug)]
pub struct Generation {
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: usize,
    pub min_p: f32,
    /// `None` leaves it to the program that runs the model.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
}

impl Generation {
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
            ("temperature", as_typed(temperature)),
            ("top_k", top_k.into()),
            ("top_p", as_typed(self.top_p)),
            ("min_p", as_typed(self.min_p)),
            ("repetition_penalty", 1.0.into()),
            ("max_new_tokens", self.max_tokens.into()),
            ("stop_strings", json!((!self.stop.is_empty()).then_some(&self.stop))),
            (SAVED_BY.0, SAVED_BY.1.into()),
        ];
        let entries = KEPT.map(|key| (key, json!(kept(key)))).into_iter().chain(own);
        Ok(entries
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.to_owned(), value))
            .collect())
    }
}

impl TokenizerFiles {
    /// Whether they hold the sampling settings and the prompt of a run.
    pub fn carry_a_runs_settings(&self) -> bool {
        self.json(GENERATION_CONFIG)
            .is_ok_and(|config| config.get(SAVED_BY.0).is_some_and(|by| by == SAVED_BY.1))
    }
}

/// 0.7, and not the 0.699999988 that widening it gives.
fn as_typed(number: f32) -> Value {
    number.to_string().parse::<f64>().ok().into()
}
