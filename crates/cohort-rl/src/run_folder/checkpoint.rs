//! Writing `checkpoints/step-N`: under another name, and then renamed. docs/checkpoints.md describes the format.
//!
//! Each rank copies its share of the optimiser's state to a thread of its own, which writes it while the run goes on.
//! The leader's thread then waits for the checksums of the others, and gives the checkpoint its name.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf, absolute};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use cohort_engine::{Engine, StateLayout, StatePiece};
use cohort_tasks::explain_spawn_failure;
use rustix::time::{ClockId, clock_gettime};

use super::state_writer::{Share, StateWriter, checksums, create_files};
use crate::ranks::Team;
use crate::run_folder::{CHECKPOINTS, MODEL, RunFolder, Staged, unwritable};
use crate::settings::run_layout::OUTDATED;
pub use crate::settings::run_layout::checkpoint::{
    Checkpoint, latest, latest_before, latest_step, recorded_settings,
};
use crate::settings::run_layout::checkpoint::{PREFIX, SETTINGS, latest_first};
pub use crate::settings::run_layout::is_checkpoint;
use crate::settings::run_layout::manifest::seal;
use crate::support::error::{Error, Result};

/// The checksums of files, by their names.
pub type Checksums = BTreeMap<String, u32>;

pub struct Order<'a> {
    pub run: &'a RunFolder,
    pub step: usize,
    /// All but this many of the latest are then removed.
    pub keep: usize,
    /// How much of the state may wait in the host's memory for the disk.
    pub buffer_bytes: u64,
}

/// A checkpoint on its way to the disk. All ranks make the same calls. Dropping it may lose the checkpoint.
pub struct Writing {
    team: Team,
    /// `None` on a rank that leaves its share to the leader.
    writer: Option<JoinHandle<Result<Written>>>,
    /// On the leader.
    publisher: Option<Publisher>,
    /// Whether the ranks have yet to tell the leader of their shares.
    is_shared: bool,
}

struct Written {
    /// `None` once the leader has it.
    share: Option<Share>,
    processor_time: Duration,
}

/// The leader's thread, once it has written its own share.
struct Publisher {
    has_written: Receiver<()>,
    other_shares: Sender<Vec<Share>>,
}

/// What the leader's thread needs to give a checkpoint its name.
struct Publication {
    run: RunFolder,
    staged: Staged,
    path: PathBuf,
    layout: StateLayout,
    known: Checksums,
    step: usize,
    keep: usize,
}

impl Writing {
    /// `fill` writes the files that are not the engine's, and gives the checksums that it knows. When this returns,
    /// the engine is free to change.
    pub fn begin(
        order: &Order,
        team: &Team,
        engine: &mut Engine,
        fill: impl FnOnce(&Path) -> Result<Checksums>,
    ) -> Result<Self> {
        let layout = engine.state_layout()?;
        let path = order.run.path().join(CHECKPOINTS).join(format!("{PREFIX}{}", order.step));
        let publication = Publication::prepare(order, &path, layout.clone(), fill)?;
        let folder = team.follow("the checkpoint's folder", || {
            let folder = publication.as_ref().expect("the leader has a folder").staged.folder();
            Ok(absolute(folder).map_err(|error| unwritable(&path, error))?.into_os_string())
        })?;
        let files = match StateWriter::open(folder.as_ref(), layout) {
            Err(error) if team.is_leader() => return Err(unwritable(&path, error)),
            files => files.ok(),
        };
        // Ranks on other machines need not see the run's folder.
        let is_shared =
            team.count() > 1 && !team.gather("who sees the checkpoint", files.is_some())?.contains(&false);

        let mut writing = Self { team: team.clone(), writer: None, publisher: None, is_shared };
        let (pieces, queue) = mpsc::sync_channel((order.buffer_bytes / StatePiece::MOST_BYTES) as usize);
        if let Some(files) = files.filter(|_| is_shared || team.is_leader()) {
            writing.start_writer(files, queue, path, publication)?;
        }
        // If the thread has failed, it says why at its end.
        let hand_over = move |piece| pieces.send(piece).or(Ok::<_, Error>(()));
        if is_shared { engine.read_own_state(hand_over) } else { engine.gather_state(hand_over) }?;
        if !is_shared {
            writing.publish(Vec::new());
        }
        Ok(writing)
    }

    /// Whether [`Self::finish`] would be quick.
    pub fn is_written(&self) -> Result<bool> {
        let is_own_written = match &self.publisher {
            Some(publisher) => publisher.has_written.try_recv() == Err(mpsc::TryRecvError::Disconnected),
            None => self.writer.as_ref().is_none_or(JoinHandle::is_finished),
        };
        Ok(!self.team.gather("whether the checkpoint is written", is_own_written)?.contains(&false))
    }

    /// Waits until the checkpoint has its name. Gives the processor time that this rank's thread has taken.
    pub fn finish(mut self) -> Result<Duration> {
        let mut written = if self.team.is_leader() { None } else { self.join()? };
        if self.is_shared {
            let own = written.as_mut().and_then(|written| written.share.take());
            let shares = self.team.gather("the checkpoint's checksums", own)?;
            self.publish(shares.into_iter().flatten().collect());
        }
        let written = self.join()?.or(written);
        self.team.gather("the checkpoint's name", ())?;
        Ok(written.map_or(Duration::ZERO, |written| written.processor_time))
    }

    fn start_writer(
        &mut self,
        files: StateWriter,
        pieces: Receiver<StatePiece>,
        path: PathBuf,
        publication: Option<Publication>,
    ) -> Result<()> {
        let (is_writing, has_written) = mpsc::channel::<()>();
        let (other_shares, from_others) = mpsc::channel();
        self.publisher = publication.is_some().then_some(Publisher { has_written, other_shares });
        let write = move || {
            let own = files.write(pieces).map_err(|error| unwritable(&path, error))?;
            drop(is_writing);
            let share = match publication {
                None => Some(own),
                Some(publication) => {
                    // Only this word tells that no piece is missing.
                    let others: Vec<Share> = from_others.recv().map_err(|_| Error::Interrupted)?;
                    publication.complete(&Vec::from_iter([own].into_iter().chain(others)))?;
                    None
                }
            };
            let processor_time = clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default();
            Ok(Written { share, processor_time })
        };
        let thread = thread::Builder::new().name("checkpoint".to_owned()).spawn(write);
        let refused =
            |cause| Error::failure(format!("cannot write a checkpoint: {}", explain_spawn_failure(&cause)));
        self.writer = Some(thread.map_err(refused)?);
        Ok(())
    }

    fn publish(&mut self, other_shares: Vec<Share>) {
        if let Some(publisher) = self.publisher.take() {
            publisher.other_shares.send(other_shares).ok();
        }
    }

    fn join(&mut self) -> Result<Option<Written>> {
        let join = |writer: JoinHandle<_>| {
            writer.join().map_err(|_| Error::failure("writing a checkpoint panicked"))?
        };
        self.writer.take().map(join).transpose()
    }
}

/// The thread must be gone, and its folder with it, before the run's folder is tidied or left.
impl Drop for Writing {
    fn drop(&mut self) {
        self.publisher = None;
        self.join().ok();
    }
}

impl Publication {
    /// With all files but the manifest, and holes for the state. `None` on followers.
    fn prepare(
        order: &Order,
        path: &Path,
        layout: StateLayout,
        fill: impl FnOnce(&Path) -> Result<Checksums>,
    ) -> Result<Option<Self>> {
        let fault = |error| unwritable(path, error);
        let Some(run) = order.run.view().map_err(fault)? else { return Ok(None) };
        run.check()?;
        let staged = Staged::new(run.path()).map_err(fault)?;
        let folder = staged.folder();
        create_files(&folder, &layout).map_err(fault)?;
        fs::write(folder.join(SETTINGS), order.run.config()).map_err(fault)?;
        let known = fill(&folder)?;
        Ok(Some(Self {
            run,
            staged,
            path: path.to_owned(),
            layout,
            known,
            step: order.step,
            keep: order.keep,
        }))
    }

    fn complete(self, shares: &[Share]) -> Result<()> {
        let Self { run, staged, path, layout, mut known, step, keep } = self;
        // Writing takes long enough for the run's folder to be exchanged meanwhile.
        run.check_is_own()?;
        run.flush_logs()?;
        known.extend(checksums(&layout, shares));
        seal(&staged.folder(), known).map_err(|error| unwritable(&path, error))?;
        run.check_is_own()?;
        staged.move_to(&path)?;
        // The new one must be on the disk before an old one leaves it. Not every file system can promise that.
        File::open(run.path().join(CHECKPOINTS)).and_then(|folder| folder.sync_all()).ok();
        run.tidy(|run| {
            // A run's first checkpoint follows a model only in a rescue, where both are of one step.
            if latest_before(run, step).is_some() {
                mark_model_outdated(run);
            }
            latest_first(run).skip(keep).try_for_each(|old| remove(&old))
        })
    }
}

/// The mark leaves with the model, when the run saves its next.
fn mark_model_outdated(run: &Path) {
    let text =
        "The run has trained further since it saved this model. Its latest checkpoint has later weights.\n";
    // Most runs have no model yet.
    fs::write(run.join(MODEL).join(OUTDATED), text).ok();
}

pub fn remove(path: &Path) -> Result<()> {
    fs::remove_dir_all(path).map_err(|error| unwritable(path, error))
}
