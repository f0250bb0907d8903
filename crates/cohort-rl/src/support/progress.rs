//! What a person sees on standard error while they wait: a bar in a terminal, plain lines elsewhere.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use indicatif::{FormattedDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::support::console::{is_silent, tell};

/// A handle: its clones show the same bar, and collect the same warnings.
#[derive(Clone)]
pub struct Progress {
    bar: ProgressBar,
    pace: Rc<RefCell<Pace>>,
    warnings: Rc<RefCell<Warnings>>,
}

#[derive(Default)]
struct Pace {
    /// Spent since the bar was at `start`.
    seconds: f64,
    start: usize,
}

#[derive(Default)]
struct Warnings {
    untaken: Vec<String>,
    /// Ranks that meet the same trouble give one warning.
    given: HashSet<String>,
}

impl Progress {
    /// Shows only the current activity.
    pub fn new() -> Self {
        let bar = if is_silent() { ProgressBar::hidden() } else { ProgressBar::no_length() };
        let bar = bar.with_style(style("{wide_msg}")).with_finish(ProgressFinish::AndClear);
        Self { bar, pace: Rc::default(), warnings: Rc::default() }
    }

    /// Adds a bar of `length` above the activity.
    pub fn begin(&self, length: usize, done: usize) {
        self.pace.borrow_mut().start = done;
        self.bar.set_position(done as u64);
        self.bar.set_style(style("[{bar:16}] {prefix}\n{wide_msg}").progress_chars("=> "));
        self.bar.set_length(length as u64);
    }

    pub fn activity(&self, activity: String) {
        self.bar.set_message(activity);
    }

    /// Moves the bar on to `done`, which took `seconds` more.
    pub fn advance(&self, done: usize, seconds: f64, status: &str) {
        let mut pace = self.pace.borrow_mut();
        pace.seconds += seconds;
        let to_do = self.bar.length().unwrap_or(0).saturating_sub(done as u64);
        let left =
            Duration::try_from_secs_f64(pace.seconds * to_do as f64 / done.saturating_sub(pace.start) as f64);
        let line = format!("{status}, {} left", FormattedDuration(left.unwrap_or_default()));
        self.log(&line);
        self.bar.set_prefix(line);
        self.bar.set_position(done as u64);
    }

    /// Prints a line where there is no bar to show that work goes on.
    pub fn log(&self, line: impl Display) {
        if self.bar.is_hidden() {
            tell(line);
        }
    }

    /// Prints a line that stays.
    pub fn say(&self, line: impl Display) {
        self.bar.suspend(|| tell(line));
    }

    pub fn warn(&self, warning: impl Display) {
        let mut warnings = self.warnings.borrow_mut();
        if warnings.given.insert(warning.to_string()) {
            self.say(format!("warning: {warning}"));
            warnings.untaken.push(warning.to_string());
        }
    }

    /// Those since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.borrow_mut().untaken)
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are constants")
}
