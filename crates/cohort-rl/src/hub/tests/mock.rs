//! A hub on the loopback interface, with the routes, headers and statuses that `huggingface_hub` expects.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hf_hub::HFClientBuilder;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::hub::Hub;

pub const ID: &str = "owner/name";
pub const TOKEN: &str = "the-right-token";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Public,
    Private,
    Gated,
    /// Closes each connection without a word.
    Down,
    /// Keeps each connection open without a word.
    Silent,
    /// Answers the request for this file's content with an error.
    Failing(&'static str),
}

#[derive(Default)]
pub struct State {
    pub mode: Mode,
    pub files: BTreeMap<String, String>,
    /// A file that is committed just before the next listing is made.
    pub upload_while_listing: Option<(String, String)>,
    pub requests: usize,
    /// The files whose content was asked for.
    pub downloads: Vec<String>,
    held: Vec<TcpStream>,
}

/// One repository, served both as a model and as a data set, and an empty cache.
pub struct Mock {
    endpoint: String,
    state: Arc<Mutex<State>>,
    pub cache: TempDir,
}

impl Mock {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let files = files.iter().map(|&(name, content)| (name.into(), content.into())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = state.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(&served, stream)));
        Self { endpoint, state, cache: TempDir::new().unwrap() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn online(&self) -> Hub {
        self.hub("another-token", false, Duration::from_secs(60))
    }

    pub fn offline(&self) -> Hub {
        self.hub("another-token", true, Duration::from_secs(60))
    }

    pub fn hub(&self, token: &str, offline: bool, timeout: Duration) -> Hub {
        let builder =
            HFClientBuilder::new().endpoint(&self.endpoint).cache_dir(self.cache.path()).token(token);
        Hub::new(builder.retry_base_delay(Duration::from_millis(1)), offline, timeout).unwrap()
    }
}

fn serve(state: &Mutex<State>, mut stream: TcpStream) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some([method, target, _]) =
        request.first().and_then(|line| <[&str; 3]>::try_from(line.split(' ').collect::<Vec<_>>()).ok())
    else {
        return;
    };
    let mut state = state.lock().unwrap();
    state.requests += 1;
    match state.mode {
        Mode::Down => {}
        Mode::Silent => state.held.push(stream),
        _ => {
            let trusted = request.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
            let (status, headers, body) = state.answer(method, target.split('?').next().unwrap(), trusted);
            let head = format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\n", body.len());
            let body = if method == "HEAD" { "" } else { &body };
            write!(stream, "{head}Connection: close\r\n\r\n{body}").ok();
        }
    }
}

impl State {
    fn answer(&mut self, method: &str, path: &str, trusted: bool) -> (u16, String, String) {
        let refuse =
            |status, code| (status, format!("X-Error-Code: {code}\r\n"), json!({"error": code}).to_string());
        let commit = hash(&self.files);
        let route = path.split_once(&format!("/{ID}/")).filter(|_| trusted || self.mode != Mode::Private);
        let Some((prefix, route)) = route else { return refuse(401, "RepoNotFound") };
        let is_api = ["/api/models", "/api/datasets"].contains(&prefix);
        if is_api && route == "revision/main" {
            return (200, String::new(), json!({"id": ID, "sha": commit}).to_string());
        }
        if is_api && route == "tree/main" {
            self.files.extend(self.upload_while_listing.take());
            let entry = |(path, content): (&String, &String)| json!({"type": "file", "path": path, "size": content.len(), "oid": hash(content)});
            return (200, String::new(), Value::from_iter(self.files.iter().map(entry)).to_string());
        }
        let name = route.strip_prefix(&format!("resolve/{commit}/")).unwrap_or_default();
        let Some(content) = self.files.get(name) else { return refuse(404, "EntryNotFound") };
        if self.mode == Mode::Gated && !trusted {
            return refuse(401, "GatedRepo");
        }
        if method == "GET" {
            self.downloads.push(name.into());
            if matches!(self.mode, Mode::Failing(failing) if failing == name) {
                return refuse(503, "Unavailable");
            }
        }
        (200, format!("ETag: \"{}\"\r\nX-Repo-Commit: {commit}\r\n", hash(content)), content.clone())
    }
}

fn hash(value: &impl Hash) -> String {
    format!("{:040x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(value))
}
