//! The names in a run folder that settings need.

pub const CONFIG: &str = "config.yaml";
/// The first line of a run's [`CONFIG`].
pub const MARK: &str = "# The settings of the Cohort run in this folder.";
