//! Finding a run's checkpoints, and the settings that they were trained with. docs/checkpoints.md describes the format.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::manifest::{damage, has_whole};
use super::{CHECKPOINTS, CONFIG, Saved, is_run};
use crate::settings::{Settings, of_file};
use crate::support::console::tell;
use crate::support::error::{Error, Result};

pub const PREFIX: &str = "step-";
/// Its copy of the run's [`CONFIG`].
pub const SETTINGS: &str = "settings.yaml";
/// Where the run stood.
pub const STATE: &str = "state.json";

/// One whose files are as they were written.
pub struct Checkpoint {
    pub path: PathBuf,
    /// Those that it was trained with, but with the starting model where that lies now.
    pub settings: Settings,
}

impl Checkpoint {
    /// `path` is a checkpoint, or a run for its latest.
    pub fn open(path: &Path) -> Result<Self> {
        let none = || {
            let cause = if !path.exists() {
                "does not exist"
            } else if path.join("config.json").is_file() {
                "is a model in Hugging Face layout already, and needs no export"
            } else {
                "is not a checkpoint, and holds none"
            };
            Error::input(format!(
                "{} {cause}. Name a checkpoint as RUN/checkpoints/step-N, or a run's folder for its latest",
                path.display()
            ))
        };
        let path = match Saved::at(path) {
            Some(Saved::Checkpoint(_)) => checked(path)?,
            _ => latest(path)?.0.ok_or_else(none)?,
        };
        let recorded = match run_of(&path) {
            Some(run) if !has_whole(&path, SETTINGS) => recorded_settings(&run),
            _ => path.join(SETTINGS),
        };
        // The run's config may have been edited, so it tells only where things lie.
        let present = of_file(&present_settings(&path)?)?.settings;
        let mut settings = of_file(&recorded)?.settings;
        settings.model = present.model;
        settings.lora.adapter = settings.lora.adapter.and(present.lora.adapter);
        settings.chat_template = settings.chat_template.and(present.chat_template);
        Ok(Self { path, settings })
    }
}

/// Its [`STATE`], or the part of that which `T` names.
pub fn read_state<T: DeserializeOwned>(checkpoint: &Path) -> Result<T> {
    let path = checkpoint.join(STATE);
    let state = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    state.map_err(|error| Error::input(format!("cannot read {}: {error}", path.display())))
}

fn checked(path: &Path) -> Result<PathBuf> {
    if let Some(run) = run_of(path).filter(|_| !path.exists()) {
        let kept = Vec::from_iter(by_step(&run).into_keys().map(|step| format!("{PREFIX}{step}")));
        return Err(Error::input(format!(
            "there is no checkpoint {}: a run keeps only its latest `save.keep`, and this one has {}. Name a copy \
             or an export of it, or start a new run from one that is there",
            path.display(),
            if kept.is_empty() { "none".to_owned() } else { kept.join(", ") }
        )));
    }
    let Some(cause) = damage(path)? else { return Ok(path.to_owned()) };
    Err(Error::input(format!(
        "{} is damaged: {cause}. Restore it from a copy, or name another",
        path.display()
    )))
}

/// The run among whose checkpoints `path` lies, or lay.
pub fn run_of(path: &Path) -> Option<PathBuf> {
    let around = |path: &Path| {
        let run = path.parent().filter(|folder| folder.ends_with(CHECKPOINTS))?.parent()?;
        is_run(run).then(|| run.to_owned())
    };
    around(path).or_else(|| around(&path.canonicalize().ok()?))
}

pub(super) fn present_settings(checkpoint: &Path) -> Result<PathBuf> {
    let file = run_of(checkpoint).map_or_else(|| checkpoint.join(SETTINGS), |run| run.join(CONFIG));
    if file.is_file() {
        return Ok(file);
    }
    Err(Error::input(format!(
        "{} has no {SETTINGS}, so it must lie in its run's folder, which has its settings; move it back to \
         RUN/{CHECKPOINTS}",
        checkpoint.display()
    )))
}

/// The step of the latest checkpoint, whose files are not read.
pub fn latest_step(run: &Path) -> Option<usize> {
    by_step(run).into_keys().next_back()
}

/// The latest checkpoint from before `step`, whose files are not read.
pub fn latest_before(run: &Path, step: usize) -> Option<PathBuf> {
    by_step(run).range(..step).next_back().map(|(_, path)| path.clone())
}

/// The run's `config.yaml` as Cohort last wrote it, if a checkpoint has a whole copy, or else as it is now. The first
/// release made no copies.
pub fn recorded_settings(run: &Path) -> PathBuf {
    let with_copy = latest_first(run).find(|checkpoint| has_whole(checkpoint, SETTINGS));
    with_copy.map_or_else(|| run.join(CONFIG), |checkpoint| checkpoint.join(SETTINGS))
}

/// The latest checkpoint that is whole, and the damaged ones after it.
pub fn latest(run: &Path) -> Result<(Option<PathBuf>, Vec<PathBuf>)> {
    let mut damaged = Vec::new();
    for path in latest_first(run) {
        match damage(&path)? {
            None => return Ok((Some(path), damaged)),
            Some(cause) => tell(format!("warning: {} is damaged, and is given up: {cause}", path.display())),
        }
        damaged.push(path);
    }
    if damaged.is_empty() {
        return Ok((None, damaged));
    }
    Err(Error::input(format!(
        "every checkpoint in {} is damaged; restore one from a copy, or remove that folder to start again",
        run.join(CHECKPOINTS).display()
    )))
}

pub fn latest_first(run: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    by_step(run).into_values().rev()
}

fn by_step(run: &Path) -> BTreeMap<usize, PathBuf> {
    let entries = run.join(CHECKPOINTS).read_dir().into_iter().flatten().flatten();
    let step = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?, entry.path()))
    };
    entries.filter_map(step).collect()
}
