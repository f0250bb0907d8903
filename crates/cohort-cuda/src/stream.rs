//! The one queue that all work goes through: its transfers, its graphs, and its first failure.

use std::collections::HashMap;
use std::fmt::Display;
use std::ptr::null_mut;

use bytemuck::Pod;
use cohort_ops::{Error, Result};
use cudarc::driver::result::{self as driver, DriverError};
use cudarc::driver::sys;

use crate::{Gpu, failed};

/// A device's primary context. It is kept until the process ends.
#[derive(Clone, Copy)]
pub struct Context(sys::CUcontext);

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}

impl Context {
    pub fn of(device: sys::CUdevice) -> std::result::Result<Self, DriverError> {
        // SAFETY: the driver checks the device's number.
        unsafe { driver::primary_ctx::retain(device) }.map(Self)
    }

    pub fn enter(self) -> std::result::Result<(), DriverError> {
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(self.0) }
    }
}

/// A [`Stream`], without its record of failures. It is valid while that lives.
#[derive(Clone, Copy)]
pub struct Handle {
    context: Context,
    stream: sys::CUstream,
}

// SAFETY: as for `Stream`.
unsafe impl Send for Handle {}

impl Handle {
    /// Makes the stream's context current on this thread.
    pub fn enter(self) -> std::result::Result<sys::CUstream, DriverError> {
        self.context.enter().map(|()| self.stream)
    }

    /// Whether all that was queued is done. It does not wait.
    pub fn is_idle(self) -> std::result::Result<bool, DriverError> {
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.enter()?) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().map(|()| true),
        }
    }
}

pub struct Stream {
    context: Context,
    handle: sys::CUstream,
    /// Operations return nothing, so a failure waits here for the next read. Nothing is queued after one.
    fault: Option<Error>,
    graphs: HashMap<usize, sys::CUgraphExec>,
    recording: Option<usize>,
}

// SAFETY: the driver's handles belong to a context, not to a thread, and each use enters that context.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let created = gpu
            .context
            .enter()
            .and_then(|()| driver::stream::create(driver::stream::StreamKind::NonBlocking));
        let handle = created.map_err(failed("to start"))?;
        Ok(Self { context: gpu.context, handle, fault: None, graphs: HashMap::new(), recording: None })
    }

    /// Makes a call in the context, unless one has failed.
    pub fn queue<E: Display>(
        &mut self,
        doing: impl Display,
        call: impl FnOnce(sys::CUstream) -> std::result::Result<(), E>,
    ) {
        if self.fault.is_none() {
            self.fault = self.enter().and_then(|()| call(self.handle).map_err(failed(doing))).err();
        }
    }

    pub fn enter(&self) -> Result<()> {
        self.context.enter().map_err(failed("to respond"))
    }

    /// For a library that queues its work from another thread.
    pub fn handle(&self) -> Handle {
        Handle { context: self.context, stream: self.handle }
    }

    pub fn refuse(&mut self, cause: String) {
        self.fault.get_or_insert(Error::Unavailable(cause));
    }

    /// Waits for all that is queued, also after a failure.
    pub fn finish(&mut self) -> Result<()> {
        // SAFETY: the stream is alive.
        let waited = self.context.enter().and_then(|()| unsafe { driver::stream::synchronize(self.handle) });
        self.queue("in its work", |_| waited);
        self.fault.clone().map_or(Ok(()), Err)
    }

    /// # Safety
    /// `to` must have room for the values.
    pub unsafe fn write<T: Pod>(&mut self, to: u64, values: &[T]) {
        assert!(self.recording.is_none(), "a transfer cannot be replayed");
        if !values.is_empty() {
            // SAFETY: the driver has read pageable memory by the time that it returns.
            self.queue("to take data", |stream| unsafe { driver::memcpy_htod_async(to, values, stream) });
        }
    }

    /// # Safety
    /// `from` must hold `len` values.
    pub unsafe fn read<T: Pod>(&mut self, from: u64, len: usize) -> Result<Vec<T>> {
        assert!(self.recording.is_none(), "a transfer cannot be replayed");
        let mut values = vec![T::zeroed(); len];
        if len > 0 {
            // SAFETY: a copy to pageable memory is over when the driver returns.
            self.queue("in its work", |stream| unsafe {
                driver::memcpy_dtoh_async(&mut values, from, stream)
            });
        }
        self.finish().map(|()| values)
    }

    /// Zeroes `rows` runs of `width` bytes that lie `pitch` apart.
    ///
    /// # Safety
    /// They must be allocated.
    pub unsafe fn clear(&mut self, at: u64, rows: usize, width: usize, pitch: usize) {
        // SAFETY: the caller's promise.
        self.queue("to clear memory", |stream| unsafe {
            match rows * width {
                0 => Ok(()),
                bytes if rows == 1 || width == pitch => driver::memset_d8_async(at, 0, bytes, stream),
                _ => sys::cuMemsetD2D8Async(at, pitch, 0, width, rows, stream).result(),
            }
        });
    }

    pub fn replay(&mut self, key: usize) -> bool {
        if let Some(&graph) = self.graphs.get(&key) {
            // SAFETY: the buffers that a graph names live as long as the backend.
            self.queue("to replay a graph", |stream| unsafe { sys::cuGraphLaunch(graph, stream) }.result());
            return true;
        }
        // Relaxed, because cuBLAS may load a kernel on the way.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.queue("to record a graph", |stream| {
            // SAFETY: the stream is alive.
            unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.result()
        });
        self.recording = self.fault.is_none().then_some(key);
        false
    }

    /// What was recorded has not run yet, so this also launches it.
    pub fn end_recording(&mut self) {
        let Some(key) = self.recording.take() else { return };
        let mut graph = null_mut();
        let mut executable = null_mut();
        // SAFETY: the stream is capturing, which must end even after a failure. The executable copies the graph.
        let made = unsafe {
            sys::cuStreamEndCapture(self.handle, &mut graph).result().and_then(|()| {
                let made = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result();
                sys::cuGraphDestroy(graph).result().and(made)
            })
        };
        self.queue("to record a graph", |_| made);
        if made.is_ok() {
            self.graphs.insert(key, executable);
            self.replay(key);
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: each is destroyed once, and the driver lets work in flight end first.
        unsafe {
            self.graphs.values().for_each(|&graph| _ = sys::cuGraphExecDestroy(graph));
            driver::stream::destroy(self.handle).ok();
        }
    }
}
