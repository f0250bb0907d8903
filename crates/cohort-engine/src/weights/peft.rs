//! An adapter's files, in PEFT's format.

use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::adapter::FUSED_EXPERTS;
use super::spelling::UNTRAINED_MODULES;
use super::{
    Adapter, AdapterStart, Contents, EXPERTS, Layout, ROUTER, Spelling, StoredTensors, TARGETS, Tensor,
    write_json,
};
use crate::{Error, Result};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// Cohort's own. It is a file apart because PEFT warns of keys that it does not know.
pub const BASE_CHECKSUM: &str = "base_checksum.json";
/// Likewise. Only an adapter that was trained on weights in NF4 has it.
pub const BASE_QUANTIZATION: &str = "base_quantization.json";
const LARGEST_RANK: usize = 4096;
/// PEFT's options that would change the result. Each must be off.
const LACKING: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "layers_to_transform",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
];
/// PEFT finds experts and routers by these parameters, since they are no linear layers.
const EXPERT_PARAMETERS: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];
const ROUTER_PARAMETERS: [&str; 2] = ["gate.weight", "router.weight"];

#[derive(Deserialize)]
struct Fields {
    peft_type: String,
    r: usize,
    lora_alpha: f64,
    use_rslora: Option<bool>,
    base_model_name_or_path: Option<String>,
    target_parameters: Option<Vec<String>>,
    rank_pattern: Option<Value>,
    alpha_pattern: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Fields {
    /// That is the only use of the two patterns that is implemented.
    fn doubles_fused_experts(&self) -> std::result::Result<bool, String> {
        let patterns = [&self.rank_pattern, &self.alpha_pattern]
            .map(|pattern| pattern.clone().filter(|pattern| *pattern != json!({})));
        let doubles = |pattern: &Option<Value>, usual: f64| {
            let only = pattern.as_ref().and_then(Value::as_object).filter(|pattern| pattern.len() == 1);
            only.and_then(|pattern| pattern.get(&fused_pattern())?.as_f64()) == Some(2.0 * usual)
        };
        let has_experts = self.target_parameters.iter().flatten().any(|name| name.ends_with(FUSED_EXPERTS));
        match &patterns {
            [None, None] => Ok(false),
            [rank, alpha]
                if has_experts && doubles(rank, self.r as f64) && doubles(alpha, self.lora_alpha) =>
            {
                Ok(true)
            }
            [None, _] => Err("`alpha_pattern` is not implemented".into()),
            _ => Err("`rank_pattern` is not implemented".into()),
        }
    }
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
        if !are_whole_targets(fields.target_parameters.as_deref().unwrap_or_default()) {
            return Err(refuse(format!(
                "`target_parameters` is implemented only for routers, and for `{}` together",
                EXPERT_PARAMETERS.join("` and `")
            )));
        }
        let doubles_fused_experts = fields.doubles_fused_experts().map_err(refuse)?;
        // `target_modules` may be a pattern. The tensors say what it matched.
        let tensors = StoredTensors::of_file(&folder.join(ADAPTER_WEIGHTS))?.without_untrained();
        let is_of_one_expert = |name: &str| {
            name.split_once(".experts.")
                .is_some_and(|(_, rest)| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        if tensors.stored_names().any(is_of_one_expert) {
            return Err(refuse(
                "a module for each expert, as transformers 4 had them, is not implemented".into(),
            ));
        }
        let weight_of = |name: &str| Some(format!("{}.weight", name.split_once(".lora_")?.0));
        let adapted =
            Vec::from_iter(tensors.stored_names().filter_map(|name| Adapter::target_of(&weight_of(name)?)));
        let is_adapted = |target: &&str| adapted.contains(target);
        let base_checksum = std::fs::read_to_string(folder.join(BASE_CHECKSUM)).unwrap_or_default();
        Ok(Self {
            rank: fields.r,
            alpha: fields.lora_alpha,
            is_rank_stabilised: fields.use_rslora == Some(true),
            doubles_fused_experts,
            is_for_text_model: !tensors.stored_names().any(|name| name.contains(".language_model.")),
            targets: TARGETS.into_iter().filter(is_adapted).map(str::to_owned).collect(),
            start: AdapterStart::Folder(folder.to_owned()),
            base: fields.base_model_name_or_path.unwrap_or_default(),
            base_checksum: base_checksum.trim().parse().ok(),
            has_quantized_base: folder.join(BASE_QUANTIZATION).is_file(),
        })
    }

    /// `read` gives a range of the flat layout of its `factors`. `spelling` is its model's.
    pub(crate) fn write(
        &self,
        folder: &Path,
        factors: &Layout,
        spelling: Spelling,
        mut read: impl FnMut(Range<usize>) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let is_wrapped = spelling.is_wrapped() && !self.is_for_text_model;
        let mut stored = as_stored(factors);
        for tensor in stored.iter_mut().filter(|_| is_wrapped) {
            tensor.name = tensor.name.replacen(".layers.", ".language_model.layers.", 1);
        }
        let mut whole = Vec::new();
        Contents::in_f32(stored).write(&folder.join(ADAPTER_WEIGHTS), |range| {
            let (tensor, _) = factors.parts_of(range.clone()).next().expect("the range is a tensor's");
            if !has_experts_last(tensor) {
                return read(range);
            }
            if range.start == tensor.range.start {
                whole = transposed(&read(tensor.range.clone())?, tensor.shape[0]);
            }
            Ok(whole[range.start - tensor.range.start..][..range.len()].to_vec())
        })?;
        write_json(&folder.join(BASE_CHECKSUM), &self.base_checksum.into())?;
        if self.has_quantized_base {
            write_json(&folder.join(BASE_QUANTIZATION), &"nf4".into())?;
        }
        write_json(&folder.join(ADAPTER_CONFIG), &self.peft_config(factors, is_wrapped))
    }

    fn peft_config(&self, factors: &Layout, is_wrapped: bool) -> Value {
        let modules = Vec::from_iter(
            self.targets.iter().filter(|target| ![EXPERTS, ROUTER].contains(&target.as_str())),
        );
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "use_rslora": self.is_rank_stabilised,
            "target_modules": modules,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": true,
        });
        let has_factors = |parameter: &&&str| {
            let module = parameter.split('.').next().unwrap_or_default();
            factors.tensors.iter().any(|tensor| tensor.name.ends_with(&format!(".{module}.lora_A.weight")))
        };
        let parameters =
            Vec::from_iter(EXPERT_PARAMETERS.iter().chain(&ROUTER_PARAMETERS).filter(has_factors));
        if !parameters.is_empty() {
            config["target_parameters"] = json!(parameters);
        }
        if self.doubles_fused_experts {
            config["rank_pattern"] = json!({fused_pattern(): 2 * self.rank});
            config["alpha_pattern"] = json!({fused_pattern(): 2.0 * self.alpha});
        }
        // A vision tower may have modules of the same names.
        if is_wrapped {
            config["exclude_modules"] = json!(format!(r".*\b({})\..*", UNTRAINED_MODULES.join("|")));
        }
        config
    }
}

/// The whole flat layout of the `factors` of the adapter in `folder`.
pub fn read_factors(folder: &Path, factors: &Layout) -> Result<Vec<f32>> {
    let path = folder.join(ADAPTER_WEIGHTS);
    let file = StoredTensors::of_file(&path)?.without_untrained().laid_out(&as_stored(factors))?;
    // Training on text leaves the B of a vision tower at zero, and then nothing is lost with it.
    for factor in file.untrained().iter().filter(|factor| !factor.stored.name.contains(".lora_A.")) {
        if !factor.is_zero()? {
            let name = &factor.stored.name;
            let cause = format!(
                "{name:?} changes more than the text model; merge it into its model with PEFT instead"
            );
            return Err(Error::file(&path, cause));
        }
    }
    let mut values = file.read(0..factors.len)?;
    for tensor in factors.tensors.iter().filter(|tensor| has_experts_last(tensor)) {
        let stored = &mut values[tensor.range.clone()];
        stored.copy_from_slice(&transposed(stored, stored.len() / tensor.shape[0]));
    }
    Ok(values)
}

fn fused_pattern() -> String {
    format!(r".*\.{FUSED_EXPERTS}")
}

/// Whether they name only routers and experts, and of the experts both parameters or neither.
fn are_whole_targets(parameters: &[String]) -> bool {
    let means = |name: &str, own: &str| name.ends_with(own) || own.strip_prefix("experts.") == Some(name);
    let is_known =
        |name: &String| EXPERT_PARAMETERS.iter().chain(&ROUTER_PARAMETERS).any(|own| means(name, own));
    let [first, second] = EXPERT_PARAMETERS.map(|own| parameters.iter().any(|name| means(name, own)));
    parameters.iter().all(is_known) && first == second
}

/// PEFT keeps the experts' A as `[experts * rank, inputs]`, and their B as `[outputs, rank * experts]`.
fn as_stored(factors: &Layout) -> Vec<Tensor> {
    let flattened = |tensor: &Tensor| {
        let shape = match tensor.shape[..] {
            [experts, outputs, rank] if has_experts_last(tensor) => vec![outputs, rank * experts],
            [experts, rank, inputs] => vec![experts * rank, inputs],
            _ => tensor.shape.clone(),
        };
        Tensor { shape, ..tensor.clone() }
    };
    factors.tensors.iter().map(flattened).collect()
}

fn has_experts_last(factor: &Tensor) -> bool {
    factor.shape.len() == 3 && factor.name.ends_with("lora_B.weight")
}

fn transposed(matrix: &[f32], rows: usize) -> Vec<f32> {
    let cols = matrix.len() / rows;
    (0..cols).flat_map(|col| matrix[col..].iter().step_by(cols).copied()).collect()
}
