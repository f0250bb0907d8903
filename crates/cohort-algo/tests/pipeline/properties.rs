//! What must hold for every algorithm, on seeded random batches.

use cohort_algo::*;
use fastrand::Rng;
use serde_json::json;

use crate::{advantages, algorithm, assert_close, assert_within};

const LIMIT: usize = 8;

struct Case {
    name: String,
    settings: Settings,
    rows: Vec<Row>,
    logp: Vec<Vec<f64>>,
    rng: Rng,
}

/// Every preset under every aggregation, with random extra terms, on 7 interleaved prompts of 5 episodes.
fn cases() -> impl Iterator<Item = Case> {
    let aggregates = ["seq_mean", "token_mean", "fixed_len"];
    let variants =
        PRESETS.iter().flat_map(move |preset| [aggregates; 2].concat().into_iter().zip([preset; 6]));
    variants.zip(0..).map(|((aggregate, preset), seed)| {
        let mut rng = Rng::with_seed(seed);
        let changes = json!({
            "aggregate": aggregate,
            "max_len": LIMIT,
            "kl": rng.choice(["k1", "k2", "k3", "k3_capped", "abs"]),
            "kl_coef": rng.choice([0.0, 0.1]),
            "kl_ratio": rng.bool(),
            "entropy_coef": rng.choice([0.0, 0.0, 0.05]),
            "mask_truncated": rng.bool(),
            "correction": rng.choice(["none", "token_truncate", "token_mask", "seq_truncate", "seq_mask"]),
        });
        let mut episodes: Vec<u64> = (0..35).collect();
        rng.shuffle(&mut episodes);
        let steps = episodes.iter().flat_map(|&episode| vec![episode; 1 + usize::from(episode % 4 == 0)]);
        let (rows, logp) = steps.map(|episode| random_row(episode, &mut rng)).unzip();
        let name = format!("{} with {changes}, seed {seed}", preset.name);
        Case { name, settings: algorithm(preset.name, changes), rows, logp, rng }
    })
}

/// Rewards never tie, since ties are broken by position.
fn random_row(episode: u64, rng: &mut Rng) -> (Row, Vec<f64>) {
    let logp: Vec<f64> = (0..rng.usize(..=LIMIT)).map(|_| -1.0 - 2.0 * rng.f64()).collect();
    let mut near = || logp.iter().map(|logp| logp + rng.f64() - 0.5).collect::<Vec<f64>>();
    let row = Row {
        sampler_logp: near(),
        old_logp: Some(near()),
        ref_logp: Some(near()),
        teacher_logp: Some(near()),
        prompt: episode / 5,
        episode,
        role: rng.u64(..2),
        state: rng.u64(..2),
        rewards: vec![Some(rng.f64())],
        passed_checks: None,
        step_reward: rng.f64(),
        invalid: false,
        truncated: rng.f64() < 0.2,
        draw: rng.f64(),
        mask: logp.iter().map(|_| rng.f64() < 0.8).collect(),
    };
    (row, logp)
}

#[test]
fn the_order_of_episodes_does_not_matter() {
    for Case { name, settings, rows, logp, mut rng } in cases() {
        let places: Vec<u64> = rows.iter().map(|_| rng.u64(..)).collect();
        let mut order: Vec<usize> = (0..rows.len()).collect();
        order.sort_by_key(|&i| places[rows[i].episode as usize]);
        let (moved_rows, moved_logp): (Vec<_>, Vec<_>) =
            order.iter().map(|&i| (rows[i].clone(), logp[i].clone())).unzip();

        let want = settings.batch_loss(&rows, &logp);
        let got = settings.batch_loss(&moved_rows, &moved_logp);
        assert_close(&[got.loss], &[want.loss], &name);
        for (new, &old) in order.iter().enumerate() {
            assert_eq!(got.kept.contains(&new), want.kept.contains(&old), "{name}");
            assert_close(&[got.advantages[new]], &[want.advantages[old]], &name);
            assert_close(&got.grad[new], &want.grad[old], &name);
        }
    }
}

#[test]
fn a_baseline_cancels_a_shift_of_a_prompts_rewards() {
    for Case { name, settings, mut rows, .. } in
        cases().filter(|case| case.settings.learns_from_rewards() && case.settings.baseline != Baseline::None)
    {
        let want = advantages(&settings, &rows);
        assert!(want.iter().any(|&advantage| advantage != 0.0), "{name}");
        for row in &mut rows {
            // Small enough to stay inside every preset's `reward_clip`.
            row.rewards[0] = row.rewards[0].map(|reward| reward + 0.3 * row.prompt as f64 - 1.0);
        }
        assert_close(&advantages(&settings, &rows), &want, &name);
    }
}

/// As a trainer does it: in any order, and without the rows that carry no gradient.
#[test]
fn micro_batches_add_up_to_the_gradient_of_the_whole() {
    for Case { name, settings, rows, logp, mut rng } in cases() {
        let whole = settings.batch_loss(&rows, &logp);
        let minibatch = MinibatchLoss::new(&settings, whole.kept.iter().map(|&i| &rows[i]), LIMIT);
        let mut needed = whole.kept.clone();
        needed.retain(|&i| settings.carries_gradient(&rows[i], whole.advantages[i]));
        for ways in [1, 3, 7] {
            rng.shuffle(&mut needed);
            let mut grad: Vec<Vec<f64>> = logp.iter().map(|row| vec![0.0; row.len()]).collect();
            let mut micro_batch = |part: &[usize]| -> f64 {
                let losses = part
                    .iter()
                    .map(|&i| (i, minibatch.row_loss(&rows[i], whole.advantages[i], &logp[i], &[])));
                losses.fold(0.0, |sum, (i, row)| {
                    grad[i] = row.d_logp;
                    sum + row.loss
                })
            };
            let loss: f64 = needed.chunks(needed.len().div_ceil(ways)).map(&mut micro_batch).sum();
            assert_close(&[loss], &[whole.loss], &name);
            assert_close(&grad.concat(), &whole.grad.concat(), &name);
        }
    }
}

#[test]
fn slopes_match_finite_differences() {
    const H: f64 = 1e-6;
    // A ratio used as a weight is held constant on purpose, so its slope is not that of the loss's value.
    for Case { name, settings, rows, logp, mut rng } in cases().filter(|c| c.settings.weight != Weight::Ratio)
    {
        let assessment = settings.assess(&rows);
        let minibatch = MinibatchLoss::new(&settings, assessment.kept().iter().map(|&i| &rows[i]), LIMIT);
        for i in assessment.kept() {
            let entropy: Vec<f64> = logp[i].iter().map(|_| rng.f64()).collect();
            let at = |logp: &[f64], entropy: &[f64]| {
                minibatch.row_loss(&rows[i], assessment.rows[i].advantage, logp, entropy)
            };
            let differences = |x: &[f64], loss: &dyn Fn(&[f64]) -> f64| -> Vec<f64> {
                let nudged = |t: usize, by: f64| loss(&[&x[..t], &[x[t] + by], &x[t + 1..]].concat());
                (0..x.len()).map(|t| (nudged(t, H) - nudged(t, -H)) / (2.0 * H)).collect()
            };
            let mut got = at(&logp[i], &entropy);
            got.d_entropy.resize(entropy.len(), 0.0);
            let tolerance = (1e-7, 1e-5);
            assert_within(&got.d_logp, &differences(&logp[i], &|x| at(x, &entropy).loss), tolerance, &name);
            assert_within(
                &got.d_entropy,
                &differences(&entropy, &|x| at(&logp[i], x).loss),
                tolerance,
                &name,
            );
        }
    }
}

#[test]
fn gated_and_weighted_reinforce_has_the_gradient_of_ppo() {
    for Case { name, settings, rows, logp, .. } in cases().filter(|c| c.settings.objective == Objective::Ppo)
    {
        let ppo = Settings { ratio_cap: None, ratio_level: RatioLevel::Token, ..settings };
        let reinforce = Settings {
            objective: Objective::Reinforce,
            gate: Gate::OneSide,
            weight: Weight::Ratio,
            ..ppo.clone()
        };
        let gradient = |settings: Settings| settings.batch_loss(&rows, &logp).grad.concat();
        assert_close(&gradient(reinforce), &gradient(ppo), &name);
    }
}
