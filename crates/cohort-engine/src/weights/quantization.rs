//! Frozen weights in 4 bits: which tensors, how they are held, and what becomes of their values.

use std::collections::BTreeSet;
use std::ops::Range;

use cohort_ops::{Encoding, Precision, nf4};

use super::{Adapter, Layout, MatrixParam, ROUTER, Tensor};
use crate::Result;

#[derive(Clone, Debug, Default)]
pub enum Quantization {
    #[default]
    Nothing,
    /// All linear layers but the routers and the output layer.
    Projections,
    /// Those that the model's files hold in NF4, by their names in the layout.
    Stored(BTreeSet<String>),
}

impl Quantization {
    fn takes(&self, tensor: &Tensor) -> bool {
        match self {
            Self::Nothing => false,
            Self::Projections => Adapter::target_of(&tensor.name).is_some_and(|target| target != ROUTER),
            Self::Stored(names) => names.contains(&tensor.name),
        }
    }
}

impl Layout {
    pub fn quantize(&mut self, quantization: &Quantization) {
        self.tensors.iter_mut().for_each(|tensor| tensor.form.is_quantized = quantization.takes(tensor));
    }

    /// A matrix is plain if its rows are not whole blocks, or only some of its tensors are quantised. Those then have
    /// the same values as in 4 bits, and save no memory.
    pub fn encoding(&self, matrix: MatrixParam) -> Encoding {
        let is_quantized = self.tensors_in(matrix.range()).iter().all(|tensor| tensor.form.is_quantized);
        if is_quantized && matrix.cols.is_multiple_of(nf4::BLOCK) { Encoding::Nf4 } else { Encoding::Plain }
    }

    /// Of the weights that passes read.
    pub fn bytes(&self, precision: Precision) -> usize {
        let matrices =
            self.matrices.iter().map(|&matrix| self.encoding(matrix).bytes(matrix.range().len(), precision));
        matrices.sum::<usize>() + self.vectors.len() * precision.bytes()
    }

    /// A range of the flat layout, with what NF4 keeps of the tensors that are quantised.
    pub fn read_quantized(
        &self,
        range: Range<usize>,
        read: impl Fn(Range<usize>) -> Result<Vec<f32>>,
    ) -> Result<Vec<f32>> {
        if !self.parts_of(range.clone()).any(|(tensor, _)| tensor.form.is_quantized) {
            return read(range);
        }
        let mut values = Vec::with_capacity(range.len());
        for (tensor, part) in self.parts_of(range) {
            let first = tensor.range.start;
            let start = first + (part.start - first) / nf4::BLOCK * nf4::BLOCK;
            let end = tensor.range.end.min(first + (part.end - first).next_multiple_of(nf4::BLOCK));
            let mut blocks = read(start..end)?;
            if tensor.form.is_quantized {
                nf4::round(&mut blocks);
            }
            values.extend(&blocks[part.start - start..part.end - start]);
        }
        Ok(values)
    }
}
