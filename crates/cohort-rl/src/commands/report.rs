//! `cohort report`

use std::path::PathBuf;

use crate::run_folder::{REPORT, report};
use crate::support::console::print;
use crate::support::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// Where to write it [default: report.html, in the run's folder if there is only one]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(Args { runs, output }: Args) -> Result<()> {
    let page = report::page(&runs)?;
    let path = output.unwrap_or_else(|| if let [run] = &runs[..] { run.join(REPORT) } else { REPORT.into() });
    if path.exists() && path.extension().is_none_or(|end| end != "html") {
        return Err(Error::input(format!("{} exists and is no page; name an .html file", path.display())));
    }
    std::fs::write(&path, page)
        .map_err(|error| Error::input(format!("cannot write {}: {error}", path.display())))?;
    print(&cohort_tasks::printable(&format!("{}\n", path.display())))
}
