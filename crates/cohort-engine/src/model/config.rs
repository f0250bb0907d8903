//! `config.json`, as transformers 4 and 5 write it. An option that the decoder lacks is refused.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::rope::Rope;
use super::{Adapter, Layout};
use crate::{Error, Result};

pub(super) const CONFIG_FILE: &str = "config.json";

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub vocab_size: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// With one, only it is trained. The file never has one.
    pub adapter: Option<Adapter>,
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) norm_eps: f32,
    pub(crate) tied_embeddings: bool,
    pub(crate) qkv_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    pub(crate) head_norms: bool,
    pub(crate) rope_frequencies: Vec<f32>,
    /// The file as it was read, to be saved beside trained weights.
    pub(super) source: Map<String, Value>,
}

/// What a `model_type` implies, beyond the fields of its config.
#[derive(Clone, Copy)]
struct Family {
    model_type: &'static str,
    qkv_bias: bool,
    head_norms: bool,
    heeds_use_sliding_window: bool,
    /// For a config that leaves them out. Without the first, the heads share out the hidden size.
    usual_head_dim: Option<usize>,
    usual_context: usize,
}

const LLAMA: Family = Family {
    model_type: "llama",
    qkv_bias: false,
    head_norms: false,
    heeds_use_sliding_window: false,
    usual_head_dim: None,
    usual_context: 2048,
};
const QWEN: Family = Family { heeds_use_sliding_window: true, usual_context: 32768, ..LLAMA };
const FAMILIES: &[Family] = &[
    LLAMA,
    Family { model_type: "qwen2", qkv_bias: true, ..QWEN },
    Family { model_type: "qwen3", head_norms: true, usual_head_dim: Some(128), ..QWEN },
];

#[derive(Deserialize)]
struct Fields {
    architectures: Option<Vec<String>>,
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    quantization_config: Option<Value>,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let text = std::fs::read_to_string(&path).map_err(|cause| {
            Error::file(
                &path,
                format!("{cause}; `model` must be a hub id or a folder in Hugging Face layout"),
            )
        })?;
        let source = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| Error::file(&path, format!("not a JSON object ({cause}); download it again")))?;
        Self::parse(source).map_err(|cause| Error::file(&path, cause))
    }

    pub fn parameters(&self) -> usize {
        Layout::new(self).base.len
    }

    pub fn trained_parameters(&self) -> usize {
        Layout::new(self).trained().len
    }

    pub(crate) fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub(crate) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    fn parse(source: Map<String, Value>) -> std::result::Result<Self, String> {
        let name = source.get("model_type").unwrap_or(&Value::Null);
        let &family = FAMILIES.iter().find(|family| name == family.model_type).ok_or_else(|| {
            let known = Vec::from_iter(FAMILIES.iter().map(|family| family.model_type)).join(", ");
            format!("`model_type` {name} is not supported; choose a model of one of these types: {known}")
        })?;
        let fields = Fields::deserialize(&source).map_err(|cause| format!("{cause}; download it again"))?;
        if let Some(option) = fields.unsupported(family) {
            return Err(unsupported(&option));
        }
        // The limits are far above any real model's, and keep every size computed from these within 64 bits.
        let within = |name: &str, value: usize, limit: usize| match value {
            1.. if value <= limit => Ok(value),
            _ => Err(format!("`{name}` is {value}, and must be from 1 to {limit}")),
        };
        let hidden = within("hidden_size", fields.hidden_size, 1 << 20)?;
        let heads = within("num_attention_heads", fields.num_attention_heads, 1 << 10)?;
        let kv_heads = within("num_key_value_heads", fields.num_key_value_heads.unwrap_or(heads), heads)?;
        let usual_head_dim = family.usual_head_dim.unwrap_or(hidden / heads);
        let head_dim = within("head_dim", fields.head_dim.unwrap_or(usual_head_dim), 1 << 10)?;
        if heads % kv_heads != 0 || head_dim % 2 != 0 {
            return Err(
                "`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` must be even".into(),
            );
        }
        Ok(Self {
            vocab_size: within("vocab_size", fields.vocab_size, 1 << 24)?,
            context: within(
                "max_position_embeddings",
                fields.max_position_embeddings.unwrap_or(family.usual_context),
                1 << 24,
            )?,
            adapter: None,
            layers: within("num_hidden_layers", fields.num_hidden_layers, 1 << 10)?,
            hidden,
            intermediate: within("intermediate_size", fields.intermediate_size, 1 << 20)?,
            heads,
            kv_heads,
            head_dim,
            norm_eps: fields.rms_norm_eps.unwrap_or(1e-6),
            tied_embeddings: fields.tie_word_embeddings.unwrap_or(false),
            qkv_bias: family.qkv_bias,
            head_norms: family.head_norms,
            rope_frequencies: Rope::read(&source)?.frequencies(head_dim),
            source,
        })
    }
}

impl Fields {
    /// The first option that asks for something which the decoder does not do.
    fn unsupported(&self, family: Family) -> Option<String> {
        let other = |key: &str, values: &[String], ours: fn(&str) -> bool| {
            values.iter().find(|value| !ours(value)).map(|value| format!("`{key}` {value:?}"))
        };
        // Without `layer_types`, the layers from `max_window_layers` on are the sliding ones.
        let slides = family.heeds_use_sliding_window
            && self.use_sliding_window == Some(true)
            && self.layer_types.is_none()
            && self.max_window_layers.unwrap_or(28) < self.num_hidden_layers;
        let switches = [
            ("`quantization_config`", self.quantization_config.is_some()),
            ("`attention_bias`", !family.qkv_bias && self.attention_bias == Some(true)),
            ("`mlp_bias`", self.mlp_bias == Some(true)),
            ("`use_sliding_window`", slides),
        ];
        (switches.into_iter().find(|(_, on)| *on).map(|(name, _)| name.to_owned()))
            .or(other("architectures", self.architectures.as_deref().unwrap_or(&[]), |name| {
                name.ends_with("ForCausalLM")
            }))
            .or(other("hidden_act", self.hidden_act.as_slice(), |name| matches!(name, "silu" | "swish")))
            .or(other("layer_types", self.layer_types.as_deref().unwrap_or(&[]), |name| {
                name == "full_attention"
            }))
    }
}

pub(super) fn unsupported(option: &str) -> String {
    format!("{option} is not supported; choose a model without it")
}
