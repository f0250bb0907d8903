//! The fields of a `config.json`, each read with a message that names it.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The error is the cause. The caller adds the file's path.
pub type Result<T> = std::result::Result<T, String>;

pub struct ConfigFile(Map<String, Value>);

impl ConfigFile {
    pub fn new(fields: Map<String, Value>) -> Self {
        Self(fields)
    }

    /// Fills in the fields that the file leaves out, as the family's config class does. A null stays.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().expect("defaults are an object") {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    /// A null counts as absent.
    pub fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| !value.is_null())
    }

    /// `None` for a field that is absent or null.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0.get(key).cloned().unwrap_or_default())
            .map_err(|cause| format!("in `{key}`: {cause}; download it again"))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| format!("`{key}` is missing; download it again"))
    }

    pub fn is_on(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)? == Some(true))
    }

    /// The limits are far above any real model's, and keep every size computed from these within 64 bits.
    pub fn size(&self, key: &str, limit: usize) -> Result<usize> {
        within(key, self.required(key)?, limit)
    }

    /// The same, for a field that follows from others when it is absent or null.
    pub fn size_or(&self, key: &str, otherwise: usize, limit: usize) -> Result<usize> {
        within(key, self.optional(key)?.unwrap_or(otherwise), limit)
    }

    pub fn positive(&self, key: &str, otherwise: f32) -> Result<f32> {
        match self.optional::<f32>(key)?.unwrap_or(otherwise) {
            number if number.is_normal() && number > 0.0 => Ok(number),
            _ => Err(format!("`{key}` must be a positive number")),
        }
    }

    pub fn refuse_if_on(&self, key: &str) -> Result<()> {
        if self.is_on(key)? { Err(unsupported(&format!("`{key}`"))) } else { Ok(()) }
    }

    /// For a field that transformers does not read, or that the decoder cannot follow, unless it is one of `values`.
    pub fn refuse_unless(&self, key: &str, values: &[Value]) -> Result<()> {
        let other = self.optional::<Value>(key)?.filter(|value| !values.contains(value));
        other.map_or(Ok(()), |value| Err(unsupported(&format!("`{key}` {value}"))))
    }

    /// For a field that holds a list of names.
    pub fn refuse_names(&self, key: &str, is_supported: impl Fn(&str) -> bool) -> Result<()> {
        let names: Vec<String> = self.optional(key)?.unwrap_or_default();
        let other = names.iter().find(|name| !is_supported(name));
        other.map_or(Ok(()), |name| Err(unsupported(&format!("`{key}` {name:?}"))))
    }
}

fn within(key: &str, value: usize, limit: usize) -> Result<usize> {
    match value {
        1.. if value <= limit => Ok(value),
        _ => Err(format!("`{key}` is {value}, and must be from 1 to {limit}")),
    }
}

pub fn unsupported(option: &str) -> String {
    format!("{option} is not supported; choose a model without it")
}
