//! Each operation: borrow its operands, then share its kernel among the threads.

use bytemuck::Pod;
use cohort_ops::{
    Activations, AdamState, AdamStep, Backend, Dither, Draw, Floats, Matrix, PagedCache, Profile, Qkv, Ranks,
    Result, Score, Slope, StackedTensor, Start, Tree, Words,
};

use crate::attention::Heads;
use crate::grid::{GridMut, piece};
use crate::isa::vectorised;
use crate::memory::{Region, Scratch};
use crate::packing::Panels;
use crate::product::Right;
use crate::tile::{Factor, Sum};
use crate::{Cpu, head, math};

/// Values of a flat array in one task.
const FLAT_BLOCK: usize = 1 << 14;
/// Columns in one task of a sum over rows.
const COLUMN_BLOCK: usize = 64;
/// Rows whose share of a norm weight's gradient is summed in one task.
const NORM_BLOCK: usize = 32;

/// Names the views' memory by the same names: `borrow!(self, [inputs] -> [outputs])`.
macro_rules! borrow {
    ($cpu:ident, [$($input:ident),*] -> [$($($mutable:ident)+),*]) => {
        let ([$($input),*], [$($($mutable)+),*]) =
            $cpu.memory.borrow([$($input.into()),*], [$(borrow!(@name $($mutable)+).into()),*]);
    };
    (@name mut $name:ident) => { $name };
    (@name $name:ident) => { $name };
}

enum Direction {
    Forward,
    Backward,
}

impl Cpu {
    /// A matrix's layout, and its memory with one panel in each row.
    fn panels(&self, matrix: Matrix) -> (Panels, Floats) {
        let panels = Panels::new(&self.workers.weights, matrix);
        let count = panels.count();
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
        borrow!(self, [x, stored, addend] -> [out]);
        let sum = match start {
            Start::Zero => Sum::Alone,
            Start::Bias(_) => Sum::AddedTo(addend.repeated(x.rows())),
            Start::Residual(_) => Sum::AddedTo(addend),
            Start::Output => Sum::AddedToOutput,
        };
        let right = match direction {
            Direction::Forward => Right::Forward(panels, stored),
            Direction::Backward => Right::Backward(panels, stored),
        };
        self.workers.product(Factor::Plain(x), right, sum, out);
    }

    fn rotate(&mut self, x: Activations, rotations: Floats, direction: f32) {
        borrow!(self, [rotations] -> [x]);
        let isa = self.workers.isa;
        self.workers.pool.each_row(x, |i, x| vectorised!(isa, math::rope(x, rotations.row(i), direction)));
    }
}

impl Backend for Cpu {
    fn profile(&self) -> Profile {
        Profile::cpu(self.precision)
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

    fn alloc_matrix(&mut self, rows: usize, cols: usize) -> Result<Matrix> {
        let (_, stored) = self.panels(Matrix { buffer: 0, rows, cols });
        Ok(Matrix { buffer: self.alloc_floats(stored.len())?.buffer, rows, cols })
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
        let ((panels, stored), isa) = (self.panels(matrix), self.workers.isa);
        assert!(first_row.is_multiple_of(cohort_ops::PACK_ROWS) && from.cols == matrix.cols);
        let stored = stored.rows(first_row / panels.width..(first_row + from.rows).div_ceil(panels.width));
        borrow!(self, [from] -> [stored]);
        self.workers.pool.each_row(stored, |index, panel| {
            let rows = piece(index, panels.width, from.rows());
            let dither = |row| StackedTensor::dither_of_row(stack, first_row + rows.start + row, matrix.cols);
            let master = from.row_range(rows.clone());
            Scratch::of_thread(|scratch| {
                let [space] = scratch.take([panel.len()]);
                vectorised!(isa, panels.pack(master, dither, panel, space));
            });
        });
    }

    fn round(&mut self, from: Floats, to: Floats, dither: Dither) {
        borrow!(self, [from] -> [mut to]);
        for (i, (to, &from)) in to.records().iter_mut().zip(from.records()).enumerate() {
            *to = self.precision.round_weight(from, dither.skip(i));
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

    fn rotations(&mut self, positions: Words, frequencies: Floats, out: Floats) {
        borrow!(self, [positions, frequencies] -> [out]);
        let positions: &[u32] = positions.records();
        self.workers.pool.each_row(out, |i, out| {
            let (cosines, sines) = out.split_at_mut(frequencies.cols());
            for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies.row(0)) {
                (*sin, *cos) = (positions[i] as f32 * frequency).sin_cos();
            }
        });
    }

    fn rope(&mut self, x: Activations, rotations: Floats) {
        self.rotate(x, rotations, 1.0);
    }

    fn rope_backward(&mut self, d_x: Activations, rotations: Floats) {
        self.rotate(d_x, rotations, -1.0);
    }

    fn swiglu(&mut self, gate_up: Activations, out: Activations) {
        borrow!(self, [gate_up] -> [out]);
        let isa = self.workers.isa;
        self.workers.pool.each_row(out, |i, out| vectorised!(isa, math::swiglu(gate_up.row(i), out)));
    }

    fn swiglu_backward(&mut self, gate_up: Activations, d_out: Activations, d_gate_up: Activations) {
        borrow!(self, [gate_up, d_out] -> [d_gate_up]);
        let isa = self.workers.isa;
        self.workers.pool.each_row(d_gate_up, |i, d_gate_up| {
            vectorised!(isa, math::swiglu_backward(gate_up.row(i), d_out.row(i), d_gate_up));
        });
    }

    fn tree_attention(&mut self, qkv: Qkv, Tree { branches, .. }: Tree, out: Activations, log_sums: Floats) {
        let Qkv { q, k, v, .. } = qkv;
        borrow!(self, [q, k, v, branches] -> [out, log_sums]);
        Heads::new([q, k, v], qkv, self.workers.isa).over_tree(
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
        let (Qkv { q, k, v, .. }, Tree { branches, subtree_ends }) = (qkv, tree);
        let Qkv { q: d_q, k: d_k, v: d_v, .. } = d_qkv;
        borrow!(self, [q, k, v, branches, subtree_ends, out, log_sums, d_out] -> [d_q, d_k, d_v]);
        let heads = Heads::new([q, k, v], qkv, self.workers.isa);
        let tree = (branches.records(), subtree_ends.records());
        heads.over_tree_backward(&mut self.workers, tree, [out, log_sums, d_out], [d_q, d_k, d_v]);
    }

    fn paged_attention(
        &mut self,
        qkv: Qkv,
        PagedCache { pages, spans, tables }: PagedCache,
        out: Activations,
    ) {
        let Qkv { q, k, v, .. } = qkv;
        borrow!(self, [q, k, v, spans, tables] -> [pages, out]);
        let heads = Heads::new([q, k, v], qkv, self.workers.isa);
        heads.over_pages(&mut self.workers.pool, spans.records(), tables.records(), pages, out);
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
