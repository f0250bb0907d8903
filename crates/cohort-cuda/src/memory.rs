//! The device's buffers, and views of them as kernels take them.

use cohort_ops::{Error, Result, View};
use cudarc::driver::result::{self as driver, DriverError};
use cudarc::driver::sys::CUresult;

use crate::failed;

/// As `View` in common.cuh. Made by [`Memory::region`], it lies inside a buffer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Region {
    pub at: u64,
    pub stride: i64,
    pub rows: i32,
    pub cols: i32,
}

impl Region {
    pub fn dense(at: u64, rows: usize, cols: usize) -> Self {
        Self { at, stride: cols as i64, rows: int(rows), cols: int(cols) }
    }
}

pub fn int(count: usize) -> i32 {
    count.try_into().expect("a count that kernels take is below 2^31")
}

struct Buffer {
    at: u64,
    len: usize,
    element_bytes: usize,
    /// Not if it is another buffer's memory.
    is_own: bool,
}

#[derive(Default)]
pub struct Memory(Vec<Buffer>);

impl Memory {
    /// Bytes that no view names. They hold anything.
    pub fn reserve(&mut self, bytes: usize) -> Result<u64> {
        self.alloc::<u8>(bytes, 1).map(|view| self.address(view))
    }

    /// In the current context. The values are anything.
    pub fn alloc<T: Copy>(&mut self, len: usize, element_bytes: usize) -> Result<View<T>> {
        let bytes = len.max(1) * element_bytes;
        // SAFETY: any bits are a value of the types kept here.
        let at = unsafe { driver::malloc_sync(bytes) }.map_err(|cause| match cause {
            DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                let free = driver::mem_get_info().map_or(0, |(free, _)| free / 1_000_000);
                let cause = format!("the GPU has {free} MB left; `nvidia-smi` shows who holds the rest");
                Error::OutOfMemory { megabytes: bytes.div_ceil(1_000_000), cause }
            }
            cause => failed("to allocate memory")(cause),
        })?;
        self.0.push(Buffer { at, len, element_bytes, is_own: true });
        Ok(View::whole(self.0.len() - 1, len))
    }

    /// The memory of a contiguous view, as values of another size.
    pub fn retyped<A: Copy, B: Copy>(&mut self, view: View<A>, element_bytes: usize) -> View<B> {
        let at = self.array(view, view.len());
        let len = view.len() * self.element_bytes(view) / element_bytes;
        self.0.push(Buffer { at, len, element_bytes, is_own: false });
        View::whole(self.0.len() - 1, len)
    }

    pub fn element_bytes<T>(&self, view: View<T>) -> usize {
        self.0[view.buffer].element_bytes
    }

    /// Where a view begins. Panics if it leaves its buffer.
    pub fn address<T: Copy>(&self, view: View<T>) -> u64 {
        let buffer = &self.0[view.buffer];
        assert!(
            view.is_empty() || view.row_range(view.rows - 1).end <= buffer.len,
            "a view leaves its buffer"
        );
        buffer.at + (view.offset * buffer.element_bytes) as u64
    }

    /// Where a contiguous view of `len` values begins.
    pub fn array<T: Copy>(&self, view: View<T>, len: usize) -> u64 {
        assert!(view.is_contiguous() && view.len() == len, "{} values where {len} are needed", view.len());
        self.address(view)
    }

    pub fn region<T: Copy>(&self, view: View<T>) -> Region {
        Region { stride: view.stride as i64, ..Region::dense(self.address(view), view.rows, view.cols) }
    }

    /// For a view that must have this shape.
    pub fn sized<T: Copy>(&self, view: View<T>, rows: usize, cols: usize) -> Region {
        assert_eq!((view.rows, view.cols), (rows, cols), "the shape of an operand");
        self.region(view)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for buffer in self.0.iter().filter(|buffer| buffer.is_own) {
            // SAFETY: each is freed once, after the stream has finished.
            unsafe { driver::free_sync(buffer.at) }.ok();
        }
    }
}
