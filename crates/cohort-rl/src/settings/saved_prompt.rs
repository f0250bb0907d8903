//! `drop_saved`: which of the settings that were saved with a model do not apply.
//!
//! A user says so with null. But `config.yaml` has null for every setting that nobody gave, so the difference needs
//! a setting of its own to last.

use std::collections::BTreeSet;

use cohort_tasks::{SYSTEM_PROMPT, TEMPLATE_OPTIONS};
use serde_json::{Map, Value};

use super::layer::{Layer, Source};
use super::merge::Merged;
use super::schema::{is_inside, is_setting};
use crate::support::error::Result;

pub(super) const DROP_SAVED: &str = "drop_saved";

fn is_saved_with_model(key: &str) -> bool {
    key == SYSTEM_PROMPT || is_inside(key, TEMPLATE_OPTIONS)
}

/// The keys of those `written` settings of a run that it has saved with its model.
pub(super) fn saved_by_run(written: Map<String, Value>) -> Value {
    let saved = written.into_iter().filter(|(key, value)| is_saved_with_model(key) && !value.is_null());
    saved.map(|(key, _)| key).collect()
}

/// Another trainer's file writes null for what was not given. So there a null only undoes an earlier layer's value,
/// and drops nothing that was saved with the model.
pub(super) fn forget_idle_nulls(layers: &mut [Layer]) {
    let mut given = BTreeSet::new();
    for layer in layers {
        let is_foreign = layer.entries.iter().any(|entry| !is_setting(&entry.key));
        if is_foreign && matches!(layer.source, Source::File(_)) {
            let undoes = |key: &str| given.iter().any(|earlier: &String| is_inside(earlier, key));
            layer.entries.retain(|entry| {
                !entry.value.is_null() || !is_saved_with_model(&entry.key) || undoes(&entry.key)
            });
        }
        given.extend(layer.entries.iter().map(|entry| entry.key.clone()));
    }
}

impl Merged {
    /// The nulls count only after the last layer that has `drop_saved` itself.
    pub(super) fn drop_what_is_null(&mut self, layers: &[Layer]) -> Result<()> {
        let given = self.entry(DROP_SAVED);
        let named = given.value.as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut keys = BTreeSet::from_iter(named);
        if !keys.iter().all(|key| is_saved_with_model(key)) {
            return Err(
                given.fault(format!("it takes {SYSTEM_PROMPT}, {TEMPLATE_OPTIONS} or one of its options"))
            );
        }
        let count = keys.len();
        let later_layers = &layers[self.layer(DROP_SAVED).map_or(0, |layer| layer + 1)..];
        let nulls =
            later_layers.iter().flat_map(|layer| &layer.entries).filter(|entry| entry.value.is_null());
        keys.extend(nulls.map(|entry| entry.key.as_str()).filter(|key| is_saved_with_model(key)));
        if keys.len() > count {
            self.derive(DROP_SAVED, keys.into_iter().collect(), "what was set to null");
        }
        Ok(())
    }
}
