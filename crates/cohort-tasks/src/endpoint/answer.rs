//! A reply as a chat completion.

use std::sync::atomic::{AtomicU64, Ordering};

use axum::Json;
use axum::response::{IntoResponse, Response};
use cohort_verify::{CallSyntax, Reply, ReplyReader, ToolCall};
use serde::Serialize;
use serde_json::{Value, json};

use super::{ChatRequest, Fault};
use crate::episode::{Finish, Turn};
use crate::policy::Incoming;
use crate::text::give_declared_types;

const SEPARATED: &str = "a reply's thinking is in `reasoning_content`, and its `content` is only the answer; a \
                         request with \"separate_reasoning\": false gets both in `content`";

pub(super) struct Style {
    pub is_streamed: bool,
    pub streams_usage: bool,
    has_logprobs: bool,
    may_call_tools: bool,
    tools: Vec<Value>,
    separates_thinking: bool,
    model: String,
    number: u64,
    created: i64,
}

/// A reply's text in the API's two fields.
#[derive(Default)]
pub(super) struct Texts {
    pub reasoning: Option<String>,
    pub content: String,
}

/// A finished turn in the API's terms.
pub(super) struct Choice {
    pub texts: Texts,
    pub tool_calls: Vec<Value>,
    pub finish_reason: &'static str,
}

#[derive(Default, Serialize)]
pub(super) struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

impl Style {
    pub fn of(request: &ChatRequest, model: &str) -> Self {
        static COMPLETIONS: AtomicU64 = AtomicU64::new(1);
        Self {
            is_streamed: request.question.is_streamed,
            streams_usage: request.streams_usage,
            has_logprobs: request.wants_logprobs,
            may_call_tools: request.may_call_tools,
            tools: request.question.framing.tools.clone(),
            separates_thinking: request.separates_thinking,
            model: request.model.clone().unwrap_or_else(|| model.to_owned()),
            number: COMPLETIONS.fetch_add(1, Ordering::Relaxed),
            created: chrono::Utc::now().timestamp(),
        }
    }

    pub fn envelope(&self, choices: Value) -> Value {
        let object = if self.is_streamed { "chat.completion.chunk" } else { "chat.completion" };
        let id = format!("chatcmpl-{}", self.number);
        json!({"id": id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    /// Of the tokens so far, after the first `skipped`. Null if there are none, or they are not wanted.
    pub fn logprobs(&self, incoming: &Incoming, skipped: usize) -> Value {
        if !self.has_logprobs {
            return Value::Null;
        }
        let tokens = Vec::from_iter(incoming.tokens(skipped).map(|(bytes, logprob)| {
            json!({"token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes, "top_logprobs": []})
        }));
        if tokens.is_empty() { Value::Null } else { json!({"content": tokens, "refusal": null}) }
    }

    /// What is read of an unfinished reply is the start of what will be read of the finished one.
    pub fn read(&self, incoming: &Incoming, text: &str, is_unfinished: bool) -> (Texts, Vec<ToolCall>) {
        let reader = ReplyReader { finds_calls: self.may_call_tools, is_unfinished };
        let Reply { thinking, preamble, answer, calls, without_calls, .. } = reader.read(text);
        let mut texts = match thinking {
            None => Texts { reasoning: None, content: answer },
            Some(thinking) if self.separates_thinking => {
                incoming.note(SEPARATED);
                let content = if preamble.trim().is_empty() {
                    answer.trim_start().to_owned()
                } else {
                    preamble + &answer
                };
                Texts { reasoning: Some(thinking.trim().to_owned()), content }
            }
            Some(_) => Texts { reasoning: None, content: without_calls },
        };
        if is_unfinished || !calls.is_empty() {
            texts.content.truncate(texts.content.trim_end().len());
        }
        (texts, calls)
    }

    pub fn choice(&self, incoming: &Incoming, turn: &Turn) -> Choice {
        let (texts, mut calls) = self.read(incoming, &turn.whole_text(), false);
        // JSON has types of its own, and the client gets those.
        for call in calls.iter_mut().filter(|call| call.syntax == CallSyntax::Xml) {
            give_declared_types(call, &self.tools);
        }
        let prompt = turn.prompt_ids.len();
        let call = |(index, call): (usize, ToolCall)| {
            let function = json!({"name": call.name, "arguments": Value::Object(call.arguments).to_string()});
            // Unique in a conversation, and the same in every run, since a template may show it to the model.
            json!({"index": index, "id": format!("call_{prompt}_{index}"), "type": "function", "function": function})
        };
        Choice {
            texts,
            finish_reason: match turn.finish {
                Finish::Length => "length",
                Finish::Stop if calls.is_empty() => "stop",
                Finish::Stop => "tool_calls",
            },
            tool_calls: calls.into_iter().enumerate().map(call).collect(),
        }
    }
}

impl Usage {
    /// The choices of a request share their prompt.
    pub fn add(&mut self, turn: &Turn) {
        self.prompt_tokens = turn.prompt_ids.len();
        self.completion_tokens += turn.completion_ids.len();
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
    }
}

pub(super) async fn whole(replies: Vec<Incoming>, style: Style) -> Result<Response, Fault> {
    let mut choices = Vec::new();
    let mut usage = Usage::default();
    for (index, mut reply) in replies.into_iter().enumerate() {
        let turn = loop {
            if let Some(turn) = reply.advance().await? {
                break turn;
            }
        };
        usage.add(&turn);
        let Choice { texts, tool_calls, finish_reason } = style.choice(&reply, &turn);
        let content = Some(texts.content).filter(|content| !content.is_empty() || tool_calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content});
        if let Some(reasoning) = texts.reasoning {
            message["reasoning_content"] = reasoning.into();
        }
        if !tool_calls.is_empty() {
            message["tool_calls"] = tool_calls.into();
        }
        let logprobs = style.logprobs(&reply, 0);
        choices.push(
            json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}),
        );
    }
    let mut completion = style.envelope(choices.into());
    completion["usage"] = json!(usage);
    Ok(Json(completion).into_response())
}
