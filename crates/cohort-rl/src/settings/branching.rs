//! The settings that a branch inherits from the run that it comes `--from`.

use std::path::Path;

use serde_json::Value;

use super::layer::{Entry, Layer, Source};
use super::record::SUPERVISED_LR;
use super::run_layout::Saved;
use super::schema::{self, is_inside};
use crate::support::error::{Error, Result};

/// With `model`, these say what the checkpoint's weights are.
const OF_MODEL: [&str; 5] = ["init", "long_rope", "quantize", "chat_template", "lora"];

/// The parent's settings. A `recipe` takes the place of all but those of the model, and its own `model` gives way.
pub fn inherited(from: &Path, recipe: &[Layer]) -> Result<Vec<Layer>> {
    let saved = Saved::at(from).ok_or_else(|| {
        Error::input(format!(
            "--from {} is no checkpoint and no run. To start from a model's weights, give model={0}",
            from.display()
        ))
    })?;
    let mut parent = Layer::stored(&saved.config()?)?;
    parent.iter_mut().for_each(leave_out_default_lr);
    if recipe.is_empty() {
        let source = Source::Rule("a branch has a folder of its own".to_owned());
        let entries = vec![Entry::new("output", Value::Null, source.clone().into())];
        return Ok([parent, vec![Layer { source, entries }]].concat());
    }
    let only = |keys: &[&str]| {
        let mut layers = parent.clone();
        for layer in &mut layers {
            layer.entries.retain(|entry| keys.iter().any(|key| is_inside(&entry.key, key)));
        }
        layers
    };
    Ok([&only(&OF_MODEL), recipe, &only(&["model"])].concat())
}

/// RL and supervised steps each have a default of their own, and a branch may go from the one to the other.
fn leave_out_default_lr(layer: &mut Layer) {
    const LR: &str = "optimizer.lr";
    let is_supervised =
        layer.entries.iter().any(|entry| entry.key == "algorithm.objective" && entry.value == "nll");
    let default =
        if is_supervised { Some(SUPERVISED_LR) } else { schema::find(LR).and_then(|lr| lr.default.as_f64()) };
    layer.entries.retain(|entry| entry.key != LR || entry.value.as_f64() != default);
}
