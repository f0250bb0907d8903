//! Where each parameter lies in the flat arrays of master weights, gradients and Adam state.
//!
//! The matrices come first and the vectors last. Projections that read the same input are one block.

use std::fmt::Display;
use std::ops::Range;

use cohort_ops::{Dither, Floats, StackedTensor};

use super::{Adapter, ModelConfig};

/// What PEFT puts before the name of a module.
const PEFT_PREFIX: &str = "base_model.model.";

/// One matrix or vector as the decoder uses it. A vector is one row.
#[derive(Clone, Copy)]
pub struct Block {
    /// Its number among the matrices; unused for a vector.
    pub index: usize,
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Block {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.cols
    }

    /// Its part of a flat array.
    pub fn of(&self, flat: Floats) -> Floats {
        flat.shaped(self.offset, self.rows, self.cols)
    }
}

/// A matrix of a layer, with what an adapter adds to it.
pub struct Linear {
    pub weight: Block,
    pub low_rank: Option<LowRank>,
}

/// Blocks of the adapter's own flat array.
pub struct LowRank {
    /// The A of each adapted projection, stacked, since they read the same input.
    pub down: Block,
    /// The B of each, with its columns of the output.
    pub ups: Vec<(Block, Range<usize>)>,
}

/// One parameter as the model's files name it.
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub range: Range<usize>,
    pub dither: Dither,
}

pub struct Layer {
    pub attention_norm: Block,
    pub qkv: Linear,
    pub qkv_bias: Option<Block>,
    /// For the queries, then the keys.
    pub head_norms: Option<[Block; 2]>,
    pub attention_out: Linear,
    pub mlp_norm: Block,
    pub gate_up: Linear,
    pub down: Linear,
}

pub struct Layout {
    pub embedding: Block,
    pub layers: Vec<Layer>,
    pub final_norm: Block,
    /// The embedding again, when the two are tied.
    pub head: Block,
    pub base: Flat,
    pub adapter: Option<Flat>,
}

/// The contents of one flat array.
#[derive(Default)]
pub struct Flat {
    pub matrices: Vec<Block>,
    pub vectors: Range<usize>,
    /// In the order of the array.
    pub tensors: Vec<Tensor>,
    pub len: usize,
}

impl Flat {
    fn add(&mut self, name: String, shape: Vec<usize>) {
        let range = self.len..self.len + shape.iter().product::<usize>();
        self.len = range.end;
        self.tensors.push(Tensor { dither: Dither::of_tensor(&name), name, shape, range });
    }

    /// The tensors that lie in a range of the array.
    pub fn tensors_in(&self, range: Range<usize>) -> &[Tensor] {
        let count_before = |at: usize| self.tensors.partition_point(|tensor| tensor.range.start < at);
        &self.tensors[count_before(range.start)..count_before(range.end)]
    }

    /// The tensors that a matrix is made of.
    pub fn stack(&self, block: Block) -> Vec<StackedTensor> {
        let row_of = |at: usize| (at - block.offset) / block.cols;
        let stacked = |tensor: &Tensor| StackedTensor {
            rows: row_of(tensor.range.start)..row_of(tensor.range.end),
            dither: tensor.dither,
        };
        self.tensors_in(block.range()).iter().map(stacked).collect()
    }

    /// Stacks the named modules' weights, given the rows of each.
    fn matrix(&mut self, prefix: &str, parts: &[(impl Display, usize)], cols: usize) -> Block {
        let rows = parts.iter().map(|(_, rows)| rows).sum();
        let block = Block { index: self.matrices.len(), offset: self.len, rows, cols };
        parts.iter().for_each(|(name, rows)| self.add(format!("{prefix}{name}.weight"), vec![*rows, cols]));
        self.matrices.push(block);
        self.vectors = self.len..self.len;
        block
    }

    fn vector(&mut self, prefix: &str, parts: &[(&str, usize)], kind: &str) -> Block {
        let offset = self.len;
        parts.iter().for_each(|&(name, len)| self.add(format!("{prefix}{name}.{kind}"), vec![len]));
        self.vectors.end = self.len;
        Block { index: 0, offset, rows: 1, cols: self.len - offset }
    }

    fn norm(&mut self, prefix: &str, name: &str, len: usize) -> Block {
        self.vector(prefix, &[(name, len)], "weight")
    }

    /// For a stack of projections. `None` when the adapter leaves them all alone.
    fn low_rank(
        &mut self,
        adapter: &Adapter,
        prefix: &str,
        parts: &[(&str, usize)],
        cols: usize,
    ) -> Option<LowRank> {
        let (prefix, mut adapted, mut first) = (format!("{PEFT_PREFIX}{prefix}"), Vec::new(), 0);
        for &(name, rows) in parts {
            if adapter.targets.iter().any(|target| name.ends_with(&format!(".{target}"))) {
                adapted.push((name, first..first + rows));
            }
            first += rows;
        }
        let downs: Vec<_> =
            adapted.iter().map(|(name, _)| (format!("{name}.lora_A"), adapter.rank)).collect();
        let down = (!downs.is_empty()).then(|| self.matrix(&prefix, &downs, cols))?;
        let up = |(name, outputs): (&str, Range<usize>)| {
            (self.matrix(&prefix, &[(format!("{name}.lora_B"), outputs.len())], adapter.rank), outputs)
        };
        Some(LowRank { down, ups: adapted.into_iter().map(up).collect() })
    }
}

impl Layout {
    pub fn new(config: &ModelConfig) -> Self {
        let &ModelConfig { vocab_size, hidden, intermediate, head_dim, .. } = config;
        let (q, kv) = (config.q_width(), config.kv_width());
        let qkv_parts = [("self_attn.q_proj", q), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)];
        let prefixes: Vec<String> =
            (0..config.layers).map(|layer| format!("model.layers.{layer}.")).collect();
        let (mut flat, mut added) = (Flat::default(), Flat::default());

        let embedding = flat.matrix("model.", &[("embed_tokens", vocab_size)], hidden);
        let layer_matrices = prefixes.iter().map(|prefix| {
            let mut linear = |parts: &[(&str, usize)], cols| Linear {
                weight: flat.matrix(prefix, parts, cols),
                low_rank: config
                    .adapter
                    .as_ref()
                    .and_then(|adapter| added.low_rank(adapter, prefix, parts, cols)),
            };
            [
                linear(&qkv_parts, hidden),
                linear(&[("self_attn.o_proj", hidden)], q),
                linear(&[("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)], hidden),
                linear(&[("mlp.down_proj", hidden)], intermediate),
            ]
        });
        let layer_matrices: Vec<[Linear; 4]> = layer_matrices.collect();
        let head = if config.tied_embeddings {
            embedding
        } else {
            flat.matrix("", &[("lm_head", vocab_size)], hidden)
        };

        let layers =
            prefixes.iter().zip(layer_matrices).map(|(prefix, [qkv, attention_out, gate_up, down])| Layer {
                attention_norm: flat.norm(prefix, "input_layernorm", hidden),
                qkv,
                qkv_bias: config.qkv_bias.then(|| flat.vector(prefix, &qkv_parts, "bias")),
                head_norms: (config.head_norms).then(|| {
                    ["self_attn.q_norm", "self_attn.k_norm"].map(|name| flat.norm(prefix, name, head_dim))
                }),
                attention_out,
                mlp_norm: flat.norm(prefix, "post_attention_layernorm", hidden),
                gate_up,
                down,
            });
        let layers = layers.collect();
        let final_norm = flat.norm("model.", "norm", hidden);
        let adapter = config.adapter.is_some().then_some(added);
        Self { embedding, layers, final_norm, head, base: flat, adapter }
    }

    /// What the optimiser changes.
    pub fn trained(&self) -> &Flat {
        self.adapter.as_ref().unwrap_or(&self.base)
    }

    /// Where a weight's A and B lie in the adapter's array.
    pub fn factors_of(&self, weight: &Tensor) -> Option<[Range<usize>; 2]> {
        let (module, tensors) = (weight.name.strip_suffix(".weight")?, &self.adapter.as_ref()?.tensors);
        let [a, b] = ["A", "B"].map(|factor| {
            let name = format!("{PEFT_PREFIX}{module}.lora_{factor}.weight");
            tensors.iter().find(|tensor| tensor.name == name).map(|tensor| tensor.range.clone())
        });
        Some([a?, b?])
    }
}
