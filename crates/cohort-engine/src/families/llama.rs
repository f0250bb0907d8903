//! Llama, which SmolLM2 is too. The other families are read as what they change in it.

use cohort_ops::Qkv;
use serde_json::json;

use super::config_file::{ConfigFile, Result, unsupported};
use super::rope;
use crate::decoder::{Architecture, AttentionShape, AttentionSpec, LayerSpec, MlpSpec, SublayerSpec};

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    let llama = Llama::read(config)?;
    Ok(llama.with_layers(|_| pre_norm_layer(llama.attention.clone(), llama.mlp)))
}

/// The fields that Llama's relatives share.
pub struct Llama {
    pub attention: AttentionSpec,
    pub mlp: MlpSpec,
    pub layer_count: usize,
    /// The file, for the fields that are a family's own.
    pub config: ConfigFile,
    /// With no layers yet.
    outline: Architecture,
}

impl Llama {
    /// A family's own defaults must be in `config` already.
    pub fn read(config: ConfigFile) -> Result<Self> {
        let config = config.with_defaults(json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}));
        refuse_unsupported(&config)?;
        let hidden = config.size("hidden_size", 1 << 20)?;
        let shape = attention_shape(&config, hidden)?;
        Ok(Self {
            attention: AttentionSpec {
                shape,
                scale: Qkv::usual_scale(shape.head_dim),
                qkv_bias: false,
                norm: None,
                rope: Some(rope::frequencies(&config, shape.head_dim)?),
            },
            mlp: MlpSpec { intermediate: config.size("intermediate_size", 1 << 20)? },
            layer_count: config.size("num_hidden_layers", 1 << 10)?,
            outline: Architecture {
                vocab_size: config.size("vocab_size", 1 << 24)?,
                context: config.size("max_position_embeddings", 1 << 24)?,
                sliding_window: None,
                hidden,
                norm_eps: config.required("rms_norm_eps")?,
                tied_embeddings: config.is_on("tie_word_embeddings")?,
                embedding_scale: 1.0,
                logit_scale: 1.0,
                layers: Vec::new(),
            },
            config,
        })
    }

    /// `layer` is given the number of each.
    pub fn with_layers(&self, layer: impl Fn(usize) -> LayerSpec) -> Architecture {
        Architecture { layers: (0..self.layer_count).map(layer).collect(), ..self.outline.clone() }
    }
}

/// With a norm before each block.
pub fn pre_norm_layer(attention: AttentionSpec, mlp: MlpSpec) -> LayerSpec {
    LayerSpec {
        mixer: SublayerSpec { norm_before: Some("input_layernorm"), ..SublayerSpec::of(attention) },
        feed_forward: SublayerSpec { norm_before: Some("post_attention_layernorm"), ..SublayerSpec::of(mlp) },
    }
}

fn attention_shape(config: &ConfigFile, hidden: usize) -> Result<AttentionShape> {
    let heads = config.size("num_attention_heads", 1 << 10)?;
    let kv_heads = config.size_or("num_key_value_heads", heads, heads)?;
    let head_dim = config.size_or("head_dim", hidden / heads, 1 << 10)?;
    if heads % kv_heads != 0 || head_dim % 2 != 0 {
        return Err(
            "`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` must be even".into()
        );
    }
    Ok(AttentionShape { heads, kv_heads, head_dim })
}

fn refuse_unsupported(config: &ConfigFile) -> Result<()> {
    if config.has("quantization_config") {
        return Err(unsupported("`quantization_config`"));
    }
    config.refuse_if_on("mlp_bias")?;
    config.refuse_names("architectures", |name| name.ends_with("ForCausalLM"))?;
    config.refuse_names("layer_types", |name| name == "full_attention")?;
    match config.optional::<String>("hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(unsupported(&format!("`hidden_act` {other:?}"))),
    }
}
