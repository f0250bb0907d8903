//! Scores a set of targets chunk by chunk, and takes their slopes back as far as the last layer's output.

use std::ops::Range;

use bytemuck::cast_slice;
use cohort_ops::{Activations, Backend, Floats, Score, Slope, Words};

use super::targets::Targets;
use crate::Result;
use crate::decoder::{Gradients, Head, HeadSpace, Pass, words_in};

/// Its buffers have an entry for each target of one chunk.
pub struct HeadRunner {
    space: HeadSpace,
    nodes: Words,
    tokens: Words,
    scores: Floats,
    slopes: Floats,
}

#[derive(Clone, Copy)]
pub struct HeadInput<'a> {
    pub head: &'a Head,
    /// The last layer's output.
    pub stream: Activations,
    pub targets: &'a Targets,
    /// Multiplies the logits: one over the temperature.
    pub scale: f32,
}

impl HeadRunner {
    pub fn alloc(backend: &mut dyn Backend, space: HeadSpace) -> Result<Self> {
        let len = space.logits.rows;
        Ok(Self {
            space,
            nodes: backend.alloc_words(len)?,
            tokens: backend.alloc_words(len)?,
            scores: backend.alloc_floats(len * words_in::<Score>())?.shaped(0, len, words_in::<Score>()),
            slopes: backend.alloc_floats(len * words_in::<Slope>())?.shaped(0, len, words_in::<Slope>()),
        })
    }

    pub fn chunk_len(&self) -> usize {
        self.space.logits.rows
    }

    /// A score for each of the targets' pairs.
    pub fn score(&self, pass: &mut Pass, input: HeadInput) -> Result<Vec<Score>> {
        let mut scores = Vec::new();
        for chunk in input.targets.chunks(self.chunk_len()) {
            self.score_chunk(pass, input, chunk.clone());
            scores.extend(cast_slice::<_, Score>(&pass.backend.read_floats(self.scores.top(chunk.len()))?));
        }
        Ok(scores)
    }

    /// Follows [`Self::score`], whose last chunk is still in place. Adds to `d_stream`.
    pub fn backward(
        &self,
        pass: &mut Pass,
        input: HeadInput,
        slopes: &[Slope],
        d_stream: Activations,
        gradients: Gradients,
    ) {
        for chunk in input.targets.chunks(self.chunk_len()).into_iter().rev() {
            if chunk.end < slopes.len() {
                self.score_chunk(pass, input, chunk.clone());
            }
            let len = chunk.len();
            pass.backend.write_floats(self.slopes.top(len), cast_slice(&slopes[chunk]));
            pass.backend.log_probs_backward(
                self.space.logits.top(len),
                self.tokens.flat(0..len),
                input.scale,
                self.scores.top(len),
                self.slopes.top(len),
            );
            input.head.backward(pass, self.nodes.flat(0..len), self.space, d_stream, gradients);
        }
    }

    /// Leaves a chunk's nodes, tokens, logits and scores in their buffers.
    fn score_chunk(&self, pass: &mut Pass, input: HeadInput, chunk: Range<usize>) {
        let nodes = pass.upload(self.nodes, &input.targets.nodes[chunk.clone()]);
        let tokens = pass.upload(self.tokens, &input.targets.tokens[chunk]);
        let logits = input.head.forward(pass, input.stream, nodes, self.space);
        pass.backend.log_probs(logits, tokens, input.scale, self.scores.top(logits.rows));
    }
}
