//! Why outside code gave no answer.

pub(crate) type Attempt<T> = Result<T, Setback>;

/// Each holds the cause, worded to follow "it failed: ".
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Setback {
    /// The code took too long, and was killed.
    #[error("{0}")]
    Late(String),
    /// The system had no room for its process, so the code never ran.
    #[error("{0}")]
    Shortage(String),
    #[error("{0}")]
    Other(String),
}

impl Setback {
    /// Adds context to a fault of the code. A shortage is none, and stays as it is.
    pub fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        if let Self::Late(cause) | Self::Other(cause) = &mut self {
            *cause = reword(cause);
        }
        self
    }
}

impl From<String> for Setback {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

impl From<&str> for Setback {
    fn from(cause: &str) -> Self {
        Self::Other(cause.to_owned())
    }
}
