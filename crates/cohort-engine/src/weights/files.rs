//! Safetensors files, whole or sharded. They are read in chunks, so they add nothing to peak memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::Tensor;
use super::bitsandbytes::{self, Packed};
use super::spelling::{is_untrained, one_by_one, own_name};
use crate::{Error, Result};

pub const CONFIG_FILE: &str = "config.json";
pub const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const OUTPUT_LAYER: &str = "lm_head.weight";
pub const CHUNK_VALUES: usize = 1 << 18;
/// The format's own limit.
const HEADER_LIMIT: u64 = 100_000_000;

/// The tensors of some files, by the names that a layout has for them.
pub struct StoredTensors {
    shards: Vec<Shard>,
    by_name: BTreeMap<String, Stored>,
    /// Those that were set aside.
    untrained: Vec<Stored>,
}

/// Files that were checked against a layout, and are addressed as its flat array.
pub struct WeightFiles {
    shards: Vec<Shard>,
    /// In the order of the layout.
    tensors: Vec<Placed>,
    untrained: Vec<Stored>,
}

/// A tensor that goes from one file to another unchanged.
pub struct Untrained<'a> {
    pub stored: &'a Stored,
    shards: &'a [Shard],
}

pub(super) struct Shard {
    path: PathBuf,
    file: File,
}

pub struct Stored {
    /// As the file spells it.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: usize,
    pub(super) shard: usize,
    /// Of its first byte in the shard.
    pub(super) position: u64,
    /// If the file holds it in 4 bits. The type and the size are then those of a copy.
    pub(super) packed: Option<Box<Packed>>,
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
        let mut tensors = Self { shards: Vec::new(), by_name: BTreeMap::new(), untrained: Vec::new() };
        for path in paths {
            tensors.add_shard(&path).map_err(|cause| damaged(&path, cause))?;
        }
        bitsandbytes::join_parts(&mut tensors.by_name, &tensors.shards)?;
        Ok(tensors)
    }

    fn add_shard(&mut self, path: &Path) -> io::Result<()> {
        let mut file = File::open(path)?;
        let header = read_header(&mut file)?;
        let data_start = file.stream_position()?;
        for (name, info) in header.tensors() {
            let (start, end) = info.data_offsets;
            let stored = Stored {
                name: name.clone(),
                dtype: info.dtype,
                shape: info.shape.clone(),
                bytes: end - start,
                shard: self.shards.len(),
                position: data_start + start as u64,
                packed: None,
            };
            if let Some(twin) = self.by_name.insert(own_name(&name), stored).filter(|twin| twin.name != name)
            {
                return Err(io::Error::other(format!("{name:?} and {:?} name the same tensor", twin.name)));
            }
        }
        self.shards.push(Shard { path: path.to_owned(), file });
        Ok(())
    }

    /// As the files spell them.
    pub fn stored_names(&self) -> impl Iterator<Item = &str> {
        self.by_name.values().map(|stored| stored.name.as_str())
    }

    /// Sets aside the tensors of modules that are not trained.
    pub fn without_untrained(mut self) -> Self {
        let untrained = self.by_name.extract_if(.., |name, _| is_untrained(name));
        self.untrained = untrained.map(|(_, stored)| stored).collect();
        self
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

    /// Refuses files that do not hold exactly the `wanted` tensors, which are those of a layout.
    pub fn laid_out(mut self, wanted: &[Tensor]) -> Result<WeightFiles> {
        if !wanted.iter().any(|tensor| tensor.name == OUTPUT_LAYER)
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
        for tensor in Vec::from_iter(wanted.iter().flat_map(|tensor| self.pieces_of(tensor))) {
            let name = &tensor.name;
            let stored = self.by_name.remove(name).ok_or_else(|| mismatch(format!("`{name}` is missing")))?;
            let name = &stored.name;
            if stored.shape != tensor.shape {
                let shape = &stored.shape;
                return Err(mismatch(format!("`{name}` has the shape {shape:?}, not {:?}", tensor.shape)));
            }
            if !stored.is_readable() {
                let cause =
                    format!("`{name}` is stored as {}; choose a model in bf16, f16 or f32", stored.dtype);
                return Err(Error::file(&self.shards[stored.shard].path, cause));
            }
            tensors.push(Placed { range: tensor.range, stored });
        }
        // Some files keep RoPE's frequencies. Any other tensor would be part of the model.
        if let Some(Stored { name, .. }) =
            self.by_name.values().find(|stored| !stored.name.ends_with("rotary_emb.inv_freq"))
        {
            return Err(mismatch(format!("it has no place for {name:?}")));
        }
        Ok(WeightFiles { shards: self.shards, tensors, untrained: self.untrained })
    }

    /// The tensor itself, unless these files hold its experts one by one.
    fn pieces_of(&self, tensor: &Tensor) -> Vec<Tensor> {
        let pieces = one_by_one(tensor).filter(|pieces| self.by_name.contains_key(&pieces[0].name));
        pieces.unwrap_or_else(|| vec![tensor.clone()])
    }
}

impl WeightFiles {
    /// A range of the flat layout, as f32.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(range.len());
        for Placed { range: place, stored } in self.reached_by(range.clone()) {
            let wanted = range.start.max(place.start) - place.start..range.end.min(place.end) - place.start;
            stored.read(&self.shards, wanted, &mut values)?;
        }
        Ok(values)
    }

    /// Whether the files hold all of that range in NF4.
    pub fn is_nf4(&self, range: Range<usize>) -> bool {
        self.reached_by(range).all(|placed| placed.stored.packed.as_deref().is_some_and(Packed::is_nf4))
    }

    fn reached_by(&self, range: Range<usize>) -> impl Iterator<Item = &Placed> {
        let first = self.tensors.partition_point(|placed| placed.range.end <= range.start);
        self.tensors[first..].iter().take_while(move |placed| placed.range.start < range.end)
    }

    pub fn untrained(&self) -> Vec<Untrained<'_>> {
        self.untrained.iter().map(|stored| Untrained { stored, shards: &self.shards }).collect()
    }
}

impl Untrained<'_> {
    pub fn copy_to(&self, sink: &mut impl Write) -> io::Result<()> {
        let Self { stored, shards } = *self;
        if let Some(packed) = &stored.packed {
            let mut values = Vec::new();
            packed.read(shards, 0..stored.shape.iter().product(), &mut values).map_err(io::Error::other)?;
            return sink.write_all(&Vec::from_iter(
                values.into_iter().flat_map(|x| bf16::from_f32(x).to_le_bytes()),
            ));
        }
        let mut file = &shards[stored.shard].file;
        file.seek(SeekFrom::Start(stored.position))?;
        if io::copy(&mut file.take(stored.bytes as u64), sink)? < stored.bytes as u64 {
            return Err(io::Error::other(stored.damaged(shards, "the file has been cut short")));
        }
        Ok(())
    }

    pub fn is_zero(&self) -> Result<bool> {
        let mut bytes = Vec::new();
        self.copy_to(&mut bytes).map_err(|cause| self.stored.damaged(self.shards, cause))?;
        Ok(bytes.iter().all(|&byte| byte == 0))
    }
}

impl Stored {
    fn is_readable(&self) -> bool {
        matches!(self.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32)
    }

    pub(super) fn damaged(&self, shards: &[Shard], cause: impl Display) -> Error {
        damaged(&shards[self.shard].path, cause)
    }

    pub(super) fn read_bytes(&self, shards: &[Shard], range: Range<usize>) -> Result<Vec<u8>> {
        let mut file = &shards[self.shard].file;
        let mut bytes = vec![0; range.len()];
        file.seek(SeekFrom::Start(self.position + range.start as u64))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(|cause| self.damaged(shards, cause))?;
        Ok(bytes)
    }

    /// Appends a range of this tensor to `values`.
    pub(super) fn read(&self, shards: &[Shard], range: Range<usize>, values: &mut Vec<f32>) -> Result<()> {
        if let Some(packed) = &self.packed {
            return packed.read(shards, range, values);
        }
        let size = self.dtype.bitsize() / 8;
        let bytes = self.read_bytes(shards, range.start * size..range.end * size)?;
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
