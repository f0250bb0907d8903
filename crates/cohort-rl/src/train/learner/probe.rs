//! What the trainer's forward pass says about tokens that the same weights sampled.

use cohort_engine::{Engine, Scores, Weights};
use serde::{Deserialize, Serialize};

use crate::ranks::Team;
use crate::support::error::Result;

/// A prompt and its completion, as they were sampled.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub tokens: cohort_engine::TokenRow<'a>,
    pub sampler_logp: &'a [f32],
    /// The position of its group in the batch.
    pub group: usize,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Probe {
    /// The largest difference between the trainer's log-probability of a token and the sampler's.
    pub logprob_gap: f32,
    /// The sum of those differences.
    #[serde(default)]
    pub logprob_gaps: f64,
    pub entropy: f64,
    pub tokens: usize,
}

impl Probe {
    /// For when no update runs on the weights that sampled a batch. A batch may have no sequence.
    pub fn of(
        engine: &mut Engine,
        team: &Team,
        sequence: Option<Sequence>,
        temperature: f32,
    ) -> Result<Self> {
        // Only the rank that sampled a sequence can send its tokens to the same experts.
        let is_for_one_rank = engine.replays_routes();
        let sequence =
            sequence.filter(|sequence| !is_for_one_rank || engine.routes().covers(sequence.tokens));
        let probe = Self::of_own(engine, sequence, temperature)?;
        if is_for_one_rank { probe.of_all(team) } else { Ok(probe) }
    }

    /// Of a sequence that this rank has sampled with the present weights.
    pub fn of_own(engine: &mut Engine, sequence: Option<Sequence>, temperature: f32) -> Result<Self> {
        let mut probe = Self::default();
        if let Some(sequence) = sequence {
            probe.observe(&sequence, &engine.score(&[sequence.tokens], temperature, Weights::Policy)?[0]);
        }
        Ok(probe)
    }

    /// What all ranks have observed.
    pub fn of_all(self, team: &Team) -> Result<Self> {
        let all = team.gather_numbers(
            "the gap to the sampler",
            &[self.logprob_gap.into(), self.logprob_gaps, self.entropy, self.tokens as f64],
        )?;
        let column = |i: usize| all.iter().map(move |own| own[i]);
        let logprob_gap = column(0).max_by(f64::total_cmp).unwrap_or_default() as f32;
        let [logprob_gaps, entropy, tokens] = [1, 2, 3].map(|i| column(i).sum::<f64>());
        Ok(Self { logprob_gap, logprob_gaps, entropy, tokens: tokens as usize })
    }

    pub fn observe(&mut self, sequence: &Sequence, scores: &Scores) {
        let gaps = sequence
            .sampler_logp
            .iter()
            .zip(&scores.logp)
            .map(|(sampler, trainer)| (sampler - trainer).abs());
        self.logprob_gaps += gaps.clone().map(f64::from).sum::<f64>();
        // Unlike `f32::max`, this order lets a NaN through.
        self.logprob_gap = gaps.fold(self.logprob_gap, |a, b| std::cmp::max_by(a, b, f32::total_cmp));
        self.entropy += scores.entropy.iter().copied().map(f64::from).sum::<f64>();
        self.tokens += scores.logp.len();
    }
}
