//! Layers into one value for each setting: later wins.

use std::collections::BTreeMap;

use cohort_algo::Preset;
use serde_json::Value;

use super::kind::Kind;
use super::layer::{Entry, Layer, Source};
use super::paths;
use super::schema::{self, PRESET};
use crate::support::error::{Error, Result};

/// The pipeline's settings that belong to the task rather than to a preset, and so outlast naming one.
pub(super) const TASK_STAGES: [&str; 12] = [
    "reward_weights",
    "overlong_max",
    "overlong_window",
    "invalid_penalty",
    "reward_bias",
    "reward_scale",
    "reward_clip",
    "kl_reward_coef",
    "mask_truncated",
    "kl_coef",
    "entropy_coef",
    "teacher_coef",
];

const WORKFLOWS: &[&str] = &["workflow.env", "workflow.roles", "workflow.agent", "workflow.tools"];
/// Giving one of a set unsets the others.
const ALTERNATIVES: [&[&str]; 3] = [&["steps", "epochs"], &["data.test", "data.holdout"], WORKFLOWS];

/// The checked entries that stand after all layers, each with the index of its layer.
#[derive(Default)]
pub struct Merged {
    entries: BTreeMap<String, (usize, Entry)>,
}

impl Merged {
    pub fn new(layers: &[Layer]) -> Result<Self> {
        let mut merged = Self::default();
        for (index, layer) in layers.iter().enumerate() {
            let entries = layer.entries.iter().map(check).collect::<Result<Vec<_>>>()?;
            check_spellings_agree(&entries)?;
            check_one_workflow(&entries)?;
            entries.into_iter().for_each(|entry| merged.apply(index, entry));
        }
        Ok(merged)
    }

    /// The entry that gives `key`, or else its default.
    pub fn entry(&self, key: &str) -> Entry {
        if let Some((_, entry)) = self.entries.get(key) {
            return entry.clone();
        }
        let preset = self.preset();
        if let Some(value) = key.strip_prefix("algorithm.").and_then(|name| preset.overrides().remove(name)) {
            return Entry::new(key, value, Source::Rule(format!("preset {}", preset.name)).into());
        }
        let default = schema::find(key).map_or(Value::Null, |setting| setting.default.clone());
        Entry::new(key, default, Source::Default.into())
    }

    pub fn value(&self, key: &str) -> Value {
        self.entry(key).value
    }

    /// The index of the layer that gave `key`.
    pub fn layer(&self, key: &str) -> Option<usize> {
        self.entries.get(key).map(|&(layer, _)| layer)
    }

    pub(super) fn preset(&self) -> &'static Preset {
        let name = self.entries.get(PRESET).and_then(|(_, entry)| entry.value.as_str());
        name.and_then(|name| Preset::named(name).ok()).unwrap_or(&cohort_algo::PRESETS[0])
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().map(|(_, entry)| entry)
    }

    /// The entries that were given inside `section`.
    pub(super) fn given<'a>(&'a self, section: &'a str) -> impl Iterator<Item = &'a Entry> {
        self.entries().filter(move |entry| schema::is_inside(&entry.key, section))
    }

    /// Sets a value that follows from other settings.
    pub(super) fn derive(&mut self, key: &str, value: Value, reason: impl ToString) {
        self.insert(usize::MAX, Entry::new(key, value, Source::Rule(reason.to_string()).into()));
    }

    /// Names another preset, and keeps every setting of the pipeline as it is.
    pub(super) fn rename_preset(&mut self, preset: &Preset, reason: &str) {
        for name in self.preset().overrides().keys() {
            self.insert(usize::MAX, self.entry(&format!("algorithm.{name}")));
        }
        self.derive(PRESET, preset.name.into(), reason);
    }

    fn insert(&mut self, layer: usize, entry: Entry) {
        self.entries.insert(entry.key.clone(), (layer, entry));
    }

    fn apply(&mut self, layer: usize, entry: Entry) {
        let is_null = entry.value.is_null();
        if entry.key == PRESET {
            self.reset_pipeline(layer, &entry);
        }
        let others = ALTERNATIVES.into_iter().filter(|set| set.contains(&entry.key.as_str())).flatten();
        for other in others.filter(|&&key| key != entry.key && (!is_null || entry.key == "data.test")) {
            let reason = Source::Rule(format!("replaced by {}", entry.key));
            self.insert(layer, Entry::new(other, Value::Null, reason.into()));
        }
        if is_null && entry.key == "data.test" {
            self.entries.remove("save.best");
        }
        if is_null && !schema::find(&entry.key).is_some_and(|setting| setting.default.is_null()) {
            self.entries.retain(|key, _| !schema::is_inside(key, &entry.key));
        } else {
            self.insert(layer, entry);
        }
    }

    fn reset_pipeline(&mut self, layer: usize, preset: &Entry) {
        let of_old_preset = self.preset().settings().to_map();
        let is_supervised = Preset::named(&preset.text()).is_ok_and(|new| new.settings().is_supervised());
        self.entries.retain(|key, (given_in, entry)| {
            let Some(name) = key.strip_prefix("algorithm.") else { return true };
            // In the trainer that they are written for, options do not reset each other.
            let both_translated = preset.origin.written.is_some() && entry.origin.written.is_some();
            // A run's config.yaml also lists the values that only came with its preset.
            let is_of_task = TASK_STAGES.contains(&name) && of_old_preset[name] != entry.value;
            // The penalties that a recipe has for RL would change the loss of examples.
            let is_of_task = is_of_task && (!is_supervised || name == "reward_weights");
            *given_in == layer || both_translated || is_of_task
        });
    }
}

/// `entry` with its value checked and in its one spelling.
fn check(entry: &Entry) -> Result<Entry> {
    let kind = schema::kind(&entry.key).ok_or_else(|| schema::unknown_setting(entry, std::iter::empty()))?;
    if entry.value.is_null() {
        return Ok(entry.clone());
    }
    if entry.key == "workflow" {
        return Err(entry.fault(
            "it must be single, or a map with env, roles, agent or tools, such as workflow.env=alfworld",
        ));
    }
    if let Kind::Section(fields @ [first, ..]) = kind {
        let section = &entry.key;
        let names = Vec::from_iter(fields.iter().map(|field| field.name)).join(", ");
        return Err(entry.fault(format!(
            "{section} is a section, and takes no value itself. Set one of its settings, as in {section}.{}=VALUE. \
             It has: {names}",
            first.name
        )));
    }
    let mut value = paths::expand_home(kind, kind.check(entry).map_err(|cause| entry.fault(cause))?);
    if let Some(folder) = entry.origin.source.folder() {
        value = paths::anchor(kind, &value, folder);
    }
    if entry.key == PRESET {
        Preset::named(&entry.text()).map_err(|error| entry.fault(error))?;
    }
    Ok(Entry { value, typed: None, ..entry.clone() })
}

/// Within a layer a key may be repeated, but not contradicted under another name.
fn check_spellings_agree(entries: &[Entry]) -> Result<()> {
    for translated in entries.iter().filter(|entry| entry.origin.written.is_some()) {
        let last = entries.iter().rfind(|entry| entry.key == translated.key).unwrap_or(translated);
        if last.value != translated.value {
            return Err(Error::input(format!("{translated} disagrees with {last}; give only one of them")));
        }
    }
    Ok(())
}

fn check_one_workflow(entries: &[Entry]) -> Result<()> {
    let mut named =
        entries.iter().filter(|entry| WORKFLOWS.contains(&entry.key.as_str()) && !entry.value.is_null());
    let Some(first) = named.next() else { return Ok(()) };
    named.find(|other| other.key != first.key).map_or(Ok(()), |other| {
        Err(Error::input(format!("{first} and {other} are two workflows; give only one of them")))
    })
}
