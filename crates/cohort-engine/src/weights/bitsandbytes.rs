//! Tensors as bitsandbytes saves them in 4 bits. Two codes share a byte, the first in its high half, and further tensors
//! beside them say what the codes mean.

use std::collections::BTreeMap;
use std::ops::Range;

use cohort_ops::nf4;
use safetensors::Dtype;
use serde::Deserialize;

use super::files::{Shard, Stored};
use crate::{Error, Result};

/// Between a tensor's name and its kind of levels, this names the JSON that describes it.
const STATE: &str = ".quant_state.bitsandbytes__";

#[derive(Deserialize)]
struct State {
    shape: Vec<usize>,
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

pub struct Packed {
    codes: Stored,
    levels: Vec<f32>,
    block: usize,
    scales: Scales,
}

enum Scales {
    Plain(Stored),
    /// "Double quantisation": a scale is `offset` and a level of 8 bits, which has a scale in turn.
    Nested {
        codes: Stored,
        levels: Vec<f32>,
        block: usize,
        scales: Stored,
        offset: f32,
    },
}

/// Replaces the parts of each such tensor by one that reads as its weights.
pub fn join_parts(tensors: &mut BTreeMap<String, Stored>, shards: &[Shard]) -> Result<()> {
    for (state_name, state) in Vec::from_iter(tensors.extract_if(.., |name, _| name.contains(STATE))) {
        let name = state_name.split(STATE).next().unwrap_or_default();
        let damaged = |cause: String| state.damaged(shards, format!("in the 4-bit tensor `{name}`, {cause}"));
        let json = state.read_bytes(shards, 0..state.bytes)?;
        let state: State = serde_json::from_slice(&json).map_err(|cause| damaged(cause.to_string()))?;
        let packed = Packed::take(name, &state, tensors, shards, &damaged)?;
        tensors.insert(name.to_owned(), packed.into_tensor(state.shape));
    }
    Ok(())
}

impl Packed {
    fn take(
        name: &str,
        state: &State,
        tensors: &mut BTreeMap<String, Stored>,
        shards: &[Shard],
        damaged: &dyn Fn(String) -> Error,
    ) -> Result<Self> {
        let mut part = |suffix: &str, bytes: usize| {
            let part = tensors.remove(&format!("{name}{suffix}")).filter(|part| part.bytes == bytes);
            part.ok_or_else(|| damaged(format!("`{name}{suffix}` is missing or has the wrong size")))
        };
        let all = |part: Stored| floats(&part, shards, 0..part.bytes / size_of::<f32>());
        let len = state.shape.iter().try_fold(1_u32, |len, &side| len.checked_mul(side.try_into().ok()?));
        let len = len.filter(|_| state.blocksize > 0 && state.nested_blocksize != Some(0));
        let len = len.ok_or_else(|| damaged("a size is out of range".to_owned()))? as usize;
        let blocks = len.div_ceil(state.blocksize);
        let scales = match state.nested_blocksize.zip(state.nested_offset) {
            None => Scales::Plain(part(".absmax", blocks * size_of::<f32>())?),
            Some((block, offset)) => Scales::Nested {
                codes: part(".absmax", blocks)?,
                levels: all(part(".nested_quant_map", size_of::<[f32; 256]>())?)?,
                scales: part(".nested_absmax", blocks.div_ceil(block) * size_of::<f32>())?,
                block,
                offset,
            },
        };
        Ok(Self {
            codes: part("", len.div_ceil(2))?,
            levels: all(part(".quant_map", size_of_val(&nf4::LEVELS))?)?,
            block: state.blocksize,
            scales,
        })
    }

    /// Where it is copied, it becomes bf16.
    fn into_tensor(self, shape: Vec<usize>) -> Stored {
        Stored {
            name: self.codes.name.clone(),
            dtype: Dtype::BF16,
            bytes: shape.iter().product::<usize>() * Dtype::BF16.bitsize() / 8,
            shape,
            shard: self.codes.shard,
            position: self.codes.position,
            packed: Some(Box::new(self)),
        }
    }

    /// Whether holding its weights in our own 4 bits changes none of them.
    pub fn is_nf4(&self) -> bool {
        self.levels == nf4::LEVELS && self.block == nf4::BLOCK
    }

    /// Appends a range of its weights to `values`.
    pub fn read(&self, shards: &[Shard], range: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
        let bytes = covering(&range, 2);
        let blocks = covering(&range, self.block);
        let codes = self.codes.read_bytes(shards, bytes.clone())?;
        for (block, scale) in blocks.clone().zip(self.scales.read(shards, blocks)?) {
            let own = range.start.max(block * self.block)..range.end.min((block + 1) * self.block);
            let code = |at: usize| codes[at / 2 - bytes.start] >> (4 - at % 2 * 4) & 15;
            values.extend(own.map(|at| self.levels[usize::from(code(at))] * scale));
        }
        Ok(())
    }
}

impl Scales {
    fn read(&self, shards: &[Shard], range: Range<usize>) -> Result<Vec<f32>> {
        match self {
            Self::Plain(scales) => floats(scales, shards, range),
            Self::Nested { codes, levels, block, scales, offset } => {
                let blocks = covering(&range, *block);
                let scales = floats(scales, shards, blocks.clone())?;
                let scale = |(at, code): (usize, u8)| {
                    levels[usize::from(code)] * scales[at / block - blocks.start] + offset
                };
                Ok(range.clone().zip(codes.read_bytes(shards, range)?).map(scale).collect())
            }
        }
    }
}

/// The groups of `size` that a range reaches into.
fn covering(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start / size..range.end.div_ceil(size)
}

fn floats(tensor: &Stored, shards: &[Shard], range: Range<usize>) -> Result<Vec<f32>> {
    if tensor.dtype != Dtype::F32 {
        return Err(tensor
            .damaged(shards, format!("`{}` is stored as {}, and not as f32", tensor.name, tensor.dtype)));
    }
    let mut values = Vec::new();
    tensor.read(shards, range, &mut values).map(|()| values)
}
