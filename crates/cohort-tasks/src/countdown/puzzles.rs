//! `builtin:countdownN`: puzzles of N numbers. Each has a solution as its answer, and a completion to imitate, which makes
//! some attempts that fail before it gives that solution. No test puzzle is a training puzzle, in any order.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::{OPERATORS, Step, apply};
use crate::data::Split;
use crate::hash::stable_hash;

pub const SIZES: RangeInclusive<usize> = 3..=6;
const NUMBERS: RangeInclusive<u32> = 1..=9;
/// What the steps of a completion keep to.
const RESULTS: RangeInclusive<u32> = 1..=40;
const MOST_FAILURES: usize = 3;
const TRAINING_ROWS: usize = 100_000;
/// There are fewer where a size has fewer different puzzles.
const TEST_ROWS: usize = 500;
/// One in this many puzzles is kept for tests.
const TEST_SHARE: u64 = 10;

/// Draws that are the same in every release, as stored runs need.
struct Draws {
    row: [u64; 2],
    count: u64,
}

impl Draws {
    fn below(&mut self, end: usize) -> usize {
        self.count += 1;
        let key = [self.count, self.row[0], self.row[1]].map(u64::to_le_bytes);
        (mixed(key.as_flattened()) % end as u64) as usize
    }
}

/// A hash in which every bit depends on all of the input.
fn mixed(bytes: &[u8]) -> u64 {
    stable_hash(&stable_hash(bytes).to_be_bytes()) >> 32
}

struct Puzzle {
    numbers: Vec<u32>,
    solution: Vec<Step>,
    failures: Vec<Vec<Step>>,
}

impl Puzzle {
    fn new(size: usize, row: usize) -> Self {
        let draws = &mut Draws { row: [size as u64, row as u64], count: 0 };
        let numbers =
            Vec::from_iter((0..size).map(|_| NUMBERS.start() + draws.below(NUMBERS.count()) as u32));
        let solution = random_attempt(&numbers, draws);
        let attempts = (0..draws.below(MOST_FAILURES + 1)).map(|_| random_attempt(&numbers, draws));
        let failures = attempts.filter(|attempt| reached(attempt) != reached(&solution)).collect();
        Self { numbers, solution, failures }
    }

    /// The same for every order of the numbers.
    fn identity(&self) -> Vec<u8> {
        let mut identity = Vec::from_iter(self.numbers.iter().map(|&number| number as u8));
        identity.sort_unstable();
        identity.push(reached(&self.solution) as u8);
        identity
    }

    fn split(&self) -> Split {
        if mixed(&self.identity()).is_multiple_of(TEST_SHARE) { Split::Test } else { Split::Train }
    }

    fn row(&self) -> Value {
        let attempts = self.failures.iter().chain([&self.solution]).map(|attempt| joined(attempt, " , "));
        json!({
            "prompt": format!("make {} from {} :", reached(&self.solution), joined(&self.numbers, " ")),
            "answer": joined(&self.solution, " , "),
            "completion": joined(&Vec::from_iter(attempts), " ; "),
        })
    }
}

pub fn rows(size: usize, split: Split) -> impl Iterator<Item = Value> {
    let mut tested = HashSet::new();
    (0..TRAINING_ROWS)
        .map(move |row| Puzzle::new(size, row))
        .filter(move |puzzle| puzzle.split() == split)
        .filter(move |puzzle| split == Split::Train || tested.insert(puzzle.identity()))
        .take(if split == Split::Train { TRAINING_ROWS } else { TEST_ROWS })
        .map(|puzzle| puzzle.row())
}

/// Takes the numbers in a random order, and joins each to the result so far.
fn random_attempt(numbers: &[u32], draws: &mut Draws) -> Vec<Step> {
    let mut unused = numbers.to_vec();
    let mut left = unused.swap_remove(draws.below(numbers.len()));
    let mut steps = Vec::new();
    while !unused.is_empty() {
        let right = unused.swap_remove(draws.below(unused.len()));
        let step = |operator| {
            let result = apply(left, operator, right).filter(|result| RESULTS.contains(result))?;
            Some(Step { left, operator, right, result })
        };
        // Never none: what is too large to add to is large enough to subtract from.
        let possible = Vec::from_iter(OPERATORS.into_iter().filter_map(step));
        steps.push(possible[draws.below(possible.len())]);
        left = reached(&steps);
    }
    steps
}

fn reached(attempt: &[Step]) -> u32 {
    attempt.last().map_or(0, |step| step.result)
}

fn joined(items: &[impl ToString], between: &str) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(between)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::countdown::check::judge;

    /// The target, and then the numbers from the lowest.
    fn asked(row: &Value) -> Vec<u32> {
        let words = row["prompt"].as_str().unwrap().split(' ');
        let mut numbers = Vec::from_iter(words.filter_map(|word| word.parse().ok()));
        numbers[1..].sort_unstable();
        numbers
    }

    #[test]
    fn completions_solve_their_puzzles_and_tests_are_unseen() {
        for size in SIZES {
            let test = Vec::from_iter(rows(size, Split::Test).take(100));
            let tested = HashSet::<_>::from_iter(test.iter().map(asked));
            assert_eq!(tested.len(), 100);
            for row in rows(size, Split::Train).take(2000) {
                let [answer, completion] = ["answer", "completion"].map(|name| row[name].as_str().unwrap());
                assert_eq!(judge(answer, completion, false).correct, Some(true), "{row}");
                assert!(answer.ends_with(&format!("= {}", asked(&row)[0])), "{row}");
                assert!(asked(&row).len() == 1 + size && !tested.contains(&asked(&row)), "{row}");
            }
        }
    }
}
