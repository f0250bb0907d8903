//! The trials of attention, over a tree and over the cache.

use bytemuck::cast_slice;

use super::Trial;
use crate::{PAGE_TOKENS, PagedCache, Qkv, Result, Span, Start};

/// Heads, key heads and head size, and the window.
const SHAPES: [([usize; 3], Option<usize>); 9] = [
    ([6, 2, 10], None),
    ([2, 2, 64], None),
    ([7, 1, 88], None),
    ([4, 2, 128], None),
    ([17, 1, 2], None),
    ([2, 1, 256], None),
    ([2, 1, 200], Some(70)),
    ([2, 2, 64], Some(32)),
    ([3, 1, 10], Some(5)),
];

pub fn tree_attention(t: &mut Trial) -> Result<()> {
    over_tree(t, &SHAPES)
}

pub fn small_tree_attention(t: &mut Trial) -> Result<()> {
    over_tree(t, &SHAPES[..1])
}

fn over_tree(t: &mut Trial, shapes: &[([usize; 3], Option<usize>)]) -> Result<()> {
    let tree = t.tree()?;
    let rows = tree.positions.len();
    for &(shape, window) in shapes {
        let qkv = Qkv { window, ..t.qkv(rows, shape)? };
        let d_qkv = t.qkv(rows, shape)?;
        let log_sums = t.floats(rows, shape[0])?;
        let out = t.activations(rows, qkv.q.cols)?;
        let d_out = t.activations(rows, qkv.q.cols)?;
        t.backend.tree_attention(qkv, tree, out, log_sums);
        t.backend.tree_attention_backward(qkv, tree, out, log_sums, d_out, d_qkv);
        t.record_floats("tree_attention", log_sums)?;
        t.record_attention("tree_attention", qkv, out)?;
        for gradient in [d_qkv.q, d_qkv.k, d_qkv.v] {
            t.record_attention("tree_attention_backward", qkv, gradient)?;
        }
    }
    Ok(())
}

pub fn paged_attention(t: &mut Trial) -> Result<()> {
    // The second sequence shares the first one's first page, which the same pass fills.
    let tables = t.words(&[7, 3, 4, 7, 2, 5, 0, 8, 1].into_iter().chain(9..21).collect::<Vec<_>>())?;
    let passes = [
        [(0, 79, 0, 3), (79, 84, 16, 0)],
        [(0, 1, 79, 3), (1, 15, 21, 0)],
        [(0, 1, 35, 0), (1, 201, 80, 3)],
        [(0, 1, 280, 3), (1, 2, 36, 0)],
    ];
    for (shape @ [_, kv_heads, head_dim], window) in SHAPES {
        let pages = t.activations(21, 2 * PAGE_TOKENS * kv_heads * head_dim)?;
        for spans in passes {
            let spans = spans.map(|(start, end, position, table)| Span { start, end, position, table });
            let rows = spans[1].end as usize;
            let qkv = Qkv { window, ..t.qkv(rows, shape)? };
            let out = t.activations(rows, shape[0] * head_dim)?;
            let cache = PagedCache { pages, spans: t.words(cast_slice(&spans))?, tables };
            t.backend.paged_attention(qkv, cache, out);
            t.record_attention("paged_attention", qkv, out)?;
        }
    }
    for window in [None, Some(20), Some(3)] {
        decoding_groups(t, window)?;
    }
    long_sequences(t)
}

pub fn small_paged_attention(t: &mut Trial) -> Result<()> {
    decoding_groups(t, Some(20))
}

/// Groups of seven sequences share two pages, and all share the first. One pass fills them, and one decodes.
fn decoding_groups(t: &mut Trial, window: Option<usize>) -> Result<()> {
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
        let qkv = Qkv { window, ..t.qkv(rows as usize, shape)? };
        let out = t.activations(rows as usize, heads * head_dim)?;
        let cache = PagedCache { pages, spans: t.words(cast_slice(&spans))?, tables };
        t.backend.paged_attention(qkv, cache, out);
        t.record_attention("paged_attention", qkv, out)?;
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
    for (shape @ [heads, kv_heads, head_dim], window) in
        [([4, 2, 128], None), ([17, 1, 10], None), ([2, 1, 256], Some(500))]
    {
        let pages = t.activations(FILLED_PAGES as usize, 2 * PAGE_TOKENS * kv_heads * head_dim)?;
        let prompt = Span { start: 0, end: FILLED_PAGES * page_tokens, position: 0, table: 0 };
        let qkv = t.qkv(prompt.end as usize, shape)?;
        let out = t.activations(prompt.end as usize, heads * head_dim)?;
        let cache = PagedCache { pages, spans: t.words(cast_slice(&[prompt]))?, tables };
        t.backend.paged_attention(qkv, cache, out);

        let qkv = Qkv { window, ..t.qkv(2, shape)? };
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
            t.record_attention("paged_attention", qkv, out)?;
        }
    }
    Ok(())
}

/// A decoding pass that is recorded once and then replayed on other positions. A third row only pads it.
pub fn replay(t: &mut Trial) -> Result<()> {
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
        t.record_attention("replay", qkv, out)?;
    }
    Ok(())
}
