//! The files that say how a model reads and ends text. They are read once, so what is saved is what was used.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::chat::JOINED_RESULTS;
use super::preamble::Preamble;
use crate::error::{Error, Result};

pub(super) const CORE: &str = "tokenizer.json";
pub(super) const CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const MODEL_CONFIG: &str = "config.json";
/// For other programs' tokenizers. We only pass them on.
const UNREAD: [&str; 3] = ["vocab.json", "merges.txt", "tokenizer.model"];
/// Where older processors keep their chat template. They prefer it to any other.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// The part of a model's config that is about text, if the model has a vision tower too.
const TEXT_CONFIG: &str = "text_config";

/// What `AutoProcessor` and vLLM need to load a model that has a vision tower. We only pass them on.
pub const PROCESSOR_FILES: &[&str] = &[
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    PROCESSOR_TEMPLATE,
];

/// The files beside the weights that say how a model reads and ends text. Only the first is required.
pub const TOKENIZER_FILES: &[&str] = &[
    CORE,
    CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    UNREAD[0],
    UNREAD[1],
    UNREAD[2],
    TEMPLATE,
    TOOL_TEMPLATE,
    GENERATION_CONFIG,
];

/// The files into which a run writes its system prompt and its sampling settings.
pub const FILES_WITH_SETTINGS: [&str; 4] = [CONFIG, TEMPLATE, TOOL_TEMPLATE, GENERATION_CONFIG];
/// The entry that marks a config as written here.
pub(super) const SAVED_BY: (&str, &str) = ("saved_by", "cohort");

#[derive(Clone)]
pub struct TokenizerFiles {
    /// The model's.
    pub(super) folder: PathBuf,
    by_name: BTreeMap<&'static str, File>,
    /// Whether an adapter has brought other tokens than the model's, or another template.
    pub(super) has_adapters_own: bool,
}

#[derive(Clone)]
struct File {
    path: PathBuf,
    bytes: Vec<u8>,
}

/// The sources of a model's chat templates.
#[derive(Clone, PartialEq)]
pub(super) struct Templates {
    pub default: String,
    /// Takes its place when tools are offered.
    pub tool_use: Option<String>,
}

impl Templates {
    pub fn map(&self, change: impl Fn(&str) -> String) -> Self {
        Self { default: change(&self.default), tool_use: self.tool_use.as_deref().map(change) }
    }

    pub fn without_preambles(&self) -> Self {
        self.map(|source| Preamble::split(source).1.to_owned())
    }

    pub fn preamble(&self) -> Preamble {
        Preamble::split(&self.default).0
    }

    /// Whether `name` could be a variable of theirs. Jinja's own list lacks those that a template gives a default.
    pub fn may_read(&self, name: &str) -> bool {
        let is_separator = |character: char| !(character.is_ascii_alphanumeric() || character == '_');
        let mut words = self.tool_use.iter().chain([&self.default]).flat_map(|text| text.split(is_separator));
        name.starts_with(|first: char| !first.is_ascii_digit()) && words.any(|word| word == name)
    }
}

impl TokenizerFiles {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut by_name = BTreeMap::new();
        for &name in TOKENIZER_FILES.iter().chain(PROCESSOR_FILES).chain(&[MODEL_CONFIG]) {
            let path = folder.join(name);
            match fs::read(&path) {
                Ok(bytes) => drop(by_name.insert(name, File { path, bytes })),
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                Err(cause) => return Err(Error::unreadable(&path, cause)),
            }
        }
        let mut files = Self { folder: folder.to_owned(), by_name, has_adapters_own: false };
        // As in transformers, a model of text alone has no processor to take a template from.
        if files.bytes(PROCESSOR_TEMPLATE).is_some()
            && files.json(MODEL_CONFIG)?.contains_key(TEXT_CONFIG)
            && files.templates()?.is_none()
            && let Some(templates) = files.processor_templates()?
        {
            files.set_templates(templates);
        }
        Ok(files)
    }

    /// Puts first the files that an adapter was trained with and keeps in its `folder`.
    pub fn under_adapter(mut self, folder: &Path) -> Result<Self> {
        let mut own = Self::read(folder)?;
        own.by_name.retain(|name, _| *name != MODEL_CONFIG && !PROCESSOR_FILES.contains(name));
        let differs = |name: &&str| own.bytes(name) != self.bytes(name);
        let changed = Vec::from_iter(own.by_name.keys().copied().filter(differs));
        if changed.is_empty() {
            return Ok(self);
        }
        let [own_templates, templates] =
            [own.templates()?, self.templates()?].map(|found| found.map(|both| both.without_preambles()));
        self.has_adapters_own = !own.carry_a_runs_settings()
            || changed.iter().any(|name| !FILES_WITH_SETTINGS.contains(name))
            || own_templates != templates;
        let inherited = match own.templates()? {
            Some(_) => None,
            None => self.templates()?,
        };
        // Whatever a replaced file would outrank, or be outranked by, goes with it.
        let mut replaced = vec![TEMPLATE, TOOL_TEMPLATE];
        replaced.extend([SPECIAL_TOKENS, ADDED_TOKENS].iter().filter(|_| own.bytes(CONFIG).is_some()));
        replaced.extend(UNREAD.iter().filter(|_| own.bytes(CORE).is_some()));
        self.by_name.retain(|name, _| !replaced.contains(name));
        self.by_name.extend(own.by_name);
        if let Some(templates) = inherited {
            self.set_templates(templates);
        }
        Ok(self)
    }

    pub fn with_template(mut self, source: &str) -> Self {
        self.set_templates(Templates { default: source.to_owned(), tool_use: None });
        self
    }

    /// Takes the chat template from `path`: a Jinja file, or another model's folder.
    pub fn with_template_of(mut self, path: &Path) -> Result<Self> {
        let templates = if path.is_dir() {
            let other = Self::read(path)?;
            other.templates()?.map_or_else(|| other.processor_templates(), |own| Ok(Some(own)))?
        } else {
            let source = fs::read_to_string(path).map_err(|cause| Error::unreadable(path, cause))?;
            let default = source.trim_start_matches('\u{feff}').to_owned();
            default.contains("messages").then_some(Templates { default, tool_use: None })
        };
        self.set_templates(templates.ok_or_else(|| {
            Error::unreadable(
                path,
                "it has no chat template; name a Jinja file, or an instruction-tuned model",
            )
        })?);
        Ok(self)
    }

    /// Has every program that loads the saved model stop at these `ids`.
    pub(super) fn set_end_tokens(&mut self, ids: &[u32]) -> Result<()> {
        let mut config = self.json(GENERATION_CONFIG)?;
        config.insert("eos_token_id".to_owned(), ids.into());
        self.set_json(GENERATION_CONFIG, config);
        Ok(())
    }

    /// Some programs look for a template in the tokenizer's config first, so none may be left behind there.
    pub(super) fn set_templates_everywhere(&mut self, templates: Templates) -> Result<()> {
        if self.bytes(TEMPLATE).is_none() && self.templates()?.as_ref() == Some(&templates) {
            return Ok(());
        }
        let mut config = self.json(CONFIG)?;
        let in_config = match &templates.tool_use {
            None => json!(templates.default),
            Some(tool_use) => json!([
                {"name": "default", "template": templates.default},
                {"name": "tool_use", "template": tool_use},
            ]),
        };
        if let Some(stale) = config.get_mut("chat_template").filter(|stored| **stored != in_config) {
            *stale = in_config;
            config.insert(SAVED_BY.0.to_owned(), SAVED_BY.1.into());
            self.set_json(CONFIG, config);
        }
        self.set_templates(templates);
        Ok(())
    }

    pub(super) fn set_json(&mut self, name: &'static str, fields: Map<String, Value>) {
        self.set(name, format!("{:#}\n", Value::Object(fields)));
    }

    fn set_templates(&mut self, templates: Templates) {
        self.set(TEMPLATE, templates.default);
        match templates.tool_use {
            Some(source) => self.set(TOOL_TEMPLATE, source),
            None => drop(self.by_name.remove(TOOL_TEMPLATE)),
        }
    }

    fn set(&mut self, name: &'static str, text: String) {
        self.by_name.insert(name, File { path: self.folder.join(name), bytes: text.into_bytes() });
    }

    /// The name and bytes of each file that has a say in what the model computes, its config included. Stored
    /// runs have their checksums, so nothing counts that earlier releases did not read or write.
    pub fn in_use(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        let read =
            self.by_name.iter().filter(|(name, _)| !UNREAD.contains(name) && !PROCESSOR_FILES.contains(name));
        read.map(|(&name, file)| {
            (name, file.bytes.strip_prefix(JOINED_RESULTS.as_bytes()).unwrap_or(&file.bytes))
        })
    }

    /// What an earlier run has put in front of the chat template.
    pub fn preamble(&self) -> Result<Preamble> {
        Ok(self.templates()?.map(|templates| templates.preamble()).unwrap_or_default())
    }

    /// Whether a run has written into any of the [`FILES_WITH_SETTINGS`], as earlier releases did not.
    pub fn carry_a_runs_settings(&self) -> bool {
        let is_marked = |name| {
            self.json(name).is_ok_and(|config| config.get(SAVED_BY.0).is_some_and(|by| by == SAVED_BY.1))
        };
        is_marked(GENERATION_CONFIG)
            || is_marked(CONFIG)
            || self.preamble().is_ok_and(|preamble| preamble != Preamble::default())
    }

    /// The same in one form, whichever run has saved them and with whatever settings.
    pub(super) fn without_settings(&self, end_tokens: &[u32]) -> Result<Self> {
        let mut files = self.clone();
        if let Some(templates) = self.templates()? {
            files.set_templates(templates.without_preambles());
        }
        let mut config = self.json(CONFIG)?;
        config.retain(|key, _| key != "chat_template" && key != SAVED_BY.0);
        files.set_json(CONFIG, config);
        files.by_name.remove(GENERATION_CONFIG);
        files.set_end_tokens(&Vec::from_iter(BTreeSet::from_iter(end_tokens.iter().copied())))?;
        Ok(files)
    }

    /// The part of the model's config that is about text. Only a model with a vision tower has one.
    pub(super) fn text_config(&self) -> Result<Map<String, Value>> {
        Ok(self.json(MODEL_CONFIG)?.get(TEXT_CONFIG).and_then(Value::as_object).cloned().unwrap_or_default())
    }

    /// How many ids the model has embeddings for, if its config says.
    pub(super) fn vocab_size(&self) -> Result<Option<u64>> {
        let configs = [self.text_config()?, self.json(MODEL_CONFIG)?];
        Ok(configs.iter().find_map(|config| config.get("vocab_size")?.as_u64()))
    }

    pub(super) fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.by_name.get(name).map(|file| &file.bytes[..])
    }

    /// A missing file is an empty object.
    pub(super) fn json(&self, name: &str) -> Result<Map<String, Value>> {
        let Some(text) = self.text(name)? else { return Ok(Map::new()) };
        serde_json::from_str(&text).map_err(|cause| self.unreadable(name, cause))
    }

    pub(super) fn unreadable(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        let path = self.by_name.get(name).map_or_else(|| self.folder.join(name), |file| file.path.clone());
        Error::unreadable(&path, cause)
    }

    /// Files of their own come before the config, which holds one template or a list of named ones.
    pub(super) fn templates(&self) -> Result<Option<Templates>> {
        if let Some(default) = self.text(TEMPLATE)? {
            return Ok(Some(Templates { default, tool_use: self.text(TOOL_TEMPLATE)? }));
        }
        let in_config = self.json(CONFIG)?.shift_remove("chat_template").unwrap_or_default();
        let named = |name: &str| match &in_config {
            Value::Array(all) => all.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
            Value::Object(all) => all.get(name)?.as_str(),
            one => one.as_str().filter(|_| name == "default"),
        };
        let tool_use = named("tool_use").map(str::to_owned);
        Ok(named("default").map(|default| Templates { default: default.to_owned(), tool_use }))
    }

    fn processor_templates(&self) -> Result<Option<Templates>> {
        let file = self.json(PROCESSOR_TEMPLATE)?;
        let source = file.get("chat_template").and_then(Value::as_str);
        Ok(source.map(|source| Templates { default: source.to_owned(), tool_use: None }))
    }

    /// Writes all but the model's config.
    pub(super) fn save(&self, folder: &Path) -> Result<()> {
        let for_processor = self.template_for_processor()?;
        for &name in TOKENIZER_FILES.iter().chain(PROCESSOR_FILES) {
            let bytes = match name {
                PROCESSOR_TEMPLATE => for_processor.as_deref().map(str::as_bytes),
                _ => self.bytes(name),
            };
            bytes.map_or(Ok(()), |bytes| write(&folder.join(name), bytes))?;
        }
        Ok(())
    }

    /// The model's own file would have a processor prompt as the run did not, so it gets the template in use. Beside
    /// one for tools, transformers refuses the file.
    fn template_for_processor(&self) -> Result<Option<String>> {
        if self.bytes(PROCESSOR_TEMPLATE).is_none() || self.bytes(TOOL_TEMPLATE).is_some() {
            return Ok(None);
        }
        let source = self.templates()?.map(|templates| templates.default);
        Ok(source.map(|source| format!("{:#}\n", json!({ "chat_template": source }))))
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        let text = self.bytes(name).map(str::from_utf8).transpose();
        Ok(text.map_err(|cause| self.unreadable(name, cause))?.map(str::to_owned))
    }
}

pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))
        .and_then(|()| fs::write(path, bytes))
        .map_err(|cause| Error::failure(format!("cannot write {}: {cause}", path.display())))
}
