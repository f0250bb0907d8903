//! `cohort algorithms`: lists the presets, or prints one.

use cohort_algo::{PRESETS, Preset, Settings};
use serde_json::Value;

use crate::support::console::print;
use crate::support::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Print every setting of this algorithm as YAML, ready to paste into a recipe
    name: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(name) = args.name {
        return print(&yaml(Preset::named(&name).map_err(Error::input)?));
    }
    let width = PRESETS.iter().map(|preset| preset.name.len()).max().unwrap_or(0);
    let line = |preset: &Preset| format!("{:width$}  {}\n", preset.name, preset.summary);
    print(&PRESETS.iter().map(line).collect::<String>())
}

fn yaml(preset: &Preset) -> String {
    let Preset { name, summary, source, .. } = preset;
    let mut text = format!("# {summary}.\n# Source: {source}\nalgorithm:\n  preset: {name}\n");
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let defaults = Settings::default().to_map();
    for (name, value) in preset.settings().to_map() {
        let default = &defaults[&name];
        let note = if value == *default { String::new() } else { format!("  # grpo: {}", plain(default)) };
        text += &format!("  {name}: {}{note}\n", plain(&value));
    }
    text
}
