//! From token rows and their rewards to new weights: advantages and selection, then an update for each mini-batch.

use std::collections::BTreeSet;
use std::time::Instant;

use cohort_algo::{Assessment, Row, Step, TokenStats};
use cohort_engine::{AdamW, Engine, Slopes, Update, Weights};

use super::probe::{Probe, Sequence};
use crate::error::Result;
use crate::settings::Settings;
use crate::team::Team;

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
    pub lr: f64,
    pub seconds: f64,
}

pub struct Learner<'a> {
    pub settings: &'a Settings,
    pub team: Team,
}

impl Learner<'_> {
    pub fn learn(&self, engine: &mut Engine, batch: TokenRows, lr: f64) -> Result<StepResult> {
        let start = Instant::now();
        let Settings { algorithm, optimizer, rollout, .. } = self.settings;
        let TokenRows { step, rows, sequences, sampled_by } = batch;
        let is_on_policy = matches!(sampled_by, SampledBy::PresentWeights { .. });
        // Where sampler and trainer round differently, that alone would move an on-policy ratio from 1, and trip clips.
        let rescores_old = algorithm.recomputes_old() || (is_on_policy && !engine.profile().is_exact);
        let mut work =
            Work { settings: self.settings, team: &self.team, engine, rows, sequences, rescores_old };

        if algorithm.reward_needs_logp() {
            work.score_constants(&Vec::from_iter(0..work.rows.len()), &[])?;
        }
        let assessment = algorithm.assess(&work.rows);
        let minibatches = work.minibatches(&assessment);
        let trained: Vec<usize> = minibatches.iter().flat_map(|minibatch| &minibatch.live).copied().collect();
        let first = minibatches.first().map_or(&[][..], |minibatch| &minibatch.live);
        work.score_constants(&trained, first)?;

        // An on-policy batch's first update measures the gap to the sampler for nothing, if it runs any row.
        let measured_by_update = is_on_policy && !first.is_empty();
        let is_audited = work.has_stash() && step % AUDIT_STEPS == 1;
        let mut afresh = |shortest| Probe::of(work.engine, shortest, rollout.temperature);
        let probe = match sampled_by {
            SampledBy::EarlierWeights { probe } => probe,
            SampledBy::PresentWeights { shortest } if !measured_by_update => afresh(shortest)?,
            SampledBy::PresentWeights { shortest } if is_audited => {
                Probe { logprob_gap: afresh(shortest)?.logprob_gap, ..Probe::default() }
            }
            SampledBy::PresentWeights { .. } => Probe::default(),
        };
        let mut result = StepResult {
            assessment,
            trained_rows: trained.len(),
            updates: Vec::new(),
            loss: 0.0,
            tokens: TokenStats::default(),
            probe,
            lr,
            seconds: 0.0,
        };

        let adamw =
            AdamW { lr, weight_decay: optimizer.weight_decay, max_grad_norm: optimizer.max_grad_norm };
        for minibatch in (0..optimizer.passes).flat_map(|_| &minibatches) {
            let probes = measured_by_update && result.updates.is_empty();
            work.accumulate(minibatch, probes, &mut result)?;
            result.updates.push(work.engine.update(adamw)?);
        }
        result.add_up(&self.team, measured_by_update)?;
        Ok(StepResult { seconds: start.elapsed().as_secs_f64(), ..result })
    }
}

impl StepResult {
    /// From this rank's rows to all. A probe that no update measured is the same on every rank already.
    fn add_up(&mut self, team: &Team, with_probe: bool) -> Result<()> {
        let TokenStats { tokens, clipped, kl, entropy } = self.tokens;
        let all = team.gather_numbers(&[self.loss, tokens as f64, clipped as f64, kl, entropy])?;
        let [loss, tokens, clipped, kl, entropy] =
            std::array::from_fn(|i| all.iter().map(|own| own[i]).sum::<f64>());
        self.loss = loss;
        self.tokens = TokenStats { tokens: tokens as usize, clipped: clipped as usize, kl, entropy };
        if with_probe {
            self.probe = self.probe.of_all(team)?;
        }
        Ok(())
    }
}

/// One optimiser step.
struct Minibatch<'a> {
    /// Counts all of its rows in the denominators.
    step: Step<'a>,
    /// Those that can carry gradient. The others are never run.
    live: Vec<usize>,
}

/// The rows of one step, with the engine that runs them.
struct Work<'a> {
    settings: &'a Settings,
    team: &'a Team,
    engine: &'a mut Engine,
    rows: Vec<Row>,
    /// One for each of `rows`.
    sequences: Vec<Sequence<'a>>,
    /// Whether the old policy's log-probabilities are the trainer's, rather than the sampler's.
    rescores_old: bool,
}

impl<'a> Work<'a> {
    fn has_stash(&self) -> bool {
        self.settings.can_stash() && self.engine.profile().is_exact
    }

    /// Cuts the kept rows in their order, so that a group stays together and shares its prompt.
    fn minibatches(&self, assessment: &Assessment) -> Vec<Minibatch<'a>> {
        let Settings { algorithm, optimizer, rollout, .. } = self.settings;
        let is_live = |&i: &usize| algorithm.carries_gradient(&self.rows[i], assessment.rows[i].advantage);
        let minibatch = |members: &[usize]| Minibatch {
            step: Step::new(algorithm, members.iter().map(|&i| &self.rows[i]), rollout.max_tokens),
            live: members.iter().copied().filter(is_live).collect(),
        };
        let kept = assessment.kept();
        let minibatches = kept.chunks(optimizer.minibatch_rows.unwrap_or(usize::MAX)).map(minibatch);
        minibatches.filter(|minibatch| minibatch.step.tokens() > 0).collect()
    }

    /// Gives `rows` the reference's and the old policy's log-probabilities, where the algorithm reads them.
    /// The rows of the `first` update get the latter from its forward pass.
    fn score_constants(&mut self, rows: &[usize], first: &[usize]) -> Result<()> {
        if self.settings.algorithm.needs_reference() {
            self.score(rows, Weights::Reference, |row| &mut row.ref_logp)?;
        }
        if self.rescores_old {
            let first: BTreeSet<&usize> = first.iter().collect();
            let later: Vec<usize> = rows.iter().filter(|i| !first.contains(i)).copied().collect();
            self.score(&later, Weights::Policy, |row| &mut row.old_logp)?;
        }
        Ok(())
    }

    /// Fills in `field` for those of `rows` that lack it.
    fn score(
        &mut self,
        rows: &[usize],
        weights: Weights,
        field: fn(&mut Row) -> &mut Option<Vec<f64>>,
    ) -> Result<()> {
        let rows: Vec<usize> = rows.iter().copied().filter(|&i| field(&mut self.rows[i]).is_none()).collect();
        if rows.is_empty() {
            return Ok(());
        }
        let shares = self.shares(&rows);
        let own = self.tokens(&shares[self.team.ranks.own]);
        let scores = self.engine.score(&own, self.settings.rollout.temperature, weights)?;
        let own_logp = Vec::from_iter(scores.iter().flat_map(|scores| widen(&scores.logp)));
        let mut logp = self.team.gather_numbers(&own_logp)?.into_iter().flatten();
        for i in shares.into_iter().flatten() {
            let length = self.sequences[i].tokens.completion.len();
            *field(&mut self.rows[i]) = Some(logp.by_ref().take(length).collect());
        }
        Ok(())
    }

    /// The rows that each rank runs, balanced by tokens. A group stays together, so that its tree stays shared.
    fn shares(&self, rows: &[usize]) -> Vec<Vec<usize>> {
        let position = |i: usize| self.sequences[i].group;
        let groups: Vec<&[usize]> = rows.chunk_by(|&a, &b| position(a) == position(b)).collect();
        let ids =
            |i: usize| self.sequences[i].tokens.prompt.iter().chain(self.sequences[i].tokens.completion);
        let cost = |group: &&[usize]| {
            let shared = |pair: &[usize]| ids(pair[0]).zip(ids(pair[1])).take_while(|(a, b)| a == b).count();
            group.iter().map(|&i| ids(i).count()).sum::<usize>() - group.windows(2).map(shared).sum::<usize>()
        };
        let costs = Vec::from_iter(groups.iter().map(cost));
        let owners = match self.has_stash() {
            true => {
                self.team.balance_from(&costs, &Vec::from_iter(groups.iter().map(|group| position(group[0]))))
            }
            false => self.team.balance(&costs),
        };
        let mut shares = vec![Vec::new(); self.team.count()];
        for (group, rank) in groups.iter().zip(owners) {
            shares[rank].extend(*group);
        }
        shares
    }

    /// Forward, d loss / d logp, backward.
    fn accumulate(&mut self, minibatch: &Minibatch, probes: bool, result: &mut StepResult) -> Result<()> {
        let own = self.shares(&minibatch.live).swap_remove(self.team.ranks.own);
        let tokens = self.tokens(&own);
        let narrow = |slopes: Vec<f64>| slopes.into_iter().map(|slope| slope as f32).collect();
        self.engine.accumulate(&tokens, self.settings.rollout.temperature, |position, scores| {
            let i = own[position];
            let row = &mut self.rows[i];
            let logp = widen(&scores.logp);
            if probes {
                result.probe.observe(&self.sequences[i], scores);
            }
            if self.rescores_old {
                row.old_logp.get_or_insert_with(|| logp.clone());
            }
            let advantage = result.assessment.rows[i].advantage;
            let share = minibatch.step.row_loss(row, advantage, &logp, &widen(&scores.entropy));
            result.loss += share.loss;
            result.tokens += share.stats;
            Slopes { logp: narrow(share.d_logp), entropy: narrow(share.d_entropy) }
        })?;
        Ok(())
    }

    fn tokens(&self, rows: &[usize]) -> Vec<cohort_engine::Row<'a>> {
        rows.iter().map(|&i| self.sequences[i].tokens).collect()
    }
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}
