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
    match structured(cell) {
        Value::Array(items) => items.iter().map(structured).map(wrapped).collect(),
        one => vec![wrapped(one)],
    }
}

/// Parquet gives each map the fields of all the others, as nulls.
pub(super) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// What the row's other columns put before its messages: a system message, and Alpaca's earlier turns.
pub(super) fn lead_in(row: &Row, messages: &[Message]) -> Vec<Message> {
    let text = |name: &&str| column(row, name).filter(|cell| !is_blank(cell))?.as_str();
    let system = SYSTEM_NAMES.iter().find_map(text).filter(|_| messages.iter().all(|m| m.role != "system"));
    let history = column(row, "history").map(structured).unwrap_or_default();
    let exchange = |pair: &Value| {
        Some([Message::new("user", pair[0].as_str()?), Message::new("assistant", pair[1].as_str()?)])
    };
    let earlier = history.as_array().into_iter().flatten().filter_map(exchange).flatten();
    system.map(|system| Message::new("system", system)).into_iter().chain(earlier).collect()
}

/// The row's tools, and its options for the chat template.
pub(super) fn framing(row: &Row) -> Result<Framing> {
    let cell = |name| column(row, name).filter(|cell| !is_blank(cell));
    let tools = cell("tools").map(as_functions).unwrap_or_default();
    if let Some(tool) = tools.iter().find(|tool| !tool["function"]["name"].is_string()) {
        return Err(Error::input(format!(
            "`tools` must be a list of JSON schemas, each with a `name`, unlike {}",
            excerpt(&tool["function"].to_string())
        )));
    }
    let template_kwargs = match cell("chat_template_kwargs").map(structured) {
        None => Map::new(),
        Some(Value::Object(options)) => options,
        Some(_) => return Err(Error::input("`chat_template_kwargs` must be a map")),
    };
    Ok(Framing { system_prompt: None, tools, template_kwargs })
}

/// Refuses a conversation in which the assistant's turns are not those that a model would be asked for.
pub(super) fn check_order(messages: &[Message], remark: &mut impl FnMut(Remark)) -> Result<()> {
    let mut before = "system";
    for (number, message) in (1..).zip(messages) {
        let fault = match (before, message.role.as_str()) {
            ("user" | "assistant" | "tool", "system") => {
                Some("is a system message after the start; move it there")
            }
            ("system", "assistant") => {
                Some("is the assistant's, before any of the user's; begin with the user")
            }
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
