//! Built-in rewards, weights and the `reward` setting.

use cohort_tasks::{Outcome, RewardSpec};
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn check(reward: Value, gold: &str, cases: &[(&str, f64)]) {
    let mut rewards = start(&[reward]).unwrap();
    for (completion, expected) in cases {
        let group = group(json!({"question": "Q", "answer": gold}), &[completion]);
        assert_eq!(values(&mut rewards, group), [Some(*expected)], "{completion}");
    }
}

#[test]
fn answer_checks() {
    check(json!("number"), "Add.\n#### 1,200", &[("So 1200.", 1.0), ("So 120.", 0.0), ("", 0.0)]);
    check(json!("math"), "\\frac12", &[("\\boxed{0.5}", 1.0), ("\\boxed{2}", 0.0)]);
    check(json!({"use": "choice", "choices": "A-J"}), "H", &[("\\boxed{H}", 1.0), ("\\boxed{A}", 0.0)]);
    let paris = [(" Paris\n", 1.0), ("<think>Rome</think><answer>Paris</answer>", 1.0), ("paris", 0.0)];
    check(json!("exact"), "Paris", &paris);
    check(json!("exact"), "Paris", &[("It is <SOLUTION>Paris</SOLUTION>", 1.0), ("<think>Paris", 0.0)]);
    check(json!("exact"), "<result>1</result>", &[("<result>1</result>", 1.0), ("1", 0.0)]);
    check(
        json!({"use": "exact", "ignore_case": true}),
        "Paris",
        &[("\\boxed{PARIS}", 1.0), ("Not Paris", 0.0)],
    );
}

#[test]
fn json_takes_the_same_object_in_any_spelling() {
    let replies = [
        (r#"{"b": [1.0, "x"], "a": true}"#, 1.0),
        ("<think>{}</think>Here:\n```json\n{\"a\": true, \"b\": [1, \"x\"]}\n```", 1.0),
        (r#"{"a": "true", "b": [1, "x"]}"#, 0.0),
        (r#"{"a": true, "b": ["x", 1]}"#, 0.0),
        (r#"{"a": true, "b": [1, "x"], "c": 0}"#, 0.0),
        (r#"{"a": true, "b": [1, "x"]} or {"a": false}"#, 0.0),
    ];
    check(json!("json"), r#"{"a":true,"b":[1,"x"]}"#, &replies);
}

#[test]
fn formats_and_length() {
    let tagged = [
        ("<think>a</think> <answer>b</answer>\n", 1.0),
        ("<think>a</think><answer> </answer>", 0.0),
        ("<think>a</think><answer>b</answer><answer>c</answer>", 0.0),
        ("<think>a</think>So <answer>b</answer>", 0.0),
    ];
    check(json!("think_answer"), "1", &tagged);
    check(json!("boxed"), "1", &[("\\boxed{x^{2}}", 1.0), ("\\boxed{}", 0.0), ("\\boxed{1", 0.0)]);
    check(json!({"use": "regex", "pattern": "^\\d+$"}), "1", &[("12", 1.0), ("12.", 0.0)]);
    let words = [("a b", 0.0), ("a", -0.25), ("a b c d", -0.5), ("a b c d e f g", -1.0)];
    check(json!({"use": "length", "target": 2, "scale": 4}), "1", &words);
}

#[test]
fn mc_grpo_rewards() {
    let accuracy = [
        ("<answer> 1,200 </answer>", 2.0),
        ("<answer>$1200</answer>", 1.5),
        ("<answer>1200.0</answer>", 1.5),
        ("<answer>\\boxed{1200}</answer>", 1.5),
        ("<answer>600*2 = 1200</answer>", 0.0),
        ("<answer>-1200</answer>", 0.0),
        ("It is 1200.", 0.0),
        ("<answer>1200</answer><answer>7", 0.0),
    ];
    check(json!("mc_grpo_gsm8k"), "#### 1,200", &accuracy);
    let lenient = [("It is 1200.", 1.0), ("<answer>-$1,200</answer> in 3 steps", 1.0), ("1200 or 7", 0.0)];
    check(json!("mc_grpo_gsm8k_eval"), "#### 1,200", &lenient);
    check(json!("mc_grpo_math"), "\\frac12", &[("\\boxed{0.5}", 2.0), ("\\boxed{5}", 0.0)]);
    check(json!("mc_grpo_boxed"), "1", &[("<think>\\boxed{\\frac{1}", 1.0), ("\\boxed{}", 0.0)]);
}

#[test]
fn cppo_and_trinity_rewards() {
    let strict = "<think>a\nb</think>\n<answer>4</answer>\nmore";
    let loose = "So <think></think> <answer>4</answer>";
    check(
        json!("cppo_format"),
        "4",
        &[(strict, 1.0), (loose, 0.0), ("<think></think>\n\n<answer>4</answer>", 0.0)],
    );
    check(
        json!("trinity_format"),
        "4",
        &[(strict, 0.1), (loose, 0.1), ("<think></think><answer>4</answer>.", -0.1)],
    );
    let accuracy =
        [("<answer>4</answer><answer>5</answer>", 1.0), ("<answer>5</answer> 4", 0.0), ("It is 4.", 1.0)];
    check(json!("trinity_accuracy"), "4", &accuracy);
}

#[test]
fn each_reward_has_its_own_part_and_no_opinion_is_not_zero() {
    let mut rewards =
        start(&[json!("number"), json!({"use": "boxed", "weight": 0.25}), json!("boxed")]).unwrap();
    assert_eq!(rewards.names(), ["number", "boxed", "boxed_2"]);
    let scored = scores(&mut rewards, replies(&["\\boxed{42}", "41"]));
    assert!(scored[0].parts.iter().all(|part| part.outcome == Outcome::Value(1.0)));
    assert_eq!(
        (scored[1].parts[0].correct, scored[1].parts[0].extracted.as_deref()),
        (Some(false), Some("41"))
    );
    assert!(rewards.same_answer("0.50", "0.5") && !rewards.same_answer("5", "0.5"));

    let unanswered = || group(json!({"question": "Q"}), &["\\boxed{1}"]);
    let score = scores(&mut rewards, unanswered()).remove(0);
    assert_eq!((first_value(&score), score.failed()), (None, false));
    assert_eq!(values(&mut start(&[json!("number")]).unwrap(), unanswered()), [None]);
}

#[test]
fn a_mistaken_setting_names_the_fix() {
    for (setting, part) in [
        (json!("numbr"), "did you mean `number`"),
        (json!("reward.py"), "reward.py:FUNCTION"),
        (json!(3), "text or a map"),
        (json!({"weight": 1}), "`use` or `command`"),
        (json!({"use": "boxed", "wieght": 1}), "did you mean `weight`"),
        (json!({"use": "boxed", "weight": "high"}), "a number"),
        (json!("regex"), "needs a pattern"),
        (json!({"use": "regex", "pattern": "("}), "unclosed group"),
        (json!({"use": "length", "scale": 0}), "above 0"),
        (json!({"command": []}), "empty"),
        (json!("judge 'open"), "never closed"),
    ] {
        assert_refused(RewardSpec::parse(&setting), &[part]);
    }
}

#[test]
fn anchoring_finds_files_from_a_recipes_folder() {
    let folder = Folder::new();
    let script = folder.write("my judge.js", "");
    let _ = folder.write("node", "");
    let anchor = |setting| RewardSpec::anchor(&setting, folder.path());
    assert_eq!(anchor(json!("r.py:f")), json!("r.py:f"));
    let python = format!("{}:f", folder.write("r.py", "").display());
    assert_eq!(anchor(json!("r.py:f")), json!(python));
    assert_eq!(anchor(json!({"use": python, "weight": 2})), json!({"use": python, "weight": 2}));
    assert_eq!(anchor(json!("node 'my judge.js' -x")), json!({"command": ["node", script, "-x"]}));
    assert_eq!(anchor(json!("math")), json!("math"));
}
