//! `cohort export`

use std::path::PathBuf;

use crate::model::Model;
use crate::ranks::Team;
use crate::run_folder::{CONFIG, checkpoint, is_cohorts, replace_folder};
use crate::settings;
use crate::settings::DeviceKind;
use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::interrupt;
use crate::train::State;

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
    let (run, source) = if checkpoint::is_checkpoint(&path) {
        if let Some(cause) = checkpoint::damage(&path)? {
            return Err(Error::input(format!("{} is damaged: {cause}", path.display())));
        }
        (path.join("../.."), path)
    } else {
        let none = || Error::input(format!("{} is no checkpoint, and no run that has one", path.display()));
        (path.clone(), checkpoint::latest(&path)?.0.ok_or_else(none)?)
    };
    if !is_cohorts(&run) {
        return Err(Error::input(format!(
            "{} must lie in its run's folder, which has its settings",
            source.display()
        )));
    }
    // The run's config may have been edited, so it tells only where the starting weights lie now.
    let present = settings::of_file(&run.join(CONFIG))?.settings;
    let mut settings = settings::of_file(&checkpoint::recorded_settings(&run))?.settings;
    settings.model = model.unwrap_or(present.model);
    settings.lora.adapter = settings.lora.adapter.and(present.lora.adapter);
    // Nothing is computed, and the GPU that the run had may be busy or elsewhere.
    settings.device = DeviceKind::Cpu;
    let settings = &settings;
    interrupt::listen()?;
    let fingerprint = State::read(&source)?.fingerprint;
    let model = Model::open_as(settings, &Team::alone(), fingerprint.opening())?;
    fingerprint.check_model_is(&model)?;

    let beside = std::path::absolute(&output).map_err(Error::input)?.with_file_name("");
    std::fs::create_dir_all(&beside)
        .map_err(|error| Error::input(format!("cannot make {}: {error}", beside.display())))?;
    replace_folder(&beside, &output, |new| model.export(&source, new))?;
    tell(format!("exported {} to {}", source.display(), output.display()));
    Ok(())
}
