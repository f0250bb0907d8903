//! The trainer's attention: a task gathers its branch's ancestors into one run.

use cohort_ops::Branch;

use super::{Heads, Run, Task, gather, gather_transposed};
use crate::grid::{Grid, GridMut};
use crate::memory::{LINE, Scratch};
use crate::pool::Pool;

/// Tokens in a task: enough to pay for gathering their context.
const TASK_TOKENS: usize = 128;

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
    pub fn context(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        self.branch.path(self.branches, self.task.rows.end).into_iter().flatten().skip(self.first_key)
    }

    /// Columns for the transposed context: an odd number of lines, so that rows fall in different cache sets.
    pub fn width(&self) -> usize {
        ((self.task.context() - self.first_key).div_ceil(LINE) | 1) * LINE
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
            let split = Task::split(rows, position, TASK_TOKENS, 0..self.shape.kv_heads());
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
        let head_dim = self.shape.head_dim;
        pool.run(tasks.len(), |index| {
            let task = &tasks[index].task;
            let context = tasks[index].context();
            let width = tasks[index].width();
            // SAFETY: no two tasks have the same row and key head.
            let (out, mut log_sums) = unsafe {
                (
                    out.claim(task.rows.clone(), self.group_columns(task.kv_head)),
                    log_sums.claim(task.rows.clone(), self.group(task.kv_head)),
                )
            };
            Scratch::of_thread(|scratch| {
                let [block, block_scores] = self.block_space(task);
                let [keys, values, queries, scores, mixed] =
                    scratch.take([head_dim * width, task.context() * head_dim, block, block_scores, block]);
                let columns = self.columns(task.kv_head);
                gather_transposed(self.k.columns(columns.clone()), context.clone(), keys, width);
                gather(self.v.columns(columns), context, GridMut::new(values, head_dim));
                let run = Run { keys: Grid::new(keys, width), values: Grid::new(values, head_dim) };
                self.attend(task, &[run], [queries, scores, mixed], out, |row, head, value| {
                    log_sums.row(row)[head] = value;
                });
            });
        });
    }
}
