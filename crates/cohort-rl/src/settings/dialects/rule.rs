//! What can become of another trainer's option.

use super::translator::{Given, Translator};
use crate::support::error::Result;

/// Rules by the names that they serve, which spaces separate. A name may start or end with `*`.
pub type Table = &'static [(&'static str, Rule)];

pub enum Rule {
    /// The same value under this setting's name.
    Is(&'static str),
    /// The same, but null means "not given", and does not unset the setting.
    Optional(&'static str),
    /// The same, but a number below 1 means "not given" too.
    Positive(&'static str),
    /// Each word that we have, with the `key=value` settings that it stands for.
    OneOf(&'static [(&'static str, &'static str)]),
    /// The length of the run, unless this other option gives it in steps.
    Epochs(&'static str),
    /// Would change the result in a way that we lack, except at this value.
    Only(&'static str),
    /// Would change the result in a way that we lack. This says what to do instead.
    Lacking(&'static str),
    /// Is not honoured, except at this value, but the run is sound without it. The note says what happens instead.
    PassedOver(&'static str, &'static str),
    /// Any other key in one of that trainer's sections.
    Unknown,
    /// Has no effect in that trainer either, unless the condition holds.
    If(fn(&Translator) -> bool, &'static Rule),
    /// Steers only that trainer's machinery.
    NoEffect,
    With(fn(&mut Translator, &Given) -> Result<()>),
    /// The same, and null is a value like any other.
    Nullable(fn(&mut Translator, &Given) -> Result<()>),
    /// Read by another option's rule.
    Read,
}

impl Rule {
    pub fn apply(&self, translator: &mut Translator, option: &Given) -> Result<()> {
        match self {
            Self::Is(key) => translator.pass(option, key),
            Self::NoEffect => translator.ignore(option),
            Self::Read => {}
            Self::If(holds, rule) if holds(translator) => return rule.apply(translator, option),
            Self::If(..) => translator.ignore(option),
            Self::Nullable(translate) => return translate(translator, option),
            _ if option.entry.value.is_null() => {}
            Self::Positive(_) if option.number()? < 1.0 => translator.ignore(option),
            Self::Optional(key) | Self::Positive(key) => translator.pass(option, key),
            Self::Lacking(fix) => translator.lack(option, fix),
            Self::Unknown => {
                super::refuse_misspelling(&option.entry)?;
                translator.lack(option, "Cohort has nothing like it; leave it out");
            }
            Self::OneOf(choices) => translator.choose(option, choices),
            Self::Epochs(steps) => {
                let overrules = |steps: Given| steps.layer >= option.layer && !steps.is("-1");
                if translator.get(steps).is_some_and(overrules) {
                    translator.ignore(option);
                } else {
                    translator.pass(option, "epochs");
                }
            }
            Self::Only(word) | Self::PassedOver(word, _) if option.is(word) => translator.ignore(option),
            Self::PassedOver(_, note) => translator.note(format!("{} is passed over: {note}.", option.entry)),
            Self::Only("null") if option.items().is_empty() => {}
            Self::Only("null") => translator.lack(option, "leave it out"),
            Self::Only(word) => translator.lack(option, format!("only {word} works here")),
            Self::With(translate) => return translate(translator, option),
        }
        Ok(())
    }
}

/// The first rule for `key`.
pub fn find(table: Table, key: &str) -> Option<&'static Rule> {
    table.iter().find(|(names, _)| matches(names, key)).map(|(_, rule)| rule)
}

pub fn matches(names: &str, key: &str) -> bool {
    names.split_whitespace().any(|name| match name.split_once('*') {
        Some((start, end)) => key.starts_with(start) && key.ends_with(end),
        None => name == key,
    })
}
