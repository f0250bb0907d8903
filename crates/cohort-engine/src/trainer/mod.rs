//! The trainer's passes over a batch: log-probabilities forward, and gradients back. It knows no algorithm.
//!
//! Rows become a token `tree` for each micro-batch. `layers` takes it through the decoder, and `head` scores its
//! `targets`, which are the tokens of the completions.

mod head;
mod layers;
mod targets;
mod tree;

use cohort_ops::{Backend, Branch, Draw, Floats, Slope, Tree, Words};

use self::head::{HeadInput, HeadRunner};
use self::layers::{ForwardResults, Layers};
use self::targets::Targets;
use self::tree::{TokenTree, leaves, micro_batches};
use crate::decoder::{AttendsTo, Decoder, Gradients, Model, Pass, words_in};
use crate::memory::TrainerSpace;
use crate::stash::Stash;
use crate::{Error, ExpertLoad, MemoryPlan, Result, Routes, Split};

#[derive(Clone, Copy, Debug)]
pub struct TokenRow<'a> {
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
    head: HeadRunner,
    split: Split,
    branches: Words,
    subtree_ends: Words,
    /// Where each node of a tree lies in the stash.
    slots: Words,
    /// For each attention layer.
    log_sums: Vec<Floats>,
    discarded_gradient: Floats,
}

/// What [`Trainer::learn`] adds to and reads from.
pub struct Learning<'a> {
    /// In the layout of what is trained.
    pub gradient: Floats,
    pub stash: &'a mut Stash,
    pub routes: &'a Routes,
    pub expert_load: &'a mut ExpertLoad,
    /// Is given a row's place among the rows, and its scores.
    pub slopes: &'a mut dyn FnMut(usize, Scores) -> Slopes,
}

impl Trainer {
    pub fn alloc(
        backend: &mut dyn Backend,
        decoder: &Decoder,
        plan: &MemoryPlan,
        space: TrainerSpace,
    ) -> Result<Self> {
        let tokens = plan.tree_tokens();
        let heads = Vec::from_iter(decoder.needs.attention_layers.iter().map(|shape| shape.heads));
        let all_log_sums = backend.alloc_floats(tokens * heads.iter().sum::<usize>())?;
        let of_layer =
            |i: usize| all_log_sums.shaped(tokens * heads[..i].iter().sum::<usize>(), tokens, heads[i]);
        Ok(Self {
            head: HeadRunner::alloc(backend, space.pass.head)?,
            space,
            split: plan.split,
            branches: backend.alloc_words(tokens * words_in::<Branch>())?,
            subtree_ends: backend.alloc_words(tokens)?,
            slots: backend.alloc_words(tokens)?,
            log_sums: (0..heads.len()).map(of_layer).collect(),
            discarded_gradient: backend.alloc_floats(decoder.needs.longest_discarded)?,
        })
    }

    /// The forward pass alone.
    pub fn score(
        &self,
        mut model: Model,
        rows: &[TokenRow],
        temperature: f32,
        routes: &Routes,
    ) -> Result<Vec<Scores>> {
        let decoder = model.decoder;
        let scale = Draw::logit_scale(temperature);
        let leaves = leaves(rows);
        let mut all = vec![Scores::default(); rows.len()];
        for micro_batch in micro_batches(&leaves, self.split) {
            let leaves = &leaves[micro_batch];
            let tree = TokenTree::new(leaves);
            let pass = &mut self.begin_pass(&mut model, &tree, routes);
            let stream = Layers { decoder, working: &self.space.pass }.forward(pass, None);
            for targets in Targets::sets(&tree, leaves, self.head.chunk_len()) {
                let input = HeadInput { head: &decoder.head, stream, targets: &targets, scale };
                let scores = self.head.score(pass, input)?;
                targets.rows.iter().for_each(|row| all[row.index] = row.scores(&scores));
            }
        }
        Ok(all)
    }

    /// Forward, the slopes of each row, and backward.
    pub fn learn(
        &self,
        mut model: Model,
        rows: &[TokenRow],
        temperature: f32,
        learning: Learning,
    ) -> Result<()> {
        let decoder = model.decoder;
        let backward = self.space.backward.as_ref().ok_or(Error::NOT_TRAINING)?;
        let layers = Layers { decoder, working: &self.space.pass };
        let gradients = Gradients::new(decoder, learning.gradient, self.discarded_gradient);
        let scale = Draw::logit_scale(temperature);
        for (index, _) in rows.iter().enumerate().filter(|(_, row)| row.completion.is_empty()) {
            (learning.slopes)(index, Scores::default());
        }
        let leaves = leaves(rows);
        for micro_batch in micro_batches(&leaves, self.split) {
            let leaves = &leaves[micro_batch];
            let tree = TokenTree::new(leaves);
            let pass = &mut self.begin_pass(&mut model, &tree, learning.routes);
            let results = self.forward_results(pass, &tree, learning.stash);
            let stream = layers.output(pass, results, backward);

            let d_stream = backward.d_stream.top(pass.tokens);
            pass.backend.clear(d_stream);
            for targets in Targets::sets(&tree, leaves, self.head.chunk_len()) {
                let input = HeadInput { head: &decoder.head, stream, targets: &targets, scale };
                let scores = self.head.score(pass, input)?;
                let mut slopes = vec![Slope::default(); scores.len()];
                for row in &targets.rows {
                    row.add_slopes(&(learning.slopes)(row.index, row.scores(&scores)), &mut slopes);
                }
                self.head.backward(pass, input, &slopes, d_stream, gradients);
            }
            layers.backward(pass, results, backward, gradients);
            if let Some(routing) = &pass.inputs.routing {
                learning.expert_load.add(routing.read_loads(pass.backend)?.into_iter().map(f64::from));
            }
        }
        Ok(())
    }

    fn begin_pass<'p>(&'p self, model: &'p mut Model, tree: &TokenTree, routes: &Routes) -> Pass<'p> {
        let branches = model.upload(self.branches, &tree.branches);
        let subtree_ends = model.upload(self.subtree_ends, &tree.subtree_ends);
        let positions = model.inputs.positions(tree.tokens.len());
        let attends_to =
            AttendsTo::Tree { tree: Tree { branches, subtree_ends, positions }, log_sums: &self.log_sums };
        let route_len = model.decoder.needs.routing.map(|shape| shape.route_len());
        let mut pass = model.begin_pass(&tree.tokens, &tree.positions, attends_to, self.space.pass.low_rank);
        pass.compute_rotations();
        if let Some(route_len) = route_len.filter(|_| !routes.is_empty()) {
            pass.follow_routes(&routes.of(&tree.slots(&routes.index), route_len));
        }
        pass
    }

    /// A micro-batch that is not all in the stash runs its own forward pass, which overwrites the stash.
    fn forward_results<'s>(
        &self,
        pass: &mut Pass,
        tree: &TokenTree,
        stash: &'s mut Stash,
    ) -> ForwardResults<'s> {
        let Some(slots) = Option::<Vec<_>>::from_iter(tree.slots(&stash.index)) else {
            stash.forget();
            return ForwardResults::Own;
        };
        stash.reused_tokens += slots.len();
        ForwardResults::Stash { stash: &stash.space, slots: pass.upload(self.slots, &slots) }
    }
}
