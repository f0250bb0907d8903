//! One self-contained page about a run, or comparing several. It reads only what is in their folders.

mod groups;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::run_folder::{CONFIG, METRICS, ROLLOUTS, WARNINGS};
use crate::settings;
use crate::support::error::{Error, Result};
use crate::support::jsonl::log_lines;

#[derive(Serialize)]
struct Run {
    name: String,
    settings: Map<String, Value>,
    /// Each figure's steps, and its values at them.
    series: BTreeMap<String, (Vec<u64>, Vec<f32>)>,
    warnings: Vec<Value>,
    groups: Vec<Vec<groups::Line>>,
}

pub fn page(folders: &[impl AsRef<Path>]) -> Result<String> {
    let runs = folders.iter().map(|folder| read(folder.as_ref())).collect::<Result<Vec<_>>>()?;
    // With no `<` in it, no text can end the element that holds it.
    let data = serde_json::to_string(&runs).map_err(Error::failure)?.replace('<', "\\u003c");
    Ok(format!(
        include_str!("page.html"),
        style = concat!(include_str!("uplot/uPlot.min.css"), include_str!("page.css")),
        script = concat!(include_str!("uplot/uPlot.iife.min.js"), include_str!("page.js")),
        data = data,
    ))
}

/// The numbers in a line of `metrics.jsonl`, named by their path: `reward`, `rewards/math`.
pub fn figures(line: &Value) -> Vec<(String, f64)> {
    fn collect(path: String, value: &Value, found: &mut Vec<(String, f64)>) {
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, value)| collect(format!("{path}/{name}"), value, found))
            }
            Value::Array(items) => {
                items.iter().zip(0..).for_each(|(item, at)| collect(format!("{path}/{at}"), item, found))
            }
            _ => found.extend(value.as_f64().map(|figure| (path, figure))),
        }
    }
    let mut found = Vec::new();
    for (name, value) in line.as_object().into_iter().flatten().filter(|(name, _)| *name != "step") {
        collect(name.clone(), value, &mut found);
    }
    found
}

fn read(folder: &Path) -> Result<Run> {
    if !folder.join(CONFIG).is_file() {
        return Err(Error::input(format!("{} is no run folder: it has no {CONFIG}", folder.display())));
    }
    let mut series: BTreeMap<String, (Vec<u64>, Vec<f32>)> = BTreeMap::new();
    for line in log_lines(&folder.join(METRICS)) {
        for (name, figure) in figures(&line) {
            // The loss of a supervised step says how the model does, unlike RL's.
            let name =
                if name == "loss" && line.get("examples").is_some() { "example_loss".into() } else { name };
            let (steps, values) = series.entry(name).or_default();
            steps.push(line["step"].as_u64().unwrap_or_default());
            values.push(figure as f32);
        }
    }
    Ok(Run {
        name: folder.display().to_string(),
        settings: settings::as_written(&folder.join(CONFIG))?,
        series,
        warnings: log_lines(&folder.join(WARNINGS)).collect(),
        groups: groups::sample(&folder.join(ROLLOUTS)).unwrap_or_default(),
    })
}
