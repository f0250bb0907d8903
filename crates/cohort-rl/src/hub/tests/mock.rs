//! A hub on the loopback interface, with the routes, headers and statuses that `huggingface_hub` expects.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::hub::Hub;

pub const ID: &str = "owner/name";
/// The repository's earlier name, which the hub redirects.
pub const OLD_ID: &str = "owner/old";
const TOKEN: &str = "the-right-token";
const FILES_PER_PAGE: usize = 4;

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
    /// The same, but with the status of success.
    ErrorPage(&'static str),
}

/// What befalls one request for the weights' content.
#[derive(Clone, Copy)]
pub enum Mishap {
    /// The connection closes after this many bytes.
    Dropped(usize),
    /// It falls silent after this many.
    Stalled(usize),
    RangeIgnored,
}

#[derive(Default)]
pub struct State {
    pub mode: Mode,
    pub files: BTreeMap<String, String>,
    /// A file that is committed just before the next listing is made.
    pub upload_while_listing: Option<(String, String)>,
    /// The status and headers of the next answers, whatever is asked.
    pub interruptions: VecDeque<(u16, String)>,
    pub mishaps: VecDeque<Mishap>,
    /// The address of another server, which holds the files' content as Xet's bridge does.
    pub storage: Option<String>,
    pub requests: usize,
    pub requests_with_token: usize,
    /// The files whose content was asked for.
    pub downloads: Vec<String>,
    /// The byte from which the weights were asked for, each time.
    pub starts: Vec<usize>,
    held: Vec<TcpStream>,
}

struct Request {
    method: String,
    path: String,
    query: String,
    token: Option<String>,
    start: usize,
}

struct Answer {
    status: u16,
    headers: String,
    body: String,
    mishap: Option<Mishap>,
}

/// One repository, served both as a model and as a data set, and an empty cache.
pub struct Mock {
    pub endpoint: String,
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
        Hub {
            endpoint: self.endpoint.clone(),
            token: Some("another-token".into()),
            cache: self.cache.path().into(),
            offline: false,
            timeout: Duration::from_secs(60),
            second: Duration::ZERO,
        }
    }

    pub fn offline(&self) -> Hub {
        Hub { offline: true, ..self.online() }
    }

    pub fn trusted(&self) -> Hub {
        Hub { token: Some(TOKEN.into()), ..self.online() }
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let after = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let mut words = lines.first()?.split(' ');
    let method = words.next()?.to_owned();
    let mut target = words.next()?.split('?');
    Some(Request {
        method,
        path: target.next()?.replace("%20", " ").replace("%23", "#"),
        query: target.collect(),
        token: after("authorization: Bearer ").map(str::to_owned),
        start: after("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
    })
}

fn serve(state: &Mutex<State>, mut stream: TcpStream) {
    let Some(request) = read_request(&stream) else { return };
    let mut state = state.lock().unwrap();
    state.requests += 1;
    state.requests_with_token += usize::from(request.token.is_some());
    match state.mode {
        Mode::Down => {}
        Mode::Silent => state.held.push(stream),
        _ => {
            let Answer { status, headers, body, mishap } = state.answer(&request);
            let head = format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\n", body.len());
            let sent = match mishap {
                _ if request.method == "HEAD" => "",
                Some(Mishap::Dropped(bytes) | Mishap::Stalled(bytes)) => &body[..bytes],
                _ => &body,
            };
            write!(stream, "{head}Connection: close\r\n\r\n{sent}").ok();
            if let Some(Mishap::Stalled(_)) = mishap {
                state.held.push(stream);
            }
        }
    }
}

impl Answer {
    fn new(status: u16, headers: impl ToString, body: impl ToString) -> Self {
        Self { status, headers: headers.to_string(), body: body.to_string(), mishap: None }
    }

    fn refusal(status: u16, code: &str) -> Self {
        Self::new(status, format!("X-Error-Code: {code}\r\n"), json!({"error": code}))
    }
}

impl State {
    pub fn commit(&self) -> String {
        hash(&self.files)
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let Request { path, query, .. } = request;
        if let Some((status, headers)) = self.interruptions.pop_front() {
            return Answer::new(status, headers, "");
        }
        if path.contains(OLD_ID) {
            return Answer::new(307, format!("Location: {}?{query}\r\n", path.replace(OLD_ID, ID)), "");
        }
        let is_trusted = request.token.as_deref() == Some(TOKEN);
        let commit = self.commit();
        let route = path.split_once(&format!("/{ID}/")).filter(|_| is_trusted || self.mode != Mode::Private);
        let Some((prefix, route)) = route else { return Answer::refusal(401, "RepoNotFound") };
        let is_api = ["/api/models", "/api/datasets"].contains(&prefix);
        if is_api && route == "revision/main" {
            return Answer::new(200, "", json!({"id": ID, "sha": commit}));
        }
        if is_api && route == "tree/main" {
            return self.page(request);
        }
        let name = route.strip_prefix(&format!("resolve/{commit}/")).unwrap_or_default();
        let Some(content) = self.files.get(name) else { return Answer::refusal(404, "EntryNotFound") };
        if self.mode == Mode::Gated && !is_trusted {
            return Answer::refusal(401, "GatedRepo");
        }
        let etag = hash(content);
        match &self.storage {
            Some(storage) => {
                let size = content.len();
                let headers = format!(
                    "Location: {storage}{path}\r\nX-Repo-Commit: {commit}\r\nETag: \"of-the-redirect\"\r\n\
                     X-Linked-ETag: \"linked-{etag}\"\r\nX-Linked-Size: {size}\r\nX-Xet-Hash: {etag}\r\n\
                     Link: </api/models/{ID}/xet-read-token/{commit}>; rel=\"xet-auth\"\r\n"
                );
                Answer::new(302, headers, "Found")
            }
            None if request.method == "HEAD" => {
                Answer::new(200, format!("ETag: W/\"{etag}\"\r\nX-Repo-Commit: {commit}\r\n"), content)
            }
            None => self.content(name, request.start),
        }
    }

    fn page(&mut self, request: &Request) -> Answer {
        self.files.extend(self.upload_while_listing.take());
        let first = request.query.strip_prefix("cursor=").map_or(0, |first| first.parse().unwrap());
        let next = first + FILES_PER_PAGE;
        let entries = self.files.iter().take(next).skip(first).map(
            |(path, content)| json!({"type": "file", "path": path, "size": content.len(), "oid": hash(content)}),
        );
        let link = format!("Link: <{}?cursor={next}>; rel=\"next\"\r\n", request.path);
        Answer::new(200, if next < self.files.len() { &link } else { "" }, Value::from_iter(entries))
    }

    fn content(&mut self, name: &str, start: usize) -> Answer {
        self.downloads.push(name.into());
        let mut mishap = None;
        if name == "model.safetensors" {
            self.starts.push(start);
            mishap = self.mishaps.pop_front();
        }
        let content = &self.files[name];
        let answer = match self.mode {
            Mode::Failing(failing) if failing == name => Answer::refusal(503, "Unavailable"),
            Mode::ErrorPage(failing) if failing == name => Answer::new(200, "", "<p>"),
            _ if start == 0 || matches!(mishap, Some(Mishap::RangeIgnored)) => Answer::new(200, "", content),
            _ => {
                let range =
                    format!("Content-Range: bytes {start}-{}/{}\r\n", content.len() - 1, content.len());
                Answer::new(206, range, &content[start..])
            }
        };
        Answer { mishap, ..answer }
    }
}

fn hash(value: &impl Hash) -> String {
    format!("{:040x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(value))
}
