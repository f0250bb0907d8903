//! The products of many experts, each with a few rows.
//!
//! One expert's product is too short to share among threads step by step. Instead a thread takes it whole, or some of
//! its columns if the expert has much of the work.

use std::cell::RefCell;
use std::ops::Range;

use cohort_ops::nf4;

use crate::Workers;
use crate::grid::pieces;
use crate::memory::Scratch;
use crate::pool::Pool;

/// So that threads which take tasks of different sizes still finish together.
const TASKS_PER_THREAD: usize = 8;

/// A part of one expert's product.
pub struct ExpertTask {
    pub expert: usize,
    /// Those of its tokens.
    pub rows: Range<usize>,
    /// Of the dimension that is shared out. They begin at a whole block of NF4, which is a whole panel too.
    pub columns: Range<usize>,
}

impl Workers {
    /// Calls `work` for tasks that cover all `columns` of each expert that has rows, with workers that have one thread.
    /// `starts` is as in [`cohort_ops::Groups`].
    pub fn for_experts(
        &mut self,
        starts: &[u32],
        columns: usize,
        work: impl Fn(&mut Self, &ExpertTask) + Sync,
    ) {
        thread_local!(static ALONE: RefCell<Option<Workers>> = RefCell::default());
        let all_rows = starts[starts.len() - 1] as usize;
        let mut tasks = Vec::new();
        for (expert, pair) in starts.windows(2).enumerate().filter(|(_, pair)| pair[0] < pair[1]) {
            let rows = pair[0] as usize..pair[1] as usize;
            let parts = (rows.len() * TASKS_PER_THREAD * self.pool.threads() / all_rows).max(1);
            let part = columns.div_ceil(parts).next_multiple_of(nf4::BLOCK);
            tasks.extend(pieces(0..columns, part).map(|columns| ExpertTask {
                expert,
                rows: rows.clone(),
                columns,
            }));
        }
        let Self { isa, weights, .. } = *self;
        self.pool.run(tasks.len(), |task| {
            ALONE.with_borrow_mut(|alone| {
                let alone = alone.get_or_insert_with(|| Self {
                    isa,
                    weights,
                    pool: Pool::new(1),
                    scratch: Scratch::default(),
                });
                // A thread may serve several backends.
                alone.isa = isa;
                alone.weights = weights;
                work(alone, &tasks[task]);
            });
        });
    }
}
