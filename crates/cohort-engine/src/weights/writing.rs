//! Writes weights in chunks, so that saving adds nothing to peak memory. Each file appears whole or not at all.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use cohort_ops::{Dither, Precision};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

use super::{CHUNK_VALUES, Tensor, Untrained};
use crate::{Error, Result};

/// What a safetensors file is to hold.
pub struct Contents<'a> {
    /// Their ranges are those of a flat layout.
    pub tensors: Vec<Tensor>,
    pub precision: Precision,
    pub untrained: Vec<Untrained<'a>>,
}

enum Entry<'a> {
    Weights(&'a Tensor, Precision),
    Copy(&'a Untrained<'a>),
}

impl Contents<'_> {
    pub fn in_f32(tensors: Vec<Tensor>) -> Self {
        Self { tensors, precision: Precision::F32, untrained: Vec::new() }
    }

    /// `read` is asked for a range of the flat layout at a time. It goes through each tensor in order.
    pub fn write(&self, path: &Path, read: impl FnMut(Range<usize>) -> Result<Vec<f32>>) -> Result<()> {
        write_whole(path, |file| self.encode(file, read))
    }

    /// The same, to any `sink`.
    pub fn encode(
        &self,
        sink: &mut impl Write,
        mut read: impl FnMut(Range<usize>) -> Result<Vec<f32>>,
    ) -> io::Result<()> {
        sink.write_all(&self.header()?)?;
        self.entries().into_iter().try_for_each(|entry| match entry {
            Entry::Weights(tensor, precision) => encode_tensor(sink, tensor, precision, &mut read),
            Entry::Copy(untrained) => untrained.copy_to(sink),
        })
    }

    /// All that comes before the tensors' data.
    pub fn header(&self) -> io::Result<Vec<u8>> {
        let mut tensors = Vec::<(String, TensorInfo)>::new();
        for entry in self.entries() {
            tensors.push(entry.described(tensors.last().map_or(0, |(_, info)| info.data_offsets.1)));
        }
        let metadata = Metadata::new(Some([("format".into(), "pt".into())].into()), tensors);
        let mut json = serde_json::to_vec(&metadata.map_err(io::Error::other)?)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
    }

    /// In the order of the file: wider types first, so that every tensor is aligned for those who map it.
    fn entries(&self) -> Vec<Entry<'_>> {
        let weights =
            self.tensors.iter().map(|tensor| Entry::Weights(tensor, tensor.precision(self.precision)));
        let mut entries = Vec::from_iter(weights.chain(self.untrained.iter().map(Entry::Copy)));
        entries.sort_by_key(|entry| Reverse(entry.dtype().bitsize()));
        entries
    }
}

impl Entry<'_> {
    fn dtype(&self) -> Dtype {
        match self {
            Self::Weights(_, Precision::Bf16) => Dtype::BF16,
            Self::Weights(_, Precision::F32) => Dtype::F32,
            Self::Copy(untrained) => untrained.stored.dtype,
        }
    }

    /// Its line of the header, if its data begins at `start`.
    fn described(&self, start: usize) -> (String, TensorInfo) {
        let (name, shape, bytes) = match self {
            Self::Weights(tensor, precision) => {
                (&tensor.name, &tensor.shape, tensor.range.len() * precision.bytes())
            }
            Self::Copy(Untrained { stored, .. }) => (&stored.name, &stored.shape, stored.bytes),
        };
        (
            name.clone(),
            TensorInfo { dtype: self.dtype(), shape: shape.clone(), data_offsets: (start, start + bytes) },
        )
    }
}

fn encode_tensor(
    sink: &mut impl Write,
    tensor: &Tensor,
    precision: Precision,
    mut read: impl FnMut(Range<usize>) -> Result<Vec<f32>>,
) -> io::Result<()> {
    let chunk_len = CHUNK_VALUES.next_multiple_of(tensor.cols());
    for start in tensor.range.clone().step_by(chunk_len) {
        let values = read(start..tensor.range.end.min(start + chunk_len)).map_err(io::Error::other)?;
        sink.write_all(&match precision {
            Precision::Bf16 => bf16_bytes(&values, tensor.dither_at(start)),
            Precision::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
        })?;
    }
    Ok(())
}

pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_whole(path, |file| writeln!(file, "{value:#}"))
}

fn bf16_bytes(weights: &[f32], dither: Dither) -> Vec<u8> {
    let high_half = |(i, &weight): (usize, &f32)| (dither.skip(i).round(weight).to_bits() >> 16) as u16;
    weights.iter().enumerate().map(high_half).flat_map(u16::to_le_bytes).collect()
}

fn write_whole(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let partial = path.with_extension("partial");
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| write(&mut File::create(&partial)?))
        .and_then(|()| fs::rename(&partial, path))
        .map_err(|cause| Error::Write { path: path.to_owned(), cause })
}
