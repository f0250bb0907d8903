//! Several ranks, here threads, against one.

use cohort_cuda::Cuda;
use cohort_engine::{AdamW, MemoryPlan, ModelConfig, Precision, Ranks, Weights, Workload};
use serde_json::json;

use crate::compare::{Tensors, assert_each_within, assert_within, bits, difference, largest_gap};
use crate::fixtures::{Example, edited, random_batch};
use crate::setup::{ADAMW, Setup, group, log_probs, plain, sample, update};

/// Takes three steps on its share of the rows, sampling and scoring in between. Gives the change in the weights,
/// and the policy's log-probabilities.
fn train(setup: &Setup, rows: &[Example]) -> (Tensors, Vec<f32>) {
    let mut engine = setup.load();
    let probe = random_batch(1, 2);
    let start = engine.parameters().unwrap();
    let reference = log_probs(&mut engine, &probe, Weights::Policy);
    for _ in 0..3 {
        sample(&mut engine, &group(&[1, 2, 3], plain(20), 2));
        assert_eq!(bits(&log_probs(&mut engine, &probe, Weights::Reference)), bits(&reference));
        assert!(update(&mut engine, rows, AdamW { weight_decay: 0.5, ..ADAMW }).applied);
    }
    (difference(&engine.parameters().unwrap(), &start), log_probs(&mut engine, &probe, Weights::Policy))
}

#[test]
fn shards_a_parked_reference_and_a_cache_in_the_gradients_change_nothing() {
    let batch = random_batch(3, 3);
    let setup = Setup { longest_row: 200, ..Setup::of("qwen2") };
    let (change, logp) = train(&setup, &batch);
    let adjust_plan = |plan: &mut MemoryPlan| {
        plan.parks_reference = true;
        plan.cache_in_gradients = true;
        plan.cache_pages = 13;
    };
    // The last of three ranks has no rows.
    for shares in [&[&batch[..]][..], &[&batch[..3], &batch[3..], &[]]] {
        let results: Vec<_> = std::thread::scope(|scope| {
            let start = |(ranks, rows): (Ranks, &&[Example])| {
                let setup = Setup { ranks, adjust_plan, ..setup.clone() };
                let rows = rows.to_vec();
                scope.spawn(move || train(&setup, &rows))
            };
            let threads: Vec<_> =
                Ranks::of_threads(shares.len()).into_iter().zip(shares).map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_each_within("change", &results[0].0, &change, 1e-3);
        assert_within("logp", largest_gap(&results[0].1, &logp), 1e-4);
        assert!(results.iter().all(|result| bits(&result.1) == bits(&results[0].1)));
    }
}

/// `mc-grpo-math-qwen2.5-7b`: 16 prompts of 512 tokens, 3 samples of 3,072, and a KL term.
#[test]
fn the_published_recipe_for_7b_fits_on_four_80_gb_gpus_and_not_on_two() {
    let shape = json!({
        "vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28,
        "num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": false, "max_position_embeddings": 32_768,
    });
    let config = ModelConfig::read(edited("qwen2", shape).path()).unwrap();
    assert_eq!(config.parameters(), 7_615_616_512);
    let plan = |ranks| {
        let workload = Workload::Training {
            longest_row: 3584,
            sequences: 48 / ranks,
            reference: true,
            ranks,
            fresh_tokens: 0,
            group: None,
        };
        MemoryPlan::new(&config, Cuda::profile_for(Precision::Bf16), &workload, 76_000_000_000, None)
    };
    let on_four = plan(4).unwrap();
    println!("{on_four}");
    assert!(on_four.parks_reference && on_four.total_bytes() <= 76_000_000_000);
    assert_eq!(on_four.cache_pages, 12 * 3584 / 16, "no sequence has to wait");
    assert!(plan(2).unwrap_err().to_string().contains("more devices"));
}
