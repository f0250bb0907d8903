//! Reads a model's reply into thinking, answer and tool calls. Nothing else in Cohort looks for their tags.

mod xml_call;

use serde_json::{Deserializer, Map, Value};

pub const THINK: Tags = Tags { open: "<think>", close: "</think>" };
/// Qwen's and Hermes's. Llama 3 starts its answer with the bare object, and Granite and Mistral with a list of them.
pub const TOOL_CALL: Tags = Tags { open: "<tool_call>", close: "</tool_call>" };

pub struct Tags {
    pub open: &'static str,
    pub close: &'static str,
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    /// The text of its think blocks. `None` if it has none.
    pub thinking: Option<String>,
    /// Whether it ends inside a think block.
    pub is_thinking: bool,
    /// What it said before its last finished think block. Further thought may have overturned that.
    pub preamble: String,
    /// What it says after that block, without its calls.
    pub answer: String,
    pub calls: Vec<ToolCall>,
    /// All of it as it was written, thinking and tags too, but for the calls.
    pub without_calls: String,
}

#[derive(Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    pub arguments: Map<String, Value>,
    pub syntax: CallSyntax,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallSyntax {
    Json,
    /// Qwen3.5's. Every argument is text, and only the tool's schema can say what it stands for.
    Xml,
}

/// How to read a reply. The default suits a finished one, from a model that was offered no tools.
#[derive(Clone, Copy, Default)]
pub struct ReplyReader {
    /// Without this, a call is text like any other.
    pub finds_calls: bool,
    /// More text is to come, so reading stops wherever that could change the meaning.
    pub is_unfinished: bool,
}

impl Reply {
    /// Reads a finished reply, and leaves any tool calls in its answer.
    pub fn read(text: &str) -> Self {
        ReplyReader::default().read(text)
    }

    fn think(&mut self, thought: &str) {
        self.thinking.get_or_insert_default().push_str(thought);
    }
}

impl ReplyReader {
    /// `text` must start with the opening tag if the prompt wrote that.
    pub fn read(self, text: &str) -> Reply {
        let mut reply = Reply::default();
        let mut rest = if self.is_unfinished { without_unfinished_tag(text) } else { text };
        let mut calls_before_answer = 0;
        let mut starts_answer = true;
        while !rest.is_empty() {
            let start = rest;
            let may_be_bare_call =
                std::mem::take(&mut starts_answer) && rest.trim_start().starts_with(['{', '[']);
            let may_be_call = self.finds_calls && (may_be_bare_call || rest.starts_with(TOOL_CALL.open));
            if let Some(inside) = rest.strip_prefix(THINK.open) {
                let closed = inside.split_once(THINK.close);
                let (thought, after) = closed.unwrap_or((inside, ""));
                reply.think(thought);
                reply.is_thinking = closed.is_none();
                if closed.is_some() {
                    reply.preamble += &std::mem::take(&mut reply.answer);
                }
                calls_before_answer = reply.calls.len();
                starts_answer = true;
                rest = after;
            } else if let Some(after) = rest.strip_prefix(THINK.close) {
                // Nothing opened this block, so only now does it show that the text so far was thought.
                let thought = std::mem::take(&mut reply.answer);
                reply.think(&thought);
                reply.calls.truncate(calls_before_answer);
                starts_answer = true;
                rest = after;
            } else if may_be_call && self.is_unfinished {
                break;
            } else if may_be_call && let Some(after) = take_calls(rest, &mut reply.calls) {
                rest = after;
                continue;
            } else {
                rest = take_text(rest, &mut reply.answer);
            }
            reply.without_calls += &start[..start.len() - rest.len()];
        }
        reply
    }
}

/// Moves text to `answer`, up to the next place where a tag may start. Returns the rest.
fn take_text<'a>(text: &'a str, answer: &mut String) -> &'a str {
    let end = text.match_indices('<').map(|(at, _)| at).find(|&at| at > 0).unwrap_or(text.len());
    answer.push_str(&text[..end]);
    &text[end..]
}

/// Adds the calls that `text` starts with, if it has any, and returns the rest.
fn take_calls<'a>(text: &'a str, calls: &mut Vec<ToolCall>) -> Option<&'a str> {
    xml_call::take(text, calls).or_else(|| take_json_calls(text, calls))
}

/// A call ends where its JSON does: a tag inside a string is no tag, and the closing one may be missing.
fn take_json_calls<'a>(text: &'a str, calls: &mut Vec<ToolCall>) -> Option<&'a str> {
    let inside = text.strip_prefix(TOOL_CALL.open);
    let is_tagged = inside.is_some();
    let body = inside.unwrap_or(text);
    let listed = body.trim_start().strip_prefix('[');
    let (first, mut rest) = read_call(listed.unwrap_or(body), is_tagged)?;
    calls.push(first);
    while let Some((call, after)) = read_call(rest.trim_start().trim_start_matches([',', ';']), is_tagged) {
        calls.push(call);
        rest = after;
    }
    if listed.is_some() {
        rest = rest.trim_start().strip_prefix(']').unwrap_or(rest);
    }
    let next_tag = &rest[rest.find('<').unwrap_or(0)..];
    Some(next_tag.strip_prefix(TOOL_CALL.close).unwrap_or(rest))
}

/// The call that `text` starts with, and the text after it. A bare object needs its arguments to count as one.
fn read_call(text: &str, is_tagged: bool) -> Option<(ToolCall, &str)> {
    let mut objects = Deserializer::from_str(text).into_iter::<Map<String, Value>>();
    let mut call = objects.next()?.ok()?;
    let arguments = match call.shift_remove("arguments").or_else(|| call.shift_remove("parameters")) {
        Some(Value::Object(arguments)) => arguments,
        Some(Value::String(json)) => serde_json::from_str(&json).ok()?,
        None if is_tagged && call.len() == 1 => Map::new(),
        _ => return None,
    };
    let name = call.get("name")?.as_str()?.to_owned();
    Some((ToolCall { name, arguments, syntax: CallSyntax::Json }, &text[objects.byte_offset()..]))
}

fn without_unfinished_tag(text: &str) -> &str {
    let Some(at) = text.rfind('<') else { return text };
    let is_start = |tag: &&str| tag.len() > text.len() - at && tag.starts_with(&text[at..]);
    if [THINK.open, THINK.close, TOOL_CALL.open].iter().any(is_start) { &text[..at] } else { text }
}

/// The end of `prompt` from the tag on, if it leaves a think block open for the reply. Otherwise nothing.
///
/// A prompt may also just mention the tag. So the tag must end the prompt, or start a turn whose first words
/// are written for the model, as in `<|im_start|>assistant\n<think>\nOkay,`.
pub fn opened_thinking(prompt: &str) -> &str {
    let Some(at) = prompt.rfind(THINK.open) else { return "" };
    let thought = &prompt[at + THINK.open.len()..];
    let before_role = prompt[..at].trim_end().trim_end_matches(char::is_alphabetic).trim_end();
    let starts_last_turn =
        ["|>", "｜>"].iter().any(|end| before_role.ends_with(end)) && !thought.contains('<');
    if thought.trim().is_empty() || starts_last_turn { &prompt[at..] } else { "" }
}
