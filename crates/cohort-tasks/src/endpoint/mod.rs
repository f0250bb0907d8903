//! OpenAI's chat completions API, in front of the policy: for agents in training, and for `cohort serve`.

mod access;
mod answer;
mod fault;
mod request;
mod stream;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::future::select;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::child::{Attempt, spawn_thread};
use crate::error::{Error, Result, excerpt};
use crate::policy::{Policy, Session};
use access::{Access, Pass};
use fault::Fault;
use request::ChatRequest;

const LARGEST_REQUEST_MB: usize = 8;

/// Serves until it is dropped.
pub struct Endpoint {
    address: SocketAddr,
    host: Arc<Host>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

struct Host {
    model: String,
    access: Access,
}

impl Endpoint {
    /// On loopback, with a key for each episode.
    pub(crate) fn for_episodes() -> Result<Self> {
        let listener = Self::listen((Ipv4Addr::LOCALHOST, 0).into())?;
        Self::start(
            listener,
            Host { model: "policy".to_owned(), access: Access::Episodes(Default::default()) },
        )
    }

    /// Takes the address, so that a busy port is found before a model loads.
    pub fn listen(address: SocketAddr) -> Result<TcpListener> {
        TcpListener::bind(address)
            .map_err(|cause| Error::input(format!("cannot listen on {address}: {cause}")))
    }

    /// For anybody who has `key`, or for this machine's own programs if there is none.
    pub fn for_clients(
        listener: TcpListener,
        model: String,
        policy: Policy,
        key: Option<String>,
    ) -> Result<Self> {
        Self::start(
            listener,
            Host { model, access: Access::Clients { policy, key, served: Default::default() } },
        )
    }

    pub fn base_url(&self) -> String {
        format!("http://{}/v1", self.address)
    }

    pub(crate) fn admit(&self, session: Arc<Session>) -> Attempt<Pass<'_>> {
        self.host.access.admit(session)
    }

    fn start(listener: TcpListener, host: Host) -> Result<Self> {
        let broken = |cause| Error::failure(format!("cannot start the endpoint: {cause}"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(broken)?;
        let address = listener.local_addr().map_err(broken)?;
        listener.set_nonblocking(true).map_err(broken)?;
        let listener =
            runtime.block_on(async { tokio::net::TcpListener::from_std(listener) }).map_err(broken)?;

        let host = Arc::new(host);
        let routes = Router::new()
            .route("/v1/chat/completions", post(complete))
            .route("/v1/models", get(list_models))
            .route("/health", get(async || Json(json!({"status": "ok"}))))
            .fallback(no_route)
            .method_not_allowed_fallback(no_route)
            .with_state(Arc::clone(&host));
        let (close, closed) = oneshot::channel();
        let thread = spawn_thread("endpoint", move || {
            runtime
                .block_on(async { drop(select(axum::serve(listener, routes).into_future(), closed).await) })
        });
        let thread = thread.map_err(|cause| Error::failure(format!("cannot start the endpoint: {cause}")))?;
        Ok(Self { address, host, running: Some((close, thread)) })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some((close, thread)) = self.running.take() {
            drop(close);
            thread.join().ok();
        }
    }
}

async fn complete(State(host): State<Arc<Host>>, request: Request) -> std::result::Result<Response, Fault> {
    let (head, body) = request.into_parts();
    let caller = host.access.identify(&head.headers)?;
    let body = axum::body::to_bytes(body, LARGEST_REQUEST_MB << 20).await.map_err(|_| {
        let message = format!("the request was cut short, or is over the limit of {LARGEST_REQUEST_MB} MB");
        Fault::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    })?;
    let request = ChatRequest::read(&body, &head.headers)?;
    let style = answer::Style::of(&request, &host.model);
    let session = caller.session(request.seed, request.choices);
    if !request.question.framing.template_kwargs.is_empty() {
        session
            .note("a request has chat_template_kwargs of its own, which come before those of the settings");
    }
    let replies = (0..request.choices).map(|_| session.begin(&request.prompt, request.question.clone()));
    let replies = replies.collect::<std::result::Result<Vec<_>, _>>()?;
    if style.is_streamed { Ok(stream::streamed(replies, style)) } else { answer::whole(replies, style).await }
}

async fn list_models(
    State(host): State<Arc<Host>>,
    headers: HeaderMap,
) -> std::result::Result<Json<Value>, Fault> {
    host.access.identify(&headers)?;
    let model = json!({"id": host.model, "object": "model", "created": 0, "owned_by": "cohort"});
    Ok(Json(json!({"object": "list", "data": [model]})))
}

async fn no_route(method: Method, uri: Uri) -> Fault {
    let message = format!(
        "there is no {method} {}; this endpoint has POST /v1/chat/completions, GET /v1/models and GET /health",
        excerpt(uri.path())
    );
    Fault::new(StatusCode::NOT_FOUND, "unknown_url", message)
}
