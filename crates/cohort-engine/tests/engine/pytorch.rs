//! Scores, gradients and AdamW steps against those that transformers and PyTorch recorded in f32.

use cohort_engine::{AdamW, Engine, Precision, Weights};
use cohort_ops::Reference;
use serde_json::json;

use crate::compare::{assert_each_within, assert_within, difference, largest_gap, norm};
use crate::fixtures::{
    PLAIN_FAMILIES, RECURRENT, WITH_EXPERTS, edited, families, in_bf16_files, recorded, recorded_bf16_error,
    recorded_tensors,
};
use crate::setup::{ADAMW, Setup, gradient_of, rows};

/// Runs `check(name, family, engine)` for each family, on some backends.
type Backends = fn(Precision, &dyn Fn(&str, &str, &mut Engine));

/// Each instruction set, and the plain backend.
fn on_cpu(precision: Precision, check: &dyn Fn(&str, &str, &mut Engine)) {
    // In bf16 a token may go to another expert. `experts.rs` has the comparison that rules this out.
    for family in families().filter(|family| precision == Precision::F32 || !WITH_EXPERTS.contains(family)) {
        let folder =
            if precision == Precision::Bf16 { in_bf16_files(family) } else { edited(family, json!({})) };
        let setup = Setup { precision, ..Setup::at(&folder) };
        let mut plain = setup.load_with(Box::new(Reference::new(precision)), setup.plan().unwrap()).unwrap();
        check(&format!("{family} {precision:?} reference"), family, &mut plain);
        for (name, setup) in setup.on_every_isa() {
            check(&format!("{family} {name}"), family, &mut setup.load());
        }
    }
}

fn on_gpu(precision: Precision, check: &dyn Fn(&str, &str, &mut Engine)) {
    for family in families() {
        let setup = Setup { precision, on_gpu: true, ..Setup::of(family) };
        check(&format!("{family} {precision:?} GPU"), family, &mut setup.load());
    }
}

fn check_scores(backends: Backends, precision: Precision, limit: f64) {
    backends(precision, &|name, family, engine| {
        let recorded = recorded(family);
        for expected in &recorded.scores {
            let scores = engine.score(&rows(&recorded.rows), expected.temperature, Weights::Policy).unwrap();
            let (logp, entropy): (Vec<_>, Vec<_>) =
                scores.into_iter().map(|row| (row.logp, row.entropy)).unzip();
            let name = format!("{name} at temperature {}", expected.temperature);
            assert_within(
                &format!("{name}, logp"),
                largest_gap(&logp.concat(), &expected.logp.concat()),
                limit,
            );
            let gap = largest_gap(&entropy.concat(), &expected.entropy.concat());
            assert_within(&format!("{name}, entropy"), gap, limit);
        }
    });
}

fn check_gradients(backends: Backends, precision: Precision, limit: fn(&str) -> f64) {
    backends(precision, &|name, family, engine| {
        let recorded = recorded(family);
        let gradient = gradient_of(engine, &recorded.rows, recorded.gradient_temperature).values().unwrap();
        let expected = recorded_tensors(family, "gradient");
        assert_each_within(&format!("{name}, gradient"), &gradient, &expected, limit(family));
    });
}

#[test]
fn scores_match() {
    check_scores(on_cpu, Precision::F32, 1e-4);
}

#[test]
fn every_parameters_gradient_matches() {
    check_gradients(on_cpu, Precision::F32, |_| 1e-3);
}

/// The bf16 limits are about what PyTorch loses on these models when it computes in bf16.
#[test]
fn bf16_scores_stay_near() {
    check_scores(on_cpu, Precision::Bf16, 2e-1);
}

#[test]
fn bf16_gradients_stay_near() {
    // On the recurrent model PyTorch loses more. Our worst parameter is held to its average one.
    let limit =
        |family: &str| if family == RECURRENT { recorded_bf16_error("recurrent", "gradient") } else { 1e-1 };
    check_gradients(on_cpu, Precision::Bf16, limit);
}

#[test]
fn ten_adamw_steps_match() {
    check_steps(on_cpu);
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_gpu_keeps_the_same_limits_in_f32() {
    check_scores(on_gpu, Precision::F32, 1e-4);
    check_gradients(on_gpu, Precision::F32, |_| 1e-3);
    check_steps(on_gpu);
}

/// Unlike the CPU, a GPU also stores activations in bf16. So does PyTorch, which is therefore the yardstick.
#[test]
#[ignore = "needs Linux and g++"]
fn a_gpu_loses_no_more_in_bf16_than_pytorch_does() {
    check_bf16_on_gpu("attention", &PLAIN_FAMILIES);
    check_bf16_on_gpu("recurrent", &[RECURRENT]);
}

fn check_bf16_on_gpu(models: &str, families: &[&str]) {
    let mut errors = Vec::new();
    let mut gradient_errors = Vec::new();
    for family in families {
        let folder = in_bf16_files(family);
        let mut engine = Setup { precision: Precision::Bf16, on_gpu: true, ..Setup::at(&folder) }.load();
        let recorded = recorded(family);
        for exact in &recorded.scores {
            let scores = engine.score(&rows(&recorded.rows), exact.temperature, Weights::Policy).unwrap();
            let pairs = scores.iter().flat_map(|row| &row.logp).zip(exact.logp.concat());
            errors.extend(pairs.map(|(ours, exact)| f64::from(ours - exact).abs()));
        }
        let gradient =
            gradient_of(&mut engine, &recorded.rows, recorded.gradient_temperature).values().unwrap();
        let exact = recorded_tensors(family, "gradient");
        let gaps = difference(&gradient, &exact);
        gradient_errors.extend(gaps.iter().map(|(name, gap)| norm(gap) / norm(&exact[name])));
    }
    for (kind, errors) in [("logp", errors), ("gradient", gradient_errors)] {
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        assert_within(&format!("{models}, {kind}"), mean, recorded_bf16_error(models, kind));
    }
}

/// The steps have weight decay, and about half of them are clipped.
fn check_steps(backends: Backends) {
    backends(Precision::F32, &|name, family, engine| {
        let recorded = recorded(family);
        let adamw = AdamW {
            lr: recorded.lr,
            weight_decay: recorded.weight_decay,
            max_grad_norm: recorded.max_grad_norm,
            ..ADAMW
        };
        let start = engine.parameters().unwrap();
        for step in &recorded.steps {
            let batch: Vec<_> = step.rows.iter().map(|&row| recorded.rows[row].scaled(step.scale)).collect();
            let norm =
                gradient_of(engine, &batch, recorded.gradient_temperature).apply(adamw).unwrap().grad_norm;
            assert!(
                (norm / step.grad_norm - 1.0).abs() < 1e-3,
                "{name}: norm {norm}, not {}",
                step.grad_norm
            );
        }
        let change = difference(&engine.parameters().unwrap(), &start);
        assert_each_within(&format!("{name}, ten steps"), &change, &recorded_tensors(family, "change"), 2e-2);
    });
}
