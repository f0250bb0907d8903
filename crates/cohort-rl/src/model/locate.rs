//! From `model` and the `lora` settings to folders on this machine.

use std::path::{Path, PathBuf};

use cohort_engine::{Adapter, AdapterStart};

use crate::hub;
use crate::settings::run_layout::refuse_checkpoint;
use crate::settings::{Lora, Settings};
use crate::support::error::{Error, Result};
use crate::support::random::Stream;

pub struct Located {
    /// Of the model's own weights.
    pub folder: PathBuf,
    pub adapter: Option<Adapter>,
}

/// Downloads what is on the hub. `model` may itself name an adapter.
pub fn locate(settings: &Settings) -> Result<Located> {
    let mut folder = folder_of(&settings.model)?;
    let mut base = portable_name(&settings.model);
    let mut stored = None;
    if hub::is_adapter(&folder) {
        let adapter = Adapter::read(&folder)?;
        base.clone_from(&adapter.base);
        folder = folder_of(&base).map_err(|error| {
            let fix = format!("give model=BASE lora.adapter={}", settings.model);
            Error::input(format!("the adapter's own model cannot be had ({error}); {fix}"))
        })?;
        stored = Some(adapter);
    }
    if let Some(name) = &settings.lora.adapter {
        stored = Some(Adapter::read(&folder_of(name)?)?);
    }
    let adapter = match stored {
        Some(adapter) => Some(agreeing_with(&settings.lora, Adapter { base, ..adapter })?),
        None => settings.lora.rank.map(|rank| fresh_adapter(settings, rank, base)),
    };
    Ok(Located { folder, adapter })
}

/// A Jinja file, or the folder of a model's tokenizer.
pub fn locate_template(name: &str) -> Result<PathBuf> {
    if Path::new(name).exists() { Ok(name.into()) } else { hub::tokenizer_folder(name) }
}

fn folder_of(id_or_folder: &str) -> Result<PathBuf> {
    refuse_checkpoint(Path::new(id_or_folder))?;
    hub::model_folder(id_or_folder)
}

/// A name for the model that means the same in any working directory.
fn portable_name(id_or_folder: &str) -> String {
    let absolute = std::path::absolute(id_or_folder).ok().filter(|path| path.exists());
    absolute.map_or_else(|| id_or_folder.to_owned(), |path| path.display().to_string())
}

fn fresh_adapter(settings: &Settings, rank: usize, base: String) -> Adapter {
    Adapter {
        rank,
        alpha: settings.lora.alpha.unwrap_or(2.0 * rank as f64),
        is_rank_stabilised: false,
        targets: settings.lora.targets(),
        start: AdapterStart::Fresh { seed: Stream::Adapter.key(settings.seed, &[]) },
        base,
        base_checksum: None,
    }
}

/// Refuses settings that describe another adapter than the stored one.
fn agreeing_with(lora: &Lora, adapter: Adapter) -> Result<Adapter> {
    let Adapter { rank, alpha, targets, .. } = &adapter;
    if lora.rank.is_some_and(|given| given != *rank)
        || lora.alpha.is_some_and(|given| given != *alpha)
        || lora.targets.is_some() && lora.targets() != *targets
    {
        return Err(Error::input(format!(
            "the adapter has rank {rank} and alpha {alpha}, on {}; leave out lora.rank, lora.alpha and lora.targets",
            targets.join(", ")
        )));
    }
    Ok(adapter)
}
