//! Settings that hold paths.

use std::path::{Path, PathBuf};

use cohort_tasks::{AgentSpec, EnvSpec, RewardSpec, Source, Split, ToolsSpec};
use serde_json::Value;

use super::kind::Kind;

/// `value` with the paths that exist in `folder` spelled from there. Hub ids and program names are left alone.
pub fn anchor(kind: Kind, value: &Value, folder: &Path) -> Value {
    let in_folder = |text: &str| Some(folder.join(text)).filter(|path| path.exists()).map(to_value);
    let anchored = match (kind, value) {
        (Kind::Location | Kind::Locations, Value::String(text)) => in_folder(text),
        (Kind::Locations, Value::Array(list)) => {
            Some(list.iter().map(|item| anchor(kind, item, folder)).collect())
        }
        (Kind::Program, Value::String(text)) if text.contains('/') => in_folder(text),
        (Kind::Reward, Value::String(_) | Value::Object(_)) => Some(RewardSpec::anchor(value, folder)),
        (Kind::Rewards, Value::Array(list)) => {
            Some(list.iter().map(|reward| anchor(Kind::Reward, reward, folder)).collect())
        }
        (Kind::Environment, Value::String(text)) => {
            EnvSpec::parse(text).ok().and_then(|env| env.anchored(folder))
        }
        (Kind::Agent, Value::String(_) | Value::Array(_)) => {
            AgentSpec::parse(value).ok().map(|agent| agent.anchored(folder))
        }
        (Kind::Tools, _) => ToolsSpec::parse(value).ok().map(|tools| tools.anchored(folder)),
        _ => None,
    };
    anchored.unwrap_or_else(|| value.clone())
}

/// `value` without the folders of the code that it names, so that it stays the same when that is moved.
pub fn unanchored(kind: Kind, value: &Value) -> Value {
    match value {
        _ if !is_code(kind) => value.clone(),
        Value::String(text) => text.rsplit('/').next().into(),
        Value::Array(items) => items.iter().map(|item| unanchored(kind, item)).collect(),
        Value::Object(options) => {
            let names_code = |name: &str| matches!(name, "use" | "command");
            let option = |(name, value): (&String, &Value)| {
                (name.clone(), if names_code(name) { unanchored(kind, value) } else { value.clone() })
            };
            options.iter().map(option).collect()
        }
        _ => value.clone(),
    }
}

/// Of each Python file that `value` names.
pub fn code_checksums(kind: Kind, value: &Value) -> Vec<u32> {
    let within = |item| code_checksums(kind, item);
    match value {
        Value::String(text) if is_code(kind) => {
            let file = text.rfind(".py").map(|end| Path::new(&text[..end + ".py".len()]));
            Vec::from_iter(file.and_then(|file| std::fs::read(file).ok()).map(|code| crc32fast::hash(&code)))
        }
        Value::Array(items) => items.iter().flat_map(within).collect(),
        Value::Object(options) => options.values().flat_map(within).collect(),
        _ => Vec::new(),
    }
}

fn is_code(kind: Kind) -> bool {
    matches!(kind, Kind::Reward | Kind::Rewards | Kind::Environment | Kind::Agent | Kind::Tools)
}

/// Expands a leading `~/`, which shells leave alone after `data.train=`.
pub fn expand_home(kind: Kind, value: Value) -> Value {
    if let (Kind::Locations, Value::Array(list)) = (kind, &value) {
        return list.iter().map(|item| expand_home(kind, item.clone())).collect();
    }
    let is_path = matches!(kind, Kind::Location | Kind::Locations | Kind::Destination | Kind::Program);
    let expanded = || Some(std::env::home_dir()?.join(value.as_str()?.strip_prefix("~/")?));
    expanded().filter(|_| is_path).map_or(value.clone(), to_value)
}

pub fn is_hub_data(spec: &str) -> bool {
    matches!(Source::local(spec, Split::Train), Ok(None))
}

/// Whether it is data that a recipe can name but the user may not have: on the hub, or ALFWorld's download.
pub fn is_fetched_data(spec: &str) -> bool {
    is_hub_data(spec)
        || matches!(Source::local(spec, Split::Train), Ok(Some(Source::Games(games))) if games.is_download)
}

/// Whether local data has a test split apart from its training split.
pub fn has_test_split(spec: &str) -> bool {
    match (Source::local(spec, Split::Train), Source::local(spec, Split::Test)) {
        (Ok(Some(train)), Ok(Some(test))) => train != test,
        _ => false,
    }
}

/// The first of `runs/NAME-1`, `runs/NAME-2`, ... that does not exist.
pub fn fresh_output(name: &str) -> Value {
    let mut folders = (1u64..).map(|number| PathBuf::from(format!("runs/{name}-{number}")));
    to_value(folders.find(|folder| folder.symlink_metadata().is_err()).unwrap_or_default())
}

fn to_value(path: PathBuf) -> Value {
    path.components().collect::<PathBuf>().display().to_string().into()
}
