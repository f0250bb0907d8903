//! The input of the commands that run a model on lines. It is read first, so that an image costs no download.

use std::path::Path;

use cohort_tasks::refuse_media;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::support::error::{Error, Result};
use crate::support::jsonl::{Reader, Records};

/// From the file `input`, or else from standard input.
pub fn read<T: DeserializeOwned>(input: Option<&Path>) -> Result<Records<T>> {
    Reader::open(input)?.read_all(|fields: Map<String, Value>| {
        refuse_media(&fields)?;
        serde_json::from_value(fields.into()).map_err(Error::input)
    })
}
