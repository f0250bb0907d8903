//! The tuned CPU backend. Internal to Cohort: it may change in any release.
//!
//! Activations are f32. In bf16, products read bf16 weights. Where the CPU has bf16 arithmetic, they round their other
//! factor, and attention rounds both of its own.
//! For one instruction set, a token's forward result depends only on its own context, and no
//! result depends on the number of threads.
//!
//! `backend` maps each operation to its kernel: `product` over `panels`, `packing` and `tile` for the linear layers,
//! `expert_product`, `attention`, `recurrent`, `routing`, `gate`, `head` and `math`.
//! They share `memory` through `grid`s, and threads through the `pool`.

#![expect(unsafe_code, reason = "vector instructions, and threads that write different parts of one buffer")]

mod attention;
mod backend;
mod bf16;
mod expert_product;
mod gate;
mod grid;
mod head;
mod isa;
mod limits;
mod math;
mod memory;
mod packing;
mod panels;
mod pool;
mod product;
mod recurrent;
mod routing;
mod tile;

use cohort_ops::{Precision, Result, conformance};

pub use isa::Isa;

use crate::memory::{Memory, Scratch};
use crate::pool::Pool;
use crate::tile::Multiplier;

pub struct Cpu {
    precision: Precision,
    memory: Memory,
    workers: Workers,
}

/// All that an operation needs besides its operands.
struct Workers {
    isa: Isa,
    /// For products with weights, in the compute precision.
    weights: Multiplier,
    pool: Pool,
    scratch: Scratch,
}

impl Cpu {
    /// Uses the best instruction set, or the one that the environment variable `COHORT_CPU` names.
    pub fn new(precision: Precision, threads: usize) -> Result<Self> {
        Self::checked(precision, threads, Isa::choose()?)
    }

    /// Kernels that are tested by emulation are first compared with the reference.
    pub fn checked(precision: Precision, threads: usize, isa: Isa) -> Result<Self> {
        if isa.is_tested_by_emulation() {
            Self::with_isa(precision, threads, isa).check_kernels()?;
        }
        Ok(Self::with_isa(precision, threads, isa))
    }

    pub fn with_isa(precision: Precision, threads: usize, isa: Isa) -> Self {
        let weights = Multiplier::new(isa, precision);
        let workers = Workers { isa, weights, pool: Pool::new(threads), scratch: Scratch::default() };
        Self { precision, memory: Memory::default(), workers }
    }

    pub fn isa(&self) -> Isa {
        self.workers.isa
    }

    fn check_kernels(mut self) -> Result<()> {
        let mismatch =
            conformance::check_at_start(&mut self)?.into_iter().find(|agreement| !agreement.holds());
        mismatch.map_or(Ok(()), |mismatch| Err(self.isa().is_wrong(mismatch)))
    }
}
