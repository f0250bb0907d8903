//! The ranks' hosts, connected by MPI.

use cohort_ops::{Collective, Ranks};
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::Team;
use crate::support::error::{Error, Result};

/// Values in one call. MPI counts in 32 bits, and takes working space as large as what it is given.
const CALL_VALUES: usize = 1 << 22;

pub fn join<T>(count: usize, work: impl FnOnce(&Team) -> T) -> Result<T> {
    // There are other threads, but only this one calls MPI. The universe ends when every rank has dropped it.
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).ok_or_else(|| {
        Error::failure("MPI starts once in a process, so each run needs a process of its own")
    })?;
    let world = universe.world();
    if world.size() as usize != count {
        return Err(Error::input(format!(
            "the launcher started {count} ranks, but MPI joins {}. Use the `mpirun` of the MPI that Cohort was built \
             with, or `srun --mpi=pmix`",
            world.size()
        )));
    }
    let own = world.rank() as usize;
    let machine = world.split_shared(world.rank());
    let local = machine.rank() as usize;
    let neighbours = machine.size() as usize;
    Ok(work(&Team { ranks: Ranks::new(own, count, Mpi { own, count }), local, neighbours }))
}

struct Mpi {
    own: usize,
    count: usize,
}

impl Mpi {
    /// The length of a shard, and the pieces in which every shard is taken.
    fn pieces(&self, array: &[f32]) -> (usize, Vec<std::ops::Range<usize>>) {
        let len = array.len() / self.count;
        let piece = CALL_VALUES.div_ceil(self.count);
        (len, (0..len).step_by(piece).map(|start| start..len.min(start + piece)).collect())
    }
}

impl Collective for Mpi {
    fn exchange(&self, message: &[u8]) -> Vec<Vec<u8>> {
        let world = SimpleCommunicator::world();
        let mut lens = vec![0; self.count];
        world.all_gather_into(&message.len(), &mut lens[..]);
        let total: usize = lens.iter().sum();
        if i32::try_from(total).is_err() {
            crate::support::console::tell(
                "error: a batch's episodes exceed the 2 GB that MPI can exchange; lower rollout.prompts",
            );
            world.barrier();
            self.abort();
        }
        let counts: Vec<i32> = lens.iter().map(|&len| len as i32).collect();
        let starts: Vec<i32> =
            counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
        let mut all = vec![0u8; total];
        world.all_gather_varcount_into(message, &mut PartitionMut::new(&mut all[..], counts, &starts[..]));
        starts.iter().zip(lens).map(|(&start, len)| all[start as usize..][..len].to_vec()).collect()
    }

    fn reduce_scatter(&self, array: &mut [f32]) {
        let (world, (len, pieces), mut terms) = (SimpleCommunicator::world(), self.pieces(array), Vec::new());
        for piece in pieces {
            terms.clear();
            array.chunks(len).for_each(|shard| terms.extend_from_slice(&shard[piece.clone()]));
            world.reduce_scatter_block_into(
                &terms[..],
                &mut array[self.own * len..][piece],
                SystemOperation::sum(),
            );
        }
    }

    fn all_gather(&self, array: &mut [f32]) {
        let (world, (len, pieces), mut all) = (SimpleCommunicator::world(), self.pieces(array), Vec::new());
        for piece in pieces {
            all.resize(piece.len() * self.count, 0.0);
            world.all_gather_into(&array[self.own * len..][piece.clone()], &mut all[..]);
            for (shard, values) in array.chunks_mut(len).zip(all.chunks(piece.len())) {
                shard[piece.clone()].copy_from_slice(values);
            }
        }
    }

    fn abort(&self) -> ! {
        SimpleCommunicator::world().abort(1)
    }
}
