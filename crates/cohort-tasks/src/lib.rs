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

pub use child::Listener;
pub use data::{DataOptions, Dataset, Games, Prepared, Skipped, Source, Split};
pub use endpoint::Endpoint;
pub use episode::{
    Ending, Episode, Failure, Feedback, Finish, Group, Message, Outcome, Part, Prompt, Role, Score, Task,
    Turn,
};
pub use error::{Error, Result, printable};
pub use policy::{Call, Drawn, Event, Limits, Policy};
pub use rewards::{RewardOptions, RewardSpec, Rewards};
pub use text::{ChatOptions, TOKENIZER_FILES, Tokenizer};
pub use workflow::{AgentSpec, Chain, EnvSpec, Job, Stage, Workflow, WorkflowOptions, WorkflowSpec};
