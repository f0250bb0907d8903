//! transformers' learning-rate schedulers, and their `lr_scheduler_kwargs`.

use super::rule::Rule::*;
use super::rule::Table;
use super::translator::{Given, Translator};
use crate::settings::Merged;
use crate::support::error::Result;

const SCHEDULER: &str = "lr_scheduler_type";
const FLOOR: &str = "optimizer.min_lr_ratio";
const MIN_LR_RATE: &str = "lr_scheduler_kwargs.min_lr_rate";
const MIN_LR: &str = "lr_scheduler_kwargs.min_lr";
const LR_END: &str = "lr_scheduler_kwargs.lr_end";
const DEFAULT_LR_END: f64 = 1e-7;

pub const RULES: Table = &[
    (SCHEDULER, OneOf(SCHEDULES)),
    (MIN_LR_RATE, If(has_min_lr, &Optional(FLOOR))),
    (MIN_LR, If(has_min_lr, &Read)),
    (LR_END, If(is_polynomial, &Read)),
    ("lr_scheduler_kwargs.power", If(is_polynomial, &Only("1"))),
    ("lr_scheduler_kwargs.num_cycles", With(cycles)),
    ("lr_scheduler_kwargs*", Only("null")),
];

const SCHEDULES: &[(&str, &str)] = &[
    ("constant", "optimizer.schedule=constant"),
    ("constant_with_warmup", "optimizer.schedule=constant"),
    ("linear", "optimizer.schedule=linear"),
    ("polynomial", "optimizer.schedule=linear"),
    ("cosine", "optimizer.schedule=cosine"),
    ("cosine_with_min_lr", "optimizer.schedule=cosine"),
    ("cosine_with_restarts", "optimizer.schedule=cosine"),
];

/// Without a scheduler, the option is borrowed for one of Cohort's schedules.
fn has_min_lr(translator: &Translator) -> bool {
    translator.get(SCHEDULER).is_none_or(|scheduler| scheduler.is("cosine_with_min_lr"))
}

fn is_polynomial(translator: &Translator) -> bool {
    translator.has(SCHEDULER, "polynomial")
}

/// One fall of the cosine is half a cycle, or a whole one to the scheduler that restarts.
fn cycles(translator: &mut Translator, option: &Given) -> Result<()> {
    let one_fall = if translator.has(SCHEDULER, "cosine_with_restarts") { "1" } else { "0.5" };
    Only(one_fall).apply(translator, option)
}

/// A floor that is given as a rate becomes a share of the final peak, so this comes after the other rules.
pub fn translate_floor(translator: &mut Translator) -> Result<()> {
    let merged = Merged::new(&translator.layers())?;
    let scheduler = translator.get(SCHEDULER);
    let given = match &scheduler {
        _ if has_min_lr(translator) => translator.get(MIN_LR),
        Some(_) if is_polynomial(translator) => translator.get(LR_END),
        _ => None,
    };
    let (option, floor) = match (given, scheduler) {
        (Some(option), _) => (option.clone(), option.number()?),
        (None, _) if merged.layer(FLOOR).is_some() => return Ok(()),
        (None, Some(scheduler)) if is_polynomial(translator) => (scheduler, DEFAULT_LR_END),
        (None, Some(scheduler)) if has_min_lr(translator) => {
            return Err(scheduler.entry.fault("it needs its floor; add lr_scheduler_kwargs.min_lr_rate=0.1"));
        }
        (None, _) => return Ok(()),
    };
    let peak = merged.peak_lr();
    if !(peak > 0.0 && (0.0..=peak).contains(&floor)) {
        return Err(option
            .entry
            .fault(format!("the last learning rate, {floor}, must be from 0 up to the peak, {peak}")));
    }
    translator.set(&option, FLOOR, floor / peak);
    Ok(())
}
