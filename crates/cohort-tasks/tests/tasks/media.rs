//! Images, video and audio in data, and text that only looks like them.

use cohort_tasks::{DataOptions, Dataset, Reading, Result};
use serde_json::{Value, json};

use crate::support::*;

/// A file whose third row has these `columns` beside its prompt, or in place of it.
fn load_third(columns: Value, options: &DataOptions) -> Result<Dataset> {
    let plain = json!({"prompt": "Why?"});
    let mut row = columns;
    row.as_object_mut().unwrap().entry("prompt").or_insert("What is it?".into());
    load_with("rows.jsonl", format!("{plain}\n{plain}\n{row}"), options)
}

fn asking(part: Value) -> Value {
    json!([{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}])
}

#[test]
fn one_row_with_media_refuses_its_file_by_name() {
    for (columns, named) in [
        (json!({"prompt": asking(json!({"type": "image"}))}), "`prompt` holds an image"),
        (json!({"prompt": asking(json!({"type": "image", "text": ""}))}), "`prompt` holds an image"),
        (json!({"prompt": asking(json!({"type": "input_audio"})).to_string()}), "`prompt` holds audio"),
        (json!({"messages": asking(json!({"image": null, "video": "a"}))}), "`messages` holds a video"),
        (json!({"prompt": [{"role": "user", "content": "It?", "images": ["a"]}]}), "`prompt` holds an image"),
        (json!({"image": {"bytes": null, "path": null}}), "`image` holds an image"),
        (json!({"Images": "['shots/cat.JPG']"}), "`Images` holds an image"),
        (json!({"decoded_image": "iVBORw0KGgoAAAAN"}), "`decoded_image` holds an image"),
        (json!({"prompt": "Find x.<image>", "images": [{"image": "17"}]}), "`images` holds an image"),
        (json!({"audio": {"array": [0.5], "sampling_rate": 8000}}), "`audio` holds audio"),
    ] {
        assert_refused(
            load_third(columns, &DataOptions::default()),
            &["line 3", named, "only text", "remove"],
        );
    }
}

#[test]
fn text_that_only_looks_like_media_is_kept() {
    for columns in [
        json!({"image": "python:3.12-slim", "video": 3, "audio": null, "image_url": "https://example.com/a.png"}),
        json!({"prompt": "What does <image> do in SVG?", "images": [], "image": "A cat."}),
        json!({"prompt": asking(json!({"type": "text", "text": "So.", "image": null}))}),
        json!({"answer": [{"type": "image", "content": [{"type": "image"}]}], "file": "cat.png"}),
    ] {
        let dataset = load_third(columns, &DataOptions::default()).unwrap();
        assert_eq!(dataset.tasks.len(), 3);
        assert!(!dataset.remarks.lines().concat().contains("<image>"));
    }
    let bereft = load_third(json!({"prompt": "<image>Find x."}), &DataOptions::default()).unwrap();
    assert_mentions(&bereft.remarks.lines().concat(), &["its row has no image", "line 3"]);
}

#[test]
fn a_files_name_is_text_to_a_template_to_an_environment_and_to_a_run_that_began_with_it() {
    for options in [
        DataOptions { template: Some("Rename {{ image }}".into()), ..DataOptions::default() },
        DataOptions { prompt_is_optional: true, ..DataOptions::default() },
        DataOptions { reading: Reading::Second, ..DataOptions::default() },
    ] {
        let row = json!({"prompt": "Why?", "image": "cat.png"});
        assert_eq!(load_with("row.jsonl", row.to_string(), &options).unwrap().tasks.len(), 1);
    }
}
