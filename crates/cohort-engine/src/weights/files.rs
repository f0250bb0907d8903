//! Safetensors files, whole or sharded. They are read in chunks, so they add nothing to peak memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::f16;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::Layout;
use crate::{Error, Result};

pub const CONFIG_FILE: &str = "config.json";
pub const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const OUTPUT_LAYER: &str = "lm_head.weight";
pub const CHUNK_VALUES: usize = 1 << 18;
/// The format's own limit.
const HEADER_LIMIT: u64 = 100_000_000;

/// The tensors of some files, by name.
pub struct StoredTensors {
    shards: Vec<Shard>,
    by_name: BTreeMap<String, Stored>,
}

/// Files that were checked against a layout, and are addressed as its flat array.
pub struct WeightFiles {
    shards: Vec<Shard>,
    /// In the order of the layout.
    tensors: Vec<Placed>,
}

struct Shard {
    path: PathBuf,
    file: File,
}

struct Stored {
    shard: usize,
    /// Of its first byte in the shard.
    position: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

struct Placed {
    range: Range<usize>,
    stored: Stored,
}

impl StoredTensors {
    pub fn of_model(folder: &Path) -> Result<Self> {
        Self::open(shard_paths(folder)?)
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        Self::open(vec![path.to_owned()])
    }

    fn open(paths: Vec<PathBuf>) -> Result<Self> {
        let mut tensors = Self { shards: Vec::new(), by_name: BTreeMap::new() };
        for path in paths {
            tensors.add_shard(&path).map_err(|cause| damaged(&path, cause))?;
        }
        Ok(tensors)
    }

    fn add_shard(&mut self, path: &Path) -> io::Result<()> {
        let mut file = File::open(path)?;
        let header = read_header(&mut file)?;
        let data_start = file.stream_position()?;
        for (name, info) in header.tensors() {
            let position = data_start + info.data_offsets.0 as u64;
            let shard = self.shards.len();
            self.by_name
                .insert(name, Stored { shard, position, dtype: info.dtype, shape: info.shape.clone() });
        }
        self.shards.push(Shard { path: path.to_owned(), file });
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    /// Whether the embedding and the output layer are both stored, with other values.
    pub fn has_distinct_output_layer(&self) -> Result<bool> {
        let Some((embedding, output)) = self.by_name.get(EMBEDDING).zip(self.by_name.get(OUTPUT_LAYER))
        else {
            return Ok(false);
        };
        if embedding.shape != output.shape || !embedding.is_readable() || !output.is_readable() {
            return Ok(true);
        }
        let len = embedding.shape.iter().product();
        for start in (0..len).step_by(CHUNK_VALUES) {
            let chunk = start..(start + CHUNK_VALUES).min(len);
            let mut values = [Vec::new(), Vec::new()];
            embedding.read(&self.shards, chunk.clone(), &mut values[0])?;
            output.read(&self.shards, chunk, &mut values[1])?;
            if values[0] != values[1] {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Refuses files that do not hold exactly the layout's tensors.
    pub fn laid_out(mut self, layout: &Layout) -> Result<WeightFiles> {
        if layout.tensor(OUTPUT_LAYER).is_none()
            && let Some(tied) = self.by_name.remove(OUTPUT_LAYER)
        {
            // Tied weights may be stored under either name, or under both.
            self.by_name.entry(EMBEDDING.to_owned()).or_insert(tied);
        }
        let folder = self.shards.first().and_then(|shard| shard.path.parent()).unwrap_or(Path::new(""));
        let mismatch = |what: String| {
            Error::file(folder, format!("the weights do not match the model's {CONFIG_FILE}: {what}"))
        };
        let mut tensors = Vec::new();
        for tensor in &layout.tensors {
            let name = &tensor.name;
            let stored = self.by_name.remove(name).ok_or_else(|| mismatch(format!("`{name}` is missing")))?;
            if stored.shape != tensor.shape {
                let shape = &stored.shape;
                return Err(mismatch(format!("`{name}` has the shape {shape:?}, not {:?}", tensor.shape)));
            }
            if !stored.is_readable() {
                let cause =
                    format!("`{name}` is stored as {}; choose a model in bf16, f16 or f32", stored.dtype);
                return Err(Error::file(&self.shards[stored.shard].path, cause));
            }
            tensors.push(Placed { range: tensor.range.clone(), stored });
        }
        // Some files keep RoPE's frequencies. Any other tensor would be part of the model.
        if let Some(name) = self.names().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
            return Err(mismatch(format!("it has no place for {name:?}")));
        }
        Ok(WeightFiles { shards: self.shards, tensors })
    }
}

impl WeightFiles {
    /// A range of the flat layout, as f32.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(range.len());
        for Placed { range: place, stored } in &self.tensors {
            let wanted = range.start.max(place.start)..range.end.min(place.end);
            if !wanted.is_empty() {
                stored.read(
                    &self.shards,
                    wanted.start - place.start..wanted.end - place.start,
                    &mut values,
                )?;
            }
        }
        Ok(values)
    }
}

impl Stored {
    fn is_readable(&self) -> bool {
        matches!(self.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32)
    }

    /// Appends a range of this tensor to `values`.
    fn read(&self, shards: &[Shard], range: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
        let shard = &shards[self.shard];
        let size = self.dtype.bitsize() / 8;
        let mut bytes = vec![0; range.len() * size];
        (&shard.file)
            .seek(SeekFrom::Start(self.position + (range.start * size) as u64))
            .and_then(|_| (&shard.file).read_exact(&mut bytes))
            .map_err(|cause| damaged(&shard.path, cause))?;
        match self.dtype {
            // A shift, where `half` also tests for NaN: loading is most of a short command's time.
            Dtype::BF16 => {
                values.extend(bytes.as_chunks().0.iter().map(|&[a, b]| f32::from_le_bytes([0, 0, a, b])))
            }
            Dtype::F16 => values.extend(bytes.as_chunks().0.iter().map(|&x| f16::from_le_bytes(x).to_f32())),
            _ => values.extend(bytes.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x))),
        }
        Ok(())
    }
}

fn damaged(path: &Path, cause: impl Display) -> Error {
    Error::file(path, format!("cannot read these weights ({cause}); download or copy the file again"))
}

fn shard_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let whole = folder.join(WEIGHTS_FILE);
    if whole.exists() {
        return Ok(vec![whole]);
    }
    let index = folder.join(INDEX_FILE);
    if !index.exists() {
        let fix = "other formats must be converted, for example by transformers' `save_pretrained`. To train from \
                   random weights, add init=random";
        return Err(Error::file(folder, format!("there is no {WEIGHTS_FILE} or {INDEX_FILE}; {fix}")));
    }
    let bytes = fs::read(&index).map_err(|cause| damaged(&index, cause))?;
    let Index { weight_map } = serde_json::from_slice(&bytes).map_err(|cause| damaged(&index, cause))?;
    Ok(weight_map.into_values().collect::<BTreeSet<_>>().into_iter().map(|name| folder.join(name)).collect())
}

/// Leaves the file at the start of its data.
fn read_header(file: &mut File) -> io::Result<Metadata> {
    let size = file.metadata()?.len();
    let truncated =
        || io::Error::other(format!("the file is truncated or not safetensors: it has {size} bytes"));
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| truncated())?;
    let length = u64::from_le_bytes(length);
    if length > HEADER_LIMIT.min(size - 8) {
        return Err(truncated());
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header)?;
    if header.data_len() as u64 > size - 8 - length {
        return Err(truncated());
    }
    Ok(header)
}
