//! The settings that one recipe, file or command line gives, and where each came from.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::kind::Kind;
use super::recipes::Recipe;
use super::{dialects, doubts, schema, yaml};
use crate::support::console::tell;
use crate::support::error::{Error, Result};

const FILE_LIMIT_MB: u64 = 1;
const EXTENDS_LIMIT: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Default,
    Recipe(&'static str),
    File(PathBuf),
    CommandLine,
    /// Nobody wrote the value: it follows from something else, which this names.
    Rule(String),
}

#[derive(Clone, Debug)]
pub struct Origin {
    pub source: Source,
    /// What was written, if the entry is a translation of it.
    pub written: Option<String>,
}

/// One dotted key and its value.
#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    pub value: Value,
    /// The value as it stood on the command line, which text settings take instead.
    pub typed: Option<String>,
    /// What earlier versions of Cohort made of the same words, if that was another value.
    pub formerly: Option<Value>,
    pub origin: Origin,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub source: Source,
    pub entries: Vec<Entry>,
}

impl Entry {
    pub fn new(key: &str, value: Value, origin: Origin) -> Self {
        Self { key: key.to_owned(), value, typed: None, formerly: None, origin }
    }

    /// The entry for `key=text`.
    pub fn typed(key: &str, text: &str, origin: Origin) -> Self {
        Self { typed: Some(text.to_owned()), ..Self::new(key, yaml::parse_typed(text), origin) }
    }

    /// The value as a person would type it.
    pub fn text(&self) -> String {
        let plain = || self.value.as_str().map_or_else(|| yaml::inline(&self.value), str::to_owned);
        self.typed.clone().unwrap_or_else(plain)
    }

    /// `key=value`, shortened to fit in a message.
    pub fn assignment(&self) -> String {
        let mut text = format!("{}={}", self.key, self.text());
        if let Some((end, _)) = text.char_indices().nth(160) {
            text.replace_range(end.., "...");
        }
        text
    }

    /// An input error about this entry.
    pub fn fault(&self, cause: impl fmt::Display) -> Error {
        Error::input(format!("{self}: {cause}"))
    }

    /// The entry for `name` in this map. In `{name:value}`, YAML sees no colon, and one name without a value.
    fn member(&self, name: &str, value: Value) -> Self {
        let key = |name| format!("{}.{name}", self.key);
        let Some((name, text)) = name.split_once([':', '=']).filter(|_| value.is_null()) else {
            return Self::new(&key(name), value, self.origin.clone());
        };
        let member = Self::typed(&key(name), text, self.origin.clone());
        let is_free = matches!(schema::kind(&member.key), Some(Kind::Any));
        Self { formerly: is_free.then_some(Value::Null), ..member }
    }

    /// Makes `yes`, `no`, `on` or `off` the `switch` that it stands for, unless the setting takes text.
    fn with_switch(self, switch: Option<bool>) -> Self {
        // `y` and `n` are likelier to be names.
        let word = self.value.as_str().filter(|word| word.len() > 1).map(str::to_owned);
        let (Some(word), Some(switch)) = (word, switch) else { return self };
        match schema::kind(&self.key) {
            Some(Kind::Any) => {
                Self { value: switch.into(), formerly: self.formerly.clone().or(Some(word.into())), ..self }
            }
            // Another trainer's option may yet turn out to be text.
            None | Some(Kind::Switch | Kind::Stage) => {
                Self { value: switch.into(), typed: Some(word), ..self }
            }
            Some(Kind::Choice(words)) if words.contains(&"true") => {
                Self::new(&self.key, switch.into(), self.origin)
            }
            Some(_) => self,
        }
    }
}

impl Layer {
    pub fn new(source: Source) -> Self {
        Self { source, entries: Vec::new() }
    }

    /// The layers of a built-in recipe or a file: those it extends, then its own.
    pub fn recipe(name: &str) -> Result<Vec<Self>> {
        Self::load(locate(name, Path::new(""))?, tell)
    }

    pub(super) fn file(path: &Path) -> Result<Vec<Self>> {
        Self::load(Source::File(path.to_owned()), tell)
    }

    /// The file that a run keeps its settings in. What is doubtful there was said when the run began.
    pub(super) fn stored(path: &Path) -> Result<Vec<Self>> {
        Self::load(Source::File(path.to_owned()), drop)
    }

    /// Adds `key=text` from a command line, or a bare `--key`.
    pub(super) fn assign(&mut self, key: &str, text: Option<&str>) {
        // Hydra marks a new key with `+`, and argparse takes a hyphen for an underscore.
        let key = key.trim().trim_start_matches('+').replace('-', "_");
        let origin = self.source.clone().into();
        let entry = match text {
            Some(text) => Entry::typed(&key, text, origin),
            None => Entry::new(&key, true.into(), origin),
        };
        let text = text.unwrap_or_default();
        if schema::kind(&key).is_some_and(Kind::is_text) || dialects::takes_text(&key) {
            self.warn(doubts::in_text(&key, text));
            self.entries.push(entry);
            return;
        }
        if entry.value != text {
            self.warn(doubts::in_document(text).into_iter().map(|(_, doubt)| doubt));
        } else if text.starts_with(['[', '{']) && schema::is_setting(&key) {
            self.warn(
                yaml::parse(text)
                    .err()
                    .map(|cause| format!("{key} is taken as text, since as YAML: {cause}")),
            );
        }
        let count = self.entries.len();
        self.add(entry, &yaml::parse_with_switches(text));
        self.warn(self.entries[count..].iter().filter_map(doubts::in_option));
    }

    fn warn(&self, doubts: impl IntoIterator<Item = String>) {
        doubts.into_iter().for_each(|doubt| tell(self.warning(&doubt)));
    }

    fn warning(&self, doubt: &str) -> String {
        format!("warning: {}: {doubt}", self.source)
    }

    /// Adds an entry, or one for each leaf of a map. `switches` is its value as [`yaml::parse_with_switches`] has it.
    pub(super) fn add(&mut self, entry: Entry, switches: &Value) {
        let entry = entry.with_switch(switches.as_bool());
        let kind = schema::kind(&entry.key);
        let is_whole = matches!(kind, Some(Kind::Reward | Kind::Rewards | Kind::Roles | Kind::Any));
        match &entry.value {
            Value::Object(map) if map.is_empty() && dialects::counts_when_empty(&entry.key) => {
                self.entries.push(entry)
            }
            Value::Object(map) if !is_whole => {
                for (name, value) in map {
                    let member = entry.member(name, value.clone());
                    let switches =
                        member.typed.as_deref().map_or(switches[name].clone(), yaml::parse_with_switches);
                    self.add(member, &switches);
                }
            }
            _ if entry.key == "workflow" && entry.text().eq_ignore_ascii_case("single") => {
                self.entries.push(Entry::new(&entry.key, Value::Null, entry.origin))
            }
            _ if entry.key == "algorithm" => self.entries.push(Entry { key: schema::PRESET.into(), ..entry }),
            _ => self.entries.push(entry),
        }
    }

    fn load(mut source: Source, warn: fn(String)) -> Result<Vec<Self>> {
        let mut layers = Vec::new();
        loop {
            let (layer, extends) = Self::read(source, warn)?;
            let folder = layer.source.folder().unwrap_or(Path::new("")).to_owned();
            layers.insert(0, layer);
            let Some(extends) = extends else { return Ok(layers) };
            if layers.len() > EXTENDS_LIMIT {
                return Err(extends.fault(format!(
                    "the files extend each other in a circle, or more than {EXTENDS_LIMIT} deep"
                )));
            }
            source = locate(&extends.text(), &folder).map_err(|error| extends.fault(error))?;
        }
    }

    /// One document, and its `extends`.
    fn read(source: Source, warn: fn(String)) -> Result<(Self, Option<Entry>)> {
        let fault = |cause: String| Error::input(format!("cannot read {source}: {cause}"));
        let text = match &source {
            Source::File(path) => read_text(path).map_err(fault)?,
            Source::Recipe(name) => Recipe::named(name)?.yaml.to_owned(),
            _ => String::new(),
        };
        let document = yaml::parse(&text).map_err(|cause| {
            cause + "\nOne common cause: text that has `: ` or a backslash in it, or begins with a sign such as \
                     `{` or `!`, needs single quotes"
        });
        let map = match document.map_err(fault)? {
            Value::Object(map) => map,
            Value::Null => Default::default(),
            _ => return Err(fault("a settings file has one `key: value` on each line".into())),
        };
        let switches = yaml::parse_with_switches(&text);
        let mut layer = Self::new(source.clone());
        let mut extends = None;
        for (key, value) in map {
            let entry = Entry::new(&key, value, source.clone().into());
            if key == "extends" { extends = Some(entry) } else { layer.add(entry, &switches[&key]) }
        }
        if let Source::Recipe(name) = source {
            layer
                .entries
                .iter_mut()
                .for_each(|entry| entry.formerly = Recipe::former_value(name, &entry.key));
        }
        for (line, doubt) in doubts::in_document(text.trim_start_matches('\u{feff}')) {
            warn(layer.warning(&format!("line {line}: {doubt}")));
        }
        for doubt in layer.entries.iter().filter_map(doubts::in_option) {
            warn(layer.warning(&doubt));
        }
        let mut seen = HashMap::new();
        for entry in &layer.entries {
            if let Some(twin) = seen.insert(&entry.key, entry).filter(|twin| twin.value != entry.value) {
                return Err(entry.fault(format!("the same file also says {}; keep one", twin.assignment())));
            }
        }
        // The order of a file means nothing, so its nulls must not cancel its other entries.
        layer.entries.sort_by_key(|entry| !entry.value.is_null());
        Ok((layer, extends.filter(|entry| !entry.value.is_null())))
    }
}

/// A built-in recipe, or else a file in `folder` or the working directory.
fn locate(name: &str, folder: &Path) -> Result<Source> {
    let unknown = match Recipe::named(name) {
        Ok(recipe) => return Ok(Source::Recipe(recipe.name)),
        Err(error) => error,
    };
    let path = Some(folder.join(name)).filter(|path| path.exists()).unwrap_or_else(|| name.into());
    super::run_layout::refuse_checkpoint(&path)?;
    if path.is_dir() {
        return Err(Error::input(format!(
            "{name} is a folder. Name a YAML file, such as a run's config.yaml, or a model with model={name}"
        )));
    }
    let is_file = path.exists() || name.contains(['/', '.']);
    if is_file { Ok(Source::File(path)) } else { Err(unknown) }
}

fn read_text(path: &Path) -> Result<String, String> {
    let limit = FILE_LIMIT_MB << 20;
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? as u64 > limit {
        return Err(format!("it is larger than the limit of {FILE_LIMIT_MB} MB for settings"));
    }
    String::from_utf8(bytes).map_err(|_| "not UTF-8 text; save the file as UTF-8".into())
}

impl Source {
    pub fn is_users_own(&self) -> bool {
        matches!(self, Self::File(_) | Self::CommandLine)
    }

    /// The folder in which this source's relative paths are looked for first.
    pub(super) fn folder(&self) -> Option<&Path> {
        match self {
            Self::File(path) => path.parent().filter(|folder| *folder != Path::new("")),
            _ => None,
        }
    }
}

impl From<Source> for Origin {
    fn from(source: Source) -> Self {
        Self { source, written: None }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Recipe(name) => write!(f, "recipe {name}"),
            Self::File(path) => path.display().fmt(f),
            Self::CommandLine => f.write_str("command line"),
            Self::Rule(reason) => f.write_str(reason),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.written {
            Some(written) => write!(f, "{}, as {written}", self.source),
            None => self.source.fmt(f),
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.assignment(), self.origin)
    }
}
