//! The two operations of a recurrent layer: a short `convolution`, and the gated `delta` rule with its `backward`.
//!
//! The sampler and the trainer both take one token after another, by the same `sweep`. A token's result therefore
//! does not depend on where its sequence was cut, as it would in the rule's chunked form.

mod backward;
mod convolution;
mod delta;
mod sweep;

use std::collections::BTreeSet;
use std::ops::Range;

use cohort_ops::{Branch, Span, StateSlots};

pub use self::backward::DeltaGradients;
pub use self::convolution::Convolution;
pub use self::delta::DeltaHeads;
use crate::grid::pieces;

/// Rows of a tree with no fork among them.
struct Segment {
    rows: Range<usize>,
    /// The segment whose last row is the parent of this one's first.
    parent: Option<usize>,
}

/// The rows under one root. Its segments count rows from that root, and come after their parents.
struct Subtree {
    rows: Range<usize>,
    segments: Vec<Segment>,
}

/// Cuts a tree wherever it forks, and into segments of at most `longest` rows.
fn subtrees(branches: &[Branch], longest: usize) -> Vec<Subtree> {
    let forks = BTreeSet::from_iter(branches.iter().map(|branch| branch.fork as usize));
    let mut covered = 0;
    let subtree = |branches: &[Branch]| {
        let root = covered;
        let mut segments = Vec::<Segment>::new();
        for branch in branches {
            assert!(
                branch.start as usize == covered && branch.start < branch.end,
                "branches cover the rows in order"
            );
            let ends_at_fork = |fork| segments.partition_point(|segment| root + segment.rows.end < fork);
            let mut parent = (branch.fork > 0).then(|| ends_at_fork(branch.fork as usize));
            let end = branch.end as usize;
            for &cut in forks.range(covered + 1..end).chain([&end]) {
                for rows in pieces(covered - root..cut - root, longest) {
                    segments.push(Segment { rows, parent });
                    parent = Some(segments.len() - 1);
                }
                covered = cut;
            }
        }
        Subtree { rows: root..covered, segments }
    };
    branches.chunk_by(|_, next| next.fork > 0).map(subtree).collect()
}

/// One sequence's rows in a pass of the sampler.
pub struct Sequence {
    rows: Range<usize>,
    /// `None` at its start.
    from: Option<usize>,
    to: usize,
}

/// Panics unless each sequence has its rows, and the slot that it writes, to itself.
pub fn sequences(spans: &[Span], slots: &[StateSlots]) -> Vec<Sequence> {
    let sequence = |(span, slots): (&Span, &StateSlots)| Sequence {
        rows: span.start as usize..span.end as usize,
        from: (span.position > 0).then_some(slots.from as usize),
        to: slots.to as usize,
    };
    let sequences = Vec::from_iter(spans.iter().zip(slots).map(sequence));
    let written = BTreeSet::from_iter(sequences.iter().map(|sequence| sequence.to));
    let mut shared =
        sequences.iter().filter_map(|sequence| sequence.from.filter(|&from| from != sequence.to));
    assert!(
        written.len() == spans.len() && !shared.any(|from| written.contains(&from)),
        "two spans use one slot"
    );
    assert!(spans.windows(2).all(|pair| pair[0].end == pair[1].start), "spans must cover the rows in order");
    sequences
}
