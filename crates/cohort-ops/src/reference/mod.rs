//! Every operation in plain loops over f64, to be read and compared with. It is not meant to be fast.

mod formulas;

use bytemuck::{Pod, cast, cast_slice};

use self::formulas::{Rows, dot};
use crate::{
    Activations, AdamState, AdamStep, Backend, Dither, Draw, Floats, Matrix, PAGE_TOKENS, PagedCache,
    Precision, Profile, Qkv, Ranks, Result, Score, Slope, Span, StackedTensor, Start, Tree, View, Words,
};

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

    fn rotate(&mut self, x: Activations, rotations: Floats, direction: f64) {
        self.set_rows(x, |this, i| formulas::rope(&this.row(x, i), &this.row(rotations, i), direction));
    }

    /// The rows that `row` attends to, root first. The tree's two descriptions must agree.
    fn ancestors(&self, tree: Tree, row: usize) -> Vec<usize> {
        let branches: Vec<crate::Branch> = self.records(tree.branches);
        let branch =
            branches.iter().find(|branch| row < branch.end as usize).expect("branches cover the rows");
        let path: Vec<usize> = branch.path(&branches, row + 1).into_iter().flatten().collect();
        let ends = self.indices(tree.subtree_ends);
        assert!((0..=row).filter(|&j| row < ends[j]).eq(path.iter().copied()), "inconsistent tree");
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

impl Backend for Reference {
    fn profile(&self) -> Profile {
        Profile::cpu(self.precision)
    }

    fn alloc_floats(&mut self, len: usize) -> Result<Floats> {
        self.alloc(len)
    }

    fn alloc_words(&mut self, len: usize) -> Result<Words> {
        self.alloc(len)
    }

    fn alloc_activations(&mut self, len: usize) -> Result<Activations> {
        self.alloc(len)
    }

    fn alloc_matrix(&mut self, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(Matrix { buffer: self.alloc_floats(rows * cols)?.buffer, rows, cols })
    }

    fn write_floats(&mut self, to: Floats, values: &[f32]) {
        self.set_records(to, values);
    }

    fn write_words(&mut self, to: Words, values: &[u32]) {
        self.set_records(to, values);
    }

    fn write_activations(&mut self, to: Activations, values: &[f32]) {
        self.set_records(to, values);
    }

    fn read_floats(&mut self, from: Floats) -> Result<Vec<f32>> {
        Ok(self.records(from))
    }

    fn read_words(&mut self, from: Words) -> Result<Vec<u32>> {
        Ok(self.records(from))
    }

    fn read_activations(&mut self, from: Activations) -> Result<Vec<f32>> {
        Ok(self.records(from))
    }

    fn clear_floats(&mut self, x: Floats) {
        self.set_rows(x, |_, _| vec![0.0; x.cols]);
    }

    fn clear(&mut self, x: Activations) {
        self.set_rows(x, |_, _| vec![0.0; x.cols]);
    }

    fn copy(&mut self, from: Activations, to: Activations) {
        self.set_rows(to, |this, i| this.row(from, i));
    }

    fn add(&mut self, from: Activations, to: Activations) {
        (0..to.rows).for_each(|i| self.add_row(to, i, &self.row(from, i)));
    }

    fn pack(&mut self, from: Floats, matrix: Matrix, first_row: usize, stack: &[StackedTensor]) {
        for i in 0..from.rows {
            let row = first_row + i;
            let dither = StackedTensor::dither_of_row(stack, row, matrix.cols);
            self.round(from.rows(i..i + 1), matrix_view(matrix).rows(row..row + 1), dither);
        }
    }

    fn round(&mut self, from: Floats, to: Floats, dither: Dither) {
        let round = |(i, weight)| self.precision.round_weight(weight, dither.skip(i));
        let rounded: Vec<f32> = self.records(from).into_iter().enumerate().map(round).collect();
        self.set_records(to, &rounded);
    }

    fn embed(&mut self, table: Matrix, tokens: Words, out: Activations) {
        self.pick(matrix_view(table), tokens, out);
    }

    fn embed_backward(&mut self, tokens: Words, d_out: Activations, d_table: Floats) {
        self.pick_backward(tokens, d_out, d_table);
    }

    fn gather(&mut self, x: Activations, rows: Words, out: Activations) {
        self.pick(x, rows, out);
    }

    fn gather_backward(&mut self, rows: Words, d_out: Activations, d_x: Activations) {
        self.pick_backward(rows, d_out, d_x);
    }

    fn rms_norm(&mut self, x: Activations, weight: Floats, eps: f32, out: Activations) {
        let weight = self.row(weight, 0);
        self.set_rows(out, |this, i| {
            this.row(x, i)
                .chunks(weight.len())
                .flat_map(|x| formulas::rms_norm(x, &weight, eps.into()))
                .collect()
        });
    }

    fn rms_norm_backward(
        &mut self,
        x: Activations,
        weight: Floats,
        eps: f32,
        d_out: Activations,
        d_x: Activations,
        d_weight: Floats,
    ) {
        let weight = self.row(weight, 0);
        for run in 0..x.cols / weight.len() {
            let [x, d_out, d_x] = [x, d_out, d_x].map(|view| head_of(view, run, weight.len()));
            for i in 0..x.rows {
                let (by_x, by_weight) =
                    formulas::rms_norm_backward(&self.row(x, i), &weight, eps.into(), &self.row(d_out, i));
                self.add_row(d_x, i, &by_x);
                self.add_row(d_weight, 0, &by_weight);
            }
        }
    }

    fn linear(&mut self, x: Activations, weight: Matrix, start: Start, out: Activations) {
        let weight = self.rows(matrix_view(weight));
        self.set_rows_from(start, out, |this, i| {
            let x = this.row(x, i);
            weight.iter().map(|weight| dot(&x, weight)).collect()
        });
    }

    fn linear_backward_input(&mut self, weight: Matrix, d_out: Activations, start: Start, d_x: Activations) {
        let weight = self.rows(matrix_view(weight));
        self.set_rows_from(start, d_x, |this, i| formulas::weighted_sum(&this.row(d_out, i), &weight));
    }

    fn scale(&mut self, x: Activations, factor: f32) {
        self.set_rows(x, |this, i| this.row(x, i).iter().map(|value| value * f64::from(factor)).collect());
    }

    fn linear_backward_weight(&mut self, x: Activations, d_out: Activations, d_weight: Floats) {
        let x = self.rows(x);
        let d_out = self.rows(d_out);
        for j in 0..d_weight.rows {
            let column: Vec<f64> = d_out.iter().map(|row| row[j]).collect();
            self.add_row(d_weight, j, &formulas::weighted_sum(&column, &x));
        }
    }

    fn linear_backward_bias(&mut self, d_out: Activations, d_bias: Floats) {
        self.add_row(d_bias, 0, &formulas::weighted_sum(&vec![1.0; d_out.rows], &self.rows(d_out)));
    }

    fn rotations(&mut self, positions: Words, frequencies: Floats, out: Floats) {
        let (positions, frequencies) = (self.indices(positions), self.records::<f32, _>(frequencies));
        self.set_rows(out, |_, i| {
            // The angle is rounded to f32, as it was when these models were trained.
            let angles = frequencies.iter().map(|frequency| f64::from(positions[i] as f32 * frequency));
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).collect()
        });
    }

    fn rope(&mut self, x: Activations, rotations: Floats) {
        self.rotate(x, rotations, 1.0);
    }

    fn rope_backward(&mut self, d_x: Activations, rotations: Floats) {
        self.rotate(d_x, rotations, -1.0);
    }

    fn swiglu(&mut self, gate_up: Activations, out: Activations) {
        self.set_rows(out, |this, i| formulas::swiglu(&this.row(gate_up, i)));
    }

    fn swiglu_backward(&mut self, gate_up: Activations, d_out: Activations, d_gate_up: Activations) {
        self.set_rows(d_gate_up, |this, i| {
            formulas::swiglu_backward(&this.row(gate_up, i), &this.row(d_out, i))
        });
    }

    fn tree_attention(&mut self, qkv: Qkv, tree: Tree, out: Activations, log_sums: Floats) {
        for row in 0..out.rows {
            let context = self.ancestors(tree, row);
            for head in 0..qkv.heads() {
                let (q, keys, values) = self.head(qkv, row, head, &context);
                let (weights, log_sum) = formulas::attention_weights(&q, &keys, qkv.scale);
                self.set_row(
                    head_of(out, head, qkv.head_dim),
                    row,
                    &formulas::weighted_sum(&weights, &values),
                );
                self.set_row(log_sums.columns(head..head + 1), row, &[log_sum]);
            }
        }
    }

    fn tree_attention_backward(
        &mut self,
        qkv: Qkv,
        tree: Tree,
        _: Activations,
        _: Floats,
        d_out: Activations,
        d_qkv: Qkv,
    ) {
        self.clear(d_qkv.k);
        self.clear(d_qkv.v);
        for row in 0..d_out.rows {
            let context = self.ancestors(tree, row);
            for head in 0..qkv.heads() {
                let (q, keys, values) = self.head(qkv, row, head, &context);
                let d_out = self.row(head_of(d_out, head, qkv.head_dim), row);
                let (by_q, by_keys, by_values) =
                    formulas::attention_backward(&q, &keys, &values, qkv.scale, &d_out);
                let [d_q, d_k, d_v] = head_views(d_qkv, head);
                self.set_row(d_q, row, &by_q);
                for (j, &ancestor) in context.iter().enumerate() {
                    self.add_row(d_k, ancestor, &by_keys[j]);
                    self.add_row(d_v, ancestor, &by_values[j]);
                }
            }
        }
    }

    fn paged_attention(&mut self, qkv: Qkv, cache: PagedCache, out: Activations) {
        let tables = self.indices(cache.tables);
        // A page is `[token, key or value, kv_heads * head_dim]`.
        let slot = |span: Span, position: usize, part: usize| {
            let page = tables[span.table as usize + position / PAGE_TOKENS];
            head_of(cache.pages.rows(page..page + 1), position % PAGE_TOKENS * 2 + part, qkv.k.cols)
        };
        let rows: Vec<(Span, usize, usize)> = (self.records::<Span, _>(cache.spans).into_iter())
            .flat_map(|span| {
                (span.start..span.end).map(move |row| (span, row, span.position + row - span.start))
            })
            .map(|(span, row, position)| (span, row as usize, position as usize))
            .collect();
        for &(span, row, position) in &rows {
            self.set_row(slot(span, position, 0), 0, &self.row(qkv.k, row));
            self.set_row(slot(span, position, 1), 0, &self.row(qkv.v, row));
        }
        for (span, row, position) in rows {
            for head in 0..qkv.heads() {
                let cached =
                    |j, part| self.row(head_of(slot(span, j, part), head / qkv.group(), qkv.head_dim), 0);
                let [keys, values]: [Rows; 2] =
                    [0, 1].map(|part| (0..=position).map(|j| cached(j, part)).collect());
                let q = self.row(head_of(qkv.q, head, qkv.head_dim), row);
                let (weights, _) = formulas::attention_weights(&q, &keys, qkv.scale);
                self.set_row(
                    head_of(out, head, qkv.head_dim),
                    row,
                    &formulas::weighted_sum(&weights, &values),
                );
            }
        }
    }

    fn log_probs(&mut self, logits: Activations, tokens: Words, scale: f32, scores: Floats) {
        let rows = self.rows(logits).into_iter().zip(self.indices(tokens));
        let all: Vec<Score> = rows.map(|(logits, token)| formulas::score(&logits, token, scale)).collect();
        self.set_records(scores, &all);
    }

    fn log_probs_backward(
        &mut self,
        logits: Activations,
        tokens: Words,
        scale: f32,
        _: Floats,
        slopes: Floats,
    ) {
        let (tokens, slopes) = (self.indices(tokens), self.records::<Slope, _>(slopes));
        self.set_rows(logits, |this, i| {
            formulas::score_backward(&this.row(logits, i), tokens[i], scale, slopes[i])
        });
    }

    fn sample(&mut self, logits: Activations, draws: Words, decodable: usize, tokens: Words, logp: Floats) {
        for (i, draw) in self.records::<Draw, _>(draws).into_iter().enumerate() {
            let logits = self.row(logits, i);
            let token = formulas::sample(&logits[..decodable], draw);
            let score = formulas::score(&logits, token, Draw::logit_scale(draw.temperature));
            self.set_records(tokens.flat(i..i + 1), &[token as u32]);
            self.set_records(logp.flat(i..i + 1), &[score.logp]);
        }
    }

    fn sum_of_squares(&mut self, x: Floats) -> Result<f64> {
        Ok(self.rows(x).iter().map(|row| dot(row, row)).sum())
    }

    fn adamw(&mut self, state: AdamState, step: AdamStep) {
        let mut arrays = state.arrays().map(|array| self.records::<f32, _>(array));
        let [weights, gradients, mean, variance] = &mut arrays;
        for i in 0..weights.len() {
            step.apply(&mut weights[i], &mut gradients[i], &mut mean[i], &mut variance[i]);
        }
        for (view, values) in state.arrays().into_iter().zip(&arrays) {
            self.set_records(view, values);
        }
    }

    fn reduce_scatter(&mut self, ranks: &Ranks, array: Floats) {
        let mut values = self.records(array);
        ranks.link.reduce_scatter(&mut values);
        self.set_records(array, &values);
    }

    fn all_gather(&mut self, ranks: &Ranks, own: Floats, array: Floats) {
        let mut values = self.records::<f32, _>(own).repeat(ranks.count);
        ranks.link.all_gather(&mut values);
        self.set_records(array, &values);
    }
}
