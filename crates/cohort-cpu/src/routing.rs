//! Which experts each token goes to, and with what weights.

use bytemuck::{cast_slice, cast_slice_mut};
use cohort_ops::UNCHOSEN;

use crate::grid::{Grid, GridMut};
use crate::math;

/// As [`cohort_ops::Groups`].
pub struct Groups<'a> {
    pub starts: &'a mut [u32],
    pub row_of_choice: &'a mut [u32],
    pub choice_of_row: &'a mut [u32],
    pub token_of_row: &'a mut [u32],
}

/// Fills one token's `choices`, which are words in a grid's row.
pub fn choose(logits: &[f32], keeps_choices: bool, choices: &mut [f32]) {
    let choices: &mut [u32] = cast_slice_mut(choices);
    if keeps_choices && choices[0] != UNCHOSEN {
        return;
    }
    for (expert, logit) in logits.iter().enumerate() {
        let held = expert.min(choices.len());
        let is_beaten = |&&chosen: &&u32| logit.total_cmp(&logits[chosen as usize]).is_gt();
        let place = held - choices[..held].iter().rev().take_while(is_beaten).count();
        if place < choices.len() {
            choices[place..].rotate_right(1);
            choices[place] = expert as u32;
        }
    }
}

/// A counting sort of the choices by expert.
pub fn group(choices: Grid, groups: &mut Groups) {
    let experts = || (0..choices.rows()).flat_map(|token| experts_of(choices, token));
    let mut next_rows = vec![0; groups.starts.len()];
    experts().for_each(|expert| next_rows[expert + 1] += 1);
    for expert in 1..next_rows.len() {
        next_rows[expert] += next_rows[expert - 1];
    }
    groups.starts.copy_from_slice(&next_rows);
    for (choice, expert) in experts().enumerate() {
        let row = next_rows[expert];
        next_rows[expert] += 1;
        groups.row_of_choice[choice] = row;
        groups.choice_of_row[row as usize] = choice as u32;
        groups.token_of_row[row as usize] = (choice / choices.cols()) as u32;
    }
}

/// The choices of a pass, once they are grouped.
pub struct Routed<'a> {
    pub logits: Grid<'a>,
    pub choices: Grid<'a>,
    pub row_of_choice: &'a [u32],
    pub renormalises: bool,
}

impl Routed<'_> {
    pub fn weigh(&self, mut weights: GridMut) {
        let mut shares = vec![0.0; self.logits.cols()];
        for token in 0..self.logits.rows() {
            self.shares(token, &mut shares);
            self.chosen(token).for_each(|(expert, row)| weights.row(row)[0] = shares[expert]);
        }
    }

    pub fn weigh_backward(&self, token: usize, d_weights: Grid, d_logits: &mut [f32]) {
        self.shares(token, d_logits);
        let weighted = |(expert, row): (usize, usize)| (expert, d_logits[expert] * d_weights.row(row)[0]);
        let terms = Vec::from_iter(self.chosen(token).map(weighted));
        let mean: f32 = terms.iter().map(|(_, term)| term).sum();
        d_logits.iter_mut().for_each(|share| *share *= -mean);
        terms.into_iter().for_each(|(expert, term)| d_logits[expert] += term);
    }

    /// The expert and the row of each of a token's choices.
    fn chosen(&self, token: usize) -> impl Iterator<Item = (usize, usize)> {
        let rows = &self.row_of_choice[token * self.choices.cols()..];
        experts_of(self.choices, token).zip(rows.iter().map(|&row| row as usize))
    }

    /// The softmax over the experts that count.
    fn shares(&self, token: usize, shares: &mut [f32]) {
        let logits = self.logits.row(token);
        if self.renormalises {
            shares.fill(f32::NEG_INFINITY);
            experts_of(self.choices, token).for_each(|expert| shares[expert] = logits[expert]);
        } else {
            shares.copy_from_slice(logits);
        }
        let max = math::max(shares);
        shares.iter_mut().for_each(|share| *share = math::exp(*share - max));
        let total = math::sum(shares);
        shares.iter_mut().for_each(|share| *share /= total);
    }
}

fn experts_of(choices: Grid, token: usize) -> impl Iterator<Item = usize> {
    cast_slice::<_, u32>(choices.row(token)).iter().map(|&expert| expert as usize)
}
