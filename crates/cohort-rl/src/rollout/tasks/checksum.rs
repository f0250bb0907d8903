//! The checksum by which a stored run knows its tasks.

use std::collections::BTreeSet;

use cohort_tasks::{Prepared, Task};
use crc32fast::Hasher;

/// The most tokens by which the first release is taken to have miscounted a prompt.
pub(super) const MOST_DRIFT: usize = 512;

pub(super) fn of_tasks(tasks: &[Task]) -> u32 {
    let mut hasher = Hasher::new();
    tasks.iter().for_each(|task| add(&mut hasher, task));
    hasher.finalize()
}

/// The limit on prompts' tokens, nearest to `limit`, under which the first `most` tasks have the checksum `recorded`.
///
/// The first release tokenised some prompts wrongly, so it left out other tasks as too long. A doubled template or a
/// split special token adds the same count to every prompt, which comes to a moved limit.
pub(super) fn limit_that_keeps(
    recorded: u32,
    candidates: &Prepared,
    limit: usize,
    most: usize,
) -> Option<usize> {
    let hashes: Vec<Hasher> = candidates.tasks.iter().map(hashed).collect();
    let checksum_under = |limit: usize| {
        let fitting = hashes.iter().zip(&candidates.prompt_tokens).filter(|&(_, &tokens)| tokens <= limit);
        joined(fitting.map(|(hash, _)| hash).take(most))
    };
    // A limit keeps other tasks only once it reaches a prompt's length, or falls below it.
    let steps = candidates.prompt_tokens.iter().flat_map(|&tokens| [tokens, tokens.saturating_sub(1)]);
    let by_drift: BTreeSet<_> = steps.chain([limit]).map(|moved| (moved.abs_diff(limit), moved)).collect();
    let mut near = by_drift.into_iter().take_while(|&(drift, _)| drift <= MOST_DRIFT).map(|(_, moved)| moved);
    near.find(|&moved| checksum_under(moved) == recorded)
}

fn hashed(task: &Task) -> Hasher {
    let mut hasher = Hasher::new();
    add(&mut hasher, task);
    hasher
}

/// As the JSON list of its index, prompt, answer and columns. The columns are JSON already.
fn add(hasher: &mut Hasher, task: &Task) {
    let start = serde_json::to_vec(&(task.index, &task.prompt, &task.answer)).expect("a task is JSON");
    for part in [&start[..start.len() - 1], b",", task.columns.as_json().as_bytes(), b"]"] {
        hasher.update(part);
    }
}

fn joined<'a>(hashes: impl Iterator<Item = &'a Hasher>) -> u32 {
    let mut whole = Hasher::new();
    hashes.for_each(|hash| whole.combine(hash));
    whole.finalize()
}
