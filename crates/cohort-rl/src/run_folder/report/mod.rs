//! One self-contained page about a run, or comparing several. It reads only what is in their folders.
//!
//! A `digest` of each run goes into the page as JSON, and the scripts in `page/` draw it. A run that is going has
//! its page rewritten by the `upkeep`.

mod changes;
mod digest;
mod excerpt;
mod extremes;
mod groups;
mod metrics;
mod samples;
mod stretches;
mod tail;
mod upkeep;

use std::path::Path;
use std::time::SystemTime;

use serde::Serialize;

use self::digest::{Digest, Run};
pub use self::metrics::figures;
pub use self::upkeep::Upkeep;
use crate::run_folder::log_lengths;
use crate::run_folder::status::{LONGEST_SILENCE, Status};
use crate::support::error::{Error, Result};

/// Of one figure, in all runs of a page together. Beyond that, a point is the mean of several steps.
const MOST_POINTS: usize = 12_000;

const STYLE: &str = concat!(include_str!("uplot/uPlot.min.css"), include_str!("page/style.css"));
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("page/dom.js"),
    include_str!("page/format.js"),
    include_str!("page/names.js"),
    include_str!("page/runs.js"),
    include_str!("page/figures.js"),
    include_str!("page/curves.js"),
    include_str!("page/results.js"),
    include_str!("page/summary.js"),
    include_str!("page/comparison.js"),
    include_str!("page/tooltip.js"),
    include_str!("page/chart.js"),
    include_str!("page/charts.js"),
    include_str!("page/sample.js"),
    include_str!("page/answers.js"),
    include_str!("page/groups.js"),
    include_str!("page/changes.js"),
    include_str!("page/settings.js"),
    include_str!("page/live.js"),
    include_str!("page/main.js"),
);

#[derive(Serialize)]
struct Data<'a> {
    /// In milliseconds since 1970.
    written: u128,
    /// In seconds.
    longest_silence: u64,
    /// Whether the run itself rewrites this page.
    is_kept_up: bool,
    steps_per_point: usize,
    runs: Vec<Run<'a>>,
}

pub fn page(folders: &[impl AsRef<Path>]) -> Result<String> {
    let read = |folder: &Path| {
        let mut digest = Digest::open(folder, folders.len())?;
        digest.read_all(&log_lengths(folder))?;
        Ok(digest)
    };
    let digests = folders.iter().map(|folder| read(folder.as_ref())).collect::<Result<Vec<_>>>()?;
    render(&digests, None)
}

/// Only a run that writes its own page gives its `own_status`.
fn render(digests: &[Digest], own_status: Option<&Status>) -> Result<String> {
    let steps: usize = digests.iter().map(Digest::training_steps).sum();
    let steps_per_point = steps.div_ceil(MOST_POINTS).max(1);
    let status = |digest: &Digest| own_status.cloned().unwrap_or_else(|| digest.find_status());
    let data = Data {
        written: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis(),
        longest_silence: LONGEST_SILENCE.as_secs(),
        is_kept_up: own_status.is_some(),
        steps_per_point,
        runs: digests.iter().map(|digest| digest.run(status(digest), steps_per_point)).collect(),
    };
    // With no `<` in it, no text can end the element that holds it.
    let data = serde_json::to_string(&data).map_err(Error::failure)?.replace('<', "\\u003c");
    Ok(format!(
        include_str!("page/page.html"),
        style = STYLE,
        uplot = include_str!("uplot/uPlot.iife.min.js"),
        script = SCRIPT,
        data = data,
    ))
}
