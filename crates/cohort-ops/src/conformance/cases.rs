//! Each operation's trial. The sizes are awkward on purpose: they leave remainders in every tile, and cross every
//! block boundary.

use bytemuck::cast_slice;

use super::Trial;
use crate::{AdamState, AdamStep, Branch, Dither, Draw, PAGE_TOKENS, PagedCache, Result, Span, Start, Tree};

pub(super) const CASES: [fn(&mut Trial) -> Result<()>; 9] =
    [linear, lookups, rms_norm, rope_and_swiglu, tree_attention, paged_attention, replay, head, adamw];

fn linear(t: &mut Trial) -> Result<()> {
    let edges = (1..=13).map(|rows| (rows, 7 + rows, 29 + rows));
    for (rows, inputs, outputs) in
        edges.chain([(1, 1, 1), (37, 833, 70), (811, 21, 35), (30, 33, 4201), (4130, 3, 2), (48, 64, 80)])
    {
        let x = t.activations(rows, inputs)?;
        let weight = t.matrix(outputs, inputs)?;
        let bias = t.floats(1, outputs)?;
        let residual = t.activations(rows, outputs)?;
        for start in [Start::Zero, Start::Bias(bias), Start::Residual(residual), Start::Output] {
            let out = t.activations(rows, outputs)?;
            t.backend.linear(x, weight, start, out);
            t.record("linear", out)?;
        }
        let d_out = residual;
        let d_x = t.activations(rows, inputs)?;
        let d_weight = t.floats(outputs, inputs)?;
        t.backend.linear_backward_input(weight, d_out, Start::Zero, d_x);
        t.backend.scale(d_x, 0.3);
        t.backend.linear_backward_input(weight, d_out, Start::Output, d_x);
        t.backend.linear_backward_weight(x, d_out, d_weight);
        t.backend.linear_backward_bias(d_out, bias);
        t.record("linear_backward_input", d_x)?;
        t.record_floats("linear_backward_weight", d_weight)?;
        t.record_floats("linear_backward_bias", bias)?;
    }
    Ok(())
}

fn lookups(t: &mut Trial) -> Result<()> {
    let table = t.matrix(75, 37)?;
    let indices = t.indices(90, 75)?;
    let out = t.activations(90, 37)?;
    let d_table = t.floats(75, 37)?;
    let x = t.activations(75, 37)?;
    let copy = t.activations(75, 37)?;
    t.backend.embed(table, indices, out);
    t.backend.embed_backward(indices, out, d_table);
    // Looking up rounds nothing, so this holds `pack` to the reference's very bits.
    t.record_exactly("embed", out)?;
    t.record_floats("embed_backward", d_table)?;
    t.backend.gather(x, indices, out);
    t.backend.gather_backward(indices, out, x);
    t.backend.copy(x, copy);
    t.backend.clear(copy.rows(3..9));
    t.record_each([("gather", out), ("gather_backward", x), ("copy", copy)])?;
    let term = t.activations(75, 37)?;
    let sum = t.activations(75, 37)?;
    t.backend.add(term, sum);
    t.record("add", sum)
}

fn rms_norm(t: &mut Trial) -> Result<()> {
    for (rows, width, runs) in [(1, 5, 1), (150, 83, 1), (9, 24, 3), (5, 1100, 1), (2, 8300, 1)] {
        let x = t.activations(rows, width * runs)?;
        let out = t.activations(rows, width * runs)?;
        let d_x = t.activations(rows, width * runs)?;
        let weight = t.floats(1, width)?;
        let d_weight = t.floats(1, width)?;
        t.backend.rms_norm_backward(x, weight, 0.01, out, d_x, d_weight);
        t.backend.rms_norm(x, weight, 0.01, out);
        t.record_each([("rms_norm", out), ("rms_norm_backward", d_x)])?;
        t.record_floats("rms_norm_backward", d_weight)?;
    }
    Ok(())
}

fn rope_and_swiglu(t: &mut Trial) -> Result<()> {
    let positions = t.indices(11, 5000)?;
    let frequencies = t.floats(1, 19)?;
    let rotations = t.floats(11, 38)?;
    let x = t.activations(11, 114)?;
    let d_x = t.activations(11, 114)?;
    let out = t.activations(11, 57)?;
    t.backend.rotations(positions, frequencies, rotations);
    t.record_floats("rotations", rotations)?;
    t.backend.rope(x, rotations);
    t.backend.swiglu_backward(x, out, d_x);
    t.backend.swiglu(x, out);
    t.record_each([("rope", x), ("swiglu", out), ("swiglu_backward", d_x)])?;
    t.backend.rope_backward(d_x, rotations);
    t.record("rope_backward", d_x)
}

/// Heads, key heads and head size.
const ATTENTION_SHAPES: [[usize; 3]; 5] = [[6, 2, 10], [2, 2, 64], [7, 1, 88], [4, 2, 128], [17, 1, 2]];

fn tree_attention(t: &mut Trial) -> Result<()> {
    // A long trunk, forks at its middle and near its start, a fork of a fork, and a second root.
    let branches =
        [(0, 150, 0, 0), (150, 171, 0, 40), (171, 172, 1, 155), (172, 180, 0, 3), (180, 185, 0, 0)]
            .map(|(start, end, parent, fork)| Branch { start, end, parent, fork });
    let rows = 185;
    let mut ends = vec![0; rows];
    for branch in &branches {
        branch
            .path(&branches, branch.end as usize)
            .into_iter()
            .flatten()
            .for_each(|row| ends[row] = branch.end);
    }
    let tree = Tree { branches: t.words(cast_slice(&branches))?, subtree_ends: t.words(&ends)? };
    for shape in ATTENTION_SHAPES {
        let qkv = t.qkv(rows, shape)?;
        let d_qkv = t.qkv(rows, shape)?;
        let log_sums = t.floats(rows, shape[0])?;
        let out = t.activations(rows, qkv.q.cols)?;
        let d_out = t.activations(rows, qkv.q.cols)?;
        t.backend.tree_attention(qkv, tree, out, log_sums);
        t.backend.tree_attention_backward(qkv, tree, out, log_sums, d_out, d_qkv);
        t.record_floats("tree_attention", log_sums)?;
        t.record("tree_attention", out)?;
        t.record_each([d_qkv.q, d_qkv.k, d_qkv.v].map(|view| ("tree_attention_backward", view)))?;
    }
    Ok(())
}

fn paged_attention(t: &mut Trial) -> Result<()> {
    // The second sequence shares the first one's first page, which the same pass fills.
    let tables = t.words(&[7, 3, 4, 7, 2, 5, 0, 8, 1].into_iter().chain(9..21).collect::<Vec<_>>())?;
    let passes = [
        [(0, 79, 0, 3), (79, 84, 16, 0)],
        [(0, 1, 79, 3), (1, 15, 21, 0)],
        [(0, 1, 35, 0), (1, 201, 80, 3)],
        [(0, 1, 280, 3), (1, 2, 36, 0)],
    ];
    for shape @ [_, kv_heads, head_dim] in ATTENTION_SHAPES {
        let pages = t.activations(21, 2 * PAGE_TOKENS * kv_heads * head_dim)?;
        for spans in passes {
            let spans = spans.map(|(start, end, position, table)| Span { start, end, position, table });
            let rows = spans[1].end as usize;
            let qkv = t.qkv(rows, shape)?;
            let out = t.activations(rows, shape[0] * head_dim)?;
            let cache = PagedCache { pages, spans: t.words(cast_slice(&spans))?, tables };
            t.backend.paged_attention(qkv, cache, out);
            t.record("paged_attention", out)?;
        }
    }
    decoding_groups(t)?;
    long_sequences(t)
}

/// Groups of seven sequences share two pages, and all share the first. One pass fills them, and one decodes.
fn decoding_groups(t: &mut Trial) -> Result<()> {
    let (sequences, shape @ [heads, kv_heads, head_dim]) = (32, [4, 2, 64]);
    let tables = Vec::from_iter((0..sequences).flat_map(|i| [0, 1 + i / 7, 8 + 2 * i, 9 + 2 * i]));
    let tables = t.words(&tables)?;
    let pages = t.activations(72, 2 * PAGE_TOKENS * kv_heads * head_dim)?;
    let shared = |i: u32| PAGE_TOKENS as u32 * (u32::from(i > 0) + u32::from(!i.is_multiple_of(7)));
    let length = |i: u32| 33 + i * i % 17;
    for decodes in [false, true] {
        let mut rows = 0;
        let spans = Vec::from_iter((0..sequences).map(|i| {
            let (position, tokens) =
                if decodes { (length(i), 1) } else { (shared(i), length(i) - shared(i)) };
            rows += tokens;
            Span { start: rows - tokens, end: rows, position, table: 4 * i }
        }));
        let qkv = t.qkv(rows as usize, shape)?;
        let out = t.activations(rows as usize, heads * head_dim)?;
        let cache = PagedCache { pages, spans: t.words(cast_slice(&spans))?, tables };
        t.backend.paged_attention(qkv, cache, out);
        t.record("paged_attention", out)?;
    }
    Ok(())
}

/// One recording decodes a sequence at lengths that a GPU cuts into one part, a few and the most, beside a shorter
/// one. To be cheap to fill, their tables name the same few pages again and again.
fn long_sequences(t: &mut Trial) -> Result<()> {
    const FILLED_PAGES: u32 = 7;
    const TABLE_LEN: u32 = 290;
    let page_tokens = PAGE_TOKENS as u32;
    let mut tables = Vec::from_iter(0..FILLED_PAGES);
    tables.resize_with(TABLE_LEN as usize, || t.random.u32(..FILLED_PAGES));
    let tables = t.words(&tables)?;
    for shape @ [heads, kv_heads, head_dim] in [[4, 2, 128], [17, 1, 10]] {
        let pages = t.activations(FILLED_PAGES as usize, 2 * PAGE_TOKENS * kv_heads * head_dim)?;
        let prompt = Span { start: 0, end: FILLED_PAGES * page_tokens, position: 0, table: 0 };
        let qkv = t.qkv(prompt.end as usize, shape)?;
        let out = t.activations(prompt.end as usize, heads * head_dim)?;
        let cache = PagedCache { pages, spans: t.words(cast_slice(&[prompt]))?, tables };
        t.backend.paged_attention(qkv, cache, out);

        let qkv = t.qkv(2, shape)?;
        let out = t.activations(2, heads * head_dim)?;
        let cache = PagedCache { spans: t.words(&[0; 8])?, ..cache };
        // The two sequences never store their keys in the same place of a page.
        for positions in [[128, 127], [TABLE_LEN * page_tokens - 3, 300], [40, 700]] {
            let span =
                |row: u32| Span { start: row, end: row + 1, position: positions[row as usize], table: 0 };
            t.backend.write_words(cache.spans, cast_slice(&[span(0), span(1)]));
            if !t.backend.replay(pages.buffer) {
                t.backend.paged_attention(qkv, cache, out);
                t.backend.end_recording();
            }
            t.record("paged_attention", out)?;
        }
    }
    Ok(())
}

/// A decoding pass that is recorded once and then replayed on other positions. A third row only pads it.
fn replay(t: &mut Trial) -> Result<()> {
    let rows = if t.pads { 3 } else { 2 };
    let qkv = t.qkv(rows, [2, 1, 64])?;
    let out = t.activations(rows, 128)?;
    let x = t.activations(rows, 64)?;
    let weight = t.matrix(128, 64)?;
    let pages = t.activations(2, 2 * PAGE_TOKENS * qkv.head_dim)?;
    let cache = PagedCache { pages, spans: t.words(&vec![0; 4 * rows])?, tables: t.words(&[1, 0])? };
    for position in 0..3 {
        let spans = [(0, 1), (1, 2), (2, 2)].map(|(start, end)| Span { start, end, position, table: start });
        t.backend.write_words(cache.spans, cast_slice(&spans[..rows]));
        if !t.backend.replay(pages.buffer) {
            t.backend.linear(x, weight, Start::Zero, qkv.q);
            t.backend.scale(qkv.q, 0.0625);
            t.backend.scale(qkv.v, -0.5);
            t.backend.paged_attention(qkv, cache, out);
            t.backend.end_recording();
        }
        t.record("replay", out)?;
    }
    Ok(())
}

fn head(t: &mut Trial) -> Result<()> {
    // With many even chances, a draw would fall so near the next token that rounding could decide.
    head_of(t, 48, 1237, 1.0).and_then(|()| head_of(t, 6, 40_003, 16.0))
}

fn head_of(t: &mut Trial, rows: usize, vocabulary: usize, sharpness: f32) -> Result<()> {
    let logits = t.activations(rows, vocabulary)?;
    let tokens = t.indices(rows, vocabulary)?;
    t.backend.scale(logits, sharpness);
    let settings =
        [(0.0, 1.0, 0), (1.0, 1.0, 0), (0.3, 0.8, 0), (0.7, 1.0, 5), (1.3, 0.5, 40), (1.0, 1.0, 9999)];
    // Every other round of the settings has a min-p too.
    let min_ps = [0.0, 0.1, 0.0, 0.6, 0.0, 1.0].into_iter().cycle();
    let ways = min_ps.flat_map(|min_p| settings.map(|setting| (setting, min_p))).take(rows);
    let draw = |((temperature, top_p, top_k), min_p)| Draw {
        temperature,
        top_p,
        top_k,
        min_p,
        random: t.random.u32(..),
    };
    let draws: Vec<Draw> = ways.map(draw).collect();
    let draws = t.words(cast_slice(&draws))?;
    let drawn = t.indices(rows, 1)?;
    let logp = t.floats(1, rows)?;
    t.backend.sample(logits, draws, vocabulary - 137, drawn, logp);
    let drawn = t.backend.read_words(drawn)?.into_iter().map(|id| id as f32).collect();
    t.record_values("sample", drawn);
    t.record_floats("sample", logp)?;

    let scores = t.floats(rows, 3)?;
    let slopes = t.floats(rows, 2)?;
    t.backend.log_probs(logits, tokens, 2.5, scores);
    t.backend.log_probs_backward(logits, tokens, 2.5, scores, slopes);
    t.record_floats("log_probs", scores)?;
    t.record("log_probs_backward", logits)
}

fn adamw(t: &mut Trial) -> Result<()> {
    let len = 150_001;
    let weights = t.floats(1, len)?;
    let gradients = t.floats(1, len)?;
    let mean = t.floats(1, len)?;
    let state = AdamState { weights, gradients, mean, variance: t.backend.alloc_floats(len)? };
    let squares = t.backend.sum_of_squares(gradients)?;
    t.record_values("sum_of_squares", vec![squares as f32]);
    let step = AdamStep {
        gradient_scale: 0.5,
        decay: 0.01,
        mean_rate: 0.1,
        variance_rate: 0.001,
        step_size: 0.1,
        deviation_scale: 30.0,
        eps: 0.01,
    };
    t.backend.adamw(state.range(3..len), step);
    state.arrays().into_iter().try_for_each(|array| t.record_floats("adamw", array))?;
    // Fresh values: those just computed may differ in their last bit, and so round to different neighbours.
    let unrounded = t.floats(1, len)?;
    t.backend.round(unrounded, mean, Dither::of_tensor("vector"));
    t.backend.clear_floats(mean.flat(5..70_000));
    t.record_floats("round", mean)
}
