//! The rollouts of one step, and the rows that the algorithm sees in them.

use cohort_engine::uniform;
use cohort_tasks::{Episode, Finish, Group, Turn};
use serde::{Deserialize, Serialize};

use crate::rollout::Effort;
use crate::rollout::judge::reward_values;
use crate::settings::Settings;
use crate::support::random::Stream;
use crate::train::learner::{Probe, SampledBy, Sequence, TokenRows, widen};

#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    /// The step that learns from it, from 1.
    pub step: usize,
    /// How many steps the weights had taken when they sampled it, or its oldest row.
    pub version: usize,
    /// Whether its rollouts could outlast a step, so that each turn has a version of its own.
    #[serde(default)]
    pub outlasts: bool,
    /// How much of the run's length lies behind it, before and after its step.
    pub done_before: usize,
    pub done_after: usize,
    /// Whether it has the last tasks of an epoch.
    #[serde(default)]
    pub ends_epoch: bool,
    pub groups: Vec<Group>,
    /// What dynamic sampling threw away: groups with no signal, and those it had no room for.
    pub flat: Vec<Group>,
    pub surplus: Vec<Group>,
    /// Taken while sampling if the weights will have changed by its step.
    pub probe: Option<Probe>,
    pub accuracy: Option<f64>,
    pub seconds: f64,
    #[serde(default)]
    pub effort: Effort,
}

impl Batch {
    pub fn staleness(&self) -> usize {
        self.step - 1 - self.version
    }

    /// The part of its `seconds` in which the sampler was idle.
    pub fn waiting_seconds(&self) -> f64 {
        (self.seconds - self.effort.seconds).max(0.0)
    }

    pub fn version_of(&self, turn: &Turn) -> usize {
        if self.outlasts { turn.version } else { self.version }
    }

    /// Every group that was sampled, those to learn from first.
    pub fn sampled(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().chain(&self.flat).chain(&self.surplus)
    }

    pub fn shortest_sequence(&self) -> Option<Sequence<'_>> {
        let sequences = turns(self.sampled()).into_iter().map(|turn| turn.sequence());
        sequences.min_by_key(|sequence| sequence.tokens.prompt.len() + sequence.tokens.completion.len())
    }

    /// One row for each turn of the groups to learn from.
    pub fn token_rows(&self, settings: &Settings) -> TokenRows<'_> {
        let turns = turns(&self.groups);
        TokenRows {
            step: self.step,
            rows: turns.iter().map(|turn| turn.row(settings, self.step)).collect(),
            sequences: turns.iter().map(BatchTurn::sequence).collect(),
            sampled_by: match self.probe {
                Some(probe) => SampledBy::EarlierWeights { probe },
                None => SampledBy::PresentWeights { shortest: self.shortest_sequence() },
            },
        }
    }
}

/// A turn with all that identifies it. Each is one row of the algorithm.
#[derive(Clone, Copy)]
pub struct BatchTurn<'a> {
    pub group: &'a Group,
    pub episode: &'a Episode,
    pub turn: &'a Turn,
    /// These two count through all the groups that it was listed with.
    group_number: usize,
    pub episode_number: usize,
    pub turn_number: usize,
}

pub fn turns<'a>(groups: impl IntoIterator<Item = &'a Group>) -> Vec<BatchTurn<'a>> {
    let mut turns = Vec::new();
    let mut episode_number = 0;
    for (group_number, group) in groups.into_iter().enumerate() {
        for episode in &group.episodes {
            for (turn_number, turn) in episode.turns.iter().enumerate() {
                turns.push(BatchTurn { group, episode, turn, group_number, episode_number, turn_number });
            }
            episode_number += 1;
        }
    }
    turns
}

impl<'a> BatchTurn<'a> {
    pub(super) fn sequence(&self) -> Sequence<'a> {
        let tokens =
            cohort_engine::TokenRow { prompt: &self.turn.prompt_ids, completion: &self.turn.completion_ids };
        Sequence { tokens, sampler_logp: &self.turn.logprobs, group: self.group_number }
    }

    pub fn row(&self, settings: &Settings, step: usize) -> cohort_algo::Row {
        let task = self.group.task.index;
        let role: Vec<u64> = self.turn.role.0.bytes().map(u64::from).collect();
        let coordinates = [step, task, self.episode.sample, self.turn_number];
        cohort_algo::Row {
            prompt: task as u64,
            episode: self.episode_number as u64,
            role: cohort_engine::random_key(&role),
            state: self.turn.feedback.state,
            rewards: reward_values(self.episode, self.episode.ending.reward_of(&self.turn.role)),
            passed_checks: passed_checks(self.episode, &settings.algorithm),
            step_reward: self.turn.feedback.reward,
            invalid: self.turn.feedback.invalid,
            truncated: self.turn.finish == Finish::Length,
            draw: uniform(Stream::Selection.key(settings.seed, &coordinates)),
            mask: vec![true; self.turn.completion_ids.len()],
            sampler_logp: widen(&self.turn.logprobs),
            ..Default::default()
        }
    }
}

/// How many of the answer checks among the rewards found the episode right. One of weight 0 has no say.
pub fn passed_checks(episode: &Episode, algorithm: &cohort_algo::Settings) -> Option<usize> {
    let parts = episode.score.parts.iter().enumerate();
    let weighted = parts.filter(|&(position, _)| algorithm.reward_weight(position) != 0.0);
    weighted.filter_map(|(_, part)| part.correct).map(usize::from).reduce(|sum, passed| sum + passed)
}
