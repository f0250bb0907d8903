//! Sums and gathers device buffers over the ranks, by NCCL.
//!
//! cudarc does not look for `libnccl.so.2`, the only name that NVIDIA's packages have, so this binds it itself.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use cohort_ops::{Error, Floats, Ranks, Result};
use cudarc::driver::sys::CUstream;

use crate::libraries::folders;
use crate::{Cuda, failed};

const FILE: &str = "libnccl.so.2";
/// `ncclFloat32` and `ncclSum` in nccl.h.
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
struct UniqueId([u8; 128]);

type Communicator = *mut c_void;

struct Api {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> c_int,
    reduce_scatter: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Communicator, CUstream) -> c_int,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Communicator, CUstream) -> c_int,
    destroy: unsafe extern "C" fn(Communicator) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    fn load(python: Option<&Path>) -> Option<Self> {
        let mut paths =
            [FILE.into()].into_iter().chain(folders("nccl", python).map(|folder| folder.join(FILE)));
        // SAFETY: NCCL's initialisers are sound in any process, the signatures are those of nccl.h, and the library
        // is never closed.
        unsafe {
            let library = Box::leak(Box::new(paths.find_map(|path| libloading::Library::new(&path).ok())?));
            Some(Self {
                unique_id: *library.get("ncclGetUniqueId").ok()?,
                init_rank: *library.get("ncclCommInitRank").ok()?,
                reduce_scatter: *library.get("ncclReduceScatter").ok()?,
                all_gather: *library.get("ncclAllGather").ok()?,
                destroy: *library.get("ncclCommDestroy").ok()?,
                error_string: *library.get("ncclGetErrorString").ok()?,
            })
        }
    }

    fn check(&self, status: c_int) -> std::result::Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(format!("NCCL says {cause:?} (NCCL_DEBUG=WARN makes it say more)"))
    }
}

pub struct Nccl {
    api: Api,
    communicator: Communicator,
}

// SAFETY: a communicator may be used from any one thread at a time.
unsafe impl Send for Nccl {}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, after the stream has finished.
        unsafe { (self.api.destroy)(self.communicator) };
    }
}

impl Cuda {
    /// Joins the other ranks' GPUs. `python` is asked for NVIDIA's packages, if the system lacks NCCL.
    pub fn connect(&mut self, ranks: &Ranks, python: Option<&Path>) -> Result<()> {
        let api = Api::load(python).ok_or_else(|| {
            Error::Unavailable(format!(
                "several GPUs need NCCL, and {FILE} was not found; run `pip install nvidia-nccl-cu13` \
                 (`-cu12` for CUDA 12), or add its folder to LD_LIBRARY_PATH"
            ))
        })?;
        self.stream.enter()?;
        let (mut id, mut communicator) = (UniqueId([0; 128]), std::ptr::null_mut());
        if ranks.is_leader() {
            // SAFETY: it fills the id.
            api.check(unsafe { (api.unique_id)(&mut id) }).map_err(failed("to call the others"))?;
        }
        id.0 = ranks.gather(&id.0)?.swap_remove(0).try_into().expect("the leader sent an id");
        // SAFETY: it writes one handle, for the device whose context is current.
        let status =
            unsafe { (api.init_rank)(&mut communicator, ranks.count as c_int, id, ranks.own as c_int) };
        api.check(status)
            .unwrap_or_else(|cause| ranks.abort(failed("to join the others, each on its own GPU")(cause)));
        self.nccl = Some(Nccl { api, communicator });
        Ok(())
    }

    pub(crate) fn sum_shards(&mut self, ranks: &Ranks, array: Floats) {
        let (Nccl { api, communicator }, len) =
            (self.nccl.as_ref().expect("connected"), array.len() / ranks.count);
        let all = self.memory.array(array, len * ranks.count);
        let own = self.memory.address(array.flat(ranks.own * len..(ranks.own + 1) * len));
        // SAFETY: the lengths are checked above, and this is NCCL's form for working in place.
        self.stream.queue("to sum the ranks' gradients", |stream| {
            api.check(unsafe { (api.reduce_scatter)(all, own, len, FLOAT32, SUM, *communicator, stream) })
        });
    }

    pub(crate) fn gather_shards(&mut self, ranks: &Ranks, own: Floats, array: Floats) {
        let (Nccl { api, communicator }, len) = (self.nccl.as_ref().expect("connected"), own.len());
        let (own, all) = (self.memory.array(own, len), self.memory.array(array, len * ranks.count));
        // SAFETY: the lengths are checked above.
        self.stream.queue("to gather the ranks' weights", |stream| {
            api.check(unsafe { (api.all_gather)(own, all, len, FLOAT32, *communicator, stream) })
        });
    }
}
