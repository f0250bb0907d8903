//! Training from a Rust program.

use std::fmt;
use std::path::PathBuf;

use cohort_tasks::{RewardSpec, Task};

use crate::ranks::{Team, launch};
use crate::settings::{Arguments, Purpose, Resolved};
use crate::train::{self, Outcome};

/// A training run, set up as on the command line.
///
/// ```no_run
/// let outcome = cohort::Training::new(["quickstart", "steps=5"])
///     .reward("brevity", |sample| Some(-(sample.completion().len() as f64) / 100.0))
///     .run()?;
/// println!("the model is in {}", outcome.folder.join("model").display());
/// # Ok::<(), cohort::Error>(())
/// ```
pub struct Training {
    arguments: Arguments,
    rewards: Vec<RewardSpec>,
}

/// What a reward judges: the last reply of one attempt at a task.
pub struct Sample<'a> {
    task: &'a Task,
    completion: &'a str,
}

/// Why a run could not start or go on. It displays as a message for a person.
#[derive(Debug)]
pub struct Error(crate::support::error::Error);

impl Training {
    /// `words` are those of `cohort train` without its flags: perhaps a recipe, and `key=value` settings.
    pub fn new(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { arguments: Arguments::of(words.into_iter().map(Into::into).collect()), rewards: Vec::new() }
    }

    /// Adds a reward to those of the `reward` setting, which `reward=null` removes. `None` is no opinion.
    /// A panic, a NaN or an infinity leaves the sample unscored.
    #[must_use]
    pub fn reward(
        mut self,
        name: &str,
        judge: impl Fn(&Sample) -> Option<f64> + Send + Sync + 'static,
    ) -> Self {
        self.rewards
            .push(RewardSpec::native(name, move |task, completion| judge(&Sample { task, completion })));
        self
    }

    /// Trains to the end. Progress goes to standard error, and signals are left to the program.
    pub fn run(&self) -> Result<Outcome, Error> {
        let resolved = self.arguments.resolve(self.purpose()).map_err(Error)?;
        self.train(&resolved, false)
    }

    /// Goes on with the run in `folder`, as `--resume` does. Give it the rewards that it had.
    pub fn resume(&self, folder: impl Into<PathBuf>) -> Result<Outcome, Error> {
        let resolved =
            train::resolve_resuming(&self.arguments, &folder.into(), self.purpose()).map_err(Error)?;
        self.train(&resolved, true)
    }

    fn train(&self, resolved: &Resolved, resumes: bool) -> Result<Outcome, Error> {
        let train = |team: &Team| train::train(resolved, resumes, &self.rewards, team);
        let finished = launch::join(|team| team.settle(launch::spread(team, &resolved.settings, train)));
        Ok(finished.flatten().map_err(Error)?.outcome)
    }

    fn purpose(&self) -> Purpose {
        if self.rewards.is_empty() { Purpose::Train } else { Purpose::TrainWithOwnReward }
    }
}

impl Sample<'_> {
    /// The reply, without special tokens.
    pub fn completion(&self) -> &str {
        self.completion
    }

    /// The task's gold answer, if it has one.
    pub fn answer(&self) -> Option<&str> {
        self.task.answer.as_deref()
    }

    /// A column of the task's row: text as it is, and anything else as JSON.
    pub fn column(&self, name: &str) -> Option<String> {
        self.task.column(name).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }
}

impl Error {
    /// Whether the settings or the data are at fault.
    pub fn is_input(&self) -> bool {
        matches!(self.0, crate::support::error::Error::Input(_))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}
