//! The trainer's attention: a task gathers its branch's ancestors into runs.

use std::ops::Range;

use cohort_ops::Branch;

use super::context::{Held, RUN_TOKENS, Run};
use super::{Heads, Task};
use crate::grid::GridMut;
use crate::memory::Scratch;
use crate::pool::Pool;

/// Blocks in a task: enough to pay for gathering their context.
const TASK_BLOCKS: usize = 8;

/// A task and the branch that it lies in.
pub(super) struct BranchTask<'a> {
    pub task: Task,
    /// The position at which its context begins.
    pub first_key: usize,
    branch: &'a Branch,
    branches: &'a [Branch],
}

impl BranchTask<'_> {
    /// The rows that the task's rows see, the earliest first.
    pub fn context(&self) -> Vec<Range<usize>> {
        let mut path = self.branch.path(self.branches, self.task.rows.end);
        let mut skipped = self.first_key;
        for rows in &mut path {
            let own = skipped.min(rows.len());
            rows.start += own;
            skipped -= own;
        }
        path
    }

    pub fn context_len(&self) -> usize {
        self.task.context() - self.first_key
    }
}

impl Heads<'_> {
    /// Tasks that cover every row and key head once.
    pub(super) fn branch_tasks<'a>(&self, branches: &'a [Branch]) -> Vec<BranchTask<'a>> {
        let mut tasks = Vec::new();
        let mut covered = 0;
        for branch in branches {
            let rows = branch.start as usize..branch.end as usize;
            assert!(rows.start == covered && !rows.is_empty(), "branches must cover the rows in order");
            covered = rows.end;
            let position = branch.path(branches, rows.start).iter().map(ExactSizeIterator::len).sum();
            let split =
                Task::split(rows, position, TASK_BLOCKS * self.block_tokens(), 0..self.shape.kv_heads());
            tasks.extend(split.map(|task| BranchTask {
                first_key: self.first_key(task.position),
                task,
                branch,
                branches,
            }));
        }
        tasks
    }

    pub fn over_tree(&self, pool: &mut Pool, branches: &[Branch], out: GridMut, log_sums: GridMut) {
        let tasks = self.branch_tasks(branches);
        pool.run(tasks.len(), |index| {
            let task = &tasks[index].task;
            let context = Vec::from_iter(tasks[index].context().into_iter().flatten());
            // SAFETY: no two tasks have the same row and key head.
            let (out, log_sums) = unsafe {
                (
                    out.claim(task.rows.clone(), self.group_columns(task.kv_head)),
                    log_sums.claim(task.rows.clone(), self.group(task.kv_head)),
                )
            };
            Scratch::of_thread(|scratch| {
                let [run_len, work] = self.run_space();
                let [queries, scores, weights, mixed] = self.block_space(task);
                let all_runs = 2 * run_len * context.len().div_ceil(RUN_TOKENS);
                let [all_runs, work, block @ ..] =
                    scratch.take([all_runs, work, queries, scores, weights, mixed]);
                let [k, v] = [self.k, self.v].map(|x| x.columns(self.columns(task.kv_head)));
                let mut runs = Vec::new();
                for (rows, space) in context.chunks(RUN_TOKENS).zip(all_runs.chunks_mut(2 * run_len)) {
                    let (keys, values) = space.split_at_mut(run_len);
                    let keys = self.gather_as_keys(k, rows, keys, work);
                    runs.push(Run { keys, values: self.gather_as_values(v, rows, values, work) });
                }
                self.attend(task, Held::InRuns(&runs), &mut block.into(), out, Some(log_sums));
            });
        });
    }
}
