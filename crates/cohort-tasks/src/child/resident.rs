//! Python code that stays loaded between requests. It is started afresh after it has crashed or hung, and
//! after any reply that is not plainly the answer to the latest request.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::host::{Generation, Host};
use super::workers::Start;
use super::{Attempt, Child, Line, PythonName, Setback, Timeout, Timer, oversized_reply, python};
use crate::error::excerpt;

/// Importing a large library may take longer than a call is allowed.
const IMPORT_TIME: Duration = Duration::from_secs(60);

/// Its shim calls `cohort_child.serve`, which replies once when the code has loaded, and then once to each request.
pub(crate) struct Resident {
    shim: &'static str,
    /// The user's code, for the shim to load.
    code: Vec<PythonName>,
    interpreter: Option<PathBuf>,
    timeout: Timeout,
    child: Option<Child>,
    /// The id of the latest request, which its reply must repeat.
    latest_id: u64,
    /// In whose process it is a thread, if it has none of its own.
    host: Option<Arc<Host>>,
    /// Of the process that it runs in.
    generation: Generation,
    first_start: Arc<OnceLock<Start>>,
}

#[derive(Deserialize)]
struct Reply<T> {
    id: u64,
    #[serde(flatten)]
    body: Body<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Body<T> {
    Answer(T),
    Error(String),
}

impl Resident {
    pub fn new(
        shim: &'static str,
        code: Vec<PythonName>,
        interpreter: Option<PathBuf>,
        timeout: Timeout,
    ) -> Self {
        Self {
            shim,
            code,
            interpreter,
            timeout,
            child: None,
            latest_id: 0,
            host: None,
            generation: Generation::default(),
            first_start: Arc::default(),
        }
    }

    pub(super) fn hosted_by(mut self, host: Arc<Host>) -> Self {
        self.host = Some(host);
        self
    }

    /// Whichever resident starts first fills in `first_start`.
    pub(super) fn measured_in(mut self, first_start: Arc<OnceLock<Start>>) -> Self {
        self.first_start = first_start;
        self
    }

    pub(super) fn generation(&self) -> Generation {
        self.generation
    }

    /// Makes sure of a child that is ready for a request. One that has ended or spoken since its last reply
    /// is replaced, so call this only where no earlier request matters.
    pub fn start(&mut self, stop: &dyn Fn() -> bool) -> Attempt<()> {
        self.child.take_if(|child| {
            let is_silent = matches!(child.next_line(&mut Timer::new(Duration::ZERO), || false), Ok(None));
            !is_silent || child.exit_status().is_some()
        });
        if self.child.is_some() {
            return Ok(());
        }
        let began = Instant::now();
        let (mut child, generation) = match &self.host {
            Some(host) => host.admit(stop)?,
            None => (
                python(self.interpreter.as_deref(), self.shim, &self.code)?,
                Generation(self.generation.0 + 1),
            ),
        };
        self.generation = generation;
        let limit = self.timeout.limit().max(IMPORT_TIME);
        // The interpreter, or a script around it, may print before the shim takes over.
        let loaded = child.await_line(|line| read::<Value>(line, 0).ok(), limit, || false, stop)?;
        match loaded.ok_or_else(|| Setback::Late(format!("importing it took more than {limit:?}")))? {
            Body::Answer(_) => {
                self.first_start
                    .get_or_init(|| Start { time: began.elapsed(), bytes: child.resident_bytes() });
                self.child = Some(child);
            }
            Body::Error(cause) => return Err(cause.into()),
        }
        Ok(())
    }

    /// `was_kept_waiting` is as for [`Child::await_line`].
    pub fn request<T: DeserializeOwned>(
        &mut self,
        request: Value,
        was_kept_waiting: impl FnMut() -> bool,
        stop: &dyn Fn() -> bool,
    ) -> Attempt<T> {
        let mut child = self.child.take().ok_or("its process has ended")?;
        self.latest_id += 1;
        let id = self.latest_id;
        child.send(format!("{}\n", json!({"id": id, "request": request})));
        let body =
            child.await_line(|line| Some(read(line, id)), self.timeout.limit(), was_kept_waiting, stop)?;
        if let Some(host) = self.host.as_ref().filter(|_| body.is_none()) {
            host.end(self.generation);
        }
        let body = body.ok_or_else(|| self.timeout.missed())??;
        self.child = Some(child);
        match body {
            Body::Answer(answer) => Ok(answer),
            Body::Error(cause) => Err(cause.into()),
        }
    }

    pub fn is_running(&self) -> bool {
        self.child.is_some()
    }

    pub fn retire(&mut self) {
        self.child = None;
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        self.child.as_mut().map(Child::finish);
    }
}

fn read<T: DeserializeOwned>(line: &Line, id: u64) -> Attempt<Body<T>> {
    if line.is_cut {
        return Err(oversized_reply());
    }
    let reply: Reply<T> = serde_json::from_str(&line.text)
        .map_err(|cause| format!("its reply cannot be read ({cause}): {}", excerpt(&line.text)))?;
    if reply.id != id {
        return Err("it sent a reply to another request".into());
    }
    Ok(reply.body)
}
