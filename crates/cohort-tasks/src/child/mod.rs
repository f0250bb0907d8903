//! The user's code, which exchanges lines with us: a process that cannot outlive us, or a thread of our caller
//! or of a `host`.

pub mod caller;
mod host;
mod limits;
mod listener;
mod program;
mod python;
mod resident;
mod setback;
mod timer;
mod workers;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::error::printable;
pub use limits::explain_spawn_failure;
pub(crate) use limits::{make_room_for_children, spawn_thread};
pub use listener::Listener;
pub(crate) use program::{Program, command_words, spawn_command};
pub(crate) use python::PythonName;
use python::python;
pub(crate) use resident::Resident;
pub(crate) use setback::{Attempt, Setback};
pub(crate) use timer::{POLL, Timeout, Timer};
pub(crate) use workers::Workers;
pub use workers::{Room, WorkerLimit};

pub(crate) const ENDING: &str = "the run is ending";
/// Leads the child's process group, and kills the whole group when its input closes. We hold the only
/// writing end, so that also happens when we are killed outright.
const KEEPER: &str = "trap '' HUP INT TERM; read -r line; kill -s KILL 0";
/// How long a child that was told to finish may take to flush its files.
pub(crate) const GRACE: Duration = Duration::from_millis(500);
/// The rest of a longer line is thrown away, so that endless output costs no memory.
const LONGEST_LINE_MB: u64 = 1;

pub(crate) struct Child {
    body: Body,
    input: Option<Sender<String>>,
    output: Receiver<Line>,
}

enum Body {
    Process {
        process: process::Child,
        keeper: process::Child,
        log: Option<JoinHandle<()>>,
    },
    /// It cannot be killed. Once the connection is shut, it ends as soon as the user's code returns.
    Thread(UnixStream),
}

/// One line of a child's output.
pub(crate) struct Line {
    pub text: String,
    /// Whether `text` is only the start of a line that was too long.
    pub is_cut: bool,
}

impl Child {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        // One at a time, so that near a limit of the system some children start whole, and not all by half.
        static STARTING: Mutex<()> = Mutex::new(());
        let _alone = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        let mut keeper = Command::new("/bin/sh");
        keeper.args(["-c", KEEPER]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut keeper = keeper.process_group(0).spawn()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // It may run a Cohort of its own, which our caller knows nothing of.
        command.env_remove(caller::VARIABLE);
        let mut process = command.process_group(keeper.id() as i32).spawn().inspect_err(|_| {
            keeper.wait().ok();
        })?;

        let stdin = process.stdin.take().expect("piped");
        let stdout = process.stdout.take().expect("piped");
        let stderr = process.stderr.take().expect("piped");
        let mut body = Body::Process { process, keeper, log: None };
        if let Body::Process { log, .. } = &mut body {
            *log = Some(thread::Builder::new().spawn(move || lines(stderr).for_each(|line| line.show()))?);
        }
        Self::new(body, stdin, stdout)
    }

    fn connected(connection: UnixStream) -> io::Result<Self> {
        let requests = connection.try_clone()?;
        let replies = connection.try_clone()?;
        Self::new(Body::Thread(connection), requests, replies)
    }

    fn new(
        body: Body,
        mut to_child: impl Write + Send + 'static,
        from_child: impl Read + Send + 'static,
    ) -> io::Result<Self> {
        let (input, requests) = mpsc::channel::<String>();
        let (replies, output) = mpsc::sync_channel(64);
        // Each pipe has a thread, so that a child that neither reads nor writes never blocks us.
        let thread = thread::Builder::new;
        thread().spawn(move || requests.iter().try_for_each(|text| to_child.write_all(text.as_bytes())))?;
        thread().spawn(move || lines(from_child).try_for_each(|line| replies.send(line)))?;
        Ok(Self { body, input: Some(input), output })
    }

    /// Never blocks. A child that has gone shows in `next_line`.
    pub fn send(&self, text: String) {
        if let Some(input) = &self.input {
            input.send(text).ok();
        }
    }

    pub fn close_input(&mut self) {
        self.input = None;
    }

    /// The next line that it prints, or `None` when the timer has run out.
    pub fn next_line(&mut self, timer: &mut Timer, stop: impl Fn() -> bool) -> Attempt<Option<Line>> {
        while !stop() {
            let left = timer.left();
            match self.output.recv_timeout(left.min(POLL)) {
                Ok(line) => return Ok(Some(line)),
                Err(RecvTimeoutError::Timeout) if left.is_zero() => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(match self.finish() {
                        Some(status) => exited_early(status),
                        None if matches!(self.body, Body::Thread(_)) => {
                            "the process that it shares with others ended before it had answered".into()
                        }
                        None => "it closed its output before it had answered".into(),
                    });
                }
            }
        }
        Err(ENDING.into())
    }

    /// The first line that `read` accepts, or `None` after `limit`. The others are shown as logs. The time
    /// starts over whenever `was_kept_waiting` says that the child has been waiting for us.
    pub fn await_line<T>(
        &mut self,
        read: impl Fn(&Line) -> Option<T>,
        limit: Duration,
        mut was_kept_waiting: impl FnMut() -> bool,
        stop: impl Fn() -> bool,
    ) -> Attempt<Option<T>> {
        let mut timer = Timer::new(limit);
        let mut since_exit = None;
        while !timer.left().is_zero() {
            if let Some(line) = self.next_line(&mut Timer::new(POLL), &stop)? {
                match read(&line) {
                    Some(found) => return Ok(Some(found)),
                    None => line.show(),
                }
            }
            // Its own children may hold its output open.
            if let Some(status) = self.exit_status()
                && since_exit.get_or_insert_with(|| Timer::new(GRACE)).left().is_zero()
            {
                return Err(exited_early(status));
            }
            if was_kept_waiting() {
                timer = Timer::new(limit);
            }
        }
        Ok(None)
    }

    /// Closes the child's input, and gives it a moment to exit. `None` if it has not.
    pub fn finish(&mut self) -> Option<ExitStatus> {
        self.close_input();
        match self.body {
            Body::Process { .. } => within_grace(|| self.exit_status()),
            Body::Thread(_) => None,
        }
    }

    /// `None` for a thread, and where the system does not tell.
    fn resident_bytes(&self) -> Option<u64> {
        let Body::Process { process, .. } = &self.body else { return None };
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
        let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))?;
        Some(kilobytes.trim().parse::<u64>().ok()? << 10)
    }

    /// `None` while it runs.
    fn exit_status(&mut self) -> Option<ExitStatus> {
        match &mut self.body {
            Body::Process { process, .. } => process.try_wait().ok().flatten(),
            Body::Thread(_) => None,
        }
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        match self {
            Self::Process { process, keeper, log } => {
                // `wait` closes the keeper's input first.
                keeper.wait().ok();
                // In case it has left the group.
                process.kill().ok();
                process.wait().ok();
                // Its last words often say why it failed.
                within_grace(|| log.as_ref().is_none_or(JoinHandle::is_finished).then_some(()));
            }
            Self::Thread(connection) => {
                connection.shutdown(Shutdown::Both).ok();
            }
        }
    }
}

impl Line {
    pub fn show(&self) {
        if self.is_cut { show(&format!("{} [cut short]", self.text)) } else { show(&self.text) }
    }
}

fn exited_early(status: ExitStatus) -> Setback {
    format!("it exited before it had answered ({status})").into()
}

pub(crate) fn oversized_reply() -> Setback {
    format!("its reply is over the limit of {LONGEST_LINE_MB} MB").into()
}

/// Passes on what a child printed, as inert text.
pub(crate) fn show(line: &str) {
    writeln!(io::stderr(), "{}", printable(line)).ok();
}

/// One item for each line, however long it is.
fn lines(pipe: impl Read) -> impl Iterator<Item = Line> {
    let longest = LONGEST_LINE_MB << 20;
    let mut pipe = BufReader::new(pipe);
    let mut is_cut = false;
    std::iter::from_fn(move || {
        if is_cut {
            pipe.skip_until(b'\n').ok()?;
        }
        let mut bytes = Vec::new();
        let count = pipe.by_ref().take(longest).read_until(b'\n', &mut bytes).ok()?;
        is_cut = count as u64 == longest && !bytes.ends_with(b"\n");
        (count > 0).then(|| Line { text: String::from_utf8_lossy(&bytes).trim_end().to_owned(), is_cut })
    })
}

fn within_grace<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let mut timer = Timer::new(GRACE);
    loop {
        let outcome = poll();
        if outcome.is_some() || timer.left().is_zero() {
            return outcome;
        }
        thread::sleep(Duration::from_millis(2));
    }
}
