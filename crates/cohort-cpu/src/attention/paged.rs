//! The sampler's attention: each page of the cache is read where it lies. Neighbours that each add one token
//! are a family if they begin alike, and read the pages that they share once for all.
//!
//! A page holds, for each key head, the keys and then the values of its tokens. With pairs, these fill half of it.

use std::ops::Range;

use cohort_ops::{PAGE_TOKENS, Span};

use super::{Heads, Held, Strand, Task};
use crate::bf16;
use crate::grid::{GridMut, piece};
use crate::isa::vectorised;
use crate::memory::Scratch;
use crate::pool::Pool;
use crate::tile::pages::{PAGES_AHEAD, Pages};

const TASK_TOKENS: usize = 48;
/// Siblings are parted, if that is what it takes to give each thread this many tasks.
const TASKS_PER_THREAD: usize = 4;

impl Heads<'_> {
    pub fn over_pages(
        &self,
        pool: &mut Pool,
        spans: &[Span],
        tables: &[u32],
        mut pages: GridMut,
        out: GridMut,
    ) {
        let half = PAGE_TOKENS * self.head_words;
        let kv_heads = self.shape.kv_heads();
        pool.column_blocks(
            [pages.part(0..pages.rows(), 0..kv_heads * 2 * half)],
            2 * half,
            |columns, [pages]| {
                self.store(columns.start / (2 * half), spans, tables, pages);
            },
        );

        let pages = pages.as_grid();
        let most =
            (spans.len() * kv_heads / (TASKS_PER_THREAD * pool.threads())).clamp(1, self.block_tokens());
        let mut tasks = Vec::new();
        let mut covered = 0;
        for family in families(spans, tables).flat_map(|family| family.chunks(most)) {
            for span in family {
                assert!(span.start == covered && span.start < span.end, "spans must cover the rows in order");
                covered = span.end;
            }
            // A family's task has room for its longest context.
            let rows = family[0].start as usize..covered as usize;
            let position = family.iter().map(|span| span.position as usize).max().unwrap_or(0);
            let split = Task::split(rows, position, TASK_TOKENS, 0..kv_heads);
            tasks.extend(split.map(|task| (task, family)));
        }
        pool.run(tasks.len(), |index| {
            let (task, family) = &tasks[index];
            let [keys, values] =
                [0, 1].map(|i| pages.columns(piece(2 * task.kv_head + i, half, pages.cols())));
            let fetch_first = |table: &[u32]| {
                for page in table.iter().take(PAGES_AHEAD).map(|&page| page as usize) {
                    [keys, values].iter().for_each(|x| self.multiplier.fetch(x.row_range(page..page + 1)));
                }
            };
            let table_of =
                |span: &Span, context: usize| &tables[span.table as usize..][..context.div_ceil(PAGE_TOKENS)];
            // SAFETY: no two tasks have the same row and key head.
            let out = unsafe { out.claim(task.rows.clone(), self.group_columns(task.kv_head)) };
            Scratch::of_thread(|scratch| {
                let space = &mut scratch.take(self.block_space(task)).into();
                if let [span] = family {
                    let table =
                        &table_of(span, task.context())[self.first_key(task.position) / PAGE_TOKENS..];
                    fetch_first(table);
                    return self.attend(task, Held::InPages(Pages { keys, values, table }), space, out, None);
                }
                let seen = Vec::from_iter(family.iter().map(|span| span.position as usize + 1));
                let tables =
                    Vec::from_iter(family.iter().zip(&seen).map(|(span, &seen)| table_of(span, seen)));
                let shared = shared_pages(&tables);
                let fork = shared * PAGE_TOKENS;
                let own_pages = tables.iter().flat_map(|table| &table[shared..]);
                let in_order = Vec::from_iter(tables[0][..shared].iter().chain(own_pages).copied());
                fetch_first(&in_order[self.first_key_of_any(&seen) / PAGE_TOKENS..]);
                let mut unread = &in_order[..];
                let mut strand = |rows, context: Range<usize>| {
                    let held = Held::InPages(Pages { keys, values, table: unread });
                    unread = &unread[context.len().div_ceil(PAGE_TOKENS)..];
                    Strand { rows, context, held }
                };
                let mut strands = vec![strand(0..family.len(), 0..fork)];
                strands.extend((0..family.len()).map(|row| strand(row..row + 1, fork..seen[row])));
                self.attend_block(task, &seen, &strands, space, out);
            });
        });
    }

    /// Puts one key head's new keys and values into its part of the pages.
    fn store(&self, kv_head: usize, spans: &[Span], tables: &[u32], mut pages: GridMut) {
        let head_dim = self.shape.head_dim;
        let [k, v] = [self.k, self.v].map(|x| x.columns(self.columns(kv_head)));
        let mut key = vec![0.0; self.head_words];
        for span in spans {
            for (row, position) in (span.start as usize..span.end as usize).zip(span.position as usize..) {
                let page = tables[span.table as usize + position / PAGE_TOKENS];
                let slot = position % PAGE_TOKENS;
                let (keys, values) = pages.row(page as usize).split_at_mut(PAGE_TOKENS * self.head_words);
                self.multiplier.pack_rows(k.row_range(row..row + 1), GridMut::new(&mut key, self.head_words));
                keys.chunks_exact_mut(PAGE_TOKENS).zip(&key).for_each(|(keys, &word)| keys[slot] = word);
                let words = &mut values[slot / self.word_values * head_dim..][..head_dim];
                match self.word_values {
                    1 => words.copy_from_slice(v.row(row)),
                    _ => vectorised!(self.isa, store_half(v.row(row), slot % 2, words)),
                }
            }
        }
    }
}

/// Puts values into the first or the second half of their pairs. Until a second is stored, it meets a weight of 0, so
/// what the page held there before must at least be finite.
#[inline(always)]
fn store_half(values: &[f32], half: usize, words: &mut [f32]) {
    for (word, &value) in words.iter_mut().zip(values) {
        let [first, second] = bf16::unpair(*word);
        let finite = if second.is_finite() { second } else { 0.0 };
        *word = if half == 0 { bf16::pair(value, finite) } else { bf16::pair(first, value) };
    }
}

/// Cuts the spans wherever two neighbours share nothing, or less than one of them does with its other neighbour.
/// A system prompt that all share therefore does not join two groups.
fn families<'a>(spans: &'a [Span], tables: &[u32]) -> impl Iterator<Item = &'a [Span]> {
    let table = |span: &Span| &tables[span.table as usize..][..=span.position as usize / PAGE_TOKENS];
    let shared = |pair: &[Span]| match pair.iter().all(|span| span.end - span.start == 1) {
        true => shared_pages(&[table(&pair[0]), table(&pair[1])]),
        false => 0,
    };
    // `bonds[i]` is what span `i` shares with the one before it.
    let bonds = Vec::from_iter([0].into_iter().chain(spans.windows(2).map(shared)).chain([0]));
    let is_cut = move |&i: &usize| bonds[i] == 0 || bonds[i] < bonds[i - 1].max(bonds[i + 1]);
    let mut start = 0;
    (1..=spans.len()).filter(is_cut).map(move |end| &spans[std::mem::replace(&mut start, end)..end])
}

/// How many pages all the tables begin with. None is a table's last, so all of them are full.
fn shared_pages(tables: &[&[u32]]) -> usize {
    let common =
        |table: &&[u32]| table[..table.len() - 1].iter().zip(tables[0]).take_while(|(a, b)| a == b).count();
    tables.iter().map(common).min().unwrap_or(0)
}

#[test]
fn groups_that_share_only_a_system_prompt_are_separate_families() {
    let tables = [[0, 1, 2], [0, 3, 4], [0, 1, 5], [0, 1, 6], [0, 3, 7], [0, 3, 8], [9, 10, 11]];
    let spans = Vec::from_iter((0..7).map(|i| Span { start: i, end: i + 1, position: 40, table: 3 * i }));
    assert_eq!(Vec::from_iter(families(&spans, tables.as_flattened()).map(<[_]>::len)), [2, 2, 2, 1]);
}
