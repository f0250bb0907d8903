//! The reward `countdown`. The gold answer is any one solution, which shows both the numbers and the target.

use cohort_verify::Reply;

use super::Step;
use crate::episode::{Outcome, Part};

/// What true steps come to.
#[derive(PartialEq)]
struct Attempt {
    /// Those that no earlier step gave, from the lowest.
    numbers: Vec<u32>,
    reached: u32,
}

impl Attempt {
    /// `None` unless all steps are true, and each result but the last is used by a later step.
    fn parse(text: &str) -> Option<Self> {
        let mut numbers = Vec::new();
        let mut results = Vec::new();
        for step in text.split(',') {
            let step = Step::parse(step).filter(|step| step.is_true())?;
            for operand in [step.left, step.right] {
                match results.iter().position(|&result| result == operand) {
                    Some(at) => _ = results.swap_remove(at),
                    None => numbers.push(operand),
                }
            }
            results.push(step.result);
        }
        numbers.sort_unstable();
        let [reached] = results[..] else { return None };
        Some(Self { numbers, reached })
    }
}

/// Only the last attempt counts. With `is_graded`, one that uses the numbers properly and misses the target by `d`
/// earns `1 / (1 + d)`.
pub fn judge(gold: &str, reply: &str, is_graded: bool) -> Part {
    let answer = Reply::read(reply).answer;
    let last = answer.split([';', '\n']).map(str::trim).rfind(|attempt| !attempt.is_empty());
    let distance = Attempt::parse(gold)
        .zip(last.and_then(|last| Attempt::parse(last.trim_end_matches('.'))))
        .filter(|(solution, attempt)| solution.numbers == attempt.numbers)
        .map(|(solution, attempt)| solution.reached.abs_diff(attempt.reached));
    let paid = distance.filter(|&distance| is_graded || distance == 0);
    let value = paid.map_or(0.0, |distance| 1.0 / (1.0 + f64::from(distance)));
    Part {
        correct: Some(distance == Some(0)),
        extracted: last.map(str::to_owned),
        ..Outcome::Value(value).into()
    }
}

#[test]
fn any_true_use_of_each_number_once_is_right() {
    // 20 from 2, 4, 5 and 6.
    let gold = "6 - 4 = 2 , 2 + 2 = 4 , 4 * 5 = 20";
    let values = |reply| {
        [false, true].map(|is_graded| match judge(gold, reply, is_graded).outcome {
            Outcome::Value(value) => value,
            _ => f64::NAN,
        })
    };
    for right in [
        gold,
        "6*5=30, 30-4=26, 26-2=24; 6-4=2, 2*2=4, 5*4=20.\n",
        "6 + 4 = 10 , 10 * 2 = 20 , 20 / 5 = 4\n6 - 4 = 2 , 2 * 5 = 10 , 2 * 10 = 20",
        "6 - 4 = 2 , 5 * 2 = 10 , 2 * 10 = 20",
    ] {
        assert_eq!(values(right), [1.0, 1.0], "{right}");
    }
    assert_eq!(values("6 * 5 = 30 , 4 * 2 = 8 , 30 - 8 = 22"), [0.0, 1.0 / 3.0]);
    for worthless in [
        "",
        "20",
        "4 * 5 = 20",
        "6 - 2 = 4 , 4 * 5 = 20",
        "6 - 2 = 4 , 4 * 5 = 20 , 4 * 5 = 20",
        "6 - 2 = 4 , 4 - 4 = 0 , 4 * 5 = 20 , 20 + 0 = 20",
        "6 + 4 = 10 , 10 + 2 = 12 , 12 + 5 = 20",
        "5 / 2 = 2 , 6 + 4 = 10 , 2 * 10 = 20",
        "6 - 4 = 2 , 2 + 2 = 4 , 4 * 5 = 20.5",
        "6 - 4 = 2 , 2 + 2 = 4 , 4 * 5 = 20 ; 6 - 4",
        "4294967295 * 4294967295 = 1 , 1 / 0 = 0",
    ] {
        assert_eq!(values(worthless), [0.0, 0.0], "{worthless}");
    }
}
