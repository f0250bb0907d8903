//! Settings: from a recipe, files and the command line to one validated, typed record.
//!
//! ```text
//! arguments -> layers -> dialects::translate -> merge -> complete -> Resolved
//! ```

mod arguments;
mod branching;
mod complete;
mod corrections;
mod dialects;
mod doubts;
mod interval;
mod kind;
mod layer;
mod merge;
mod paths;
mod recipes;
mod record;
mod resolved;
pub mod run_layout;
mod saved_prompt;
mod schema;
mod yaml;

pub use arguments::{Arguments, Purpose, as_written, flags_to_assignments, of_file};
pub use corrections::settle_corrections;
pub use interval::Interval;
pub use layer::{Entry, Layer, Origin, Source};
pub use merge::Merged;
pub use paths::{has_test_split, is_hub_data};
pub use recipes::{RECIPES, Recipe};
pub use record::*;
pub use resolved::Resolved;
pub use schema::{is_setting, unknown_setting};
