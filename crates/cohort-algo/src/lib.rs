//! The pipeline from rewards to per-token gradients, in f64. Internal to Cohort: it may change freely.
//!
//! Every algorithm is one value of [`Settings`]; [`PRESETS`] names the published ones. Each stage is a module:
//!
//! ```text
//! once per rollout batch     reward -> grouping -> baseline -> scale -> selection    Settings::assess
//! at every update            objective -> penalty -> aggregation                     MinibatchLoss::row_loss
//! ```
//!
//! ```
//! use cohort_algo::{Preset, Row, MinibatchLoss};
//!
//! let settings = Preset::named("mc_grpo")?.settings();
//! let rows = [0.0, 0.0, 1.0].map(|reward| Row {
//!     rewards: vec![Some(reward)],
//!     mask: vec![true],
//!     sampler_logp: vec![-0.7],
//!     ..Row::default()
//! });
//! let batch = settings.assess(&rows);
//! assert_eq!(batch.kept(), [0, 2]);
//!
//! let minibatch = MinibatchLoss::new(&settings, batch.kept().iter().map(|&i| &rows[i]), 256);
//! let loss = minibatch.row_loss(&rows[2], batch.rows[2].advantage, &[-0.7], &[]);
//! assert!(loss.d_logp[0] < 0.0);
//! # Ok::<(), cohort_algo::Invalid>(())
//! ```
//!
//! The stages expect settings that passed [`Settings::validate`].

mod aggregation;
mod assess;
mod baseline;
mod diagnostics;
mod grouping;
mod loss;
mod math;
mod needs;
mod objective;
mod penalty;
mod presets;
mod reward;
mod row;
mod scale;
mod selection;
mod settings;
mod validate;
mod warnings;

pub use assess::{Assessment, Credit};
pub use diagnostics::{BatchStats, TokenStats};
pub use loss::{BatchLoss, MinibatchLoss, RowLoss};
pub use presets::{PRESETS, Preset};
pub use row::Row;
pub use settings::*;
pub use validate::Invalid;
pub use warnings::Warning;
