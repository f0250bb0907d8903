mod choice;
mod equality;
mod extraction;
mod hostile;
mod properties;
mod public_data;
mod replies;

use cohort_verify::{Kind, Verifier};

/// Judges each `(gold, completion)`, and fails with all those whose verdict is not `expected`.
#[track_caller]
fn expect(expected: bool, kind: Kind, cases: &[(&str, impl AsRef<str>)]) {
    let fault = |(gold, completion): (&str, &str)| {
        let verdict = Verifier::new(kind).judge(gold, completion);
        (verdict.correct != expected).then(|| format!("gold {gold:?}, {completion:?}: {verdict:?}"))
    };
    let faults: Vec<String> = cases.iter().filter_map(|(gold, text)| fault((gold, text.as_ref()))).collect();
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

fn boxed(answer: &str) -> String {
    format!("\\boxed{{{answer}}}")
}
