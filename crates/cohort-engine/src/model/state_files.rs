//! The files of a checkpoint that hold the optimiser's state. Each is a safetensors header, and then one flat array in
//! f32. So a rank's shard is one stretch of each, which it can write by itself.

use crate::weights::{Contents, Layout};
use crate::{Error, Result};

pub const CHECKPOINT_WEIGHTS: &str = "weights.safetensors";
/// The master weights, and Adam's two moments.
pub const STATE_FILES: [&str; 3] = [CHECKPOINT_WEIGHTS, "adam_mean.safetensors", "adam_variance.safetensors"];

/// What all of the [`STATE_FILES`] look like.
#[derive(Clone)]
pub struct StateLayout {
    pub header: Vec<u8>,
    values: usize,
}

/// A stretch of one file's array.
pub struct StatePiece {
    pub file: &'static str,
    /// Its place in the array.
    pub first: usize,
    pub values: Vec<f32>,
}

impl StateLayout {
    pub(crate) fn of(trained: &Layout) -> Result<Self> {
        let header = Contents::in_f32(trained.tensors.clone()).header();
        let header = header.map_err(|cause| Error::Write { path: CHECKPOINT_WEIGHTS.into(), cause })?;
        Ok(Self { header, values: trained.len })
    }

    pub fn file_bytes(&self) -> u64 {
        self.offset_of(self.values)
    }

    /// Where in its file the value at this place of an array lies.
    pub fn offset_of(&self, place: usize) -> u64 {
        (self.header.len() + place * size_of::<f32>()) as u64
    }
}

impl StatePiece {
    pub(crate) const MOST_VALUES: usize = 1 << 20;
    pub const MOST_BYTES: u64 = (Self::MOST_VALUES * size_of::<f32>()) as u64;

    pub fn bytes(&self) -> &[u8] {
        const { assert!(cfg!(target_endian = "little"), "safetensors files are little-endian") };
        bytemuck::cast_slice(&self.values)
    }
}
