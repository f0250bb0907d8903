//! From `model`, `init` and the `lora` settings to files on this machine.

use std::path::{Path, PathBuf};

use cohort_engine::{Adapter, ModelConfig};
use cohort_tasks::TokenizerFiles;

use super::adapter::{self, StoredAdapter};
use super::checkpoint::CheckpointModel;
use crate::hub;
use crate::ranks::Team;
use crate::settings::run_layout::{
    self, ADAPTER, MODEL, Saved, checkpoint, current, is_cohorts, run_that_saved,
};
use crate::settings::{self, Init, Settings};
use crate::support::error::{Error, Result};
use crate::support::random::Stream;

pub struct Located {
    /// Of the model's own weights.
    pub folder: PathBuf,
    pub config: ModelConfig,
    pub files: TokenizerFiles,
    /// Which weights the names stand for, where that is not plain.
    pub provenance: Vec<String>,
}

/// What a model is looked for. By default, to be loaded.
#[derive(Default)]
pub struct Lookup {
    /// Whether only its config and tokenizer will be used.
    pub is_description_enough: bool,
    /// The checkpoints that have led to it, each of a run that started from the next.
    pub through: Vec<PathBuf>,
}

/// What a name turns out to stand for.
enum Found {
    Model(Box<Base>),
    Adapter(StoredAdapter),
}

/// A model before any adapter is put on it.
struct Base {
    located: Located,
    /// For an adapter to record. It means the same in any working directory.
    name: String,
}

impl Found {
    fn model(located: Located, id_or_folder: &Path) -> Self {
        let absolute = std::path::absolute(id_or_folder).ok().filter(|path| path.exists());
        let name = absolute.as_deref().unwrap_or(id_or_folder).display().to_string();
        Self::Model(Box::new(Base { located, name }))
    }
}

/// Downloads what is on the hub. `model` may also name an adapter, a run or a checkpoint.
pub fn locate(settings: &Settings, lookup: &Lookup) -> Result<Located> {
    if settings.init == Init::Random {
        return with_random_weights(settings);
    }
    let lora = &settings.lora;
    check_before_download(settings)?;
    // Quantising a merged model would round most of its adapter away.
    let is_adapter_wanted = adapter::is_wanted(lora) || is_quantized(settings, false);
    let mut stored = None;
    let Base { mut located, name: base } = match find(&settings.model, is_adapter_wanted, lookup)? {
        Found::Model(base) => *base,
        Found::Adapter(own) => base_of(&stored.insert(own).adapter, settings, lookup)?,
    };
    match &lora.adapter {
        Some(name) if stored.is_none() || !means_models_own(name, &settings.model) => {
            let named = adapter_named(name, lookup)?;
            let replaced = stored.and_then(|own| own.provenance);
            located.provenance.extend(replaced.map(|_| "the model under its adapter".to_owned()));
            located.provenance.extend(named.provenance.iter().map(|which| format!("from {name}, {which}")));
            stored = Some(named);
        }
        _ => located.provenance.extend(stored.iter().flat_map(|own| own.provenance.clone())),
    }
    located.config.adapter = match stored {
        Some(stored) => {
            stored.check_agrees_with(lora)?;
            adapter::check_targets(&stored.adapter.targets, "the adapter is on", &located.config)?;
            located.files = located.files.under_adapter(stored.tokenizer.folder())?;
            Some(Adapter { base, ..stored.adapter })
        }
        None => adapter::fresh(settings, base, &located.config),
    };
    fit_to_settings(&mut located.config, settings)?;
    Ok(located)
}

/// Where all weights learn from a teacher, `quantize` is for the teacher alone.
fn is_quantized(settings: &Settings, has_adapter: bool) -> bool {
    let has_teacher = settings.teacher.is_some() && settings.algorithm.needs_teacher();
    settings.quantize.is_some() && (has_adapter || !has_teacher)
}

/// Refuses settings that ask for what the model lacks.
fn fit_to_settings(config: &mut ModelConfig, settings: &Settings) -> Result<()> {
    adapter::check_targets(
        settings.lora.targets.as_deref().unwrap_or_default(),
        "lora.targets (PEFT's target_modules) names",
        config,
    )?;
    if is_quantized(settings, config.adapter.is_some()) {
        config.quantize();
    }
    if settings.long_rope && !config.lengthen_rope()? {
        return Err(Error::input(
            "long_rope=true is for a model with LongRoPE, which this one lacks; leave it out",
        ));
    }
    Ok(())
}

/// Whatever keeps the model's config from being read is reported later, where it is known what the name stands for.
fn check_before_download(settings: &Settings) -> Result<()> {
    let asks_of_model = settings.long_rope || settings.lora.targets.is_some();
    let folder = asks_of_model.then(|| hub::description_folder(&settings.model).ok()).flatten();
    let config = folder.and_then(|folder| ModelConfig::read(&folder).ok());
    config.map_or(Ok(()), |mut config| fit_to_settings(&mut config, settings))
}

/// `template` is a Jinja file, a model, or the template's own text.
pub fn with_template(files: TokenizerFiles, template: &str, team: &Team) -> Result<TokenizerFiles> {
    if ["{%", "{{"].iter().any(|tag| template.contains(tag)) {
        return Ok(files.with_template(template));
    }
    let is_local = Path::new(template).exists() || template.ends_with(".jinja");
    let locate = || if is_local { Ok(template.into()) } else { hub::tokenizer_folder(template) };
    Ok(files.with_template_of(&team.leader_first("the template's download", locate)?)?)
}

fn with_random_weights(settings: &Settings) -> Result<Located> {
    let name = &settings.model;
    if Saved::at(name).is_some() || run_that_saved(Path::new(name)).is_some_and(is_cohorts) {
        return Err(Error::input(format!(
            "init=random would discard the trained weights of {name}. Add init=pretrained to start from them, or \
             name the model that its run started from"
        )));
    }
    let folder = hub::description_folder(name)?;
    if adapter::is_wanted(&settings.lora) || hub::is_adapter(&folder) {
        return Err(Error::input(
            "init=random has no weights for an adapter to adapt. Name a model and add lora=null to train all its \
             weights, or add init=pretrained",
        ));
    }
    let mut config = ModelConfig::read_for_random_weights(&folder, Stream::Weights.key(settings.seed, &[]))?;
    fit_to_settings(&mut config, settings)?;
    Ok(Located {
        config,
        files: TokenizerFiles::read(&folder)?,
        provenance: vec![format!("random weights, from seed {}", settings.seed)],
        folder,
    })
}

/// A run that trained an adapter gives that if one `is_adapter_wanted`, and otherwise the merged model.
fn find(name: &str, is_adapter_wanted: bool, lookup: &Lookup) -> Result<Found> {
    match Saved::at(name) {
        None => {
            let fetch =
                if lookup.is_description_enough { hub::description_folder } else { hub::model_folder };
            let folder = fetch(name)?;
            if hub::is_adapter(&folder) {
                return StoredAdapter::read(folder).map(Found::Adapter);
            }
            Ok(Found::model(model_in(folder, lookup)?, name.as_ref()))
        }
        Some(Saved::Run(run)) => find_in_run(run, is_adapter_wanted, lookup),
        Some(Saved::Checkpoint(path)) => match checkpoint::run_of(path) {
            // But for its saved settings, a run's description is the same at every step. So it outlives the checkpoint.
            Some(run) if lookup.is_description_enough => find_in_run(&run, is_adapter_wanted, lookup),
            _ => find_in_checkpoint(path, is_adapter_wanted, lookup),
        },
    }
}

/// The latest weights that it has saved.
fn find_in_run(run: &Path, is_adapter_wanted: bool, lookup: &Lookup) -> Result<Found> {
    let when =
        run_layout::steps_of_model(run).map_or_else(String::new, |steps| format!(", after step {steps}"));
    let adapter = current(run, ADAPTER);
    if let Some(folder) = adapter.clone().filter(|_| is_adapter_wanted) {
        let provenance = Some(format!("its {ADAPTER}/{when}"));
        return Ok(Found::Adapter(StoredAdapter { provenance, ..StoredAdapter::read(folder)? }));
    }
    if let Some(folder) = current(run, MODEL) {
        let merged = if adapter.is_some() { ", with its adapter merged" } else { "" };
        let provenance = vec![format!("its {MODEL}/{when}{merged}")];
        return Ok(Found::model(Located { provenance, ..model_in(folder.clone(), lookup)? }, &folder));
    }
    checkpoint::latest_step(run).ok_or_else(|| run_layout::nothing_saved(run))?;
    find_in_checkpoint(run, is_adapter_wanted, lookup)
}

fn find_in_checkpoint(path: &Path, is_adapter_wanted: bool, lookup: &Lookup) -> Result<Found> {
    let checkpoint = CheckpointModel::open(path, lookup)?;
    if is_adapter_wanted && let Some(adapter) = checkpoint.as_adapter()? {
        return Ok(Found::Adapter(adapter));
    }
    Ok(Found::model(checkpoint.as_model()?, path))
}

fn model_in(folder: PathBuf, lookup: &Lookup) -> Result<Located> {
    let read = if lookup.is_description_enough { ModelConfig::read } else { ModelConfig::read_with_weights };
    Ok(Located {
        config: read(&folder)?,
        files: TokenizerFiles::read(&folder)?,
        provenance: Vec::new(),
        folder,
    })
}

fn base_of(adapter: &Adapter, settings: &Settings, lookup: &Lookup) -> Result<Base> {
    let folder = hub::model_folder(&adapter.base).map_err(|error| {
        let fix = format!("give model=BASE lora.adapter={}", settings.model);
        Error::input(format!("the adapter's own model cannot be had ({error}); {fix}"))
    })?;
    Ok(Base { located: model_in(folder, lookup)?, name: adapter.base.clone() })
}

fn adapter_named(name: &str, lookup: &Lookup) -> Result<StoredAdapter> {
    if Saved::at(name).is_none() {
        return StoredAdapter::read(hub::model_folder(name)?);
    }
    match find(name, true, lookup)? {
        Found::Adapter(adapter) => Ok(adapter),
        Found::Model(_) => Err(Error::input(format!(
            "lora.adapter={name} has no adapter, since its run trained all weights; give it as model={name}"
        ))),
    }
}

/// Whether `lora.adapter` names the same run as `model`, or only repeats what that run began with, as its
/// `config.yaml` does. That must not replace what the run has made of it.
fn means_models_own(adapter: &str, model: &str) -> bool {
    let place = |name: &str| Path::new(name).canonicalize().unwrap_or_else(|_| name.into());
    let began_with = || {
        let written = settings::as_written(&Saved::at(model)?.config().ok()?).ok()?;
        written.get("lora.adapter")?.as_str().map(place)
    };
    place(adapter) == place(model) || Some(place(adapter)) == began_with()
}
