//! TRL sizes a batch in completions and counts optimiser updates; Cohort counts prompts and rollout batches.
//! Converting needs the final group size and number of passes, so it comes after all other rules.

use serde_json::Value;

use super::Dialect;
use super::translator::{Given, Translator};
use crate::settings::Merged;
use crate::support::error::Result;

const DEFAULT_PER_DEVICE: u64 = 8;
const DEFAULT_LOGGING_STEPS: f64 = 10.0;
const STRATEGY: &str = "eval_strategy evaluation_strategy";
const SIZES: &str =
    "per_device_train_batch_size gradient_accumulation_steps generation_batch_size steps_per_generation";

pub fn translate(translator: &mut Translator) -> Result<()> {
    let merged = Merged::new(&translator.layers())?;
    let count = |key| merged.value(key).as_u64().unwrap_or(1);
    let (batch, per_update) = completions(translator)?;
    let is_supervised = translator.dialect == Dialect::TrlSft;
    let group_size = if is_supervised { 1 } else { count("rollout.group_size") };
    let prompts = (batch / group_size).max(1);
    // Alone, `num_processes` only counts devices.
    if let Some(last) = translator.get(SIZES).and(translator.get(&format!("{SIZES} num_processes"))) {
        // The size on a device says most about where the number came from.
        let option =
            Given { layer: last.layer, ..translator.get("per_device_train_batch_size").unwrap_or(last) };
        if per_update > batch {
            return Err(option.entry.fault(format!(
                "an update of {per_update} completions would span several batches of {batch}, which Cohort \
                 lacks; lower gradient_accumulation_steps"
            )));
        }
        translator.set(&option, "rollout.prompts", prompts);
        let minibatch = if per_update < batch { per_update.into() } else { Value::Null };
        translator.imply(&option, "optimizer.minibatch_rows", minibatch);
        if merged.layer("rollout.prompts") < Some(option.layer) {
            let rows = if is_supervised {
                "examples".into()
            } else {
                format!("completions in groups of {group_size}")
            };
            translator.note(format!(
                "a batch of {batch} {rows} is rollout.prompts={prompts}. For N devices, and their batch, add \
                 num_processes=N."
            ));
        }
    } else if translator.takes_defaults && translator.dialect.is_built_on_trl() {
        translator.default("rollout.prompts", prompts.into());
    }
    if translator.takes_defaults_of(Dialect::Trl) && evaluates(translator) {
        // TRL evaluates as it samples.
        let temperature = merged.value("rollout.temperature");
        translator.corrected_defaults(&format!("eval.samples={group_size} eval.temperature={temperature}"));
    }
    let step = Step { updates: count("optimizer.passes") * batch.div_ceil(per_update) };
    run_length(translator, step)?;
    intervals(translator, step)?;
    warmup(translator, step)
}

fn evaluates(translator: &Translator) -> bool {
    translator.get(STRATEGY).is_some_and(|strategy| !strategy.is("no") && !strategy.is("false"))
}

/// The completions in a rollout batch, and in an update.
fn completions(translator: &Translator) -> Result<(u64, u64)> {
    let count = |name, default| translator.get(name).map_or(Ok(default), |option| option.count());
    let on_all_devices =
        count("per_device_train_batch_size", DEFAULT_PER_DEVICE)? * count("num_processes", 1)?;
    let accumulated = count("gradient_accumulation_steps", 1)?;
    if translator.dialect.preset().is_some() {
        return Ok((on_all_devices * accumulated, on_all_devices * accumulated));
    }
    let batch = count("generation_batch_size", on_all_devices * count("steps_per_generation", accumulated)?)?;
    Ok((batch, on_all_devices * accumulated))
}

/// One of Cohort's steps, in TRL's.
#[derive(Clone, Copy)]
struct Step {
    updates: u64,
}

impl Step {
    fn count_in(self, updates: f64) -> u64 {
        (updates / self.updates as f64).ceil() as u64
    }

    /// Below 1, an interval is a fraction of the run.
    fn interval(self, updates: f64) -> Value {
        if updates < 1.0 { updates.into() } else { self.count_in(updates).into() }
    }
}

fn given(translator: &Translator, name: &str) -> Result<Option<(Given, f64)>> {
    translator.get(name).map(|option| Ok((option.clone(), option.number()?))).transpose()
}

fn run_length(translator: &mut Translator, step: Step) -> Result<()> {
    if let Some((option, updates)) = given(translator, "max_steps")?.filter(|(_, updates)| *updates != -1.0) {
        let steps = step.count_in(updates);
        translator.set(&option, "steps", steps);
        if step.updates > 1 {
            let entry = option.entry;
            translator.note(format!("{entry} counts updates, {} to a step, so steps={steps}.", step.updates));
        }
    }
    Ok(())
}

fn intervals(translator: &mut Translator, step: Step) -> Result<()> {
    let by_epoch = translator.get(STRATEGY).filter(|strategy| strategy.is("epoch"));
    if let Some(strategy) = &by_epoch {
        translator.correct(strategy, "eval.every", "epoch", Value::Null);
    }
    match given(translator, "eval_steps")? {
        Some((option, updates)) if updates <= 0.0 || by_epoch.is_some() => translator.ignore(&option),
        Some((option, fraction)) if fraction < 1.0 => {
            translator.correct(&option, "eval.every", fraction, Value::Null)
        }
        Some((option, updates)) => translator.set(&option, "eval.every", step.count_in(updates)),
        None if translator.takes_defaults && translator.has(STRATEGY, "steps") => {
            let updates =
                given(translator, "logging_steps")?.map_or(DEFAULT_LOGGING_STEPS, |(_, updates)| updates);
            if updates > 0.0 {
                translator.corrected_defaults(&format!("eval.every={}", step.interval(updates)));
            }
        }
        None => {}
    }

    let saves_by_steps = translator.get("save_strategy").is_none_or(|strategy| strategy.is("steps"));
    match given(translator, "save_steps")? {
        Some((option, updates)) if updates > 0.0 && saves_by_steps => {
            let formerly = (updates >= 1.0).then_some(updates as u64);
            translator.correct(&option, "save.every", step.interval(updates), formerly);
        }
        Some((option, _)) => translator.ignore(&option),
        None => {}
    }
    Ok(())
}

/// transformers warms up under every schedule but `constant`, and reads a `warmup_steps` of 0 as unset.
fn warmup(translator: &mut Translator, step: Step) -> Result<()> {
    let ratio = given(translator, "warmup_ratio")?;
    let steps = given(translator, "warmup_steps")?;
    let steps_win = steps.as_ref().is_some_and(|(option, updates)| {
        ratio.as_ref().is_none_or(|(ratio, _)| (option.layer, *updates != 0.0) > (ratio.layer, false))
    });
    match if steps_win { steps } else { ratio } {
        Some((option, _)) if translator.has("lr_scheduler_type", "constant") => translator.ignore(&option),
        Some((option, fraction)) if fraction < 1.0 => translator.set(&option, "optimizer.warmup", fraction),
        Some((option, updates)) if steps_win => {
            translator.set(&option, "optimizer.warmup", step.count_in(updates))
        }
        Some((option, _)) => return Err(option.entry.fault("it must be below 1")),
        None => {}
    }
    Ok(())
}
