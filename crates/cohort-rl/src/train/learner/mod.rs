//! From token rows and their rewards to new weights: advantages and selection, then an update for each mini-batch.

mod probe;
mod rows;
mod schedule;

use std::time::Instant;

use cohort_algo::{Assessment, Row, TokenStats};
use cohort_engine::{Engine, ExpertLoad, Update};

pub use self::probe::{Probe, Sequence};
pub use self::rows::widen;
use self::rows::{OldPolicy, RowOutcome, StepRows};
pub use self::schedule::learning_rate;
use crate::ranks::Team;
use crate::settings::Settings;
use crate::support::error::Result;

/// An update that reuses the sampler's activations cannot disagree with them, so this often a row is computed afresh.
const AUDIT_STEPS: usize = 10;

/// All that a step learns from. It knows nothing of tasks, episodes or text.
pub struct TokenRows<'a> {
    pub step: usize,
    /// The rewards and keys, as the algorithm reads them.
    pub rows: Vec<Row>,
    /// The tokens of each of `rows`.
    pub sequences: Vec<Sequence<'a>>,
    pub sampled_by: SampledBy<'a>,
}

#[derive(Clone, Copy)]
pub enum SampledBy<'a> {
    /// If no update measures the gap to the sampler, the `shortest` sequence that was sampled does.
    PresentWeights { shortest: Option<Sequence<'a>> },
    /// They measured it then.
    EarlierWeights { probe: Probe },
    /// The rows are examples.
    Nobody,
}

/// What a step made of its rows.
pub struct StepResult {
    /// One credit for each row.
    pub assessment: Assessment,
    /// The rows that went through the forward and the backward pass.
    pub trained_rows: usize,
    pub updates: Vec<Update>,
    /// Summed over the updates.
    pub loss: f64,
    pub tokens: TokenStats,
    pub probe: Probe,
    pub expert_load: ExpertLoad,
    pub lr: f64,
    pub seconds: f64,
}

impl StepResult {
    /// Of the updates that were applied.
    pub fn grad_norms(&self) -> impl Iterator<Item = f64> {
        self.updates.iter().filter(|update| update.applied).map(|update| update.grad_norm)
    }
}

pub struct Learner<'a> {
    pub settings: &'a Settings,
    pub team: &'a Team,
    pub teacher: Option<&'a mut Engine>,
}

/// What the updates of a step have found, on this rank or on all.
#[derive(Default)]
struct Totals {
    loss: f64,
    tokens: TokenStats,
}

impl Learner<'_> {
    pub fn learn(mut self, engine: &mut Engine, batch: TokenRows, lr: f64) -> Result<StepResult> {
        let start = Instant::now();
        let Settings { algorithm, optimizer, .. } = self.settings;
        let is_on_policy = matches!(batch.sampled_by, SampledBy::PresentWeights { .. });
        let mut step_rows = StepRows {
            settings: self.settings,
            team: self.team,
            rows: batch.rows,
            sequences: batch.sequences,
            old_policy: OldPolicy::choose(algorithm, is_on_policy, engine.profile()),
        };

        if algorithm.reward_needs_logp() {
            step_rows.score_constants(engine, &Vec::from_iter(0..step_rows.rows.len()), &[])?;
        }
        let assessment = algorithm.assess(&step_rows.rows);
        let minibatches = step_rows.minibatches(&assessment);
        let trained = Vec::from_iter(minibatches.iter().flat_map(|minibatch| &minibatch.live).copied());
        let first = minibatches.first().map_or(&[][..], |minibatch| &minibatch.live);
        step_rows.score_constants(engine, &trained, first)?;
        if let Some(teacher) = self.teacher.take() {
            step_rows.score_by_teacher(teacher, &trained)?;
        }

        // An on-policy batch's first update measures the gap to the sampler for nothing, if it runs any row.
        let is_probed_by_update = is_on_policy && !first.is_empty();
        let mut probe =
            self.probe_before_updates(engine, batch.step, batch.sampled_by, is_probed_by_update)?;
        let mut totals = Totals::default();
        let mut updates = Vec::new();
        let adamw = optimizer.adamw(lr);
        for minibatch in (0..optimizer.passes).flat_map(|_| &minibatches) {
            let (update, outcomes) = step_rows.update(engine, minibatch, &assessment, adamw)?;
            for outcome in &outcomes {
                totals.add(outcome);
                if is_probed_by_update && updates.is_empty() {
                    probe.observe(&step_rows.sequences[outcome.row], &outcome.scores);
                }
            }
            updates.push(update);
        }

        let Totals { loss, tokens } = totals.of_all(self.team)?;
        // A probe that no update measured is the same on every rank already.
        let probe = if is_probed_by_update { probe.of_all(self.team)? } else { probe };
        let expert_load = expert_load_of_all(engine, self.team)?;
        let seconds = start.elapsed().as_secs_f64();
        Ok(StepResult {
            assessment,
            trained_rows: trained.len(),
            updates,
            loss,
            tokens,
            probe,
            expert_load,
            lr,
            seconds,
        })
    }

    /// Measures of the gap to the sampler what the first update will not.
    fn probe_before_updates(
        &self,
        engine: &mut Engine,
        step: usize,
        sampled_by: SampledBy,
        is_probed_by_update: bool,
    ) -> Result<Probe> {
        let is_audited = engine.reuses_sampling() && step % AUDIT_STEPS == 1;
        let mut afresh = |sequence| Probe::of(engine, self.team, sequence, self.settings.rollout.temperature);
        Ok(match sampled_by {
            SampledBy::EarlierWeights { probe } => probe,
            SampledBy::PresentWeights { shortest } if !is_probed_by_update => afresh(shortest)?,
            SampledBy::PresentWeights { shortest } if is_audited => {
                Probe { logprob_gap: afresh(shortest)?.logprob_gap, ..Probe::default() }
            }
            SampledBy::PresentWeights { .. } | SampledBy::Nobody => Probe::default(),
        })
    }
}

fn expert_load_of_all(engine: &mut Engine, team: &Team) -> Result<ExpertLoad> {
    let mut load = engine.take_expert_load();
    if load.experts > 0 {
        let all = team.gather_numbers("the experts' load", &std::mem::take(&mut load.tokens))?;
        all.into_iter().for_each(|own| load.add(own.into_iter()));
    }
    Ok(load)
}

impl Totals {
    fn add(&mut self, outcome: &RowOutcome) {
        self.loss += outcome.loss;
        self.tokens += outcome.stats;
    }

    fn of_all(self, team: &Team) -> Result<Self> {
        let TokenStats { tokens, clipped, kl, teacher_kl, entropy } = self.tokens;
        let all = team.gather_numbers(
            "the loss",
            &[self.loss, tokens as f64, clipped as f64, kl, teacher_kl, entropy],
        )?;
        let [loss, tokens, clipped, kl, teacher_kl, entropy] =
            std::array::from_fn(|i| all.iter().map(|own| own[i]).sum::<f64>());
        Ok(Self {
            loss,
            tokens: TokenStats {
                tokens: tokens as usize,
                clipped: clipped as usize,
                kl,
                teacher_kl,
                entropy,
            },
        })
    }
}
