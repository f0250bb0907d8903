//! From tasks to scored episodes.
//!
//! `tasks` reads the data. The `worker` plays a `round` of them as a `flight`: single turns go straight to the sampler
//! (`single_turns`), and longer episodes call it from their own threads (`service`). The `judge` scores the episodes,
//! and `failures` tells of those that came to no end. An `evaluation` is a round on the test tasks.

pub mod evaluation;
mod failures;
mod flight;
pub mod judge;
mod round;
pub mod service;
mod single_turns;
mod starvation;
mod stop;
pub mod tasks;
mod worker;

pub use flight::{Effort, Flight};
pub use round::{Round, sampling};
pub use stop::stopping_at;
pub use worker::{Played, RolloutWorker};
