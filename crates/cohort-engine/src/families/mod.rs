//! Model families. Each file reads one `model_type`'s `config.json` as transformers does, and says which blocks its
//! layers have. An option that the decoder would ignore is refused.

mod config_file;
mod experts;
mod gemma3;
mod granite;
mod initial;
mod llama;
mod mistral;
mod olmo2;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod rope;
mod smollm3;

use serde_json::{Map, Value, json};

use self::config_file::{ConfigFile, Result};
pub use self::phi3::lengthen_rope;
use crate::decoder::Architecture;
use crate::weights::spelling::{GRANITE_EXPERTS, NESTED, PREFIXED};
use crate::weights::{RandomWeights, Spelling};

pub const TIED: &str = "tie_word_embeddings";
pub const QUANTIZATION: &str = "quantization_config";
/// Where a model with a vision tower describes its text model.
pub const TEXT_CONFIG: &str = "text_config";

struct Family {
    model_type: &'static str,
    /// Is given the config of the text model.
    read: fn(ConfigFile) -> Result<Architecture>,
    /// For a config that leaves out `pad_token_id`.
    padding_token: Option<u32>,
    spelling: Spelling,
}

const LLAMA: Family =
    Family { model_type: "llama", read: llama::read, padding_token: None, spelling: Spelling::PLAIN };
const WITH_UNTRAINED: Spelling = Spelling { has_untrained: true, ..Spelling::PLAIN };
const QWEN_WITH_VISION: Spelling = Spelling { renamed: NESTED, ..WITH_UNTRAINED };
const GEMMA: Family =
    Family { model_type: "gemma3_text", read: gemma3::read, padding_token: Some(0), ..LLAMA };

const FAMILIES: &[Family] = &[
    LLAMA,
    Family { model_type: "qwen2", read: qwen2::read, ..LLAMA },
    Family { model_type: "qwen3", read: qwen3::read, ..LLAMA },
    Family {
        model_type: "qwen3_moe",
        read: qwen3_moe::read,
        spelling: Spelling { splits_experts: true, ..Spelling::PLAIN },
        ..LLAMA
    },
    Family { model_type: "qwen3_5", read: qwen3_5::read, spelling: QWEN_WITH_VISION, ..LLAMA },
    Family { model_type: "qwen3_5_text", read: qwen3_5::read, spelling: WITH_UNTRAINED, ..LLAMA },
    Family {
        model_type: "qwen3_5_moe",
        read: qwen3_5::read_with_experts,
        spelling: QWEN_WITH_VISION,
        ..LLAMA
    },
    Family {
        model_type: "qwen3_5_moe_text",
        read: qwen3_5::read_with_experts,
        spelling: WITH_UNTRAINED,
        ..LLAMA
    },
    Family { model_type: "gemma3", spelling: Spelling { renamed: PREFIXED, ..WITH_UNTRAINED }, ..GEMMA },
    GEMMA,
    Family { model_type: "phi3", read: phi3::read, padding_token: Some(32_000), ..LLAMA },
    Family { model_type: "mistral", read: mistral::read, ..LLAMA },
    Family { model_type: "smollm3", read: smollm3::read, padding_token: Some(128_004), ..LLAMA },
    Family { model_type: "granite", read: granite::read, ..LLAMA },
    Family {
        model_type: "granitemoe",
        read: granite::read_with_experts,
        spelling: Spelling { renamed: GRANITE_EXPERTS, ..Spelling::PLAIN },
        ..LLAMA
    },
    Family { model_type: "olmo2", read: olmo2::read, padding_token: Some(1), ..LLAMA },
];

pub fn read(config: &Map<String, Value>) -> Result<Architecture> {
    let family = family_of(config)?;
    (family.read)(family.text_config(config)?)
}

pub fn random_weights(config: &Map<String, Value>, vocab_size: usize, seed: u64) -> Result<RandomWeights> {
    let family = family_of(config)?;
    let defaults = json!({"pad_token_id": family.padding_token});
    initial::read(&family.text_config(config)?.with_defaults(defaults), vocab_size, seed)
}

/// The kind of levels, such as `nf4`, if bitsandbytes has saved the model in 4 bits.
pub fn stored_levels(config: &Map<String, Value>) -> Option<&str> {
    levels_of(config.get(QUANTIZATION)?)
}

fn levels_of(quantization: &Value) -> Option<&str> {
    let is_bitsandbytes = quantization.get("quant_method").is_none_or(|method| method == "bitsandbytes");
    let levels = quantization["bnb_4bit_quant_type"].as_str().unwrap_or("fp4");
    (is_bitsandbytes && quantization["load_in_4bit"] == true).then_some(levels)
}

/// For a config that has been read.
pub fn spelling(config: &Map<String, Value>) -> Spelling {
    family_of(config).map_or(Spelling::PLAIN, |family| family.spelling)
}

impl Family {
    fn text_config(&self, config: &Map<String, Value>) -> Result<ConfigFile> {
        let whole = ConfigFile::new(config.clone());
        if !self.spelling.is_wrapped() {
            return Ok(whole);
        }
        let generates =
            |name: &str| name.ends_with("ForConditionalGeneration") || name.ends_with("ForCausalLM");
        whole.refuse_names("architectures", generates)?;
        let mut text: Map<String, Value> = whole.required(TEXT_CONFIG)?;
        text.remove("architectures");
        // These two are said of the model as a whole.
        for key in [TIED, QUANTIZATION].into_iter().filter(|key| whole.has(key)) {
            text.insert(key.to_owned(), config[key].clone());
        }
        Ok(ConfigFile::new(text))
    }
}

fn family_of(config: &Map<String, Value>) -> Result<&'static Family> {
    let model_type = config.get("model_type").unwrap_or(&Value::Null);
    FAMILIES.iter().find(|family| model_type == family.model_type).ok_or_else(|| {
        let known = Vec::from_iter(FAMILIES.iter().map(|family| family.model_type)).join(", ");
        format!("`model_type` {model_type} is not supported; choose a model of one of these types: {known}")
    })
}
