//! Routing, and the products of a mixture of experts.

use std::ops::Range;

use super::Reference;
use super::formulas::{self, dot};
use crate::{Activations, Routing, Start, UNCHOSEN, Words};

impl Reference {
    pub(super) fn route_tokens(&mut self, logits: Activations, routing: Routing, weights: Activations) {
        let k = routing.choices.cols;
        let mut experts = Vec::new();
        let mut by_choice = Vec::new();
        for token in 0..logits.rows {
            let logits = self.row(logits, token);
            let choices = routing.choices.rows(token..token + 1);
            if !routing.keeps_choices || self.records::<u32, _>(choices)[0] == UNCHOSEN {
                let mut ranked = Vec::from_iter(0..logits.len() as u32);
                ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
                self.set_records(choices, &ranked[..k]);
            }
            let chosen = self.indices(choices);
            let shares = shares(&logits, &chosen, routing.renormalises);
            by_choice.extend(chosen.iter().map(|&expert| shares[expert]));
            experts.extend(chosen);
        }

        let mut choice_of_row = Vec::from_iter(0..experts.len());
        choice_of_row.sort_by_key(|&choice| experts[choice]);
        let rows_before = |expert| experts.iter().filter(|&&chosen| chosen < expert).count() as u32;
        let groups = routing.groups;
        self.set_records(groups.starts, &Vec::from_iter((0..=logits.cols).map(rows_before)));
        for (row, choice) in choice_of_row.into_iter().enumerate() {
            self.set_records(groups.row_of_choice.flat(choice..choice + 1), &[row as u32]);
            self.set_records(groups.choice_of_row.flat(row..row + 1), &[choice as u32]);
            self.set_records(groups.token_of_row.flat(row..row + 1), &[(choice / k) as u32]);
            self.set_row(weights, row, &[by_choice[choice]]);
        }
    }

    pub(super) fn route_tokens_backward(
        &mut self,
        logits: Activations,
        routing: Routing,
        d_weights: Activations,
        d_logits: Activations,
    ) {
        let rows = self.indices(routing.groups.row_of_choice);
        self.set_rows(d_logits, |this, token| {
            let chosen = this.indices(routing.choices.rows(token..token + 1));
            let shares = shares(&this.row(logits, token), &chosen, routing.renormalises);
            let mut d_shares = vec![0.0; logits.cols];
            for (&expert, &row) in chosen.iter().zip(&rows[token * chosen.len()..]) {
                d_shares[expert] = this.row(d_weights, row)[0];
            }
            let mean = dot(&shares, &d_shares);
            shares.iter().zip(d_shares).map(|(share, d_share)| share * (d_share - mean)).collect()
        });
    }

    pub(super) fn sum_rows_of_choices(
        &mut self,
        x: Activations,
        rows: Words,
        start: Start,
        out: Activations,
    ) {
        let rows = self.indices(rows);
        let k = rows.len() / out.rows;
        self.set_rows_from(start, out, |this, token| {
            let terms = Vec::from_iter(rows[token * k..][..k].iter().map(|&row| this.row(x, row)));
            formulas::weighted_sum(&vec![1.0; k], &terms)
        });
    }

    /// Each expert that has rows, with those and with its own part of `stacked_rows`.
    pub(super) fn groups(&self, starts: Words, stacked_rows: usize) -> Vec<Group> {
        let starts = self.indices(starts);
        let height = stacked_rows / (starts.len() - 1);
        let group = |expert: usize| Group {
            rows: starts[expert]..starts[expert + 1],
            weight_rows: expert * height..(expert + 1) * height,
        };
        (0..starts.len() - 1).map(group).filter(|group| !group.rows.is_empty()).collect()
    }
}

pub struct Group {
    pub rows: Range<usize>,
    pub weight_rows: Range<usize>,
}

/// The softmax over the experts that count.
fn shares(logits: &[f64], chosen: &[usize], only_chosen: bool) -> Vec<f64> {
    let counted = |(expert, &logit): (usize, &f64)| match only_chosen && !chosen.contains(&expert) {
        true => f64::NEG_INFINITY,
        false => logit,
    };
    formulas::softmax(&Vec::from_iter(logits.iter().enumerate().map(counted)))
}
