//! The trainer's passes over a batch: log-probabilities forward, and gradients back. It knows no algorithm.

mod targets;
mod tree;

use std::ops::Range;

use bytemuck::cast_slice;
use cohort_ops::{Activations, Backend, Branch, Draw, Floats, Score, Slope, Tree, Words};

use self::targets::Targets;
use self::tree::{TokenTree, leaves, micro_batches};
use crate::decoder::{Context, Decoder, width};
use crate::stash::Stash;
use crate::workspace::{Backward, Kept, StashSpace, TrainerSpace};
use crate::{MemoryPlan, ModelConfig, Result};

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub prompt: &'a [u32],
    pub completion: &'a [u32],
}

/// One value for each token of a completion.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    pub logp: Vec<f32>,
    pub entropy: Vec<f32>,
}

/// The loss's derivatives by a row's [`Scores`]. An empty vector stands for zeros.
#[derive(Clone, Debug, Default)]
pub struct Slopes {
    pub logp: Vec<f32>,
    pub entropy: Vec<f32>,
}

pub struct Trainer {
    space: TrainerSpace,
    micro_batch_tokens: usize,
    branches: Words,
    subtree_ends: Words,
    slots: Words,
    /// Attention's, for each layer.
    log_sums: Vec<Floats>,
    /// These three serve one chunk of the head.
    targets: Words,
    scores: Floats,
    slopes: Floats,
}

impl Trainer {
    pub fn alloc(
        backend: &mut dyn Backend,
        config: &ModelConfig,
        plan: &MemoryPlan,
        space: TrainerSpace,
    ) -> Result<Self> {
        let (tokens, chunk) = (plan.tree_tokens(), space.forward.head.logits.rows);
        let log_sums = backend.alloc_floats(config.layers * tokens * config.heads)?;
        let of_layer = |layer| log_sums.shaped(layer * tokens * config.heads, tokens, config.heads);
        Ok(Self {
            space,
            micro_batch_tokens: plan.micro_batch_tokens,
            branches: backend.alloc_words(tokens * width::<Branch>())?,
            subtree_ends: backend.alloc_words(tokens)?,
            slots: backend.alloc_words(tokens)?,
            log_sums: (0..config.layers).map(of_layer).collect(),
            targets: backend.alloc_words(chunk)?,
            scores: backend.alloc_floats(chunk * width::<Score>())?.shaped(0, chunk, width::<Score>()),
            slopes: backend.alloc_floats(chunk * width::<Slope>())?.shaped(0, chunk, width::<Slope>()),
        })
    }

    /// Shows each row's scores to `judge`. Given `learning`, adds to those gradients by the slopes that it answers with.
    pub fn run(
        &self,
        decoder: &mut Decoder,
        rows: &[Row],
        temperature: f32,
        mut learning: Option<(Floats, &mut Stash)>,
        judge: &mut dyn FnMut(usize, Scores) -> Slopes,
    ) -> Result<()> {
        for (index, _) in rows.iter().enumerate().filter(|(_, row)| row.completion.is_empty()) {
            judge(index, Scores::default());
        }
        let gradients = learning.as_ref().map(|&(gradients, _)| gradients);
        let (leaves, backward) = (leaves(rows), self.space.backward.as_ref().zip(gradients));
        for batch in micro_batches(&leaves, self.micro_batch_tokens) {
            let (leaves, scale) = (&leaves[batch], Draw::logit_scale(temperature));
            let nodes = TokenTree::new(leaves);
            let tree = Tree {
                branches: decoder.upload(self.branches, &nodes.branches),
                subtree_ends: decoder.upload(self.subtree_ends, &nodes.subtree_ends),
            };
            let stashed = learning.as_mut().and_then(|(_, stash)| self.look_up(decoder, &nodes, stash));
            let mut pass =
                Pass { trainer: self, decoder, tree, tokens: nodes.tokens.len(), scale, backward, stashed };
            pass.forward(&nodes);
            for targets in Targets::sets(&nodes, leaves, self.targets.len()) {
                pass.head(&targets, judge)?;
            }
            pass.backward();
        }
        Ok(())
    }

    /// A micro-batch that is not all in the stash runs its own forward pass, which overwrites the stash.
    fn look_up<'s>(
        &self,
        decoder: &mut Decoder,
        nodes: &TokenTree,
        stash: &'s mut Stash,
    ) -> Option<(&'s StashSpace, Words)> {
        let Some(slots) = nodes.slots(stash) else {
            stash.forget();
            return None;
        };
        stash.reused_tokens += slots.len();
        Some((&stash.space, decoder.upload(self.slots, &slots)))
    }
}

/// One micro-batch on its way through the decoder.
struct Pass<'a, 'd> {
    trainer: &'a Trainer,
    decoder: &'a mut Decoder<'d>,
    tree: Tree,
    tokens: usize,
    scale: f32,
    /// With the flat array that gradients are added to.
    backward: Option<(&'a Backward, Floats)>,
    /// With each node's slot.
    stashed: Option<(&'a StashSpace, Words)>,
}

impl Pass<'_, '_> {
    /// The residual stream before a layer, or after the last.
    fn stream(&self, layer: usize) -> Activations {
        let kept =
            self.backward.filter(|_| self.stashed.is_none()).and_then(|(space, _)| space.inputs.get(layer));
        kept.unwrap_or(&self.trainer.space.forward.stream).top(self.tokens)
    }

    fn log_sums(&self, layer: usize) -> Floats {
        self.trainer.log_sums[layer].top(self.tokens)
    }

    fn forward(&mut self, nodes: &TokenTree) {
        let (layout, space) = (self.decoder.layout, self.trainer.space.forward);
        self.decoder.feed(&nodes.tokens, &nodes.positions);
        self.decoder.embed(self.stream(0));
        if let Some((stash, slots)) = self.stashed {
            let output = self.stream(layout.layers.len());
            self.decoder.backend.gather(stash.streams[layout.layers.len()], slots, output);
        } else {
            for (i, layer) in layout.layers.iter().enumerate() {
                let kept = *self.backward.and_then(|(space, _)| space.kept.get(i)).unwrap_or(&space.kept);
                let context = Context::Tree(self.tree, self.log_sums(i));
                self.decoder.layer(
                    layer,
                    self.stream(i),
                    context,
                    kept,
                    space.passing,
                    Some(self.stream(i + 1)),
                );
            }
        }
        if let Some((space, _)) = self.backward {
            self.decoder.backend.clear(space.gradients.middle.top(self.tokens));
        }
    }

    fn backward(&mut self) {
        let Some((space, gradients)) = self.backward else { return };
        let (layout, passing) = (self.decoder.layout, self.trainer.space.forward.passing);
        for (i, layer) in layout.layers.iter().enumerate().rev() {
            let (kept, context) = (self.recall(i, space), (self.tree, self.log_sums(i)));
            self.decoder.layer_backward(
                layer,
                self.stream(i),
                context,
                [kept, space.gradients],
                passing,
                gradients,
            );
        }
        self.decoder.embed_backward(space.gradients.middle.top(self.tokens), gradients);
    }

    /// What layer `i` computed: kept by the forward pass, stashed by the sampler, or else computed again.
    fn recall(&mut self, i: usize, space: &Backward) -> Kept {
        let (x, log_sums, working) = (self.stream(i), self.log_sums(i), self.trainer.space.forward);
        if let Some((stash, slots)) = self.stashed {
            self.decoder.backend.gather(stash.streams[i], slots, x);
            if let Some(&stashed) = stash.kept.get(i) {
                self.decoder.recall_layer(stashed, slots, (self.tree, log_sums), working.kept);
                return working.kept;
            }
        } else if let Some(&kept) = space.kept.get(i) {
            return kept;
        }
        let (layer, context) = (&self.decoder.layout.layers[i], Context::Tree(self.tree, log_sums));
        self.decoder.layer(layer, x, context, working.kept, working.passing, None);
        working.kept
    }

    /// Scores the targets, and takes their slopes back as far as the last layer's output.
    fn head(&mut self, targets: &Targets, judge: &mut dyn FnMut(usize, Scores) -> Slopes) -> Result<()> {
        let (trainer, chunks) = (self.trainer, targets.chunks(self.trainer.targets.len()));
        let mut scores: Vec<Score> = Vec::new();
        for chunk in &chunks {
            self.score(targets, chunk.clone());
            scores.extend(cast_slice(&self.decoder.backend.read_floats(trainer.scores.top(chunk.len()))?));
        }

        let mut slopes = vec![Slope::default(); scores.len()];
        for (index, places) in &targets.rows {
            let (logp, entropy) =
                places.iter().map(|&place| (scores[place].logp, scores[place].entropy)).unzip();
            let row = judge(*index, Scores { logp, entropy });
            assert!([&row.logp, &row.entropy].iter().all(|x| x.is_empty() || x.len() == places.len()));
            places.iter().zip(row.logp).for_each(|(&place, slope)| slopes[place].logp += slope);
            places.iter().zip(row.entropy).for_each(|(&place, slope)| slopes[place].entropy += slope);
        }

        let Some((space, gradients)) = self.backward else { return Ok(()) };
        for chunk in chunks.into_iter().rev() {
            if chunk.end < slopes.len() {
                self.score(targets, chunk.clone());
            }
            let (len, head) = (chunk.len(), trainer.space.forward.head);
            let (logits, tokens) = (head.logits.top(len), trainer.targets.flat(0..len));
            let backend = &mut self.decoder.backend;
            backend.write_floats(trainer.slopes.top(len), cast_slice(&slopes[chunk]));
            backend.log_probs_backward(
                logits,
                tokens,
                self.scale,
                trainer.scores.top(len),
                trainer.slopes.top(len),
            );
            self.decoder.head_backward(logits, head, space.gradients.middle.top(self.tokens), gradients);
        }
        Ok(())
    }

    /// Leaves a chunk's logits, tokens and scores in their buffers.
    fn score(&mut self, targets: &Targets, chunk: Range<usize>) {
        let (trainer, output) = (self.trainer, self.stream(self.decoder.config.layers));
        let picks = self.decoder.pick(&targets.nodes[chunk.clone()]);
        let tokens = self.decoder.upload(trainer.targets, &targets.tokens[chunk]);
        let logits = self.decoder.head(output, picks, trainer.space.forward.head);
        self.decoder.backend.log_probs(logits, tokens, self.scale, trainer.scores.top(logits.rows));
    }
}
