//! `cohort loss`: what an algorithm does to a batch, with no model.

use std::path::PathBuf;

use cohort_algo::{Aggregate, BatchLoss, Preset, Row, Settings};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::support::error::{Error, Result};
use crate::support::jsonl;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines of `settings` and `rows` [default: standard input]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Batch {
    #[serde(default)]
    settings: Map<String, Value>,
    rows: Vec<Value>,
}

#[derive(Deserialize)]
struct Current {
    logp: Vec<f64>,
}

pub fn run(args: Args) -> Result<()> {
    jsonl::map(args.input.as_deref(), loss)
}

fn loss(batch: Batch) -> Result<BatchLoss> {
    let settings = settings(batch.settings)?;
    let read =
        |(i, row)| read_row(&settings, i, row).map_err(|cause| Error::input(format!("rows[{i}]: {cause}")));
    let (rows, logp): (Vec<_>, Vec<_>) =
        batch.rows.into_iter().enumerate().map(read).collect::<Result<_>>()?;
    let result = settings.batch_loss(&rows, &logp);
    let is_finite = |numbers: &Vec<f64>| numbers.iter().all(|number| number.is_finite());
    if !(result.loss.is_finite() && is_finite(&result.advantages) && result.grad.iter().all(is_finite)) {
        return Err(Error::input("the result overflows; use smaller rewards or milder settings"));
    }
    Ok(result)
}

fn settings(mut given: Map<String, Value>) -> Result<Settings> {
    let base = match given.shift_remove("preset") {
        None | Some(Value::Null) => Settings::default(),
        Some(Value::String(name)) => Preset::named(&name).map_err(Error::input)?.settings(),
        Some(other) => return Err(Error::input(format!("preset must be a name, not {other}"))),
    };
    let settings = base.with(&given).map_err(Error::input)?;
    settings.validate().map_err(Error::input)?;
    if settings.aggregate == Aggregate::FixedLen && settings.max_len.is_none() {
        return Err(Error::input("aggregate=fixed_len divides by the completion limit; give it as max_len"));
    }
    if settings.entropy_coef != 0.0 {
        return Err(Error::input("the entropy bonus needs a model's logits; leave entropy_coef out"));
    }
    Ok(settings)
}

/// The row at `index`, and its current log-probabilities.
fn read_row(settings: &Settings, index: usize, row: Value) -> Result<(Row, Vec<f64>), String> {
    let Value::Object(mut fields) = row else { return Err("expected an object".into()) };
    let Current { logp } = Current::deserialize(&fields).map_err(|error| error.to_string())?;
    // What is left out makes the row an episode of its own, sampled from the current weights.
    fields.retain(|_, value| !value.is_null());
    fields.entry("episode").or_insert(Value::from(u64::MAX - index as u64));
    fields.entry("mask").or_insert_with(|| vec![1; logp.len()].into());
    if !settings.learns_from_rewards() {
        fields.entry("rewards").or_insert_with(|| Value::Array(Vec::new()));
    }
    let old = fields.get("old_logp").cloned();
    fields.entry("sampler_logp").or_insert_with(|| old.unwrap_or_else(|| logp.clone().into()));

    let row = Row::deserialize(&fields).map_err(|error| error.to_string())?;
    let lengths = [
        ("mask", Some(row.mask.len())),
        ("old_logp", row.old_logp.as_ref().map(Vec::len)),
        ("ref_logp", row.ref_logp.as_ref().map(Vec::len)),
        ("teacher_logp", row.teacher_logp.as_ref().map(Vec::len)),
        ("sampler_logp", Some(row.sampler_logp.len())),
    ];
    for (name, length) in lengths {
        if let Some(length) = length.filter(|&length| length != logp.len()) {
            return Err(format!("{name} has {length} tokens but logp has {}; they must match", logp.len()));
        }
    }
    if settings.needs_reference() && row.ref_logp.is_none() {
        return Err("a KL term needs ref_logp".into());
    }
    if settings.needs_teacher() && row.teacher_logp.is_none() {
        return Err("teacher_coef needs teacher_logp".into());
    }
    settings.validate_reward_count(row.rewards.len()).map_err(|error| error.to_string())?;
    Ok((row, logp))
}
