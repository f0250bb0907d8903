//! Calls as Qwen3.5 writes them:
//!
//! ```text
//! <tool_call>
//! <function=weather>
//! <parameter=city>
//! Paris
//! </parameter>
//! </function>
//! </tool_call>
//! ```

use serde_json::Map;

use super::{CallSyntax, TOOL_CALL, Tags, ToolCall};

const FUNCTION: Tags = Tags { open: "<function=", close: "</function>" };
const PARAMETER: Tags = Tags { open: "<parameter=", close: "</parameter>" };

/// Adds the calls that `text` starts with, if it has any, and returns the rest.
pub(super) fn take<'a>(text: &'a str, calls: &mut Vec<ToolCall>) -> Option<&'a str> {
    let (first, mut rest) = read_call(text.strip_prefix(TOOL_CALL.open)?)?;
    calls.push(first);
    while let Some((call, after)) = read_call(rest) {
        calls.push(call);
        rest = after;
    }
    Some(rest.trim_start().strip_prefix(TOOL_CALL.close).unwrap_or(rest))
}

/// Either closing tag shows that the call is whole. Without both, it may have been cut off between two parameters.
fn read_call(text: &str) -> Option<(ToolCall, &str)> {
    let (name, mut rest) = read_name(text, &FUNCTION)?;
    let mut arguments = Map::new();
    while let Some((key, inside)) = read_name(rest, &PARAMETER) {
        let (value, after) = read_value(inside)?;
        arguments.insert(key.to_owned(), value.into());
        rest = after;
    }
    let end = rest.trim_start();
    let after = end.strip_prefix(FUNCTION.close).or(end.starts_with(TOOL_CALL.close).then_some(end))?;
    Some((ToolCall { name: name.to_owned(), arguments, syntax: CallSyntax::Xml }, after))
}

/// The name in the opening tag that `text` starts with, and the text after that tag.
fn read_name<'a>(text: &'a str, tags: &Tags) -> Option<(&'a str, &'a str)> {
    let inside = text.trim_start().strip_prefix(tags.open)?;
    let (name, after) = inside.split_at(inside.find(['>', '<', '\n'])?);
    Some(name.trim()).filter(|name| !name.is_empty()).zip(after.strip_prefix('>'))
}

/// Nothing in a value is escaped, so a closing tag ends it only where the call goes on after that tag.
fn read_value(text: &str) -> Option<(&str, &str)> {
    let goes_on = |after: &&str| {
        [PARAMETER.open, FUNCTION.close, TOOL_CALL.close]
            .iter()
            .any(|tag| after.trim_start().starts_with(tag))
    };
    for (at, _) in text.match_indices('<') {
        let (value, rest) = text.split_at(at);
        if let Some(after) = rest.strip_prefix(PARAMETER.close).filter(goes_on) {
            // The template gives each tag a line of its own. Any other white space is the value's.
            let value = value.strip_prefix('\n').unwrap_or(value);
            return Some((value.strip_suffix('\n').unwrap_or(value), after));
        }
        // The value was never closed, and would swallow the next one.
        if value.ends_with('\n') && rest.starts_with(PARAMETER.open) {
            return None;
        }
    }
    None
}
