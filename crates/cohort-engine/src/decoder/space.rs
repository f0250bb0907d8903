//! Where a layer's activations lie. Each has a row for every token.

use std::ops::{Index, Range};

use cohort_ops::{Activations, Profile};

/// How long a layer needs some activations, which decides how many copies of them there are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// Within one call. All layers use the same memory.
    Scratch,
    /// The same, but only the backward pass needs them.
    Gradient,
    /// From the layer's forward pass to its backward pass.
    Kept,
    /// The same, and so dear to compute that the sampler leaves them in the stash.
    Stashed,
}

pub struct BufferSpec {
    pub width: usize,
    pub lifetime: Lifetime,
    /// For a [`ChoiceBuffer`].
    pub choices: Option<usize>,
}

/// Some activations of a layer, as a block refers to them.
#[derive(Clone, Copy)]
pub struct Buffer(pub(super) usize);

/// Activations with a row for each expert that a token chooses. A token's rows lie together, so that the layer's space
/// and the stash can treat them as one.
#[derive(Clone, Copy)]
pub struct ChoiceBuffer {
    pub(super) folded: Buffer,
    pub(super) choices: usize,
    pub(super) width: usize,
}

impl ChoiceBuffer {
    /// `[tokens * choices, width]`.
    pub fn of(self, space: &LayerSpace) -> Activations {
        space[self.folded].unfolded(self.choices, self.width)
    }
}

/// Places for some or all of one layer's buffers.
#[derive(Clone)]
pub struct LayerSpace(Vec<Option<Activations>>);

impl LayerSpace {
    /// Places those of `buffers` that have one of the `lifetimes`.
    pub(super) fn carve(
        carver: &mut Carver,
        buffers: &[BufferSpec],
        lifetimes: &[Lifetime],
        tokens: usize,
    ) -> Self {
        let mut take = |spec: &BufferSpec| match spec.choices {
            None => carver.take(tokens, spec.width),
            Some(choices) => carver.take(tokens * choices, spec.width).folded(choices),
        };
        let place = |spec: &BufferSpec| lifetimes.contains(&spec.lifetime).then(|| take(spec));
        Self(buffers.iter().map(place).collect())
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self(self.0.iter().map(|place| place.map(|place| place.rows(rows.clone()))).collect())
    }

    pub fn top(&self, tokens: usize) -> Self {
        self.rows(0..tokens)
    }

    /// With `other`'s places for the buffers that have none here.
    pub fn or(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, other)| own.or(*other)).collect())
    }

    /// Each buffer that has a place here, with that place.
    pub fn places(&self) -> impl Iterator<Item = (Buffer, Activations)> {
        self.0.iter().enumerate().filter_map(|(index, place)| Some((Buffer(index), (*place)?)))
    }
}

impl Index<Buffer> for LayerSpace {
    type Output = Activations;

    fn index(&self, buffer: Buffer) -> &Activations {
        self.0[buffer.0].as_ref().expect("a pass has a place for each buffer that it uses")
    }
}

/// Hands out consecutive rectangles of a device's buffer.
#[derive(Clone)]
pub struct Carver {
    buffer: Activations,
    stride: fn(usize) -> usize,
    end: usize,
}

impl Carver {
    pub fn new(profile: &Profile, buffer: Activations, start: usize) -> Self {
        Self { buffer, stride: profile.stride, end: start }
    }

    /// Of all that it has handed out.
    pub fn end(&self) -> usize {
        self.end
    }

    pub fn take(&mut self, rows: usize, cols: usize) -> Activations {
        let stride = (self.stride)(cols);
        let rectangle = self.buffer.shaped(self.end, rows, stride).columns(0..cols);
        self.end += rows * stride;
        rectangle
    }

    /// Carves the same memory for each item, for items that take turns in it.
    pub fn overlay<I, T>(&mut self, items: &[I], carve: impl Fn(&I, &mut Self) -> T) -> Vec<T> {
        let start = self.clone();
        let from_start = |item| {
            let mut own = start.clone();
            let carved = carve(item, &mut own);
            self.end = self.end.max(own.end);
            carved
        };
        items.iter().map(from_start).collect()
    }
}
