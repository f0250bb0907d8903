//! The outcome: the typed record, and the same settings as YAML.

use std::path::Path;

use cohort_algo::{Invalid, PRESETS, Preset};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::arguments::Purpose;
use super::kind::{Kind, size_text};
use super::layer::{Entry, Layer, Source};
use super::merge::{Merged, TASK_STAGES};
use super::record::{Lora, Settings};
use super::run_layout::{MARK, MODEL};
use super::schema::{PRESET, SETTINGS, Setting};
use super::{paths, yaml};
use crate::support::error::{Error, Result};

/// The column at which `--dry-run` starts its comments.
const COMMENT_COLUMN: usize = 34;

/// The settings that depend on the machine, and so may differ between ranks and when a run is resumed. The model
/// and the data may move: their content is checked.
const LOCAL: &str = "model from teacher chat_template lora.adapter device devices output threads memory python \
                     data.train data.test warm_start.data workflow.workers workflow.episodes_per_worker \
                     reward_workers";
/// The others that may change when a run is resumed. What `drop_saved` leaves of the prompt is checked with the model.
const FREE_ON_RESUME: &str = "steps epochs reward_timeout reward_concurrency reward_retries workflow.timeout \
                              eval.every save.every save.keep save.rollouts report_to drop_saved";

pub struct Resolved {
    pub settings: Settings,
    merged: Merged,
}

impl Resolved {
    /// Adds to `notes` what the user should know before the command runs.
    pub(super) fn new(layers: &[Layer], purpose: Purpose, notes: &mut Vec<String>) -> Result<Self> {
        let mut merged = Merged::new(layers)?;
        merged.complete(layers, purpose, notes)?;
        let mut tree = Value::Object(Map::new());
        for setting in SETTINGS.iter().filter(|setting| setting.key != PRESET) {
            *setting.key.split('.').fold(&mut tree, |map, name| &mut map[name]) =
                entry(&merged, setting).value;
        }
        let settings = Settings::deserialize(tree).map_err(Error::failure)?;
        let mut resolved = Self { settings, merged };
        resolved.validate()?;
        if purpose.trains() {
            notes.extend(resolved.warnings().iter().map(|warning| format!("warning: {warning}")));
        }
        resolved.recognise_preset();
        Ok(resolved)
    }

    /// `key=value (where it came from)`, for messages.
    fn describe(&self, key: &str) -> String {
        self.merged.entry(key).to_string()
    }

    /// The settings as YAML, with the origin of each in a comment.
    pub fn annotated(&self) -> String {
        self.yaml(|setting, entry| {
            let origin = cohort_tasks::printable(&entry.origin.to_string()).replace('\n', "\\n");
            let width = COMMENT_COLUMN.saturating_sub(line(setting, &entry.value).chars().count());
            format!("{} {:width$}# {origin}", line(setting, &entry.value), "")
        })
    }

    /// The settings as YAML that means the same in any working directory.
    pub fn config_yaml(&self) -> String {
        let here = std::env::current_dir().unwrap_or_default();
        let yaml =
            self.yaml(|setting, entry| line(setting, &paths::anchor(setting.kind, &entry.value, &here)));
        format!("{MARK}\n{yaml}")
    }

    /// What every rank must agree on.
    pub fn common_to_ranks(&self) -> impl Iterator<Item = (&str, String)> {
        let settings = other_than(&[LOCAL]).map(|setting| {
            let code = paths::code_checksums(setting.kind, &entry(&self.merged, setting).value);
            let code = if code.is_empty() { String::new() } else { format!(" (checksum {code:?})") };
            (setting.key.as_str(), format!("{}{code}", self.comparable(setting)))
        });
        settings.chain([("Cohort's version", env!("CARGO_PKG_VERSION").into())])
    }

    /// A setting's value, without the folder that its files lie in.
    fn comparable(&self, setting: &Setting) -> Value {
        let anchored = paths::anchor(setting.kind, &entry(&self.merged, setting).value, Path::new(""));
        paths::unanchored(setting.kind, &anchored)
    }

    /// Refuses settings under which `run` would not go on as it began.
    pub(super) fn check_continues(&self, run: &Self) -> Result<()> {
        let changes: Vec<String> = other_than(&[LOCAL, FREE_ON_RESUME])
            .filter(|setting| self.comparable(setting) != run.comparable(setting))
            .map(|setting| self.change(setting, run))
            .collect();
        if changes.is_empty() {
            return Ok(());
        }
        Err(Error::input(format!(
            "these would alter the run. Take them back, branch off with --from in place of --resume, or start a \
             new run with model={}:\n  {}",
            self.settings.output.join(MODEL).display(),
            changes.join("\n  ")
        )))
    }

    /// What `source` says that `run` did not have.
    pub(super) fn changes_from(&self, run: &Self, source: &Source) -> Vec<String> {
        let given = SETTINGS.iter().filter(|setting| entry(&self.merged, setting).origin.source == *source);
        let differs =
            |setting: &&Setting| entry(&self.merged, setting).value != entry(&run.merged, setting).value;
        given.filter(differs).map(|setting| self.change(setting, run)).collect()
    }

    fn change(&self, setting: &Setting, run: &Self) -> String {
        format!("{}, but the run has {}", entry(&self.merged, setting), entry(&run.merged, setting).text())
    }

    fn yaml(&self, line: impl Fn(&Setting, &Entry) -> String) -> String {
        let section = |setting: &Setting| Some(setting.key.split_once('.')?.0.to_owned());
        let mut lines = Vec::new();
        for settings in SETTINGS.chunk_by(|a, b| section(a) == section(b)) {
            match section(&settings[0]) {
                Some(key) if key == "workflow" && self.settings.workflow.is_single() => {
                    let origin = Source::Rule("no env, roles, agent or tools".into()).into();
                    let single = Entry::new(&key, "single".into(), origin);
                    lines.push(line(&Setting { key, kind: Kind::Text, default: Value::Null }, &single));
                }
                heading => {
                    lines.extend(heading.map(|heading| heading + ":"));
                    lines.extend(settings.iter().map(|setting| line(setting, &entry(&self.merged, setting))));
                }
            }
        }
        lines.join("\n") + "\n"
    }

    fn validate(&self) -> Result<()> {
        let Settings { algorithm, reward, optimizer, sync, .. } = &self.settings;
        let with_origins = |invalid: Invalid, also: &[&str]| {
            let keys = invalid.settings.iter().map(|name| format!("algorithm.{name}"));
            let keys = keys.chain(also.iter().map(|&key| key.to_owned()));
            let origins: String = keys.map(|key| format!("\n  {}", self.describe(&key))).collect();
            Error::input(format!("{invalid}{origins}"))
        };
        algorithm.validate().map_err(|invalid| with_origins(invalid, &[]))?;
        algorithm
            .validate_reward_count(reward.len())
            .map_err(|invalid| with_origins(invalid, &["reward"]))?;
        let Lora { rank, alpha, targets, adapter } = &self.settings.lora;
        if rank.is_none() && adapter.is_none() && (alpha.is_some() || targets.is_some()) {
            let key = if alpha.is_some() { "lora.alpha" } else { "lora.targets" };
            return Err(self
                .merged
                .entry(key)
                .fault("it has no effect without an adapter; add lora.rank=16"));
        }
        if optimizer.warmup > 1.0 && optimizer.warmup.fract() != 0.0 {
            let cause = "it must be a whole number of steps, or a fraction of the run below 1";
            return Err(self.merged.entry("optimizer.warmup").fault(cause));
        }
        if sync.max_staleness > 0 && sync.samples_ahead() {
            let schedule = self.describe(if sync.interval > 1 { "sync.interval" } else { "sync.offset" });
            return Err(self.merged.entry("sync.max_staleness").fault(format!(
                "it always samples with the latest weights, whereas {schedule} asks for earlier ones; keep one of the two"
            )));
        }
        Ok(())
    }

    fn warnings(&self) -> Vec<String> {
        let Settings { algorithm, rollout, .. } = &self.settings;
        let of_preset = self.merged.preset().settings().to_map();
        let in_force = algorithm.to_map();
        let mut unused = algorithm.unused();
        unused.retain(|warning| {
            let entry = self.merged.entry(&format!("algorithm.{}", warning.setting));
            of_preset[warning.setting] != in_force[warning.setting] && entry.origin.source.is_users_own()
        });
        let traps = algorithm.warnings(rollout.group_size).into_iter().chain(unused);
        let mut warnings: Vec<_> = traps.map(|warning| warning.message).collect();
        if let Some(key) = rollout.greedy_by().filter(|_| algorithm.learns_from_rewards()) {
            warnings.push(format!(
                "{} makes all completions of a prompt the same, so a group has nothing to compare.",
                self.describe(key)
            ));
        }
        warnings
    }

    /// Options translated one by one may add up to a preset, whose name then says best what will run.
    fn recognise_preset(&mut self) {
        let stages = |settings: &cohort_algo::Settings| {
            let mut stages = settings.to_map();
            stages.retain(|name, _| !TASK_STAGES.contains(&name.as_str()));
            stages
        };
        let is_translated = self.merged.given("algorithm").any(|entry| entry.origin.written.is_some());
        let matches = |preset: &&Preset| stages(&preset.settings()) == stages(&self.settings.algorithm);
        if let Some(preset) = PRESETS.iter().find(matches).filter(|_| is_translated)
            && !matches(&self.merged.preset())
        {
            self.merged.rename_preset(preset, "what the settings below add up to");
        }
    }
}

fn other_than(lists: &'static [&str]) -> impl Iterator<Item = &'static Setting> {
    SETTINGS
        .iter()
        .filter(|setting| !lists.iter().flat_map(|keys| keys.split(' ')).any(|key| key == setting.key))
}

/// The entry for `setting`, with the options of a map gathered into it.
fn entry(merged: &Merged, setting: &Setting) -> Entry {
    let mut entry = merged.entry(&setting.key);
    if matches!(setting.kind, Kind::Options) {
        for option in merged.given(&setting.key) {
            entry.value[&option.key[setting.key.len() + 1..]] = option.value.clone();
            entry.origin = option.origin.clone();
        }
    }
    entry
}

fn line(setting: &Setting, value: &Value) -> String {
    let text = match (setting.kind, value.as_u64(), value.as_str()) {
        (Kind::Size, Some(bytes), _) => size_text(bytes),
        (Kind::Choice(_), _, Some(word)) => word.to_owned(),
        _ => yaml::inline(value),
    };
    match setting.key.split_once('.') {
        Some((_, name)) => format!("  {name}: {text}"),
        None => format!("{}: {text}", setting.key),
    }
}
