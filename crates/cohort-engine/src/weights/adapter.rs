//! LoRA: which projections get a low-rank addition, `W x + scale * B (A x)`, and its files in PEFT's format.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::StoredTensors;
use crate::{Error, Result};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// Cohort's own. It is a file apart because PEFT warns of keys that it does not know.
pub const BASE_CHECKSUM: &str = "base_checksum.json";
/// Every linear layer but the output layer.
pub const PROJECTIONS: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
const LARGEST_RANK: usize = 4096;
/// PEFT's options that would change the result. Each must be off.
const LACKING: [&str; 13] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
];

#[derive(Clone, Debug)]
pub struct Adapter {
    pub rank: usize,
    pub alpha: f64,
    /// Whether `alpha` is divided by the root of the rank, and not by the rank.
    pub is_rank_stabilised: bool,
    /// Among [`PROJECTIONS`].
    pub targets: Vec<String>,
    pub start: AdapterStart,
    /// The model that it adapts, as the user would name it.
    pub base: String,
    /// Of that model's weights. An adapter from elsewhere has none.
    pub base_checksum: Option<u32>,
}

#[derive(Clone, Debug)]
pub enum AdapterStart {
    /// A is random and B is zero, so the model starts as its base.
    Fresh {
        seed: u64,
    },
    Folder(PathBuf),
    /// Of a run that trained this adapter.
    Checkpoint(PathBuf),
}

#[derive(Deserialize)]
struct Fields {
    peft_type: String,
    r: usize,
    lora_alpha: f64,
    use_rslora: Option<bool>,
    base_model_name_or_path: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Adapter {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(ADAPTER_CONFIG);
        let text = std::fs::read_to_string(&path).map_err(|cause| Error::file(&path, cause))?;
        let fields: Fields = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| Error::file(&path, cause))?;
        let is_on = |name: &&&str| {
            fields
                .others
                .get(**name)
                .is_some_and(|value| ![json!(null), json!(false), json!([]), json!({})].contains(value))
        };
        let refuse =
            |what: String| Error::file(&path, format!("{what}; merge it into its model with PEFT instead"));
        if fields.peft_type != "LORA" || !(1..=LARGEST_RANK).contains(&fields.r) {
            return Err(refuse(format!("only LoRA of a rank from 1 to {LARGEST_RANK} is implemented")));
        }
        if let Some(name) = LACKING.iter().find(is_on) {
            return Err(refuse(format!("`{name}` is not implemented")));
        }
        // These starts take a part out of the model's own weights.
        let start =
            fields.others.get("init_lora_weights").and_then(Value::as_str).unwrap_or_default().to_lowercase();
        if ["pissa", "olora", "corda", "loftq"].iter().any(|kind| start.starts_with(kind)) {
            return Err(refuse(format!("`init_lora_weights` {start:?} is not implemented")));
        }
        // `target_modules` may be a pattern. The tensors say what it matched.
        let tensors = StoredTensors::of_file(&folder.join(ADAPTER_WEIGHTS))?;
        let is_adapted =
            |target: &&str| tensors.names().any(|name| name.contains(&format!(".{target}.lora_")));
        let base_checksum = std::fs::read_to_string(folder.join(BASE_CHECKSUM)).unwrap_or_default();
        Ok(Self {
            rank: fields.r,
            alpha: fields.lora_alpha,
            is_rank_stabilised: fields.use_rslora == Some(true),
            targets: PROJECTIONS.into_iter().filter(is_adapted).map(str::to_owned).collect(),
            start: AdapterStart::Folder(folder.to_owned()),
            base: fields.base_model_name_or_path.unwrap_or_default(),
            base_checksum: base_checksum.trim().parse().ok(),
        })
    }

    pub(crate) fn scale(&self) -> f32 {
        let rank = self.rank as f64;
        (self.alpha / if self.is_rank_stabilised { rank.sqrt() } else { rank }) as f32
    }

    /// Whether it adapts a module, such as `model.layers.0.mlp.up_proj`.
    pub(crate) fn adapts(&self, module: &str) -> bool {
        self.targets.iter().any(|target| module.rsplit('.').next() == Some(target))
    }

    /// PEFT's name for the factor `A` or `B` of a module.
    pub(crate) fn factor_name(module: &str, factor: char) -> String {
        format!("base_model.model.{module}.lora_{factor}.weight")
    }

    pub(crate) fn peft_config(&self) -> Value {
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "use_rslora": self.is_rank_stabilised,
            "target_modules": self.targets,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": true,
        })
    }
}
