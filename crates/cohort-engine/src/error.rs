//! What can go wrong, in words that name the cause and the fix.

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    ModelFile { path: PathBuf, cause: String },
    /// A request that cannot be met.
    #[error("{0}")]
    Refused(String),
    /// `least` is in GB, and `cuts` are the ways to need less.
    #[error("{cause}. Set `memory={least}GB` or more, or use {cuts}")]
    TooLarge { cause: String, least: f64, cuts: String },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: std::io::Error },
    #[error(
        "the model's output is not finite: its weights are damaged, or training diverged (lower `optimizer.lr`)"
    )]
    NotFinite,
    /// A fault of the calling code: it asks for what its workload did not name.
    #[error("the engine cannot {0}, since its memory plan has no room for that")]
    Unplanned(&'static str),
    /// A fault of the planner.
    #[error("the memory plan is wrong: {0}")]
    WrongPlan(String),
    #[error(transparent)]
    Backend(#[from] cohort_ops::Error),
}

impl Error {
    pub(crate) const NOT_TRAINING: Self = Self::Unplanned("train");

    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::ModelFile { path: path.to_owned(), cause: cause.to_string() }
    }

    /// Whether the user's settings or files are at fault.
    pub fn is_input(&self) -> bool {
        match self {
            Self::ModelFile { .. } | Self::Refused(_) | Self::TooLarge { .. } => true,
            Self::Write { .. } | Self::NotFinite | Self::Unplanned(_) | Self::WrongPlan(_) => false,
            Self::Backend(error) => error.is_input(),
        }
    }
}
