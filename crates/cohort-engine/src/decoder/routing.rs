//! Where the device notes which experts the tokens of a pass go to.

use cohort_ops::{Backend, Groups, Words};

use crate::Result;

/// All layers that have experts have equally many.
#[derive(Clone, Copy, Debug)]
pub struct RoutingShape {
    pub layers: usize,
    pub experts: usize,
    /// How many of a layer's experts a token goes to.
    pub choices: usize,
}

pub struct RoutingBuffers {
    pub shape: RoutingShape,
    /// `[tokens, layers * choices]`.
    choices: Words,
    /// `[layers, experts + 1]`, as in [`Groups`].
    starts: Words,
    /// The other three of [`Groups`], a row for each. The layers take turns in them.
    orders: Words,
}

impl RoutingShape {
    /// A token's choices in all layers.
    pub fn route_len(self) -> usize {
        self.layers * self.choices
    }

    pub fn words_per_token(self) -> usize {
        self.route_len() + 3 * self.choices
    }
}

impl RoutingBuffers {
    pub fn alloc(backend: &mut dyn Backend, shape: RoutingShape, tokens: usize) -> Result<Self> {
        let mut alloc =
            |rows, cols| backend.alloc_words(rows * cols).map(|words| words.shaped(0, rows, cols));
        Ok(Self {
            shape,
            choices: alloc(tokens, shape.route_len())?,
            starts: alloc(shape.layers, shape.experts + 1)?,
            orders: alloc(3, tokens * shape.choices)?,
        })
    }

    /// Each token's choices in all layers.
    pub fn routes(&self, tokens: usize) -> Words {
        self.choices.top(tokens)
    }

    /// How many tokens of the latest pass went to each expert: `[layers, experts]`.
    pub fn read_loads(&self, backend: &mut dyn Backend) -> Result<Vec<u32>> {
        let starts = backend.read_words(self.starts)?;
        Ok(starts
            .chunks(self.starts.cols)
            .flat_map(|layer| layer.windows(2).map(|pair| pair[1] - pair[0]))
            .collect())
    }

    /// Here and below, `layer` counts those with experts.
    pub(super) fn choices(&self, layer: usize, tokens: usize) -> Words {
        self.routes(tokens).columns(layer * self.shape.choices..(layer + 1) * self.shape.choices)
    }

    pub(super) fn groups(&self, layer: usize, tokens: usize) -> Groups {
        let order = |row: usize| self.orders.rows(row..row + 1).flat(0..tokens * self.shape.choices);
        Groups {
            starts: self.starts.rows(layer..layer + 1),
            row_of_choice: order(0),
            choice_of_row: order(1),
            token_of_row: order(2),
        }
    }
}
