//! `cohort export`

use std::path::{Path, PathBuf};

use crate::model::Model;
use crate::run_folder::checkpoint::Checkpoint;
use crate::run_folder::replace_folder;
use crate::support::console::{shell_word, tell};
use crate::support::error::{Error, Result};
use crate::support::interrupt;

#[derive(clap::Args)]
pub struct Args {
    /// RUN/checkpoints/step-N, or RUN for its latest
    checkpoint: PathBuf,
    /// A new folder, for the model in Hugging Face layout: safetensors, not GGUF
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
    tell(format!(
        "exported {} to {}, a folder with the model in Hugging Face layout",
        source.display(),
        output.display()
    ));
    warning_of_name(&output).into_iter().for_each(tell);
    Ok(())
}

/// For a name that promises a file.
fn warning_of_name(output: &Path) -> Option<String> {
    let what = format!(
        "warning: despite its name, {} is a folder, with the weights in model.safetensors",
        output.display()
    );
    let folder = shell_word(&Path::new(".").join(output).display().to_string());
    match output.extension()?.to_str()?.to_lowercase().as_str() {
        "gguf" => Some(format!(
            "{what}. Cohort does not write GGUF. llama.cpp's converter makes a GGUF file of that folder:\n  \
             python llama.cpp/convert_hf_to_gguf.py {folder} --outfile {folder}/model.gguf\n\
             docs/guides/shipping.md shows how to get the converter, and how to run the file with Ollama or llama.cpp."
        )),
        "bin" | "ckpt" | "onnx" | "pt" | "pth" | "safetensors" | "tar" | "zip" => {
            Some(format!("{what}. Cohort writes no other format."))
        }
        _ => None,
    }
}
