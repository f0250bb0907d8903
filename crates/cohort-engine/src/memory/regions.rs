//! The engine's large uses of memory, the phases in which each is needed, and the proof that none disturbs another.

use std::ops::Range;

use crate::{Error, Result};

/// What the engine is doing. Its handles see to it that it does one thing at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Sampling,
    /// A forward pass that keeps nothing.
    Scoring,
    /// The backward pass of a micro-batch that the sampler has computed.
    LearningFromStash,
    /// A forward and a backward pass.
    LearningAfresh,
    /// Collecting the ranks' shards, to save them or to compute with them.
    Gathering,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    SamplerActivations,
    KvCache,
    RecurrentStates,
    TrainerActivations,
    ActivationGradients,
    /// What the trainer's own forward pass keeps of each layer.
    KeptLayers,
    Stash,
    Gradient,
    GatheredWeights,
}

/// One buffer of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arena {
    Workspace,
    GradientBuffer,
}

impl Region {
    /// Its contents are lost in any other phase.
    fn phases(self) -> &'static [Phase] {
        use Phase::*;
        match self {
            Self::SamplerActivations | Self::KvCache | Self::RecurrentStates => &[Sampling],
            Self::TrainerActivations => &[Scoring, LearningFromStash, LearningAfresh],
            Self::ActivationGradients | Self::Gradient => &[LearningFromStash, LearningAfresh],
            Self::KeptLayers => &[LearningAfresh],
            Self::Stash => &[Sampling, Scoring, Gathering, LearningFromStash],
            Self::GatheredWeights => &[Gathering],
        }
    }

    fn phase_shared_with(self, other: Self) -> Option<Phase> {
        self.phases().iter().copied().find(|phase| other.phases().contains(phase))
    }
}

struct Placement {
    region: Region,
    arena: Arena,
    /// In activations.
    range: Range<usize>,
}

#[derive(Default)]
pub struct MemoryMap(Vec<Placement>);

impl MemoryMap {
    /// The first place past everything that is needed together with `region`.
    pub fn start_for(&self, region: Region, arena: Arena) -> usize {
        let in_the_way = self.of(arena).filter(|other| other.region.phase_shared_with(region).is_some());
        in_the_way.map(|other| other.range.end).max().unwrap_or(0)
    }

    pub fn insert(&mut self, region: Region, arena: Arena, range: Range<usize>) {
        self.0.push(Placement { region, arena, range });
    }

    /// How long the arena has to be.
    pub fn len_of(&self, arena: Arena) -> usize {
        self.of(arena).map(|placement| placement.range.end).max().unwrap_or(0)
    }

    /// Fails if two regions that are needed in the same phase overlap.
    pub fn check(&self) -> Result<()> {
        for (i, a) in self.0.iter().enumerate() {
            for b in self.0[..i].iter().filter(|b| b.arena == a.arena) {
                let overlap = a.range.start.max(b.range.start)..a.range.end.min(b.range.end);
                if let Some(phase) = a.region.phase_shared_with(b.region).filter(|_| !overlap.is_empty()) {
                    return Err(Error::WrongPlan(format!(
                        "{:?} overlaps {:?} in {phase:?}",
                        a.region, b.region
                    )));
                }
            }
        }
        Ok(())
    }

    fn of(&self, arena: Arena) -> impl Iterator<Item = &Placement> {
        self.0.iter().filter(move |placement| placement.arena == arena)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_trainer() -> MemoryMap {
        let mut map = MemoryMap::default();
        map.insert(Region::TrainerActivations, Arena::Workspace, 0..10);
        map.insert(Region::KeptLayers, Arena::Workspace, 10..100);
        map
    }

    #[test]
    fn regions_that_take_turns_share_their_memory() {
        let mut map = with_trainer();
        assert_eq!(map.start_for(Region::KvCache, Arena::Workspace), 0);
        assert_eq!(map.start_for(Region::Stash, Arena::Workspace), 10);
        map.insert(Region::Stash, Arena::Workspace, 10..50);
        map.check().unwrap();
        assert_eq!(map.len_of(Arena::Workspace), 100);
    }

    #[test]
    fn an_overlap_within_a_phase_is_named() {
        let mut map = with_trainer();
        map.insert(Region::Stash, Arena::Workspace, 9..50);
        let message = map.check().unwrap_err().to_string();
        assert!(message.contains("Stash overlaps TrainerActivations in Scoring"), "{message}");
    }
}
