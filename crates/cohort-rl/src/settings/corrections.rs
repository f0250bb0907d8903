//! Settings to which earlier versions of Cohort gave another value, for the same words. The user is told of each, and
//! a run that began with the earlier value goes on with it.

use std::path::Path;

use serde_json::Value;

use super::layer::{Entry, Layer, Source};
use super::merge::Merged;
use super::yaml;
use crate::support::error::Result;

pub fn settle_corrections(layers: &mut [Layer], notes: &mut Vec<String>) -> Result<()> {
    if let Some(config) = resumed_config(layers) {
        let stored = Merged::new(std::slice::from_ref(config))?;
        for entry in layers.iter_mut().flat_map(|layer| &mut layer.entries) {
            let began_with =
                entry.formerly.take().filter(|former| is_same(former, &stored.value(&entry.key)));
            if let Some(former) = began_with {
                *entry = Entry::new(&entry.key, former, entry.origin.clone());
            }
        }
    }
    let describe = |entry: &Entry| {
        let former = entry.formerly.as_ref().filter(|former| !is_same(former, &entry.value))?;
        let former = if former.is_null() { "unset".into() } else { yaml::inline(former) };
        Some(format!("\n  {entry}, formerly {former}"))
    };
    let changes: String = Merged::new(layers)?.entries().filter_map(describe).collect();
    if !changes.is_empty() {
        notes.push(format!("note: earlier versions of Cohort gave these settings other values:{changes}"));
    }
    Ok(())
}

/// On resuming, and only then, Cohort itself makes `output` the folder of a file that it has read.
fn resumed_config(layers: &[Layer]) -> Option<&Layer> {
    let imposed = layers.iter().filter(|layer| matches!(layer.source, Source::Rule(_)));
    let output = imposed.flat_map(|layer| &layer.entries).find(|entry| entry.key == "output")?.text();
    let config = Source::File(Path::new(&output).join(super::run_layout::CONFIG));
    layers.iter().find(|layer| layer.source == config)
}

fn is_same(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}
