//! The list of settings, made from the same lines as the typed record.

use std::sync::LazyLock;

use cohort_spelling::{Gap, gap, hint, hint_among};
pub use cohort_tasks::TEMPLATE_OPTIONS;
use serde_json::Value;

use super::kind::Kind;
use super::layer::Entry;
use super::record::Settings;
use super::yaml;
use crate::support::error::Error;

pub const PRESET: &str = "algorithm.preset";

/// One field of the record.
pub struct Field {
    pub name: &'static str,
    #[cfg(test)]
    pub help: &'static str,
    /// As it would be typed on a command line.
    pub default: &'static str,
    pub kind: Kind,
}

/// Declares structs, each with a `FIELDS` list that describes it.
macro_rules! record {
    ($(
        $(#[$doc:meta])*
        pub struct $record:ident {
            $($(#[doc = $help:literal])* $name:ident: $type:ty = $default:literal, $kind:expr;)*
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, serde::Deserialize)]
        pub struct $record {
            $($(#[doc = $help])* pub $name: $type,)*
        }

        impl $record {
            pub(super) const FIELDS: &[Field] = &[$(
                Field {
                    name: stringify!($name),
                    #[cfg(test)]
                    help: concat!($($help),*),
                    default: $default,
                    kind: $kind,
                },
            )*];
        }
    )*};
}
pub(super) use record;

/// A setting by its dotted key.
pub struct Setting {
    pub key: String,
    pub kind: Kind,
    pub default: Value,
}

/// Every setting, in the order in which they are printed.
pub static SETTINGS: LazyLock<Vec<Setting>> = LazyLock::new(|| {
    let mut settings = Vec::new();
    let mut add = |key: String, kind, default| settings.push(Setting { key, kind, default });
    for field in Settings::FIELDS {
        match field.kind {
            Kind::Section(_) if field.name == "algorithm" => {
                add(PRESET.into(), Kind::Text, "grpo".into());
                for (name, default) in cohort_algo::Settings::default().to_map() {
                    add(format!("algorithm.{name}"), Kind::Stage, default);
                }
            }
            Kind::Section(fields) => {
                for inner in fields {
                    add(format!("{}.{}", field.name, inner.name), inner.kind, inner.default_value());
                }
            }
            kind => add(field.name.into(), kind, field.default_value()),
        }
    }
    settings
});

impl Field {
    fn default_value(&self) -> Value {
        match self.kind {
            Kind::Choice(_) if self.default != "null" => self.default.into(),
            Kind::Number(_) => self.default.parse::<f64>().ok().into(),
            _ => yaml::parse_typed(self.default),
        }
    }
}

pub fn find(key: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.key == key)
}

/// The kind of a setting or a section.
pub fn kind(key: &str) -> Option<Kind> {
    let section = || Settings::FIELDS.iter().find(|field| field.name == key).map(|field| field.kind);
    let option = || is_inside(key, TEMPLATE_OPTIONS).then_some(Kind::Any);
    find(key).map(|setting| setting.kind).or_else(section).or_else(option)
}

pub fn is_setting(key: &str) -> bool {
    kind(key).is_some()
}

/// Whether `key` is `section`, or one of its settings.
pub fn is_inside(key: &str, section: &str) -> bool {
    key.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The error for a key that is no setting. It may suggest one of `other_names` too.
pub fn unknown_setting<'a>(entry: &Entry, other_names: impl Iterator<Item = &'a str>) -> Error {
    let advice = ADVICE.iter().find(|(names, _)| names.contains(&entry.key.as_str()));
    let hint =
        advice.map(|(_, advice)| (*advice).to_owned()).or_else(|| spelling_hint(&entry.key, other_names));
    let hint = hint.unwrap_or_else(|| "`cohort train quickstart --dry-run` lists them all".into());
    entry.fault(format!("there is no such setting; {hint}"))
}

/// Names that are common elsewhere, and whose spelling leads to no setting or to a wrong one.
const ADVICE: [(&[&str], &str); 4] = [
    (&["dataset", "train_data"], "the training data is data.train"),
    (
        &["batch_size", "rollout.batch_size"],
        "a step trains on rollout.prompts tasks, with rollout.group_size samples of each",
    ),
    (&["temp"], "the sampling temperature is rollout.temperature"),
    (&["system", "system_message"], "the system message is system_prompt"),
];

/// Takes the first kind of likeness that has a name to offer.
fn spelling_hint<'a>(typed: &str, other_names: impl Iterator<Item = &'a str>) -> Option<String> {
    fn leaf(key: &str) -> &str {
        key.rsplit('.').next().unwrap_or_default()
    }
    let keys = || SETTINGS.iter().map(|setting| setting.key.as_str());
    let own = || keys().chain(["algorithm", "--dry-run", "--preview", "--config", "--resume"]);
    let other_names = Vec::from_iter(other_names);
    let slip = |name: &str| gap(typed, name).filter(Gap::is_slip).map(|gap| (gap, name.to_owned()));
    // `lr` and `rollout.lr` are far from `optimizer.lr`, but their last words are not.
    let by_leaf = |is_near: fn(&Gap) -> bool| {
        hint_among(
            keys().filter_map(|key| Some((gap(leaf(typed), leaf(key)).filter(is_near)?, key.to_owned()))),
        )
    };
    // `reward_clip` is `algorithm.reward_clip`, though it begins as `reward` does.
    let not_extended = |name: &&str| gap(typed, name) != Some(Gap::Extension);
    hint(typed, own().filter(not_extended))
        .or_else(|| by_leaf(|gap| *gap == Gap::Slip(0)))
        .or_else(|| hint_among(other_names.iter().copied().filter_map(slip)))
        // `algorithm.beta` is TRL's `beta`, however close `optimizer.beta1` is.
        .or_else(|| hint(leaf(typed), other_names.iter().copied().filter(|name| *name == leaf(typed))))
        .or_else(|| by_leaf(Gap::is_slip))
        .or_else(|| hint(typed, own()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    const HEADER: &str = "| Setting | Default | Takes | Meaning |\n|---|---|---|---|\n";

    fn rows(prefix: &str, fields: &[Field]) -> String {
        let row = |field: &Field| match field.kind {
            Kind::Section(inner) => rows(&format!("{}.", field.name), inner),
            kind => {
                let default =
                    if field.default == "null" { "unset".into() } else { format!("`{}`", field.default) };
                format!("| `{prefix}{}` | {default} | {kind} |{} |\n", field.name, field.help)
            }
        };
        fields.iter().map(row).collect()
    }

    #[test]
    fn the_manual_ends_with_the_table_of_the_record() {
        let manual = std::fs::read_to_string(MANUAL).unwrap().replace("\r\n", "\n");
        let (prose, table) = manual.split_once(HEADER).unwrap();
        let expected = rows("", Settings::FIELDS);
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(MANUAL, [prose, HEADER, &expected].concat()).unwrap();
        } else {
            assert_eq!(table, expected, "run this test with UPDATE_DOCS=1");
        }
    }
}
