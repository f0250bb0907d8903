//! AReaL's files and overrides are one document to OmegaConf. This leaves each option with its final, plain value.

use std::collections::HashSet;

use serde_json::Value;

use super::references::{Document, sections_of};
use super::rule::Rule;
use super::{Dialect, areal_defaults, areal_task, find, infer, owner};
use crate::settings::{Entry, Layer, is_setting};
use crate::support::error::Result;

/// Cohort's settings that AReaL's files have too.
const SHARED: [&str; 2] = ["seed", "workflow"];
/// OmegaConf's mark for a value that is yet to be given.
const MISSING: &str = "???";

pub fn compose(layers: &mut [Layer]) -> Result<()> {
    if !is_involved(layers) {
        return Ok(());
    }
    let is_areals_run = matches!(infer(&entries(layers)), Some((Dialect::Areal, _)));
    let is_areals = |entry: &Entry| {
        let is_shared = SHARED.contains(&entry.key.as_str()) && entry.value.is_string();
        owner(entry) == Some(Dialect::Areal) || is_areals_run && (is_shared || !is_setting(&entry.key))
    };
    drop_overridden(layers, is_areals);
    fill_references(layers, is_areals)?;
    if is_areals_run {
        layers.iter_mut().flat_map(|layer| &mut layer.entries).for_each(respell);
    }
    Ok(())
}

pub fn is_involved(layers: &[Layer]) -> bool {
    entries(layers).into_iter().any(|entry| owner(entry) == Some(Dialect::Areal))
}

fn entries(layers: &[Layer]) -> Vec<&Entry> {
    layers.iter().flat_map(|layer| &layer.entries).collect()
}

/// An overridden reference is never followed. A section loses its options if it is set to null, or if Hydra's `~key`
/// removes it.
fn drop_overridden(layers: &mut [Layer], is_areals: impl Fn(&Entry) -> bool) {
    let mut given_later = HashSet::new();
    let mut emptied_later = HashSet::new();
    let mut filled_later = HashSet::new();
    for layer in layers.iter_mut().rev() {
        layer.entries.reverse();
        layer.entries.retain(|entry| {
            let value = &entry.value;
            if value == MISSING {
                return !is_areals(entry);
            }
            let key = entry.key.trim_start_matches('~');
            let is_removal = key != entry.key;
            let is_overridden = given_later.contains(key)
                || sections_of(key).any(|section| emptied_later.contains(section))
                || value.is_null() && filled_later.contains(key);
            given_later.insert(key.to_owned());
            if is_removal || value.is_null() || *value == false {
                emptied_later.insert(key.to_owned());
            }
            if !is_removal && !is_overridden {
                filled_later.extend(sections_of(key).map(str::to_owned));
            }
            !(is_areals(entry) && (is_overridden || is_removal))
        });
        layer.entries.reverse();
    }
}

fn fill_references(layers: &mut [Layer], is_areals: impl Fn(&Entry) -> bool) -> Result<()> {
    let given = entries(layers);
    let defaults = areal_defaults::beneath(&given);
    let values = defaults.iter().chain(given).map(|entry| (entry.key.clone(), entry.value.clone())).collect();
    let document = Document { values, may_lack };
    for layer in layers {
        for entry in std::mem::take(&mut layer.entries) {
            let filled = if is_areals(&entry) { document.resolve(&entry)? } else { None };
            match filled {
                // An environment variable is text, even where a number or a switch is meant.
                Some(Value::String(text)) => {
                    layer.entries.push(Entry::typed(&entry.key, &text, entry.origin))
                }
                Some(value) => layer.add(Entry::new(&entry.key, value, entry.origin), &Value::Null),
                None => layer.entries.push(entry),
            }
        }
    }
    Ok(())
}

/// Cohort keeps no defaults for most of AReaL's machinery, whose options may refer to them all the same.
fn may_lack(asking: &str, key: &str) -> bool {
    let is_known = matches!(find(key), Some((Some(Dialect::Areal), rule)) if !matches!(rule, Rule::Unknown));
    is_known && matches!(find(asking), Some((_, Rule::NoEffect)))
}

/// Two of AReaL's keys are names that Cohort has for other things.
fn respell(entry: &mut Entry) {
    // Older files for supervised training call the actor `model`.
    if let Some(option) = entry.key.strip_prefix("model.") {
        entry.key = format!("actor.{option}");
    } else if entry.key == "workflow" && entry.text().contains('.') {
        entry.key = areal_task::WORKFLOW.into();
    }
}
