//! The one error type of the command line: a message for a person, and whose fault it was.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The settings or the input are at fault. The message names the cause and the fix.
    #[error("{0}")]
    Input(String),
    #[error("{0}")]
    Failure(String),
    /// Ctrl-C, after the command has put its work away.
    #[error("interrupted")]
    Interrupted,
    /// The reader of standard output has left, as `head` does. That is no failure.
    #[error("standard output is closed")]
    OutputClosed,
}

impl Error {
    pub fn input(message: impl ToString) -> Self {
        Self::Input(message.to_string())
    }

    pub fn failure(message: impl ToString) -> Self {
        Self::Failure(message.to_string())
    }

    /// For `map_err` on writes to standard output.
    pub fn stdout(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::failure(format!("cannot write to standard output: {error}")),
        }
    }

    pub fn exit_status(&self) -> u8 {
        match self {
            Self::OutputClosed => 0,
            Self::Failure(_) => 1,
            Self::Input(_) => 2,
            Self::Interrupted => 130,
        }
    }

    /// The error that calls for an [`Self::exit_status`] other than 0.
    pub fn with_status(status: u8, message: String) -> Self {
        if status == Self::Interrupted.exit_status() {
            Self::Interrupted
        } else {
            Self::blame(status == 2, message)
        }
    }

    fn blame(is_input: bool, message: impl ToString) -> Self {
        if is_input { Self::input(message) } else { Self::failure(message) }
    }
}

impl From<cohort_engine::Error> for Error {
    fn from(error: cohort_engine::Error) -> Self {
        Self::blame(error.is_input(), error)
    }
}

impl From<cohort_ops::Error> for Error {
    fn from(error: cohort_ops::Error) -> Self {
        Self::blame(error.is_input(), error)
    }
}

impl From<cohort_tasks::Error> for Error {
    fn from(error: cohort_tasks::Error) -> Self {
        Self::blame(error.is_input(), error)
    }
}
