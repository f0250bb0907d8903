//! Several ranks that train one model: `launch` starts them, and they meet as a `team`.

pub mod launch;
#[cfg(feature = "mpi")]
mod mpi;
mod team;

pub use team::Team;
