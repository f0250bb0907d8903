//! From a row of data to a scored group of episodes. Internal to Cohort: it may change in any release.
//!
//! `data` reads [`Task`]s. A [`Workflow`] plays each, and asks the [`Policy`] for its turns, which `text` turns into
//! tokens and back; an outside agent asks through the [`Endpoint`]. [`Rewards`] then scores each [`Group`].
//! `episode` defines those nouns, and `child` runs a user's code in another process.

mod child;
mod data;
mod endpoint;
mod episode;
mod error;
mod hash;
mod policy;
mod rewards;
mod text;
mod workflow;

pub use child::*;
pub use data::*;
pub use endpoint::Endpoint;
pub use episode::*;
pub use error::{Error, Result, printable};
pub use policy::*;
pub use rewards::*;
pub use text::*;
pub use workflow::*;
