//! The answer check `json`: whether a reply is the same JSON object as the gold answer.

use cohort_verify::{Reply, Verdict, last_answer_tags};
use serde_json::Value;

pub(super) fn judge(gold: &str, reply: &str) -> Verdict {
    let stated = stated(reply);
    let correct = stated.as_ref().zip(self::stated(gold)).is_some_and(|(stated, gold)| same(stated, &gold));
    Verdict { correct, extracted: stated.map(|stated| stated.to_string()) }
}

/// The object, or the list of objects, that is all of the reply, of its answer tags or of its one code block.
fn stated(reply: &str) -> Option<Value> {
    let answer = Reply::read(reply).answer;
    let answer = last_answer_tags(&answer).unwrap_or(&answer);
    let in_code_block = || match Vec::from_iter(answer.split("```"))[..] {
        [_, code, _] => serde_json::from_str(code.trim_start_matches(char::is_alphabetic)).ok(),
        _ => None,
    };
    match serde_json::from_str(answer).ok().or_else(in_code_block)? {
        // A gold answer that is a list of one has been read as its item.
        Value::Array(mut items) if items.len() == 1 => items.pop().filter(Value::is_object),
        Value::Array(items) => items.iter().all(Value::is_object).then(|| items.into()),
        other => Some(other).filter(Value::is_object),
    }
}

/// Whatever the order of the keys, and whether a whole number has a point.
fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)))
        }
        _ => a == b,
    }
}
