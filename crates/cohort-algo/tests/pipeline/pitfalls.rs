//! Ways in which other trainers went wrong without an error.

use cohort_algo::{Baseline, MinibatchLoss, PRESETS, Row, Settings};
use serde_json::json;

use crate::{advantages, algorithm, assert_close, group};

#[test]
fn failed_rollouts_leave_groups_of_four_three_and_one() {
    let mut rows = [group(0, &[1.0, 0.0, 0.0, 0.0]), group(1, &[3.0, 2.0, 1.0]), group(2, &[1.0])].concat();
    rows.swap(1, 4);
    let got = advantages(&algorithm("grpo", json!({"eps": 0})), &rows);
    assert_close(&got, &[1.5, 1.0, -0.5, -0.5, -0.5, 0.0, -1.0, 0.0], "advantages");
    let unscaled = advantages(&algorithm("dr_grpo", json!({})), &rows);
    assert_close(&unscaled, &[0.75, 1.0, -0.25, -0.25, -0.25, 0.0, -1.0, 0.0], "unscaled advantages");
}

#[test]
fn equal_rewards_give_exactly_zero() {
    for preset in crate::rewarded_presets().filter(|preset| preset.settings().baseline != Baseline::None) {
        for (reward, count) in [(0.35, 8), (0.1, 3), (0.7, 7)] {
            let got = advantages(&preset.settings(), &group(0, &vec![reward; count]));
            assert_eq!(got, vec![0.0; count], "{}", preset.name);
        }
    }
}

#[test]
fn null_nan_and_infinite_rewards_are_left_out_and_counted() {
    let mut rows = group(0, &[5.0, 7.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, 0.0]);
    rows[0].rewards.push(None);
    rows[5].rewards = vec![None];
    rows[6].rewards.push(Some(f64::NAN));
    let settings = algorithm("dr_grpo", json!({}));
    assert_eq!(advantages(&settings, &rows), [-1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(settings.assess(&rows).stats.unscored_rows, 5);
    for preset in crate::rewarded_presets() {
        let got = advantages(&preset.settings(), &rows);
        assert!(got[..2].iter().all(|a| a.is_finite()) && got[2..] == [0.0; 5], "{}: {got:?}", preset.name);
    }
}

#[test]
fn a_reward_that_depends_on_the_prompt_alone_shows_as_no_signal() {
    let stats = Settings::default().assess(&[group(0, &[0.2; 4]), group(1, &[0.9; 4])].concat()).stats;
    assert_eq!((stats.groups, stats.flat_groups, stats.signal_rows), (2, 2, 0));
}

#[test]
fn a_distant_reference_pulls_the_policy_back_without_overflow() {
    let row = Row { ref_logp: Some(vec![0.0]), sampler_logp: vec![-5000.0], ..group(0, &[0.0]).remove(0) };
    for kl in ["k1", "k2", "k3", "k3_capped", "abs"] {
        let settings = algorithm("grpo", json!({"kl": kl, "kl_coef": 1, "kl_ratio": kl == "k2"}));
        let got = MinibatchLoss::new(&settings, [&row], 1).row_loss(&row, 0.0, &[-5000.0], &[]);
        // The optimiser squares the gradient in f32.
        assert!((got.d_logp[0] as f32).powi(2).is_finite() && got.loss.is_finite(), "{kl}: {got:?}");
        assert!(kl != "k3" || got.d_logp[0] < 0.0);
    }
}

#[test]
fn extreme_ratios_and_advantages_give_finite_slopes() {
    for preset in PRESETS {
        for (old, logp) in [(-5000.0, 0.0), (0.0, -5000.0)] {
            let mut rows = group(0, &[0.0, 0.0, 1e4]);
            rows.iter_mut().for_each(|row| row.sampler_logp = vec![old]);
            let got = preset.settings().batch_loss(&rows, &vec![vec![logp]; 3]);
            assert!(got.grad.concat().iter().all(|&slope| (slope as f32).is_finite()), "{}", preset.name);
        }
    }
}

#[test]
fn clipping_acts_on_stale_rows_only_and_kl_starts_at_zero() {
    let row = Row { ref_logp: Some(vec![-1.0]), ..group(0, &[0.0]).remove(0) };
    for preset in ["grpo", "gspo", "rec_one_side_nois", "rec_two_side_is", "rec_ring_nois"] {
        let settings = algorithm(preset, json!({}));
        let at = |logp| MinibatchLoss::new(&settings, [&row], 1).row_loss(&row, 1.0, &[logp], &[]);
        let fresh = at(-1.0);
        let stale = at(-0.5);
        assert_eq!((fresh.d_logp[0], fresh.stats.clipped, fresh.stats.kl), (-1.0, 0, 0.0), "{preset}");
        assert_eq!((stale.d_logp[0], stale.stats.clipped), (0.0, 1), "{preset}");
        assert_close(&[stale.stats.kl], &[(-0.5f64).exp() - 0.5], preset);
    }
}

#[test]
fn a_batch_with_no_rows_or_no_tokens_has_no_loss() {
    let mut silent = group(0, &[0.0, 1.0]);
    silent.iter_mut().for_each(|row| (row.mask, row.sampler_logp) = (vec![], vec![]));
    for preset in PRESETS {
        assert_eq!(preset.settings().batch_loss(&[], &[]).loss, 0.0, "{}", preset.name);
        assert_eq!(preset.settings().batch_loss(&silent, &[vec![], vec![]]).loss, 0.0, "{}", preset.name);
    }
}
