//! One repository at one commit: which files it has, and getting them into the cache.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{env, fs, iter};

use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientBuilder, HFClientSync, HFError, HFRepositorySync, HFResult, RepoType, RepoTypeAny};

use super::progress::Bar;
use crate::console::tell;
use crate::error::{Error, Result};

const BRANCH: &str = "main";
const DEFAULT_TIMEOUT_SECONDS: u32 = 10;
const RETRIES: usize = 2;

/// The hub, or a mirror of it, and the local cache.
pub struct Hub {
    client: HFClientSync,
    endpoint: String,
    cache: PathBuf,
    offline: bool,
}

impl Hub {
    /// hf-hub reads the endpoint, the token and the cache's place from the environment, but not these two.
    pub fn from_env() -> Result<Self> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let offline = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
        let offline =
            offline.is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|value| value.parse().ok());
        let timeout = Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into());
        Self::new(HFClientBuilder::new(), offline, timeout)
    }

    /// `timeout` is the longest silence to wait through, not the length of a download.
    pub fn new(builder: HFClientBuilder, offline: bool, timeout: Duration) -> Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("cohort/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(timeout)
            .read_timeout(timeout);
        let connect = || {
            let client = builder.client(http.build()?).retry_max_attempts(RETRIES).build()?;
            let (endpoint, cache) = (client.endpoint().to_owned(), client.cache_dir().to_owned());
            Ok(Self { client: HFClientSync::from_inner(client)?, endpoint, cache, offline })
        };
        connect().map_err(|error| match error {
            HFError::Url(error) => {
                Error::input(format!("HF_ENDPOINT is not an address ({error}); start it with https://"))
            }
            error => Error::failure(format!("cannot set up downloads: {}", root_cause(&error))),
        })
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Model,
    Dataset,
}

impl Kind {
    /// What it is called on the hub, and what stands for it on disk.
    fn nouns(self) -> (&'static str, &'static str) {
        match self {
            Self::Model => ("model", "folder"),
            Self::Dataset => ("data set", "file or folder"),
        }
    }
}

/// The size of each file, by its path in the repository.
type Listing = BTreeMap<String, u64>;

pub struct Repo<'a> {
    hub: &'a Hub,
    kind: Kind,
    id: &'a str,
    remote: HFRepositorySync<RepoTypeAny>,
    /// The repository's folder in the cache.
    home: PathBuf,
    /// Pinned, so that an upload during our download cannot mix two versions.
    commit: String,
    files: Listing,
    /// Why the hub is not being asked, when only the cache is.
    cut_off: Option<String>,
}

impl<'a> Repo<'a> {
    /// The newest commit, or the cached one if the hub cannot tell.
    pub fn open(hub: &'a Hub, kind: Kind, id: &'a str) -> Result<Self> {
        let (noun, local) = kind.nouns();
        if !is_id(id) {
            return Err(Error::input(format!(
                "there is no {local} {id:?}; check the path, or name a {noun} on the hub as OWNER/NAME"
            )));
        }
        let repo_type = match kind {
            Kind::Model => RepoTypeAny::Model,
            Kind::Dataset => RepoTypeAny::Dataset,
        };
        let (owner, name) = hf_hub::split_id(id);
        let mut repo = Self {
            hub,
            kind,
            id,
            remote: hub.client.repository(repo_type, owner, name),
            home: hub.cache.join(format!("{}--{}", repo_type.plural(), id.replace('/', "--"))),
            commit: String::new(),
            files: Listing::new(),
            cut_off: None,
        };
        if hub.offline {
            repo.cut_off = Some("HF_HUB_OFFLINE forbids downloads; unset it".into());
            repo.list_cache().ok_or_else(|| {
                Error::input(format!(
                    "there is no {local} {id}, and no such {noun} in the cache; check the name, or unset \
                     HF_HUB_OFFLINE to download it"
                ))
            })?;
        } else if let Err(error) = repo.list_hub() {
            repo.list_cache().ok_or_else(|| repo.explain(&error))?;
            let why = format!("{} did not serve it ({})", hub.endpoint, root_cause(&error));
            tell(format!("note: using the cached {id}, since {why}"));
            repo.cut_off = Some(format!("{why}; check the network and HF_TOKEN"));
        }
        Ok(repo)
    }

    pub fn names(&self) -> Vec<&str> {
        self.files.keys().map(String::as_str).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Refuses a model that lacks one of `names`.
    pub fn require(&self, names: &[&str]) -> Result<()> {
        match names.iter().find(|name| !self.has(name)) {
            None => Ok(()),
            Some(name) if self.cut_off.is_some() => Err(self.not_cached(name)),
            Some(name) => Err(Error::input(format!(
                "the model {} has no {name}; choose one in the transformers layout, with safetensors weights, \
                 or convert it with save_pretrained and give that folder",
                self.id
            ))),
        }
    }

    /// The cached path of one of the listed files, downloaded if need be.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        let (path, size) = (self.snapshot().join(name), self.files[name]);
        let is_whole = || fs::metadata(&path).is_ok_and(|file| file.len() == size);
        if is_whole() {
            return Ok(path);
        }
        if self.cut_off.is_some() {
            return Err(self.not_cached(name));
        }
        discard(&path);
        let bar = Bar::start(self.id, name, size);
        let download = self.remote.download_file().filename(name).revision(&self.commit);
        download.progress(bar).send().map_err(|error| self.explain(&error))?;
        if is_whole() {
            return Ok(path);
        }
        // hf-hub stores the body of an error reply as if it were the file.
        discard(&path);
        Err(Error::failure(format!("{} sent a damaged {name} of {}; try again", self.hub.endpoint, self.id)))
    }

    /// Makes this commit the one that is used offline, here and by Python, and gives its folder.
    pub fn finish(self) -> PathBuf {
        if self.cut_off.is_none() {
            // A cache that is complete may be read-only.
            let listing = serde_json::Value::from_iter(self.files.clone()).to_string();
            replace(&self.listing_path(), &listing)
                .and_then(|()| replace(&self.ref_path(), &self.commit))
                .ok();
        }
        self.snapshot()
    }

    /// Lists the branch, since a mirror may list nothing else, and then makes sure that it has not moved.
    fn list_hub(&mut self) -> HFResult<()> {
        self.commit = self.newest_commit()?;
        let entries = self.remote.list_tree().revision(BRANCH).recursive(true).send()?;
        if self.newest_commit()? != self.commit {
            return Err(HFError::Other("it was updated while its files were being listed".into()));
        }
        for entry in entries {
            if let RepoTreeEntry::File { path, size, .. } = entry
                && stays_inside(&path)
            {
                self.files.insert(path, size);
            }
        }
        Ok(())
    }

    fn newest_commit(&self) -> HFResult<String> {
        let (client, (owner, name), sha) = (&self.hub.client, hf_hub::split_id(self.id), vec!["sha".into()]);
        let commit = match self.kind {
            Kind::Model => client.model(owner, name).info().revision(BRANCH).expand(sha).send()?.sha,
            Kind::Dataset => client.dataset(owner, name).info().revision(BRANCH).expand(sha).send()?.sha,
        };
        commit.filter(|sha| stays_inside(sha)).ok_or(HFError::malformed_response("the commit"))
    }

    /// The listing saved by `finish` tells a split that is cached in part from a small one. A cache that only
    /// Python has filled has none, and is taken as it is.
    fn list_cache(&mut self) -> Option<()> {
        self.commit = fs::read_to_string(self.ref_path()).ok()?.trim().to_owned();
        match fs::read(self.listing_path()) {
            Ok(saved) => self.files = serde_json::from_slice(&saved).ok()?,
            Err(_) => list_folder(&self.snapshot(), "", &mut self.files).ok()?,
        }
        Some(())
    }

    fn snapshot(&self) -> PathBuf {
        self.home.join("snapshots").join(&self.commit)
    }

    fn ref_path(&self) -> PathBuf {
        self.home.join("refs").join(BRANCH)
    }

    fn listing_path(&self) -> PathBuf {
        self.home.join(".cohort").join(format!("{}.json", self.commit))
    }

    fn not_cached(&self, name: &str) -> Error {
        let why = self.cut_off.as_deref().unwrap_or_default();
        let message = format!("the cache lacks {name} of {}, and {why}", self.id);
        if self.hub.offline { Error::input(message) } else { Error::failure(message) }
    }

    fn explain(&self, error: &HFError) -> Error {
        let (Self { id, hub: Hub { endpoint, cache, .. }, .. }, (noun, local)) = (self, self.kind.nouns());
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context }
                if context.error_code.as_deref() == Some("GatedRepo") =>
            {
                let page = format!("{endpoint}/{}{id}", self.remote.repo_type().url_prefix());
                Error::input(format!(
                    "the {noun} {id} is gated; accept its terms at {page}, and set HF_TOKEN to your access token"
                ))
            }
            // The hub does not let on whether a repository is private or missing.
            HFError::AuthRequired { .. }
            | HFError::Forbidden { .. }
            | HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. } => Error::input(format!(
                "there is no {local} {id}, and {endpoint} shows no such {noun}; check the name, or set HF_TOKEN \
                 to a valid access token if it is private"
            )),
            HFError::Request { .. } => Error::failure(format!(
                "cannot download {id} from {endpoint}: {}; check the network, or give a local {local} instead",
                root_cause(error)
            )),
            HFError::RateLimited { .. } => Error::failure(format!(
                "{endpoint} has had too many requests to serve {id}; wait a few minutes, or set HF_TOKEN"
            )),
            HFError::CacheLockTimeout { .. } => {
                Error::failure(format!("another program is downloading {id}; try again when it has finished"))
            }
            HFError::Io(error) => Error::failure(format!(
                "cannot store {id} in {}: {error}; make room there, or set HF_HOME to another folder",
                cache.display()
            )),
            error => Error::failure(format!("cannot download {id}: {error}; try again later")),
        }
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

/// Names from the server become paths in the cache.
fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn list_folder(folder: &Path, prefix: &str, files: &mut Listing) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.file_type()?.is_dir() {
            list_folder(&entry.path(), &format!("{name}/"), files)?;
        } else {
            files.insert(name, fs::metadata(entry.path()).map_or(0, |file| file.len()));
        }
    }
    Ok(())
}

/// Removes a damaged file: its link in the snapshot, and the blob behind it.
fn discard(link: &Path) {
    fs::canonicalize(link).and_then(fs::remove_file).ok();
    fs::remove_file(link).ok();
}

/// Writes a small file in one step, since other programs read the cache.
fn replace(path: &Path, content: &str) -> std::io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension(std::process::id().to_string());
    fs::write(&draft, content)?;
    fs::rename(draft, path)
}

fn root_cause(error: &HFError) -> String {
    let chain = iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    chain.last().unwrap_or(error).to_string()
}
