//! The tuned CPU backend. Internal to Cohort: it may change in any release.
//!
//! Activations are f32. In bf16, products read bf16 weights, and round their other factor where the CPU has
//! bf16 arithmetic. For one instruction set, a token's forward result depends only on its own context, and no
//! result depends on the number of threads.
//!
//! `backend` maps each operation to its kernel: `product` over `packing` and `tile` for the linear layers,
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
mod pool;
mod product;
mod recurrent;
mod routing;
mod tile;

use cohort_ops::{Precision, Result};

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
        Ok(Self::with_isa(precision, threads, Isa::choose()?))
    }

    pub fn with_isa(precision: Precision, threads: usize, isa: Isa) -> Self {
        let weights = Multiplier::new(isa, precision);
        let workers = Workers { isa, weights, pool: Pool::new(threads), scratch: Scratch::default() };
        Self { precision, memory: Memory::default(), workers }
    }

    pub fn isa(&self) -> Isa {
        self.workers.isa
    }
}
