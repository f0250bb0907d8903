//! What is refused, and what is warned about.

use cohort_algo::{PRESETS, Preset, Settings, Warning};
use serde_json::json;

use crate::algorithm;

#[test]
fn every_preset_is_valid() {
    for preset in PRESETS {
        assert_eq!(preset.settings().validate(), Ok(()), "{}", preset.name);
    }
}

#[test]
fn a_refusal_names_the_settings_at_fault() {
    let cases = [
        (json!({"clip_hihg": 0.3}), "clip_hihg", "did you mean clip_high?"),
        (json!({"baseline": "mode"}), "baseline", "`median`"),
        (json!({"kl_coef": "high"}), "kl_coef", "\"high\""),
        (json!({"prune_rate": 1}), "prune_rate", "below 1"),
        (json!({"temp": 0}), "temp", "above 0"),
        (json!({"ddof": 2}), "ddof", "0 or 1"),
        (json!({"overlong_max": 8}), "overlong_max overlong_window", "needs both"),
        (json!({"overlong_max": 8, "overlong_window": 9}), "overlong_max overlong_window", "larger"),
        (json!({"scale": "mad", "mad_zero": "eps", "eps": 0}), "mad_zero eps", "divided by 0"),
        (json!({"adv_min": 1, "adv_max": 0}), "adv_min adv_max", "larger"),
        (json!({"select": "drop_pivot", "unit": "episode"}), "select unit", "select=drop_pivot"),
        (json!({"ratio_cap": 1.1}), "ratio_cap clip_high", "above 1 + clip_high"),
        (json!({"gate": "ring"}), "gate objective", "objective=reinforce"),
        (json!({"weight": "ratio"}), "weight objective", "objective=reinforce"),
    ];
    for (changes, names, words) in cases {
        let settings = Settings::default().with(changes.as_object().unwrap());
        let error = settings.and_then(|settings| settings.validate()).unwrap_err();
        assert_eq!(error.settings.join(" "), names);
        assert!(error.message.contains(words), "{error}");
    }
    let not_a_number = Settings { reward_bias: f64::NAN, ..Settings::default() };
    assert_eq!(not_a_number.validate().unwrap_err().settings, ["reward_bias"]);
    assert!(Preset::named("MC-GRPO").unwrap_err().message.contains("did you mean mc_grpo?"));
    assert!(Preset::named("ppo").unwrap_err().message.contains("`cohort algorithms` lists"));
}

fn subjects(warnings: Vec<Warning>) -> String {
    warnings.iter().map(|warning| warning.setting).collect::<Vec<_>>().join(" ")
}

#[test]
fn only_the_presets_that_reproduce_a_fault_warn() {
    let warned = PRESETS.iter().filter(|preset| !preset.settings().warnings(8).is_empty());
    let names: Vec<&str> = warned.map(|preset| preset.name).collect();
    assert_eq!(names, ["mc_grpo_upstream_math", "mc_grpo_upstream_gsm8k", "raft_weighted_pp"]);
}

#[test]
fn each_trap_is_warned_about() {
    let cases = [
        ("grpo", json!({}), 1, "baseline"),
        ("raft", json!({}), 1, ""),
        ("reinforce_rej", json!({}), 1, "select"),
        ("mc_grpo", json!({}), 3, "select"),
        ("grpo", json!({"baseline": "median"}), 4, "baseline"),
        ("grpo", json!({"baseline": "none"}), 4, "baseline"),
        ("step_grpo", json!({"invalid_penalty": 0.1}), 4, "invalid_penalty"),
    ];
    for (preset, changes, group_size, want) in cases {
        assert_eq!(subjects(algorithm(preset, changes).warnings(group_size)), want, "{preset}");
    }
}

#[test]
fn a_setting_that_nothing_reads_is_pointed_out() {
    let idle = algorithm("sapo", json!({"clip_high": 0.3, "prune_rate": 0.5, "sapo_neg": 2})).unused();
    assert_eq!(idle[1].message, "clip_high=0.3 has no effect with objective=sapo.");
    assert_eq!(subjects(idle), "prune_rate clip_high");
}
