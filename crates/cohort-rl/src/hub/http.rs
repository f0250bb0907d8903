//! Blocking requests to the hub, and to wherever it sends them on.

use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::{Client, Method, Response, Url, redirect};
use serde::de::DeserializeOwned;
use tokio::runtime::{self, Runtime};

use super::environment::Hub;
use super::fault::Fault;
use crate::support::error::{Error, Result};

const MOST_REDIRECTS: usize = 20;
/// The hub's name for a file's content, on an answer that sends the request on to where that is stored.
pub const LINKED_ETAG: &str = "x-linked-etag";

pub struct Http<'a> {
    pub hub: &'a Hub,
    endpoint: Url,
    client: Client,
    runtime: Runtime,
}

/// An answer in JSON, and the address of the next page if it has one.
pub struct Page<T> {
    pub content: T,
    pub next: Option<Url>,
}

impl<'a> Http<'a> {
    pub fn new(hub: &'a Hub) -> Result<Self> {
        let endpoint = Url::parse(&hub.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| {
            Error::input(format!(
                "HF_ENDPOINT is {}, which is not an address; start it with https://",
                hub.endpoint
            ))
        })?;
        let unable = |fault: Fault| Error::failure(format!("cannot set up downloads: {fault}"));
        let client = Client::builder()
            .user_agent(concat!("cohort/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(hub.timeout)
            .read_timeout(hub.timeout)
            .build()
            .map_err(|error| unable(error.into()))?;
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| unable(error.into()))?;
        Ok(Self { hub, endpoint, client, runtime })
    }

    /// The address of `path` on the hub. Any character may be in it.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http address has a path").pop_if_empty().extend(path.split('/'));
        url
    }

    /// The first answer that describes a file. Its storage, whether Xet or not, is not asked.
    pub fn head(&self, url: &Url) -> Result<Response, Fault> {
        self.follow(Method::HEAD, url, 0)
    }

    /// Asks for the content from byte `start` on. A server may send all of it regardless.
    pub fn get(&self, url: &Url, start: u64) -> Result<Response, Fault> {
        self.follow(Method::GET, url, start)
    }

    pub fn chunk(&self, response: &mut Response) -> Result<Option<impl AsRef<[u8]> + use<>>, Fault> {
        Ok(self.runtime.block_on(response.chunk())?)
    }

    pub fn json<T: DeserializeOwned>(&self, url: &Url) -> Result<Page<T>, Fault> {
        let response = self.get(url, 0)?;
        // `Link: <ADDRESS>; rel="next"`
        let link = header(&response, "link")
            .unwrap_or_default()
            .split('<')
            .find(|link| link.contains("rel=\"next\""));
        let next = link.and_then(|link| response.url().join(link.split_once('>')?.0).ok());
        let content = serde_json::from_slice(&self.runtime.block_on(response.bytes())?)
            .map_err(|error| Fault::Reply(format!("its answer is not a hub's ({error})")))?;
        Ok(Page { content, next })
    }

    fn follow(&self, method: Method, url: &Url, start: u64) -> Result<Response, Fault> {
        let mut url = url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let mut request =
                self.client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            if let Some(token) = self.hub.token.as_ref().filter(|_| self.is_hub(&url)) {
                request = request.bearer_auth(token);
            }
            // Sending starts a timer, which needs the runtime.
            let response = self.runtime.block_on(async { request.send().await })?;
            let describes_file = method == Method::HEAD && header(&response, LINKED_ETAG).is_some();
            if response.status().is_success() || (response.status().is_redirection() && describes_file) {
                return Ok(response);
            }
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            url =
                location.and_then(|location| url.join(location).ok()).ok_or_else(|| Fault::of(&response))?;
        }
        Err(Fault::Reply("it redirects in a circle".into()))
    }

    /// Only the hub is shown the token: at its own address, or moved from http to https.
    fn is_hub(&self, url: &Url) -> bool {
        let is_secured =
            url.scheme() == "https" && url.port().is_none() && url.host() == self.endpoint.host();
        url.origin() == self.endpoint.origin() || is_secured
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
