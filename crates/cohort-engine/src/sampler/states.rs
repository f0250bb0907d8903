//! Which tokens each slot for a recurrent state has taken in. It needs no backend.
//!
//! A state cannot be wound back, so a sequence can share a prefix only where a snapshot was kept of one. Snapshots are
//! kept just before a prompt's last token, where prompts part after a long common start, and at the end of a turn. No
//! state is copied for that: the sequence leaves its slot behind, and goes on into another.

use cohort_ops::StateSlots;

use super::pages::{PageId, Pages, Prefix};
use super::scheduler::Sequence;

/// A common start that is shorter than this is cheaper to compute again than to wait for.
const SHORTEST_FORK: usize = 64;

/// A running sequence's part in the states.
pub struct Recurrence {
    /// Where its state is, and where its next pass leaves it.
    pub slots: StateSlots,
    /// After how many tokens it is yet to leave snapshots. The nearest is last.
    stops: Vec<usize>,
}

enum Slot {
    Free,
    Running,
    Kept(Snapshot),
}

struct Snapshot {
    tokens: Vec<u32>,
    /// The pages that had the same tokens' keys and values. It does not hold them, and is of no use once they are gone.
    path: Vec<PageId>,
    /// A turn is continued only once, so the sequence that does takes the slot over.
    ends_turn: bool,
    /// The latest pass in which it was made or met. It stays for the whole of that pass.
    used: u64,
}

/// The longest start of a sequence that has both a snapshot and pages.
#[derive(Default)]
pub struct Origin {
    pub prefix: Prefix,
    slot: Option<usize>,
    len: usize,
}

pub struct States {
    slots: Vec<Slot>,
    pass: u64,
}

/// For a model that has no states.
impl From<Prefix> for Origin {
    fn from(prefix: Prefix) -> Self {
        Self { prefix, ..Self::default() }
    }
}

impl Recurrence {
    /// A pass must not take the sequence beyond this many tokens.
    pub fn next_stop(&self) -> Option<usize> {
        self.stops.last().copied()
    }
}

impl States {
    pub fn new(count: usize) -> Self {
        Self { slots: (0..count).map(|_| Slot::Free).collect(), pass: 0 }
    }

    /// Takes a snapshot of each sequence that has come to a stop, as far as there are slots.
    pub fn begin_pass(&mut self, running: &mut [Sequence]) {
        self.pass += 1;
        for sequence in running {
            let Some(recurrence) = &mut sequence.recurrence else { continue };
            if recurrence.stops.pop_if(|stop| *stop == sequence.cached).is_some()
                && let Some(next) = self.take_slot()
            {
                let left = std::mem::replace(&mut recurrence.slots.to, next);
                self.keep(left, sequence, false);
            }
        }
    }

    /// For a sequence whose state is wanted after `tokens`. `None` if one of the `running` will leave a better one.
    pub fn origin(&self, tokens: &[u32], pages: &Pages, running: &[Sequence]) -> Option<Origin> {
        let origins = self
            .snapshots()
            .filter(|(_, snapshot)| tokens.starts_with(&snapshot.tokens))
            .filter_map(|(slot, snapshot)| {
                let prefix = pages.find_along(&snapshot.path, &snapshot.tokens)?;
                Some(Origin { prefix, slot: Some(slot), len: snapshot.tokens.len() })
            });
        let origin = origins.max_by_key(|origin| origin.len).unwrap_or_default();
        let will_leave_better = |other: &Sequence| {
            let mut stops = other.recurrence.iter().flat_map(|recurrence| &recurrence.stops);
            stops.any(|&stop| stop > origin.len && tokens.starts_with(&other.tokens[..stop]))
        };
        (!running.iter().any(will_leave_better)).then_some(origin)
    }

    /// Gives `sequence` a slot, if one can be had, and plans its stops by what it shares with the `others`.
    pub fn start<'a>(
        &mut self,
        sequence: &Sequence,
        origin: &Origin,
        others: impl Iterator<Item = &'a Sequence> + Clone,
    ) -> Option<Recurrence> {
        let mut continued = None;
        for (index, slot) in self.slots.iter_mut().enumerate() {
            match slot {
                Slot::Kept(snapshot) if snapshot.ends_turn && origin.slot == Some(index) => {
                    continued = Some(index as u32);
                    *slot = Slot::Running;
                }
                Slot::Kept(snapshot)
                    if !snapshot.ends_turn && sequence.tokens.starts_with(&snapshot.tokens) =>
                {
                    snapshot.used = self.pass;
                }
                _ => {}
            }
        }
        let to = continued.or_else(|| self.take_slot())?;
        let slots = StateSlots { from: origin.slot.map_or(to, |slot| slot as u32), to };

        // The last token is computed by every sequence, since the draw needs its logits.
        let prompt = sequence.prompt();
        let shareable = &prompt[..prompt.len() - 1];
        let is_lone_turn = continued.is_some() && !others.clone().any(|other| other.prompt() == prompt);
        let prompt_end = (shareable.len() > origin.len && !is_lone_turn).then_some(shareable.len());
        let stops = prompt_end.into_iter().chain(self.first_fork(shareable, origin.len, others)).collect();
        Some(Recurrence { slots, stops })
    }

    /// For a sequence that stops running, while it still has its pages.
    pub fn release(&mut self, sequence: &mut Sequence) {
        let Some(Recurrence { slots, .. }) = sequence.recurrence.take() else { return };
        if slots.from == slots.to {
            self.keep(slots.to, sequence, true);
        } else {
            self.slots[slots.to as usize] = Slot::Free;
        }
    }

    /// The first place, well past `start`, where some other sequence parts from `tokens`.
    fn first_fork<'a>(
        &self,
        tokens: &[u32],
        start: usize,
        others: impl Iterator<Item = &'a Sequence>,
    ) -> Option<usize> {
        let places = start + SHORTEST_FORK..tokens.len();
        if places.is_empty() {
            return None;
        }
        let common = |other: &[u32]| tokens.iter().zip(other).take_while(|(a, b)| a == b).count();
        let with_snapshots = self.snapshots().map(|(_, snapshot)| common(&snapshot.tokens));
        others
            .map(|other| common(&other.tokens))
            .chain(with_snapshots)
            .filter(|len| places.contains(len))
            .min()
    }

    fn snapshots(&self) -> impl Iterator<Item = (usize, &Snapshot)> {
        self.slots.iter().enumerate().filter_map(|(index, slot)| match slot {
            Slot::Kept(snapshot) => Some((index, snapshot)),
            Slot::Free | Slot::Running => None,
        })
    }

    /// A free slot, or else that of the snapshot that has been unused the longest.
    fn take_slot(&mut self) -> Option<u32> {
        let free = self.slots.iter().position(|slot| matches!(slot, Slot::Free));
        let idle = self.snapshots().filter(|(_, snapshot)| snapshot.used < self.pass);
        let index =
            free.or_else(|| Some(idle.min_by_key(|(_, snapshot)| (snapshot.used, !snapshot.ends_turn))?.0))?;
        self.slots[index] = Slot::Running;
        Some(index as u32)
    }

    fn keep(&mut self, slot: u32, sequence: &Sequence, ends_turn: bool) {
        let tokens = sequence.tokens[..sequence.cached].to_vec();
        self.slots[slot as usize] =
            Slot::Kept(Snapshot { tokens, path: sequence.pages.clone(), ends_turn, used: self.pass });
    }
}
