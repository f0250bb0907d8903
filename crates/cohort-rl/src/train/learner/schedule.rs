//! The learning rate, which depends only on how far a run has come.

use std::f64::consts::PI;

use crate::settings::{Optimizer, Schedule};

/// The rate for a step that has `done` of the run's `length` behind it. No step has a rate of 0.
pub fn learning_rate(optimizer: &Optimizer, done: usize, length: usize) -> f64 {
    let warmup = optimizer.warmup_steps(length);
    if done < warmup {
        return optimizer.lr * (done + 1) as f64 / warmup as f64;
    }
    let decayed = (done - warmup) as f64 / (length - warmup) as f64;
    let factor = match optimizer.schedule {
        Schedule::Constant => 1.0,
        Schedule::Linear => 1.0 - decayed,
        Schedule::Cosine => 0.5 * (1.0 + (PI * decayed).cos()),
    };
    optimizer.lr * (factor + (1.0 - factor) * optimizer.min_lr_ratio)
}
