//! Which files of a data set hold a split. These are the rules of the `datasets` library: the `configs` in the
//! header of README.md if there are any, else the names of the files.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use globset::{GlobBuilder, GlobSet};
use serde::Deserialize;
use serde_json::Value;

use crate::support::error::{Error, Result};

/// The extensions of each format that can be read, the preferred one first.
const FORMATS: [&[&str]; 4] = [&["parquet"], &["jsonl", "json"], &["csv"], &["tsv"]];
const METADATA: [&str; 4] = ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"];

const SHARD: &str = "data/*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*";
const SPLIT_WORDS: [(&str, &str); 3] = [
    ("train", "{train,training}"),
    ("validation", "{validation,valid,dev,val}"),
    ("test", "{test,testing,eval,evaluation}"),
];
/// `W` is one of a split's words, and `_` is what may stand between it and the rest of a name.
const IN_FOLDER_NAME: &[&str] = &["**/W/**", "**/W_*/**", "**/*_W/**", "**/*_W_*/**"];
const IN_FILE_NAME: &[&str] = &["**/W_*", "**/*_W_*"];
const SEPARATOR: &str = "[-._ 0-9]";

#[derive(Default, Deserialize)]
struct Card {
    configs: Option<Vec<Subset>>,
}

#[derive(Default, Deserialize)]
struct Subset {
    config_name: String,
    data_dir: Option<String>,
    data_files: Option<DataFiles>,
    #[serde(default)]
    default: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum DataFiles {
    AllTrain(Patterns),
    List(Vec<SplitFiles>),
    Map(BTreeMap<String, Patterns>),
}

#[derive(Deserialize)]
struct SplitFiles {
    /// Text, or a number such as a year.
    split: Value,
    path: Patterns,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Patterns {
    One(String),
    Many(Vec<String>),
}

/// The files of each split.
type Splits<'a> = BTreeMap<String, Vec<&'a str>>;

/// The files of a split, among the sorted `files` of the data set `id` whose README.md is `card`.
pub fn select(
    id: &str,
    card: &str,
    files: &[&str],
    subset: Option<&str>,
    split: &str,
) -> Result<Vec<String>> {
    let unusable = |cause: String| {
        Error::input(format!("the data set {id} {cause}; download its files and give their path instead"))
    };
    let subsets = subsets(card).map_err(|error| unusable(format!("has a faulty README.md: {error}")))?;
    let chosen = choose(id, &subsets, subset)?;

    let folder =
        chosen.data_dir.as_deref().map_or("", |dir| dir.trim_start_matches("./").trim_end_matches('/'));
    let folder = if ["", "."].contains(&folder) { String::new() } else { format!("{folder}/") };
    let files: Vec<&str> =
        files.iter().filter_map(|file| file.strip_prefix(&folder)).filter(|file| is_data(file)).collect();
    let splits = match &chosen.data_files {
        Some(declared) => declared_splits(declared, &files),
        None => splits_by_name(&files),
    };
    let mut splits = splits.map_err(|error| unusable(format!("has a faulty README.md: {error}")))?;
    splits.retain(|_, files| !files.is_empty());

    let Some(first) = splits.keys().next() else {
        return Err(unusable("has no plain Parquet, JSON Lines, JSON, CSV or TSV file".into()));
    };
    let Some(files) = splits.get(split) else {
        let known = list(splits.keys());
        let subset = &chosen.config_name;
        return Err(Error::input(format!(
            "the data set {id} has no split {split:?}, only {known}; name one, as in {id}:{subset}:{first}"
        )));
    };
    Ok(in_one_format(files).map(|file| format!("{folder}{file}")).collect())
}

/// Whether a file has the extension of a format that can be read.
pub fn is_data(file: &str) -> bool {
    format_of(file).is_some()
}

fn format_of(file: &str) -> Option<usize> {
    let extension = file.rsplit_once('.')?.1.to_lowercase();
    FORMATS.iter().position(|extensions| extensions.contains(&&*extension))
}

/// The same rows are often there in several formats. The one with the most files stands for them.
fn in_one_format<'a>(files: &[&'a str]) -> impl Iterator<Item = &'a str> {
    let of = |format: usize| files.iter().copied().filter(move |file| format_of(file) == Some(format));
    of((0..FORMATS.len()).min_by_key(|&format| Reverse(of(format).count())).unwrap_or(0))
}

/// The subsets in a card's YAML header, or the one that a data set has without them.
fn subsets(card: &str) -> Result<Vec<Subset>, String> {
    let is_rule = |line: &str| line.trim_end() == "---";
    let mut lines = card.trim_start_matches('\u{feff}').trim_start().lines();
    let mut header = String::new();
    if lines.next().is_some_and(is_rule) {
        header = lines.take_while(|line| !is_rule(line)).collect::<Vec<_>>().join("\n");
    }
    let card: Option<Card> = serde_saphyr::from_str(&header)
        .map_err(|error| error.to_string().lines().next().unwrap_or_default().to_owned())?;
    let declared = card.unwrap_or_default().configs.filter(|subsets| !subsets.is_empty());
    Ok(declared.unwrap_or_else(|| vec![Subset { config_name: "default".into(), ..Subset::default() }]))
}

fn choose<'a>(id: &str, subsets: &'a [Subset], wanted: Option<&str>) -> Result<&'a Subset> {
    let named = |name: &str| subsets.iter().find(|subset| subset.config_name == name);
    let chosen = match wanted {
        Some(name) => named(name),
        None if subsets.len() == 1 => subsets.first(),
        // `main` is our addition: it is GSM8K's usual subset, though its card does not say so.
        None => subsets.iter().find(|subset| subset.default).or(named("default")).or(named("main")),
    };
    chosen.ok_or_else(|| {
        let known = list(subsets.iter().map(|subset| &subset.config_name));
        let cause = match wanted {
            Some(name) => format!("has no subset {name:?}, only {known}"),
            None => format!("has several subsets: {known}"),
        };
        Error::input(format!("the data set {id} {cause}; write {id}:SUBSET, or {id}:SUBSET:SPLIT"))
    })
}

fn declared_splits<'a>(declared: &DataFiles, files: &[&'a str]) -> Result<Splits<'a>, globset::Error> {
    let name = |split: &Value| split.as_str().map_or_else(|| split.to_string(), String::from);
    let splits: Vec<(String, &Patterns)> = match declared {
        DataFiles::AllTrain(patterns) => vec![("train".into(), patterns)],
        DataFiles::List(list) => list.iter().map(|entry| (name(&entry.split), &entry.path)).collect(),
        DataFiles::Map(map) => map.iter().map(|(split, patterns)| (split.clone(), patterns)).collect(),
    };
    let resolve = |(split, patterns): (String, &Patterns)| match patterns {
        Patterns::One(pattern) => Ok((split, matching(std::slice::from_ref(pattern), files)?)),
        Patterns::Many(patterns) => Ok((split, matching(patterns, files)?)),
    };
    splits.into_iter().map(resolve).collect()
}

/// The first convention that any file follows decides for all of them.
fn splits_by_name<'a>(files: &[&'a str]) -> Result<Splits<'a>, globset::Error> {
    let mut splits = Splits::new();
    for shard in matching(&[SHARD.into()], files)? {
        let split = shard["data/".len()..].split('-').next().unwrap_or_default();
        splits.entry(split.into()).or_default().push(shard);
    }
    for convention in [IN_FOLDER_NAME, IN_FILE_NAME] {
        if splits.values().all(Vec::is_empty) {
            for (split, words) in SPLIT_WORDS {
                let spell = |pattern: &&str| pattern.replace('_', SEPARATOR).replace('W', words);
                splits.insert(
                    split.into(),
                    matching(&convention.iter().map(spell).collect::<Vec<_>>(), files)?,
                );
            }
        }
    }
    if splits.values().all(Vec::is_empty) {
        splits.insert("train".into(), matching(&["**".into()], files)?);
    }
    Ok(splits)
}

/// The files that each pattern matches in turn. Hidden files and metadata match only when named in full.
fn matching<'a>(patterns: &[String], files: &[&'a str]) -> Result<Vec<&'a str>, globset::Error> {
    let is_ordinary = |file: &str| {
        !file
            .split('/')
            .any(|part| part.starts_with('.') || part.starts_with("__") || METADATA.contains(&part))
    };
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    for pattern in patterns.iter().map(|pattern| pattern.trim_start_matches("./")) {
        let glob = GlobSet::new([GlobBuilder::new(pattern).literal_separator(true).build()?])?;
        let matches =
            files.iter().filter(|&&file| file == pattern || (is_ordinary(file) && glob.is_match(file)));
        found.extend(matches.filter(|&&file| seen.insert(file)));
    }
    Ok(found)
}

fn list<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 20;
    let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    names.take(SHOWN).map(String::as_str).collect::<Vec<_>>().join(", ") + &more
}
