//! Each operation: borrow its operands, then share its kernel among the threads.

use bytemuck::Pod;
use cohort_ops::{
    Activations, AdamState, AdamStep, Backend, Delta, Dither, Draw, Encoding, Floats, Gated, Groups, Matrix,
    PagedCache, Past, Precision, Profile, Qkv, Ranks, Result, Routing, Score, Slope, StackedTensor, Start,
    StateCache, Tree, Words,
};

use crate::attention::{Backward, Heads};
use crate::grid::{GridMut, piece};
use crate::isa::vectorised;
use crate::memory::{Region, Scratch};
use crate::panels::Panels;
use crate::product::{Direction, Right};
use crate::recurrent::{Convolution, DeltaGradients, DeltaHeads, sequences};
use crate::routing::{self, Routed};
use crate::tile::{Factor, Format, Sum};
use crate::{Cpu, gate, head, math};

/// Values of a flat array in one task.
const FLAT_BLOCK: usize = 1 << 14;
/// Columns in one task of a sum over rows.
const COLUMN_BLOCK: usize = 64;
/// Rows whose share of a norm weight's gradient is summed in one task.
const NORM_BLOCK: usize = 32;
/// Rows in one task of a gate's backward pass.
const GATE_BLOCK: usize = 4;

/// Names the views' memory by the same names: `borrow!(self, [inputs] -> [outputs])`.
macro_rules! borrow {
    ($cpu:ident, [$($input:ident),*] -> [$($($mutable:ident)+),*]) => {
        let ([$($input),*], [$($($mutable)+),*]) =
            $cpu.memory.borrow([$($input.into()),*], [$(borrow!(@name $($mutable)+).into()),*]);
    };
    (@name mut $name:ident) => { $name };
    (@name $name:ident) => { $name };
}

impl Cpu {
    /// A matrix's layout, and its memory with one panel in each row.
    fn panels(&self, matrix: Matrix) -> (Panels, Floats) {
        let panels = Panels::new(&self.workers.weights, matrix);
        let count = matrix.experts * panels.count();
        let words = panels.words();
        (panels, Floats::whole(matrix.buffer, count * words).shaped(0, count, words))
    }

    fn write<R: Pod>(&mut self, to: Region, values: &[R]) {
        borrow!(self, [] -> [mut to]);
        to.records().copy_from_slice(values);
    }

    fn read<R: Pod>(&mut self, from: Region) -> Vec<R> {
        borrow!(self, [from] -> []);
        from.records().to_vec()
    }

    fn fill_zero(&mut self, x: Region) {
        borrow!(self, [] -> [x]);
        match x.rows() {
            1 => self.workers.pool.column_blocks([x], FLAT_BLOCK, |_, [mut block]| block.row(0).fill(0.0)),
            _ => self.workers.pool.each_row(x, |_, row| row.fill(0.0)),
        }
    }

    /// Adds row `i` of `from` to row `targets[i]` of `to`, in order of `i`.
    fn add_rows(&mut self, from: Activations, targets: &[u32], to: Region) {
        borrow!(self, [from] -> [to]);
        let isa = self.workers.isa;
        self.workers.pool.column_blocks([to], COLUMN_BLOCK, |columns, [mut to]| {
            for (i, &target) in targets.iter().enumerate() {
                vectorised!(isa, math::add(to.row(target as usize), &from.row(i)[columns.clone()]));
            }
        });
    }

    /// `out = start + x · weightᵀ` forward, and `start + x · weight` backward.
    fn by_weights(
        &mut self,
        x: Activations,
        weight: Matrix,
        direction: Direction,
        start: Start,
        out: Activations,
    ) {
        let (panels, stored) = self.panels(weight);
        let addend: Region = match start {
            Start::Zero | Start::Output => x.into(),
            Start::Bias(bias) => bias.into(),
            Start::Residual(residual) => residual.into(),
        };
        self.memory.populate(out.into(), &mut self.workers.pool);
        borrow!(self, [x, stored, addend] -> [out]);
        let sum = match start {
            Start::Zero => Sum::Alone,
            Start::Bias(_) => Sum::AddedTo(addend.repeated(x.rows())),
            Start::Residual(_) => Sum::AddedTo(addend),
            Start::Output => Sum::AddedToOutput,
        };
        self.workers.product(Factor::Plain(x), Right::of_weights(panels, stored, direction), sum, out);
    }

    /// The same, with each expert's weights for its own rows.
    fn by_experts(
        &mut self,
        [x, out]: [Activations; 2],
        weight: Matrix,
        starts: Words,
        direction: Direction,
        start: Start,
    ) {
        let (panels, stored) = self.panels(weight);
        borrow!(self, [x, stored, starts] -> [out]);
        let sum = if let Start::Output = start { Sum::AddedToOutput } else { Sum::Alone };
        self.workers.for_experts(starts.records(), out.cols(), |alone, task| {
            let own = stored.row_range(panels.of_expert(task.expert));
            let right = Right::of_weights(panels, own, direction).columns(task.columns.clone());
            // SAFETY: no two tasks have the same row and column.
            let out = unsafe { out.claim(task.rows.clone(), task.columns.clone()) };
            alone.product(Factor::Plain(x.row_range(task.rows.clone())), right, sum, out);
        });
    }

    fn rotate(&mut self, x: Activations, head_dim: usize, rotations: Floats, direction: f32) {
        borrow!(self, [rotations] -> [x]);
        let isa = self.workers.isa;
        let turn = |i, x: &mut [f32]| vectorised!(isa, math::rope(x, head_dim, rotations.row(i), direction));
        self.workers.pool.each_row(x, turn);
    }
}

impl Backend for Cpu {
    fn profile(&self) -> Profile {
        let has_pairs = self.workers.weights.for_attention().format() == Format::Pairs;
        Profile {
            attention: if has_pairs { Precision::Bf16 } else { Precision::F32 },
            ..Profile::cpu(self.precision)
        }
    }

    fn alloc_floats(&mut self, len: usize) -> Result<Floats> {
        self.memory.alloc(len)
    }

    fn alloc_words(&mut self, len: usize) -> Result<Words> {
        self.memory.alloc(len)
    }

    fn alloc_activations(&mut self, len: usize) -> Result<Activations> {
        self.memory.alloc(len)
    }

    fn alloc_matrix(
        &mut self,
        rows: usize,
        cols: usize,
        experts: usize,
        encoding: Encoding,
    ) -> Result<Matrix> {
        let shape = Matrix { buffer: 0, rows, cols, experts, encoding };
        let (_, stored) = self.panels(shape);
        Ok(Matrix { buffer: self.alloc_floats(stored.len())?.buffer, ..shape })
    }

    fn write_floats(&mut self, to: Floats, values: &[f32]) {
        self.write(to.into(), values);
    }

    fn write_words(&mut self, to: Words, values: &[u32]) {
        self.write(to.into(), values);
    }

    fn write_activations(&mut self, to: Activations, values: &[f32]) {
        self.write(to.into(), values);
    }

    fn read_floats(&mut self, from: Floats) -> Result<Vec<f32>> {
        Ok(self.read(from.into()))
    }

    fn read_words(&mut self, from: Words) -> Result<Vec<u32>> {
        Ok(self.read(from.into()))
    }

    fn read_activations(&mut self, from: Activations) -> Result<Vec<f32>> {
        Ok(self.read(from.into()))
    }

    fn clear_floats(&mut self, x: Floats) {
        self.fill_zero(x.into());
    }

    fn clear(&mut self, x: Activations) {
        self.fill_zero(x.into());
    }

    fn copy(&mut self, from: Activations, to: Activations) {
        borrow!(self, [from] -> [to]);
        self.workers.pool.each_row(to, |i, to| to.copy_from_slice(from.row(i)));
    }

    fn add(&mut self, from: Activations, to: Activations) {
        borrow!(self, [from] -> [to]);
        let isa = self.workers.isa;
        self.workers.pool.each_row(to, |i, to| vectorised!(isa, math::add(to, from.row(i))));
    }

    fn scale(&mut self, x: Activations, factor: f32) {
        borrow!(self, [] -> [x]);
        self.workers.pool.each_row(x, |_, row| row.iter_mut().for_each(|value| *value *= factor));
    }

    fn pack(&mut self, from: Floats, matrix: Matrix, first_row: usize, stack: &[StackedTensor]) {
        let (panels, stored) = self.panels(matrix);
        let isa = self.workers.isa;
        let multiplier = self.workers.weights;
        let end_row = first_row + from.rows;
        let first_panel = panels.holding(first_row);
        assert!(panels.rows_in(first_panel).start == first_row && from.cols == matrix.cols);
        let stored = stored.rows(first_panel..panels.holding(end_row - 1) + 1);
        borrow!(self, [from] -> [stored]);
        self.workers.pool.each_row(stored, |index, panel| {
            let rows = panels.rows_in(first_panel + index);
            let dither = |row| StackedTensor::dither_of_row(stack, rows.start + row, matrix.cols);
            let master = from.row_range(rows.start - first_row..rows.end.min(end_row) - first_row);
            Scratch::of_thread(|scratch| {
                let [space] = scratch.take([panel.len()]);
                vectorised!(isa, panels.pack(&multiplier, master, dither, panel, space));
            });
        });
    }

    fn round(&mut self, from: Floats, to: Floats, dither: Option<Dither>, plus: f32) {
        borrow!(self, [from] -> [mut to]);
        for (i, (to, &from)) in to.records().iter_mut().zip(from.records()).enumerate() {
            *to = plus + dither.map_or(from, |dither| self.precision.round_weight(from, dither.skip(i)));
        }
    }

    fn embed(&mut self, table: Matrix, tokens: Words, out: Activations) {
        let (panels, stored) = self.panels(table);
        borrow!(self, [stored, tokens] -> [out]);
        let tokens: &[u32] = tokens.records();
        self.workers.pool.each_row(out, |i, out| panels.unpack_row(stored, tokens[i] as usize, out));
    }

    fn embed_backward(&mut self, tokens: Words, d_out: Activations, d_table: Floats) {
        let tokens = self.read(tokens.into());
        self.add_rows(d_out, &tokens, d_table.into());
    }

    fn gather(&mut self, x: Activations, rows: Words, out: Activations) {
        borrow!(self, [x, rows] -> [out]);
        let rows: &[u32] = rows.records();
        self.workers.pool.each_row(out, |i, out| out.copy_from_slice(x.row(rows[i] as usize)));
    }

    fn gather_backward(&mut self, rows: Words, d_out: Activations, d_x: Activations) {
        let rows = self.read(rows.into());
        self.add_rows(d_out, &rows, d_x.into());
    }

    fn unzip(&mut self, x: Activations, width: usize, halves: [Activations; 2]) {
        for (half, out) in halves.into_iter().enumerate() {
            borrow!(self, [x] -> [out]);
            self.workers.pool.each_row(out, |i, out| {
                let runs = x.row(i).chunks(width).skip(half).step_by(2);
                out.chunks_mut(width).zip(runs).for_each(|(out, run)| out.copy_from_slice(run));
            });
        }
    }

    fn zip(&mut self, [first, second]: [Activations; 2], width: usize, x: Activations) {
        borrow!(self, [first, second] -> [x]);
        self.workers.pool.each_row(x, |i, x| {
            for (run, to) in x.chunks_mut(width).enumerate() {
                to.copy_from_slice(&[first, second][run % 2].row(i)[run / 2 * width..][..width]);
            }
        });
    }

    fn rms_norm(&mut self, x: Activations, weight: Floats, eps: f32, out: Activations) {
        borrow!(self, [x, weight] -> [out]);
        let isa = self.workers.isa;
        self.workers
            .pool
            .each_row(out, |i, out| vectorised!(isa, math::rms_norm(x.row(i), weight.row(0), eps, out)));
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
        borrow!(self, [x, weight, d_out] -> [d_x, mut d_weight]);
        let isa = self.workers.isa;
        let weight = weight.row(0);
        let [shares] = self.workers.scratch.take([x.rows().div_ceil(NORM_BLOCK) * weight.len()]);
        self.workers.pool.row_blocks([GridMut::new(shares, weight.len())], 1, |block, [mut share]| {
            let rows = piece(block.start, NORM_BLOCK, x.rows());
            let share = share.row(0);
            // SAFETY: each task has rows of its own.
            let mut d_x = unsafe { d_x.claim(rows.clone(), 0..x.cols()) };
            share.fill(0.0);
            for (i, row) in rows.enumerate() {
                vectorised!(
                    isa,
                    math::rms_norm_backward(x.row(row), weight, eps, d_out.row(row), d_x.row(i), share)
                );
            }
        });
        shares.chunks(weight.len()).for_each(|share| math::add(d_weight.row(0), share));
    }

    fn linear(&mut self, x: Activations, weight: Matrix, start: Start, out: Activations) {
        self.by_weights(x, weight, Direction::Forward, start, out);
    }

    fn linear_backward_input(&mut self, weight: Matrix, d_out: Activations, start: Start, d_x: Activations) {
        self.by_weights(d_out, weight, Direction::Backward, start, d_x);
    }

    fn linear_backward_weight(&mut self, x: Activations, d_out: Activations, d_weight: Floats) {
        borrow!(self, [x, d_out] -> [d_weight]);
        self.workers.product(Factor::Transposed(d_out), Right::Activations(x), Sum::AddedToOutput, d_weight);
    }

    fn linear_backward_bias(&mut self, d_out: Activations, d_bias: Floats) {
        self.add_rows(d_out, &vec![0; d_out.rows], d_bias.into());
    }

    fn rotations(&mut self, positions: Words, frequencies: Floats, factor: f32, out: Floats) {
        borrow!(self, [positions, frequencies] -> [out]);
        let positions: &[u32] = positions.records();
        self.workers.pool.each_row(out, |i, out| {
            let (cosines, sines) = out.split_at_mut(frequencies.cols());
            for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies.row(0)) {
                (*sin, *cos) = (positions[i] as f32 * frequency).sin_cos();
            }
            out.iter_mut().for_each(|turn| *turn *= factor);
        });
    }

    fn rope(&mut self, x: Activations, head_dim: usize, rotations: Floats) {
        self.rotate(x, head_dim, rotations, 1.0);
    }

    fn rope_backward(&mut self, d_x: Activations, head_dim: usize, rotations: Floats) {
        self.rotate(d_x, head_dim, rotations, -1.0);
    }

    fn gate(&mut self, Gated { f, gate, x }: Gated, out: Activations) {
        borrow!(self, [gate, x] -> [out]);
        let isa = self.workers.isa;
        self.workers
            .pool
            .each_row(out, |i, out| vectorised!(isa, gate::forward(f, gate.row(i), x.row(i), out)));
    }

    fn gate_backward(&mut self, gated: Gated, d_out: Activations, d_gate: Activations, d_x: Activations) {
        let Gated { f, gate, x } = gated;
        borrow!(self, [gate, x, d_out] -> [d_gate, d_x]);
        let isa = self.workers.isa;
        self.workers.pool.row_blocks([d_gate, d_x], GATE_BLOCK, |rows, [mut d_gate, mut d_x]| {
            for (i, row) in rows.enumerate() {
                let inputs = [gate, x, d_out].map(|grid| grid.row(row));
                vectorised!(isa, gate::backward(f, inputs, d_gate.row(i), d_x.row(i)));
            }
        });
    }

    fn tree_attention(&mut self, qkv: Qkv, Tree { branches, .. }: Tree, out: Activations, log_sums: Floats) {
        let Qkv { q, k, v, .. } = qkv;
        borrow!(self, [q, k, v, branches] -> [out, log_sums]);
        Heads::new([q, k, v], qkv, self.workers.weights).over_tree(
            &mut self.workers.pool,
            branches.records(),
            out,
            log_sums,
        );
    }

    fn tree_attention_backward(
        &mut self,
        qkv: Qkv,
        tree: Tree,
        out: Activations,
        log_sums: Floats,
        d_out: Activations,
        d_qkv: Qkv,
    ) {
        let Qkv { q, k, v, .. } = qkv;
        let branches = tree.branches;
        let Qkv { q: d_q, k: d_k, v: d_v, .. } = d_qkv;
        self.clear(d_k);
        self.clear(d_v);
        borrow!(self, [q, k, v, branches, out, log_sums, d_out] -> [d_q, d_k, d_v]);
        let backward =
            Backward { heads: Heads::new([q, k, v], qkv, self.workers.weights), out, log_sums, d_out };
        backward.over_tree(&mut self.workers, branches.records(), d_q, [d_k, d_v]);
    }

    fn paged_attention(
        &mut self,
        qkv: Qkv,
        PagedCache { pages, spans, tables }: PagedCache,
        out: Activations,
    ) {
        let Qkv { q, k, v, .. } = qkv;
        borrow!(self, [q, k, v, spans, tables] -> [pages, out]);
        let heads = Heads::new([q, k, v], qkv, self.workers.weights);
        heads.over_pages(&mut self.workers.pool, spans.records(), tables.records(), pages, out);
    }

    fn convolve(&mut self, x: Activations, taps: Floats, past: Past, out: Activations) {
        let isa = self.workers.isa;
        let pool = &mut self.workers.pool;
        match past {
            Past::Tree(Tree { branches, .. }) => {
                borrow!(self, [x, taps, branches] -> [out]);
                Convolution::new(x, taps, isa).over_tree(pool, branches.records(), out);
            }
            Past::Cache(StateCache { states, spans, slots }) => {
                borrow!(self, [x, taps, spans, slots] -> [states, out]);
                let sequences = sequences(spans.records(), slots.records());
                Convolution::new(x, taps, isa).over_states(pool, &sequences, states, out);
            }
        }
    }

    fn convolve_backward(
        &mut self,
        x: Activations,
        taps: Floats,
        Tree { branches, .. }: Tree,
        d_out: Activations,
        d_x: Activations,
        d_taps: Option<Floats>,
    ) {
        let isa = self.workers.isa;
        let pool = &mut self.workers.pool;
        match d_taps {
            Some(d_taps) => {
                borrow!(self, [x, taps, branches] -> [d_out, d_x, d_taps]);
                Convolution::new(x, taps, isa).over_tree_backward(
                    pool,
                    branches.records(),
                    d_out,
                    d_x,
                    Some(d_taps),
                );
            }
            None => {
                borrow!(self, [x, taps, branches] -> [d_out, d_x]);
                Convolution::new(x, taps, isa).over_tree_backward(pool, branches.records(), d_out, d_x, None);
            }
        }
    }

    fn delta_rule(&mut self, shape: Delta, past: Past, out: Activations) {
        let Delta { q, k, v, a, b, decay, .. } = shape;
        let isa = self.workers.isa;
        let pool = &mut self.workers.pool;
        match past {
            Past::Tree(Tree { branches, .. }) => {
                borrow!(self, [q, k, v, a, b, decay, branches] -> [out]);
                DeltaHeads { q, k, v, a, b, decay: decay.row(0), shape, isa }.over_tree(
                    pool,
                    branches.records(),
                    out,
                );
            }
            Past::Cache(StateCache { states, spans, slots }) => {
                borrow!(self, [q, k, v, a, b, decay, spans, slots] -> [states, out]);
                let sequences = sequences(spans.records(), slots.records());
                DeltaHeads { q, k, v, a, b, decay: decay.row(0), shape, isa }
                    .over_states(pool, &sequences, states, out);
            }
        }
    }

    fn delta_rule_backward(&mut self, shape: Delta, tree: Tree, d_out: Activations, d_delta: Delta) {
        let Delta { q, k, v, a, b, decay, .. } = shape;
        let Delta { q: d_q, k: d_k, v: d_v, a: d_a, b: d_b, decay: d_decay, .. } = d_delta;
        let branches = tree.branches;
        borrow!(self, [q, k, v, a, b, decay, branches, d_out] -> [d_q, d_k, d_v, d_a, d_b, mut d_decay]);
        let heads = DeltaHeads { q, k, v, a, b, decay: decay.row(0), shape, isa: self.workers.isa };
        let gradients = DeltaGradients { q: d_q, k: d_k, v: d_v, a: d_a, b: d_b };
        heads.over_tree_backward(
            &mut self.workers.pool,
            branches.records(),
            d_out,
            gradients,
            d_decay.row(0),
        );
    }

    fn route(&mut self, logits: Activations, routing: Routing, weights: Activations) {
        let Routing { choices, keeps_choices, renormalises, groups } = routing;
        let Groups { starts, row_of_choice, choice_of_row, token_of_row } = groups;
        borrow!(self, [logits] -> [mut choices, mut starts, mut row_of_choice, mut choice_of_row, mut token_of_row, weights]);
        let choose = |token, choices: &mut [f32]| routing::choose(logits.row(token), keeps_choices, choices);
        self.workers.pool.each_row(choices.reborrow(), choose);
        let choices = choices.as_grid();
        let mut groups = routing::Groups {
            starts: starts.records(),
            row_of_choice: row_of_choice.records(),
            choice_of_row: choice_of_row.records(),
            token_of_row: token_of_row.records(),
        };
        routing::group(choices, &mut groups);
        Routed { logits, choices, row_of_choice: groups.row_of_choice, renormalises }.weigh(weights);
    }

    fn route_backward(
        &mut self,
        logits: Activations,
        routing: Routing,
        d_weights: Activations,
        d_logits: Activations,
    ) {
        let Routing { choices, renormalises, groups: Groups { row_of_choice, .. }, .. } = routing;
        borrow!(self, [logits, choices, row_of_choice, d_weights] -> [d_logits]);
        let routed = Routed { logits, choices, row_of_choice: row_of_choice.records(), renormalises };
        self.workers
            .pool
            .each_row(d_logits, |token, d_logits| routed.weigh_backward(token, d_weights, d_logits));
    }

    fn sum_choices(&mut self, x: Activations, row_of_choice: Words, start: Start, out: Activations) {
        match start {
            Start::Zero => self.clear(out),
            Start::Residual(residual) => self.copy(residual, out),
            Start::Output => {}
            Start::Bias(_) => panic!("experts have no bias"),
        }
        borrow!(self, [x, row_of_choice] -> [out]);
        let isa = self.workers.isa;
        let rows: &[u32] = row_of_choice.records();
        let choices = rows.len() / out.rows();
        self.workers.pool.each_row(out, |token, out| {
            for &row in &rows[token * choices..][..choices] {
                vectorised!(isa, math::add(out, x.row(row as usize)));
            }
        });
    }

    fn expert_linear(
        &mut self,
        x: Activations,
        weight: Matrix,
        starts: Words,
        start: Start,
        out: Activations,
    ) {
        self.by_experts([x, out], weight, starts, Direction::Forward, start);
    }

    fn expert_linear_backward_input(
        &mut self,
        weight: Matrix,
        starts: Words,
        d_out: Activations,
        start: Start,
        d_x: Activations,
    ) {
        self.by_experts([d_out, d_x], weight, starts, Direction::Backward, start);
    }

    fn expert_linear_backward_weight(
        &mut self,
        x: Activations,
        starts: Words,
        d_out: Activations,
        d_weight: Floats,
    ) {
        borrow!(self, [x, starts, d_out] -> [d_weight]);
        self.workers.for_experts(starts.records(), x.cols(), |alone, task| {
            // SAFETY: no two tasks have the same expert and column.
            let own = unsafe {
                d_weight.claim(piece(task.expert, d_out.cols(), d_weight.rows()), task.columns.clone())
            };
            let d_out = Factor::Transposed(d_out.row_range(task.rows.clone()));
            let x = Right::Activations(x.part(task.rows.clone(), task.columns.clone()));
            alone.product(d_out, x, Sum::AddedToOutput, own);
        });
    }

    fn log_probs(&mut self, logits: Activations, tokens: Words, scale: f32, scores: Floats) {
        borrow!(self, [logits, tokens] -> [mut scores]);
        let isa = self.workers.isa;
        let tokens = tokens.records::<u32>();
        let score = |i| vectorised!(isa, head::score(logits.row(i), tokens[i] as usize, scale));
        scores.records().copy_from_slice(&self.workers.pool.map(logits.rows(), score));
    }

    fn log_probs_backward(
        &mut self,
        logits: Activations,
        tokens: Words,
        scale: f32,
        scores: Floats,
        slopes: Floats,
    ) {
        borrow!(self, [tokens, scores, slopes] -> [logits]);
        let (tokens, scores, slopes): (&[u32], &[Score], &[Slope]) =
            (tokens.records(), scores.records(), slopes.records());
        let isa = self.workers.isa;
        self.workers.pool.each_row(logits, |i, logits| {
            vectorised!(isa, head::score_backward(logits, tokens[i] as usize, scale, scores[i], slopes[i]));
        });
    }

    fn sample(&mut self, logits: Activations, draws: Words, decodable: usize, tokens: Words, logp: Floats) {
        borrow!(self, [logits, draws] -> [mut tokens, mut logp]);
        let isa = self.workers.isa;
        let draws = draws.records::<Draw>();
        let drawn = self.workers.pool.map(logits.rows(), |i| {
            Scratch::of_thread(|scratch| {
                let [weights] = scratch.take([logits.cols()]);
                vectorised!(isa, head::sample(logits.row(i), decodable, draws[i], weights))
            })
        });
        for (i, (token, drawn_logp)) in drawn.into_iter().enumerate() {
            (tokens.records()[i], logp.records()[i]) = (token as u32, drawn_logp);
        }
    }

    fn sum_of_squares(&mut self, x: Floats) -> Result<f64> {
        borrow!(self, [x] -> []);
        let isa = self.workers.isa;
        let x = x.records::<f32>();
        let sums = self.workers.pool.map(x.len().div_ceil(FLAT_BLOCK), |block| {
            let x = &x[piece(block, FLAT_BLOCK, x.len())];
            f64::from(vectorised!(isa, math::dot(x, x)))
        });
        Ok(sums.into_iter().sum())
    }

    fn adamw(&mut self, state: AdamState, step: AdamStep) {
        let (isa, ([], arrays)) =
            (self.workers.isa, self.memory.borrow([], state.arrays().map(Region::from)));
        self.workers.pool.column_blocks(arrays, FLAT_BLOCK, |_, mut arrays| {
            let [weights, gradients, mean, variance] = arrays.each_mut().map(|array| array.records());
            vectorised!(isa, math::adamw(step, weights, gradients, mean, variance));
        });
    }

    fn reduce_scatter(&mut self, ranks: &Ranks, array: Floats) {
        borrow!(self, [] -> [mut array]);
        ranks.link.reduce_scatter(array.records());
    }

    fn all_gather(&mut self, ranks: &Ranks, own: Floats, array: Floats) {
        if own.buffer != array.buffer {
            let place = array.shaped(ranks.own * own.len(), 1, own.len());
            borrow!(self, [own] -> [mut place]);
            place.records::<f32>().copy_from_slice(own.records());
        }
        borrow!(self, [] -> [mut array]);
        ranks.link.all_gather(array.records());
    }
}
