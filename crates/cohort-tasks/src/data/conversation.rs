//! Conversations as data sets store them: OpenAI's and TRL's `messages`, and ShareGPT's turns.

use serde_json::{Map, Value, json};

use super::literal;
use super::remarks::Remark;
use super::rows::{Row, is_blank};
use crate::episode::{Message, column};
use crate::error::{Error, Result, excerpt};
use crate::text::Framing;

const SYSTEM_NAMES: [&str; 2] = ["system", "system_prompt"];

/// A table holds lists and maps as text.
fn structured(cell: &Value) -> Value {
    literal::structured(cell).into_owned()
}

/// Whether a cell is meant as a list of messages.
pub(super) fn is_conversation(cell: &Value) -> bool {
    let first = &structured(cell)[0];
    let has = |names: &[&str]| names.iter().any(|name| first.get(name).is_some());
    has(&["role", "from"]) && has(&["content", "value", "tool_calls"])
}

pub(super) fn messages(cell: &Value) -> Result<Vec<Message>> {
    let Value::Array(items) = structured(cell) else {
        return Err(Error::input(format!(
            "a conversation is a list of messages, each with a `role` and a `content`, not {}",
            excerpt(&cell.to_string())
        )));
    };
    items.iter().map(|item| Message::from_api(&in_api_form(item))).collect()
}

/// What ShareGPT and its relatives call by other names. Anything else is left for the reader to refuse.
fn in_api_form(item: &Value) -> Value {
    let Some(mut fields) = item.as_object().cloned() else { return item.clone() };
    fields.retain(|_, field| !field.is_null());
    for (theirs, ours) in [("from", "role"), ("value", "content")] {
        if let Some(field) = fields.shift_remove(theirs) {
            fields.entry(ours).or_insert(field);
        }
    }
    let mut calls = fields.shift_remove("tool_calls").or_else(|| fields.shift_remove("function_call"));
    let role = fields.get("role").and_then(Value::as_str).map(|role| role.trim().to_lowercase());
    if role.as_deref() == Some("function_call") {
        calls = fields.shift_remove("content");
    }
    if let Some(role) = role {
        let usual = match role.as_str() {
            "human" => "user",
            "gpt" | "chatgpt" | "bot" | "model" | "function_call" => "assistant",
            "observation" | "function" | "function_response" | "tool_response" | "ipython" => "tool",
            other => other,
        };
        fields.insert("role".to_owned(), usual.into());
    }
    if let Some(calls) = calls.filter(|calls| !is_blank(calls)) {
        fields.insert("tool_calls".to_owned(), as_functions(&calls).into());
    }
    fields.into()
}

/// A list of tools or of calls, each under `function`.
fn as_functions(cell: &Value) -> Vec<Value> {
    let wrapped = |item: Value| match item.get("function") {
        Some(_) => item,
        None => json!({"type": "function", "function": item}),
    };
    let mut list = structured(cell);
    drop_nulls(&mut list);
    match list {
        Value::Array(items) => items.iter().map(structured).map(wrapped).collect(),
        one => vec![wrapped(one)],
    }
}

/// Arrow, and so every file that `datasets` writes, gives each map the fields of all the others as nulls. A schema's
/// `default` may really be null.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, field| !field.is_null() || name == "default");
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// What the row's other columns put before its messages: a system message, and earlier turns.
pub(super) fn lead_in(row: &Row, own: &[Message]) -> Result<Vec<Message>> {
    let system = SYSTEM_NAMES.iter().find_map(|name| filled(row, name)?.as_str());
    let system = system.filter(|_| own.iter().all(|message| message.role != "system"));
    let mut lead_in = Vec::from_iter(system.map(|system| Message::new("system", system)));
    match filled(row, "history").map(structured) {
        Some(history) if is_conversation(&history) => lead_in.extend(messages(&history)?),
        // Alpaca's pairs. Other data may mean something else by the name.
        Some(Value::Array(pairs)) => {
            for pair in pairs {
                let malformed =
                    || Error::input("`history` must be a list of messages, or of [question, reply] pairs");
                let (question, reply) = pair[0].as_str().zip(pair[1].as_str()).ok_or_else(malformed)?;
                lead_in.extend([Message::new("user", question), Message::new("assistant", reply)]);
            }
        }
        _ => {}
    }
    Ok(lead_in)
}

/// The row's tools, and its options for the chat template.
///
/// Data in the style of Hermes has its tools and their results spelled out in the `messages` already. Those are made
/// plain ones, so that the template does not spell them again.
pub(super) fn framing(row: &Row, messages: &mut [Message]) -> Result<Framing> {
    let is_spelled_out =
        messages.iter().any(|message| message.role == "system" && message.content.contains("<tools>"));
    for result in messages.iter_mut().filter(|message| message.role == "tool") {
        if result.content.trim_start().starts_with("<tool_response>") {
            *result = Message::new("user", std::mem::take(&mut result.content));
        }
    }
    let tools = filled(row, "tools").or(filled(row, "functions")).filter(|_| !is_spelled_out);
    let tools = tools.map(as_functions).unwrap_or_default();
    if let Some(tool) = tools.iter().find(|tool| !tool["function"]["name"].is_string()) {
        return Err(Error::input(format!(
            "`tools` must be a list of JSON schemas, each with a `name`, unlike {}",
            excerpt(&tool["function"].to_string())
        )));
    }
    let mut template_kwargs = match filled(row, "chat_template_kwargs").map(structured) {
        None => Map::new(),
        Some(Value::Object(options)) => options,
        Some(_) => return Err(Error::input("`chat_template_kwargs` must be a map")),
    };
    template_kwargs.retain(|_, option| !option.is_null());
    Ok(Framing { system_prompt: None, tools, template_kwargs })
}

fn filled<'a>(row: &'a Row, name: &str) -> Option<&'a Value> {
    column(row, name).filter(|cell| !is_blank(cell))
}

/// Refuses a conversation in which the assistant's turns are not those that a model would be asked for.
pub(super) fn check_order(messages: &[Message], remark: &mut impl FnMut(Remark)) -> Result<()> {
    let mut before = "system";
    for (number, message) in (1..).zip(messages) {
        let fault = match (before, message.role.as_str()) {
            ("user" | "assistant" | "tool", "system") => {
                Some("is a system message after the start; move it there")
            }
            ("system", "assistant") if !message.is_unwanted() => Some(
                "is the assistant's, before any of the user's; begin with the user, or give it a `weight` of 0",
            ),
            ("assistant", "assistant") => Some("is the assistant's second in a row; join the two"),
            ("system" | "user", "tool") => Some("is a tool's result that follows no call; put it after one"),
            _ => None,
        };
        if let Some(fault) = fault {
            return Err(Error::input(format!("the roles are out of order: message {number} {fault}")));
        }
        if before == "user" && message.role == "user" {
            remark(Remark::UserTwice);
        }
        before = &message.role;
    }
    Ok(())
}

/// Each of `messages` that is the assistant's must say something.
pub(super) fn check_replies(messages: &[Message]) -> Result<()> {
    let mut replies = messages.iter().filter(|message| message.role == "assistant").peekable();
    if replies.peek().is_none() {
        return Err(Error::input(
            "the conversation has no assistant's turn to learn; add one, or set sft.loss_on=all to learn every token",
        ));
    }
    for reply in replies {
        let calls = reply.extra.get("tool_calls").and_then(Value::as_array);
        if calls.is_none() && reply.content.trim().is_empty() {
            return Err(Error::input("an assistant's turn is empty; fill it in, or remove it"));
        }
        if calls.into_iter().flatten().any(|call| !call["function"]["name"].is_string()) {
            return Err(Error::input(
                "a tool call has no name; write it as {\"name\": ..., \"arguments\": {...}}",
            ));
        }
    }
    Ok(())
}
