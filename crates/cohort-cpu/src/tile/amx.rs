//! Intel's matrix unit, AMX. Its eight registers each hold up to 16 lines, and one instruction adds the product of
//! two of them to a third. It reads pairs as panels hold them.
//!
//! Every product with weights goes through it, however few its rows, because it rounds otherwise than the vector units.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, __m512};
use std::cell::Cell;

use super::kernel::{Kernel, Tile};
use super::vector::Vector;
use super::x86::AVX512_PAIRS;
use crate::grid::{Grid, pieces};
use crate::memory::LINE;

pub const PAIRS: Kernel = Kernel { run: run_on_hardware, spin, ..around(AVX512_PAIRS) };

/// The registers. A tile of sums has an upper and a lower half, each with a first and a second vector of columns.
const UPPER_FIRST: usize = 0;
const UPPER_SECOND: usize = 1;
const LOWER_FIRST: usize = 2;
const LOWER_SECOND: usize = 3;
const LEFT_UPPER: usize = 4;
const LEFT_LOWER: usize = 5;
const RIGHT_FIRST: usize = 6;
const RIGHT_SECOND: usize = 7;

/// A kernel of AMX's shape, with the packing of `vectors`.
pub(super) const fn around(vectors: Kernel) -> Kernel {
    Kernel { rows: 2 * LINE, row_multiple: LINE, run_nf4: None, reads_transposed: false, ..vectors }
}

/// The registers' shapes, as `ldtilecfg` reads them.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Shapes {
    /// 1, and then fields that must be 0.
    pub palette: [u8; 16],
    pub row_bytes: [u16; 16],
    pub rows: [u8; 16],
}

impl Shapes {
    fn for_rows(rows: usize) -> Self {
        let upper = rows.min(LINE) as u8;
        // No register that has columns may have no rows.
        let lower = rows.saturating_sub(LINE).max(1) as u8;
        let mut shapes = Self { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        shapes.palette[0] = 1;
        shapes.row_bytes[..8].fill(size_of::<[f32; LINE]>() as u16);
        shapes.rows[..8].copy_from_slice(&[upper, upper, lower, lower, upper, lower, LINE as u8, LINE as u8]);
        shapes
    }
}

/// The instructions, so that a stand-in can take their place. A stride is in bytes.
///
/// # Safety
/// A load or a store needs as many rows at its address as its register has.
pub(super) trait MatrixUnit {
    unsafe fn configure(shapes: &Shapes);
    unsafe fn clear<const REGISTER: usize>();
    unsafe fn load<const REGISTER: usize>(from: *const f32, stride: usize);
    unsafe fn store<const REGISTER: usize>(to: *mut f32, stride: usize);
    unsafe fn add_product<const SUMS: usize, const LEFT: usize, const RIGHT: usize>();
}

/// Stable Rust has no intrinsics for these. The compiler never uses their registers.
struct Hardware;

impl MatrixUnit for Hardware {
    #[inline(always)]
    unsafe fn configure(shapes: &Shapes) {
        // The instruction is slow, and a thread's registers keep their shapes.
        thread_local!(static ROWS: Cell<[u8; 16]> = const { Cell::new([0; 16]) });
        if ROWS.replace(shapes.rows) != shapes.rows {
            // SAFETY: the caller has AMX, and it reads these 64 bytes.
            unsafe { asm!("ldtilecfg [{}]", in(reg) shapes, options(nostack, readonly, preserves_flags)) }
        }
    }

    #[inline(always)]
    unsafe fn clear<const REGISTER: usize>() {
        // SAFETY: the caller has AMX.
        unsafe { asm!("tilezero tmm{}", const REGISTER, options(nostack, nomem, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const REGISTER: usize>(from: *const f32, stride: usize) {
        // SAFETY: the caller has AMX, and the rows.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {} * 1]", const REGISTER, in(reg) from, in(reg) stride,
                options(nostack, readonly, preserves_flags),
            )
        }
    }

    #[inline(always)]
    unsafe fn store<const REGISTER: usize>(to: *mut f32, stride: usize) {
        // SAFETY: as above.
        unsafe {
            asm!(
                "tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const REGISTER,
                options(nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    unsafe fn add_product<const SUMS: usize, const LEFT: usize, const RIGHT: usize>() {
        // SAFETY: the caller has AMX.
        unsafe {
            asm!(
                "tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT,
                options(nostack, nomem, preserves_flags),
            )
        }
    }
}

/// Whether the processor has it, and Linux lets this process use it. Asking is what grants that.
pub fn is_usable() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    const ARCH_PRCTL: isize = 158;
    const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
    const XFEATURE_XTILEDATA: usize = 18;
    if !cfg!(target_os = "linux") || __cpuid_count(7, 0).edx & AMX_BF16_AND_TILE != AMX_BF16_AND_TILE {
        return false;
    }
    let result: isize;
    // SAFETY: this system call touches none of our memory, and only these registers.
    unsafe {
        asm!(
            "syscall",
            inout("rax") ARCH_PRCTL => result,
            in("rdi") ARCH_REQ_XCOMP_PERM,
            in("rsi") XFEATURE_XTILEDATA,
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result == 0
}

/// Room for a whole tile, which is also room for 16 steps of either factor.
#[repr(align(64))]
struct Block([[f32; 2 * LINE]; 2 * LINE]);

impl Block {
    const EMPTY: Self = Self([[0.0; 2 * LINE]; 2 * LINE]);

    /// With 0 past the edges of `part`.
    fn around(part: Grid) -> Self {
        let mut block = Self::EMPTY;
        (0..part.rows()).for_each(|row| block.0[row][..part.cols()].copy_from_slice(part.row(row)));
        block
    }

    fn as_grid(&self) -> Grid<'_> {
        Grid::new(self.0.as_flattened(), 2 * LINE)
    }
}

#[target_feature(enable = "avx512f")]
unsafe fn run_on_hardware(tile: &Tile) {
    // SAFETY: the caller of `Kernel::run` vouches for the CPU and the tile.
    unsafe { run::<Hardware>(tile) }
}

#[inline(always)]
pub(super) unsafe fn run<U: MatrixUnit>(tile: &Tile) {
    let &Tile { right, addend, out, .. } = tile;
    assert!(tile.left_step == 1 && tile.start.is_none(), "the matrix unit only multiplies packed rows");
    let is_tall = out.rows() > LINE;
    let is_wide = out.cols() > LINE;
    let mut sums = Block::EMPTY;
    // SAFETY: whole registers are loaded only from where the tile has them, and otherwise from a block. The caller
    // vouches for the tile.
    unsafe {
        let left = Grid::from_raw(tile.left, out.rows(), right.rows(), tile.left_row);
        U::configure(&Shapes::for_rows(out.rows()));
        U::clear::<UPPER_FIRST>();
        U::clear::<UPPER_SECOND>();
        U::clear::<LOWER_FIRST>();
        U::clear::<LOWER_SECOND>();
        for steps in pieces(0..right.rows(), LINE) {
            let upcoming = steps.start * tile.fetch_step..steps.end * tile.fetch_step;
            upcoming.step_by(LINE).for_each(|line| __m512::fetch(tile.fetch.wrapping_add(line)));
            let left = left.columns(steps.clone());
            let right = right.row_range(steps);
            if right.rows() == LINE && right.cols().is_multiple_of(LINE) {
                add_products::<U>(left, right, is_tall, is_wide);
            } else {
                add_products::<U>(
                    Block::around(left).as_grid(),
                    Block::around(right).as_grid(),
                    is_tall,
                    is_wide,
                );
            }
        }

        let stride = size_of_val(&sums.0[0]);
        let upper = sums.0.as_mut_ptr().cast::<f32>();
        let lower = upper.byte_add(LINE * stride);
        U::store::<UPPER_FIRST>(upper, stride);
        U::store::<UPPER_SECOND>(upper.add(LINE), stride);
        U::store::<LOWER_FIRST>(lower, stride);
        U::store::<LOWER_SECOND>(lower.add(LINE), stride);
        for (row, sums) in sums.0.iter_mut().enumerate().take(out.rows()) {
            if let Some(addend) = addend {
                crate::math::add(sums, addend.row(row));
            }
            out.as_ptr()
                .add(row * out.stride())
                .cast_mut()
                .copy_from_nonoverlapping(sums.as_ptr(), out.cols());
        }
    }
}

/// Takes 16 steps.
#[inline(always)]
unsafe fn add_products<U: MatrixUnit>(left: Grid, right: Grid, is_tall: bool, is_wide: bool) {
    let left_stride = left.stride() * size_of::<f32>();
    let right_stride = right.stride() * size_of::<f32>();
    // SAFETY: the caller's factors have the rows and columns of the registers that are loaded.
    unsafe {
        U::load::<LEFT_UPPER>(left.as_ptr(), left_stride);
        U::load::<RIGHT_FIRST>(right.as_ptr(), right_stride);
        U::add_product::<UPPER_FIRST, LEFT_UPPER, RIGHT_FIRST>();
        if is_wide {
            U::load::<RIGHT_SECOND>(right.as_ptr().add(LINE), right_stride);
            U::add_product::<UPPER_SECOND, LEFT_UPPER, RIGHT_SECOND>();
        }
        if is_tall {
            U::load::<LEFT_LOWER>(left.as_ptr().byte_add(LINE * left_stride), left_stride);
            U::add_product::<LOWER_FIRST, LEFT_LOWER, RIGHT_FIRST>();
        }
        if is_tall && is_wide {
            U::add_product::<LOWER_SECOND, LEFT_LOWER, RIGHT_SECOND>();
        }
    }
}

unsafe fn spin(steps: usize) -> usize {
    let rounds = steps / LINE;
    // SAFETY: the caller of `Kernel::spin` vouches for the CPU.
    unsafe {
        Hardware::configure(&Shapes::for_rows(2 * LINE));
        for _ in 0..rounds {
            Hardware::add_product::<UPPER_FIRST, LEFT_UPPER, RIGHT_FIRST>();
            Hardware::add_product::<UPPER_SECOND, LEFT_UPPER, RIGHT_SECOND>();
            Hardware::add_product::<LOWER_FIRST, LEFT_LOWER, RIGHT_FIRST>();
            Hardware::add_product::<LOWER_SECOND, LEFT_LOWER, RIGHT_SECOND>();
        }
    }
    rounds * 4 * LINE.pow(3)
}
