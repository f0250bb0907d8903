//! The built-in rewards that follow TRL's and Open R1's.

use cohort_tasks::{Group, RewardSpec};
use serde_json::{Value, json};

use crate::support::*;

/// Calls the function of `trl.rewards` that the row names, which a `get_` function makes first.
const TRL: &str = "
import trl.rewards
def f(original, options, completions, answer, completion_ids):
    function = getattr(trl.rewards, original[0])
    given = {'completions': completions, 'solution': answer, 'completion_ids': completion_ids}
    if original[0].startswith('get_'):
        return function(**options[0])(**given)
    return function(**given, **options[0])";

#[track_caller]
fn assert_near(found: &[Option<f64>], expected: &[f64], what: &Value) {
    let is_near =
        |(found, expected): (&Option<f64>, &f64)| found.is_some_and(|x| (x - expected).abs() < 1e-12);
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(is_near),
        "{what}: {found:?}, not {expected:?}"
    );
}

#[track_caller]
fn check(reward: Value, cases: &[(&str, f64)]) {
    let (completions, expected): (Vec<_>, Vec<_>) = cases.iter().copied().unzip();
    let mut rewards = start(std::slice::from_ref(&reward)).unwrap();
    assert_near(&values(&mut rewards, replies(&completions)), &expected, &reward);
}

/// Equal words get equal ids.
fn with_word_ids(mut group: Group) -> Group {
    for turn in group.episodes.iter_mut().flat_map(|episode| &mut episode.turns) {
        let words = Vec::from_iter(turn.text.split_whitespace());
        let id = |word| words.iter().position(|other| other == word).unwrap() as u32;
        turn.completion_ids = words.iter().map(id).collect();
    }
    group
}

#[test]
#[ignore = "needs Python, with TRL and Math-Verify"]
fn each_of_trls_rewards_has_a_built_in_that_gives_its_values() {
    let completions = [
        "",
        "\\boxed{0.5}",
        "so so so so so so so so \\boxed{\\frac{1}{2}}",
        "a b c a b c a b \\boxed{2}",
        "<think> a b a b </think> It is \\boxed{\\frac{2}{4}}",
        "<think>\n\\boxed{0.5}\n</think>\nIt is \\boxed{3}",
        " <think></think> END \\boxed{0.5}",
        "<think> one <think> two </think> \\boxed{0.5}",
        "<think> no end in sight , none at all",
        "<think></think><think>",
    ];
    let slopes = json!({"max_len": 7, "min_value_wrong": -3, "max_value_wrong": -2, "min_value_correct": 1,
        "max_value_correct": 5});
    let overlong = |slope: u32| json!({"max_completion_len": 8, "soft_punish_cache": slope});
    let folder = Folder::new();
    let mut trl = start(&[json!(format!("{}:f", folder.write("originals.py", TRL).display()))]).unwrap();
    for (ours, original, options) in [
        ("math", "accuracy_reward", json!({})),
        ("trl_think_format", "think_format_reward", json!({})),
        ("trl_reasoning_accuracy", "reasoning_accuracy_reward", json!({})),
        (
            "trl_reasoning_accuracy",
            "reasoning_accuracy_reward",
            json!({"reasoning_delimiters": ["END", "so"]}),
        ),
        ("trl_cosine", "get_cosine_scaled_reward", json!({"max_len": 12})),
        ("trl_cosine", "get_cosine_scaled_reward", slopes),
        ("trl_repetition_penalty", "get_repetition_penalty_reward", json!({})),
        (
            "trl_repetition_penalty",
            "get_repetition_penalty_reward",
            json!({"ngram_size": 2, "max_penalty": -3}),
        ),
        ("trl_soft_overlong", "get_soft_overlong_punishment", overlong(0)),
        ("trl_soft_overlong", "get_soft_overlong_punishment", overlong(4)),
        ("trl_soft_overlong", "get_soft_overlong_punishment", overlong(10)),
    ] {
        let row =
            json!({"question": "Q", "answer": "$\\frac{1}{2}$", "original": original, "options": options});
        let group = with_word_ids(group(row, &completions));
        let expected = Vec::from_iter(values(&mut trl, group.clone()).into_iter().flatten());
        assert_eq!(trl.take_warnings(), [""; 0]);
        let mut setting = options;
        setting["use"] = ours.into();
        let mut rewards = start(std::slice::from_ref(&setting)).unwrap();
        assert_near(&values(&mut rewards, group), &expected, &setting);
    }
}

#[test]
fn open_r1s_format_rewards_want_each_tag_on_a_line_of_its_own() {
    let strict = "<think>\nso\n</think>\n<answer>\n```python\npass\n```\n</answer>";
    let with_more = format!("{strict}\nand <think>\n");
    let run_on = format!("{strict}.");
    let inline = "<think>so</think><answer>```python\npass\n```</answer>";
    let no_code = "<think>\n```python\n```\n</think>\n<answer>\n42\n</answer>";
    let with = |values: [f64; 5]| {
        Vec::from_iter([strict, &with_more, &run_on, inline, no_code].into_iter().zip(values))
    };
    check(json!("open_r1_format"), &with([1.0, 1.0, 0.0, 0.0, 1.0]));
    check(json!("open_r1_tag_count"), &with([1.0, 0.75, 1.0, 0.0, 1.0]));
    check(json!("open_r1_code_format"), &with([1.0, 1.0, 0.0, 0.0, 0.0]));
    check(json!({"use": "open_r1_code_format", "language": "cpp"}), &[(strict, 0.0)]);
    let in_cpp =
        group(json!({"question": "Q", "language": "cpp"}), &[strict, &strict.replace("python", "cpp")]);
    assert_eq!(values(&mut start(&[json!("open_r1_code_format")]).unwrap(), in_cpp), [Some(0.0), Some(1.0)]);
}

#[test]
fn open_r1_counts_steps_and_repeated_words() {
    let steps = [
        ("1. a\n2. b", 1.0 / 3.0),
        ("Step 12: a\n- b", 2.0 / 3.0),
        ("First, Next,\n* Finally,", 1.0),
        ("", 0.0),
    ];
    check(json!("open_r1_reasoning_steps"), &steps);
    let repeats = [("a b c", 0.0), ("a", 0.0), ("so So  SO\nso", -2.0 / 3.0), ("a b a b c", -0.25)];
    check(json!({"use": "open_r1_repetition_penalty", "ngram_size": 2}), &repeats);
}

#[test]
fn open_r1_prices_answers_by_their_characters() {
    // A half, the whole and twice `max_len`, where the cosine is 0, -1 and 1.
    let pad = |answer: &str, length: usize| format!("{:é>length$}", format!(" \\boxed{{{answer}}}"));
    let [right, wrong] = ["42", "41"].map(|answer| [20, 40, 80].map(|length| pad(answer, length)));
    let all = right.iter().chain(&wrong).map(String::as_str);
    check(
        json!({"use": "open_r1_cosine", "max_len": 40}),
        &Vec::from_iter(all.zip([0.75, 0.5, 1.0, -0.25, -0.5, 0.0])),
    );

    let mut rewards = start(&[json!("open_r1_length")]).unwrap();
    rewards.submit(vec![replies(&[&right[0], &wrong[0], &right[1]])]);
    rewards.submit(vec![replies(&[&wrong[2], &right[2]])]);
    let found = Vec::from_iter(collect(&mut rewards).iter().map(first_value));
    assert_near(&found, &[0.5, 0.0, 0.5 - 1.0 / 3.0, -0.5, -0.5], &json!("one step"));
    assert_eq!(values(&mut rewards, replies(&[&right[0], &wrong[0]])), [Some(0.0); 2]);
}

#[test]
fn an_option_that_would_make_nonsense_is_refused() {
    for (setting, part) in [
        (json!("trl_cosine"), "`max_len`"),
        (json!({"use": "open_r1_cosine", "max_len": 0}), "at least 1"),
        (json!({"use": "trl_repetition_penalty", "ngram_size": 0}), "at least 1"),
        (json!({"use": "trl_repetition_penalty", "max_penalty": 1}), "at most 0"),
        (json!({"use": "trl_soft_overlong", "max_completion_len": 9}), "`soft_punish_cache`"),
        (json!({"use": "trl_reasoning_accuracy", "reasoning_delimiters": [""]}), "empty"),
    ] {
        assert_refused(RewardSpec::parse(&setting), &[part]);
    }
}
