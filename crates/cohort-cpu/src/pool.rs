//! Threads for operations that last microseconds: a decode step runs hundreds, so workers spin between them.
//!
//! Which thread runs a task is left to chance. No result may depend on it.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::{hint, ptr};

use crate::grid::{GridMut, piece};

/// How long a thread waits actively before it gives up its core.
const SPINS: usize = 1 << 13;
/// The least number of values that are worth handing to another thread.
const GRAIN: usize = 1 << 12;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    /// The open job, or null.
    job: AtomicPtr<Job<'static>>,
    /// Counts jobs, so that a worker joins each once.
    round: AtomicUsize,
    /// Workers that may be reading `job`. One that the system has put aside delays nobody.
    inside: AtomicUsize,
    closing: AtomicBool,
    cursors: Vec<Cursor>,
}

/// The next task of one thread's share, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// The tasks that one thread gets, one at a time.
pub type Claims<'a> = &'a mut dyn Iterator<Item = usize>;

struct Job<'a> {
    work: &'a (dyn Fn(Claims) + Sync),
    tasks: usize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Shared {
    /// Each thread begins with consecutive tasks, so that it reads memory in order.
    fn share(&self, thread: usize, tasks: usize) -> Range<usize> {
        tasks * thread / self.cursors.len()..tasks * (thread + 1) / self.cursors.len()
    }

    /// Runs the thread's own share, then what is left of the others'.
    fn work(&self, thread: usize, job: &Job) {
        let mut claims = (thread..self.cursors.len()).chain(0..thread).flat_map(|owner| {
            let end = self.share(owner, job.tasks).end;
            let claims = std::iter::repeat_with(move || self.cursors[owner].0.fetch_add(1, Relaxed));
            claims.take_while(move |&task| task < end)
        });
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| (job.work)(&mut claims)));
        if let Err(cause) = outcome
            && let Ok(mut panic) = job.panic.lock()
        {
            *panic = Some(cause);
        }
    }

    fn serve(&self, thread: usize) {
        let mut seen = 0;
        loop {
            wait(|| self.round.load(SeqCst) != seen, thread::park);
            seen = self.round.load(SeqCst);
            if self.closing.load(SeqCst) {
                return;
            }
            self.inside.fetch_add(1, SeqCst);
            // SAFETY: `Pool::run` keeps a job alive until it has withdrawn it and seen nobody inside.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                self.work(thread, job);
            }
            self.inside.fetch_sub(1, SeqCst);
        }
    }
}

fn wait(ready: impl Fn() -> bool, rest: fn()) {
    let mut spins = 0;
    while !ready() {
        if spins < SPINS {
            hint::spin_loop()
        } else {
            rest()
        }
        spins += 1;
    }
}

impl Pool {
    /// `threads` counts the caller's. If the system grants fewer, the others take over their shares.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared {
            job: AtomicPtr::default(),
            round: AtomicUsize::new(0),
            inside: AtomicUsize::new(0),
            closing: AtomicBool::new(false),
            cursors: (0..threads.max(1)).map(|_| Cursor::default()).collect(),
        });
        let spawn = |thread| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("cpu-{thread}")).spawn(move || shared.serve(thread)).ok()
        };
        Self { workers: (1..threads).map_while(spawn).collect(), shared }
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` once for each of `0..tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize) + Sync) {
        self.share_out(tasks, |claims| claims.for_each(&work));
    }

    /// The same for work that keeps something from one task to the next. It must take all of its claims.
    pub fn share_out(&mut self, tasks: usize, work: impl Fn(Claims) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return work(&mut (0..tasks));
        }
        let shared = &*self.shared;
        let job = Job { work: &work, tasks, panic: Mutex::default() };
        for (thread, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(shared.share(thread, tasks).start, Relaxed);
        }
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.wake();
        shared.work(0, &job);
        shared.job.store(ptr::null_mut(), SeqCst);
        wait(|| shared.inside.load(SeqCst) == 0, thread::yield_now);
        if let Ok(Some(cause)) = job.panic.into_inner() {
            panic::resume_unwind(cause);
        }
    }

    fn wake(&self) {
        self.shared.round.fetch_add(1, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }

    /// Cuts grids of equal height into blocks of `size` rows. `work` gets a block's rows, and that part of each.
    pub fn row_blocks<const N: usize>(
        &mut self,
        grids: [GridMut; N],
        size: usize,
        work: impl Fn(Range<usize>, [GridMut; N]) + Sync,
    ) {
        let height = grids[0].rows();
        self.run(height.div_ceil(size), |task| {
            let rows = piece(task, size, height);
            // SAFETY: each task has rows of its own.
            work(
                rows.clone(),
                grids.each_ref().map(|grid| unsafe { grid.claim(rows.clone(), 0..grid.cols()) }),
            );
        });
    }

    /// The same for columns.
    pub fn column_blocks<const N: usize>(
        &mut self,
        grids: [GridMut; N],
        size: usize,
        work: impl Fn(Range<usize>, [GridMut; N]) + Sync,
    ) {
        let width = grids[0].cols();
        self.run(width.div_ceil(size), |task| {
            let cols = piece(task, size, width);
            // SAFETY: each task has columns of its own.
            work(
                cols.clone(),
                grids.each_ref().map(|grid| unsafe { grid.claim(0..grid.rows(), cols.clone()) }),
            );
        });
    }

    pub fn each_row(&mut self, out: GridMut, work: impl Fn(usize, &mut [f32]) + Sync) {
        let size = GRAIN.div_ceil(out.cols().max(1));
        self.row_blocks([out], size, |rows, [mut block]| {
            rows.enumerate().for_each(|(i, row)| work(row, block.row(i)));
        });
    }

    /// The results of `work` for `0..tasks`, in order.
    pub fn map<R: Send + Sync>(&mut self, tasks: usize, work: impl Fn(usize) -> R + Sync) -> Vec<R> {
        let results: Vec<OnceLock<R>> = (0..tasks).map(|_| OnceLock::new()).collect();
        self.run(tasks, |task| _ = results[task].set(work(task)));
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.wake();
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whatever_the_thread_count() {
        for threads in [1, 2, 5] {
            let mut pool = Pool::new(threads);
            for tasks in 0..200 {
                let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = Pool::new(3);
        assert!(panic::catch_unwind(AssertUnwindSafe(|| pool.run(9, |task| assert_ne!(task, 7)))).is_err());
        assert_eq!(pool.map(4, |task| task * 2), [0, 2, 4, 6]);
    }
}
