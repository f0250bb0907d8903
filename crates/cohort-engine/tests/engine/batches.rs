//! However a batch is cut up, it has one set of scores and one gradient.

use cohort_engine::{MemoryPlan, Precision, Slopes, Split, TokenRow, Weights};

use crate::compare::{assert_each_within, assert_identical, assert_refused, bits};
use crate::fixtures::{Example, families, random_batch, recorded, wide_model};
use crate::setup::{PRECISIONS, Setup, TEMPERATURE, group, log_probs, plain, rows, sample, train};

/// What summing in another order costs in f32.
const ROUNDING: f64 = 2e-5;

#[test]
fn the_tree_scores_rows_as_if_each_were_alone() {
    for (family, precision) in families().flat_map(|family| PRECISIONS.map(|p| (family, p))) {
        let batch = recorded(family).rows;
        let mut engine = Setup { precision, ..Setup::of(family) }.load();
        let alone: Vec<_> =
            batch.chunks(1).flat_map(|row| log_probs(&mut engine, row, Weights::Policy)).collect();
        assert_eq!(
            bits(&log_probs(&mut engine, &batch, Weights::Policy)),
            bits(&alone),
            "{family} {precision:?}"
        );
    }
}

#[test]
fn the_tree_has_the_gradient_of_its_rows_one_by_one() {
    let wide = wide_model();
    let setups = families().map(Setup::of).chain([Setup::at(&wide)]);
    for setup in setups {
        let batch = recorded("llama").rows;
        let tree = setup.gradient([&batch[..]]);
        let alone = setup.gradient(batch.chunks(1));
        assert_each_within("the tree against rows one by one", &tree, &alone, ROUNDING);
    }
}

#[test]
fn a_batch_split_1_3_and_7_ways_has_one_gradient() {
    let batch = random_batch(7, 5);
    for family in families() {
        let split = |ways: usize| Setup::of(family).gradient(batch.chunks(batch.len().div_ceil(ways)));
        for ways in [3, 7] {
            assert_each_within(&format!("{family} split {ways} ways"), &split(ways), &split(1), ROUNDING);
        }
    }
}

#[test]
fn micro_batches_and_recomputation_change_nothing() {
    type Adjust = fn(&mut MemoryPlan);
    let plans: [(&str, Adjust); 4] = [
        ("micro-batches of 200", |plan| plan.split.micro_batch_tokens = 200),
        ("micro-batches shorter than a row", |plan| plan.split.micro_batch_tokens = 16),
        ("recomputation", |plan| plan.split.recompute = true),
        ("both", |plan| plan.split = Split { micro_batch_tokens: 90, recompute: true, stretched_tokens: 0 }),
    ];
    for family in families() {
        let batch = [random_batch(3, 4), recorded(family).rows].concat();
        let whole = Setup::of(family);
        let plan = whole.plan().unwrap();
        assert!(
            !plan.split.recompute && plan.split.micro_batch_tokens > 200,
            "nothing to compare with: {plan}"
        );
        let scores = |setup: &Setup| bits(&log_probs(&mut setup.load(), &batch, Weights::Policy));
        for (name, adjust_plan) in plans {
            let name = format!("{family}, {name}");
            let cut = Setup { adjust_plan, ..whole.clone() };
            assert_eq!(scores(&cut), scores(&whole), "{name}");
            assert_each_within(&name, &cut.gradient([&batch[..]]), &whole.gradient([&batch[..]]), ROUNDING);
        }
    }
}

#[test]
fn slopes_are_asked_for_once_for_each_row_with_its_scores() {
    let batch = recorded("qwen3").rows;
    let adjust_plan: fn(&mut MemoryPlan) = |plan| plan.split.micro_batch_tokens = 100;
    let mut engine = Setup { precision: Precision::Bf16, adjust_plan, ..Setup::of("qwen3") }.load();
    let expected = engine.score(&rows(&batch), TEMPERATURE, Weights::Policy).unwrap();
    let mut asked = vec![0; batch.len()];
    let mut gradient = engine.gradient().unwrap();
    let outcome = gradient.accumulate(&rows(&batch), TEMPERATURE, |row, scores| {
        asked[row] += 1;
        assert_eq!(bits(&scores.logp), bits(&expected[row].logp));
        assert_eq!(bits(&scores.entropy), bits(&expected[row].entropy));
        Slopes { logp: vec![], entropy: vec![] }
    });
    outcome.unwrap();
    assert_eq!(asked, vec![1; batch.len()]);
    assert!(gradient.values().unwrap().values().flatten().all(|&gradient| gradient == 0.0));
}

#[test]
fn empty_batches_rows_and_slopes_add_nothing() {
    let setup = Setup::of("llama");
    let batch = random_batch(2, 2);
    let with_entropy = |slopes: fn(usize) -> Vec<f32>| -> Vec<Example> {
        batch
            .iter()
            .map(|row| Example { entropy_slopes: slopes(row.completion.len()), ..row.clone() })
            .collect()
    };
    let empty =
        [Example { prompt: vec![5, 6], completion: vec![], logp_slopes: vec![], entropy_slopes: vec![] }];
    let sparse = [&empty[..], &with_entropy(|_| vec![])].concat();
    let expected = setup.gradient([&with_entropy(|len| vec![0.0; len])[..]]);
    assert_each_within("empty parts", &setup.gradient([&[][..], &empty, &sparse]), &expected, ROUNDING);
    assert!(setup.load().score(&rows(&empty), 1.0, Weights::Policy).unwrap()[0].logp.is_empty());
}

#[test]
fn rows_that_cannot_be_run_are_refused() {
    let setup = Setup::of("llama");
    let mut engine = setup.load();
    let mut score = |prompt: &[u32], completion: &[u32]| {
        engine.score(&[TokenRow { prompt, completion }], 1.0, Weights::Policy)
    };
    assert_refused(score(&[], &[1]), "empty");
    assert_refused(score(&[1, 291], &[1]), "291");
    assert_refused(score(&[1], &[1, 4000]), "4000");
    assert_refused(score(&vec![1; setup.longest_row], &[1]), &setup.longest_row.to_string());
    score(&vec![1; setup.longest_row - 1], &[1]).unwrap();
}

#[test]
fn the_thread_count_does_not_change_a_byte() {
    let wide = wide_model();
    let mut batch = random_batch(3, 3);
    for (name, setup) in
        PRECISIONS.iter().flat_map(|&precision| Setup { precision, ..Setup::at(&wide) }.on_every_isa())
    {
        let mut run = |threads| {
            let mut engine = Setup { threads, ..setup.clone() }.load();
            for _ in 0..2 {
                let len = batch[0].completion.len();
                batch[0].completion =
                    sample(&mut engine, &group(&batch[0].prompt, plain(len), 3)).remove(0).ids;
                train(&mut engine, &batch);
            }
            engine.parameters().unwrap()
        };
        assert_identical(&format!("{name} on 1 and 2 threads"), &run(1), &run(2));
    }
}
