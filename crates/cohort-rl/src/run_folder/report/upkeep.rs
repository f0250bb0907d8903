//! Keeps the report and the status of a run up to date. A thread does that, so the run never waits for it, and the
//! page shows signs of life during a step of any length.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cohort_tasks::explain_spawn_failure;

use super::digest::Digest;
use super::render;
use crate::run_folder::status::{LONGEST_SILENCE, Status};
use crate::run_folder::{LogLengths, REPORT, RunFolder, unwritable};
use crate::support::error::{Error, Result};

const SHORTEST_REST: Duration = Duration::from_secs(5);
const LONGEST_REST: Duration = Duration::from_secs(LONGEST_SILENCE.as_secs() / 3);
/// The thread rests for this many times as long as it has worked.
const REST_PER_COST: u32 = 50;

/// Dropping it ends the thread, and leaves the files as they are.
pub struct Upkeep {
    news: Sender<News>,
    thread: JoinHandle<Writer>,
}

struct News {
    status: Status,
    /// Up to the end of a whole step or evaluation.
    lengths: LogLengths,
}

struct Writer {
    folder: RunFolder,
    digest: Digest,
    latest: News,
}

impl Upkeep {
    /// Writes a first page at once. Its samples follow, since a resumed run may have gigabytes of them.
    /// `None` on followers.
    pub fn start(folder: &RunFolder, status: Status, lengths: LogLengths) -> Result<Option<Self>> {
        let Some(mut writer) = Writer::new(folder, News { status, lengths })? else { return Ok(None) };
        writer.digest.read_figures(&writer.latest.lengths)?;
        writer.write()?;
        let (news, inbox) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || writer.follow(&inbox));
        let thread = thread.map_err(|error| Error::failure(explain_spawn_failure(&error)))?;
        Ok(Some(Self { news, thread }))
    }

    pub fn tell(&self, status: Status, lengths: LogLengths) {
        // Only a panic ends the thread early, and `finish` makes up for that.
        self.news.send(News { status, lengths }).ok();
    }

    /// Writes the last page of a run, whether or not it has had an `upkeep`.
    pub fn finish(upkeep: Option<Self>, folder: &RunFolder, status: Status) -> Result<()> {
        let latest = News { status, lengths: folder.log_lengths() };
        let writer = match upkeep.and_then(Self::stop) {
            Some(writer) => Some(Writer { latest, ..writer }),
            None => Writer::new(folder, latest)?,
        };
        writer.map_or(Ok(()), |mut writer| writer.catch_up())
    }

    /// Waits until the thread has let go of the folder.
    pub fn abandon(self) {
        self.stop();
    }

    fn stop(self) -> Option<Writer> {
        drop(self.news);
        self.thread.join().ok()
    }
}

impl Writer {
    fn new(folder: &RunFolder, latest: News) -> Result<Option<Self>> {
        let Some(view) = folder.view().map_err(|error| unwritable(folder.path(), error))? else {
            return Ok(None);
        };
        Ok(Some(Self { folder: view, digest: Digest::open(folder.path(), 1)?, latest }))
    }

    fn follow(mut self, inbox: &Receiver<News>) -> Self {
        let mut written = Instant::now();
        let mut rest = SHORTEST_REST;
        let mut has_news = true;
        loop {
            let due = if has_news { rest } else { LONGEST_REST };
            let Some(wait) = due.checked_sub(written.elapsed()) else {
                let began = Instant::now();
                // The next round tries again, and the last one tells the user of a lasting fault.
                has_news = self.catch_up().is_err();
                rest = (REST_PER_COST * began.elapsed()).clamp(SHORTEST_REST, LONGEST_REST);
                written = Instant::now();
                continue;
            };
            match inbox.recv_timeout(wait) {
                Ok(news) => {
                    self.latest = news;
                    has_news = true;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self,
            }
        }
    }

    fn catch_up(&mut self) -> Result<()> {
        let read = self.digest.read_all(&self.latest.lengths);
        self.write().and(read)
    }

    fn write(&self) -> Result<()> {
        let status = self.latest.status.renewed();
        let page = render(std::slice::from_ref(&self.digest), Some(&status))?;
        self.folder.check()?;
        let noted = self.folder.write_status(&status);
        self.folder.write(REPORT, &page).and(noted)
    }
}
