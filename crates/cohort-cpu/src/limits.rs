//! Measures what no operation can exceed: the rate of arithmetic, and that of reading memory.

use std::time::Instant;

use cohort_ops::Result;

use crate::isa::vectorised;
use crate::memory::Memory;
use crate::{Cpu, Workers, math};

/// Enough that threads which run at different speeds finish together.
const TASKS_PER_THREAD: usize = 64;
/// About a second of them, so that a busy neighbour does not lower the limit.
const TRIES: usize = 80;
/// More than any cache holds.
const READ_VALUES: usize = 1 << 27;

impl Cpu {
    /// Floating-point operations a second, with the instructions that products with weights use.
    pub fn peak(&mut self) -> f64 {
        let Workers { weights, pool, .. } = &mut self.workers;
        best_rate(|| pool.map(TASKS_PER_THREAD * pool.threads(), |_| weights.spin(1 << 16)).iter().sum())
    }

    /// Bytes a second.
    pub fn bandwidth(&mut self) -> Result<f64> {
        // In pages like those of the weights.
        let (Workers { isa, pool, .. }, mut memory) = (&mut self.workers, Memory::default());
        let buffer = memory.alloc::<f32>(READ_VALUES)?;
        let ([], [mut values]) = memory.borrow([], [buffer.into()]);
        let values = values.row(0);
        values.fill(1.0);
        let pieces = Vec::from_iter(values.chunks(1 << 18));
        Ok(best_rate(|| {
            // Two streams keep more loads in flight than one.
            pool.map(pieces.len() / 2, |i| vectorised!(isa, math::dot(pieces[2 * i], pieces[2 * i + 1])));
            READ_VALUES * size_of::<f32>()
        }))
    }
}

fn best_rate(mut work: impl FnMut() -> usize) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_secs_f64()
    };
    (0..TRIES).map(rate).fold(0.0, f64::max)
}
