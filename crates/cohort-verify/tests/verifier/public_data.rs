//! Real answers and real gold answers, read from the folder in `COHORT_SHARED`.

use std::path::PathBuf;

use cohort_verify::{Kind, Verifier};
use serde_json::Value;

fn rows(file: &str) -> Vec<Value> {
    let root = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    let path = root.join(std::env::var("COHORT_SHARED").unwrap_or("../shared".into())).join(file);
    let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
#[ignore = "needs the test data in COHORT_SHARED"]
fn agrees_with_the_labels_of_real_answers() {
    let cases = rows("vectors/verifier.jsonl");
    let mut misses = 0;
    let mut false_accepts = 0;
    for (line, case) in (1..).zip(&cases) {
        let kind: Kind = serde_json::from_value(case["kind"].clone()).unwrap();
        let gold = case["gold"].as_str().unwrap();
        let verdict = Verifier::new(kind).judge(gold, case["completion"].as_str().unwrap());
        if verdict.correct != case["expected"] {
            println!("line {line}: gold {gold:?}, {verdict:?}");
            *(if verdict.correct { &mut false_accepts } else { &mut misses }) += 1;
        }
    }
    let agreement = 1.0 - f64::from(misses + false_accepts) / cases.len() as f64;
    println!(
        "{} cases, {misses} misses, {false_accepts} false accepts, agreement {agreement:.4}",
        cases.len()
    );
    assert!(agreement >= 0.985 && false_accepts <= 2);
}

/// Every gold field, with its kind.
fn golds() -> Vec<(Kind, String)> {
    let files = [
        ("gsm8k/train", Kind::Number),
        ("gsm8k/test", Kind::Number),
        ("math/train", Kind::Math),
        ("math/math500", Kind::Math),
        ("aime/aime2024", Kind::Number),
        ("aime/aime2024", Kind::Math),
        ("aime/aime2025", Kind::Number),
        ("aime/aime2025", Kind::Math),
        ("amc12/amc12_choices", Kind::Choice),
        ("amc12/amc12_full_sample", Kind::Choice),
    ];
    let answers = |(file, kind): (&str, Kind)| {
        let rows = rows(&format!("data/{file}.jsonl"));
        rows.into_iter().map(move |row| (kind, row["answer"].as_str().unwrap().to_string()))
    };
    files.into_iter().flat_map(answers).collect()
}

/// `answer` with one digit, sign or option letter changed, in every place.
fn changes(kind: Kind, answer: &str) -> Vec<String> {
    if kind == Kind::Choice {
        return "ABCDE".chars().map(String::from).filter(|letter| letter != answer).collect();
    }
    let change = |(at, old): (usize, char)| {
        let new = match old {
            '9' => '8',
            '0'..='8' => char::from(old as u8 + 1),
            '+' => '-',
            '-' if !answer[..at].ends_with("\\phantom ") => '+',
            _ => return None,
        };
        Some(format!("{}{new}{}", &answer[..at], &answer[at + 1..]))
    };
    let starts_with_nonzero =
        answer.starts_with(|first| matches!(first, '1'..='9')) && !answer.contains("\\pm");
    answer
        .char_indices()
        .filter_map(change)
        .chain(starts_with_nonzero.then(|| format!("-{answer}")))
        .collect()
}

#[test]
#[ignore = "needs the test data in COHORT_SHARED"]
fn every_gold_equals_itself_and_no_change_of_it() {
    let mut unusable = Vec::new();
    let mut faults = Vec::new();
    let mut changed = 0;
    let golds = golds();
    for (kind, field) in &golds {
        let verifier = Verifier::new(*kind);
        let Some(answer) = verifier.gold(field).filter(|_| verifier.can_match(field)) else {
            unusable.push(field.as_str());
            continue;
        };
        let accepts =
            |answer: &str| verifier.judge(field, &format!("So it is $\\boxed{{{answer}}}$.")).correct;
        if !accepts(&answer) {
            faults.push(format!("{answer} is not itself"));
        }
        for change in changes(*kind, &answer) {
            changed += 1;
            if accepts(&change) {
                faults.push(format!("{change} passes for {answer}"));
            }
        }
    }
    println!("{} golds, {changed} changes", golds.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert_eq!(unusable, ["", "", "D or E (both were accepted)"]);
}

#[test]
#[ignore = "needs the test data in COHORT_SHARED"]
fn no_wrong_option_of_a_problem_passes_for_another() {
    let math = Verifier::new(Kind::Math);
    for problem in rows("data/amc12/amc12_choices.jsonl") {
        let options: Vec<String> = serde_json::from_value(problem["choices"].clone()).unwrap();
        for gold in &options {
            for other in options.iter().filter(|other| *other != gold) {
                assert!(!math.judge(gold, &crate::boxed(other)).correct, "{other} passes for {gold}");
            }
        }
    }
}
