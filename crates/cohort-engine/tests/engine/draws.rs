//! Tokens are drawn from the distribution that the trainer sees, narrowed as asked.

use std::collections::BTreeSet;

use cohort_engine::{Engine, Sampling, TokenRow, Weights, random_key, uniform};

use crate::fixtures::TOKENIZER_SIZE;
use crate::setup::{Setup, group, plain, sample};

const PROMPT: [u32; 4] = [7, 100, 33, 250];
const DRAWS: usize = 4000;

/// Each id that can be decoded, likeliest first, with its share of the whole output layer's probability.
fn next_tokens(engine: &mut Engine, temperature: f32) -> Vec<(u32, f64)> {
    let ids: Vec<u32> = (0..TOKENIZER_SIZE as u32).collect();
    let rows: Vec<_> = ids.chunks(1).map(|completion| TokenRow { prompt: &PROMPT, completion }).collect();
    let scores = engine.score(&rows, temperature, Weights::Policy).unwrap();
    let mut tokens: Vec<_> = (0..).zip(scores.iter().map(|scores| f64::from(scores.logp[0]).exp())).collect();
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    tokens
}

fn mass(tokens: &[(u32, f64)]) -> f64 {
    tokens.iter().map(|(_, probability)| probability).sum()
}

/// Pearson's test that `drawn` follows `tokens`, at five standard deviations.
fn assert_distributed(name: &str, drawn: &[u32], tokens: &[(u32, f64)]) {
    assert!(drawn.iter().all(|id| tokens.iter().any(|token| token.0 == *id)), "{name}: drew an excluded id");
    let scale = drawn.len() as f64 / mass(tokens);
    let term = |&(id, probability): &(u32, f64)| {
        let count = drawn.iter().filter(|&&other| other == id).count() as f64;
        (count - scale * probability).powi(2) / (scale * probability)
    };
    let chi_square = tokens.iter().map(term).sum::<f64>();
    let degrees = tokens.len() as f64 - 1.0;
    println!("{name}: chi-square {chi_square:.1} on {degrees} degrees of freedom");
    assert!(chi_square <= degrees + 5.0 * (2.0 * degrees).sqrt(), "{name}: {chi_square} on {degrees}");
}

#[test]
fn draws_follow_temperature_top_k_top_p_and_min_p() {
    let mut engine = Setup::of("qwen2").load();
    for (temperature, top_k, top_p, min_p) in [
        (1.5, 0, 1.0, 0.0),
        (0.6, 9, 1.0, 0.0),
        (0.8, 0, 0.5, 0.0),
        (1.0, 20, 0.6, 0.0),
        (1.5, 5000, 1.0, 0.0),
        (0.7, 0, 1.0, 0.1),
        (1.3, 60, 0.9, 0.3),
    ] {
        let mut tokens = next_tokens(&mut engine, temperature);
        tokens.truncate(if top_k == 0 { TOKENIZER_SIZE } else { top_k });
        let enough = (1..=tokens.len()).find(|&len| mass(&tokens[..len]) >= f64::from(top_p) * mass(&tokens));
        tokens.truncate(enough.unwrap());
        let least = f64::from(min_p) * tokens[0].1;
        tokens.retain(|&(_, probability)| probability >= least);

        let results = sample(
            &mut engine,
            &group(&PROMPT, Sampling { temperature, top_k, top_p, min_p, max_tokens: 1 }, DRAWS),
        );
        let drawn: Vec<_> = results.iter().map(|sampled| sampled.ids[0]).collect();
        assert_distributed(
            &format!("temperature {temperature}, top-k {top_k}, top-p {top_p}, min-p {min_p}"),
            &drawn,
            &tokens,
        );
    }
}

#[test]
fn greedy_and_the_narrowest_draws_take_the_likeliest_token() {
    let mut engine = Setup::of("llama").load();
    let likeliest = next_tokens(&mut engine, 1.0)[0].0;
    for sampling in [
        Sampling { temperature: 0.0, ..plain(1) },
        Sampling { temperature: 1e-4, ..plain(1) },
        Sampling { top_k: 1, ..plain(1) },
        Sampling { top_p: 1e-6, ..plain(1) },
        Sampling { min_p: 1.0, ..plain(1) },
    ] {
        for sampled in sample(&mut engine, &group(&PROMPT, sampling, 20)) {
            assert_eq!(sampled.ids, [likeliest]);
            assert!(sampled.logprobs[0].is_finite());
        }
    }
}

/// So hot that every id is as likely as any other: tokens repeat only if their random numbers do.
#[test]
fn each_position_draws_afresh_and_never_past_the_tokenizer() {
    let mut engine = Setup::of("qwen2").load();
    assert!(
        mass(&next_tokens(&mut engine, 1e4)) < 0.9,
        "the output layer should be wider than the tokenizer"
    );
    let results =
        sample(&mut engine, &group(&PROMPT, Sampling { temperature: 1e4, ..plain(DRAWS / 20) }, 20));
    let drawn: Vec<_> = results.into_iter().flat_map(|sampled| sampled.ids).collect();
    let flat: Vec<_> = (0..TOKENIZER_SIZE as u32).map(|id| (id, 1.0)).collect();
    assert_distributed("along completions", &drawn, &flat);
}

#[test]
fn neighbouring_keys_are_distinct_and_uniform() {
    let keys: BTreeSet<_> = (0..4096).map(|n| random_key(&[n % 16, n / 16 % 16, n / 256])).collect();
    assert_eq!(keys.len(), 4096);
    let bins: Vec<_> = keys.into_iter().map(|key| (uniform(key) * 50.0) as u32).collect();
    assert_distributed("uniform", &bins, &Vec::from_iter((0..50).map(|bin| (bin, 1.0))));
}
