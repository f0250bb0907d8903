//! The memory plan.

use cohort_engine::{GroupTokens, MemoryPlan, ModelConfig, Precision, Weights, Workload};
use serde_json::json;

use crate::compare::{assert_each_within, assert_refused, assert_same_samples, bits};
use crate::fixtures::{edited, random_batch};
use crate::setup::{Setup, group, log_probs, plain, sample};

#[test]
fn a_budget_that_cannot_fit_is_refused() {
    assert_refused(Setup { budget_bytes: 100_000, ..Setup::of("llama") }.plan(), "memory");
}

#[test]
fn the_smallest_budget_that_fits_gives_the_same_results() {
    let roomy = Setup::of("qwen3");
    let mut tight = roomy.clone();
    for cut in (0..30).rev().map(|bit| 1 << bit) {
        let smaller = Setup { budget_bytes: tight.budget_bytes - cut, ..roomy.clone() };
        if let Ok(plan) = smaller.plan() {
            assert!(plan.total_bytes() <= smaller.budget_bytes, "{plan}");
            tight = smaller;
        }
    }
    assert!(tight.plan().unwrap().split.recompute);

    let batch = random_batch(7, 5);
    assert_each_within("gradient", &tight.gradient([&batch[..]]), &roomy.gradient([&batch[..]]), 2e-5);
    let requests = group(&[1, 2, 3], plain(roomy.longest_row - 3), 3);
    assert_same_samples(
        "samples",
        &sample(&mut tight.load(), &requests),
        &sample(&mut roomy.load(), &requests),
    );
}

#[test]
fn an_engine_for_inference_needs_less_and_gives_the_same_results() {
    let setup = Setup { precision: Precision::Bf16, ..Setup::of("qwen2") };
    let workload = Workload::Inference { longest_row: setup.longest_row, sequences: setup.sequences };
    let config = ModelConfig::read(&setup.folder).unwrap();
    let plan =
        MemoryPlan::new(&config, setup.backend().profile(), &workload, setup.budget_bytes, None).unwrap();
    assert!(plan.total_bytes() < setup.plan().unwrap().total_bytes());

    let batch = random_batch(3, 3);
    let requests = group(&batch[0].prompt, plain(20), 3);
    let [inference, training] =
        [setup.load_with(setup.backend(), plan).unwrap(), setup.load()].map(|mut engine| {
            (bits(&log_probs(&mut engine, &batch, Weights::Policy)), sample(&mut engine, &requests))
        });
    assert_eq!(inference.0, training.0);
    assert_same_samples("inference", &inference.1, &training.1);
}

/// `checks/test_memory.py` shows that the process keeps to the plan.
#[test]
fn the_plan_does_not_grow_with_tokens_times_vocabulary() {
    let vocabulary = 150_000;
    let longest_row = 32_000;
    let folder = edited("qwen2", json!({"vocab_size": vocabulary, "max_position_embeddings": longest_row}));
    let all_logits_in_bf16 = 2 * vocabulary * longest_row as u64;
    let plan =
        Setup { longest_row, sequences: 2, budget_bytes: u64::MAX, ..Setup::at(&folder) }.plan().unwrap();
    assert!(plan.total_bytes() < all_logits_in_bf16 / 10, "{plan}");
}

#[test]
fn where_a_group_does_not_fit_layers_are_computed_twice_only_if_most_prompts_are_long() {
    let plan = |usual_prompt, budget_bytes| {
        let group = Some(GroupTokens { prompt: 1900, usual_prompt, completions: 16 * 100 });
        Setup { longest_row: 2000, sequences: 1, group, budget_bytes, ..Setup::of("qwen2") }.plan().unwrap()
    };
    let ample = plan(1900, 1 << 30).split;
    assert!(!ample.recompute && ample.stretched_tokens == 3500);

    let one_row = Some(GroupTokens { prompt: 1900, usual_prompt: 1900, completions: 100 });
    let tight = Setup { longest_row: 2000, sequences: 1, group: one_row, ..Setup::of("qwen2") };
    let budget = tight.plan().unwrap().total_bytes();
    let mostly_long = plan(1900, budget);
    assert!(mostly_long.split.recompute && mostly_long.split.stretched_tokens > 2100);
    assert!(mostly_long.total_bytes() <= budget && !plan(50, budget).split.recompute);
}

/// Qwen3-8B. A run takes 95% of what a card has free, and its display and context take some of that.
#[test]
fn an_adapter_on_8b_in_four_bits_fits_on_a_12_gb_gpu() {
    let shape = serde_json::json!({
        "vocab_size": 151_936, "hidden_size": 4096, "num_hidden_layers": 36, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 12_288, "max_position_embeddings": 40_960,
        "tie_word_embeddings": false, "layer_types": null,
    });
    let mut config =
        cohort_engine::ModelConfig::read(crate::fixtures::edited("qwen3", shape).path()).unwrap();
    assert_eq!(config.parameters(), 8_190_735_360);
    config.quantize();
    let plan = crate::experts::plan_with_adapter(&mut config, 7, 2048, 11_000_000_000);
    println!("{plan}, {} pages", plan.cache_pages);
    assert!(plan.cache_pages >= 4 * 2048 / 16, "at least 4 of the longest rows are sampled at once");
}
