//! A reply as a chat completion: whole, or as a stream of chunks.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use cohort_verify::{Reply, ReplyReader, ToolCall};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::{ChatRequest, Fault};
use crate::episode::{Finish, Turn};
use crate::policy::Incoming;

const SEPARATED: &str = "a reply's thinking is in `reasoning_content`, and its `content` is only the answer; a \
                         request with \"separate_reasoning\": false gets both in `content`";

pub(super) struct Style {
    pub is_streamed: bool,
    streams_usage: bool,
    may_call_tools: bool,
    separates_thinking: bool,
    model: String,
    number: u64,
    created: i64,
}

/// A reply's text in the API's two fields.
#[derive(Default)]
struct Texts {
    reasoning: Option<String>,
    content: String,
}

/// A finished turn in the API's terms.
struct ChatCompletion {
    texts: Texts,
    tool_calls: Vec<Value>,
    finish_reason: &'static str,
    usage: Value,
}

impl Style {
    pub fn of(request: &ChatRequest, model: &str) -> Self {
        static COMPLETIONS: AtomicU64 = AtomicU64::new(1);
        Self {
            is_streamed: request.question.is_streamed,
            streams_usage: request.streams_usage,
            may_call_tools: request.may_call_tools,
            separates_thinking: request.separates_thinking,
            model: request.model.clone().unwrap_or_else(|| model.to_owned()),
            number: COMPLETIONS.fetch_add(1, Ordering::Relaxed),
            created: chrono::Utc::now().timestamp(),
        }
    }

    fn envelope(&self, choices: Value) -> Value {
        let object = if self.is_streamed { "chat.completion.chunk" } else { "chat.completion" };
        let id = format!("chatcmpl-{}", self.number);
        json!({"id": id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn chunk(&self, delta: Value, finish_reason: Option<&str>) -> String {
        self.envelope(json!([{"index": 0, "delta": delta, "finish_reason": finish_reason}])).to_string()
    }

    /// What is read of an unfinished reply is the start of what will be read of the finished one.
    fn read(&self, incoming: &Incoming, text: &str, is_unfinished: bool) -> (Texts, Vec<ToolCall>) {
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

    fn completion(&self, incoming: &Incoming, turn: &Turn) -> ChatCompletion {
        let (texts, calls) = self.read(incoming, &turn.whole_text(), false);
        let prompt = turn.prompt_ids.len();
        let completion = turn.completion_ids.len();
        let call = |(index, call): (usize, ToolCall)| {
            let function = json!({"name": call.name, "arguments": Value::Object(call.arguments).to_string()});
            // Unique in a conversation, and the same in every run, since a template may show it to the model.
            json!({"index": index, "id": format!("call_{prompt}_{index}"), "type": "function", "function": function})
        };
        ChatCompletion {
            texts,
            finish_reason: match turn.finish {
                Finish::Length => "length",
                Finish::Stop if calls.is_empty() => "stop",
                Finish::Stop => "tool_calls",
            },
            tool_calls: calls.into_iter().enumerate().map(call).collect(),
            usage: json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}),
        }
    }
}

pub(super) async fn whole(mut reply: Incoming, style: Style) -> Result<Response, Fault> {
    let turn = loop {
        if let Some(turn) = reply.advance().await? {
            break turn;
        }
    };
    let ChatCompletion { texts, tool_calls, finish_reason, usage } = style.completion(&reply, &turn);
    let content = Some(texts.content).filter(|content| !content.is_empty() || tool_calls.is_empty());
    let mut message = json!({"role": "assistant", "content": content});
    if let Some(reasoning) = texts.reasoning {
        message["reasoning_content"] = reasoning.into();
    }
    if !tool_calls.is_empty() {
        message["tool_calls"] = tool_calls.into();
    }
    let mut completion = style.envelope(
        json!([{"index": 0, "message": message, "logprobs": null, "finish_reason": finish_reason}]),
    );
    completion["usage"] = usage;
    Ok(Json(completion).into_response())
}

pub(super) fn streamed(reply: Incoming, style: Style) -> Response {
    let opening = style.chunk(json!({"role": "assistant", "content": ""}), None);
    let start = Streaming { reply: Some(reply), style, sent: Texts::default() };
    let rest = stream::unfold(start, async |mut streaming| {
        let chunks = streaming.next().await.unwrap_or_else(|fault| Some(vec![fault.body().to_string()]))?;
        Some((stream::iter(chunks), streaming))
    });
    let chunks = stream::iter([opening]).chain(rest.flatten());
    Sse::new(chunks.map(|data| Ok::<_, Infallible>(Event::default().data(data)))).into_response()
}

struct Streaming {
    /// `None` once it has ended.
    reply: Option<Incoming>,
    style: Style,
    sent: Texts,
}

impl Streaming {
    /// The chunks that the next token brings, if there is one.
    async fn next(&mut self) -> Result<Option<Vec<String>>, Fault> {
        let Some(mut reply) = self.reply.take() else { return Ok(None) };
        let Some(turn) = reply.advance().await? else {
            let (texts, _) = self.style.read(&reply, &reply.settled_text()?, true);
            self.reply = Some(reply);
            return Ok(Some(self.unsent(texts)));
        };
        let ChatCompletion { texts, tool_calls, finish_reason, usage } = self.style.completion(&reply, &turn);
        let mut chunks = self.unsent(texts);
        chunks.extend(tool_calls.iter().map(|call| self.style.chunk(json!({ "tool_calls": [call] }), None)));
        chunks.push(self.style.chunk(json!({}), Some(finish_reason)));
        if self.style.streams_usage {
            let mut last = self.style.envelope(json!([]));
            last["usage"] = usage;
            chunks.push(last.to_string());
        }
        chunks.push("[DONE]".to_owned());
        Ok(Some(chunks))
    }

    /// A `</think>` that nothing opened turns content into thinking after it was sent. Then the content starts anew.
    fn unsent(&mut self, texts: Texts) -> Vec<String> {
        let chunk = |field: &str, now: &str, sent: &str| {
            let fresh = now.strip_prefix(sent).unwrap_or(now);
            (!fresh.is_empty()).then(|| self.style.chunk(json!({ field: fresh }), None))
        };
        let [reasoning, sent_reasoning] =
            [&texts, &self.sent].map(|texts| texts.reasoning.as_deref().unwrap_or_default());
        let chunks = [
            chunk("reasoning_content", reasoning, sent_reasoning),
            chunk("content", &texts.content, &self.sent.content),
        ];
        self.sent = texts;
        chunks.into_iter().flatten().collect()
    }
}
