//! Weights become bf16 by one rule, so the sampler, the reference and the saved model agree on them.

use serde_json::Value;

use crate::runs::{column, workspace};
use crate::support::model;

/// The rate of the published recipes. One update at it is far less than a step of bf16.
const SMALL_UPDATES: &str = "precision=bf16 optimizer.lr=1e-6";

#[test]
fn the_saved_model_keeps_one_small_update_as_the_sampler_had_it() {
    let scratch = workspace(6, 0);
    for family in ["llama", "qwen2"] {
        let start = format!("model={}", model(family));
        let [one_step, two_steps] = [1, 2].map(|steps| {
            let name = format!("{family}-{steps}");
            scratch.try_train_with(&name, &format!("{SMALL_UPDATES} steps={steps}"), &[&start]).ok();
            name
        });
        let run = scratch.finished(&two_steps);
        let after_one_update: Vec<&Value> = run.rollouts_of(2);
        let score = |folder: &str| scratch.logprobs(folder, "precision=bf16", &after_one_update);
        let sampled = column(after_one_update.iter().copied(), "logprobs");
        assert_eq!(score(&format!("{one_step}/model")), sampled, "{family}");
        assert_ne!(score(&model(family)), sampled, "{family}");
    }
}

/// The files of `qwen2` are f32, so loading has to round them.
#[test]
fn the_kl_term_starts_at_zero_and_sees_one_small_update() {
    let scratch = workspace(6, 0);
    let run = scratch.train("run", &format!("{SMALL_UPDATES} algorithm.kl_coef=0.04"));
    let kl = run.metric("kl");
    assert!(kl[0] == 0.0 && kl[1] > 0.0, "{kl:?}");
}
