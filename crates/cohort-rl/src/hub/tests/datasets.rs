use std::fs;

use super::fails;
use super::mock::{ID, Mock, Mode};
use crate::hub::{Hub, download_dataset, layout};
use crate::support::error::Result;

const TWO_SUBSETS: &str = "---
license: mit
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files:
  - {split: train, path: socratic/train-*}
---
# A title
---
";

fn two_subsets() -> Mock {
    Mock::new(&[
        ("README.md", TWO_SUBSETS),
        ("main/train-00000-of-00001.parquet", "train"),
        ("main/test-00000-of-00002.parquet", "test 0"),
        ("main/test-00001-of-00002.parquet", "test 1"),
        ("socratic/train-00000-of-00001.parquet", "socratic"),
    ])
}

/// The content of each file of `ID` followed by `suffix`.
fn contents(hub: &Hub, suffix: &str, default_split: &str) -> Result<Vec<String>> {
    let files = download_dataset(hub, &format!("{ID}{suffix}"), default_split)?;
    Ok(files.iter().map(|file| fs::read_to_string(file).unwrap()).collect())
}

/// `files` and the result are separated by spaces.
fn select(card: &str, files: &str, subset: Option<&str>, split: &str) -> Result<String> {
    let mut files: Vec<&str> = files.split(' ').collect();
    files.sort();
    Ok(layout::select(ID, card, &files, subset, split)?.join(" "))
}

#[test]
fn one_split_of_one_subset_is_downloaded() {
    let mock = two_subsets();
    let hub = mock.online();
    assert_eq!(contents(&hub, "", "train").unwrap(), ["train"]);
    assert_eq!(mock.state().downloads, ["README.md", "main/train-00000-of-00001.parquet"]);
    assert_eq!(contents(&hub, ":socratic", "train").unwrap(), ["socratic"]);
    for (suffix, default_split) in [("", "test"), (":main:test", "train"), ("::test", "train")] {
        assert_eq!(contents(&hub, suffix, default_split).unwrap(), ["test 0", "test 1"]);
    }
}

#[test]
fn a_wrong_name_is_answered_with_the_right_ones() {
    let mock = two_subsets();
    let hub = mock.online();
    fails(contents(&hub, ":mian", "train"), 2, &["no subset \"mian\"", "main, socratic"]);
    fails(contents(&hub, ":socratic", "test"), 2, &["no split \"test\"", "owner/name:socratic:train"]);
    fails(download_dataset(&hub, "owner/other", "train"), 2, &["no such data set"]);
    let requests = mock.state().requests;
    fails(download_dataset(&hub, "data/trian.jsonl", "train"), 2, &["there is no file data/trian.jsonl"]);
    assert_eq!(mock.state().requests, requests);
}

#[test]
fn a_split_that_is_cached_in_part_is_not_used_offline() {
    let mock = two_subsets();
    mock.state().mode = Mode::Failing("main/test-00001-of-00002.parquet");
    contents(&mock.online(), "", "train").unwrap();
    fails(contents(&mock.online(), "", "test"), 1, &["try again"]);
    assert_eq!(contents(&mock.offline(), "", "train").unwrap(), ["train"]);
    fails(contents(&mock.offline(), "", "test"), 2, &["lacks main/test-00001-of-00002.parquet"]);
}

/// The expected files are those that `datasets` 5.2 resolves.
#[test]
fn without_configs_the_names_decide() {
    let shards = "data/train-00000-of-00001.csv data/hard_set-00000-of-00001-ab12.csv test.csv";
    let cases = [
        ("train.csv test.csv", "test", "test.csv"),
        ("a.csv more/b.csv .hidden/c.csv __cache__/d.csv", "train", "a.csv more/b.csv"),
        ("rows.json dataset_infos.json", "train", "rows.json"),
        ("train.csv my_dev1.csv contest.csv testfile.csv", "validation", "my_dev1.csv"),
        ("train.csv eval.csv contest.csv testfile.csv", "test", "eval.csv"),
        ("data/training/a.csv data/test/train.csv train.csv", "train", "data/training/a.csv"),
        ("data/train_0.csv data/train_1.csv data/test.csv", "train", "data/train_0.csv data/train_1.csv"),
        (shards, "hard_set", "data/hard_set-00000-of-00001-ab12.csv"),
        ("train.jsonl train.parquet", "train", "train.parquet"),
    ];
    for (files, split, expected) in cases {
        assert_eq!(select("# No header", files, None, split).unwrap(), expected, "{files}");
    }
    fails(select("", shards, None, "test"), 2, &["only hard_set, train"]);
    fails(select("", "loader.py train.jsonl.gz", None, "train"), 2, &["no plain Parquet"]);
}

#[test]
fn every_form_of_configs_is_read() {
    let files = "a.csv b.csv en/train.csv en/test.csv en/deep/c.csv";
    let cases = [
        ("{config_name: x, data_files: a.csv}", "train", "a.csv"),
        ("{config_name: x, data_files: [b.csv, ./a.csv]}", "train", "b.csv a.csv"),
        ("{config_name: x, data_files: 'en/*.csv'}", "train", "en/test.csv en/train.csv"),
        ("{config_name: x, data_files: 'en/**/c.*'}", "train", "en/deep/c.csv"),
        ("{config_name: 2025, data_files: [{split: 2024, path: [b.csv]}]}", "2024", "b.csv"),
        ("{config_name: x, data_files: {test: b.csv}}", "test", "b.csv"),
        ("{config_name: x, data_dir: en}", "test", "en/test.csv"),
        ("{config_name: x, data_dir: en/, data_files: 'deep/*'}", "train", "en/deep/c.csv"),
        ("{config_name: x}, {config_name: z, data_files: b.csv, default: true}", "train", "b.csv"),
        ("{config_name: x}, {config_name: default, data_files: a.csv}", "train", "a.csv"),
    ];
    for (configs, split, expected) in cases {
        let card = format!("\u{feff}---\r\nconfigs: [{configs}]\r\n---\r\n");
        assert_eq!(select(&card, files, None, split).unwrap(), expected, "{configs}");
    }
    let undecided = "---\nconfigs: [{config_name: en}, {config_name: fr}]\n---";
    fails(select(undecided, files, None, "train"), 2, &["several subsets: en, fr", "owner/name:SUBSET"]);
    fails(select("---\nconfigs: [\n---", files, None, "train"), 2, &["faulty README.md"]);
}
