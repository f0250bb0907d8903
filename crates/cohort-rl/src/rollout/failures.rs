//! What goes wrong in playing episodes: said once, and fatal when it is the rule.

use std::collections::{HashSet, VecDeque};
use std::iter::repeat_n;

use cohort_tasks::Group;

use crate::support::error::{Error, Result};
use crate::support::progress::Progress;

/// Messages that quote a reply never repeat, so their number is capped.
const MOST_CAUSES: usize = 10;
/// How many tasks are named for a cause that was explained with another.
const MOST_TASKS: usize = 10;
/// A small batch is judged with those before it, so that one bad task cannot end a run.
const RECENT_EPISODES: usize = 64;

#[derive(Default)]
pub struct EpisodeFailures {
    told: HashSet<&'static str>,
    causes: HashSet<String>,
    named_tasks: HashSet<String>,
    /// For each of the latest episodes that failed, the number of its group among all that were played.
    recent: VecDeque<Option<usize>>,
    groups_played: usize,
    knows_success: bool,
}

/// What a round of episodes is part of.
#[derive(Clone, Copy)]
pub struct Occasion {
    /// The data that its tasks are from, for messages.
    pub data: &'static str,
    /// Whether later rounds will show if other tasks fail too.
    pub others_follow: bool,
}

impl EpisodeFailures {
    pub fn warn_once(&mut self, progress: &Progress, warning: &'static str) {
        if self.told.insert(warning) {
            progress.warn(warning);
        }
    }

    fn explain(&mut self, progress: &Progress, task: String, cause: &str) {
        // One exception is one cause, whatever it says.
        let place = cause.lines().filter(|line| line.starts_with("  File ")).collect::<String>();
        let identity = if place.is_empty() { cause.to_owned() } else { place };
        if self.causes.len() < MOST_CAUSES && self.causes.insert(identity) {
            progress.warn(format!("an episode is left out ({task}): {cause}"));
            self.named_tasks.insert(task);
        } else if self.named_tasks.len() < MOST_TASKS && !self.named_tasks.contains(&task) {
            let gist = cause.lines().last().unwrap_or_default();
            progress.warn(format!("an episode is left out ({task}): {gist}"));
            self.named_tasks.insert(task);
        } else if self.causes.len() == MOST_CAUSES || !self.named_tasks.contains(&task) {
            self.warn_once(progress, "further episodes fail, which only failed_episodes counts");
        }
    }

    /// Explains the failed episodes of one round, and fails when they are the majority.
    pub fn review(&mut self, progress: &Progress, groups: &[Group], occasion: Occasion) -> Result<()> {
        for group in groups {
            for failure in &group.failures {
                self.explain(
                    progress,
                    format!("{} task {}", occasion.data, group.task.index),
                    &failure.cause,
                );
            }
            self.groups_played += 1;
            self.recent.extend(repeat_n(Some(self.groups_played), group.failures.len()));
            self.recent.extend(repeat_n(None, group.episodes.len()));
        }
        let sizes = || groups.iter().map(|group| group.failures.len() + group.episodes.len());
        let window = RECENT_EPISODES.max(sizes().sum()).max(2 * sizes().max().unwrap_or(0));
        self.recent.drain(..self.recent.len().saturating_sub(window));

        let failed = Vec::from_iter(self.recent.iter().flatten());
        let played = self.recent.len();
        let may_be_one_bad_task = occasion.others_follow && failed.first() == failed.last();
        match groups.iter().flat_map(|group| &group.failures).next_back() {
            Some(last) if failed.len() * 2 > played && !may_be_one_bad_task => Err(Error::failure(format!(
                "most episodes fail: {} of the last {played}. The latest cause: {}",
                failed.len(),
                last.cause
            ))),
            _ => Ok(()),
        }
    }

    pub fn check_environment(&mut self, progress: &Progress, groups: &[Group]) {
        let endings = || groups.iter().flat_map(|group| &group.episodes).map(|episode| &episode.ending);
        self.knows_success |= endings().any(|ending| ending.success.is_some());
        if !self.knows_success && endings().any(|ending| ending.reward > Some(0.0)) {
            self.warn_once(
                progress,
                "the environment gives rewards, but its `info` has not said `success`, so accuracy is 0",
            );
        }
        let starts_differ = |group: &Group| {
            let starts = group.episodes.iter().filter_map(|episode| episode.turns.first());
            starts.map(|turn| turn.feedback.state).collect::<HashSet<_>>().len() > 1
        };
        if groups.iter().any(starts_differ) {
            let warning = "the episodes of a group began with different observations, so luck counts as skill. \
                           Let `reset` depend only on its task, on Python's `random`, or on a `seed` argument.";
            self.warn_once(progress, warning);
        }
    }
}
