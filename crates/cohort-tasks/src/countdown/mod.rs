//! Countdown: reach a target from some numbers, using each once, with the four operations of arithmetic.
//!
//! A solution is a list of steps, such as `6 - 2 = 4 , 4 * 5 = 20`. A reply may make several attempts, with a semicolon
//! or a new line between them. `puzzles` makes the built-in data, and `check` judges replies.

pub mod check;
pub mod puzzles;

use std::fmt::{self, Display};

const OPERATORS: [char; 4] = ['+', '-', '*', '/'];

#[derive(Clone, Copy)]
struct Step {
    left: u32,
    operator: char,
    right: u32,
    result: u32,
}

/// `None` where the result is negative or no whole number.
fn apply(left: u32, operator: char, right: u32) -> Option<u32> {
    match operator {
        '+' => left.checked_add(right),
        '-' => left.checked_sub(right),
        '*' => left.checked_mul(right),
        _ => left.checked_div(right).filter(|quotient| quotient * right == left),
    }
}

impl Step {
    fn parse(text: &str) -> Option<Self> {
        let (operation, result) = text.split_once('=')?;
        let (left, right) = operation.split_once(OPERATORS)?;
        let number = |text: &str| text.trim().parse().ok();
        let operator = operation[left.len()..].chars().next()?;
        Some(Self { left: number(left)?, operator, right: number(right)?, result: number(result)? })
    }

    fn is_true(self) -> bool {
        apply(self.left, self.operator, self.right) == Some(self.result)
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} {} = {}", self.left, self.operator, self.right, self.result)
    }
}
