//! `cohort train`

use std::path::PathBuf;

use crate::commands::preview;
use crate::ranks::{Team, launch};
use crate::settings::{Arguments, Purpose};
use crate::support::console::print;
use crate::support::error::Result;
use crate::support::{interrupt, jsonl};
use crate::train;

#[derive(clap::Args)]
pub struct Args {
    /// Print the resolved settings, with where each came from, and load nothing
    #[arg(long, conflicts_with = "preview")]
    dry_run: bool,
    /// Show one rendered prompt, its samples and their rewards, or the trained tokens of examples; train nothing
    #[arg(long)]
    preview: bool,
    /// Print the outcome as one JSON object, in place of the summary
    #[arg(long, conflicts_with_all = ["dry_run", "preview"])]
    json: bool,
    /// Go on with a run from its latest checkpoint; `steps` may be raised
    #[arg(long, value_name = "RUN")]
    resume: Option<PathBuf>,
    /// Start a new run at another's checkpoint, with its optimiser and its place in the data; settings may differ
    #[arg(long, value_name = "CHECKPOINT")]
    from: Option<String>,
    #[command(flatten)]
    settings: Arguments,
}

pub fn run(args: Args, team: &Team) -> Result<()> {
    let arguments = args.from.iter().fold(args.settings, |arguments, from| arguments.with("from", from));
    let resolved = match &args.resume {
        Some(run) => train::resolve_resuming(&arguments, run, Purpose::Train)?,
        None => arguments.resolve(Purpose::Train)?,
    };
    if args.dry_run {
        return print(&resolved.annotated());
    }
    interrupt::listen()?;
    if args.preview {
        return if team.is_leader() { preview::preview(&resolved.settings) } else { Ok(()) };
    }
    let train = |team: &Team| train::train(&resolved, args.resume.is_some(), &[], team);
    let finished = launch::spread(team, &resolved.settings, train)?;
    if args.json && team.is_leader() { jsonl::print(&finished.outcome) } else { print(&finished.summary) }
}
