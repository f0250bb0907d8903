//! The names under which several test sets are reported.

use std::path::{Path, absolute};

/// Files and folders that are named for a split say nothing of what they hold.
const SPLITS: [&str; 8] = ["train", "test", "validation", "valid", "val", "dev", "eval", "data"];

/// Each is the same from any working directory, so that a resumed run logs under the names that it began with.
pub fn of(specs: &[String]) -> Vec<String> {
    let paths: Vec<Vec<String>> = specs.iter().map(|spec| telling_parts(spec)).collect();
    let mut names: Vec<String> = Vec::new();
    for parts in &paths {
        let has_twin = paths.iter().any(|other| other[0] == parts[0] && other != parts);
        let name = match parts.get(1).filter(|_| has_twin) {
            Some(outer) => format!("{outer}_{}", parts[0]),
            None => parts[0].clone(),
        };
        let numbered = (2..).map(|number| format!("{name}_{number}"));
        names.extend([name.clone()].into_iter().chain(numbered).find(|name| !names.contains(name)));
    }
    names
}

/// From the last part of the path to its first. Never empty.
fn telling_parts(spec: &str) -> Vec<String> {
    let path = Path::new(spec);
    let whole = match absolute(path) {
        Ok(whole) if path.is_file() => whole.with_extension(""),
        Ok(whole) if path.is_dir() => whole,
        _ => path.to_owned(),
    };
    // A shard, such as `test-00000-of-00001`, counts as its split.
    let is_telling = |part: &String| {
        let word = part.split_once("-0").map_or(part.as_str(), |(split, _)| split);
        !SPLITS.contains(&word) && !["/", ".", ".."].contains(&word)
    };
    let parts = whole.iter().rev().map(|part| part.to_string_lossy().into_owned());
    let parts: Vec<String> = parts.filter(is_telling).collect();
    if parts.is_empty() { vec!["test".to_owned()] } else { parts }
}
