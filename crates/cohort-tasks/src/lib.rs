//! From a row of data to a scored group of episodes. Internal to Cohort: it may change in any release.
//!
//! `data` reads [`Task`]s. A [`Workflow`] plays each, and asks the [`Policy`] for its turns, which `text` turns into
//! tokens and back; an outside agent asks through the [`Endpoint`]. [`Rewards`] then scores each [`Group`].
//! `episode` defines those nouns, `example` those of supervised steps, and `child` runs a user's code in another process.

mod child;
mod countdown;
mod data;
mod endpoint;
mod episode;
mod error;
mod example;
mod hash;
mod policy;
mod rewards;
mod text;
mod workflow;

pub use child::{Listener, Room, WorkerLimit, caller, explain_spawn_failure};
pub use data::{
    Checked, Columns, DataOptions, Dataset, Encoding, ExampleOptions, Examples, Games, Notation, Prepared,
    Reading, Remarks, Skipped, Source, Split, refuse_media,
};
pub use endpoint::Endpoint;
pub use episode::{
    Ending, Episode, Failure, Feedback, Finish, Group, Message, Outcome, Part, Prompt, Role, Score, Task,
    ToolUse, Turn,
};
pub use error::{Error, Result, printable};
pub use example::{Example, LossOn, Passage, TooLong};
pub use policy::{Call, Drawn, Event, Limits, Policy};
pub use rewards::{Logs, RewardOptions, RewardSpec, Rewards};
pub use text::{
    ChatOptions, FILES_WITH_SETTINGS, Generation, PROCESSOR_FILES, Preamble, SYSTEM_PROMPT, Sampling,
    TEMPLATE_OPTIONS, TOKENIZER_FILES, TokenCounter, Tokenizer, TokenizerFiles,
};
pub use workflow::{
    AgentSpec, Chain, EPISODES_IN_FLIGHT, EnvSpec, Jobs, Playing, SingleTurn, ToolsSpec, Workflow,
    WorkflowOptions, WorkflowSpec,
};
