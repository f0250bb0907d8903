//! What the sampler of a model with recurrent layers shares, though it keeps only a few states.

use std::collections::BTreeMap;

use cohort_engine::{Request, Sampler, TokenRow, Weights};

use crate::compare::bits;
use crate::fixtures::{RECURRENT, random_ids};
use crate::setup::{Setup, group, plain, sample_with};

const REPLY: usize = 10;

/// How many tokens it computes for them.
fn cost(sampler: &mut Sampler, requests: &[Request]) -> usize {
    let before = sampler.stats().computed_tokens;
    sample_with(sampler, requests);
    sampler.stats().computed_tokens - before
}

#[test]
fn a_group_computes_its_prompt_once_and_all_groups_their_common_start() {
    let rng = &mut fastrand::Rng::with_seed(3);
    let system = random_ids(rng, 200);
    let group_of = |question: u32| group(&[&system[..], &[question; 37]].concat(), plain(REPLY), 8);
    let requests = Vec::from_iter((0..6).flat_map(group_of));
    for sequences in [64, 8, 3, 1] {
        let mut engine = Setup { sequences, ..Setup::of(RECURRENT) }.load();
        // Each sequence computes its prompt's last token, and not its own last.
        assert_eq!(cost(&mut engine.sampler(), &requests), 200 + 6 * 36 + 48 * REPLY, "{sequences} at once");
    }
}

#[test]
fn a_turn_goes_on_from_the_one_before() {
    let rng = &mut fastrand::Rng::with_seed(4);
    let mut engine = Setup { sequences: 4, ..Setup::of(RECURRENT) }.load();
    let mut sampler = engine.sampler();
    let mut requests = group(&random_ids(rng, 50), plain(REPLY), 4);
    let turns = 5;
    for _ in 0..turns {
        let replies = sample_with(&mut sampler, &requests);
        for (request, reply) in requests.iter_mut().zip(replies) {
            request.prompt.extend(reply.ids.into_iter().chain(random_ids(rng, 7)));
        }
    }
    assert_eq!(sampler.stats().computed_tokens, 49 + 4 * (turns * REPLY + (turns - 1) * 7));
}

/// A template that drops the thinking of earlier turns parts from the last prompt just before its end.
#[test]
fn a_history_that_is_written_anew_costs_no_more_with_each_turn() {
    let rng = &mut fastrand::Rng::with_seed(5);
    let mut engine = Setup { longest_row: 800, ..Setup::of(RECURRENT) }.load();
    let mut sampler = engine.sampler();
    let turn_len = 70;
    let mut history = Vec::new();
    for _ in 0..10 {
        history.extend(random_ids(rng, turn_len));
        let prompt = [&history[..], &[1, 2, 3]].concat();
        assert!(cost(&mut sampler, &group(&prompt, plain(REPLY), 1)) <= 2 * turn_len + 3 + REPLY);
    }
}

/// Requests come and go at random, and go on from any part of what came before, with few states and few pages.
#[test]
fn no_state_leaks_from_one_sequence_to_another() {
    for (seed, sequences) in [1, 2, 3, 6].into_iter().enumerate() {
        let rng = &mut fastrand::Rng::with_seed(seed as u64);
        let setup = Setup { sequences, longest_row: 200, ..Setup::of(RECURRENT) };
        let mut engine = Setup { adjust_plan: |plan| plan.cache_pages = 20, ..setup }.load();
        let mut sampler = engine.sampler();
        let mut texts = vec![random_ids(rng, 90)];
        let mut open = BTreeMap::new();
        let mut done = Vec::new();
        while done.len() < 80 {
            if open.len() < 8 && rng.u8(..3) == 0 {
                let text = &texts[rng.usize(texts.len().saturating_sub(4)..texts.len())];
                let kept = if rng.bool() { text.len() } else { rng.usize(1..=text.len()) };
                let added = rng.usize(..20);
                let prompt = [&text[..kept.min(150)], &random_ids(rng, added)].concat();
                for request in group(&prompt, plain(rng.usize(1..30)), rng.usize(1..4)) {
                    open.insert(sampler.submit(request).unwrap(), prompt.clone());
                }
            }
            if rng.u8(..40) == 0
                && let Some((id, _)) = open.pop_first()
            {
                sampler.cancel(id);
            }
            for (id, sampled) in sampler.poll().unwrap() {
                let prompt = open.remove(&id).unwrap();
                texts.push([&prompt[..], &sampled.ids].concat());
                done.push((prompt, sampled));
            }
        }
        drop(sampler);
        for (prompt, sampled) in &done {
            let scores = engine.score(&[TokenRow { prompt, completion: &sampled.ids }], 1.0, Weights::Policy);
            assert_eq!(bits(&scores.unwrap()[0].logp), bits(&sampled.logprobs), "{sequences} at once");
        }
    }
}
