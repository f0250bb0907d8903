//! Finds images, video and audio in a row. The model would read only the text around them, and learn to guess.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::literal::structured;
use super::rows::is_blank;
use crate::episode::same_name;
use crate::error::{Error, Result, excerpt};

struct Medium {
    /// What its columns, its content parts and its placeholder are named after.
    word: &'static str,
    noun: &'static str,
}

const MEDIA: [Medium; 3] = [
    Medium { word: "image", noun: "an image" },
    Medium { word: "video", noun: "a video" },
    Medium { word: "audio", noun: "audio" },
];

/// What is known to be meant as text, though it looks like media.
#[derive(Default)]
pub(super) struct MediaCheck {
    /// The columns that the settings put into a prompt, or take an answer from.
    pub text_columns: Vec<String>,
    /// An environment, an agent or a tool may open a file for itself.
    pub allows_file_names: bool,
}

/// For a line of input or a request, whose messages or other fields may hold media.
pub fn refuse_media(fields: &Map<String, Value>) -> Result<()> {
    MediaCheck::default().refuse(fields)
}

impl MediaCheck {
    pub fn refuse(&self, row: &Map<String, Value>) -> Result<()> {
        for (name, cell) in row {
            let cell = structured(cell);
            let in_messages = cell.as_array().into_iter().flatten().find_map(medium_in_message);
            let Some(medium) = in_messages.or_else(|| self.medium_in_column(name, &cell, row)) else {
                continue;
            };
            let name = excerpt(name);
            let fix = match in_messages {
                Some(_) => format!("remove the {} from the message", medium.word),
                None => format!("remove `{name}` if the text is enough"),
            };
            return Err(Error::input(format!(
                "`{name}` holds {}, and Cohort gives a model only text, even one with a vision tower; {fix}, or put \
                 what it conveys into words",
                medium.noun
            )));
        }
        Ok(())
    }

    /// A name is not enough: a column `image` may name a container, or hold a caption.
    fn medium_in_column(
        &self,
        name: &str,
        cell: &Value,
        row: &Map<String, Value>,
    ) -> Option<&'static Medium> {
        let medium = named_in(name)?;
        // Other trainers show the model only these. A column such as `image_url` may be a mere reference.
        let is_shown = [medium.word, &format!("{}s", medium.word)].iter().any(|usual| same_name(name, usual))
            && !self.text_columns.iter().any(|other| same_name(name, other));
        // verl and LLaMA-Factory mark where each item of the list goes.
        let has_placeholders = || {
            let placeholder = format!("<{}>", medium.word);
            cell.as_array().is_some_and(|items| !items.iter().all(is_blank))
                && row.values().any(|other| any_text(other, &|text| text.contains(&placeholder)))
        };
        let names_file = || !self.allows_file_names && any_text(cell, &is_file_name);
        (is_embedded(cell) || is_shown && (has_placeholders() || names_file())).then_some(medium)
    }
}

/// Whether a text begins as one does whose image has been taken away.
pub(super) fn has_lone_placeholder(row: &Map<String, Value>) -> bool {
    row.values().any(|cell| any_text(cell, &|text| text.starts_with("<image>")))
}

/// The medium that is a word of `name`, as in `images`, `image_url` and `input_audio`.
fn named_in(name: &str) -> Option<&'static Medium> {
    let mut words =
        name.split(|c: char| !c.is_ascii_alphabetic()).map(|word| word.trim_end_matches(['s', 'S']));
    words.find_map(|word| MEDIA.iter().find(|medium| word.eq_ignore_ascii_case(medium.word)))
}

/// In a part of its content, or beside that, where Ollama's API has `images`.
fn medium_in_message(message: &Value) -> Option<&'static Medium> {
    message.get("role").or(message.get("from"))?;
    let parts = message.get("content").or(message.get("value")).and_then(Value::as_array);
    let in_part = |part: &Value| match part["type"].as_str() {
        Some(kind) => named_in(kind),
        None => {
            part.as_object()?.iter().filter(|(_, field)| !is_blank(field)).find_map(|(key, _)| named_in(key))
        }
    };
    let beside = || named_in("images").filter(|_| !is_blank(&message["images"]));
    parts.into_iter().flatten().find_map(in_part).or_else(beside)
}

/// As the `datasets` library stores media, or in base 64, which is also how Parquet's bytes are read.
fn is_embedded(cell: &Value) -> bool {
    /// A data URL, or the first bytes of a PNG, JPEG, GIF, or WebP or WAV file.
    const STARTS: [&str; 7] =
        ["data:image/", "data:video/", "data:audio/", "iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR"];
    match cell {
        Value::String(text) => STARTS.iter().any(|start| text.starts_with(start)),
        Value::Array(items) => items.iter().any(is_embedded),
        Value::Object(fields) => {
            let has = |name| fields.contains_key(name);
            has("bytes") && (has("path") || fields["bytes"].is_string())
                || has("array") && has("sampling_rate")
                || fields.values().any(is_embedded)
        }
        _ => false,
    }
}

fn is_file_name(text: &str) -> bool {
    static ENDING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg|m4a)(\?\S*)?$")
            .expect("a valid pattern")
    });
    !text.contains('\n') && ENDING.is_match(text)
}

fn any_text(value: &Value, is_wanted: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => is_wanted(text),
        Value::Array(items) => items.iter().any(|item| any_text(item, is_wanted)),
        Value::Object(fields) => fields.values().any(|field| any_text(field, is_wanted)),
        _ => false,
    }
}
