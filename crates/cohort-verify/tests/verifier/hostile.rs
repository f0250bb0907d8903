//! Hostile texts get a verdict on a small stack. The benchmark times them.

#[path = "../support/hostile_texts.rs"]
mod hostile_texts;

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use cohort_verify::{Kind, Verifier};

use crate::boxed;

#[test]
fn hostile_texts_are_wrong_as_answers_and_as_golds() {
    let judge_all = || {
        for (name, text) in hostile_texts::hostile_texts() {
            for (kind, gold) in [(Kind::Number, "7"), (Kind::Math, "7"), (Kind::Choice, "C")] {
                let verifier = Verifier::new(kind);
                assert!(!verifier.judge(gold, &boxed(&text)).correct, "{name}");
                assert!(!verifier.judge(gold, &text).correct, "{name}");
                assert!(!verifier.judge(&text, &boxed(gold)).correct, "{name}");
            }
        }
    };
    thread::Builder::new().stack_size(512 << 10).spawn(judge_all).unwrap().join().unwrap();
}

#[test]
fn a_value_out_of_reach_equals_only_its_own_spelling() {
    let math = Verifier::new(Kind::Math);
    assert!(math.judge("9^{9^{9}}", r"\boxed{ 9^{9^{9}} }").correct);
    assert!(!math.judge("9^{9^{9}}", r"\boxed{9^{9^{8}}}").correct);
}

#[test]
fn a_huge_power_is_not_computed() {
    let (sender, verdict) = mpsc::channel();
    thread::spawn(move || sender.send(Verifier::new(Kind::Math).judge("7", &boxed("9^{9^{9}}")).correct));
    assert_eq!(verdict.recv_timeout(Duration::from_secs(10)), Ok(false));
}

#[test]
fn the_budget_of_arithmetic_runs_out_at_one_place_on_any_number_of_threads() {
    let verdicts = || {
        let seven = |terms| boxed(&("7^{999}-7^{999}+".repeat(terms) + "7"));
        Vec::from_iter((1..=12).map(|terms| Verifier::new(Kind::Math).judge("7", &seven(terms)).correct))
    };
    let alone = verdicts();
    assert!(alone[0] && !alone[11], "{alone:?}");
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(verdicts(), alone));
        }
    });
}

#[test]
fn an_answer_is_found_after_a_megabyte_of_working() {
    let working = "Then 2 + 2 = 4. ".repeat(1 << 16);
    for ending in [r"\boxed{7}", "The answer is 7.", "That makes 7."] {
        assert!(Verifier::new(Kind::Number).judge("7", &format!("{working}{ending}")).correct);
    }
}
