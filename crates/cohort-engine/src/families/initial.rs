//! What a `config.json` says of a new model's weights. Only `init=random` reads it, so no other model is refused for it.

use super::config_file::{ConfigFile, Result};
use crate::weights::RandomWeights;

const USUAL_DEVIATION: f32 = 0.02;

/// The family's default for `pad_token_id` must be in `config` already.
pub fn read(config: &ConfigFile, vocab_size: usize, seed: u64) -> Result<RandomWeights> {
    // transformers takes a 0 for a gap.
    let given = config.optional::<f32>("initializer_range")?.filter(|&deviation| deviation != 0.0);
    let deviation = given.unwrap_or(USUAL_DEVIATION);
    if !(deviation.is_normal() && deviation > 0.0) {
        return Err(format!("`initializer_range` must be a positive number, such as {USUAL_DEVIATION}"));
    }
    let rows = vocab_size as i64;
    let padding_row = match config.optional::<i64>("pad_token_id")? {
        None => None,
        // As in PyTorch, a negative one counts from the end.
        Some(id) if (-rows..rows).contains(&id) => Some(id.rem_euclid(rows) as usize),
        Some(id) => {
            return Err(format!(
                "`pad_token_id` is {id}, outside the vocabulary of {rows}; set it to a token's id, or to null"
            ));
        }
    };
    Ok(RandomWeights { seed, deviation, padding_row })
}
