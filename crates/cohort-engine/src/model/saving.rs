//! Writes weights in chunks, so that saving adds nothing to peak memory. Each file appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use cohort_ops::{Backend, Dither, Floats, Precision};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

use super::config::CONFIG_FILE;
use super::files::{CHUNK_VALUES, WEIGHTS_FILE};
use super::layout::{Flat, Tensor};
use super::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, BASE_CHECKSUM, Layout, ModelConfig, WeightFiles};
use crate::{Error, Result};

/// The model in the compute precision, with its config. `trained` holds all weights, or the adapter's, which
/// are then merged into those of `base`.
pub fn save_model(
    backend: &mut dyn Backend,
    (config, layout): (&ModelConfig, &Layout),
    base: &WeightFiles,
    trained: Floats,
    folder: &Path,
) -> Result<()> {
    let precision = backend.profile().precision;
    write_tensors(&folder.join(WEIGHTS_FILE), &layout.base, precision, |tensor, range| {
        match &config.adapter {
            None => Ok(backend.read_floats(trained.flat(range))?),
            Some(adapter) => {
                let mut values = base.read(range.clone())?;
                if let Some([a, b]) = layout.factors_of(tensor) {
                    let first_row = (range.start - tensor.range.start) / tensor.shape[1];
                    let (a, b) =
                        (backend.read_floats(trained.flat(a))?, backend.read_floats(trained.flat(b))?);
                    merge(&mut values, &a, &b[first_row * adapter.rank..], adapter);
                }
                Ok(values)
            }
        }
    })?;

    let mut source = config.source.clone();
    // transformers 5 reads the first name, and 4 the second.
    let keys: Vec<&str> =
        ["dtype", "torch_dtype"].into_iter().filter(|key| source.contains_key(*key)).collect();
    for key in if keys.is_empty() { vec!["torch_dtype"] } else { keys } {
        source.insert(key.into(), if precision == Precision::Bf16 { "bfloat16" } else { "float32" }.into());
    }
    write_json(&folder.join(CONFIG_FILE), &source.into())
}

pub fn save_adapter(
    backend: &mut dyn Backend,
    adapter: &Adapter,
    flat: &Flat,
    trained: Floats,
    folder: &Path,
) -> Result<()> {
    save_array(backend, flat, trained, &folder.join(ADAPTER_WEIGHTS))?;
    write_json(&folder.join(BASE_CHECKSUM), &adapter.base_checksum.into())?;
    write_json(&folder.join(ADAPTER_CONFIG), &adapter.peft_config())
}

/// One of the optimiser's arrays, exactly.
pub fn save_array(backend: &mut dyn Backend, flat: &Flat, array: Floats, path: &Path) -> Result<()> {
    write_tensors(path, flat, Precision::F32, |_, range| Ok(backend.read_floats(array.flat(range))?))
}

/// Adds `scale * B A` to whole rows of a matrix. `b` begins at the first of those rows.
fn merge(rows: &mut [f32], a: &[f32], b: &[f32], adapter: &Adapter) {
    let cols = a.len() / adapter.rank;
    let mut change = vec![0.0; cols];
    for (row, b) in rows.chunks_mut(cols).zip(b.chunks(adapter.rank)) {
        change.fill(0.0);
        for (&b, a) in b.iter().zip(a.chunks(cols)) {
            change.iter_mut().zip(a).for_each(|(change, a)| *change += b * a);
        }
        row.iter_mut().zip(&change).for_each(|(weight, change)| *weight += adapter.scale() * change);
    }
}

/// `read` is asked for whole rows of one tensor at a time, by their range in the flat layout.
fn write_tensors(
    path: &Path,
    flat: &Flat,
    precision: Precision,
    mut read: impl FnMut(&Tensor, Range<usize>) -> Result<Vec<f32>>,
) -> Result<()> {
    let dtype = if precision == Precision::Bf16 { Dtype::BF16 } else { Dtype::F32 };
    write_whole(path, |file| {
        let tensors = flat.tensors.iter().map(|tensor| {
            let data_offsets = (tensor.range.start * precision.bytes(), tensor.range.end * precision.bytes());
            (tensor.name.clone(), TensorInfo { dtype, shape: tensor.shape.clone(), data_offsets })
        });
        let header = Metadata::new(Some([("format".into(), "pt".into())].into()), tensors.collect());
        let mut header = serde_json::to_vec(&header.map_err(io::Error::other)?)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        for tensor in &flat.tensors {
            let chunk = CHUNK_VALUES.next_multiple_of(tensor.shape[tensor.shape.len() - 1]);
            for start in tensor.range.clone().step_by(chunk) {
                let values =
                    read(tensor, start..tensor.range.end.min(start + chunk)).map_err(io::Error::other)?;
                file.write_all(&match precision {
                    Precision::Bf16 => bf16_bytes(&values, tensor.dither.skip(start - tensor.range.start)),
                    Precision::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
                })?;
            }
        }
        Ok(())
    })
}

fn bf16_bytes(weights: &[f32], dither: Dither) -> Vec<u8> {
    let high_half = |(i, &weight): (usize, &f32)| (dither.skip(i).round(weight).to_bits() >> 16) as u16;
    weights.iter().enumerate().map(high_half).flat_map(u16::to_le_bytes).collect()
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_whole(path, |file| writeln!(file, "{value:#}"))
}

fn write_whole(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let partial = path.with_extension("partial");
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| write(&mut File::create(&partial)?))
        .and_then(|()| fs::rename(&partial, path))
        .map_err(|cause| Error::Write { path: path.to_owned(), cause })
}
