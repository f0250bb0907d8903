//! Finds what the sampler has left of a token, by the tokens before it.

use std::collections::HashMap;
use std::ops::Range;

/// The row that holds what is known of a token.
pub type Slot = u32;

/// A token's slot, by that of the token before it and its own id.
#[derive(Default)]
pub struct TokenIndex(HashMap<(Option<Slot>, u32), Slot>);

/// How far an index has followed one sequence, so that each new token costs one look-up.
#[derive(Clone, Copy, Default)]
pub struct Trail {
    tokens: usize,
    last_slot: Option<Slot>,
}

impl TokenIndex {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Notes that `slots` hold the last of a sequence's `tokens`. A token that is known keeps its first slot.
    pub fn record(&mut self, trail: &mut Trail, tokens: &[u32], slots: Range<usize>) {
        let first_new = tokens.len() - slots.len();
        for (position, &token) in tokens.iter().enumerate().skip(trail.tokens) {
            let key = (trail.last_slot, token);
            trail.last_slot = Some(match position.checked_sub(first_new) {
                Some(offset) => *self.0.entry(key).or_insert((slots.start + offset) as Slot),
                // It came from the cache, which only passes that were recorded here have filled.
                None => self.0[&key],
            });
            trail.tokens += 1;
        }
    }

    /// The slots of `tokens`, as far as they are known. They follow the token in the slot `before`, or begin a sequence.
    pub fn follow(
        &self,
        before: Option<Slot>,
        tokens: impl IntoIterator<Item = u32>,
    ) -> impl Iterator<Item = Slot> {
        tokens.into_iter().scan(before, |before, token| {
            *before = self.0.get(&(*before, token)).copied();
            *before
        })
    }

    /// For each token: the slot before it or `u32::MAX`, its id, and its own slot.
    pub fn to_words(&self) -> Vec<[u32; 3]> {
        self.0.iter().map(|(&(before, token), &slot)| [before.unwrap_or(u32::MAX), token, slot]).collect()
    }

    pub fn from_words(words: &[[u32; 3]]) -> Self {
        let entry =
            |&[before, token, slot]: &[u32; 3]| (((before != u32::MAX).then_some(before), token), slot);
        Self(words.iter().map(entry).collect())
    }
}
