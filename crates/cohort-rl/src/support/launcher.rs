//! Whether `mpirun` or `srun` started this process as one of several.

/// How many ranks were started, by Open MPI's `mpirun`, by MPICH's and by Slurm's `srun`.
const RANK_COUNTS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

pub struct Launcher {
    /// The environment variable that tells of it.
    #[cfg_attr(
        feature = "mpi",
        expect(dead_code, reason = "only the refusal of a build without MPI names it")
    )]
    pub variable: &'static str,
    pub ranks: usize,
}

impl Launcher {
    /// `None` for a process that is alone.
    pub fn detect() -> Option<Self> {
        let read = |variable| Some(Self { variable, ranks: std::env::var(variable).ok()?.parse().ok()? });
        RANK_COUNTS.into_iter().find_map(read).filter(|launcher| launcher.ranks > 1)
    }
}
