//! The rows of one step: how they are cut into mini-batches, shared among the ranks, scored and learnt from.

use std::borrow::Cow;
use std::collections::BTreeSet;

use cohort_algo::{Assessment, MinibatchLoss, Row, TokenStats};
use cohort_engine::{AdamW, Engine, Profile, Scores, Slopes, TokenRow, Update, Weights};

use super::Sequence;
use crate::ranks::Team;
use crate::settings::Settings;
use crate::support::error::Result;

/// Whose log-probabilities are the old policy's, which the ratios are taken against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OldPolicy {
    /// Those that the tokens were drawn with.
    Sampler,
    /// The trainer's, before the step's first update. That update's own rows get them from its forward pass.
    Trainer,
}

pub struct StepRows<'a> {
    pub settings: &'a Settings,
    pub team: &'a Team,
    pub rows: Vec<Row>,
    /// One for each of `rows`.
    pub sequences: Vec<Sequence<'a>>,
    pub old_policy: OldPolicy,
}

/// The rows of one update.
pub struct Minibatch<'a> {
    /// Counts all of them in the loss's denominators.
    loss: MinibatchLoss<'a>,
    /// Those that can carry gradient. The others are never run.
    pub live: Vec<usize>,
}

/// What an update found for one row.
pub struct RowOutcome {
    pub row: usize,
    pub scores: Scores,
    pub loss: f64,
    pub stats: TokenStats,
}

impl OldPolicy {
    pub fn choose(algorithm: &cohort_algo::Settings, is_on_policy: bool, profile: Profile) -> Self {
        // Where sampler and trainer round differently, that alone would move an on-policy ratio from 1, and trip clips.
        let would_be_noise = is_on_policy && !profile.is_exact;
        if algorithm.recomputes_old() || would_be_noise { Self::Trainer } else { Self::Sampler }
    }
}

impl<'a> StepRows<'a> {
    /// Cuts the kept rows in their order, so that a group stays together and shares its prompt.
    pub fn minibatches(&self, assessment: &Assessment) -> Vec<Minibatch<'a>> {
        let Settings { algorithm, optimizer, rollout, .. } = self.settings;
        let is_live = |&i: &usize| algorithm.carries_gradient(&self.rows[i], assessment.rows[i].advantage);
        let minibatch = |members: &[usize]| Minibatch {
            loss: MinibatchLoss::new(algorithm, members.iter().map(|&i| &self.rows[i]), rollout.max_tokens),
            live: members.iter().copied().filter(is_live).collect(),
        };
        let kept = assessment.kept();
        let minibatches = kept.chunks(optimizer.minibatch_rows.unwrap_or(usize::MAX)).map(minibatch);
        minibatches.filter(|minibatch| minibatch.loss.tokens() > 0).collect()
    }

    /// Gives `rows` the reference's and the old policy's log-probabilities, where the algorithm reads them.
    /// `first` are the rows of the first update.
    pub fn score_constants(&mut self, engine: &mut Engine, rows: &[usize], first: &[usize]) -> Result<()> {
        if self.settings.algorithm.needs_reference() {
            self.score(engine, rows, Weights::Reference, |row| &mut row.ref_logp)?;
        }
        if self.old_policy == OldPolicy::Trainer {
            let first = BTreeSet::from_iter(first);
            let later = Vec::from_iter(rows.iter().filter(|i| !first.contains(i)).copied());
            self.score(engine, &later, Weights::Policy, |row| &mut row.old_logp)?;
        }
        Ok(())
    }

    pub fn score_by_teacher(&mut self, teacher: &mut Engine, rows: &[usize]) -> Result<()> {
        self.score(teacher, rows, Weights::Policy, |row| &mut row.teacher_logp)
    }

    /// Forward, d loss / d logp, backward, and AdamW. The outcomes are those of this rank's rows.
    pub fn update(
        &mut self,
        engine: &mut Engine,
        minibatch: &Minibatch,
        assessment: &Assessment,
        adamw: AdamW,
    ) -> Result<(Update, Vec<RowOutcome>)> {
        let own = self.shares(engine, &minibatch.live)?.swap_remove(self.team.ranks.own);
        let mut outcomes = Vec::new();
        let mut gradient = engine.gradient()?;
        gradient.accumulate(&self.tokens(&own), self.settings.rollout.temperature, |position, scores| {
            let row = own[position];
            let (slopes, outcome) = self.loss_of(row, scores, minibatch, assessment.rows[row].advantage);
            outcomes.push(outcome);
            slopes
        })?;
        let update = gradient.apply(adamw)?;

        // For later passes over the same rows.
        for outcome in &outcomes {
            if self.lacks_old_logp(outcome.row) {
                self.rows[outcome.row].old_logp = Some(widen(&outcome.scores.logp));
            }
        }
        Ok((update, outcomes))
    }

    fn loss_of(
        &self,
        i: usize,
        scores: Scores,
        minibatch: &Minibatch,
        advantage: f64,
    ) -> (Slopes, RowOutcome) {
        let logp = widen(&scores.logp);
        let mut row = Cow::Borrowed(&self.rows[i]);
        if self.lacks_old_logp(i) {
            row.to_mut().old_logp = Some(logp.clone());
        }
        let loss = minibatch.loss.row_loss(&row, advantage, &logp, &widen(&scores.entropy));
        let slopes = Slopes { logp: narrow(&loss.d_logp), entropy: narrow(&loss.d_entropy) };
        (slopes, RowOutcome { row: i, scores, loss: loss.loss, stats: loss.stats })
    }

    fn lacks_old_logp(&self, i: usize) -> bool {
        self.old_policy == OldPolicy::Trainer && self.rows[i].old_logp.is_none()
    }

    /// Fills in `field` for those of `rows` that lack it.
    fn score(
        &mut self,
        engine: &mut Engine,
        rows: &[usize],
        weights: Weights,
        field: fn(&mut Row) -> &mut Option<Vec<f64>>,
    ) -> Result<()> {
        let rows = Vec::from_iter(rows.iter().copied().filter(|&i| field(&mut self.rows[i]).is_none()));
        if rows.is_empty() {
            return Ok(());
        }
        let shares = self.shares(engine, &rows)?;
        let own = self.tokens(&shares[self.team.ranks.own]);
        let scores = engine.score(&own, self.settings.rollout.temperature, weights)?;
        let own_logp = Vec::from_iter(scores.iter().flat_map(|scores| widen(&scores.logp)));
        let mut logp = self.team.gather_numbers("log-probabilities", &own_logp)?.into_iter().flatten();
        for i in shares.into_iter().flatten() {
            let length = self.sequences[i].tokens.completion.len();
            *field(&mut self.rows[i]) = Some(logp.by_ref().take(length).collect());
        }
        Ok(())
    }

    /// The rows that each rank runs, balanced by tokens. A group stays together, so that its tree stays shared.
    fn shares(&self, engine: &Engine, rows: &[usize]) -> Result<Vec<Vec<usize>>> {
        let group_of = |i: usize| self.sequences[i].group;
        let groups = Vec::from_iter(rows.chunk_by(|&a, &b| group_of(a) == group_of(b)));
        let costs = Vec::from_iter(groups.iter().map(|group| self.tree_tokens(group)));
        let mut owners = if engine.reuses_sampling() {
            self.team.balance_from(&costs, &Vec::from_iter(groups.iter().map(|group| group_of(group[0]))))
        } else {
            self.team.balance(&costs)
        };
        if engine.replays_routes() {
            self.move_to_routes(engine, &groups, &mut owners)?;
        }
        let mut shares = vec![Vec::new(); self.team.count()];
        for (group, rank) in groups.iter().zip(owners) {
            shares[rank].extend(*group);
        }
        Ok(shares)
    }

    /// Gives each group to a rank that knows which experts its tokens went to, if one does.
    fn move_to_routes(&self, engine: &Engine, groups: &[&[usize]], owners: &mut [usize]) -> Result<()> {
        let is_known =
            |group: &&[usize]| group.iter().all(|&i| engine.routes().covers(self.sequences[i].tokens));
        let known = self.team.gather("the routes", Vec::from_iter(groups.iter().map(is_known)))?;
        for (group, owner) in owners.iter_mut().enumerate() {
            *owner = known.iter().position(|by_rank| by_rank[group]).unwrap_or(*owner);
        }
        Ok(())
    }

    /// About how many tokens these rows take, when each shares what it can with the one before.
    fn tree_tokens(&self, rows: &[usize]) -> usize {
        let ids =
            |i: usize| self.sequences[i].tokens.prompt.iter().chain(self.sequences[i].tokens.completion);
        let shared = |pair: &[usize]| ids(pair[0]).zip(ids(pair[1])).take_while(|(a, b)| a == b).count();
        rows.iter().map(|&i| ids(i).count()).sum::<usize>() - rows.windows(2).map(shared).sum::<usize>()
    }

    fn tokens(&self, rows: &[usize]) -> Vec<TokenRow<'a>> {
        rows.iter().map(|&i| self.sequences[i].tokens).collect()
    }
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}
