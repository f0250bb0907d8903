//! What the pipeline tells the training loop.

use cohort_algo::{MinibatchLoss, Row};
use serde_json::json;

use crate::{algorithm, assert_close, group};

#[test]
fn dropping_the_pivot_trains_on_the_group_size() {
    let settings = algorithm("mc_grpo", json!({}));
    let rewards: Vec<f64> = (0..settings.rollouts_per_prompt(4)).map(|i| i as f64).collect();
    assert_eq!(settings.assess(&group(0, &rewards)).kept(), [0, 1, 3, 4]);
    assert_eq!(algorithm("grpo", json!({})).rollouts_per_prompt(4), 4);
}

#[test]
fn allocation_keeps_the_number_of_trained_rows() {
    for rate in [0.0, 0.5, 0.75, 0.875, 0.9] {
        let settings = algorithm("cppo", json!({"prune_rate": rate}));
        let prompts = 0..settings.prompts_per_batch(3) as u64;
        let rows: Vec<Row> = prompts.flat_map(|prompt| group(prompt, &[0.0, 0.1, 0.5, 1.0])).collect();
        assert_eq!(settings.assess(&rows).stats.kept_rows, 12, "{rate}");
    }
    assert_eq!(algorithm("cppo", json!({"allocation": false})).prompts_per_batch(3), 3);
}

#[test]
fn dynamic_sampling_looks_at_rewards_before_shaping() {
    let dapo = algorithm("dapo", json!({"overlong_max": 2, "overlong_window": 1}));
    let mut flat = group(0, &[1.0, 1.0]);
    flat[0].mask.push(true);
    assert!(dapo.group_survives(&group(0, &[0.0, 1.0])));
    assert!(!dapo.group_survives(&flat));
    assert!(algorithm("reinforce_rej", json!({})).group_survives(&flat));
}

#[test]
fn mixed_groups_go_by_the_answer_check_where_there_is_one() {
    let judged = |rewards: [f64; 3], verdicts: [Option<usize>; 3]| -> Vec<Row> {
        let rows = group(0, &rewards).into_iter().zip(verdicts);
        rows.map(|(row, passed_checks)| Row { passed_checks, ..row }).collect()
    };
    for (rows, is_mixed) in [
        (judged([0.001, 0.002, 0.003], [Some(0); 3]), false),
        (judged([1.001, 1.002, 1.003], [Some(1); 3]), false),
        (judged([0.001, 0.002, 1.003], [Some(0), Some(0), Some(1)]), true),
        (judged([0.001, 0.002, f64::NAN], [Some(0), Some(0), Some(1)]), false),
        (judged([0.001, 0.002, 0.003], [None; 3]), true),
    ] {
        assert_eq!(algorithm("dapo", json!({})).group_survives(&rows), is_mixed, "{rows:?}");
        for preset in ["dapo", "reinforce_rej"] {
            assert_eq!(
                algorithm(preset, json!({})).assess(&rows).stats.signal_rows > 0,
                is_mixed,
                "{rows:?}"
            );
        }
    }
}

#[test]
fn only_the_passes_that_some_term_reads_are_asked_for() {
    let cases = [
        (json!({}), [false, false, false]),
        (json!({"kl_coef": 0.1}), [true, false, true]),
        (json!({"kl_reward_coef": 0.1}), [true, false, false]),
        (json!({"correction": "seq_mask"}), [false, true, false]),
        (json!({"entropy_coef": 0.1}), [false, false, true]),
        (json!({"regularizer": "logp", "reg_coef": 0.1}), [false, false, true]),
    ];
    let row = group(0, &[0.0]).remove(0);
    for (changes, want) in cases {
        let settings = algorithm("grpo", changes.clone());
        let got =
            [settings.needs_reference(), settings.recomputes_old(), settings.carries_gradient(&row, 0.0)];
        assert_eq!(got, want, "{changes}");
    }
    let masking = algorithm("grpo", json!({"mask_truncated": true}));
    assert!(!masking.carries_gradient(&Row { truncated: true, ..row }, 1.0));
}

#[test]
fn the_entropy_bonus_rewards_entropy_on_trained_tokens() {
    let settings = algorithm("grpo", json!({"entropy_coef": 0.1}));
    let row = Row { mask: vec![true, false, true], sampler_logp: vec![-1.0; 3], ..Row::default() };
    let got = MinibatchLoss::new(&settings, [&row], 3).row_loss(&row, 0.0, &[-1.0; 3], &[1.0, 9.0, 3.0]);
    assert_close(&got.d_entropy, &[-0.05, 0.0, -0.05], "slopes");
    assert_close(&[got.loss, got.stats.entropy], &[-0.2, 4.0], "loss and entropy");
}

#[test]
fn a_batch_reports_its_signal_and_its_weights() {
    // The first group's mean is 4 and its median 1: only the reward of 2 lies between them.
    let rows = [group(0, &[0.0, 1.0, 1.0, 2.0, 16.0]), group(1, &[4.0; 5])].concat();
    let stats = algorithm("mc_grpo", json!({})).assess(&rows).stats;
    assert_eq!((stats.groups, stats.flat_groups, stats.kept_rows, stats.signal_rows), (2, 1, 8, 3));
    assert_eq!(stats.sign_disagreement, 0.1);

    let weights =
        algorithm("raft_weighted_pp", json!({"renorm_eps": 0})).assess(&group(0, &[3.0, 5.0])).stats;
    assert_close(&[weights.advantage_mean, weights.advantage_std], &[0.9, 0.1], "weights");
}
