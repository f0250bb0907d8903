//! The operations, each in terms of a row's formula.

use super::formulas::{self, Rows, dot};
use super::{Reference, head_of, head_views, matrix_view};
use crate::{
    Activations, AdamState, AdamStep, Backend, Delta, Dither, Draw, Encoding, Floats, Gated, Matrix,
    PAGE_TOKENS, PagedCache, Past, Profile, Qkv, Ranks, Result, Routing, Score, Slope, Span, StackedTensor,
    Start, Tree, Words, nf4,
};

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

    fn alloc_matrix(
        &mut self,
        rows: usize,
        cols: usize,
        experts: usize,
        encoding: Encoding,
    ) -> Result<Matrix> {
        Ok(Matrix { buffer: self.alloc_floats(rows * cols)?.buffer, rows, cols, experts, encoding })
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
        if matrix.encoding == Encoding::Nf4 {
            let mut weights = self.records(from);
            nf4::round(&mut weights);
            weights.iter_mut().for_each(|weight| *weight = self.precision.round(*weight));
            return self.set_records(matrix_view(matrix).rows(first_row..first_row + from.rows), &weights);
        }
        for i in 0..from.rows {
            let row = first_row + i;
            let dither = StackedTensor::dither_of_row(stack, row, matrix.cols);
            self.round(from.rows(i..i + 1), matrix_view(matrix).rows(row..row + 1), Some(dither), 0.0);
        }
    }

    fn round(&mut self, from: Floats, to: Floats, dither: Option<Dither>, plus: f32) {
        let round = |(i, weight)| {
            plus + dither.map_or(weight, |dither| self.precision.round_weight(weight, dither.skip(i)))
        };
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

    fn unzip(&mut self, x: Activations, width: usize, halves: [Activations; 2]) {
        for run in 0..x.cols / width {
            self.copy(head_of(x, run, width), head_of(halves[run % 2], run / 2, width));
        }
    }

    fn zip(&mut self, halves: [Activations; 2], width: usize, x: Activations) {
        for run in 0..x.cols / width {
            self.copy(head_of(halves[run % 2], run / 2, width), head_of(x, run, width));
        }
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
        self.project(x, matrix_view(weight), start, out);
    }

    fn linear_backward_input(&mut self, weight: Matrix, d_out: Activations, start: Start, d_x: Activations) {
        self.project_backward(matrix_view(weight), d_out, start, d_x);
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

    fn rotations(&mut self, positions: Words, frequencies: Floats, factor: f32, out: Floats) {
        let (positions, frequencies) = (self.indices(positions), self.records::<f32, _>(frequencies));
        self.set_rows(out, |_, i| {
            // The angle is rounded to f32, as it was when these models were trained.
            let angles = frequencies.iter().map(|frequency| f64::from(positions[i] as f32 * frequency));
            let turns = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
            turns.map(|turn| turn * f64::from(factor)).collect()
        });
    }

    fn rope(&mut self, x: Activations, head_dim: usize, rotations: Floats) {
        self.rotate(x, head_dim, rotations, 1.0);
    }

    fn rope_backward(&mut self, d_x: Activations, head_dim: usize, rotations: Floats) {
        self.rotate(d_x, head_dim, rotations, -1.0);
    }

    fn gate(&mut self, Gated { f, gate, x }: Gated, out: Activations) {
        self.set_rows(out, |this, i| formulas::gate(f, &this.row(gate, i), &this.row(x, i)));
    }

    fn gate_backward(&mut self, gated: Gated, d_out: Activations, d_gate: Activations, d_x: Activations) {
        let Gated { f, gate, x } = gated;
        self.set_rows(d_gate, |this, i| {
            formulas::gate_backward_gates(f, &this.row(gate, i), &this.row(x, i), &this.row(d_out, i))
        });
        self.gate(Gated { x: d_out, ..gated }, d_x);
    }

    fn tree_attention(&mut self, qkv: Qkv, tree: Tree, out: Activations, log_sums: Floats) {
        for row in 0..out.rows {
            let context = self.seen(qkv, tree, row);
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
            let context = self.seen(qkv, tree, row);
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
                let [keys, values]: [Rows; 2] = [0, 1]
                    .map(|part| (qkv.first_seen(position)..=position).map(|j| cached(j, part)).collect());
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

    fn convolve(&mut self, x: Activations, taps: Floats, past: Past, out: Activations) {
        self.convolve_rows(x, taps, past, out);
    }

    fn convolve_backward(
        &mut self,
        x: Activations,
        taps: Floats,
        tree: Tree,
        d_out: Activations,
        d_x: Activations,
        d_taps: Option<Floats>,
    ) {
        self.convolve_rows_backward([x, d_out, d_x], taps, tree, d_taps);
    }

    fn delta_rule(&mut self, delta: Delta, past: Past, out: Activations) {
        self.apply_delta_rule(delta, past, out);
    }

    fn delta_rule_backward(&mut self, delta: Delta, tree: Tree, d_out: Activations, d_delta: Delta) {
        self.clear(d_delta.q);
        self.clear(d_delta.k);
        for head in 0..delta.value_heads() {
            self.delta_rule_head_backward(delta, tree, head, d_out, d_delta);
        }
    }

    fn route(&mut self, logits: Activations, routing: Routing, weights: Activations) {
        self.route_tokens(logits, routing, weights);
    }

    fn route_backward(
        &mut self,
        logits: Activations,
        routing: Routing,
        d_weights: Activations,
        d_logits: Activations,
    ) {
        self.route_tokens_backward(logits, routing, d_weights, d_logits);
    }

    fn sum_choices(&mut self, x: Activations, row_of_choice: Words, start: Start, out: Activations) {
        self.sum_rows_of_choices(x, row_of_choice, start, out);
    }

    fn expert_linear(
        &mut self,
        x: Activations,
        weight: Matrix,
        starts: Words,
        start: Start,
        out: Activations,
    ) {
        for group in self.groups(starts, weight.rows) {
            let [x, out] = [x, out].map(|view| view.rows(group.rows.clone()));
            self.project(x, matrix_view(weight).rows(group.weight_rows), start, out);
        }
    }

    fn expert_linear_backward_input(
        &mut self,
        weight: Matrix,
        starts: Words,
        d_out: Activations,
        start: Start,
        d_x: Activations,
    ) {
        for group in self.groups(starts, weight.rows) {
            let [d_out, d_x] = [d_out, d_x].map(|view| view.rows(group.rows.clone()));
            self.project_backward(matrix_view(weight).rows(group.weight_rows), d_out, start, d_x);
        }
    }

    fn expert_linear_backward_weight(
        &mut self,
        x: Activations,
        starts: Words,
        d_out: Activations,
        d_weight: Floats,
    ) {
        for group in self.groups(starts, d_weight.rows) {
            let [x, d_out] = [x, d_out].map(|view| view.rows(group.rows.clone()));
            self.linear_backward_weight(x, d_out, d_weight.rows(group.weight_rows));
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
