//! The experts that the sampler sent each token to, for the trainer to send it to the same.
//!
//! Where the two round differently, a near tie in a router can fall either way. The token's log-probability then jumps,
//! and the update is on another function than the one that sampled.

use std::io::{self, Read, Write};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use cohort_ops::UNCHOSEN;

use crate::TokenRow;
use crate::token_index::{Slot, TokenIndex, Trail};

#[derive(Default)]
pub struct Routes {
    pub(crate) index: TokenIndex,
    /// A route for each slot: the token's choices in all layers.
    choices: Vec<u16>,
}

impl Routes {
    /// Whether it has every token that a pass over this row takes in.
    pub fn covers(&self, row: TokenRow) -> bool {
        let inputs = (row.prompt.len() + row.completion.len()).saturating_sub(1);
        self.index.follow(None, row.prompt.iter().chain(row.completion).copied()).count() >= inputs
    }

    /// For [`Self::read`] on the same machine.
    pub fn write(&self, sink: &mut impl Write) -> io::Result<()> {
        write_counted(sink, &self.index.to_words())?;
        write_counted(sink, &self.choices)
    }

    pub fn read(source: &mut impl Read) -> io::Result<Self> {
        Ok(Self { index: TokenIndex::from_words(&read_counted(source)?), choices: read_counted(source)? })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.choices.is_empty()
    }

    /// Adds the routes of a pass, and gives the slot of its first row.
    pub(crate) fn extend(&mut self, routes: &[u32], route_len: usize) -> usize {
        let first = self.choices.len() / route_len;
        self.choices.extend(routes.iter().map(|&expert| expert as u16));
        first
    }

    /// Adds the routes that `source` has for the tokens of `row`. Tokens that are known here keep their own.
    pub(crate) fn adopt(&mut self, source: &Self, row: TokenRow, route_len: usize) {
        let tokens = [row.prompt, row.completion].concat();
        let known = self.index.follow(None, tokens.iter().copied()).count();
        let slots = Vec::from_iter(source.index.follow(None, tokens.iter().copied()).map(Some));
        if let Some(new) = slots.get(known..) {
            let first = self.extend(&source.of(new, route_len), route_len);
            self.index.record(&mut Trail::default(), &tokens[..slots.len()], first..first + new.len());
        }
    }

    /// The routes in `slots`, one after another. A token that has no slot is left to choose.
    pub(crate) fn of(&self, slots: &[Option<Slot>], route_len: usize) -> Vec<u32> {
        let mut routes = vec![UNCHOSEN; slots.len() * route_len];
        for (route, slot) in routes.chunks_mut(route_len).zip(slots) {
            let known = slot.map_or(&[][..], |slot| &self.choices[slot as usize * route_len..]);
            route.iter_mut().zip(known).for_each(|(choice, &expert)| *choice = expert.into());
        }
        routes
    }
}

fn write_counted<T: Pod>(sink: &mut impl Write, items: &[T]) -> io::Result<()> {
    sink.write_all(&items.len().to_ne_bytes())?;
    sink.write_all(cast_slice(items))
}

fn read_counted<T: Pod>(source: &mut impl Read) -> io::Result<Vec<T>> {
    let mut len = [0; size_of::<usize>()];
    source.read_exact(&mut len)?;
    let mut items = vec![T::zeroed(); usize::from_ne_bytes(len)];
    source.read_exact(cast_slice_mut(&mut items))?;
    Ok(items)
}
