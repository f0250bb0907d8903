//! Every operation in plain loops over f64, to be read and compared with. It is not meant to be fast.

mod backend;
mod experts;
mod formulas;
mod recurrent;

use bytemuck::{Pod, cast, cast_slice};

use self::formulas::{Rows, dot};
use crate::{Activations, Floats, Matrix, Precision, Qkv, Result, Start, Tree, View, Words};

/// The backend that others are tested against. In bf16 it rounds the weights and nothing else.
pub struct Reference {
    precision: Precision,
    buffers: Vec<Vec<u32>>,
}

impl Reference {
    pub fn new(precision: Precision) -> Self {
        Self { precision, buffers: Vec::new() }
    }

    fn alloc<T: Copy>(&mut self, len: usize) -> Result<View<T>> {
        self.buffers.push(vec![0; len]);
        Ok(View::whole(self.buffers.len() - 1, len))
    }

    fn records<R: Pod, T: Copy>(&self, view: View<T>) -> Vec<R> {
        cast_slice(&self.buffers[view.buffer][view.offset..][..view.len()]).to_vec()
    }

    fn set_records<R: Pod, T: Copy>(&mut self, view: View<T>, records: &[R]) {
        self.buffers[view.buffer][view.offset..][..view.len()].copy_from_slice(cast_slice(records));
    }

    fn indices(&self, view: Words) -> Vec<usize> {
        self.records::<u32, _>(view).into_iter().map(|index| index as usize).collect()
    }

    fn row<T: Copy>(&self, view: View<T>, row: usize) -> Vec<f64> {
        self.buffers[view.buffer][view.row_range(row)]
            .iter()
            .map(|&bits| f32::from_bits(bits).into())
            .collect()
    }

    fn rows<T: Copy>(&self, view: View<T>) -> Rows {
        (0..view.rows).map(|row| self.row(view, row)).collect()
    }

    fn set_row<T: Copy>(&mut self, view: View<T>, row: usize, values: &[f64]) {
        let values: Vec<u32> = values.iter().map(|&value| cast(value as f32)).collect();
        self.buffers[view.buffer][view.row_range(row)].copy_from_slice(&values);
    }

    fn add_row<T: Copy>(&mut self, view: View<T>, row: usize, values: &[f64]) {
        let mut sum = self.row(view, row);
        formulas::add_scaled(&mut sum, 1.0, values);
        self.set_row(view, row, &sum);
    }

    fn set_rows_from(&mut self, start: Start, out: Activations, term: impl Fn(&Self, usize) -> Vec<f64>) {
        self.set_rows(out, |this, i| {
            let start = match start {
                Start::Zero => vec![0.0; out.cols],
                Start::Bias(bias) => this.row(bias, 0),
                Start::Residual(residual) => this.row(residual, i),
                Start::Output => this.row(out, i),
            };
            start.iter().zip(term(this, i)).map(|(start, term)| start + term).collect()
        });
    }

    fn set_rows<T: Copy>(&mut self, view: View<T>, value: impl Fn(&Self, usize) -> Vec<f64>) {
        for row in 0..view.rows {
            self.set_row(view, row, &value(self, row));
        }
    }

    fn pick<T: Copy>(&mut self, from: View<T>, rows: Words, out: Activations) {
        let rows = self.indices(rows);
        self.set_rows(out, |this, i| this.row(from, rows[i]));
    }

    fn pick_backward<T: Copy>(&mut self, rows: Words, d_out: Activations, d_from: View<T>) {
        for (i, row) in self.indices(rows).into_iter().enumerate() {
            self.add_row(d_from, row, &self.row(d_out, i));
        }
    }

    fn rotate(&mut self, x: Activations, head_dim: usize, rotations: Floats, direction: f64) {
        self.set_rows(x, |this, i| {
            formulas::rope(&this.row(x, i), head_dim, &this.row(rotations, i), direction)
        });
    }

    /// `out = start + x · weightᵀ`.
    fn project(&mut self, x: Activations, weight: Floats, start: Start, out: Activations) {
        let weight = self.rows(weight);
        self.set_rows_from(start, out, |this, i| {
            let x = this.row(x, i);
            weight.iter().map(|weight| dot(&x, weight)).collect()
        });
    }

    fn project_backward(&mut self, weight: Floats, d_out: Activations, start: Start, d_x: Activations) {
        let weight = self.rows(weight);
        self.set_rows_from(start, d_x, |this, i| formulas::weighted_sum(&this.row(d_out, i), &weight));
    }

    /// The rows that `row` attends to.
    fn seen(&self, qkv: Qkv, tree: Tree, row: usize) -> Vec<usize> {
        let mut ancestors = self.ancestors(tree, row);
        ancestors.split_off(qkv.first_seen(ancestors.len() - 1))
    }

    /// The rows from the root to `row`. The tree's descriptions must agree.
    fn ancestors(&self, tree: Tree, row: usize) -> Vec<usize> {
        let branches: Vec<crate::Branch> = self.records(tree.branches);
        let branch =
            branches.iter().find(|branch| row < branch.end as usize).expect("branches cover the rows");
        let path: Vec<usize> = branch.path(&branches, row + 1).into_iter().flatten().collect();
        let ends = self.indices(tree.subtree_ends);
        assert!((0..=row).filter(|&j| row < ends[j]).eq(path.iter().copied()), "inconsistent tree");
        assert_eq!(self.indices(tree.positions.flat(row..row + 1))[0] + 1, path.len(), "a wrong position");
        path
    }

    /// One query head's `[q, keys, values]` over the given rows.
    fn head(&self, qkv: Qkv, row: usize, head: usize, context: &[usize]) -> (Vec<f64>, Rows, Rows) {
        let [q, k, v] = head_views(qkv, head);
        let over_context = |view| context.iter().map(|&j| self.row(view, j)).collect();
        (self.row(q, row), over_context(k), over_context(v))
    }
}

fn head_of(x: Activations, head: usize, head_dim: usize) -> Activations {
    x.columns(head * head_dim..(head + 1) * head_dim)
}

fn head_views(qkv: Qkv, head: usize) -> [Activations; 3] {
    let kv_head = head / qkv.group();
    [(qkv.q, head), (qkv.k, kv_head), (qkv.v, kv_head)].map(|(x, head)| head_of(x, head, qkv.head_dim))
}

fn matrix_view(matrix: Matrix) -> Floats {
    View::whole(matrix.buffer, matrix.rows * matrix.cols).shaped(0, matrix.rows, matrix.cols)
}
