//! One micro-batch on its way through the embedding and the layers, and back.
//!
//! A layer's backward pass needs what its forward pass computed. That was kept by the trainer, or stashed by the
//! sampler; where memory allowed neither, only the layer's input was, and the layer is run again.

use cohort_ops::{Activations, Words};

use crate::decoder::{Decoder, Gradients, LayerSpace, Pass};
use crate::memory::{BackwardSpace, PassSpace, StashSpace};

pub struct Layers<'a> {
    pub decoder: &'a Decoder,
    pub working: &'a PassSpace,
}

/// Where a micro-batch's activations come from.
#[derive(Clone, Copy)]
pub enum ForwardResults<'a> {
    Own,
    /// `slots` has the row of each node.
    Stash {
        stash: &'a StashSpace,
        slots: Words,
    },
}

/// What a layer's backward pass reads.
struct Recalled {
    input: Activations,
    space: LayerSpace,
}

impl Layers<'_> {
    /// Gives the last layer's output, and leaves in `keep` what that has places for.
    pub fn forward(&self, pass: &mut Pass, keep: Option<&BackwardSpace>) -> Activations {
        let tokens = pass.tokens;
        let stream =
            |i: usize| keep.and_then(|keep| keep.inputs.get(i)).unwrap_or(&self.working.stream).top(tokens);
        self.decoder.embedding.forward(pass, stream(0));
        for (i, layer) in self.decoder.layers.iter().enumerate() {
            let space = self.space_of(i, keep.and_then(|keep| keep.kept.get(i)), tokens);
            layer.forward(pass, stream(i), &space, Some(stream(i + 1)));
        }
        stream(self.decoder.layers.len())
    }

    /// The last layer's output, for a micro-batch that will have a backward pass.
    pub fn output(&self, pass: &mut Pass, results: ForwardResults, backward: &BackwardSpace) -> Activations {
        match results {
            ForwardResults::Own => self.forward(pass, Some(backward)),
            ForwardResults::Stash { stash, slots } => {
                self.fetch_stream(pass, stash.streams[self.decoder.layers.len()], slots)
            }
        }
    }

    /// Goes on from `backward.d_stream`, the gradient by the last layer's output.
    pub fn backward(
        &self,
        pass: &mut Pass,
        results: ForwardResults,
        backward: &BackwardSpace,
        gradients: Gradients,
    ) {
        let d_stream = backward.d_stream.top(pass.tokens);
        for (i, layer) in self.decoder.layers.iter().enumerate().rev() {
            let recalled = self.recall(pass, i, results, backward);
            let space = recalled.space.or(&backward.gradients[i].top(pass.tokens));
            layer.backward(pass, recalled.input, &space, d_stream, gradients);
        }
        self.decoder.embedding.backward(pass, d_stream, gradients);
    }

    fn recall(
        &self,
        pass: &mut Pass,
        i: usize,
        results: ForwardResults,
        backward: &BackwardSpace,
    ) -> Recalled {
        let layer = &self.decoder.layers[i];
        match results {
            ForwardResults::Own => {
                let input = backward.inputs[i].top(pass.tokens);
                let kept = backward.kept.get(i);
                let space = self.space_of(i, kept, pass.tokens);
                if kept.is_none() {
                    layer.forward(pass, input, &space, None);
                }
                Recalled { input, space }
            }
            ForwardResults::Stash { stash, slots } => {
                let input = self.fetch_stream(pass, stash.streams[i], slots);
                let space = self.space_of(i, None, pass.tokens);
                match stash.layers.get(i) {
                    Some(stashed) => {
                        stashed
                            .places()
                            .for_each(|(buffer, rows)| pass.backend.gather(rows, slots, space[buffer]));
                        layer.restore(pass, &space);
                    }
                    None => layer.forward(pass, input, &space, None),
                }
                Recalled { input, space }
            }
        }
    }

    /// Layer `i`'s activations: in `kept` where that has a place for them, and otherwise in the working space.
    fn space_of(&self, i: usize, kept: Option<&LayerSpace>, tokens: usize) -> LayerSpace {
        let working = &self.working.layers[i];
        kept.map_or_else(|| working.top(tokens), |kept| kept.or(working).top(tokens))
    }

    fn fetch_stream(&self, pass: &mut Pass, stashed: Activations, slots: Words) -> Activations {
        let stream = self.working.stream.top(pass.tokens);
        pass.backend.gather(stashed, slots, stream);
        stream
    }
}
