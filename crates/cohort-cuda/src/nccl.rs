//! Sums and gathers device buffers over the ranks, by NCCL.
//!
//! After a network fault, NCCL's kernels wait for ever, and so may its calls, `ncclCommAbort` among them. So each call
//! runs on a thread that can be left behind, and the stream is polled, not awaited. A fault ends every rank.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use cohort_ops::{Error, Floats, Ranks, Result};
use cudarc::driver::sys::CUstream;

use crate::libraries::{Part, Search, Version, functions};
use crate::stream::Handle;
use crate::{Cuda, Gpu};

/// `ncclFloat32` and `ncclSum` in nccl.h.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;
const FIRST_FOR_BLACKWELL: Version = Version { major: 2, minor: 25 };

const TIME_LIMIT_VARIABLE: &str = "COHORT_NCCL_TIMEOUT";
/// The ranks meet just before each collective, so this need not cover a slow rank's work.
const USUAL_TIME_LIMIT: Duration = Duration::from_secs(300);
const ABORT_TIME_LIMIT: Duration = Duration::from_secs(5);
const POLLING_PAUSE: Duration = Duration::from_micros(100);

#[repr(C)]
struct UniqueId([u8; 128]);

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Communicator(*mut c_void);

// SAFETY: a communicator may be used from any one thread at a time.
unsafe impl Send for Communicator {}

functions!(Api {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRank(*mut Communicator, c_int, UniqueId, c_int) -> c_int;
    ncclReduceScatter(u64, u64, usize, c_int, c_int, Communicator, CUstream) -> c_int;
    ncclAllGather(u64, u64, usize, c_int, Communicator, CUstream) -> c_int;
    ncclCommGetAsyncError(Communicator, *mut c_int) -> c_int;
    ncclCommAbort(Communicator) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
});

impl Part for Api {
    const NAME: &str = "NCCL";
    const PACKAGE: &str = "nccl";

    fn files(_: i32) -> Vec<String> {
        vec!["libnccl.so.2".into()]
    }

    fn version(&self) -> Version {
        let mut number = 0;
        // SAFETY: it writes one integer.
        unsafe { (self.ncclGetVersion)(&mut number) };
        Version::of_digit_pairs(number)
    }

    fn knows(&self, capability: Version) -> bool {
        capability.major < 10 || self.version() >= FIRST_FOR_BLACKWELL
    }
}

impl Api {
    fn check(&self, status: c_int) -> Outcome<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let cause = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
        Err(format!("NCCL says {cause:?}"))
    }
}

/// Fails with the cause.
type Outcome<T> = std::result::Result<T, String>;

/// It lasts until the process ends. Destroying it would wait for the other ranks, and a rank that fails must not.
#[derive(Clone, Copy)]
pub struct Nccl {
    api: Api,
    communicator: Communicator,
    stream: Handle,
    time_limit: Duration,
}

impl Nccl {
    /// Queues a collective and waits for it. If it fails, this ends the process.
    fn run(self, ranks: &Ranks, doing: &str, queue: impl FnOnce(Self, CUstream) -> c_int + Send + 'static) {
        let returned = call_within(self.time_limit, self.stream, move |stream| Ok(queue(self, stream)));
        // Only after the call has returned, as a communicator cannot be aborted while a thread is inside one.
        let finish = |status| self.api.check(status).and_then(|()| self.poll()).inspect_err(|_| self.abort());
        let done = returned.and_then(finish);
        done.unwrap_or_else(|cause| ranks.abort(fault(doing, &cause)));
    }

    fn poll(self) -> Outcome<()> {
        let start = Instant::now();
        loop {
            let is_done = self.stream.is_idle().map_err(|cause| cause.to_string())?;
            let mut status = 0;
            // SAFETY: it writes one integer.
            self.api.check(unsafe { (self.api.ncclCommGetAsyncError)(self.communicator, &mut status) })?;
            self.api.check(status)?;
            if is_done {
                return Ok(());
            }
            if start.elapsed() > self.time_limit {
                return Err(overrun(self.time_limit));
            }
            thread::sleep(POLLING_PAUSE);
        }
    }

    /// Stops NCCL's kernels, and closes its connections so that the other ranks notice.
    fn abort(self) {
        // SAFETY: the communicator is not used again, as the process ends.
        let abort = move |_| self.api.check(unsafe { (self.api.ncclCommAbort)(self.communicator) });
        call_within(ABORT_TIME_LIMIT, self.stream, abort).ok();
    }
}

/// Makes a call in the stream's context, on a thread of its own. After an error the caller must end the process, as
/// that thread may live on.
fn call_within<T: Send + 'static>(
    time_limit: Duration,
    stream: Handle,
    call: impl FnOnce(CUstream) -> Outcome<T> + Send + 'static,
) -> Outcome<T> {
    let (sender, receiver) = mpsc::channel();
    let work = move || sender.send(stream.enter().map_err(|cause| cause.to_string()).and_then(call)).ok();
    thread::Builder::new().spawn(work).map_err(|cause| format!("no thread could be started ({cause})"))?;
    receiver.recv_timeout(time_limit).unwrap_or_else(|_| Err(overrun(time_limit)))
}

fn overrun(time_limit: Duration) -> String {
    format!("no answer within {} seconds ({TIME_LIMIT_VARIABLE} sets that limit)", time_limit.as_secs())
}

fn fault(doing: &str, cause: &str) -> Error {
    Error::Device(format!(
        "the GPUs failed {doing}: {cause}. Check the network and the other ranks' machines; NCCL_DEBUG=WARN says \
         more. `cohort train --resume RUN` goes on from the last checkpoint"
    ))
}

fn time_limit() -> Result<Duration> {
    let Some(text) = std::env::var_os(TIME_LIMIT_VARIABLE) else { return Ok(USUAL_TIME_LIMIT) };
    let seconds = text.to_str().and_then(|text| text.trim().parse().ok()).filter(|&seconds| seconds > 0);
    seconds.map(Duration::from_secs).ok_or_else(|| {
        Error::Unavailable(format!(
            "{TIME_LIMIT_VARIABLE} is {text:?}; give a whole number of seconds, from 1"
        ))
    })
}

impl Cuda {
    /// Joins the other ranks' GPUs. `python` is asked for NVIDIA's packages, if the system lacks NCCL.
    pub fn connect(&mut self, gpu: &Gpu, ranks: &Ranks, python: Option<&Path>) -> Result<()> {
        let time_limit = time_limit()?;
        let search = Search { driver_major: gpu.driver.major, capability: gpu.capability, python };
        let api: Api = search.find().map_err(Error::Unavailable)?.functions;
        self.stream.enter()?;
        let mut id = UniqueId([0; 128]);
        if ranks.is_leader() {
            // SAFETY: it fills the id.
            api.check(unsafe { (api.ncclGetUniqueId)(&mut id) })
                .map_err(|cause| fault("to connect", &cause))?;
        }
        id.0 = ranks.gather("NCCL's id", &id.0)?.swap_remove(0).try_into().expect("the leader sent an id");

        let count = ranks.count as c_int;
        let own = ranks.own as c_int;
        let join = move |_| {
            let mut communicator = Communicator(std::ptr::null_mut());
            // SAFETY: it writes one handle, for the device whose context is current.
            api.check(unsafe { (api.ncclCommInitRank)(&mut communicator, count, id, own) })?;
            Ok(communicator)
        };
        let stream = self.stream.handle();
        let communicator = call_within(time_limit, stream, join)
            .unwrap_or_else(|cause| ranks.abort(fault("to connect", &cause)));
        self.nccl = Some(Nccl { api, communicator, stream, time_limit });
        Ok(())
    }

    pub(crate) fn sum_shards(&mut self, ranks: &Ranks, array: Floats) {
        let len = array.len() / ranks.count;
        let all = self.memory.array(array, len * ranks.count);
        let own = self.memory.address(array.flat(ranks.own * len..(ranks.own + 1) * len));
        self.nccl.expect("connected").run(ranks, "to sum their gradients", move |nccl, stream| {
            // SAFETY: the lengths are checked above, and this is NCCL's form for working in place.
            unsafe { (nccl.api.ncclReduceScatter)(all, own, len, FLOAT32, SUM, nccl.communicator, stream) }
        });
    }

    pub(crate) fn gather_shards(&mut self, ranks: &Ranks, own: Floats, array: Floats) {
        let len = own.len();
        let own = self.memory.array(own, len);
        let all = self.memory.array(array, len * ranks.count);
        self.nccl.expect("connected").run(ranks, "to gather their weights", move |nccl, stream| {
            // SAFETY: the lengths are checked above.
            unsafe { (nccl.api.ncclAllGather)(own, all, len, FLOAT32, nccl.communicator, stream) }
        });
    }
}
