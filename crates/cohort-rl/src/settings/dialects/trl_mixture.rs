//! Mixtures of data sets: TRL's `datasets`, and Open R1's `dataset_mixture`.

use serde_json::Value;

use super::rule::Rule::*;
use super::rule::Table;
use super::translator::{Given, Translator};
use super::trl_task::data_spec;
use crate::support::error::Result;

const LISTS: &str = "datasets dataset_mixture.datasets";
/// Of one data set, those that may have any value.
const FIELDS: [&str; 5] = ["path", "id", "name", "config", "columns"];
const TAKE_WHOLE: &str = "list the data sets as data.train=[ID:SUBSET:SPLIT,...], which takes each whole";

pub const RULES: Table = &[
    (LISTS, If(is_not_replaced, &With(list))),
    ("test_split_size dataset_mixture.test_split_size", If(is_not_replaced, &Optional("data.holdout"))),
    ("dataset_mixture.seed", NoEffect),
    ("dataset_mixture dataset_mixture.* dataset_mixer* dataset_splits", With(other_form)),
];

/// Whether a mixture takes the place of the option `key`.
pub fn overrules(translator: &Translator, key: &str) -> bool {
    let list = translator.get(LISTS).filter(|list| !list.items().is_empty());
    key == "dataset_name" && list.is_some() && is_not_replaced(translator)
}

/// Data that a later layer names sets the mixture aside.
fn is_not_replaced(translator: &Translator) -> bool {
    let named = translator.get("dataset_name").map(|name| name.layer).max(translator.own.layer("data.train"));
    named <= translator.get(LISTS).map(|list| list.layer)
}

fn other_form(translator: &mut Translator, option: &Given) -> Result<()> {
    if translator.own.layer("data.train") > Some(option.layer) {
        translator.ignore(option);
    } else if !option.items().is_empty() {
        translator.lack(option, TAKE_WHOLE);
    }
    Ok(())
}

fn list(translator: &mut Translator, option: &Given) -> Result<()> {
    let parts = option.items();
    if let Some(field) = parts.iter().find_map(unhonoured_field) {
        translator.lack(option, format!("a data set's {field} cannot be honoured; {TAKE_WHOLE}"));
        return Ok(());
    }
    if parts.iter().any(|part| !part["columns"].is_null()) {
        translator.note(
            "a mixture's `columns` are passed over, and every column is read. data.prompt and data.answer choose \
             among them.",
        );
    }
    let mut specs = Vec::new();
    for part in &parts {
        specs.extend(sources(translator, part).map_err(|cause| option.entry.fault(cause))?);
    }
    if !specs.is_empty() {
        translator.set(option, "data.train", specs);
    }
    Ok(())
}

/// Open R1's `weight` and TRL's `fraction` keep only some rows of a data set.
fn unhonoured_field(part: &Value) -> Option<&String> {
    let mut given = part.as_object()?.iter().filter(|(_, value)| !value.is_null());
    let is_unhonoured = |(name, value): &(&String, &Value)| match name.as_str() {
        "weight" => value.as_f64() != Some(1.0),
        // Files of a hub data set, and a slice of a split, have no spelling here.
        "data_files" => !["json", "csv", "parquet", "arrow"].iter().any(|reader| part["path"] == *reader),
        "split" => value.as_str().is_none_or(|split| split.contains(['[', '+'])),
        name => !FIELDS.contains(&name),
    };
    given.find(is_unhonoured).map(|(name, _)| name)
}

/// One data set, in the forms of `data.train`.
fn sources(translator: &mut Translator, part: &Value) -> Result<Vec<Value>, String> {
    let text = |names: &[&str]| {
        let value = names.iter().map(|&name| &part[name]).find(|value| !value.is_null())?;
        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    };
    let name = text(&["path", "id"]).ok_or("each data set needs its `path`, or in Open R1 its `id`")?;
    let split = text(&["split"]);
    let files = match &part["data_files"] {
        Value::Null => return Ok(vec![data_spec(translator, name, text(&["name", "config"]), split).into()]),
        Value::Object(by_split) => {
            let split = split.as_deref().unwrap_or("train");
            by_split.get(split).ok_or_else(|| format!("its data_files have no split `{split}`"))?
        }
        files => files,
    };
    Ok(files.as_array().cloned().unwrap_or_else(|| vec![files.clone()]))
}
