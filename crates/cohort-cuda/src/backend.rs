//! Each operation as launches of the kernels.

use bytemuck::Pod;
use cohort_ops::{
    Activations, AdamState, AdamStep, Backend, Dither, Draw, Floats, Matrix, PagedCache, Precision, Profile,
    Qkv, Ranks, Result, StackedTensor, Start, Tree, View, Words,
};
use half::bf16;

use crate::compile::Module::{Head, Optimizer, Rows};
use crate::compile::{PACK, THREADS};
use crate::launch::{Argument, Grid};
use crate::memory::{Region, int};
use crate::products::Factor;
use crate::{Cuda, SCRATCH_BYTES};

/// A sum over rows is first taken in this many parts.
const PARTIAL_SUMS: usize = 512;
const MOST_THREADS: usize = 1024;

/// A matrix is stored as dense rows of activations.
fn rows_of(matrix: Matrix) -> Activations {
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

    fn round_weights<T: Copy>(&mut self, kernel: &'static str, from: Floats, dither: Dither, to: View<T>) {
        let grid = Grid::of_packs(to.rows, to.cols);
        let from = self.memory.sized(from, to.rows, to.cols);
        self.launch(Rows, kernel, grid, &[&from, &dither, &self.memory.region(to)]);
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
    fn start(&mut self, start: Start, out: Activations) -> Option<Factor> {
        match start {
            Start::Zero => return None,
            Start::Residual(residual) => return Some(self.factor(residual)),
            Start::Bias(mut bias) => {
                (bias.rows, bias.stride) = (out.rows, 0);
                self.map("narrow", bias, out);
            }
            Start::Output => {}
        }
        Some(self.factor(out))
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
        let grid = Grid::of(width.div_ceil(PACK), THREADS);
        let total = self.memory.array(total, width);
        self.launch(Rows, "add_rows", grid, &[&Region::dense(at, runs, width), &total]);
    }

    fn turn(&mut self, x: Activations, rotations: Floats, direction: f32) {
        let grid = Grid::of_packs(x.rows * (x.cols / rotations.cols), rotations.cols / 2);
        let rotations = self.memory.sized(rotations, x.rows, rotations.cols);
        self.launch(Rows, "rope", grid, &[&self.memory.region(x), &rotations, &direction]);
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

    fn alloc_matrix(&mut self, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(Matrix { buffer: self.alloc_activations(rows * cols)?.buffer, rows, cols })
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
        let given = first_row..first_row + from.rows;
        for part in stack.iter().filter_map(|tensor| tensor.within(given.clone(), matrix.cols)) {
            let from = from.rows(part.rows.start - first_row..part.rows.end - first_row);
            self.round_weights("round_matrix", from, part.dither, rows_of(matrix).rows(part.rows));
        }
    }

    fn round(&mut self, from: Floats, to: Floats, dither: Dither) {
        self.round_weights("round_vector", from, dither, to);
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
        let start = self.start(start, out);
        self.multiply(self.factor(x), self.factor(rows_of(weight)).transposed(), start, self.factor(out));
    }

    fn linear_backward_input(&mut self, weight: Matrix, d_out: Activations, start: Start, d_x: Activations) {
        let start = self.start(start, d_x);
        self.multiply(self.factor(d_out), self.factor(rows_of(weight)), start, self.factor(d_x));
    }

    fn linear_backward_weight(&mut self, x: Activations, d_out: Activations, d_weight: Floats) {
        let d_weight = self.factor(d_weight);
        self.multiply(self.factor(d_out).transposed(), self.factor(x), Some(d_weight), d_weight);
    }

    fn linear_backward_bias(&mut self, d_out: Activations, d_bias: Floats) {
        self.add_terms("bias_sums", &[&self.memory.sized(d_out, d_out.rows, d_bias.cols)], d_out, d_bias);
    }

    fn rotations(&mut self, positions: Words, frequencies: Floats, out: Floats) {
        let grid = Grid::of(out.rows, frequencies.cols.next_multiple_of(32).min(THREADS));
        let positions = self.memory.array(positions, out.rows);
        let out = self.memory.sized(out, out.rows, 2 * frequencies.cols);
        self.launch(Rows, "rotations", grid, &[&positions, &self.memory.region(frequencies), &out]);
    }

    fn rope(&mut self, x: Activations, rotations: Floats) {
        self.turn(x, rotations, 1.0);
    }

    fn rope_backward(&mut self, d_x: Activations, rotations: Floats) {
        self.turn(d_x, rotations, -1.0);
    }

    fn swiglu(&mut self, gate_up: Activations, out: Activations) {
        let grid = Grid::of_packs(out.rows, out.cols);
        let gate_up = self.memory.sized(gate_up, out.rows, 2 * out.cols);
        self.launch(Rows, "swiglu", grid, &[&gate_up, &self.memory.region(out)]);
    }

    fn swiglu_backward(&mut self, gate_up: Activations, d_out: Activations, d_gate_up: Activations) {
        let [gate_up, d_gate_up] =
            [gate_up, d_gate_up].map(|x| self.memory.sized(x, d_out.rows, 2 * d_out.cols));
        let grid = Grid::of_packs(d_out.rows, d_out.cols);
        self.launch(Rows, "swiglu_backward", grid, &[&gate_up, &self.memory.region(d_out), &d_gate_up]);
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
