//! Model families. Each file reads one `model_type`'s `config.json` as transformers does, and says which blocks its
//! layers have. An option that the decoder would ignore is refused.

mod config_file;
mod granite;
mod llama;
mod mistral;
mod olmo2;
mod qwen2;
mod qwen3;
mod rope;
mod smollm3;

use serde_json::{Map, Value};

use self::config_file::{ConfigFile, Result};
use crate::decoder::Architecture;

struct Family {
    model_type: &'static str,
    read: fn(ConfigFile) -> Result<Architecture>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: "llama", read: llama::read },
    Family { model_type: "qwen2", read: qwen2::read },
    Family { model_type: "qwen3", read: qwen3::read },
    Family { model_type: "mistral", read: mistral::read },
    Family { model_type: "smollm3", read: smollm3::read },
    Family { model_type: "granite", read: granite::read },
    Family { model_type: "olmo2", read: olmo2::read },
];

pub fn read(config: &Map<String, Value>) -> Result<Architecture> {
    let model_type = config.get("model_type").unwrap_or(&Value::Null);
    let family = FAMILIES.iter().find(|family| model_type == family.model_type).ok_or_else(|| {
        let known = Vec::from_iter(FAMILIES.iter().map(|family| family.model_type)).join(", ");
        format!("`model_type` {model_type} is not supported; choose a model of one of these types: {known}")
    })?;
    (family.read)(ConfigFile::new(config.clone()))
}
