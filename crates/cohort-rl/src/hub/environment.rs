//! Where the hub and the cache are, by the variables that `huggingface_hub` reads.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const ENDPOINT: &str = "https://huggingface.co";
const TIMEOUT_SECONDS: u32 = 10;

/// The hub, or a mirror of it, and the local cache.
pub struct Hub {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    /// The longest silence to wait through, not the length of a download.
    pub timeout: Duration,
    /// The unit of the waits between tries: a second, unless a test shortens it.
    pub second: Duration,
}

impl Hub {
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        // The first of `names` that is set.
        let text =
            |names: &[&str]| names.iter().find_map(|name| lookup(name).filter(|text| !text.is_empty()));
        let is_on = |names: &[&str]| {
            text(names).is_some_and(|word| ["1", "ON", "YES", "TRUE"].contains(&&*word.to_uppercase()))
        };
        let user = env::home_dir().unwrap_or_default();
        let path = |names: &[&str]| {
            text(names)
                .map(|path| path.strip_prefix("~/").map_or(PathBuf::from(&path), |rest| user.join(rest)))
        };
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user.join(".cache"));
        let home = path(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let saved_token = || fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token"))).ok();
        let token = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(saved_token)
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]));
        let seconds = text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse().ok());
        Self {
            endpoint: text(&["HF_ENDPOINT"]).unwrap_or(ENDPOINT.into()).trim_end_matches('/').to_owned(),
            token,
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            timeout: Duration::from_secs(seconds.unwrap_or(TIMEOUT_SECONDS).into()),
            second: Duration::from_secs(1),
        }
    }
}
