//! Who may call, and whose turn a call is.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use super::Fault;
use crate::child::Attempt;
use crate::policy::{Policy, Session};

type Sessions = Mutex<Vec<(String, Arc<Session>)>>;

pub(super) enum Access {
    /// The episodes that are being played, with their keys.
    Episodes(Sessions),
    Clients {
        policy: Policy,
        key: Option<String>,
        served: AtomicUsize,
    },
}

/// An episode's key, which works until this is dropped.
pub(crate) struct Pass<'a> {
    pub key: String,
    sessions: &'a Sessions,
}

pub(super) enum Caller<'a> {
    Episode(Arc<Session>),
    Client { policy: &'a Policy, number: usize },
}

impl Access {
    pub fn admit(&self, session: Arc<Session>) -> Attempt<Pass<'_>> {
        let Self::Episodes(sessions) = self else { unreachable!("only a workflow's endpoint has episodes") };
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|cause| format!("cannot make a key: {cause}"))?;
        let key = format!("cohort-{:032x}", u128::from_le_bytes(secret));
        sessions.lock().expect("no holder panics").push((key.clone(), session));
        Ok(Pass { key, sessions })
    }

    pub fn identify(&self, headers: &HeaderMap) -> Result<Caller<'_>, Fault> {
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let given =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        let is_given = |key: &str| given.is_some_and(|given| given.as_bytes().ct_eq(key.as_bytes()).into());
        let refuse = |message| Fault::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
        match self {
            Self::Episodes(sessions) => {
                let sessions = sessions.lock().expect("no holder panics");
                let session =
                    sessions.iter().find(|(key, _)| is_given(key)).map(|(_, session)| Arc::clone(session));
                session.map(Caller::Episode).ok_or_else(|| {
                    refuse("the API key is wrong, or its episode is over; each episode has a key of its own")
                })
            }
            Self::Clients { key: Some(key), .. } if !is_given(key) => {
                Err(refuse("the API key is missing or wrong"))
            }
            Self::Clients { key: None, .. } if !is_from_this_machine(headers) => Err(refuse(
                "without an API key, the endpoint answers only at localhost, and no other site's page",
            )),
            Self::Clients { policy, served, .. } => {
                Ok(Caller::Client { policy, number: served.fetch_add(1, Ordering::Relaxed) })
            }
        }
    }
}

/// A browser lets any page send requests to loopback, but it names the page's site.
fn is_from_this_machine(headers: &HeaderMap) -> bool {
    let is_loopback = |text: &str| {
        let authority = text.rsplit("://").next()?.parse::<Authority>().ok()?;
        let host = authority.host().trim_matches(['[', ']']);
        Some(host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().ok()?.is_loopback())
    };
    let named = [HOST, ORIGIN].into_iter().filter_map(|name| headers.get(name));
    named.into_iter().all(|value| value.to_str().ok().and_then(is_loopback) == Some(true))
}

impl Caller<'_> {
    /// A client's call is an episode with a turn for each of its `choices`. Its `seed` makes it repeatable.
    pub fn session(self, seed: Option<i64>, choices: usize) -> Arc<Session> {
        match (self, seed) {
            (Self::Episode(session), _) => session,
            (Self::Client { policy, .. }, Some(seed)) => {
                Session::new(policy.clone(), seed as usize, 0, choices)
            }
            (Self::Client { policy, number }, None) => Session::new(policy.clone(), number, 1, choices),
        }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.sessions.lock().expect("no holder panics").retain(|(key, _)| *key != self.key);
    }
}
