//! The ranks of a run, as the loop sees them.
//!
//! Every rank runs the same loop over the same batch, and so takes the same decisions. They share out the heavy work
//! and then exchange its results. What depends on the clock or the disk, the leader decides.
//!
//! Each exchange says `what` it carries. Ranks that have fallen out of step then fail with both names, and do not hang.

use std::collections::BTreeMap;

use cohort_ops::{Failure, Ranks};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::support::error::{Error, Result};

#[derive(Clone)]
pub struct Team {
    pub ranks: Ranks,
    /// This rank's number among those on its machine, and how many those are.
    pub local: usize,
    pub neighbours: usize,
}

impl Team {
    pub fn alone() -> Self {
        Self { ranks: Ranks::alone(), local: 0, neighbours: 1 }
    }

    pub fn count(&self) -> usize {
        self.ranks.count
    }

    pub fn is_leader(&self) -> bool {
        self.ranks.is_leader()
    }

    /// Every rank's value, by rank. It travels as JSON, so its numbers must be finite.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, what: &str, own: T) -> Result<Vec<T>> {
        if self.count() == 1 {
            return Ok(vec![own]);
        }
        let messages = self.ranks.gather(what, &serde_json::to_vec(&own).map_err(Error::failure)?)?;
        messages.iter().map(|message| serde_json::from_slice(message).map_err(Error::failure)).collect()
    }

    /// The same for numbers, which may be anything.
    pub fn gather_numbers(&self, what: &str, own: &[f64]) -> Result<Vec<Vec<f64>>> {
        let numbers = |bytes: Vec<u8>| bytes.as_chunks().0.iter().copied().map(f64::from_ne_bytes).collect();
        let own: Vec<u8> = own.iter().flat_map(|number| number.to_ne_bytes()).collect();
        Ok(self.ranks.gather(what, &own)?.into_iter().map(numbers).collect())
    }

    /// What the leader finds.
    pub fn follow<T: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // In a list, since JSON cannot tell no value from a value of `None`.
        let own = Vec::from_iter(self.is_leader().then(find).transpose()?);
        Ok(self.gather(what, own)?.into_iter().flatten().next().expect("the leader has a value"))
    }

    /// The others wait for the leader, and then find in the cache what it has downloaded.
    pub fn leader_first<T>(&self, what: &str, work: impl Fn() -> Result<T>) -> Result<T> {
        let done = self.is_leader().then(&work).transpose()?;
        self.gather(what, ())?;
        done.map_or_else(work, Ok)
    }

    /// This rank's items, when all are dealt out in turn.
    pub fn deal<'a, T>(&self, items: &'a [T]) -> impl Iterator<Item = &'a T> + use<'a, T> {
        items.iter().skip(self.ranks.own).step_by(self.count())
    }

    /// Takes a result for each item that was dealt, and gives all ranks' results in the order of the items.
    pub fn collect<T: Serialize + DeserializeOwned>(&self, what: &str, own: Vec<T>) -> Result<Vec<T>> {
        let mut hands: Vec<_> = self.gather(what, own)?.into_iter().map(Vec::into_iter).collect();
        Ok((0..hands.len()).cycle().map_while(|rank| hands[rank].next()).collect())
    }

    /// The rank of each piece of work, given its cost. The dearest goes first, to the rank that has least so far.
    pub fn balance(&self, costs: &[usize]) -> Vec<usize> {
        let mut loads = vec![0; self.count()];
        let mut owners = vec![0; costs.len()];
        let mut pieces = Vec::from_iter(0..costs.len());
        pieces.sort_by_key(|&piece| std::cmp::Reverse(costs[piece]));
        for piece in pieces {
            owners[piece] = (0..loads.len()).min_by_key(|&rank| loads[rank]).expect("there is a rank");
            loads[owners[piece]] += costs[piece];
        }
        owners
    }

    /// The same, for pieces that were dealt from these `positions`. They stay where they are, at the cost of a tenth
    /// more waiting, because a rank has the activations of what it sampled.
    pub fn balance_from(&self, costs: &[usize], positions: &[usize]) -> Vec<usize> {
        let dealt = Vec::from_iter(positions.iter().map(|i| i % self.count()));
        let balanced = self.balance(costs);
        let longest = |owners: &[usize]| {
            let mut loads = vec![0; self.count()];
            owners.iter().zip(costs).for_each(|(&rank, cost)| loads[rank] += cost);
            loads.into_iter().max().unwrap_or(0)
        };
        if 10 * longest(&dealt) <= 11 * longest(&balanced) { dealt } else { balanced }
    }

    /// Refuses ranks that differ from the leader in any of these facts.
    pub fn check_same(
        &self,
        what: &str,
        facts: impl IntoIterator<Item = (impl ToString, impl ToString)>,
    ) -> Result<()> {
        let own: BTreeMap<_, _> =
            facts.into_iter().map(|(name, fact)| (name.to_string(), fact.to_string())).collect();
        let all = self.gather(what, own)?;
        let Some(rank) = all.iter().position(|facts| *facts != all[0]) else { return Ok(()) };
        let difference = |(name, leaders): (&String, &String)| {
            let other = all[rank].get(name).map_or("nothing", String::as_str);
            (other != leaders).then(|| format!("\n  {name}: {leaders} on rank 0, but {other} on rank {rank}"))
        };
        Err(Error::input(format!(
            "the ranks disagree; start them all with the same command, binary and files:{}",
            all[0].iter().filter_map(difference).collect::<String>()
        )))
    }

    /// Ends a stretch of work on all ranks. If any has failed, all do, with the same error.
    pub fn settle<T>(&self, result: Result<T>) -> Result<T> {
        if self.count() == 1 {
            return result;
        }
        let own = result.as_ref().err().map(|error| (error.exit_status(), error.to_string()));
        let Some(Failure { rank, status, message }) = self.ranks.settle(own) else { return result };
        let place = rank.filter(|&rank| rank > 0).map(|rank| format!("on rank {rank}: ")).unwrap_or_default();
        Err(Error::with_status(status, place + &message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_balanced_by_cost_and_a_rank_may_have_none() {
        let of = |count| Team { ranks: Ranks::of_threads(count).remove(0), ..Team::alone() };
        assert_eq!(of(2).balance(&[10, 20, 90, 30, 30]), [1, 1, 0, 1, 1]);
        assert_eq!(of(3).balance(&[5, 7]), [1, 0]);
        assert_eq!(of(2).balance_from(&[50, 52], &[0, 1]), [0, 1]);
        assert_eq!(of(2).balance_from(&[50, 52], &[0, 2]), [1, 0]);
    }
}
