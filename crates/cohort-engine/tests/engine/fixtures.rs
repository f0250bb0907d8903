//! The models that tests run, and what PyTorch computed with them (`fixtures/make.py`).

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use cohort_engine::TokenRow;
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::compare::Tensors;

/// Those with attention and a dense feed-forward in every layer.
pub const PLAIN_FAMILIES: [&str; 10] =
    ["llama", "qwen2", "qwen3", "mistral", "smollm3", "granite", "olmo2", "mistral_window", "gemma3", "phi3"];
pub const RECURRENT: &str = "qwen3_5";
pub const WITH_EXPERTS: [&str; 3] = ["qwen3_5_moe_text", "qwen3_moe", "granitemoe"];
/// The Qwen models' output layers are wider than this.
pub const TOKENIZER_SIZE: usize = 291;

pub fn families() -> impl Iterator<Item = &'static str> {
    PLAIN_FAMILIES.into_iter().chain([RECURRENT]).chain(WITH_EXPERTS)
}

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name)
}

pub fn model(family: &str) -> PathBuf {
    path(&format!("models/{family}"))
}

/// A row, and the loss's derivative by each of its scores.
#[derive(Clone, Deserialize)]
pub struct Example {
    pub prompt: Vec<u32>,
    pub completion: Vec<u32>,
    pub logp_slopes: Vec<f32>,
    pub entropy_slopes: Vec<f32>,
}

impl Example {
    pub fn row(&self) -> TokenRow<'_> {
        TokenRow { prompt: &self.prompt, completion: &self.completion }
    }

    pub fn scaled(&self, factor: f32) -> Self {
        let scale = |slopes: &[f32]| slopes.iter().map(|slope| factor * slope).collect();
        Self {
            logp_slopes: scale(&self.logp_slopes),
            entropy_slopes: scale(&self.entropy_slopes),
            ..self.clone()
        }
    }
}

#[derive(Deserialize)]
pub struct Recorded {
    pub rows: Vec<Example>,
    pub scores: Vec<RecordedScores>,
    pub gradient_temperature: f32,
    pub lr: f64,
    pub weight_decay: f64,
    pub max_grad_norm: f64,
    pub steps: Vec<RecordedStep>,
}

#[derive(Deserialize)]
pub struct RecordedScores {
    pub temperature: f32,
    pub logp: Vec<Vec<f32>>,
    pub entropy: Vec<Vec<f32>>,
}

#[derive(Deserialize)]
pub struct RecordedStep {
    pub rows: Vec<usize>,
    pub scale: f32,
    pub grad_norm: f64,
}

pub fn recorded(family: &str) -> Recorded {
    serde_json::from_value(read_json(&path(&format!("references/{family}.json")))).unwrap()
}

/// PyTorch's own mean error in bf16, at the unluckiest of eight equivalent roundings. `models` is `attention` or
/// `recurrent`. `kind` is `logp`, or `gradient` for a parameter's relative error.
pub fn recorded_bf16_error(models: &str, kind: &str) -> f64 {
    let roundings = &read_json(&path("references/bf16.json"))[models];
    roundings.as_array().unwrap().iter().map(|errors| errors[kind].as_f64().unwrap()).fold(0.0, f64::max)
}

/// `kind` is `gradient`, of all the rows, or `change`, in the weights over the steps.
pub fn recorded_tensors(family: &str, kind: &str) -> Tensors {
    let stored = read_weights(&path(&format!("references/{family}.safetensors")));
    let of_kind = |(name, weight): (String, Weight)| {
        Some((name.strip_prefix(kind)?[1..].to_owned(), floats(&weight.bytes)))
    };
    stored.into_iter().filter_map(of_kind).collect()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[derive(Clone, PartialEq)]
pub struct Weight {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub fn read_weights(file: &Path) -> BTreeMap<String, Weight> {
    let bytes = fs::read(file).unwrap();
    let owned = |view: TensorView| Weight {
        dtype: view.dtype(),
        shape: view.shape().to_vec(),
        bytes: view.data().to_vec(),
    };
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.into_iter().map(|(name, view)| (name, owned(view))).collect()
}

pub fn write_weights(file: &Path, weights: &BTreeMap<String, Weight>) {
    let views = weights.iter().map(|(name, weight)| {
        (name, TensorView::new(weight.dtype, weight.shape.clone(), &weight.bytes).unwrap())
    });
    fs::write(file, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// A copy of a fixture, with `changes` laid over its config. Those in `text_config` are laid over that.
pub fn edited(family: &str, changes: Value) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(model(family)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let file = copy.path().join("config.json");
    let mut config = read_json(&file);
    for (key, value) in changes.as_object().unwrap() {
        match (&mut config[key], value) {
            (Value::Object(text), Value::Object(more)) if key == "text_config" => text.extend(more.clone()),
            (field, _) => *field = value.clone(),
        }
    }
    fs::write(file, config.to_string()).unwrap();
    copy
}

/// A copy of a fixture that has its weights in one file, with those edited.
pub fn with_weights(family: &str, edit: impl FnOnce(&mut BTreeMap<String, Weight>)) -> TempDir {
    let folder = edited(family, json!({}));
    let file = folder.path().join("model.safetensors");
    let mut weights = read_weights(&file);
    edit(&mut weights);
    write_weights(&file, &weights);
    folder
}

/// A copy of a fixture whose weights are rounded to the nearest bf16, as PyTorch does on loading. Cohort would dither
/// them, which is right for training but adds error of its own.
pub fn in_bf16_files(family: &str) -> TempDir {
    let folder = edited(family, json!({}));
    let files = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.extension().is_some_and(|end| end == "safetensors")) {
        let mut weights = read_weights(&file);
        for weight in weights.values_mut().filter(|weight| weight.dtype != Dtype::BF16) {
            let values = match weight.dtype {
                Dtype::F16 => {
                    weight.bytes.as_chunks().0.iter().map(|&x| f16::from_le_bytes(x).to_f32()).collect()
                }
                _ => floats(&weight.bytes),
            };
            weight.bytes = values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect();
            weight.dtype = Dtype::BF16;
        }
        write_weights(&file, &weights);
    }
    folder
}

/// A random model with the head size of real ones, and wide enough that kernels cut its products into blocks
/// and share them between threads. It is too large to check in.
pub fn wide_model() -> TempDir {
    let vocab = 1300;
    let hidden = 192;
    let inner = 1090;
    let head = 64;
    let layers = 2;
    let config = json!({
        "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers,
        "num_attention_heads": hidden / head, "num_key_value_heads": 1,
    });
    let mut shapes =
        vec![("embed_tokens.weight".to_owned(), vec![vocab, hidden]), ("norm.weight".into(), vec![hidden])];
    for layer in 0..layers {
        let mut add =
            |name: &str, shape: &[usize]| shapes.push((format!("layers.{layer}.{name}"), shape.to_vec()));
        for (name, rows) in [("q", hidden), ("k", head), ("v", head)] {
            add(&format!("self_attn.{name}_proj.weight"), &[rows, hidden]);
            add(&format!("self_attn.{name}_proj.bias"), &[rows]);
        }
        add("self_attn.o_proj.weight", &[hidden, hidden]);
        add("mlp.gate_proj.weight", &[inner, hidden]);
        add("mlp.up_proj.weight", &[inner, hidden]);
        add("mlp.down_proj.weight", &[hidden, inner]);
        add("input_layernorm.weight", &[hidden]);
        add("post_attention_layernorm.weight", &[hidden]);
    }

    let mut rng = fastrand::Rng::with_seed(0);
    let random = |(name, shape): (String, Vec<usize>)| {
        let reach = shape.get(1).map_or(1.5, |&cols| 2.0 / (cols as f32).sqrt());
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| reach * (2.0 * rng.f32() - 1.0)).collect();
        (
            format!("model.{name}"),
            Weight { dtype: Dtype::F32, shape, bytes: bytemuck::cast_slice(&values).to_vec() },
        )
    };
    let folder = edited("qwen2", config);
    write_weights(&folder.path().join("model.safetensors"), &shapes.into_iter().map(random).collect());
    folder
}

pub fn random_ids(rng: &mut fastrand::Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.u32(..TOKENIZER_SIZE as u32)).collect()
}

/// Groups of completions whose prompts share a system message, in shuffled order.
pub fn random_batch(prompts: usize, samples: usize) -> Vec<Example> {
    let rng = &mut fastrand::Rng::with_seed(1);
    let system = random_ids(rng, 21);
    let mut batch = Vec::new();
    for group in 0..prompts {
        let prompt = [system.clone(), random_ids(rng, 1 + 9 * group)].concat();
        for _ in 0..samples {
            let len = rng.usize(1..30);
            let mut slopes = || (0..len).map(|_| rng.f32() - 0.5).collect();
            let logp_slopes = slopes();
            let entropy_slopes = slopes();
            batch.push(Example {
                prompt: prompt.clone(),
                completion: random_ids(rng, len),
                logp_slopes,
                entropy_slopes,
            });
        }
    }
    rng.shuffle(&mut batch);
    batch
}
