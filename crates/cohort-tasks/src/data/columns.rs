//! A row at rest.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Most rows are written without growing a buffer of this size.
const USUAL_BYTES: usize = 1024;

/// A row as compact JSON. As a map, each column would take some 200 bytes more, in every row of a data set.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Map<String, Value>", into = "Map<String, Value>")]
pub struct Columns {
    json: Box<str>,
    /// Only the rows that are looked into are kept as maps.
    map: OnceLock<Box<Map<String, Value>>>,
}

impl Columns {
    pub(crate) fn as_map(&self) -> &Map<String, Value> {
        self.map.get_or_init(|| Box::new(self.to_map()))
    }

    pub(crate) fn to_map(&self) -> Map<String, Value> {
        serde_json::from_str(&self.json).expect("a row is nested no deeper than JSON is parsed")
    }

    pub fn as_json(&self) -> &str {
        &self.json
    }

    pub(super) fn bytes(&self) -> usize {
        self.json.len()
    }
}

impl PartialEq for Columns {
    fn eq(&self, other: &Self) -> bool {
        self.json == other.json
    }
}

impl From<Map<String, Value>> for Columns {
    fn from(row: Map<String, Value>) -> Self {
        let mut json = Vec::with_capacity(USUAL_BYTES);
        serde_json::to_writer(&mut json, &row).expect("a row is JSON");
        Self { json: str::from_utf8(&json).expect("JSON is UTF-8").into(), map: OnceLock::new() }
    }
}

impl From<Columns> for Map<String, Value> {
    fn from(columns: Columns) -> Self {
        columns.to_map()
    }
}
