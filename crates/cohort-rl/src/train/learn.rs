//! From a batch's rewards to new weights: advantages and selection, then an update for each mini-batch.

use std::collections::BTreeSet;
use std::time::Instant;

use cohort_algo::{Assessment, Row, Step, TokenStats};
use cohort_engine::{AdamW, Engine, Slopes, Update, Weights};
use cohort_tasks::Group;

use super::batch::{Batch, Place, places, widen};
use super::probe::Probe;
use crate::error::Result;
use crate::session::Session;
use crate::settings::Settings;
use crate::team::Team;

/// An update that reuses the sampler's activations cannot disagree with them, so this often a row is computed afresh.
const AUDIT_STEPS: usize = 10;

/// What a step made of its batch.
pub struct Lesson {
    /// One credit for each turn of the batch's groups.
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

pub fn learn(session: &mut Session, settings: &Settings, batch: &Batch, lr: f64) -> Result<Lesson> {
    let (start, Session { engine, team, .. }) = (Instant::now(), session);
    let (algorithm, optimizer) = (&settings.algorithm, &settings.optimizer);
    let places = places(&batch.groups);
    let rows = places.iter().map(|place| place.row(settings.seed, batch.step)).collect();
    // Where sampler and trainer round differently, that alone would move an on-policy ratio from 1, and trip clips.
    let rescores_old = algorithm.recomputes_old() || (batch.staleness() == 0 && !engine.profile().is_exact);
    let mut learner = Learner { engine, team, settings, groups: &batch.groups, places, rows, rescores_old };

    if algorithm.reward_needs_logp() {
        learner.score_constants(&(0..learner.rows.len()).collect::<Vec<_>>(), &[])?;
    }
    let assessment = algorithm.assess(&learner.rows);
    let minibatches = learner.minibatches(&assessment);
    let trained: Vec<usize> = minibatches.iter().flat_map(|minibatch| &minibatch.live).copied().collect();
    let first = minibatches.first().map_or(&[][..], |minibatch| &minibatch.live);
    learner.score_constants(&trained, first)?;

    // An on-policy batch's first update measures the gap to the sampler for nothing, if it runs any row.
    let measured_by_update = batch.probe.is_none() && !first.is_empty();
    let is_audited = learner.has_stash() && batch.step % AUDIT_STEPS == 1;
    let mut afresh = || Probe::shortest(learner.engine, batch.sampled(), settings.rollout.temperature);
    let probe = match batch.probe {
        Some(probe) => probe,
        None if !measured_by_update => afresh()?,
        None if is_audited => Probe { logprob_gap: afresh()?.logprob_gap, ..Probe::default() },
        None => Probe::default(),
    };
    let (updates, tokens, trained_rows) = (Vec::new(), TokenStats::default(), trained.len());
    let mut lesson = Lesson { assessment, trained_rows, updates, loss: 0.0, tokens, probe, lr, seconds: 0.0 };

    for minibatch in (0..optimizer.passes).flat_map(|_| &minibatches) {
        let probes = measured_by_update && lesson.updates.is_empty();
        learner.accumulate(minibatch, probes, &mut lesson)?;
        let adamw =
            AdamW { lr, weight_decay: optimizer.weight_decay, max_grad_norm: optimizer.max_grad_norm };
        lesson.updates.push(learner.engine.update(adamw)?);
    }
    lesson.add_up(learner.team, measured_by_update)?;
    Ok(Lesson { seconds: start.elapsed().as_secs_f64(), ..lesson })
}

impl Lesson {
    /// From this rank's rows to all. A probe that no update measured is the same on every rank already.
    fn add_up(&mut self, team: &Team, with_probe: bool) -> Result<()> {
        let (TokenStats { tokens, clipped, kl, entropy }, probe) = (self.tokens, self.probe);
        let all = team.gather_numbers(&[self.loss, tokens as f64, clipped as f64, kl, entropy])?;
        let [loss, tokens, clipped, kl, entropy] =
            std::array::from_fn(|i| all.iter().map(|own| own[i]).sum::<f64>());
        (self.loss, self.tokens) =
            (loss, TokenStats { tokens: tokens as usize, clipped: clipped as usize, kl, entropy });
        if with_probe {
            self.probe = probe.of_all(team)?;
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

struct Learner<'a> {
    engine: &'a mut Engine,
    team: &'a Team,
    settings: &'a Settings,
    groups: &'a [Group],
    places: Vec<Place<'a>>,
    /// One for each of `places`.
    rows: Vec<Row>,
    /// Whether the old policy's log-probabilities are the trainer's, rather than the sampler's.
    rescores_old: bool,
}

impl<'a> Learner<'a> {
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
        let all = self
            .team
            .gather_numbers(&Vec::from_iter(scores.iter().flat_map(|scores| widen(&scores.logp))))?;
        let mut logp = all.into_iter().flatten();
        for i in shares.into_iter().flatten() {
            *field(&mut self.rows[i]) =
                Some(logp.by_ref().take(self.places[i].turn.completion_ids.len()).collect());
        }
        Ok(())
    }

    /// The rows that each rank runs, balanced by tokens. A group stays together, so that its tree stays shared.
    fn shares(&self, rows: &[usize]) -> Vec<Vec<usize>> {
        let groups: Vec<&[usize]> =
            rows.chunk_by(|&a, &b| std::ptr::eq(self.places[a].group, self.places[b].group)).collect();
        let ids = |i: usize| self.places[i].turn.prompt_ids.iter().chain(&self.places[i].turn.completion_ids);
        let cost = |group: &&[usize]| {
            let shared = |pair: &[usize]| ids(pair[0]).zip(ids(pair[1])).take_while(|(a, b)| a == b).count();
            group.iter().map(|&i| ids(i).count()).sum::<usize>() - group.windows(2).map(shared).sum::<usize>()
        };
        let mut shares = vec![Vec::new(); self.team.count()];
        let costs = Vec::from_iter(groups.iter().map(cost));
        let position = |group: &&[usize]| {
            self.groups.iter().position(|own| std::ptr::eq(own, self.places[group[0]].group))
        };
        let owners = match self.has_stash() {
            true => self.team.balance_from(&costs, &Vec::from_iter(groups.iter().filter_map(position))),
            false => self.team.balance(&costs),
        };
        for (group, rank) in groups.iter().zip(owners) {
            shares[rank].extend(*group);
        }
        shares
    }

    /// Forward, d loss / d logp, backward.
    fn accumulate(&mut self, minibatch: &Minibatch, probes: bool, lesson: &mut Lesson) -> Result<()> {
        let own = self.shares(&minibatch.live).swap_remove(self.team.ranks.own);
        let tokens = self.tokens(&own);
        let narrow = |slopes: Vec<f64>| slopes.into_iter().map(|slope| slope as f32).collect();
        self.engine.accumulate(&tokens, self.settings.rollout.temperature, |position, scores| {
            let i = own[position];
            let (row, logp) = (&mut self.rows[i], widen(&scores.logp));
            if probes {
                lesson.probe.observe(self.places[i].turn, scores);
            }
            if self.rescores_old {
                row.old_logp.get_or_insert_with(|| logp.clone());
            }
            let advantage = lesson.assessment.rows[i].advantage;
            let share = minibatch.step.row_loss(row, advantage, &logp, &widen(&scores.entropy));
            lesson.loss += share.loss;
            lesson.tokens += share.stats;
            Slopes { logp: narrow(share.d_logp), entropy: narrow(share.d_entropy) }
        })?;
        Ok(())
    }

    fn tokens(&self, rows: &[usize]) -> Vec<cohort_engine::Row<'a>> {
        rows.iter().map(|&i| self.places[i].tokens()).collect()
    }
}
