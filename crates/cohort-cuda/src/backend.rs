//! Each operation as launches of the kernels.

use bytemuck::Pod;
use cohort_ops::{
    Activations, AdamState, AdamStep, Backend, Delta, Dither, Draw, Encoding, Floats, Gated, Matrix,
    Nonlinearity, PagedCache, Past, Precision, Profile, Qkv, Ranks, Result, Routing, StackedTensor, Start,
    Tree, View, Words,
};
use half::bf16;

use crate::compile::Module::{Head, Optimizer, Rows};
use crate::compile::{MOST_THREADS, PACK, THREADS};
use crate::launch::{Argument, Grid};
use crate::memory::{Region, int};
use crate::nf4::{self, Side};
use crate::products::Factor;
use crate::{Cuda, SCRATCH_BYTES};

/// A sum over rows is first taken in this many parts.
const PARTIAL_SUMS: usize = 512;

/// `Gated` in rows.cu.
#[derive(Clone, Copy)]
#[repr(C)]
struct KernelGated {
    gate: Region,
    x: Region,
    f: Nonlinearity,
}

/// A plain matrix is stored as dense rows of activations.
pub fn rows_of(matrix: Matrix) -> Activations {
    assert_eq!(matrix.encoding, Encoding::Plain);
    View::whole(matrix.buffer, matrix.rows * matrix.cols).shaped(0, matrix.rows, matrix.cols)
}

/// A row of threads for each run that is normalised. Narrow runs share a block.
fn norm_grid(runs: usize, width: usize) -> Grid {
    let across = width.div_ceil(PACK).next_multiple_of(32).min(MOST_THREADS);
    let down = if across == 32 { 4 } else { 1 };
    Grid { threads: [across, down], ..Grid::of(runs.div_ceil(down), across) }
}

/// A block for each row, of at least two warps.
fn head_grid(logits: Activations) -> Grid {
    Grid::of(logits.rows, logits.cols.div_ceil(2 * PACK).next_multiple_of(64).min(MOST_THREADS))
}

impl Cuda {
    fn alloc<T: Copy>(&mut self, len: usize, element_bytes: usize) -> Result<View<T>> {
        self.stream.enter()?;
        self.memory.alloc(len, element_bytes).inspect(|&view| self.zero(view))
    }

    fn zero<T: Copy>(&mut self, x: View<T>) {
        let bytes = self.memory.element_bytes(x);
        // SAFETY: `address` checks the bounds.
        unsafe { self.stream.clear(self.memory.address(x), x.rows, x.cols * bytes, x.stride * bytes) }
    }

    fn write<T: Copy, V: Pod>(&mut self, to: View<T>, values: &[V]) {
        assert_eq!(self.memory.element_bytes(to), size_of::<V>());
        // SAFETY: `array` checks the length.
        unsafe { self.stream.write(self.memory.array(to, values.len()), values) }
    }

    fn read<T: Copy, V: Pod>(&mut self, from: View<T>) -> Result<Vec<V>> {
        assert_eq!(self.memory.element_bytes(from), size_of::<V>());
        // SAFETY: `array` checks the length.
        unsafe { self.stream.read(self.memory.array(from, from.len()), from.len()) }
    }

    /// A kernel that takes `from`, and `to` of the same shape.
    fn map<A: Copy, B: Copy>(&mut self, kernel: &'static str, from: View<A>, to: View<B>) {
        let grid = Grid::of_packs(to.rows, to.cols);
        let from = self.memory.sized(from, to.rows, to.cols);
        self.launch(Rows, kernel, grid, &[&from, &self.memory.region(to)]);
    }

    fn deal_runs(&mut self, x: Activations, width: usize, halves: [Activations; 2], zips: bool) {
        assert!(x.cols.is_multiple_of(2 * width), "the halves have whole runs");
        let grid = Grid::of_packs(x.len() / width, width);
        let [even, odd] = halves.map(|half| self.memory.sized(half, x.rows, x.cols / 2));
        self.launch(
            Rows,
            "deal_runs",
            grid,
            &[&self.memory.region(x), &int(width), &even, &odd, &i32::from(zips)],
        );
    }

    fn gated(&self, Gated { f, gate, x }: Gated) -> KernelGated {
        let gate = self.memory.sized(gate, x.rows, if gate.cols == 1 { 1 } else { x.cols });
        KernelGated { gate, x: self.memory.region(x), f }
    }

    fn scaled(&mut self, from: Activations, factor: f32, to: Activations) {
        let grid = Grid::of_packs(to.rows, to.cols);
        let from = self.memory.sized(from, to.rows, to.cols);
        self.launch(Rows, "scale", grid, &[&from, &factor, &self.memory.region(to)]);
    }

    fn scatter<T: Copy>(&mut self, kernel: &'static str, rows: Words, d_out: Activations, d_x: View<T>) {
        let grid = Grid::of(d_out.rows, THREADS);
        let rows = self.memory.array(rows, d_out.rows);
        self.launch(
            Rows,
            kernel,
            grid,
            &[&rows, &self.memory.region(d_out), &self.memory.sized(d_x, d_x.rows, d_out.cols)],
        );
    }

    fn factor<T: Copy>(&self, view: View<T>) -> Factor {
        Factor::of(&self.memory, view)
    }

    /// What a product into `out` is added to.
    fn start(&mut self, start: Start, out: Activations) -> Option<Activations> {
        match start {
            Start::Zero => return None,
            Start::Residual(residual) => return Some(residual),
            Start::Bias(mut bias) => {
                (bias.rows, bias.stride) = (out.rows, 0);
                self.map("narrow", bias, out);
            }
            Start::Output => {}
        }
        Some(out)
    }

    /// A product with weights, whose result has that `side` of them as its columns.
    fn project(&mut self, x: Activations, weight: Matrix, side: Side, start: Start, out: Activations) {
        let start = self.start(start, out);
        self.in_plain_pieces(weight, side, None, |cuda, piece, columns| {
            let own = |x: Activations| cuda.factor(x.columns(columns.clone()));
            let piece = cuda.factor(rows_of(piece));
            let right = if side == Side::Outputs { piece.transposed() } else { piece };
            cuda.multiply(cuda.factor(x), right, start.map(own), own(out));
        });
    }

    /// Adds the rows of terms, which have the shape of `like`, to `total`, taking each run of its width as a row.
    /// `kernel` takes `arguments` and then a place for its partial sums, which is the scratch's second half.
    fn add_terms(
        &mut self,
        kernel: &'static str,
        arguments: &[&dyn Argument],
        like: Activations,
        total: Floats,
    ) {
        let at = self.scratch + SCRATCH_BYTES as u64 / 2;
        let room = SCRATCH_BYTES / 2 / size_of::<f32>();
        let parts = like.rows.min(PARTIAL_SUMS).min(room / like.cols);
        let width = total.cols;
        let sums = Region::dense(at, parts, like.cols);
        let runs = parts * like.cols / width;
        self.launch(Rows, kernel, Grid::of_packs(runs, width), &[arguments, &[&sums]].concat());
        self.add_rows(Region::dense(at, runs, width), total);
    }

    /// Adds every row of `terms`, which are f32, to a contiguous `total`.
    pub(crate) fn add_rows(&mut self, terms: Region, total: Floats) {
        let width = terms.cols as usize;
        let grid =
            Grid::of(width.div_ceil(PACK), (terms.rows as usize).next_multiple_of(32).clamp(32, THREADS));
        self.launch(Rows, "add_rows", grid, &[&terms, &self.memory.array(total, width)]);
    }

    fn turn(&mut self, x: Activations, head_dim: usize, rotations: Floats, direction: f32) {
        assert!(rotations.cols <= head_dim, "the rotations fit a head");
        let grid = Grid::of_packs(x.rows * (x.cols / head_dim), rotations.cols / 2);
        let rotations = self.memory.sized(rotations, x.rows, rotations.cols);
        self.launch(Rows, "rope", grid, &[&self.memory.region(x), &int(head_dim), &rotations, &direction]);
    }

    /// Enough blocks to fill the GPU, for a kernel that strides through a flat array.
    fn flat_grid(&self, len: usize) -> Grid {
        Grid::of(len.div_ceil(4 * THREADS).min(32 * self.kernels.multiprocessors), THREADS)
    }
}

impl Backend for Cuda {
    fn profile(&self) -> Profile {
        Self::profile_for(self.precision)
    }

    fn replay(&mut self, key: usize) -> bool {
        self.stream.replay(key)
    }

    fn end_recording(&mut self) {
        self.stream.end_recording();
    }

    fn finish(&mut self) -> Result<()> {
        self.stream.finish()
    }

    fn lend(&mut self, floats: Floats) -> Activations {
        self.memory.retyped(floats, self.precision.bytes())
    }

    fn alloc_floats(&mut self, len: usize) -> Result<Floats> {
        self.alloc(len, size_of::<f32>())
    }

    fn alloc_words(&mut self, len: usize) -> Result<Words> {
        self.alloc(len, size_of::<u32>())
    }

    fn alloc_activations(&mut self, len: usize) -> Result<Activations> {
        self.alloc(len, self.precision.bytes())
    }

    fn alloc_matrix(
        &mut self,
        rows: usize,
        cols: usize,
        experts: usize,
        encoding: Encoding,
    ) -> Result<Matrix> {
        let buffer = match encoding {
            Encoding::Plain => self.alloc_activations(rows * cols)?.buffer,
            Encoding::Nf4 => self.alloc_words(nf4::words_in(rows * cols))?.buffer,
        };
        Ok(Matrix { buffer, rows, cols, experts, encoding })
    }

    fn write_floats(&mut self, to: Floats, values: &[f32]) {
        self.write(to, values);
    }

    fn write_words(&mut self, to: Words, values: &[u32]) {
        self.write(to, values);
    }

    fn write_activations(&mut self, to: Activations, values: &[f32]) {
        match self.precision {
            Precision::Bf16 => {
                self.write(to, &Vec::from_iter(values.iter().map(|&x| bf16::from_f32(x).to_bits())))
            }
            Precision::F32 => self.write(to, values),
        }
    }

    fn read_floats(&mut self, from: Floats) -> Result<Vec<f32>> {
        self.read(from)
    }

    fn read_words(&mut self, from: Words) -> Result<Vec<u32>> {
        self.read(from)
    }

    fn read_activations(&mut self, from: Activations) -> Result<Vec<f32>> {
        match self.precision {
            Precision::Bf16 => {
                Ok(self.read(from)?.into_iter().map(|bits| bf16::from_bits(bits).to_f32()).collect())
            }
            Precision::F32 => self.read(from),
        }
    }

    fn clear_floats(&mut self, x: Floats) {
        self.zero(x);
    }

    fn clear(&mut self, x: Activations) {
        self.zero(x);
    }

    fn copy(&mut self, from: Activations, to: Activations) {
        self.scaled(from, 1.0, to);
    }

    fn add(&mut self, from: Activations, to: Activations) {
        self.map("add", from, to);
    }

    fn scale(&mut self, x: Activations, factor: f32) {
        self.scaled(x, factor, x);
    }

    fn pack(&mut self, from: Floats, matrix: Matrix, first_row: usize, stack: &[StackedTensor]) {
        if matrix.encoding == Encoding::Nf4 {
            return self.quantize(from, matrix, first_row);
        }
        let given = first_row..first_row + from.rows;
        for part in stack.iter().filter_map(|tensor| tensor.within(given.clone(), matrix.cols)) {
            let from = from.rows(part.rows.start - first_row..part.rows.end - first_row);
            let grid = Grid::of_packs(from.rows, from.cols);
            let to = self.memory.sized(rows_of(matrix).rows(part.rows), from.rows, from.cols);
            self.launch(Rows, "round_matrix", grid, &[&self.memory.region(from), &part.dither, &to]);
        }
    }

    fn round(&mut self, from: Floats, to: Floats, dither: Option<Dither>, plus: f32) {
        let grid = Grid::of_packs(to.rows, to.cols);
        let [from, to] = [from, to].map(|view| self.memory.sized(view, to.rows, to.cols));
        let rounds = i32::from(dither.is_some());
        let dither: &dyn Argument = dither.as_ref().map_or(&0u32, |dither| dither);
        self.launch(Rows, "round_vector", grid, &[&from, &rounds, dither, &plus, &to]);
    }

    fn embed(&mut self, table: Matrix, tokens: Words, out: Activations) {
        self.gather(rows_of(table), tokens, out);
    }

    fn embed_backward(&mut self, tokens: Words, d_out: Activations, d_table: Floats) {
        self.scatter("embed_backward", tokens, d_out, d_table);
    }

    fn gather(&mut self, x: Activations, rows: Words, out: Activations) {
        let x = self.memory.sized(x, x.rows, out.cols);
        let rows = self.memory.array(rows, out.rows);
        self.launch(
            Rows,
            "gather",
            Grid::of_packs(out.rows, out.cols),
            &[&x, &rows, &self.memory.region(out)],
        );
    }

    fn gather_backward(&mut self, rows: Words, d_out: Activations, d_x: Activations) {
        self.scatter("gather_backward", rows, d_out, d_x);
    }

    fn unzip(&mut self, x: Activations, width: usize, halves: [Activations; 2]) {
        self.deal_runs(x, width, halves, false);
    }

    fn zip(&mut self, halves: [Activations; 2], width: usize, x: Activations) {
        self.deal_runs(x, width, halves, true);
    }

    fn rms_norm(&mut self, x: Activations, weight: Floats, eps: f32, out: Activations) {
        let grid = norm_grid(x.len() / weight.cols, weight.cols);
        let [x, out] = [x, out].map(|view| self.memory.sized(view, x.rows, x.cols));
        self.launch(Rows, "rms_norm", grid, &[&x, &self.memory.region(weight), &eps, &out]);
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
        let like = x;
        let runs = x.len() / weight.cols;
        let inverses = self.scratch;
        assert!(runs * size_of::<f32>() <= SCRATCH_BYTES / 2 && d_weight.cols == weight.cols);
        let [x, d_out, d_x] = [x, d_out, d_x].map(|view| self.memory.sized(view, x.rows, x.cols));
        let grid = norm_grid(runs, weight.cols);
        let weight = self.memory.region(weight);
        self.launch(Rows, "rms_norm_backward", grid, &[&x, &weight, &eps, &d_out, &d_x, &inverses]);
        self.add_terms("norm_weight_sums", &[&x, &weight.cols, &d_out, &inverses], like, d_weight);
    }

    fn linear(&mut self, x: Activations, weight: Matrix, start: Start, out: Activations) {
        self.project(x, weight, Side::Outputs, start, out);
    }

    fn linear_backward_input(&mut self, weight: Matrix, d_out: Activations, start: Start, d_x: Activations) {
        self.project(d_out, weight, Side::Inputs, start, d_x);
    }

    fn linear_backward_weight(&mut self, x: Activations, d_out: Activations, d_weight: Floats) {
        let d_weight = self.factor(d_weight);
        self.multiply(self.factor(d_out).transposed(), self.factor(x), Some(d_weight), d_weight);
    }

    fn linear_backward_bias(&mut self, d_out: Activations, d_bias: Floats) {
        self.add_terms("bias_sums", &[&self.memory.sized(d_out, d_out.rows, d_bias.cols)], d_out, d_bias);
    }

    fn rotations(&mut self, positions: Words, frequencies: Floats, factor: f32, out: Floats) {
        let grid = Grid::of(out.rows, frequencies.cols.next_multiple_of(32).min(THREADS));
        let positions = self.memory.array(positions, out.rows);
        let out = self.memory.sized(out, out.rows, 2 * frequencies.cols);
        self.launch(Rows, "rotations", grid, &[&positions, &self.memory.region(frequencies), &factor, &out]);
    }

    fn rope(&mut self, x: Activations, head_dim: usize, rotations: Floats) {
        self.turn(x, head_dim, rotations, 1.0);
    }

    fn rope_backward(&mut self, d_x: Activations, head_dim: usize, rotations: Floats) {
        self.turn(d_x, head_dim, rotations, -1.0);
    }

    fn gate(&mut self, gated: Gated, out: Activations) {
        let grid = Grid::of_packs(out.rows, out.cols);
        let out = self.memory.sized(out, gated.x.rows, gated.x.cols);
        self.launch(Rows, "gate", grid, &[&self.gated(gated), &out]);
    }

    fn gate_backward(&mut self, gated: Gated, d_out: Activations, d_gate: Activations, d_x: Activations) {
        let View { rows, cols, .. } = gated.x;
        let [d_out, d_x] = [d_out, d_x].map(|view| self.memory.sized(view, rows, cols));
        let d_gate = self.memory.sized(d_gate, rows, gated.gate.cols);
        let arguments: [&dyn Argument; 4] = [&self.gated(gated), &d_out, &d_gate, &d_x];
        match gated.gate.cols {
            1 => self.launch(Rows, "row_gate_backward", norm_grid(rows, cols), &arguments),
            _ => self.launch(Rows, "gate_backward", Grid::of_packs(rows, cols), &arguments),
        }
    }

    fn tree_attention(&mut self, qkv: Qkv, tree: Tree, out: Activations, log_sums: Floats) {
        self.attend_tree(qkv, tree, out, log_sums);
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
        self.attend_tree_backward(qkv, tree, [out, d_out], log_sums, d_qkv);
    }

    fn paged_attention(&mut self, qkv: Qkv, cache: PagedCache, out: Activations) {
        self.attend_cache(qkv, cache, out);
    }

    fn convolve(&mut self, x: Activations, taps: Floats, past: Past, out: Activations) {
        match past {
            Past::Tree(tree) => self.convolve_tree(x, taps, tree, out),
            Past::Cache(cache) => self.convolve_spans(x, taps, cache, out),
        }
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
        if let Some(d_taps) = d_taps {
            self.add_tap_gradients(x, taps, tree, d_out, d_taps);
        }
        self.convolve_tree_backward(x, taps, tree, d_out, d_x);
    }

    fn delta_rule(&mut self, delta: Delta, past: Past, out: Activations) {
        match past {
            Past::Tree(tree) => self.scan_tree(delta, tree, out),
            Past::Cache(cache) => self.scan_spans(delta, cache, out),
        }
    }

    fn delta_rule_backward(&mut self, delta: Delta, tree: Tree, d_out: Activations, d_delta: Delta) {
        self.scan_tree_backward(delta, tree, d_out, d_delta);
    }

    fn route(&mut self, logits: Activations, routing: Routing, weights: Activations) {
        self.choose_and_group(logits, routing, weights);
    }

    fn route_backward(
        &mut self,
        logits: Activations,
        routing: Routing,
        d_weights: Activations,
        d_logits: Activations,
    ) {
        self.router_gradients(logits, routing, d_weights, d_logits);
    }

    fn sum_choices(&mut self, x: Activations, row_of_choice: Words, start: Start, out: Activations) {
        self.join_choices(x, row_of_choice, start, out);
    }

    fn expert_linear(
        &mut self,
        x: Activations,
        weight: Matrix,
        starts: Words,
        start: Start,
        out: Activations,
    ) {
        assert_eq!([x.cols, out.cols], [weight.cols, weight.rows_per_expert()], "the shapes of a product");
        self.in_plain_pieces(weight, Side::Outputs, Some(starts), |cuda, piece, columns| {
            cuda.project_groups("expert_outputs", x, piece, starts, start, out.columns(columns));
        });
    }

    fn expert_linear_backward_input(
        &mut self,
        weight: Matrix,
        starts: Words,
        d_out: Activations,
        start: Start,
        d_x: Activations,
    ) {
        assert_eq!(
            [d_x.cols, d_out.cols],
            [weight.cols, weight.rows_per_expert()],
            "the shapes of a product"
        );
        self.in_plain_pieces(weight, Side::Inputs, Some(starts), |cuda, piece, columns| {
            cuda.project_groups("expert_input_gradients", d_out, piece, starts, start, d_x.columns(columns));
        });
    }

    fn expert_linear_backward_weight(
        &mut self,
        x: Activations,
        starts: Words,
        d_out: Activations,
        d_weight: Floats,
    ) {
        self.add_expert_gradients(x, starts, d_out, d_weight);
    }

    fn log_probs(&mut self, logits: Activations, tokens: Words, scale: f32, scores: Floats) {
        let tokens = self.memory.array(tokens, logits.rows);
        let scores = self.memory.array(scores, 3 * logits.rows);
        self.launch(
            Head,
            "log_probs",
            head_grid(logits),
            &[&self.memory.region(logits), &tokens, &scale, &scores],
        );
    }

    fn log_probs_backward(
        &mut self,
        logits: Activations,
        tokens: Words,
        scale: f32,
        scores: Floats,
        slopes: Floats,
    ) {
        let grid = head_grid(logits);
        let rows = logits.rows;
        let logits = self.memory.region(logits);
        let scores = self.memory.array(scores, 3 * rows);
        let slopes = self.memory.array(slopes, 2 * rows);
        let tokens = self.memory.array(tokens, rows);
        self.launch(Head, "log_probs_backward", grid, &[&logits, &tokens, &scale, &scores, &slopes]);
    }

    fn sample(&mut self, logits: Activations, draws: Words, decodable: usize, tokens: Words, logp: Floats) {
        assert!(decodable <= logits.cols);
        let grid = head_grid(logits);
        let rows = logits.rows;
        let logits = self.memory.region(logits);
        let draws = self.memory.array(draws, rows * size_of::<Draw>() / size_of::<u32>());
        let tokens = self.memory.array(tokens, rows);
        self.launch(
            Head,
            "sample",
            grid,
            &[&logits, &draws, &int(decodable), &tokens, &self.memory.array(logp, rows)],
        );
    }

    fn sum_of_squares(&mut self, x: Floats) -> Result<f64> {
        let grid = self.flat_grid(x.len());
        let len = x.len() as i64;
        let sums = self.scratch;
        self.launch(Optimizer, "sum_of_squares", grid, &[&self.memory.array(x, x.len()), &len, &sums]);
        // SAFETY: the scratch has room for far more blocks than a GPU runs.
        Ok(unsafe { self.stream.read::<f64>(sums, grid.blocks[0]) }?.into_iter().sum())
    }

    fn adamw(&mut self, state: AdamState, step: AdamStep) {
        let len = state.weights.len();
        let [weights, gradients, means, variances] =
            state.arrays().map(|array| self.memory.array(array, len));
        self.launch(
            Optimizer,
            "adamw",
            self.flat_grid(len),
            &[&weights, &gradients, &means, &variances, &(len as i64), &step],
        );
    }

    fn reduce_scatter(&mut self, ranks: &Ranks, array: Floats) {
        self.sum_shards(ranks, array);
    }

    fn all_gather(&mut self, ranks: &Ranks, own: Floats, array: Floats) {
        self.gather_shards(ranks, own, array);
    }
}
