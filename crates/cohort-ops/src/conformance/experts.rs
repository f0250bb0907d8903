//! The trials of routing, and of the experts' products.

use super::Trial;
use crate::{Groups, Result, Routing, Start, UNCHOSEN};

pub fn routing(t: &mut Trial) -> Result<()> {
    // In bf16, many of 300 logits are ties.
    for (tokens, experts, k) in [(1, 2, 1), (37, 5, 5), (600, 33, 3), (20, 300, 10)] {
        for (keeps_choices, renormalises) in [(false, true), (true, false), (true, true)] {
            let rows = tokens * k;
            // Every third token has its choices, and a row has two words that are not its own.
            let given = |at: usize| match at / (k + 2) % 3 {
                1 => (at % experts) as u32,
                _ => UNCHOSEN,
            };
            let all_choices = t.words(&Vec::from_iter((0..tokens * (k + 2)).map(given)))?;
            let groups = Groups {
                starts: t.indices(experts + 1, 9)?,
                row_of_choice: t.indices(rows, 9)?,
                choice_of_row: t.indices(rows, 9)?,
                token_of_row: t.indices(rows, 9)?,
            };
            let choices = all_choices.shaped(0, tokens, k + 2).columns(1..k + 1);
            let routing = Routing { choices, keeps_choices, renormalises, groups };
            let logits = t.activations(tokens, experts)?;
            let weights = t.activations(rows, 1)?;
            let d_weights = t.activations(rows, 1)?;
            let d_logits = t.activations(tokens, experts)?;
            t.backend.route(logits, routing, weights);
            t.backend.route_backward(logits, routing, d_weights, d_logits);
            t.record_each([("route", weights), ("route_backward", d_logits)])?;
            // As an f32, the marker would dwarf every difference.
            let chosen =
                t.backend.read_words(all_choices)?.into_iter().map(|word| word.wrapping_add(1) as f32);
            t.record_values("route", chosen.collect());
            for words in [groups.starts, groups.row_of_choice, groups.choice_of_row, groups.token_of_row] {
                t.record_words("route", words)?;
            }

            let x = t.activations(rows, 21)?;
            let residual = t.activations(tokens, 21)?;
            for start in [Start::Zero, Start::Residual(residual), Start::Output] {
                let out = t.activations(tokens, 21)?;
                t.backend.sum_choices(x, groups.row_of_choice, start, out);
                t.record("sum_choices", out)?;
            }
        }
    }
    Ok(())
}

pub fn products(t: &mut Trial) -> Result<()> {
    // Experts with no rows come first, between and last. The first is like training, and the second like decoding.
    let groupings: [&[u32]; 2] = [&[0, 0, 1, 262, 262, 300, 300], &[0, 2, 3, 3, 8, 9, 14]];
    for (inputs, outputs) in [(7, 5), (83, 70), (64, 136), (16, 48), (328, 8)] {
        let experts = groupings[0].len() - 1;
        let weight = t.expert_matrices(experts, outputs, inputs)?;
        for starts in groupings {
            let rows = starts[experts] as usize;
            let starts = t.words(starts)?;
            let x = t.activations(rows, inputs)?;
            let d_out = t.activations(rows, outputs)?;
            for start in [Start::Zero, Start::Output] {
                let out = t.activations(rows, outputs)?;
                let d_x = t.activations(rows, inputs)?;
                t.backend.expert_linear(x, weight, starts, start, out);
                t.backend.expert_linear_backward_input(weight, starts, d_out, start, d_x);
                t.record_each([("expert_linear", out), ("expert_linear_backward_input", d_x)])?;
            }
            let d_weight = t.floats(experts * outputs, inputs)?;
            t.backend.expert_linear_backward_weight(x, starts, d_out, d_weight);
            t.record_floats("expert_linear_backward_weight", d_weight)?;
        }
    }
    Ok(())
}
