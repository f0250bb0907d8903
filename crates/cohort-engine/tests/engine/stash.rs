//! The trainer on the sampler's activations, against the trainer on its own.

use cohort_engine::{Engine, MemoryPlan, Weights};

use crate::compare::{assert_identical, bits};
use crate::fixtures::{Example, families, random_ids};
use crate::setup::{
    ADAMW, PRECISIONS, Setup, TEMPERATURE, gradient_of, group, log_probs, plain, sample_with, train,
};

const FRESH_TOKENS: usize = 1000;

/// Three groups whose prompts begin alike.
fn roll_out(engine: &mut Engine) -> Vec<Example> {
    let mut rng = fastrand::Rng::with_seed(3);
    let start = random_ids(&mut rng, 21);
    let prompts = [3, 30, 9].map(|len| [&start[..], &random_ids(&mut rng, len)].concat());
    let requests = prompts.map(|prompt| group(&prompt, plain(24), 4)).concat();
    let example = |(request, sampled): (_, cohort_engine::Sampled)| {
        let cohort_engine::Request { prompt, .. } = request;
        let logp_slopes = sampled.ids.iter().map(|_| rng.f32() - 0.5).collect();
        Example { prompt, completion: sampled.ids, logp_slopes, entropy_slopes: Vec::new() }
    };
    let sampled = sample_with(&mut engine.sampler_for_update(), &requests);
    requests.into_iter().zip(sampled).map(example).collect()
}

/// Takes two steps with and without a stash, and gives the tokens that were reused.
fn reused(stashing: &Setup, between: fn(&mut Engine, &mut Vec<Example>)) -> usize {
    let mut engines =
        [stashing.load(), Setup { fresh_tokens: 0, adjust_plan: small_batches, ..stashing.clone() }.load()];
    for _ in 0..2 {
        let [with, without] = engines.each_mut().map(|engine| {
            let mut batch = roll_out(engine);
            between(engine, &mut batch);
            let reference = bits(&log_probs(engine, &batch, Weights::Reference));
            let mut gradient = gradient_of(engine, &batch, TEMPERATURE);
            let gradients = gradient.values().unwrap();
            gradient.apply(ADAMW).unwrap();
            (gradients, reference)
        });
        assert_identical("gradient", &with.0, &without.0);
        assert_eq!(with.1, without.1);
    }
    assert_eq!(engines[1].reused_tokens(), 0);
    engines[0].reused_tokens()
}

fn small_batches(plan: &mut MemoryPlan) {
    plan.split.micro_batch_tokens = 150;
}

fn stashing(family: &str) -> Setup {
    Setup { fresh_tokens: FRESH_TOKENS, adjust_plan: small_batches, ..Setup::of(family) }
}

#[test]
fn the_gradient_is_the_same_to_the_bit_however_much_is_stashed() {
    let plans: [fn(&mut MemoryPlan); 3] = [
        small_batches,
        |plan| {
            small_batches(plan);
            plan.stash_layers = 1;
        },
        |plan| {
            small_batches(plan);
            plan.stash_layers = 0;
            plan.cache_pages = 0;
        },
    ];
    for (family, precision) in families().flat_map(|family| PRECISIONS.map(|precision| (family, precision))) {
        for adjust_plan in plans {
            assert!(reused(&Setup { precision, adjust_plan, ..stashing(family) }, |_, _| ()) > 600);
        }
    }
}

#[test]
fn what_the_stash_lacks_is_computed() {
    let all = reused(&stashing("qwen3"), |_, _| ());
    assert_eq!(reused(&Setup { fresh_tokens: 100, ..stashing("qwen3") }, |_, _| ()), 0);
    let one_group_edited = reused(&stashing("qwen3"), |_, batch| {
        let last = batch.iter_mut().max_by(|a, b| a.prompt.cmp(&b.prompt)).unwrap();
        last.completion[5] ^= 1;
    });
    assert!(0 < one_group_edited && one_group_edited < all, "{one_group_edited} of {all}");
}

#[test]
fn an_update_outdates_the_stash() {
    let update_first = |engine: &mut Engine, batch: &mut Vec<Example>| train(engine, batch);
    assert!(reused(&stashing("llama"), update_first) > 0);
}

#[test]
fn a_batch_that_had_no_update_leaves_the_stash_to_the_next() {
    let setup = Setup { fresh_tokens: 450, ..stashing("llama") };
    let mut engine = setup.load();
    sample_with(&mut engine.sampler_for_update(), &group(&[1, 2, 3], plain(100), 4));
    log_probs(&mut engine, &[], Weights::Policy);
    let batch = roll_out(&mut engine);
    train(&mut engine, &batch);
    assert!(engine.reused_tokens() > 300, "{}", engine.reused_tokens());
}

#[test]
fn sequences_that_were_preempted_are_found_in_the_stash() {
    let few_pages = |plan: &mut MemoryPlan| {
        small_batches(plan);
        plan.cache_pages = 0;
    };
    let setup = Setup { longest_row: 80, fresh_tokens: 5000, adjust_plan: few_pages, ..Setup::of("qwen3") };
    let mut engine = setup.load();
    let mut sampler = engine.sampler_for_update();
    sample_with(&mut sampler, &group(&[1, 2, 3], plain(60), 4));
    assert!(sampler.stats().preemptions > 0);
    assert_eq!(reused(&setup, |_, _| ()), reused(&stashing("qwen3"), |_, _| ()));
}

#[test]
fn the_stash_keeps_to_the_budget() {
    let roomy = Setup { fresh_tokens: 100_000, ..Setup::of("llama") };
    let full = roomy.plan().unwrap();
    let tight = Setup { budget_bytes: full.total_bytes() - 1, ..roomy }.plan().unwrap();
    assert!(tight.stash_tokens > 0 && tight.stash_layers < full.stash_layers, "{tight:?}");
    assert!(tight.total_bytes() < full.total_bytes());
}
