//! The buffers behind views, and working space for kernels.

use std::cell::RefCell;
use std::mem;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use cohort_ops::{Error, Result, View};
use memmap2::{MmapMut, MmapRaw};

use crate::grid::{Grid, GridMut};
use crate::pool::Pool;

/// A view of any element type. All of them take four bytes here.
#[derive(Clone, Copy)]
pub struct Region {
    buffer: usize,
    offset: usize,
    rows: usize,
    cols: usize,
    stride: usize,
}

impl<T> From<View<T>> for Region {
    fn from(View { buffer, offset, rows, cols, stride, .. }: View<T>) -> Self {
        Self { buffer, offset, rows, cols, stride }
    }
}

impl Region {
    fn end(self) -> usize {
        self.offset + self.rows.checked_sub(1).map_or(0, |last| last * self.stride + self.cols)
    }

    fn overlaps(self, other: Self) -> bool {
        let (low, high) = if self.offset <= other.offset { (self, other) } else { (other, self) };
        if low.buffer != high.buffer || low.end() <= high.offset {
            return false;
        }
        // Different columns of one rectangle interleave without touching.
        let gap = high.offset - low.offset;
        !(low.stride == high.stride && low.cols <= gap && gap + high.cols <= low.stride)
    }
}

#[derive(Default)]
pub struct Memory {
    buffers: Vec<MmapRaw>,
    /// For each huge page of each buffer, whether [`Self::populate`] has met it.
    is_populated: Vec<Vec<bool>>,
}

const HUGE_PAGE_BYTES: usize = 2 << 20;
/// With more, much memory would be taken that a short batch never uses.
const MOST_PAGES_AHEAD: usize = 3;

impl Memory {
    /// Zeros that take up no room until they are first touched.
    pub fn alloc<T: Copy>(&mut self, len: usize) -> Result<View<T>> {
        let bytes = len.max(1) * size_of::<f32>();
        let buffer = MmapMut::map_anon(bytes)
            .map_err(|cause| Error::OutOfMemory { megabytes: bytes / 1_000_000, cause: cause.to_string() })?;
        // Advice only: huge pages make strided access faster, and all works without them.
        #[cfg(target_os = "linux")]
        buffer.advise(memmap2::Advice::HugePage).ok();
        self.buffers.push(buffer.into());
        self.is_populated.push(vec![false; bytes / HUGE_PAGE_BYTES + 2]);
        Ok(View::whole(self.buffers.len() - 1, len))
    }

    /// Has the system provide the memory of an output that is about to be written. Left to themselves, all threads
    /// would wait for the same page, so each asks for another, some of them beyond the output's end.
    pub fn populate(&mut self, output: Region, pool: &mut Pool) {
        let buffer = &self.buffers[output.buffer];
        // A buffer may begin and end within a page.
        let before = buffer.as_ptr().addr() % HUGE_PAGE_BYTES;
        let page_of = |offset: usize| (before + offset * size_of::<f32>()) / HUGE_PAGE_BYTES;
        let start_of = |page: usize| (page * HUGE_PAGE_BYTES).saturating_sub(before).min(buffer.len());
        let is_populated = &mut self.is_populated[output.buffer];
        let [first, last] =
            [output.offset, output.end()].map(|offset| page_of(offset).min(is_populated.len() - 1));
        if is_populated[first..=last].iter().all(|&is_populated| is_populated) {
            return;
        }
        let end = is_populated.len().min(last + 1 + MOST_PAGES_AHEAD.min(pool.threads() - 1));
        let fresh = Vec::from_iter((first..end).filter(|&page| !mem::replace(&mut is_populated[page], true)));
        // Advice only, as in `alloc`.
        #[cfg(target_os = "linux")]
        pool.run(fresh.len(), |index| {
            let bytes = start_of(fresh[index])..start_of(fresh[index] + 1);
            buffer.advise_range(memmap2::Advice::PopulateWrite, bytes.start, bytes.len()).ok();
        });
    }

    /// An operation's operands. Panics if one leaves its buffer, or an output overlaps another operand.
    pub fn borrow<const I: usize, const O: usize>(
        &mut self,
        inputs: [Region; I],
        outputs: [Region; O],
    ) -> ([Grid<'_>; I], [GridMut<'_>; O]) {
        for (i, output) in outputs.iter().enumerate() {
            assert!(output.rows <= 1 || output.cols <= output.stride, "an output overlaps itself");
            let mut others = inputs.iter().chain(&outputs[..i]);
            assert!(!others.any(|other| output.overlaps(*other)), "an output overlaps another operand");
        }
        let start = |region: Region| {
            let buffer = &self.buffers[region.buffer];
            assert!(region.end() <= buffer.len() / size_of::<f32>(), "a view leaves its buffer");
            buffer.as_mut_ptr().cast::<f32>().wrapping_add(region.offset)
        };
        // SAFETY: bounds and overlaps are checked above, and the buffers stay borrowed.
        unsafe {
            (
                inputs.map(|r| Grid::from_raw(start(r), r.rows, r.cols, r.stride)),
                outputs.map(|r| GridMut::from_raw(start(r), r.rows, r.cols, r.stride)),
            )
        }
    }
}

/// One cache line, so that no vector load straddles two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

pub const LINE: usize = 16;

/// A stride for rows of `len` values: an odd number of lines, so that the rows fall in different cache sets.
pub const fn odd_lines(len: usize) -> usize {
    (len.div_ceil(LINE) | 1) * LINE
}

/// Working space that grows to the largest request and is then reused.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// Aligned slices of the given lengths, holding whatever was left in them.
    pub fn take<const N: usize>(&mut self, lens: [usize; N]) -> [&mut [f32]; N] {
        let lines = lens.iter().map(|len| len.div_ceil(LINE)).sum();
        if self.0.len() < lines {
            self.0.resize(lines, Line::zeroed());
        }
        let mut rest: &mut [f32] = cast_slice_mut(&mut self.0);
        lens.map(|len| &mut rest.split_off_mut(..len.next_multiple_of(LINE)).expect("sized above")[..len])
    }

    /// Lends the calling thread's own working space.
    pub fn of_thread<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        SCRATCH.with_borrow_mut(work)
    }
}
