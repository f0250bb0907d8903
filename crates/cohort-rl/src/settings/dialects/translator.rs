//! The options in force, and the settings made from them so far.

use std::collections::HashSet;
use std::fmt::Display;

use serde_json::Value;

use super::Dialect;
use crate::settings::saved_prompt::forget_idle_nulls;
use crate::settings::{Entry, Layer, Merged, Origin, Source, is_setting};
use crate::support::error::{Error, Result};

pub const PRESET: &str = "algorithm.preset";

/// Another trainer's option, and the index of its layer.
#[derive(Clone)]
pub struct Given {
    pub layer: usize,
    pub entry: Entry,
}

pub struct Translator {
    pub dialect: Dialect,
    /// Whether what is not given is as in that trainer, and not as in Cohort.
    pub takes_defaults: bool,
    /// The entries in Cohort's own spelling, over a first layer for the dialect's defaults.
    native: Vec<Layer>,
    /// What they alone add up to.
    pub own: Merged,
    options: Vec<Given>,
    stated: Vec<Given>,
    implied: Vec<Given>,
    /// What earlier versions made of options that the trainer does not read.
    disregarded: Vec<Given>,
    ignored: Vec<String>,
    lacking: Vec<String>,
    notes: Vec<String>,
}

impl Given {
    /// Whether the value is `word` in any letter case, or the same switch, number or list.
    pub fn is(&self, word: &str) -> bool {
        let Entry { value, .. } = &self.entry;
        let text = self.entry.text().replace(", ", ",");
        text.eq_ignore_ascii_case(word)
            || word.parse::<bool>().is_ok_and(|switch| *value == switch)
            || word.parse::<f64>().is_ok_and(|number| text.parse() == Ok(number))
    }

    /// Whether nobody gave it, and it is the trainer's default.
    pub fn is_default(&self) -> bool {
        self.layer == 0
    }

    pub fn switch(&self) -> Result<bool> {
        self.entry.value.as_bool().ok_or_else(|| self.entry.fault("it must be true or false"))
    }

    pub fn number(&self) -> Result<f64> {
        let number = self.entry.value.as_f64().or_else(|| self.entry.text().parse().ok());
        number.filter(|number| number.is_finite()).ok_or_else(|| self.entry.fault("it must be a number"))
    }

    pub fn count(&self) -> Result<u64> {
        const MOST: u32 = 1 << 20;
        let count = self.number().ok().filter(|n| n.fract() == 0.0 && (1.0..=MOST.into()).contains(n));
        let fault = || self.entry.fault(format!("it must be a whole number from 1 to {MOST}"));
        count.map(|count| count as u64).ok_or_else(fault)
    }

    /// The items of a list, or the one value.
    pub fn items(&self) -> Vec<Value> {
        self.entry.value.as_array().cloned().unwrap_or_else(|| vec![self.entry.value.clone()])
    }

    /// The text at `pointer` inside each item of a list, read as an option of its own would be.
    pub fn inner_texts(&self, pointer: &str) -> Result<Vec<Option<String>>> {
        let text = |item: &Value| {
            let value = item.pointer(pointer).cloned().unwrap_or_default();
            let entry = as_python_reads(Entry::new(&self.entry.key, value, self.entry.origin.clone()))?;
            Ok((!entry.value.is_null()).then(|| entry.text()))
        };
        self.items().iter().map(text).collect()
    }

    fn origin(&self) -> Origin {
        Origin { written: Some(self.entry.assignment()), ..self.entry.origin.clone() }
    }

    fn becomes(&self, key: &str, value: Value) -> Self {
        Self { layer: self.layer, entry: Entry::new(key, value, self.origin()) }
    }
}

impl Translator {
    pub fn new(mut layers: Vec<Layer>, dialect: Dialect, takes_defaults: bool) -> Result<Self> {
        forget_idle_nulls(&mut layers);
        layers.insert(0, Layer::new(Source::Rule(format!("{}'s default", dialect.names().1))));
        let mut options: Vec<Given> = Vec::new();
        for (index, layer) in layers.iter_mut().enumerate() {
            for entry in layer.entries.extract_if(.., |entry| !is_setting(&entry.key)) {
                options.push(Given { layer: index, entry: as_python_reads(entry)? });
            }
        }
        Ok(Self {
            dialect,
            takes_defaults,
            own: Merged::new(&layers)?,
            native: layers,
            options,
            stated: Vec::new(),
            implied: Vec::new(),
            disregarded: Vec::new(),
            ignored: Vec::new(),
            lacking: Vec::new(),
            notes: Vec::new(),
        })
    }

    pub fn takes_defaults_of(&self, dialect: Dialect) -> bool {
        self.takes_defaults && self.dialect == dialect
    }

    /// Puts AReaL's `defaults` beneath the options. Rules may always read them, but they are translated only in a
    /// run that takes its defaults.
    pub fn assume(&mut self, defaults: Vec<Entry>) {
        for entry in defaults {
            if !is_setting(&entry.key) {
                self.options.insert(0, Given { layer: 0, entry });
            } else if self.takes_defaults_of(Dialect::Areal) {
                self.native[0].entries.push(entry);
            }
        }
    }

    fn is_translated(&self, option: &Given) -> bool {
        !option.is_default() || self.takes_defaults_of(Dialect::Areal)
    }

    /// The last value of each option, in the order given.
    pub fn options(&self) -> Vec<Given> {
        let mut seen = HashSet::new();
        let mut options: Vec<_> =
            self.options.iter().rev().filter(|option| seen.insert(&option.entry.key)).cloned().collect();
        options.retain(|option| self.is_translated(option));
        options.reverse();
        options
    }

    /// Every value given for one of `names`, the last first.
    pub fn history(&self, names: &str) -> impl Iterator<Item = &Given> {
        self.options.iter().rev().filter(move |option| super::matches(names, &option.entry.key))
    }

    /// The last option with one of `names`, unless it is null.
    pub fn get(&self, names: &str) -> Option<Given> {
        self.history(names).next().filter(|option| !option.entry.value.is_null()).cloned()
    }

    /// The last option with one of `names`, even if it is null, unless it is a default that the run does not take.
    pub fn latest(&self, names: &str) -> Option<Given> {
        self.history(names).next().filter(|option| self.is_translated(option)).cloned()
    }

    /// Whether a switch is given and true. Any value but true or false is an error.
    pub fn is_on(&self, name: &str) -> Result<bool> {
        match self.get(name) {
            Some(switch) if !switch.is("false") => Ok(switch.is("true") || switch.switch()?),
            _ => Ok(false),
        }
    }

    /// Whether Cohort's own `key` is given with `option` or after it.
    pub fn is_replaced(&self, option: &Given, key: &str) -> bool {
        self.own.layer(key) >= Some(option.layer)
    }

    pub fn has(&self, names: &str, word: &str) -> bool {
        self.get(names).is_some_and(|option| option.is(word))
    }

    /// Like `has`, for an option of the pipeline, which a preset in a later layer resets.
    pub fn pipeline_has(&self, names: &str, word: &str) -> bool {
        self.get(names).is_some_and(|option| option.is(word) && Some(option.layer) >= self.own.layer(PRESET))
    }

    /// `option` says that `key` is `value`. Another value in the same layer is an error.
    pub fn set(&mut self, option: &Given, key: &str, value: impl Into<Value>) {
        self.stated.push(option.becomes(key, value.into()));
    }

    /// `option` is `key` under another name.
    pub fn pass(&mut self, option: &Given, key: &str) {
        let entry = Entry { key: key.into(), origin: option.origin(), ..option.entry.clone() };
        self.stated.push(Given { layer: option.layer, entry });
    }

    /// `option` stands for these `key=value` settings.
    pub fn expand(&mut self, option: &Given, settings: &str) {
        let entries = parse(settings, option.origin());
        self.stated.extend(entries.map(|entry| Given { layer: option.layer, entry }));
    }

    pub fn choose(&mut self, option: &Given, choices: &[(&str, &str)]) {
        match choices.iter().find(|(word, _)| option.is(word)) {
            Some((_, "")) => self.ignore(option),
            Some((_, settings)) => self.expand(option, settings),
            None => {
                let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
                self.lack(option, format!("these work here: {}", words.join(", ")));
            }
        }
    }

    /// `option` brings `key=value` with it, unless its layer says otherwise.
    pub fn imply(&mut self, option: &Given, key: &str, value: impl Into<Value>) {
        self.implied.push(option.becomes(key, value.into()));
    }

    /// Like `imply`, where earlier versions of Cohort took another value.
    pub fn correct(
        &mut self,
        option: &Given,
        key: &str,
        value: impl Into<Value>,
        formerly: impl Into<Value>,
    ) {
        let mut given = option.becomes(key, value.into());
        given.entry.formerly = self.former(formerly.into());
        self.implied.push(given);
    }

    /// The trainer reads `option` only on a `condition` that does not hold. Earlier versions of Cohort made it
    /// `key=formerly` all the same.
    pub fn disregard(&mut self, option: &Given, key: &str, formerly: impl Into<Value>, condition: &str) {
        let trainer = self.dialect.names().1;
        let reason = Source::Rule(format!("{trainer} reads {} only if {condition}", option.entry.key));
        let entry =
            Entry { formerly: self.former(formerly.into()), ..Entry::new(key, Value::Null, reason.into()) };
        self.disregarded.push(Given { layer: option.layer, entry });
        self.ignore(option);
    }

    /// The dialect's default for `key`, which every layer overrides.
    pub fn default(&mut self, key: &str, value: Value) {
        let defaults = &mut self.native[0];
        defaults.entries.push(Entry::new(key, value, defaults.source.clone().into()));
    }

    pub fn defaults(&mut self, settings: &str) {
        parse(settings, Source::Default.into()).for_each(|entry| self.default(&entry.key, entry.value));
    }

    /// Like `defaults`, where earlier versions of Cohort kept their own.
    pub fn corrected_defaults(&mut self, settings: &str) {
        for entry in parse(settings, self.native[0].source.clone().into()) {
            let formerly = self.former(Merged::default().value(&entry.key));
            self.native[0].entries.push(Entry { formerly, ..entry });
        }
    }

    /// The versions that read these options otherwise had only RL.
    fn former(&self, value: Value) -> Option<Value> {
        self.dialect.preset().is_none().then_some(value)
    }

    pub fn ignore(&mut self, option: &Given) {
        if !option.is_default() {
            self.ignored.push(option.entry.key.clone());
        }
    }

    pub fn lack(&mut self, option: &Given, fix: impl Display) {
        self.lacking.push(format!("\n  {}: {fix}", option.entry));
    }

    pub fn note(&mut self, note: impl Display) {
        self.notes.push(format!("note: {note}"));
    }

    /// Names all such options at once, so that one edit can deal with them.
    pub fn refuse_what_is_lacking(&self) -> Result<()> {
        match self.lacking.concat().as_str() {
            "" => Ok(()),
            list => {
                Err(Error::input(format!("these would change the result in ways that Cohort lacks:{list}")))
            }
        }
    }

    /// The layers as translated so far. In each, what was written comes after what it implies.
    pub fn layers(&self) -> Vec<Layer> {
        let mut layers = self.native.clone();
        for (index, layer) in layers.iter_mut().enumerate() {
            let of_layer = |given: &Given| (given.layer == index).then(|| given.entry.clone());
            let mut written: Vec<_> = self.stated.iter().filter_map(of_layer).collect();
            written.append(&mut layer.entries);
            let is_open = |entry: &Entry| written.iter().all(|other| other.key != entry.key);
            layer.entries = self.implied.iter().filter_map(of_layer).filter(is_open).collect();
            layer.entries.append(&mut written);
        }
        layers
    }

    pub fn finish(mut self, notes: &mut Vec<String>) -> Result<Vec<Layer>> {
        notes.append(&mut self.notes);
        if !self.ignored.is_empty() {
            self.ignored.sort();
            self.ignored.dedup();
            notes.push(format!("note: these options have no effect here: {}.", self.ignored.join(", ")));
        }
        // Each restates the value that holds without it, which the former one then differs from.
        let merged = Merged::new(&self.layers())?;
        for mut given in std::mem::take(&mut self.disregarded) {
            if merged.layer(&given.entry.key) < Some(given.layer) {
                given.entry.value = merged.value(&given.entry.key);
                self.implied.push(given);
            }
        }
        Ok(self.layers())
    }
}

pub fn parse(settings: &str, origin: Origin) -> impl Iterator<Item = Entry> {
    let pairs = settings.split_whitespace().filter_map(|setting| setting.split_once('='));
    pairs.map(move |(key, text)| Entry::typed(key, text, origin.clone()))
}

/// Python's `None`, and OmegaConf's `${oc.env:NAME,default}`.
fn as_python_reads(entry: Entry) -> Result<Entry> {
    let text = entry.value.as_str().unwrap_or_default();
    if text == "None" {
        return Ok(Entry::new(&entry.key, Value::Null, entry.origin));
    }
    let Some(lookup) = text.strip_prefix("${oc.env:").and_then(|rest| rest.strip_suffix('}')) else {
        return Ok(entry);
    };
    let (name, default) = lookup.split_once(',').map_or((lookup, None), |(name, text)| (name, Some(text)));
    let found = std::env::var(name).ok().or(default.map(str::to_owned));
    let text = found.ok_or_else(|| entry.fault(format!("set the environment variable {name}")))?;
    Ok(Entry::typed(&entry.key, &text, entry.origin))
}
