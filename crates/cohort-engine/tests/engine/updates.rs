//! What an update does, and what it leaves alone.

use cohort_engine::{AdamW, Engine, MemoryPlan, Precision, Weights};
use tempfile::TempDir;

use crate::compare::{assert_each_within, assert_identical, assert_within, bits, difference, norm};
use crate::fixtures::{families, random_batch, wide_model};
use crate::setup::{
    ADAMW, PRECISIONS, Setup, TEMPERATURE, gradient_of, group, log_probs, plain, sample, train, update,
};

#[test]
fn a_tiny_learning_rate_moves_bf16_weights_as_far_as_f32_ones() {
    let batch = random_batch(2, 3);
    let distance = |precision| {
        let mut engine = Setup { precision, ..Setup::of("llama") }.load();
        let start = engine.parameters().unwrap();
        for _ in 0..5 {
            update(&mut engine, &batch, AdamW { lr: 1e-6, ..ADAMW });
        }
        norm(difference(&engine.parameters().unwrap(), &start).values().flatten())
    };
    let ratio = distance(Precision::Bf16) / distance(Precision::F32);
    assert_within("distance moved at 1e-6, bf16 against f32", (ratio - 1.0).abs(), 1e-2);
}

#[test]
fn the_reference_is_the_starting_policy_for_good() {
    let batch = random_batch(2, 3);
    for (family, precision) in families().flat_map(|family| PRECISIONS.map(|p| (family, p))) {
        let mut engine = Setup { precision, ..Setup::of(family) }.load();
        let start = bits(&log_probs(&mut engine, &batch, Weights::Policy));
        assert_eq!(bits(&log_probs(&mut engine, &batch, Weights::Reference)), start);
        (0..5).for_each(|_| train(&mut engine, &batch));
        assert_ne!(bits(&log_probs(&mut engine, &batch, Weights::Policy)), start);
        assert_eq!(bits(&log_probs(&mut engine, &batch, Weights::Reference)), start);
    }
}

#[test]
fn a_gradient_that_is_not_finite_leaves_no_trace() {
    let batch = random_batch(2, 3);
    for precision in PRECISIONS {
        let setup = Setup { precision, ..Setup::of("qwen2") };
        let mut untouched = setup.load();
        (0..2).for_each(|_| train(&mut untouched, &batch));
        for poison in [f32::NAN, f32::INFINITY] {
            let mut engine = setup.load();
            train(&mut engine, &batch);
            let mut poisoned = random_batch(3, 3);
            poisoned[4].logp_slopes[0] = poison;
            let update = update(&mut engine, &poisoned, AdamW { weight_decay: 0.1, ..ADAMW });
            assert!(!update.applied && !update.grad_norm.is_finite());
            train(&mut engine, &batch);
            let name = format!("{precision:?} after {poison}");
            assert_identical(&name, &engine.parameters().unwrap(), &untouched.parameters().unwrap());
        }
    }
}

#[test]
fn skipping_rows_without_gradient_is_still_an_adamw_step() {
    let batch = random_batch(2, 3);
    let change = |second_batch: &[_]| {
        let mut engine = Setup::of("qwen3").load();
        train(&mut engine, &batch);
        let before = engine.parameters().unwrap();
        let update = update(&mut engine, second_batch, ADAMW);
        assert!(update.applied && update.grad_norm == 0.0);
        difference(&engine.parameters().unwrap(), &before)
    };
    assert_each_within("momentum alone", &change(&[]), &change(&[batch[0].scaled(0.0)]), 0.0);
}

#[test]
fn a_norm_limit_of_zero_turns_clipping_off() {
    let batch = random_batch(1, 2);
    let weights = |max_grad_norm| {
        let mut engine = Setup::of("llama").load();
        for example in [batch[0].scaled(1e-3), batch[1].scaled(1e3)] {
            update(&mut engine, &[example], AdamW { max_grad_norm, ..ADAMW });
        }
        engine.parameters().unwrap()
    };
    assert_identical("no limit against a distant one", &weights(0.0), &weights(1e12));
    assert!(weights(0.0) != weights(1.0));
}

#[test]
fn a_gradient_starts_from_zero_whatever_its_buffer_held() {
    let cache_in_gradients = |plan: &mut MemoryPlan| {
        plan.cache_in_gradients = true;
        plan.cache_pages = 0;
    };
    let setup = Setup { longest_row: 100, adjust_plan: cache_in_gradients, ..Setup::of("qwen3") };
    let batch = random_batch(2, 3);
    let expected = setup.gradient([&batch[..]]);
    let mut engine = setup.load();
    sample(&mut engine, &group(&batch[0].prompt, plain(20), 4));
    for held in ["the cache", "a gradient that was not applied"] {
        assert_identical(held, &gradient_of(&mut engine, &batch, TEMPERATURE).values().unwrap(), &expected);
    }
}

/// At this rate, rounding to the nearest bf16 would leave almost every weight as it was.
#[test]
fn one_small_update_teaches_bf16_weights_about_as_much_as_f32_ones() {
    let folder = wide_model();
    let start = TempDir::new().unwrap();
    Setup { precision: Precision::Bf16, ..Setup::at(&folder) }.load().save_model(Some(start.path())).unwrap();
    let mut batch = random_batch(2, 3);
    batch.iter_mut().for_each(|example| example.entropy_slopes.clear());
    let loss = |engine: &mut Engine| {
        let slopes = batch.iter().flat_map(|example| &example.logp_slopes);
        let logp = log_probs(engine, &batch, Weights::Policy);
        slopes.zip(logp).map(|(&slope, logp)| f64::from(slope) * f64::from(logp)).sum::<f64>()
    };
    let [in_f32, in_bf16] = PRECISIONS.map(|precision| {
        let mut engine = Setup { precision, ..Setup::at(&start) }.load();
        update(&mut engine, &batch, AdamW { lr: 1e-6, ..ADAMW });
        let saved = TempDir::new().unwrap();
        engine.save_model(Some(saved.path())).unwrap();
        // Measured in f32, so that only the weights' rounding counts.
        loss(&mut Setup::at(&saved).load()) - loss(&mut Setup::at(&start).load())
    });
    assert_within("the fall of the loss, bf16 against f32", (in_bf16 / in_f32 - 1.0).abs(), 0.1);
}
