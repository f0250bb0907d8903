//! Model families. Each file reads one `model_type`'s `config.json` as transformers does, and says which blocks its
//! layers have. An option that the decoder would ignore is refused.

mod config_file;
mod granite;
mod initial;
mod llama;
mod mistral;
mod olmo2;
mod qwen2;
mod qwen3;
mod rope;
mod smollm3;

use serde_json::{Map, Value, json};

use self::config_file::{ConfigFile, Result};
use crate::decoder::Architecture;
use crate::weights::RandomWeights;

struct Family {
    model_type: &'static str,
    read: fn(ConfigFile) -> Result<Architecture>,
    /// For a config that leaves out `pad_token_id`.
    padding_token: Option<u32>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: "llama", read: llama::read, padding_token: None },
    Family { model_type: "qwen2", read: qwen2::read, padding_token: None },
    Family { model_type: "qwen3", read: qwen3::read, padding_token: None },
    Family { model_type: "mistral", read: mistral::read, padding_token: None },
    Family { model_type: "smollm3", read: smollm3::read, padding_token: Some(128_004) },
    Family { model_type: "granite", read: granite::read, padding_token: None },
    Family { model_type: "olmo2", read: olmo2::read, padding_token: Some(1) },
];

pub fn read(config: &Map<String, Value>) -> Result<Architecture> {
    (family_of(config)?.read)(ConfigFile::new(config.clone()))
}

pub fn random_weights(config: &Map<String, Value>, vocab_size: usize, seed: u64) -> Result<RandomWeights> {
    let defaults = json!({"pad_token_id": family_of(config)?.padding_token});
    initial::read(&ConfigFile::new(config.clone()).with_defaults(defaults), vocab_size, seed)
}

fn family_of(config: &Map<String, Value>) -> Result<&'static Family> {
    let model_type = config.get("model_type").unwrap_or(&Value::Null);
    FAMILIES.iter().find(|family| model_type == family.model_type).ok_or_else(|| {
        let known = Vec::from_iter(FAMILIES.iter().map(|family| family.model_type)).join(", ");
        format!("`model_type` {model_type} is not supported; choose a model of one of these types: {known}")
    })
}
