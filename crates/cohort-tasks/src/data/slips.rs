//! Cells that are valid, but plainly not what their author meant.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

/// JSON reads the start of `\boxed`, `\frac`, `\times` and `\right` as a control character.
pub(super) fn has_lost_backslash(cell: &Value) -> bool {
    static LOST: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[\x08\x0c][a-z]{2}|\t(imes|ext\{|heta|frac)|\right").expect("a valid pattern")
    });
    match cell {
        Value::String(text) => LOST.is_match(text),
        Value::Array(items) => items.iter().any(has_lost_backslash),
        Value::Object(fields) => fields.values().any(has_lost_backslash),
        _ => false,
    }
}

/// `None`, `[]`, `b'18'`, `('18',)` or `"18"` with its quotes.
pub(super) fn is_printed_value(answer: &str) -> bool {
    static PRINTED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^(None|null|\[\]|b?'[^']*'|"[^"]*"|\([^,]*,\))$"#).expect("a valid pattern")
    });
    PRINTED.is_match(answer)
}
