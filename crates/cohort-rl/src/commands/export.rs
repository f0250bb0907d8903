//! `cohort export`

use std::path::PathBuf;

use crate::model::Model;
use crate::run_folder::checkpoint::Checkpoint;
use crate::run_folder::replace_folder;
use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::interrupt;

#[derive(clap::Args)]
pub struct Args {
    /// RUN/checkpoints/step-N, or RUN for its latest
    checkpoint: PathBuf,
    /// A new folder, for the model in Hugging Face layout
    output: PathBuf,
    /// The model that the run started from, if it has moved
    #[arg(long)]
    model: Option<String>,
}

pub fn run(Args { checkpoint: path, output, model }: Args) -> Result<()> {
    if output.symlink_metadata().is_ok() {
        return Err(Error::input(format!(
            "{} exists, and is never overwritten; name a new folder",
            output.display()
        )));
    }
    let mut checkpoint = Checkpoint::open(&path)?;
    if let Some(model) = model {
        checkpoint.settings.model = model;
    }
    interrupt::listen()?;
    let model = Model::behind(&checkpoint)?;
    let source = checkpoint.path;

    let beside = std::path::absolute(&output).map_err(Error::input)?.with_file_name("");
    std::fs::create_dir_all(&beside)
        .map_err(|error| Error::input(format!("cannot make {}: {error}", beside.display())))?;
    replace_folder(&beside, &output, |new| model.export(&source, new))?;
    tell(format!("exported {} to {}", source.display(), output.display()));
    Ok(())
}
