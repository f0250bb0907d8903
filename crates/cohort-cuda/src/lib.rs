//! The backend for NVIDIA GPUs. Internal to Cohort: it may change in any release.
//!
//! Activations have the compute precision, and sums are f32. No kernel sums atomically, so the same operations
//! give the same bits on one kind of GPU. A token's result does depend on its batch, by which cuBLAS picks a kernel.
//!
//! [`Gpu`] finds a device and its `libraries`, and has `compile` turn `kernels/*.cu` into machine code.
//! `backend` maps each operation to launches on a `stream`, or to one of cuBLAS's `products`. It leaves the larger ones
//! to `attention`, `convolution`, `delta_rule`, `experts` and `nf4`.

#![expect(unsafe_code, reason = "the driver, cuBLAS and NVRTC are C libraries")]

mod attention;
mod backend;
mod cache;
mod compile;
mod convolution;
mod delta_rule;
mod experts;
mod gpu;
mod launch;
mod libraries;
mod memory;
mod nccl;
mod nf4;
mod products;
mod sequences;
mod stream;

use cohort_ops::{Activations, Error, Precision, Profile, Result};

pub use compile::Compiler;
pub use gpu::{Absence, Gpu};
pub use libraries::{Search, Version};

use crate::launch::Kernels;
use crate::memory::Memory;
use crate::nccl::Nccl;
use crate::products::Products;
use crate::stream::Stream;

/// Working space for partial sums and states. Attention's backward pass and the delta rule take more turns where they
/// are short of room.
const SCRATCH_BYTES: usize = 128 << 20;
/// A decoding pass is padded to a multiple of this many sequences, so that few graphs serve all passes.
const ROW_MULTIPLE: usize = 16;

pub struct Cuda {
    precision: Precision,
    /// Once it is connected to other ranks.
    nccl: Option<Nccl>,
    kernels: Kernels,
    products: Products,
    memory: Memory,
    scratch: u64,
    /// The same memory, for weights that are expanded from 4 bits.
    expanded: Activations,
    /// The most outputs or inputs in one piece of those.
    piece_len: usize,
    /// The most rows in one turn of attention's backward pass.
    turn_rows: usize,
    /// The most heads in one turn of the delta rule over a tree.
    turn_heads: usize,
    /// Last, since the others are released in its context.
    stream: Stream,
}

impl Cuda {
    /// Compiles the kernels, unless they are in the cache.
    pub fn new(gpu: &Gpu, precision: Precision) -> Result<Self> {
        let stream = Stream::new(gpu)?;
        let mut memory = Memory::default();
        let kernels = Kernels::load(gpu, precision)?;
        let products = Products::new(gpu.cublas.functions, &mut memory)?;
        let expanded = memory.alloc(SCRATCH_BYTES / precision.bytes(), precision.bytes())?;
        Ok(Self {
            precision,
            nccl: None,
            kernels,
            products,
            scratch: memory.address(expanded),
            expanded,
            piece_len: usize::MAX,
            turn_rows: usize::MAX,
            turn_heads: usize::MAX,
            memory,
            stream,
        })
    }

    /// One on which the conformance suite's small trees and matrices take several turns, as large ones do.
    pub fn for_checking(gpu: &Gpu, precision: Precision) -> Result<Self> {
        let mut cuda = Self::new(gpu, precision)?;
        cuda.turn_rows = 2 * attention::TILE;
        cuda.turn_heads = 2;
        cuda.piece_len = cohort_ops::nf4::BLOCK;
        Ok(cuda)
    }

    pub fn profile_for(precision: Precision) -> Profile {
        Profile {
            precision,
            activations: precision,
            attention: precision,
            is_exact: false,
            has_own_memory: true,
            largest_head: attention::LARGEST_HEAD,
            largest_recurrent_head: delta_rule::LINE,
            // cuBLAS is fastest on rows that begin at multiples of 128 bytes.
            stride: |cols| cols.next_multiple_of(64),
            // The scratch, cuBLAS's workspace and code, and the graphs.
            reserve_bytes: 800_000_000,
            // NCCL's buffers and code, by the most that its users report.
            link_bytes: 1_600_000_000,
            ample_tokens: 17_408,
            ample_tokens_with_adapter: 8704,
            ample_tokens_with_experts: 8704,
            few_tokens: 2048,
            chunk_logits: 5 << 28,
            chunk_targets: 8704,
            pass_tokens: 4096,
            most_sequences: 1024,
            busy_sequences: 512,
            row_multiple: ROW_MULTIPLE,
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Nothing is released under running kernels, or from a thread that lacks the context.
        self.stream.finish().ok();
    }
}

/// For `map_err`: says what was being done when the driver or a library failed.
fn failed<E: std::fmt::Display>(doing: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |cause| {
        let cause = cause.to_string();
        let fix = if cause.contains("OUT_OF_MEMORY") || cause.contains("ALLOC_FAILED") {
            "free some of the GPU's memory (`nvidia-smi` shows who holds it), or set a smaller `memory` budget"
        } else {
            "`cohort doctor` checks the GPU, and `device=cpu` does without it"
        };
        Error::Device(format!("the GPU failed {doing}: {cause}; {fix}"))
    }
}
