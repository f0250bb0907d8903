//! How evenly a model uses its experts.

/// How many tokens went to each expert. It is empty for a model without experts, and before any token.
#[derive(Clone, Debug, Default)]
pub struct ExpertLoad {
    /// In one layer.
    pub experts: usize,
    /// `[layers, experts]`.
    pub tokens: Vec<f64>,
}

impl ExpertLoad {
    pub fn add(&mut self, tokens: impl ExactSizeIterator<Item = f64>) {
        self.tokens.resize(self.tokens.len().max(tokens.len()), 0.0);
        self.tokens.iter_mut().zip(tokens).for_each(|(sum, more)| *sum += more);
    }

    /// The tokens of a layer's busiest expert over those of its average one, averaged over the layers. 1 is even.
    pub fn imbalance(&self) -> Option<f64> {
        self.mean_over_layers(|layer| {
            layer.iter().copied().fold(0.0, f64::max) * layer.len() as f64 / layer.iter().sum::<f64>()
        })
    }

    /// The share of the experts that got no token.
    pub fn idle_share(&self) -> Option<f64> {
        self.mean_over_layers(|layer| {
            layer.iter().filter(|&&tokens| tokens == 0.0).count() as f64 / layer.len() as f64
        })
    }

    fn mean_over_layers(&self, figure: impl Fn(&[f64]) -> f64) -> Option<f64> {
        let layers = self.tokens.len().checked_div(self.experts).filter(|&layers| layers > 0)?;
        Some(self.tokens.chunks(self.experts).map(figure).sum::<f64>() / layers as f64)
    }
}
