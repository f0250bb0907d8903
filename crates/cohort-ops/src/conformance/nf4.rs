//! The trials of products with weights in 4 bits.

use super::Trial;
use crate::{Encoding, Result, Start};

pub fn linear(t: &mut Trial) -> Result<()> {
    for (rows, inputs, outputs) in [(1, 64, 5), (1, 1088, 70), (3, 128, 48), (8, 192, 33), (37, 128, 1100)] {
        let x = t.activations(rows, inputs)?;
        let weight = t.encoded_matrices(1, outputs, inputs, Encoding::Nf4)?;
        let bias = t.floats(1, outputs)?;
        let d_out = t.activations(rows, outputs)?;
        for start in [Start::Zero, Start::Bias(bias), Start::Residual(d_out), Start::Output] {
            let out = t.activations(rows, outputs)?;
            t.backend.linear(x, weight, start, out);
            t.record("linear, nf4", out)?;
        }
        let d_x = t.activations(rows, inputs)?;
        t.backend.linear_backward_input(weight, d_out, Start::Output, d_x);
        t.record("linear_backward_input, nf4", d_x)?;
    }
    Ok(())
}

pub fn experts(t: &mut Trial) -> Result<()> {
    let rows = 40;
    let inputs = 192;
    let outputs = 70;
    let starts = t.words(&[0, 0, 1, 38, 38, 40])?;
    let weight = t.encoded_matrices(starts.len() - 1, outputs, inputs, Encoding::Nf4)?;
    let x = t.activations(rows, inputs)?;
    let d_out = t.activations(rows, outputs)?;
    let out = t.activations(rows, outputs)?;
    let d_x = t.activations(rows, inputs)?;
    t.backend.expert_linear(x, weight, starts, Start::Zero, out);
    t.backend.expert_linear_backward_input(weight, starts, d_out, Start::Output, d_x);
    t.record_each([("expert_linear, nf4", out), ("expert_linear_backward_input, nf4", d_x)])
}
