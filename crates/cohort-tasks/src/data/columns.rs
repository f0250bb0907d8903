//! A row at rest.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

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
        Self { json: Value::Object(row).to_string().as_str().into(), map: OnceLock::new() }
    }
}

impl From<Columns> for Map<String, Value> {
    fn from(columns: Columns) -> Self {
        columns.to_map()
    }
}
