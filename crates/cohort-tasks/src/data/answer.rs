//! The gold answer in a cell.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::literal;
use crate::error::{Error, Result, excerpt};

/// What spreadsheets and pandas write where they have no value.
const NO_VALUE: [&str; 9] = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "N/A", "nan", "NaN"];

pub(super) fn is_missing(answer: &str) -> bool {
    answer.is_empty() || NO_VALUE.contains(&answer)
}

/// Whether it may be a number with points between its thousands, or a negative one as accountants write it.
pub(super) fn is_ambiguous(answer: &str, decimal_commas: bool) -> bool {
    static GROUPED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^-?[1-9][0-9]{0,2}(\.[0-9]{3})+$").expect("a valid pattern"));
    let in_brackets = answer.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    decimal_commas && GROUPED.is_match(answer)
        || in_brackets.is_some_and(|inside| inside.parse::<f64>().is_ok())
}

/// The item of a list of one that is stored as text, such as `["18"]`.
pub(super) fn unwrapped(value: &Value) -> Option<Value> {
    match value {
        Value::String(text) => match literal::parse(text)?.as_array()?.as_slice() {
            [item @ (Value::String(_) | Value::Number(_))] => Some(item.clone()),
            _ => None,
        },
        Value::Array(items) if items.len() == 1 => unwrapped(&items[0]),
        _ => None,
    }
}

pub(super) fn text(value: &Value, decimal_commas: bool) -> Result<String> {
    static WITH_COMMA: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^-?[0-9.]+,[0-9]+$").expect("a valid pattern"));
    /// Above this a float no longer holds every whole number.
    const EXACT: f64 = (1u64 << 53) as f64;
    match value {
        Value::String(text) if decimal_commas && WITH_COMMA.is_match(text) => Err(Error::input(format!(
            "in a file separated by semicolons, the comma in the answer `{}` may be a decimal one; write \
             decimals with a point, thousands with no separator, and lists with a space after each comma",
            excerpt(text)
        ))),
        Value::String(text) => Ok(final_answer(text).to_owned()),
        Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
            Some(float) if float.abs() > EXACT => Err(Error::input(format!(
                "the answer {number} is too large to be exact as a number; store it as text"
            ))),
            Some(float) => Ok(float.to_string()),
            None => Ok(number.to_string()),
        },
        Value::Array(items) if items.len() == 1 && !items[0].is_null() => text(&items[0], decimal_commas),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            Ok(items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", "))
        }
        other => Ok(other.to_string()),
    }
}

/// What follows `####` on a worked solution's last line, or is in its last box; any other text whole.
pub(super) fn final_answer(text: &str) -> &str {
    let marked =
        text.trim_end().rsplit_once("####").map(|(_, rest)| rest).filter(|rest| !rest.contains('\n'));
    marked.or_else(|| cohort_verify::last_box(text)).unwrap_or(text).trim()
}
