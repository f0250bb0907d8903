//! Writes weights in chunks, so that saving adds nothing to peak memory. Each file appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use cohort_ops::{Dither, Precision};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

use super::{CHUNK_VALUES, Layout, Tensor};
use crate::{Error, Result};

/// `read` is asked, in order, for whole rows of one tensor at a time, by their range in the flat layout.
pub fn write_tensors(
    path: &Path,
    layout: &Layout,
    precision: Precision,
    read: impl FnMut(&Tensor, Range<usize>) -> Result<Vec<f32>>,
) -> Result<()> {
    write_whole(path, |file| encode_tensors(file, layout, precision, read))
}

/// The same, to any `sink`.
pub fn encode_tensors(
    sink: &mut impl Write,
    layout: &Layout,
    precision: Precision,
    mut read: impl FnMut(&Tensor, Range<usize>) -> Result<Vec<f32>>,
) -> io::Result<()> {
    write_header(sink, layout, precision)?;
    for tensor in &layout.tensors {
        let chunk_len = CHUNK_VALUES.next_multiple_of(tensor.shape[tensor.shape.len() - 1]);
        for start in tensor.range.clone().step_by(chunk_len) {
            let chunk = start..tensor.range.end.min(start + chunk_len);
            let values = read(tensor, chunk).map_err(io::Error::other)?;
            sink.write_all(&match precision {
                Precision::Bf16 => bf16_bytes(&values, tensor.dither.skip(start - tensor.range.start)),
                Precision::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
            })?;
        }
    }
    Ok(())
}

pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_whole(path, |file| writeln!(file, "{value:#}"))
}

fn write_header(sink: &mut impl Write, layout: &Layout, precision: Precision) -> io::Result<()> {
    let dtype = if precision == Precision::Bf16 { Dtype::BF16 } else { Dtype::F32 };
    let tensors = layout.tensors.iter().map(|tensor| {
        let data_offsets = (tensor.range.start * precision.bytes(), tensor.range.end * precision.bytes());
        (tensor.name.clone(), TensorInfo { dtype, shape: tensor.shape.clone(), data_offsets })
    });
    let header = Metadata::new(Some([("format".into(), "pt".into())].into()), tensors.collect());
    let mut header = serde_json::to_vec(&header.map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    sink.write_all(&(header.len() as u64).to_le_bytes())?;
    sink.write_all(&header)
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
