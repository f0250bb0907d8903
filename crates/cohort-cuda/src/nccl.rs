//! Sums and gathers device buffers over the ranks, by NCCL.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use cohort_ops::{Error, Floats, Ranks, Result};
use cudarc::driver::sys::CUstream;

use crate::libraries::{self, functions};
use crate::{Cuda, failed};

const FILE: &str = "libnccl.so.2";
/// `ncclFloat32` and `ncclSum` in nccl.h.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
struct UniqueId([u8; 128]);

type Communicator = *mut c_void;

functions!(Api {
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRank(*mut Communicator, c_int, UniqueId, c_int) -> c_int;
    ncclReduceScatter(u64, u64, usize, c_int, c_int, Communicator, CUstream) -> c_int;
    ncclAllGather(u64, u64, usize, c_int, Communicator, CUstream) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
});

impl Api {
    fn check(&self, status: c_int) -> std::result::Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let cause = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
        Err(format!("NCCL says {cause:?} (NCCL_DEBUG=WARN makes it say more)"))
    }
}

/// It lasts until the process ends. Destroying it would wait for the other ranks, and a rank that fails must not.
pub struct Nccl {
    api: Api,
    communicator: Communicator,
}

// SAFETY: a communicator may be used from any one thread at a time.
unsafe impl Send for Nccl {}

impl Cuda {
    /// Joins the other ranks' GPUs. `python` is asked for NVIDIA's packages, if the system lacks NCCL.
    pub fn connect(&mut self, ranks: &Ranks, python: Option<&Path>) -> Result<()> {
        let (api, _) = libraries::find(&[FILE.into()], "nccl", python, Api::bind).ok_or_else(|| {
            Error::Unavailable(format!(
                "several GPUs need NCCL, and {FILE} was not found; run `pip install nvidia-nccl-cu13` \
                 (`-cu12` for CUDA 12), or add its folder to LD_LIBRARY_PATH"
            ))
        })?;
        self.stream.enter()?;
        let (mut id, mut communicator) = (UniqueId([0; 128]), std::ptr::null_mut());
        if ranks.is_leader() {
            // SAFETY: it fills the id.
            api.check(unsafe { (api.ncclGetUniqueId)(&mut id) }).map_err(failed("to call the others"))?;
        }
        id.0 = ranks.gather(&id.0)?.swap_remove(0).try_into().expect("the leader sent an id");
        // SAFETY: it writes one handle, for the device whose context is current.
        let status = unsafe {
            (api.ncclCommInitRank)(&mut communicator, ranks.count as c_int, id, ranks.own as c_int)
        };
        api.check(status).unwrap_or_else(|cause| ranks.abort(failed("to join the others")(cause)));
        self.nccl = Some(Nccl { api, communicator });
        Ok(())
    }

    pub(crate) fn sum_shards(&mut self, ranks: &Ranks, array: Floats) {
        let (Nccl { api, communicator }, len) =
            (self.nccl.as_ref().expect("connected"), array.len() / ranks.count);
        let all = self.memory.array(array, len * ranks.count);
        let own = self.memory.address(array.flat(ranks.own * len..(ranks.own + 1) * len));
        self.stream.queue("to sum the ranks' gradients", |stream| {
            // SAFETY: the lengths are checked above, and this is NCCL's form for working in place.
            api.check(unsafe { (api.ncclReduceScatter)(all, own, len, FLOAT32, SUM, *communicator, stream) })
        });
    }

    pub(crate) fn gather_shards(&mut self, ranks: &Ranks, own: Floats, array: Floats) {
        let (Nccl { api, communicator }, len) = (self.nccl.as_ref().expect("connected"), own.len());
        let (own, all) = (self.memory.array(own, len), self.memory.array(array, len * ranks.count));
        self.stream.queue("to gather the ranks' weights", |stream| {
            // SAFETY: the lengths are checked above.
            api.check(unsafe { (api.ncclAllGather)(own, all, len, FLOAT32, *communicator, stream) })
        });
    }
}
