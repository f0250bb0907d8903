//! Tests of the whole pipeline, through its public interface.

mod pitfalls;
mod properties;
mod settings;
mod training;
mod vectors;

use cohort_algo::{PRESETS, Preset, Row, Settings};
use serde_json::Value;

/// A preset with some settings changed, not yet validated.
fn algorithm(preset: &str, changes: Value) -> Settings {
    Preset::named(preset).unwrap().settings().with(changes.as_object().unwrap()).unwrap()
}

/// The presets whose advantages come of rewards.
fn rewarded_presets() -> impl Iterator<Item = &'static Preset> + Clone {
    PRESETS.iter().filter(|preset| preset.settings().learns_from_rewards())
}

/// One prompt's rows, of one token each.
fn group(prompt: u64, rewards: &[f64]) -> Vec<Row> {
    let row = |(i, &reward)| Row {
        prompt,
        episode: prompt * 100 + i as u64,
        rewards: vec![Some(reward)],
        mask: vec![true],
        sampler_logp: vec![-1.0],
        teacher_logp: Some(vec![-2.0]),
        ..Row::default()
    };
    rewards.iter().enumerate().map(row).collect()
}

fn advantages(settings: &Settings, rows: &[Row]) -> Vec<f64> {
    settings.assess(rows).rows.iter().map(|row| row.advantage).collect()
}

/// Each value is within `abs` + `rel` times the size of the wanted one.
#[track_caller]
fn assert_within(got: &[f64], want: &[f64], (abs, rel): (f64, f64), what: &str) {
    assert_eq!(got.len(), want.len(), "{what}");
    for (i, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= abs + rel * want.abs(), "{what}, at {i}: {got} is not {want}");
    }
}

/// Equal up to rounding.
#[track_caller]
fn assert_close(got: &[f64], want: &[f64], what: &str) {
    assert_within(got, want, (1e-9, 1e-9), what);
}
