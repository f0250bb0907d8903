//! The trainer on the sampler's activations, against the trainer on its own.

use cohort_engine::{Engine, MemoryPlan, Weights};

use crate::compare::{assert_identical, bits};
use crate::fixtures::{Example, FAMILIES, random_ids};
use crate::setup::{ADAMW, PRECISIONS, Setup, TEMPERATURE, accumulate, group, log_probs, plain, sample};

const FRESH_TOKENS: usize = 1000;

/// Three groups whose prompts begin alike.
fn roll_out(engine: &mut Engine) -> Vec<Example> {
    let mut rng = fastrand::Rng::with_seed(3);
    let start = random_ids(&mut rng, 21);
    let prompts = [3, 30, 9].map(|len| [&start[..], &random_ids(&mut rng, len)].concat());
    let requests = prompts.map(|prompt| group(&prompt, plain(24), 4)).concat();
    engine.expect_update().unwrap();
    let example = |(request, sampled): (_, cohort_engine::Sampled)| {
        let cohort_engine::Request { prompt, .. } = request;
        let logp_slopes = sampled.ids.iter().map(|_| rng.f32() - 0.5).collect();
        Example { prompt, completion: sampled.ids, logp_slopes, entropy_slopes: Vec::new() }
    };
    let sampled = sample(engine, &requests);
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
            accumulate(engine, &batch, TEMPERATURE);
            let gradients = engine.gradients().unwrap();
            engine.update(ADAMW).unwrap();
            (gradients, reference)
        });
        assert_identical("gradient", &with.0, &without.0);
        assert_eq!(with.1, without.1);
    }
    assert_eq!(engines[1].reused_tokens(), 0);
    engines[0].reused_tokens()
}

fn small_batches(plan: &mut MemoryPlan) {
    plan.micro_batch_tokens = 150;
}

fn stashing(family: &str) -> Setup {
    Setup { fresh_tokens: FRESH_TOKENS, adjust_plan: small_batches, ..Setup::of(family) }
}

#[test]
fn the_gradient_is_the_same_to_the_bit_however_much_is_stashed() {
    let plans: [fn(&mut MemoryPlan); 3] = [
        small_batches,
        |plan| (plan.micro_batch_tokens, plan.stash_layers) = (150, 1),
        |plan| (plan.micro_batch_tokens, plan.stash_layers, plan.cache_pages) = (150, 0, 0),
    ];
    for (family, precision) in
        FAMILIES.into_iter().flat_map(|family| PRECISIONS.map(|precision| (family, precision)))
    {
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
    let update_first = |engine: &mut Engine, batch: &mut Vec<Example>| {
        accumulate(engine, batch, TEMPERATURE);
        engine.update(ADAMW).unwrap();
    };
    assert!(reused(&stashing("llama"), update_first) > 0);
}

#[test]
fn the_stash_keeps_to_the_budget() {
    let roomy = Setup { fresh_tokens: 100_000, ..Setup::of("llama") };
    let full = roomy.plan().unwrap();
    let tight = Setup { budget_bytes: full.total_bytes() - 1, ..roomy }.plan().unwrap();
    assert!(tight.stash_tokens > 0 && tight.stash_layers < full.stash_layers, "{tight:?}");
    assert!(tight.total_bytes() < full.total_bytes());
}
