//! Verdicts a second on one core, and the slowest verdict on each hostile text, in CPU time.
//!
//! `cargo bench -p cohort-verify -- CASES.jsonl`, with `gold`, `completion` and `kind` on each line.

#[path = "../tests/support/hostile_texts.rs"]
mod hostile_texts;

use std::error::Error;
use std::hint::black_box;
use std::time::Duration;

use cohort_verify::{Kind, Verifier};
use cpu_time::ThreadTime;

#[derive(serde::Deserialize)]
struct Case {
    gold: String,
    completion: String,
    kind: Kind,
}

/// The mean time of `work`, over repeats that take `at_least` together.
fn seconds(at_least: Duration, work: impl Fn()) -> f64 {
    let start = ThreadTime::now();
    let mut repeats = 0_u32;
    while start.elapsed() < at_least {
        work();
        repeats += 1;
    }
    start.elapsed().as_secs_f64() / f64::from(repeats)
}

fn judge(kind: Kind, gold: &str, completion: &str) {
    black_box(Verifier::new(kind).judge(black_box(gold), black_box(completion)));
}

fn main() -> Result<(), Box<dyn Error>> {
    for path in std::env::args().skip(1).filter(|argument| !argument.starts_with('-')) {
        let text = std::fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))?;
        let cases: Vec<Case> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let pass = || cases.iter().for_each(|case| judge(case.kind, &case.gold, &case.completion));
        println!(
            "{path}: {:.0} verdicts a second",
            cases.len() as f64 / seconds(Duration::from_secs(2), pass)
        );
    }
    for (name, text) in hostile_texts::hostile_texts() {
        let mut slowest = 0.0_f64;
        for completion in [format!("\\boxed{{{text}}}"), text] {
            for kind in [Kind::Number, Kind::Math, Kind::Choice] {
                slowest = slowest.max(seconds(Duration::from_millis(20), || judge(kind, "7", &completion)));
            }
        }
        println!("{name:>26}: {:7.3} ms", slowest * 1e3);
    }
    Ok(())
}
