//! What can go wrong with a request, and how long to wait before the next try.

use std::{io, iter, thread};

use reqwest::{Response, StatusCode};

use super::environment::Hub;
use super::http::header;
use crate::support::console::tell;

const LONGEST_PAUSE_SECONDS: u32 = 8;
/// A server that asks for a longer wait is given up on. The hub's rate limits last five minutes.
const LONGEST_WAIT_SECONDS: u32 = 900;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// No answer came, or it broke off.
    #[error("{0}")]
    Network(String),
    #[error("it answered {status}")]
    Status { status: StatusCode, is_gated: bool, wait_seconds: Option<u32> },
    /// An answer that the hub would not give.
    #[error("{0}")]
    Reply(String),
    #[error(transparent)]
    Cache(#[from] io::Error),
}

impl Fault {
    /// For an answer whose status is an error.
    pub fn of(response: &Response) -> Self {
        // `RateLimit: "api";r=0;t=55` says that no request remains for 55 seconds.
        let limit = header(response, "ratelimit").unwrap_or_default();
        let field = |name| limit.split([';', ',']).find_map(|field| field.trim().strip_prefix(name));
        let reset = field("t=").filter(|_| field("r=") == Some("0"));
        Self::Status {
            status: response.status(),
            is_gated: header(response, "x-error-code") == Some("GatedRepo"),
            wait_seconds: reset.or(header(response, "retry-after")).and_then(|seconds| seconds.parse().ok()),
        }
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        // An address that a download was sent on to holds a signature.
        let error = error.without_url();
        let causes = iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        Self::Network(causes.last().unwrap_or(&error).to_string())
    }
}

/// How often in a row a request is tried again.
#[derive(Clone, Copy)]
pub struct Patience {
    /// When the server is busy or broken.
    pub busy: u32,
    /// When it does not answer.
    pub silent: u32,
}

impl Patience {
    pub const NONE: Self = Self { busy: 0, silent: 0 };
    /// A machine with no network should learn that soon.
    pub const FIRST_CONTACT: Self = Self { silent: 2, ..Self::FULL };
    pub const FULL: Self = Self { busy: 5, silent: 5 };

    /// Repeats `attempt` until it succeeds, or its fault is not one to wait out.
    pub fn retry<T>(self, hub: &Hub, mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T, Fault> {
        let mut failures = 0;
        loop {
            match attempt() {
                Err(fault) => self.wait(hub, fault, failures)?,
                done => return done,
            }
            failures += 1;
        }
    }

    /// Waits before the next try, or gives `fault` back if there is to be none. `failures` came before it.
    pub fn wait(self, hub: &Hub, fault: Fault, failures: u32) -> Result<(), Fault> {
        let pause = 2u32.saturating_pow(failures).min(LONGEST_PAUSE_SECONDS);
        let seconds = match fault {
            Fault::Network(_) if failures < self.silent => pause,
            Fault::Status { status, wait_seconds, .. } if failures < self.busy && passes(status) => {
                wait_seconds.map_or(pause, |seconds| seconds.saturating_add(1))
            }
            _ => return Err(fault),
        };
        if seconds > LONGEST_WAIT_SECONDS {
            return Err(fault);
        }
        tell(format!("note: trying {} again in {seconds} s: {fault}", hub.endpoint));
        thread::sleep(hub.second * seconds);
        Ok(())
    }
}

fn passes(status: StatusCode) -> bool {
    status.is_server_error() || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
}
