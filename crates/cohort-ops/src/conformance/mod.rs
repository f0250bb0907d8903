//! Runs every operation on a backend and on [`Reference`] with the same random inputs, and compares them.

mod attention;
mod cases;
mod experts;
mod nf4;
mod recurrent;

use std::fmt;

use bytemuck::cast_slice;

use crate::{
    Activations, Backend, Branch, Dither, Encoding, Floats, Matrix, PACK_ROWS, Precision, Qkv, Reference,
    Result, StackedTensor, Tree, Words,
};

type Case = fn(&mut Trial) -> Result<()>;

const CASES: &[Case] = &[
    cases::linear,
    nf4::linear,
    nf4::experts,
    cases::lookups,
    cases::rms_norm,
    cases::rope,
    cases::gate,
    attention::tree_attention,
    attention::paged_attention,
    attention::replay,
    recurrent::over_tree,
    recurrent::over_states,
    experts::routing,
    experts::products,
    cases::head,
    cases::adamw,
];

/// For what is computed and stored in f32.
const TOLERANCE: f32 = 2e-5;
/// For what passes through bf16: three roundings, each by up to 2^-8.
const BF16_TOLERANCE: f32 = 3.0 / 256.0;

/// How far one operation is from the reference, at its worst.
#[derive(Debug)]
pub struct Agreement {
    pub operation: &'static str,
    /// The largest difference in an output, relative to that output's largest value.
    pub error: f32,
    pub tolerance: f32,
}

impl Agreement {
    pub fn holds(&self) -> bool {
        self.error <= self.tolerance
    }

    /// Of the tolerance.
    pub fn share(&self) -> f32 {
        (self.error / self.tolerance).abs()
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} is off by {:.1e}, where {:.1e} is allowed", self.operation, self.error, self.tolerance)
    }
}

/// Each operation, with rows laid out as the engine has them and with rows that are aligned to nothing.
pub fn check(backend: &mut dyn Backend) -> Result<Vec<Agreement>> {
    compare(CASES, &[backend.profile().stride, |cols| cols + 3], backend)
}

/// The first half of [`check`].
pub fn check_briefly(backend: &mut dyn Backend) -> Result<Vec<Agreement>> {
    compare(CASES, &[backend.profile().stride], backend)
}

/// Only linear layers and one shape of each kind of attention, which takes a moment.
pub fn check_at_start(backend: &mut dyn Backend) -> Result<Vec<Agreement>> {
    compare(
        &[cases::linear, nf4::linear, attention::small_tree_attention, attention::small_paged_attention],
        &[backend.profile().stride],
        backend,
    )
}

fn compare(
    cases: &[Case],
    strides: &[fn(usize) -> usize],
    backend: &mut dyn Backend,
) -> Result<Vec<Agreement>> {
    let mut worst = Vec::<Agreement>::new();
    let pads = backend.profile().row_multiple > 1;
    for (case, &stride) in cases.iter().flat_map(|case| strides.iter().map(move |stride| (case, stride))) {
        let outputs = |backend: &mut dyn Backend| {
            let mut trial =
                Trial { backend, stride, pads, random: fastrand::Rng::with_seed(7), outputs: Vec::new() };
            case(&mut trial).map(|()| trial.outputs)
        };
        let expected = outputs(&mut Reference::new(backend.profile().precision))?;
        for (Output { operation, values, tolerance }, want) in outputs(backend)?.into_iter().zip(expected) {
            let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp);
            let difference = largest(&mut values.iter().zip(&want.values).map(|(got, want)| got - want));
            let size = largest(&mut want.values.iter().copied());
            let error = difference.unwrap_or(0.0) / size.unwrap_or(0.0).max(f32::MIN_POSITIVE);
            let new = Agreement { operation, error, tolerance };
            match worst.iter_mut().find(|old| old.operation == operation) {
                // This order puts NaN above every number.
                Some(old) if new.share().total_cmp(&old.share()).is_gt() => *old = new,
                Some(_) => {}
                None => worst.push(new),
            }
        }
    }
    Ok(worst)
}

struct Output {
    operation: &'static str,
    values: Vec<f32>,
    tolerance: f32,
}

struct Trial<'a> {
    backend: &'a mut dyn Backend,
    stride: fn(usize) -> usize,
    /// Whether the backend under test is given padded passes.
    pads: bool,
    random: fastrand::Rng,
    outputs: Vec<Output>,
}

impl Trial<'_> {
    fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| 4.0 * self.random.f32() - 2.0).collect()
    }

    fn floats(&mut self, rows: usize, cols: usize) -> Result<Floats> {
        let view = self.backend.alloc_floats(rows * cols)?;
        let values = self.values(rows * cols);
        self.backend.write_floats(view, &values);
        Ok(view.shaped(0, rows, cols))
    }

    /// Random activations inside a wider buffer, so that strides and stray writes show. They are exact in the
    /// compute precision: a backend may round them before a product, and one tolerance still serves all.
    fn activations(&mut self, rows: usize, cols: usize) -> Result<Activations> {
        let precision = self.backend.profile().precision;
        let stride = (self.stride)(cols);
        let len = rows * stride;
        let values: Vec<f32> = self.values(len).into_iter().map(|value| precision.round(value)).collect();
        let view = self.backend.alloc_activations(len)?;
        self.backend.write_activations(view, &values);
        Ok(view.shaped(0, rows, stride).columns(0..cols))
    }

    fn words(&mut self, values: &[u32]) -> Result<Words> {
        let view = self.backend.alloc_words(values.len())?;
        self.backend.write_words(view, values);
        Ok(view)
    }

    fn indices(&mut self, len: usize, limit: usize) -> Result<Words> {
        let values: Vec<u32> = (0..len).map(|_| self.random.u32(..limit as u32)).collect();
        self.words(&values)
    }

    fn matrix(&mut self, rows: usize, cols: usize) -> Result<Matrix> {
        self.expert_matrices(1, rows, cols)
    }

    fn expert_matrices(&mut self, experts: usize, height: usize, cols: usize) -> Result<Matrix> {
        self.encoded_matrices(experts, height, cols, Encoding::Plain)
    }

    fn encoded_matrices(
        &mut self,
        experts: usize,
        height: usize,
        cols: usize,
        encoding: Encoding,
    ) -> Result<Matrix> {
        let rows = experts * height;
        let master = self.floats(rows, cols)?;
        let matrix = self.backend.alloc_matrix(rows, cols, experts, encoding)?;
        let stack = [
            StackedTensor { rows: 0..rows / 3, dither: Dither::of_tensor("first") },
            StackedTensor { rows: rows / 3..rows, dither: Dither::of_tensor("second") },
        ];
        // The first expert in pieces, and the others at once.
        let pieces = (0..height).step_by(PACK_ROWS).map(|first| first..height.min(first + PACK_ROWS));
        for piece in pieces.chain((experts > 1).then_some(height..rows)) {
            self.backend.pack(master.rows(piece.clone()), matrix, piece.start, &stack);
        }
        Ok(matrix)
    }

    fn qkv(&mut self, rows: usize, [heads, kv_heads, head_dim]: [usize; 3]) -> Result<Qkv> {
        let q = self.activations(rows, heads * head_dim)?;
        let k = self.activations(rows, kv_heads * head_dim)?;
        let v = self.activations(rows, kv_heads * head_dim)?;
        // Not the usual scale, which a backend might work out for itself.
        Ok(Qkv {
            q,
            k,
            v,
            head_dim,
            scale: 0.9 * Qkv::usual_scale(head_dim),
            window: None,
            keeps_f32: head_dim == 256,
        })
    }

    /// A long trunk, forks at its middle, near its start and twice at its end, a fork of a fork, and a second root.
    fn tree(&mut self) -> Result<Tree> {
        let branches = [
            (0, 140, 0, 0),
            (140, 148, 0, 140),
            (148, 150, 0, 140),
            (150, 171, 0, 40),
            (171, 172, 3, 151),
            (172, 180, 0, 2),
            (180, 185, 0, 0),
        ]
        .map(|(start, end, parent, fork)| Branch { start, end, parent, fork });
        let mut ends = [0; 185];
        let mut positions = ends;
        for branch in &branches {
            let path = branch.path(&branches, branch.end as usize).into_iter().flatten();
            for (position, row) in (0..).zip(path) {
                ends[row] = branch.end;
                positions[row] = position;
            }
        }
        Ok(Tree {
            branches: self.words(cast_slice(&branches))?,
            subtree_ends: self.words(&ends)?,
            positions: self.words(&positions)?,
        })
    }

    /// Records a view made by [`Self::activations`], margins included.
    fn record(&mut self, operation: &'static str, x: Activations) -> Result<()> {
        self.record_through(self.backend.profile().activations, operation, x)
    }

    fn record_attention(&mut self, operation: &'static str, qkv: Qkv, x: Activations) -> Result<()> {
        let profile = self.backend.profile();
        self.record_through(if qkv.keeps_f32 { profile.activations } else { profile.attention }, operation, x)
    }

    /// For activations that no arithmetic has touched, so that storing them in bf16 has lost nothing.
    fn record_exactly(&mut self, operation: &'static str, x: Activations) -> Result<()> {
        self.record_through(Precision::F32, operation, x)
    }

    fn record_through(
        &mut self,
        precision: Precision,
        operation: &'static str,
        x: Activations,
    ) -> Result<()> {
        let values = self.backend.read_activations(Activations::whole(x.buffer, x.rows * x.stride))?;
        let tolerance = if precision == Precision::Bf16 { BF16_TOLERANCE } else { TOLERANCE };
        self.outputs.push(Output { operation, values, tolerance });
        Ok(())
    }

    fn record_each(&mut self, views: impl IntoIterator<Item = (&'static str, Activations)>) -> Result<()> {
        views.into_iter().try_for_each(|(operation, x)| self.record(operation, x))
    }

    fn record_floats(&mut self, operation: &'static str, x: Floats) -> Result<()> {
        self.backend.read_floats(x).map(|values| self.record_values(operation, values))
    }

    fn record_words(&mut self, operation: &'static str, x: Words) -> Result<()> {
        let words = self.backend.read_words(x)?;
        self.record_values(operation, words.into_iter().map(|word| word as f32).collect());
        Ok(())
    }

    fn record_values(&mut self, operation: &'static str, values: Vec<f32>) {
        self.outputs.push(Output { operation, values, tolerance: TOLERANCE });
    }
}
