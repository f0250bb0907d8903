//! Llama, which SmolLM2 is too. The other families are read as what they change in it.

use cohort_ops::{Nonlinearity, Qkv};
use serde_json::{Value, json};

use super::config_file::{ConfigFile, Result, unsupported};
use super::{TIED, rope};
use crate::decoder::{
    Architecture, AttentionShape, AttentionSpec, BlockSpec, LayerSpec, MlpSpec, QkvProjections, Rope,
    SublayerSpec,
};
use crate::weights::Form;

pub const FULL_ATTENTION: &str = "full_attention";
pub const SLIDING_ATTENTION: &str = "sliding_attention";
/// The most tokens in a context or a window.
pub const LONGEST_CONTEXT: usize = 1 << 24;

pub fn read(config: ConfigFile) -> Result<Architecture> {
    config.refuse_if_on("attention_bias")?;
    let llama = Llama::read(config)?;
    Ok(llama.with_layers(|_| pre_norm_layer(llama.attention.clone(), llama.mlp)))
}

/// The fields that a relative reads in its own way.
#[derive(Clone, Copy)]
pub struct Variant {
    /// What `layer_types` may name beside full attention.
    pub other_layer_type: Option<&'static str>,
    /// Is given the size of a head.
    pub rope: fn(&ConfigFile, usize) -> Result<Rope>,
    /// The field that names the feed-forward's nonlinearity, the names that it may have, and what they mean.
    pub activation_key: &'static str,
    pub activation_names: &'static [&'static str],
    pub activation: Nonlinearity,
}

impl Variant {
    pub const PLAIN: Self = Self {
        other_layer_type: None,
        rope: rope::whole,
        activation_key: "hidden_act",
        activation_names: &["silu", "swish"],
        activation: Nonlinearity::Silu,
    };
    pub const WINDOWED: Self = Self { other_layer_type: Some(SLIDING_ATTENTION), ..Self::PLAIN };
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
        Self::read_as(Variant::PLAIN, config)
    }

    pub fn read_as(variant: Variant, config: ConfigFile) -> Result<Self> {
        let config = config.with_defaults(json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}));
        refuse_unsupported(&config, variant)?;
        let hidden = config.size("hidden_size", 1 << 20)?;
        let shape = attention_shape(&config, hidden)?;
        Ok(Self {
            attention: AttentionSpec {
                shape,
                scale: Qkv::usual_scale(shape.head_dim),
                qkv_bias: false,
                norm: None,
                rope: Some((variant.rope)(&config, shape.head_dim)?),
                window: None,
                projections: QkvProjections::Apart,
            },
            mlp: MlpSpec {
                intermediate: config.size("intermediate_size", 1 << 20)?,
                f: variant.activation,
                is_fused: false,
            },
            layer_count: config.size("num_hidden_layers", 1 << 10)?,
            outline: Architecture {
                vocab_size: config.size("vocab_size", 1 << 24)?,
                context: config.size("max_position_embeddings", LONGEST_CONTEXT)?,
                hidden,
                norm_eps: config.required("rms_norm_eps")?,
                norm_form: Form::GAIN,
                tied_embeddings: config.is_on(TIED)?,
                embedding_scale: 1.0,
                logit_scale: 1.0,
                layers: Vec::new(),
            },
            config,
        })
    }

    /// For each layer, whether it is of the variant's other type. `unlisted` decides if there are no `layer_types`.
    pub fn other_layers(&self, unlisted: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let Some(types) = self.config.optional::<Vec<String>>("layer_types")? else {
            return Ok((0..self.layer_count).map(unlisted).collect());
        };
        let mut is_other = Vec::from_iter(types.iter().map(|name| name != FULL_ATTENTION));
        if is_other.contains(&true) && is_other.len() != self.layer_count {
            return Err(format!(
                "`layer_types` lists {} layers of {}; list each once",
                types.len(),
                self.layer_count
            ));
        }
        is_other.resize(self.layer_count, false);
        Ok(is_other)
    }

    /// `sliding_window`, if the file has one.
    pub fn window(&self) -> Result<Option<usize>> {
        let length =
            self.config.has("sliding_window").then(|| self.config.size("sliding_window", usize::MAX));
        Ok(length.transpose()?.map(|length| length.min(LONGEST_CONTEXT)))
    }

    /// Each layer's window. The sliding layers are those that `layer_types` names, or else the `unlisted` ones.
    pub fn windows(
        &self,
        window: Option<usize>,
        unlisted: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let is_sliding = self.other_layers(|layer| window.is_some() && unlisted(layer))?;
        if window.is_none() && is_sliding.contains(&true) {
            return Err(format!(
                "`layer_types` has {SLIDING_ATTENTION:?}, but no window is in use; check `sliding_window` and \
                 `use_sliding_window`"
            ));
        }
        Ok(is_sliding.into_iter().map(|is_sliding| window.filter(|_| is_sliding)).collect())
    }

    /// `layer` is given the number of each.
    pub fn with_layers(&self, layer: impl Fn(usize) -> LayerSpec) -> Architecture {
        Architecture { layers: (0..self.layer_count).map(layer).collect(), ..self.outline.clone() }
    }
}

/// With a norm before each block.
pub fn pre_norm_layer(mixer: impl BlockSpec + 'static, feed_forward: impl BlockSpec + 'static) -> LayerSpec {
    LayerSpec {
        mixer: SublayerSpec { norm_before: Some("input_layernorm"), ..SublayerSpec::of(mixer) },
        feed_forward: SublayerSpec {
            norm_before: Some("post_attention_layernorm"),
            ..SublayerSpec::of(feed_forward)
        },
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

fn refuse_unsupported(config: &ConfigFile, variant: Variant) -> Result<()> {
    if config
        .optional(super::QUANTIZATION)?
        .is_some_and(|quantization| super::levels_of(&quantization).is_none())
    {
        return Err(unsupported("a `quantization_config` other than bitsandbytes' 4 bits"));
    }
    config.refuse_if_on("mlp_bias")?;
    config.refuse_names("architectures", |name| name.ends_with("ForCausalLM"))?;
    config.refuse_names("layer_types", |name| {
        name == FULL_ATTENTION || Some(name) == variant.other_layer_type
    })?;
    let names = Vec::from_iter(variant.activation_names.iter().copied().map(Value::from));
    config.refuse_unless(variant.activation_key, &names)
}
