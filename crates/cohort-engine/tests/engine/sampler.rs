//! The sampler agrees with the trainer to the bit, whatever else it is doing.

use std::collections::BTreeMap;

use cohort_engine::{Finish, Precision, Request, Sampling, TokenRow, Weights};
use cohort_ops::PAGE_TOKENS;

use crate::compare::{assert_refused, assert_same_samples, assert_within, bits, largest_gap};
use crate::fixtures::{families, random_ids, wide_model};
use crate::setup::{PRECISIONS, Setup, drain, group, plain, sample, sample_with, submit};

const GROUP: usize = 2;

/// Prompts that end before, at and after a page boundary and extend one another, under each way of drawing.
fn mixed_requests() -> Vec<Request> {
    let rng = &mut fastrand::Rng::with_seed(2);
    let text = random_ids(rng, 270);
    let forked = [&text[..40], &random_ids(rng, 23)].concat();
    [
        (&text[..1], plain(20)),
        (&text[..2 * PAGE_TOKENS - 1], Sampling { temperature: 0.0, ..plain(5) }),
        (&text[..2 * PAGE_TOKENS], Sampling { temperature: 0.6, top_k: 7, ..plain(1) }),
        (&text[..2 * PAGE_TOKENS + 1], Sampling { temperature: 1.3, top_p: 0.8, ..plain(40) }),
        (&forked[..], plain(70)),
        (&text[..], Sampling { top_k: 50, top_p: 0.9, ..plain(19) }),
    ]
    .into_iter()
    .flat_map(|(prompt, sampling)| group(prompt, sampling, GROUP))
    .collect()
}

fn assert_trainer_agrees(model: &str, setup: &Setup, requests: &[Request]) {
    for (name, setup) in
        PRECISIONS.iter().flat_map(|&precision| Setup { precision, ..setup.clone() }.on_every_isa())
    {
        let mut engine = setup.load();
        let results = sample(&mut engine, requests);
        for (requests, results) in requests.chunks(GROUP).zip(results.chunks(GROUP)) {
            let Request { prompt, sampling, .. } = &requests[0];
            let rows: Vec<_> =
                results.iter().map(|sampled| TokenRow { prompt, completion: &sampled.ids }).collect();
            let scores = engine.score(&rows, sampling.temperature, Weights::Policy).unwrap();
            for (sampled, scores) in results.iter().zip(scores) {
                assert_eq!(sampled.logprobs.len(), sampling.max_tokens);
                assert_eq!(
                    bits(&sampled.logprobs),
                    bits(&scores.logp),
                    "{model} {name}, prompt of {}",
                    prompt.len()
                );
            }
        }
    }
}

#[test]
fn log_probs_equal_the_trainers_to_the_bit() {
    for family in families() {
        assert_trainer_agrees(family, &Setup::of(family), &mixed_requests());
    }
    assert_trainer_agrees("wide", &Setup::at(&wide_model()), &mixed_requests());
}

#[test]
fn log_probs_equal_the_trainers_after_a_prompt_that_takes_several_passes() {
    let prompt = random_ids(&mut fastrand::Rng::with_seed(6), 1100);
    for family in ["qwen2", "gemma3", "qwen3_5_moe_text"] {
        let setup = Setup { longest_row: 1200, ..Setup::of(family) };
        assert_trainer_agrees(family, &setup, &group(&prompt, plain(9), GROUP));
    }
}

fn bf16(family: &str) -> Setup {
    Setup { precision: Precision::Bf16, ..Setup::of(family) }
}

#[test]
fn results_do_not_depend_on_batching_or_order() {
    ["qwen3", "qwen3_5_moe_text"].into_iter().for_each(check_batching_and_order);
}

fn check_batching_and_order(family: &str) {
    let setup = bf16(family);
    let mut requests = mixed_requests();
    let together = sample(&mut setup.load(), &requests);

    let alone: Vec<_> = requests.chunks(1).flat_map(|request| sample(&mut setup.load(), request)).collect();
    assert_same_samples("alone", &alone, &together);

    let few_at_once = sample(&mut Setup { sequences: 3, ..setup.clone() }.load(), &requests);
    assert_same_samples("three at once", &few_at_once, &together);

    let mut engine = setup.load();
    let mut sampler = engine.sampler();
    let mut finished = BTreeMap::new();
    for request in requests.chunks(1) {
        submit(&mut sampler, request);
        finished.extend(sampler.poll().unwrap());
    }
    finished.extend(drain(&mut sampler));
    assert_same_samples("joining midway", &Vec::from_iter(finished.into_values()), &together);

    requests.reverse();
    let mut reversed = sample_with(&mut sampler, &requests);
    reversed.reverse();
    assert_same_samples("reversed, in a used cache", &reversed, &together);
}

#[test]
fn shared_prefixes_are_computed_and_stored_once() {
    let system_len = 200;
    let question_len = 37;
    let new_tokens = 10;
    let prompts = 3;
    let samples = 8;
    let rng = &mut fastrand::Rng::with_seed(3);
    let system = random_ids(rng, system_len);
    let mut requests = Vec::new();
    for _ in 0..prompts {
        let prompt = [system.clone(), random_ids(rng, question_len)].concat();
        requests.extend(group(&prompt, plain(new_tokens), samples));
    }
    let mut engine = Setup::of("llama").load();
    let mut sampler = engine.sampler();
    sample_with(&mut sampler, &requests);

    let distinct = system_len + prompts * question_len + requests.len() * new_tokens;
    // A page is shared if it is full of shared tokens.
    let system_pages = system_len / PAGE_TOKENS;
    let prompt_len = system_len + question_len;
    let own_pages = (prompt_len % PAGE_TOKENS + new_tokens).div_ceil(PAGE_TOKENS);
    let pages =
        system_pages + prompts * (prompt_len / PAGE_TOKENS - system_pages) + requests.len() * own_pages;
    let stats = sampler.stats();
    println!(
        "{} tokens computed of {distinct} distinct, in {} pages",
        stats.computed_tokens, stats.peak_pages
    );
    // A completion's last token is never computed, and its first few may be another's.
    assert!((distinct - 2 * requests.len()..=distinct).contains(&stats.computed_tokens));
    assert!(stats.peak_pages <= pages);
}

#[test]
fn a_group_waits_one_pass_for_its_prompt() {
    let prompt = random_ids(&mut fastrand::Rng::with_seed(4), 2 * PAGE_TOKENS + 2);
    let mut engine = Setup::of("llama").load();
    let mut sampler = engine.sampler();
    let requests = submit(&mut sampler, &group(&prompt, plain(10), 4));
    let finished: usize = (0..11).map(|_| sampler.poll().unwrap().len()).sum();
    assert_eq!(finished, requests.len());
}

#[test]
fn a_small_cache_preempts_without_changing_results() {
    families().for_each(check_preemption);
}

fn check_preemption(family: &str) {
    const PAGES: usize = 12;
    let rng = &mut fastrand::Rng::with_seed(4);
    let requests: Vec<_> =
        [5, 20, 33].iter().flat_map(|&len| group(&random_ids(rng, len), plain(90), 3)).collect();
    let mut roomy = Setup { longest_row: 128, ..bf16(family) }.load();
    let mut tight =
        Setup { longest_row: 128, adjust_plan: |plan| plan.cache_pages = PAGES, ..bf16(family) }.load();
    let [mut roomy, mut tight] = [roomy.sampler(), tight.sampler()];
    assert_same_samples(
        &format!("{family} in a small cache"),
        &sample_with(&mut tight, &requests),
        &sample_with(&mut roomy, &requests),
    );
    assert_eq!(roomy.stats().preemptions, 0);
    assert!(tight.stats().preemptions > 0);
    assert!(tight.stats().peak_pages <= PAGES);
}

#[test]
fn cancelling_drops_only_that_request() {
    let setup = bf16("llama");
    let requests = mixed_requests();
    let expected = sample(&mut setup.load(), &requests);
    // The first of each group goes: it is the one whose prompt the others wait for.
    for passes_before in [0, 1, 3] {
        let mut engine = setup.load();
        let mut sampler = engine.sampler();
        let ids = submit(&mut sampler, &requests);
        let mut finished: BTreeMap<_, _> = (0..passes_before).flat_map(|_| sampler.poll().unwrap()).collect();
        for id in ids.iter().step_by(GROUP) {
            sampler.cancel(*id);
            finished.remove(id);
        }
        finished.extend(drain(&mut sampler));
        let survivors: Vec<_> = expected.iter().skip(1).step_by(GROUP).cloned().collect();
        assert_same_samples("after cancelling", &Vec::from_iter(finished.into_values()), &survivors);
    }
}

#[test]
fn cancelling_frees_the_cache() {
    let rng = &mut fastrand::Rng::with_seed(5);
    let mut engine =
        Setup { longest_row: 128, adjust_plan: |plan| plan.cache_pages = 12, ..bf16("llama") }.load();
    let mut sampler = engine.sampler();
    for _ in 0..10 {
        let ids = submit(&mut sampler, &group(&random_ids(rng, 70), plain(50), 2));
        assert!((0..3).all(|_| sampler.poll().unwrap().is_empty()));
        ids.into_iter().for_each(|id| sampler.cancel(id));
        assert!(sampler.is_idle());
    }
    assert_eq!(sample_with(&mut sampler, &group(&random_ids(rng, 70), plain(58), 1))[0].ids.len(), 58);
}

#[test]
fn every_end_token_stops_a_completion_and_is_its_last_id() {
    let requests = group(&[1, 2, 3], plain(30), 12);
    let endless = sample(&mut Setup::of("qwen2").load(), &requests);
    let end_tokens = vec![endless[0].ids[0], endless[1].ids[11], endless[2].ids[29]];
    let ended = sample(&mut Setup { end_tokens: end_tokens.clone(), ..Setup::of("qwen2") }.load(), &requests);
    for (ended, endless) in ended.iter().zip(&endless) {
        let end = endless.ids.iter().position(|id| end_tokens.contains(id));
        let len = end.map_or(endless.ids.len(), |end| end + 1);
        assert_eq!((&ended.ids[..], &ended.logprobs[..]), (&endless.ids[..len], &endless.logprobs[..len]));
        assert_eq!(matches!(ended.finish, Finish::Stop), end.is_some());
    }
    assert!(ended.iter().any(|sampled| matches!(sampled.finish, Finish::Length)));
}

#[test]
fn requests_that_cannot_be_run_are_refused() {
    let setup = Setup::of("llama");
    let mut engine = setup.load();
    let mut sampler = engine.sampler();
    let mut submit =
        |prompt: &[u32], max_tokens| sampler.submit(group(prompt, plain(max_tokens), 1).remove(0));
    assert_refused(submit(&[], 1), "empty");
    assert_refused(submit(&[1, 291], 1), "291");
    assert_refused(submit(&vec![1; setup.longest_row - 2], 3), &setup.longest_row.to_string());
    assert_refused(submit(&[1], usize::MAX), "context");
    assert!(sampler.is_idle());
    assert_eq!(
        sample_with(&mut sampler, &group(&vec![1; setup.longest_row - 2], plain(2), 1))[0].ids.len(),
        2
    );
}

/// Prompts that share whole and partial pages, every way to narrow a draw, graphs of two sizes, and a cache so
/// small that sequences are sent back.
#[test]
#[ignore = "needs Linux and g++"]
fn a_gpu_draws_what_the_cpu_draws() {
    ["qwen3", "gemma3", "qwen3_5_moe_text"].into_iter().for_each(check_draws_on_gpu);
}

fn check_draws_on_gpu(family: &str) {
    let cpu = Setup { longest_row: 80, adjust_plan: |plan| plan.cache_pages = 36, ..Setup::of(family) };
    let prompt: Vec<u32> = (0..37).map(|i| i * 7 % 200).collect();
    let ways = [
        (1, 1.3, 0.9, 12, 0.0),
        (9, 0.7, 0.8, 0, 0.0),
        (14, 1.0, 1.0, 3, 0.0),
        (21, 1.2, 1.0, 0, 0.2),
        (33, 1.0, 1.0, 0, 0.0),
        (37, 0.0, 1.0, 0, 0.0),
    ];
    let requests = ways.map(|(len, temperature, top_p, top_k, min_p)| {
        group(&prompt[..len], Sampling { temperature, top_p, top_k, min_p, max_tokens: 45 - len }, 5)
    });
    let mut gpu = Setup { on_gpu: true, ..cpu.clone() }.load();
    let mut gpu = gpu.sampler();
    let ours = sample_with(&mut gpu, &requests.concat());
    let expected = sample(&mut cpu.load(), &requests.concat());
    for (ours, expected) in ours.iter().zip(&expected) {
        assert_eq!(ours.ids, expected.ids);
        assert_within("logp", largest_gap(&ours.logprobs, &expected.logprobs), 1e-4);
    }
    assert!(gpu.stats().preemptions > 0);
}

#[test]
fn a_pause_changes_no_bit_and_a_request_keeps_the_version_of_its_first_token() {
    for family in ["qwen2", "gemma3", "qwen3_5_moe_text"] {
        let mut engine = Setup { sequences: 4, ..Setup::of(family) }.load();
        let requests = mixed_requests();
        let unbroken = sample(&mut engine, &requests);

        let mut sampler = engine.sampler();
        submit(&mut sampler, &requests);
        let mut finished = BTreeMap::new();
        let mut version = 0;
        while !sampler.is_idle() {
            (0..7).for_each(|_| finished.extend(sampler.poll().unwrap()));
            let paused = sampler.pause();
            let specimen = paused.specimen.as_ref().unwrap();
            assert!(unbroken.iter().any(|whole| {
                whole.logprobs.windows(specimen.ids.len()).any(|part| part == specimen.logprobs)
            }));
            // The trainer overwrites the cache.
            let row = TokenRow { prompt: &specimen.context, completion: &specimen.ids };
            engine.score(&[row], 1.0, Weights::Policy).unwrap();
            version += 1;
            sampler = engine.sampler().resume(paused, version);
        }
        let paused = Vec::from_iter(finished.into_values());
        assert_same_samples(family, &paused, &unbroken);
        assert!(paused[0].version == 0 && paused.last().unwrap().version > 0 && version > 10);
    }
}
