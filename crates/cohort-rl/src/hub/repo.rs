//! One repository: which files it has, on the hub or else in the cache, and getting them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use reqwest::StatusCode;
use serde::Deserialize;

use super::cache::{BRANCH, Cache, Listing, has_size, stays_inside};
use super::environment::Hub;
use super::fault::{Fault, Patience};
use super::http::Http;
use super::transfer::Transfer;
use crate::support::console::tell;
use crate::support::error::{Error, Result};

/// How models and data sets differ, in addresses and in messages.
pub struct Kind {
    /// In the hub's API and in the cache.
    plural: &'static str,
    /// Before the id, in the address of a page or a file.
    prefix: &'static str,
    noun: &'static str,
    /// What stands for one on disk.
    local: &'static str,
}

pub const MODEL: Kind = Kind { plural: "models", prefix: "", noun: "model", local: "folder" };
pub const DATASET: Kind =
    Kind { plural: "datasets", prefix: "datasets/", noun: "data set", local: "file or folder" };

pub struct Repo<'a> {
    hub: &'a Hub,
    kind: Kind,
    id: &'a str,
    cache: Cache,
}

/// A repository at one commit.
pub struct Snapshot<'a> {
    repo: &'a Repo<'a>,
    listing: Listing,
    /// None when only the cache is asked.
    http: Option<&'a Http<'a>>,
}

impl<'a> Repo<'a> {
    pub fn new(hub: &'a Hub, kind: Kind, id: &'a str) -> Result<Self> {
        if !is_id(id) {
            let Kind { noun, local, .. } = kind;
            return Err(Error::input(format!(
                "there is no {local} {id:?}; check the path, or name a {noun} on the hub as OWNER/NAME"
            )));
        }
        let cache = Cache::new(&hub.cache, &format!("{}--{}", kind.plural, id.replace('/', "--")));
        Ok(Self { hub, kind, id, cache })
    }

    /// What `pick` takes from the newest commit, or from the cached one if the hub cannot tell which that is.
    pub fn take<T>(&self, pick: impl Fn(&Snapshot) -> Result<T>) -> Result<T> {
        let Self { hub, id, kind: Kind { noun, local, .. }, .. } = self;
        let cached = self.cache.recall().map(|listing| pick(&Snapshot { repo: self, listing, http: None }));
        if hub.offline {
            return cached.unwrap_or_else(|| {
                Err(Error::input(format!(
                    "there is no {local} {id}, and no such {noun} in the cache; check the name, or unset \
                     HF_HUB_OFFLINE to download it"
                )))
            });
        }
        let cached = cached.and_then(Result::ok);
        let http = Http::new(hub)?;
        let patience = if cached.is_some() { Patience::NONE } else { Patience::FIRST_CONTACT };
        match self.list(&http, patience) {
            Ok(listing) => {
                let snapshot = Snapshot { repo: self, listing, http: Some(&http) };
                let picked = pick(&snapshot)?;
                // A cache that is complete may be read-only.
                self.cache.remember(&snapshot.listing).ok();
                Ok(picked)
            }
            Err(fault) => {
                let picked = cached.ok_or_else(|| self.explain(&fault))?;
                tell(format!(
                    "note: using the cached {id}, since {} did not serve it ({fault})",
                    hub.endpoint
                ));
                Ok(picked)
            }
        }
    }

    /// Lists the branch, since a mirror may list nothing else, and then makes sure that it has not moved.
    fn list(&self, http: &Http, patience: Patience) -> Result<Listing, Fault> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
            size: Option<u64>,
        }
        let commit = self.newest_commit(http, patience)?;
        let mut files = BTreeMap::new();
        let mut next = Some(self.api(http, "tree", "recursive=true"));
        while let Some(url) = next {
            let page = patience.retry(self.hub, || http.json::<Vec<Entry>>(&url))?;
            let entries =
                page.content.into_iter().filter(|entry| entry.r#type == "file" && stays_inside(&entry.path));
            files.extend(entries.filter_map(|entry| Some((entry.path, entry.size?))));
            next = page.next;
        }
        if self.newest_commit(http, patience)? != commit {
            return Err(Fault::Reply("it was updated while its files were being listed".into()));
        }
        Ok(Listing { commit, files })
    }

    fn newest_commit(&self, http: &Http, patience: Patience) -> Result<String, Fault> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let url = self.api(http, "revision", "expand=sha");
        let commit = patience.retry(self.hub, || http.json::<Revision>(&url))?.content.sha;
        let is_hash = !commit.is_empty() && commit.chars().all(|c| c.is_ascii_alphanumeric());
        if is_hash { Ok(commit) } else { Err(Fault::Reply("it names no commit".into())) }
    }

    fn api(&self, http: &Http, route: &str, query: &str) -> reqwest::Url {
        let mut url = http.url(&format!("api/{}/{}/{route}/{BRANCH}", self.kind.plural, self.id));
        url.set_query(Some(query));
        url
    }

    fn explain(&self, fault: &Fault) -> Error {
        let Self { id, hub: Hub { endpoint, cache, .. }, kind: Kind { prefix, noun, local, .. }, .. } = self;
        match fault {
            Fault::Status { is_gated: true, .. } => Error::input(format!(
                "the {noun} {id} is gated; accept its terms at {endpoint}/{prefix}{id}, and set HF_TOKEN to your \
                 access token"
            )),
            // The hub does not let on whether a repository is private or missing.
            Fault::Status {
                status: StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND,
                ..
            } => Error::input(format!(
                "there is no {local} {id}, and {endpoint} shows no such {noun}; check the name, or set HF_TOKEN \
                 to a valid access token if it is private"
            )),
            Fault::Status { status: StatusCode::TOO_MANY_REQUESTS, .. } => Error::failure(format!(
                "{endpoint} has had too many requests to serve {id}; try again later, or set HF_TOKEN"
            )),
            Fault::Network(cause) => Error::failure(format!(
                "cannot download {id} from {endpoint}: {cause}; check the network, or give a local {local} instead"
            )),
            Fault::Cache(error) => Error::failure(format!(
                "cannot store {id} in {}: {error}; make room there, or set HF_HOME to another folder",
                cache.display()
            )),
            _ => Error::failure(format!("cannot download {id} from {endpoint}: {fault}; try again later")),
        }
    }
}

impl Snapshot<'_> {
    pub fn folder(&self) -> PathBuf {
        self.repo.cache.snapshot(&self.listing.commit)
    }

    pub fn names(&self) -> Vec<&str> {
        self.listing.files.keys().map(String::as_str).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.listing.files.contains_key(name)
    }

    pub fn is_cached(&self, name: &str) -> bool {
        self.listing.files.get(name).is_some_and(|&size| has_size(&self.folder().join(name), size))
    }

    pub fn is_only_cache(&self) -> bool {
        self.http.is_none()
    }

    /// Refuses a model that lacks one of `names`.
    pub fn require(&self, names: &[&str]) -> Result<()> {
        match names.iter().find(|name| !self.has(name)) {
            None => Ok(()),
            Some(name) if self.is_only_cache() => Err(self.not_cached(name)),
            Some(name) => Err(Error::input(format!(
                "the model {} has no {name}; choose one in the transformers layout, with safetensors weights, \
                 or convert it with save_pretrained and give that folder",
                self.repo.id
            ))),
        }
    }

    /// The cached path of one of the listed files, downloaded if need be.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        let Repo { hub, kind, id, cache } = self.repo;
        let Listing { commit, files } = &self.listing;
        if !self.is_cached(name) {
            let http = self.http.ok_or_else(|| self.not_cached(name))?;
            let url = http.url(&format!("{}{id}/resolve/{commit}/{name}", kind.prefix));
            let transfer = Transfer { http, url, size: files[name], title: format!("{name} of {id}") };
            cache.store(commit, name, &transfer).map_err(|fault| match fault {
                Fault::Status { status, is_gated: false, .. } if status.is_client_error() => Error::failure(format!(
                    "{} lists {name} of {id}, but answers {status} when asked for it; check HF_TOKEN, or try \
                     again later",
                    hub.endpoint
                )),
                fault => self.repo.explain(&fault),
            })?;
        }
        Ok(self.folder().join(name))
    }

    fn not_cached(&self, name: &str) -> Error {
        let id = self.repo.id;
        Error::input(format!(
            "the cache lacks {name} of {id}, and HF_HUB_OFFLINE forbids downloads; unset it"
        ))
    }
}

/// The hub's rule for `OWNER/NAME` or `NAME`. Anything else can only be a path, and is never sent to it.
fn is_id(id: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_part = |part: &str| {
        part.starts_with(is_word)
            && part.ends_with(is_word)
            && part.chars().all(|c| is_word(c) || c == '-' || c == '.')
    };
    id.split('/').count() <= 2 && id.split('/').all(is_part) && !id.contains("..") && !id.contains("--")
}
