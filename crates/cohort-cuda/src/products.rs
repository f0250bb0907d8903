//! Matrix products, by cuBLASLt.
//!
//! cuBLAS is column-major, so it sees each of our matrices as its transpose. We get `out = left · right` by asking
//! it for `outᵀ = rightᵀ · leftᵀ`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{from_ref, null_mut};

use cohort_ops::{Result, View};
use cudarc::cublaslt::result::CublasError;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{self as OperationAttribute, *};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::{self as PreferenceAttribute, *};
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtHandle_t as Handle, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Operation, cublasLtMatmulHeuristicResult_t as Choice,
    cublasLtMatmulPreference_t as Preference, cublasLtMatrixLayout_t as Layout, cublasStatus_t as Status,
    cudaDataType as Type,
};
use cudarc::driver::sys::CUstream;

use crate::compile::PACK;
use crate::libraries::{self, Part, Version, functions};
use crate::memory::Memory;
use crate::{Cuda, failed};

functions!(Cublas {
    cublasLtGetVersion() -> usize;
    cublasLtCreate(*mut Handle) -> Status;
    cublasLtDestroy(Handle) -> Status;
    cublasLtMatmulDescCreate(*mut Operation, Compute, Type) -> Status;
    cublasLtMatmulDescSetAttribute(Operation, OperationAttribute, *const c_void, usize) -> Status;
    cublasLtMatmulDescDestroy(Operation) -> Status;
    cublasLtMatrixLayoutCreate(*mut Layout, Type, u64, u64, i64) -> Status;
    cublasLtMatrixLayoutDestroy(Layout) -> Status;
    cublasLtMatmulPreferenceCreate(*mut Preference) -> Status;
    cublasLtMatmulPreferenceSetAttribute(Preference, PreferenceAttribute, *const c_void, usize) -> Status;
    cublasLtMatmulPreferenceDestroy(Preference) -> Status;
    cublasLtMatmulAlgoGetHeuristic(
        Handle, Operation, Layout, Layout, Layout, Layout, Preference, c_int, *mut Choice, *mut c_int
    ) -> Status;
    cublasLtMatmul(
        Handle, Operation, *const f32, u64, Layout, u64, Layout, *const f32, u64, Layout, u64, Layout,
        *const Algorithm, u64, usize, CUstream
    ) -> Status;
});

impl Part for Cublas {
    const NAME: &str = "cuBLAS";
    const PACKAGE: &str = "cublas";

    fn files(driver_major: i32) -> Vec<String> {
        libraries::toolkit_files("cublasLt", driver_major)
    }

    fn version(&self) -> Version {
        // SAFETY: it takes nothing.
        Version::of_digit_pairs(unsafe { (self.cublasLtGetVersion)() } as i32)
    }

    /// cuBLAS cannot be asked, so this goes by the release of CUDA that brought each architecture.
    fn knows(&self, capability: Version) -> bool {
        let oldest = match (capability.major, capability.minor) {
            (..=9, _) => Version { major: 12, minor: 0 },
            (10, 0 | 1) | (12, 0) => Version { major: 12, minor: 8 },
            (10, 3) | (12, 1) => Version { major: 12, minor: 9 },
            _ => Version { major: 13, minor: 0 },
        };
        self.version() >= oldest
    }
}

/// What NVIDIA recommends from Hopper on.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Each size of micro-batch has plans of its own, so they are forgotten now and then.
const MOST_PLANS: usize = 4096;
/// cuBLAS's fast kernels need rows of whole packs. On an H100 its others take several times as long, so longer rows
/// than this are worth a second product for their last few values. They come from vocabularies with added tokens.
const LONG_ROW: usize = 4096;

/// One matrix of a product.
#[derive(Clone, Copy)]
pub struct Factor {
    at: u64,
    form: Form,
}

/// All that the choice of a kernel depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Form {
    rows: usize,
    cols: usize,
    stride: usize,
    element_bytes: usize,
    alignment: u32,
    is_transposed: bool,
}

fn alignment_of(at: u64) -> u32 {
    1 << (at | 256).trailing_zeros()
}

impl Factor {
    pub fn of<T: Copy>(memory: &Memory, view: View<T>) -> Self {
        let (at, View { rows, cols, stride, .. }) = (memory.address(view), view);
        let element_bytes = memory.element_bytes(view);
        let alignment = alignment_of(at);
        Self { at, form: Form { rows, cols, stride, element_bytes, alignment, is_transposed: false } }
    }

    pub fn transposed(self) -> Self {
        Self { form: Form { is_transposed: !self.form.is_transposed, ..self.form }, ..self }
    }

    fn shape(self) -> [usize; 2] {
        let Form { rows, cols, is_transposed, .. } = self.form;
        if is_transposed { [cols, rows] } else { [rows, cols] }
    }

    /// Here and in `columns`, the range is of the matrix as it enters the product.
    fn rows(self, range: Range<usize>) -> Self {
        self.transposed().columns(range).transposed()
    }

    fn columns(mut self, range: Range<usize>) -> Self {
        let form = &mut self.form;
        let step = if form.is_transposed { form.stride } else { 1 };
        *(if form.is_transposed { &mut form.rows } else { &mut form.cols }) = range.len();
        self.at += (range.start * step * form.element_bytes) as u64;
        form.alignment = alignment_of(self.at);
        self
    }

    /// If its rows in memory are long and end in part of a pack: that part, and all before it.
    fn uneven_parts(self) -> Option<[Range<usize>; 2]> {
        let len = self.form.cols;
        let even = len / PACK * PACK;
        (len > LONG_ROW && even < len).then_some([even..len, 0..even])
    }
}

pub struct Products {
    blas: Cublas,
    handle: Handle,
    workspace: u64,
    /// By cuBLAS's A, B, C and D.
    plans: HashMap<[Form; 4], Plan>,
}

// SAFETY: cuBLAS's handles may be used from any thread.
unsafe impl Send for Products {}

impl Products {
    /// In the current context.
    pub fn new(blas: Cublas, memory: &mut Memory) -> Result<Self> {
        let workspace = memory.reserve(WORKSPACE_BYTES)?;
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        unsafe { (blas.cublasLtCreate)(&mut handle) }.result().map_err(failed("to start cuBLAS"))?;
        Ok(Self { blas, handle, workspace, plans: HashMap::new() })
    }

    fn plan(&mut self, forms: [Form; 4]) -> std::result::Result<&Plan, CublasError> {
        if self.plans.len() == MOST_PLANS {
            self.plans.clear();
        }
        Ok(match self.plans.entry(forms) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Plan::new(self.blas, self.handle, forms)?),
        })
    }
}

impl Drop for Products {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { (self.blas.cublasLtDestroy)(self.handle) };
    }
}

impl Cuda {
    /// `out = start + left · right`, summed in f32. `start` may be `out`.
    pub(crate) fn multiply(&mut self, left: Factor, right: Factor, start: Option<Factor>, out: Factor) {
        if let Some(parts) = out.uneven_parts() {
            for part in parts {
                let own = |x: Factor| x.columns(part.clone());
                self.multiply(left, own(right), start.map(own), own(out));
            }
            return;
        }
        match left.uneven_parts() {
            None => self.multiply_at_once(left, right, start, out),
            Some(parts) if left.form.is_transposed => {
                for part in parts {
                    let own = |x: Factor| x.rows(part.clone());
                    self.multiply_at_once(own(left), right, start.map(own), own(out));
                }
            }
            // The few terms come first, so that the sum of the many is rounded only once.
            Some([few, many]) => {
                self.multiply_at_once(left.columns(few.clone()), right.rows(few), start, out);
                self.multiply_at_once(left.columns(many.clone()), right.rows(many), Some(out), out);
            }
        }
    }

    fn multiply_at_once(&mut self, left: Factor, right: Factor, start: Option<Factor>, out: Factor) {
        let ([rows, inner], [depth, cols]) = (left.shape(), right.shape());
        let operands = [right, left, start.unwrap_or(out), out];
        assert!(
            inner == depth && operands[2..].iter().all(|x| x.shape() == [rows, cols]),
            "the shapes of a product"
        );
        if rows * inner * cols == 0 {
            return;
        }
        let alpha = 1f32;
        let beta = f32::from(start.is_some());
        let Products { blas, handle, workspace, .. } = self.products;
        self.stream.queue(format_args!("in cuBLAS's product of {rows} x {inner} x {cols}"), |stream| {
            let plan = self.products.plan(operands.map(|x| x.form))?;
            let ([a, b, c, d], [of_a, of_b, of_c, of_d]) = (operands.map(|x| x.at), plan.layouts);
            // SAFETY: each layout describes its operand, which lies inside a buffer. The scalars are read at once.
            #[rustfmt::skip]
            let status = unsafe {
                (blas.cublasLtMatmul)(
                    handle, plan.operation, &alpha, a, of_a, b, of_b, &beta, c, of_c, d, of_d,
                    &plan.algorithm, workspace, WORKSPACE_BYTES, stream,
                )
            };
            status.result()
        });
    }
}

struct Plan {
    blas: Cublas,
    operation: Operation,
    layouts: [Layout; 4],
    preference: Preference,
    algorithm: Algorithm,
}

impl Plan {
    fn new(blas: Cublas, handle: Handle, forms: [Form; 4]) -> std::result::Result<Self, CublasError> {
        let layouts = [null_mut(); 4];
        let algorithm = Algorithm { data: [0; 8] };
        let mut plan = Self { blas, operation: null_mut(), layouts, preference: null_mut(), algorithm };
        let [of_a, of_b, of_c, of_d] = forms.map(|form| form.alignment);
        // Split sums are joined in f32, by a second kernel: never in bf16, and never in a changing order.
        let reductions = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        // SAFETY: each descriptor is made before it is used, each attribute has the size that cublasLt.h gives for
        // it, and zeros are a valid choice.
        unsafe {
            // Plain 32F never rounds f32 factors to TF32.
            (blas.cublasLtMatmulDescCreate)(
                &mut plan.operation,
                Compute::CUBLAS_COMPUTE_32F,
                Type::CUDA_R_32F,
            )
            .result()?;
            for (name, form) in
                [(CUBLASLT_MATMUL_DESC_TRANSA, forms[0]), (CUBLASLT_MATMUL_DESC_TRANSB, forms[1])]
            {
                // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
                let value = i32::from(form.is_transposed);
                (blas.cublasLtMatmulDescSetAttribute)(plan.operation, name, from_ref(&value).cast(), 4)
                    .result()?;
            }
            for (layout, Form { rows, cols, stride, element_bytes, .. }) in plan.layouts.iter_mut().zip(forms)
            {
                let kind = if element_bytes == 2 { Type::CUDA_R_16BF } else { Type::CUDA_R_32F };
                (blas.cublasLtMatrixLayoutCreate)(layout, kind, cols as u64, rows as u64, stride as i64)
                    .result()?;
            }
            (blas.cublasLtMatmulPreferenceCreate)(&mut plan.preference).result()?;
            for (name, value) in [
                (CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(WORKSPACE_BYTES as u64).to_ne_bytes()[..]),
                (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions.to_ne_bytes()),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &of_a.to_ne_bytes()),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &of_b.to_ne_bytes()),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &of_c.to_ne_bytes()),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &of_d.to_ne_bytes()),
            ] {
                let set = blas.cublasLtMatmulPreferenceSetAttribute;
                set(plan.preference, name, value.as_ptr().cast(), value.len()).result()?;
            }
            let ([a, b, c, d], mut choice, mut count) = (plan.layouts, std::mem::zeroed::<Choice>(), 0);
            let choose = blas.cublasLtMatmulAlgoGetHeuristic;
            choose(handle, plan.operation, a, b, c, d, plan.preference, 1, &mut choice, &mut count)
                .result()?;
            if count == 0 { Status::CUBLAS_STATUS_NOT_SUPPORTED } else { choice.state }.result()?;
            plan.algorithm = choice.algo;
        }
        Ok(plan)
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: each that was made is destroyed once. A product that is queued or recorded no longer needs them.
        unsafe {
            self.layouts
                .iter()
                .filter(|x| !x.is_null())
                .for_each(|&x| _ = (self.blas.cublasLtMatrixLayoutDestroy)(x));
            (!self.preference.is_null())
                .then(|| (self.blas.cublasLtMatmulPreferenceDestroy)(self.preference));
            (!self.operation.is_null()).then(|| (self.blas.cublasLtMatmulDescDestroy)(self.operation));
        }
    }
}
