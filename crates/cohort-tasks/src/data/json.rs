//! JSON Lines, and JSON files that hold a list of rows.

use std::fmt;
use std::io::{BufRead, Read};

use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use super::rows::{MAX_ROW_BYTES, NOT_UTF8, Position, Rows, too_deep, too_large};
use crate::error::{Result, excerpt};

pub(super) fn read_lines(mut text: impl BufRead, rows: &mut Rows) -> Result<()> {
    if opens_a_list(&mut text) {
        return read_list(text, rows);
    }
    rows.lift_reading_limit();
    let mut line = Vec::new();
    for number in 1.. {
        let position = Position::Line(number);
        let location = rows.location(position);
        line.clear();
        let read = text.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line);
        if read.map_err(|cause| location.error(cause))? > MAX_ROW_BYTES && !line.ends_with(b"\n") {
            text.skip_until(b'\n').map_err(|cause| location.error(cause))?;
        }
        match parse_line(&line) {
            Ok(value) => push(position, value, rows)?,
            Err(cause) => rows.push_broken(position, cause)?,
        }
        if line.is_empty() || rows.is_full() {
            break;
        }
    }
    Ok(())
}

/// An empty line is null.
fn parse_line(line: &[u8]) -> std::result::Result<Value, String> {
    if line.len() > MAX_ROW_BYTES {
        return Err(too_large());
    }
    // Files joined end to end keep their byte-order marks.
    match str::from_utf8(line).map_err(|_| NOT_UTF8)?.trim_end().trim_start_matches('\u{feff}') {
        "" => Ok(Value::Null),
        line => serde_json::from_str(line).map_err(|cause| {
            let hint = if cause.is_eof() { "; each row must be whole on one line" } else { "" };
            format!("{}{hint}", describe(&cause))
        }),
    }
}

/// Reads a list of rows, rows one after another, or an object that wraps one list of rows.
pub(super) fn read_document(mut text: impl BufRead, rows: &mut Rows) -> Result<()> {
    if opens_a_list(&mut text) {
        return read_list(text, rows);
    }
    let mut values = serde_json::Deserializer::from_reader(text).into_iter::<Value>().peekable();
    let mut number = 0;
    while !rows.is_full()
        && let Some(value) = values.next()
    {
        let value = value.map_err(|cause| syntax_error(&cause, rows))?;
        let is_whole_file = number == 0 && values.peek().is_none();
        for value in if is_whole_file { unwrapped(value, rows)? } else { vec![value] } {
            number += 1;
            if !rows.is_full() {
                push(Position::Row(number), value, rows)?;
            }
        }
    }
    Ok(())
}

/// The rows of a file that is one object: those of its one list of rows, or else the object itself.
fn unwrapped(document: Value, rows: &Rows) -> Result<Vec<Value>> {
    let Value::Object(mut fields) = document else { return Ok(vec![document]) };
    let holds_rows = |value: &Value| value[0].is_object() && value[0].get("role").is_none();
    let holds_a_column = |value: &Value| value[0].is_string() || value["0"].is_string();
    let by_columns = fields.values().any(holds_a_column) && !fields.values().any(Value::is_string);
    let mut lists: Vec<_> = fields.values_mut().filter(|value| holds_rows(value)).collect();
    match lists.as_mut_slice() {
        [Value::Array(list)] => Ok(std::mem::take(list)),
        [] if !by_columns => Ok(vec![Value::Object(fields)]),
        _ => Err(rows.error("it must hold one list of rows, such as [{\"question\": ...}, ...]")),
    }
}

fn opens_a_list(text: &mut impl BufRead) -> bool {
    text.fill_buf().is_ok_and(|start| start.trim_ascii_start().starts_with(b"["))
}

/// Takes the list's rows one at a time, so that the size limit applies to each and `data.limit` stops early.
fn read_list(text: impl BufRead, rows: &mut Rows) -> Result<()> {
    let mut parser = serde_json::Deserializer::from_reader(text);
    let mut stopped = None;
    let parsed = parser.deserialize_seq(List { rows, stopped: &mut stopped }).and_then(|()| parser.end());
    stopped.unwrap_or_else(|| parsed.map_err(|cause| syntax_error(&cause, rows)))
}

struct List<'a> {
    rows: &'a mut Rows,
    /// The outcome, when the list was left before its end.
    stopped: &'a mut Option<Result<()>>,
}

impl<'de> Visitor<'de> for List<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> std::result::Result<(), A::Error> {
        let mut number = 0;
        while let Some(value) = list.next_element()? {
            number += 1;
            let pushed = push(Position::Row(number), value, self.rows);
            if pushed.is_err() || self.rows.is_full() {
                *self.stopped = Some(pushed);
                return Err(de::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}

fn push(position: Position, value: Value, rows: &mut Rows) -> Result<()> {
    match value {
        Value::Object(row) => rows.push(position, row),
        Value::Null => Ok(()),
        other => rows.push_broken(
            position,
            format!(
                "a row must be an object with named columns, such as {{\"question\": ...}}, not {}",
                excerpt(&other.to_string())
            ),
        ),
    }
}

fn syntax_error(cause: &serde_json::Error, rows: &Rows) -> crate::Error {
    match cause.line() {
        0 => rows.error(cause),
        line => rows.location(Position::Line(line)).error(describe(cause)),
    }
}

/// The cause without serde_json's line number, which counts from wherever parsing began.
fn describe(cause: &serde_json::Error) -> String {
    let message = cause.to_string();
    match message.split(" at line ").next().unwrap_or_default() {
        "recursion limit exceeded" => too_deep(),
        "invalid unicode code point" => NOT_UTF8.to_owned(),
        "invalid escape" => format!("invalid JSON at column {}: write a backslash as \\\\", cause.column()),
        "expected value" => format!(
            "invalid JSON at column {}: expected a value (JSON has no comments, and null for NaN and None)",
            cause.column()
        ),
        problem if cause.is_io() => problem.to_owned(),
        problem => format!("invalid JSON at column {}: {problem}", cause.column()),
    }
}
