//! What a Python reward tells `log_metric` and `log_extra`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::episode::{Episode, Group};

/// What one reward logged with one episode.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Logs {
    /// These belong to a whole call, and travel with its first episode.
    metrics: BTreeMap<String, Mean>,
    extra: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Mean {
    value: f64,
    count: usize,
}

impl Logs {
    pub(crate) fn is_empty(&self) -> bool {
        self.metrics.is_empty() && self.extra.is_empty()
    }

    /// By name, the mean of all the values that the rewards of `groups` logged.
    pub fn metrics<'a>(groups: impl IntoIterator<Item = &'a Group>) -> BTreeMap<String, f64> {
        let parts = groups.into_iter().flat_map(|group| &group.episodes).flat_map(|e| &e.score.parts);
        let mut means: BTreeMap<String, Mean> = BTreeMap::new();
        for (name, more) in parts.flat_map(|part| &part.logs.metrics) {
            let mean = means.entry(name.clone()).or_default();
            mean.count += more.count;
            mean.value += (more.value - mean.value) * (more.count as f64 / mean.count as f64);
        }
        means.into_iter().map(|(name, mean)| (name, mean.value)).collect()
    }

    /// Its value in each column that its rewards logged. Of two with one name, the later reward's stands.
    pub fn extra(episode: &Episode) -> Map<String, Value> {
        episode.score.parts.iter().flat_map(|part| part.logs.extra.clone()).collect()
    }
}
