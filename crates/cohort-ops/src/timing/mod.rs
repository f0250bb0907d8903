//! Times a backend's main operations at the shapes of a real model.

mod blocks;

use std::time::Instant;

use bytemuck::{Pod, cast_slice};

use crate::{
    Activations, AdamState, AdamStep, Backend, Branch, Draw, Encoding, Floats, Gated, Matrix, Nonlinearity,
    PACK_ROWS, PAGE_TOKENS, PagedCache, Qkv, Result, Span, Start, Tree, Words,
};

const GROUP: usize = 8;
const PROMPT: usize = 96;
const LONG_SEQUENCE: usize = 4096;
/// A timed burst of an operation lasts about this long. The best of three counts.
const BURST_SECONDS: f64 = 0.02;

/// A model, and the work that it is given.
#[derive(Clone, Copy)]
pub struct Shape {
    pub name: &'static str,
    hidden: usize,
    intermediate: usize,
    vocabulary: usize,
    /// Heads, key heads and head size.
    attention: [usize; 3],
    /// In one micro-batch.
    groups: usize,
    completion: usize,
    /// Decoded at once.
    sequences: usize,
}

impl Shape {
    pub const FOR_CPU: Self = Self {
        name: "SmolLM2-135M",
        hidden: 576,
        intermediate: 1536,
        vocabulary: 49152,
        attention: [9, 3, 64],
        groups: 1,
        completion: 128,
        sequences: 32,
    };
    pub const FOR_GPU: Self = Self {
        name: "Qwen2.5-1.5B",
        hidden: 1536,
        intermediate: 8960,
        vocabulary: 151_936,
        attention: [12, 2, 128],
        groups: 3,
        completion: 512,
        sequences: 256,
    };

    fn tokens(&self) -> usize {
        self.groups * (PROMPT + GROUP * self.completion)
    }
}

/// What limits an operation, and the least of it that the operation needs.
#[derive(Clone, Copy)]
pub enum Work {
    Flops(usize),
    Bytes(usize),
}

pub struct Timing {
    pub operation: String,
    pub work: Work,
    pub seconds: f64,
}

pub fn measure(backend: &mut dyn Backend, shape: Shape) -> Result<Vec<Timing>> {
    let mut bench = Bench { backend, shape, timings: Vec::new() };
    bench.products()?;
    bench.tree_attention()?;
    bench.decoding()?;
    bench.rows()?;
    bench.recurrent()?;
    bench.experts()?;
    Ok(bench.timings)
}

struct Bench<'a> {
    backend: &'a mut dyn Backend,
    shape: Shape,
    timings: Vec<Timing>,
}

impl Bench<'_> {
    fn time(&mut self, operation: &str, work: Work, run: impl Fn(&mut dyn Backend)) -> Result<()> {
        let backend = &mut *self.backend;
        let key = self.timings.len();
        let flag = backend.alloc_floats(1)?;
        let mut burst = |repeats: usize| {
            let start = Instant::now();
            if !backend.replay(key << 16 | repeats) {
                (0..repeats).for_each(|_| run(backend));
                backend.end_recording();
            }
            backend.read_floats(flag).map(|_| start.elapsed().as_secs_f64() / repeats as f64)
        };
        let repeats = (BURST_SECONDS / burst(1)?.min(burst(1)?)).clamp(1.0, 500.0) as usize;
        let seconds = burst(repeats)?.min(burst(repeats)?).min(burst(repeats)?);
        self.timings.push(Timing { operation: operation.to_owned(), work, seconds });
        Ok(())
    }

    fn bytes(&self, activations: usize) -> Work {
        Work::Bytes(activations * self.backend.profile().activations.bytes())
    }

    fn words<R: Pod>(&mut self, records: &[R]) -> Result<Words> {
        let view = self.backend.alloc_words(size_of_val(records) / size_of::<u32>())?;
        self.backend.write_words(view, cast_slice(records));
        Ok(view)
    }

    /// Random, since a device multiplies zeros faster. A few rows are drawn, and the device repeats them.
    fn activations(&mut self, rows: usize, cols: usize) -> Result<Activations> {
        let stride = (self.backend.profile().stride)(cols);
        let x = self.backend.alloc_activations(rows * stride)?.shaped(0, rows, stride);
        let drawn = rows.min(31);
        self.backend.write_activations(x.top(drawn), &random(drawn * stride));
        for first in (drawn..rows).step_by(drawn) {
            let rows = drawn.min(rows - first);
            self.backend.copy(x.top(rows), x.rows(first..first + rows));
        }
        Ok(x.columns(0..cols))
    }

    fn floats(&mut self, rows: usize, cols: usize) -> Result<Floats> {
        Ok(self.backend.alloc_floats(rows * cols)?.shaped(0, rows, cols))
    }

    fn matrix(&mut self, rows: usize, cols: usize) -> Result<Matrix> {
        self.matrices(1, rows, cols, Encoding::Plain)
    }

    fn matrices(&mut self, experts: usize, height: usize, cols: usize, encoding: Encoding) -> Result<Matrix> {
        let rows = experts * height;
        let piece = self.floats(PACK_ROWS, cols)?;
        let matrix = self.backend.alloc_matrix(rows, cols, experts, encoding)?;
        self.backend.write_floats(piece, &random(piece.len()));
        let stack = [crate::StackedTensor { rows: 0..rows, dither: crate::Dither::of_tensor("timed") }];
        (0..rows).step_by(PACK_ROWS).for_each(|first| self.backend.pack(piece, matrix, first, &stack));
        Ok(matrix)
    }

    fn qkv(&mut self, rows: usize) -> Result<Qkv> {
        let [heads, kv_heads, head_dim] = self.shape.attention;
        let mut of = |heads| self.activations(rows, heads * head_dim);
        Ok(Qkv {
            q: of(heads)?,
            k: of(kv_heads)?,
            v: of(kv_heads)?,
            head_dim,
            scale: Qkv::usual_scale(head_dim),
            window: None,
            keeps_f32: false,
        })
    }

    /// Each of the decoder's matrices, in the trainer's three products.
    fn products(&mut self) -> Result<()> {
        let Shape { hidden, intermediate, vocabulary, attention: [heads, kv_heads, head_dim], .. } =
            self.shape;
        let tokens = self.shape.tokens();
        let profile = self.backend.profile();
        for (name, rows, outputs, inputs) in [
            ("qkv", tokens, (heads + 2 * kv_heads) * head_dim, hidden),
            ("attention_out", tokens, hidden, heads * head_dim),
            ("gate_up", tokens, 2 * intermediate, hidden),
            ("down", tokens, hidden, intermediate),
            ("head", profile.head_rows(vocabulary), vocabulary, hidden),
        ] {
            let weight = self.matrix(outputs, inputs)?;
            let d_weight = self.floats(outputs, inputs)?;
            let x = self.activations(rows, inputs)?;
            let d_x = self.activations(rows, inputs)?;
            let out = self.activations(rows, outputs)?;
            let work = Work::Flops(2 * rows * d_weight.len());
            self.time(&format!("{name}, forward"), work, |b| b.linear(x, weight, Start::Zero, out))?;
            self.time(&format!("{name}, input gradient"), work, |b| {
                b.linear_backward_input(weight, out, Start::Zero, d_x)
            })?;
            self.time(&format!("{name}, weight gradient"), work, |b| {
                b.linear_backward_weight(x, out, d_weight)
            })?;
        }
        Ok(())
    }

    /// One micro-batch: groups of completions, each behind its prompt.
    fn tree(&mut self) -> Result<Tree> {
        let completion = self.shape.completion;
        let mut branches = Vec::new();
        let mut ends = Vec::new();
        let mut positions = Vec::new();
        for _ in 0..self.shape.groups {
            let [start, parent, fork] = [ends.len(), branches.len(), ends.len() + PROMPT].map(|x| x as u32);
            branches.push(Branch { start, end: fork, parent: 0, fork: 0 });
            ends.resize(fork as usize, fork + (GROUP * completion) as u32);
            positions.extend(0..PROMPT as u32);
            for _ in 0..GROUP {
                let [start, end] = [ends.len(), ends.len() + completion].map(|x| x as u32);
                branches.push(Branch { start, end, parent, fork });
                ends.resize(end as usize, end);
                positions.extend(PROMPT as u32..(PROMPT + completion) as u32);
            }
        }
        Ok(Tree {
            branches: self.words(&branches)?,
            subtree_ends: self.words(&ends)?,
            positions: self.words(&positions)?,
        })
    }

    fn tree_attention(&mut self) -> Result<()> {
        let rows = self.shape.tokens();
        let [heads, ..] = self.shape.attention;
        let tree = self.tree()?;
        let qkv = self.qkv(rows)?;
        let d_qkv = self.qkv(rows)?;
        let log_sums = self.floats(rows, heads)?;
        let out = self.activations(rows, qkv.q.cols)?;
        let d_out = self.activations(rows, qkv.q.cols)?;
        // Two products forward and four back; what the backward pass recomputes does not count.
        let positions = self.backend.read_words(tree.positions)?;
        let product =
            2 * qkv.q.cols * positions.into_iter().map(|position| position as usize + 1).sum::<usize>();
        self.time("tree_attention", Work::Flops(2 * product), |b| {
            b.tree_attention(qkv, tree, out, log_sums)
        })?;
        self.time("tree_attention_backward", Work::Flops(4 * product), |b| {
            b.tree_attention_backward(qkv, tree, out, log_sums, d_out, d_qkv)
        })
    }

    fn decoding(&mut self) -> Result<()> {
        let Shape { sequences: rows, hidden, vocabulary, completion, .. } = self.shape;
        let head = self.matrix(vocabulary, hidden)?;
        let x = self.activations(rows, hidden)?;
        let logits = self.activations(rows, vocabulary)?;
        let weights = Work::Bytes(vocabulary * hidden * self.backend.profile().precision.bytes());
        self.time("head, 1 row", weights, |b| b.linear(x.top(1), head, Start::Zero, logits.top(1)))?;
        let small = self.matrices(1, vocabulary, hidden, Encoding::Nf4)?;
        let codes = Work::Bytes(small.encoding.bytes(vocabulary * hidden, self.backend.profile().precision));
        self.time("head in nf4, 1 row", codes, |b| b.linear(x.top(1), small, Start::Zero, logits.top(1)))?;
        let work = Work::Flops(2 * rows * vocabulary * hidden);
        self.time(&format!("head, {rows} rows"), work, |b| b.linear(x, head, Start::Zero, logits))?;

        let len = PROMPT + completion;
        let qkv = self.qkv(rows)?;
        let span = |i: u32| Span {
            start: i,
            end: i + 1,
            position: len as u32 - 1,
            table: i * (len / PAGE_TOKENS) as u32,
        };
        let pages = self.activations(rows * len / PAGE_TOKENS, 2 * PAGE_TOKENS * qkv.k.cols)?;
        let spans = self.words(&Vec::from_iter((0..rows as u32).map(span)))?;
        let cache = PagedCache { pages, spans, tables: self.words(&Vec::from_iter(0..pages.rows as u32))? };
        let out = self.activations(rows, qkv.q.cols)?;
        self.time("paged_attention", self.bytes(pages.len()), |b| b.paged_attention(qkv, cache, out))?;
        self.last_sequence(cache)?;

        let tokens = self.words(&vec![0u32; rows])?;
        let scores = self.floats(rows, 3)?;
        let logp = scores.flat(0..rows);
        let work = self.bytes(logits.len());
        for (name, top_p) in [("sample", 1.0), ("sample, with top_p", 0.9)] {
            let draw = Draw { temperature: 1.0, top_p, top_k: 0, min_p: 0.0, random: 1 << 31 };
            let draws = self.words(&vec![draw; rows])?;
            self.time(name, work, |b| b.sample(logits, draws, vocabulary, tokens, logp))?;
        }
        self.time("log_probs", work, |b| b.log_probs(logits, tokens, 1.0, scores))
    }

    /// The end of a batch, where one long sequence is left in a padded pass.
    fn last_sequence(&mut self, cache: PagedCache) -> Result<()> {
        let rows = self.backend.profile().row_multiple;
        let mut spans = vec![Span { start: 1, end: 1, position: 0, table: 0 }; rows];
        spans[0] = Span { start: 0, end: 1, position: LONG_SEQUENCE as u32 - 1, table: 0 };
        let cache = PagedCache { spans: self.words(&spans)?, ..cache };
        let qkv = self.qkv(rows)?;
        let out = self.activations(rows, qkv.q.cols)?;
        let work = self.bytes(2 * LONG_SEQUENCE * qkv.k.cols);
        self.time("paged_attention, 1 long row", work, |b| b.paged_attention(qkv, cache, out))
    }

    fn rows(&mut self) -> Result<()> {
        let (rows, Shape { hidden, intermediate, .. }) = (self.shape.tokens(), self.shape);
        let gate_up = self.activations(rows, 2 * intermediate)?;
        let gated = self.activations(rows, intermediate)?;
        self.time("swiglu", self.bytes(3 * gated.len()), |b| {
            b.gate(Gated::of_halves(Nonlinearity::Silu, gate_up), gated)
        })?;
        let x = gate_up.columns(0..hidden);
        let out = gated.columns(0..hidden);
        let weight = self.floats(1, hidden)?;
        self.time("rms_norm", self.bytes(2 * x.len()), |b| b.rms_norm(x, weight, 1e-6, out))?;

        let mut array = || self.floats(intermediate, hidden);
        let state = AdamState { weights: array()?, gradients: array()?, mean: array()?, variance: array()? };
        let step = AdamStep {
            gradient_scale: 1.0,
            decay: 0.0,
            mean_rate: 0.1,
            variance_rate: 0.001,
            step_size: 1e-6,
            deviation_scale: 1.0,
            eps: 1e-8,
        };
        let len = state.weights.len();
        self.time("adamw", Work::Bytes(32 * len), |b| b.adamw(state.range(0..len), step))
    }
}

fn random(len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| random.f32() - 0.5).collect()
}
