//! Matrix products, by cuBLASLt.
//!
//! cuBLAS is column-major, so it sees each of our matrices as its transpose. We get `out = left · right` by asking
//! it for `outᵀ = rightᵀ · leftᵀ`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cohort_ops::{Result, View};
use cudarc::cublaslt::result::{self as blas, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
};

use crate::memory::Memory;
use crate::{Cuda, failed};

/// What NVIDIA recommends from Hopper on.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Each size of micro-batch has plans of its own, so they are forgotten now and then.
const MOST_PLANS: usize = 4096;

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

impl Factor {
    pub fn of<T: Copy>(memory: &Memory, view: View<T>) -> Self {
        let (at, View { rows, cols, stride, .. }) = (memory.address(view), view);
        let (element_bytes, alignment) = (memory.element_bytes(view), 1 << (at | 256).trailing_zeros());
        Self { at, form: Form { rows, cols, stride, element_bytes, alignment, is_transposed: false } }
    }

    pub fn transposed(self) -> Self {
        Self { form: Form { is_transposed: true, ..self.form }, ..self }
    }

    fn shape(self) -> [usize; 2] {
        let Form { rows, cols, is_transposed, .. } = self.form;
        if is_transposed { [cols, rows] } else { [rows, cols] }
    }
}

pub struct Products {
    handle: sys::cublasLtHandle_t,
    workspace: u64,
    /// By cuBLAS's A, B, C and D.
    plans: HashMap<[Form; 4], Plan>,
}

// SAFETY: cuBLAS's handles may be used from any thread.
unsafe impl Send for Products {}

impl Products {
    /// In the current context.
    pub fn new(memory: &mut Memory) -> Result<Self> {
        let workspace = memory.reserve(WORKSPACE_BYTES)?;
        Ok(Self {
            handle: blas::create_handle().map_err(failed("to start cuBLAS"))?,
            workspace,
            plans: HashMap::new(),
        })
    }

    fn plan(&mut self, forms: [Form; 4]) -> std::result::Result<&Plan, CublasError> {
        if self.plans.len() == MOST_PLANS {
            self.plans.clear();
        }
        Ok(match self.plans.entry(forms) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Plan::new(self.handle, forms)?),
        })
    }
}

impl Drop for Products {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { blas::destroy_handle(self.handle) }.ok();
    }
}

impl Cuda {
    /// `out = start + left · right`, summed in f32. `start` may be `out`.
    pub(crate) fn multiply(&mut self, left: Factor, right: Factor, start: Option<Factor>, out: Factor) {
        let ([rows, inner], [depth, cols]) = (left.shape(), right.shape());
        let operands = [right, left, start.unwrap_or(out), out];
        assert!(
            inner == depth && operands[2..].iter().all(|x| x.shape() == [rows, cols]),
            "the shapes of a product"
        );
        if rows * inner * cols == 0 {
            return;
        }
        let (alpha, beta) = (1f32, f32::from(start.is_some()));
        let (handle, workspace) = (self.products.handle, self.products.workspace as *mut c_void);
        self.stream.queue(format_args!("in cuBLAS's product of {rows} x {inner} x {cols}"), |stream| {
            let Plan { operation, layouts, algorithm } = self.products.plan(operands.map(|x| x.form))?;
            let [a, b, c, d] = operands.map(|x| x.at as *mut c_void);
            let ([alpha, beta], [of_a, of_b, of_c, of_d]) =
                ([&alpha, &beta].map(|x| from_ref(x).cast()), *layouts);
            // SAFETY: each layout describes its operand, which lies inside a buffer. The scalars are read at once.
            unsafe {
                blas::matmul(
                    handle,
                    *operation,
                    alpha,
                    beta,
                    a,
                    of_a,
                    b,
                    of_b,
                    c,
                    of_c,
                    d,
                    of_d,
                    algorithm,
                    workspace,
                    WORKSPACE_BYTES,
                    stream.cast(),
                )
            }
        });
    }
}

struct Plan {
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 4],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl Plan {
    fn new(handle: sys::cublasLtHandle_t, forms: [Form; 4]) -> std::result::Result<Self, CublasError> {
        // Plain 32F never rounds f32 factors to TF32.
        let operation = blas::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cudaDataType::CUDA_R_32F,
        )?;
        let mut plan = Self {
            operation,
            layouts: [null_mut(); 4],
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
        };
        for (layout, form) in plan.layouts.iter_mut().zip(forms) {
            let kind = if form.element_bytes == 2 {
                sys::cudaDataType::CUDA_R_16BF
            } else {
                sys::cudaDataType::CUDA_R_32F
            };
            *layout =
                blas::create_matrix_layout(kind, form.cols as u64, form.rows as u64, form.stride as i64)?;
        }
        // Split sums are joined in f32, by a second kernel: never in bf16, and never in a changing order.
        let reductions = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let (workspace_bytes, [a, b, c, d]) = (WORKSPACE_BYTES as u64, plan.layouts);
        let (preference, [of_a, of_b, of_c, of_d]) =
            (blas::create_matmul_pref()?, forms.map(|form| form.alignment));
        // SAFETY: the descriptors are alive, and each attribute has the size that cublasLt.h gives for it.
        unsafe {
            let found = (|| {
                for (name, form) in
                    [(CUBLASLT_MATMUL_DESC_TRANSA, forms[0]), (CUBLASLT_MATMUL_DESC_TRANSB, forms[1])]
                {
                    // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
                    let value = i32::from(form.is_transposed);
                    blas::set_matmul_desc_attribute(operation, name, from_ref(&value).cast(), 4)?;
                }
                for (name, value) in [
                    (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions),
                    (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, of_a),
                    (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, of_b),
                    (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, of_c),
                    (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, of_d),
                ] {
                    blas::set_matmul_pref_attribute(preference, name, from_ref(&value).cast(), 4)?;
                }
                let name = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
                blas::set_matmul_pref_attribute(preference, name, from_ref(&workspace_bytes).cast(), 8)?;
                blas::get_matmul_algo_heuristic(handle, operation, a, b, c, d, preference)
            })();
            blas::destroy_matmul_pref(preference)?;
            plan.algorithm = found?.algo;
        }
        Ok(plan)
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: each is destroyed once. A product that is queued or recorded no longer needs them.
        unsafe {
            self.layouts
                .iter()
                .filter(|layout| !layout.is_null())
                .for_each(|&x| _ = blas::destroy_matrix_layout(x));
            blas::destroy_matmul_desc(self.operation).ok();
        }
    }
}
