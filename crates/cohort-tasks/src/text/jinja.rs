//! Jinja with what templates written for transformers expect, and with limits on what a template may cost.

use std::collections::HashSet;
use std::fmt::Write;
use std::time::SystemTime;

use minijinja::machinery::{Token, tokenize};
use minijinja::value::{Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Output, State};

use super::json::to_json;

/// The function that prints the date.
pub(super) const CLOCK: &str = "strftime_now";
const LARGEST_TEMPLATE_MB: usize = 1;
/// Names and operators in one tag, and `elif`s in one template. Each nests the syntax tree one level deeper,
/// and minijinja walks that by recursion.
const LONGEST_CHAIN: usize = 400;
/// For one rendering. An instruction costs 1, and so does each `BYTES_PER_FUEL` of text that it makes.
const FUEL: u64 = 2_000_000;
const BYTES_PER_FUEL: usize = 64;
/// Levels of lists and maps in a value that is written out.
const DEEPEST_VALUE: usize = 128;

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(FUEL));
    environment.set_formatter(write_value);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    // Templates ask this of `tools`, which is none. minijinja would iterate over that; Python would not.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    stop_clock(&mut environment, SystemTime::now());
    environment
}

/// Makes it always `now` for the templates, so that a prompt does not change at midnight.
pub(super) fn stop_clock(environment: &mut Environment, now: SystemTime) {
    let now = chrono::DateTime::<chrono::Local>::from(now);
    environment.add_function(CLOCK, move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", now.format(format)).map_err(|_| invalid("not a date format"))?;
        Ok(text)
    });
}

/// Compiles `source` if it is within the limits. Returns the variables that it reads.
pub(super) fn add_template(
    environment: &mut Environment<'static>,
    name: &str,
    source: String,
) -> Result<HashSet<String>, Error> {
    if source.len() > LARGEST_TEMPLATE_MB << 20 {
        return Err(invalid(format!("it is over the limit of {LARGEST_TEMPLATE_MB} MB")));
    }
    if longest_chain(environment, &source) > LONGEST_CHAIN {
        return Err(invalid(format!(
            "a tag has over {LONGEST_CHAIN} names and operators, or there are over {LONGEST_CHAIN} `elif`s; split it up"
        )));
    }
    environment.add_template_owned(name.to_owned(), source)?;
    Ok(environment.get_template(name)?.undeclared_variables(false))
}

pub(super) fn write_value(out: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    pay_for(state, value, 0)?;
    minijinja::escape_formatter(out, state, value)
}

/// Spends fuel on a value before it is written out: one that holds another twice, or itself, was cheap to make.
pub(super) fn pay_for(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if depth > DEEPEST_VALUE {
        return Err(invalid(format!("a value is nested over {DEEPEST_VALUE} levels deep")));
    }
    state.consume_fuel(1 + (value.as_str().map_or(0, str::len) / BYTES_PER_FUEL) as u64)?;
    match value.kind() {
        ValueKind::Seq => value.try_iter()?.try_for_each(|item| pay_for(state, &item, depth + 1)),
        ValueKind::Map => {
            value.try_iter()?.try_for_each(|key| pay_for(state, &value.get_item(&key)?, depth + 1))
        }
        _ => Ok(()),
    }
}

/// Why rendering failed.
pub(super) fn explain(error: &Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!(
            "it went past the limit of {FUEL} steps, where making {BYTES_PER_FUEL} bytes of text is a step; \
             look for a runaway loop or a huge value"
        ),
        _ => error.to_string(),
    }
}

/// Stops at a syntax error, as the parser will.
fn longest_chain(environment: &Environment, source: &str) -> usize {
    let mut in_tag = 0;
    let mut elifs = 0;
    let mut longest = 0;
    for (token, _) in tokenize(source, false, environment.syntax().clone()).map_while(Result::ok) {
        match token {
            Token::VariableStart | Token::BlockStart => in_tag = 0,
            Token::Ident("elif") => elifs += 1,
            // A table of literals may be as long as it likes.
            Token::Str(_)
            | Token::String(_)
            | Token::Int(_)
            | Token::Float(_)
            | Token::Comma
            | Token::Colon => {}
            _ => in_tag += 1,
        }
        longest = longest.max(in_tag).max(elifs);
    }
    longest
}

pub(super) fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
