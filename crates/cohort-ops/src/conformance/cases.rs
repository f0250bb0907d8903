//! Each operation's trial. The sizes are awkward on purpose: they leave remainders in every tile, and cross every
//! block boundary.

use bytemuck::cast_slice;

use super::Trial;
use crate::{AdamState, AdamStep, Dither, Draw, Gated, Nonlinearity, Result, Start};

pub fn linear(t: &mut Trial) -> Result<()> {
    let edges = (1..=13).map(|rows| (rows, 7 + rows, 29 + rows));
    for (rows, inputs, outputs) in
        edges.chain([(1, 1, 1), (37, 833, 70), (811, 21, 35), (30, 33, 4201), (4130, 3, 2), (48, 64, 80)])
    {
        let x = t.activations(rows, inputs)?;
        let weight = t.matrix(outputs, inputs)?;
        let bias = t.floats(1, outputs)?;
        let residual = t.activations(rows, outputs)?;
        for start in [Start::Zero, Start::Bias(bias), Start::Residual(residual), Start::Output] {
            let out = t.activations(rows, outputs)?;
            t.backend.linear(x, weight, start, out);
            t.record("linear", out)?;
        }
        let d_out = residual;
        let d_x = t.activations(rows, inputs)?;
        let d_weight = t.floats(outputs, inputs)?;
        t.backend.linear_backward_input(weight, d_out, Start::Zero, d_x);
        t.backend.scale(d_x, 0.3);
        t.backend.linear_backward_input(weight, d_out, Start::Output, d_x);
        t.backend.linear_backward_weight(x, d_out, d_weight);
        t.backend.linear_backward_bias(d_out, bias);
        t.record("linear_backward_input", d_x)?;
        t.record_floats("linear_backward_weight", d_weight)?;
        t.record_floats("linear_backward_bias", bias)?;
    }
    Ok(())
}

pub fn lookups(t: &mut Trial) -> Result<()> {
    let table = t.matrix(75, 37)?;
    let indices = t.indices(90, 75)?;
    let out = t.activations(90, 37)?;
    let d_table = t.floats(75, 37)?;
    let x = t.activations(75, 37)?;
    let copy = t.activations(75, 37)?;
    t.backend.embed(table, indices, out);
    t.backend.embed_backward(indices, out, d_table);
    // Looking up rounds nothing, so this holds `pack` to the reference's very bits.
    t.record_exactly("embed", out)?;
    t.record_floats("embed_backward", d_table)?;
    t.backend.gather(x, indices, out);
    t.backend.gather_backward(indices, out, x);
    t.backend.copy(x, copy);
    t.backend.clear(copy.rows(3..9));
    t.record_each([("gather", out), ("gather_backward", x), ("copy", copy)])?;
    let term = t.activations(75, 37)?;
    let sum = t.activations(75, 37)?;
    t.backend.add(term, sum);
    t.record("add", sum)?;
    for width in [3, 40] {
        let halves = [t.activations(5, 3 * width)?, t.activations(5, 3 * width)?];
        let both = t.activations(5, 6 * width)?;
        let swapped = t.activations(5, 6 * width)?;
        t.backend.unzip(both, width, halves);
        t.backend.zip([halves[1], halves[0]], width, swapped);
        t.record_each([("unzip", halves[0]), ("unzip", halves[1]), ("zip", swapped)])?;
    }
    Ok(())
}

pub fn rms_norm(t: &mut Trial) -> Result<()> {
    for (rows, width, runs) in [(1, 5, 1), (150, 83, 1), (9, 24, 3), (5, 1100, 1), (2, 8300, 1)] {
        let x = t.activations(rows, width * runs)?;
        let out = t.activations(rows, width * runs)?;
        let d_x = t.activations(rows, width * runs)?;
        let weight = t.floats(1, width)?;
        let d_weight = t.floats(1, width)?;
        t.backend.rms_norm_backward(x, weight, 0.01, out, d_x, d_weight);
        t.backend.rms_norm(x, weight, 0.01, out);
        t.record_each([("rms_norm", out), ("rms_norm_backward", d_x)])?;
        t.record_floats("rms_norm_backward", d_weight)?;
    }
    Ok(())
}

pub fn rope(t: &mut Trial) -> Result<()> {
    let positions = t.indices(11, 5000)?;
    let frequencies = t.floats(1, 19)?;
    let rotations = t.floats(11, 38)?;
    t.backend.rotations(positions, frequencies, 1.2, rotations);
    t.record_floats("rotations", rotations)?;
    for head_dim in [38, 57] {
        let x = t.activations(11, 114)?;
        let d_x = t.activations(11, 114)?;
        t.backend.rope(x, head_dim, rotations);
        t.backend.rope_backward(d_x, head_dim, rotations);
        t.record_each([("rope", x), ("rope_backward", d_x)])?;
    }
    Ok(())
}

pub fn gate(t: &mut Trial) -> Result<()> {
    for f in [Nonlinearity::Identity, Nonlinearity::Sigmoid, Nonlinearity::Silu, Nonlinearity::Gelu] {
        for (gates, width) in [(57, 57), (1, 57), (1, 1100)] {
            let gated = Gated { f, gate: t.activations(11, gates)?, x: t.activations(11, width)? };
            let out = t.activations(11, width)?;
            let d_gate = t.activations(11, gates)?;
            let d_x = t.activations(11, width)?;
            t.backend.scale(gated.gate, 4.0);
            t.backend.gate_backward(gated, out, d_gate, d_x);
            t.backend.gate(gated, out);
            t.record_each([("gate", out), ("gate_backward", d_gate), ("gate_backward", d_x)])?;
        }
    }
    Ok(())
}

pub fn head(t: &mut Trial) -> Result<()> {
    // With many even chances, a draw would fall so near the next token that rounding could decide.
    head_of(t, 48, 1237, 1.0).and_then(|()| head_of(t, 6, 40_003, 16.0))
}

fn head_of(t: &mut Trial, rows: usize, vocabulary: usize, sharpness: f32) -> Result<()> {
    let logits = t.activations(rows, vocabulary)?;
    let tokens = t.indices(rows, vocabulary)?;
    t.backend.scale(logits, sharpness);
    let settings =
        [(0.0, 1.0, 0), (1.0, 1.0, 0), (0.3, 0.8, 0), (0.7, 1.0, 5), (1.3, 0.5, 40), (1.0, 1.0, 9999)];
    // Every other round of the settings has a min-p too.
    let min_ps = [0.0, 0.1, 0.0, 0.6, 0.0, 1.0].into_iter().cycle();
    let ways = min_ps.flat_map(|min_p| settings.map(|setting| (setting, min_p))).take(rows);
    let draw = |((temperature, top_p, top_k), min_p)| Draw {
        temperature,
        top_p,
        top_k,
        min_p,
        random: t.random.u32(..),
    };
    let draws: Vec<Draw> = ways.map(draw).collect();
    let draws = t.words(cast_slice(&draws))?;
    let drawn = t.indices(rows, 1)?;
    let logp = t.floats(1, rows)?;
    t.backend.sample(logits, draws, vocabulary - 137, drawn, logp);
    t.record_words("sample", drawn)?;
    t.record_floats("sample", logp)?;

    let scores = t.floats(rows, 3)?;
    let slopes = t.floats(rows, 2)?;
    t.backend.log_probs(logits, tokens, 2.5, scores);
    t.backend.log_probs_backward(logits, tokens, 2.5, scores, slopes);
    t.record_floats("log_probs", scores)?;
    t.record("log_probs_backward", logits)
}

pub fn adamw(t: &mut Trial) -> Result<()> {
    let len = 150_001;
    let weights = t.floats(1, len)?;
    let gradients = t.floats(1, len)?;
    let mean = t.floats(1, len)?;
    let state = AdamState { weights, gradients, mean, variance: t.backend.alloc_floats(len)? };
    let squares = t.backend.sum_of_squares(gradients)?;
    t.record_values("sum_of_squares", vec![squares as f32]);
    let step = AdamStep {
        gradient_scale: 0.5,
        decay: 0.01,
        mean_rate: 0.1,
        variance_rate: 0.001,
        step_size: 0.1,
        deviation_scale: 30.0,
        eps: 0.01,
    };
    t.backend.adamw(state.range(3..len), step);
    state.arrays().into_iter().try_for_each(|array| t.record_floats("adamw", array))?;
    // Fresh values: those just computed may differ in their last bit, and so round to different neighbours.
    let unrounded = t.floats(1, len)?;
    t.backend.round(unrounded, mean, Some(Dither::of_tensor("vector")), 1.0);
    t.backend.round(unrounded.flat(0..900), mean.flat(80_000..80_900), None, 0.0);
    t.backend.clear_floats(mean.flat(5..70_000));
    t.record_floats("round", mean)
}
