//! A chat completion as a stream of chunks. Its choices take turns, a token each, as the sampler draws them.

use std::collections::VecDeque;
use std::convert::Infallible;

use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::Fault;
use super::answer::{Choice, Style, Texts, Usage};
use crate::policy::Incoming;

struct Streaming {
    style: Style,
    unfinished: VecDeque<OpenChoice>,
    usage: Usage,
}

struct OpenChoice {
    index: usize,
    reply: Incoming,
    sent: Texts,
    sent_tokens: usize,
}

pub(super) fn streamed(replies: Vec<Incoming>, style: Style) -> Response {
    let open = |(index, reply)| OpenChoice { index, reply, sent: Texts::default(), sent_tokens: 0 };
    let unfinished = VecDeque::from_iter(replies.into_iter().enumerate().map(open));
    let opening = |open: &OpenChoice| {
        style.envelope(json!([open.choice(json!({"role": "assistant", "content": ""}), None)])).to_string()
    };
    let openings = Vec::from_iter(unfinished.iter().map(opening));
    let start = Streaming { style, unfinished, usage: Usage::default() };
    let rest = stream::unfold(start, async |mut streaming| {
        let open = streaming.unfinished.pop_front()?;
        let chunks = streaming.advance(open).await.unwrap_or_else(|fault| {
            streaming.unfinished.clear();
            vec![fault.body().to_string()]
        });
        Some((stream::iter(chunks), streaming))
    });
    let chunks = stream::iter(openings).chain(rest.flatten());
    Sse::new(chunks.map(|data| Ok::<_, Infallible>(Event::default().data(data)))).into_response()
}

impl Streaming {
    /// The chunks that the next token of `open` brings.
    async fn advance(&mut self, mut open: OpenChoice) -> Result<Vec<String>, Fault> {
        let ended = open.reply.advance().await?;
        let mut choices;
        if let Some(turn) = &ended {
            let Choice { texts, tool_calls, finish_reason } = self.style.choice(&open.reply, turn);
            choices = open.unsent(texts, &self.style);
            choices.extend(tool_calls.iter().map(|call| open.choice(json!({ "tool_calls": [call] }), None)));
            choices.push(open.choice(json!({}), Some(finish_reason)));
            self.usage.add(turn);
        } else {
            let (texts, _) = self.style.read(&open.reply, &open.reply.settled_text()?, true);
            choices = open.unsent(texts, &self.style);
            self.unfinished.push_back(open);
        }
        let mut chunks =
            Vec::from_iter(choices.iter().map(|one| self.style.envelope(json!([one])).to_string()));
        if self.unfinished.is_empty() {
            if self.style.streams_usage {
                let mut last = self.style.envelope(json!([]));
                last["usage"] = json!(self.usage);
                chunks.push(last.to_string());
            }
            chunks.push("[DONE]".to_owned());
        }
        Ok(chunks)
    }
}

impl OpenChoice {
    fn choice(&self, delta: Value, finish_reason: Option<&str>) -> Value {
        json!({"index": self.index, "delta": delta, "finish_reason": finish_reason})
    }

    /// A `</think>` that nothing opened turns content into thinking after it was sent. Then the content starts anew.
    fn unsent(&mut self, texts: Texts, style: &Style) -> Vec<Value> {
        let delta = |field: &str, now: &str, sent: &str| {
            let fresh = now.strip_prefix(sent).unwrap_or(now);
            (!fresh.is_empty()).then(|| self.choice(json!({ field: fresh }), None))
        };
        let [reasoning, sent_reasoning] =
            [&texts, &self.sent].map(|texts| texts.reasoning.as_deref().unwrap_or_default());
        let deltas = [
            delta("reasoning_content", reasoning, sent_reasoning),
            delta("content", &texts.content, &self.sent.content),
        ];
        let mut choices = Vec::from_iter(deltas.into_iter().flatten());
        self.sent = texts;
        let logprobs = style.logprobs(&self.reply, self.sent_tokens);
        if let Some(tokens) = logprobs["content"].as_array() {
            self.sent_tokens += tokens.len();
            // A token's text may be held back, or never be sent.
            if choices.is_empty() {
                choices.push(self.choice(json!({}), None));
            }
            choices[0]["logprobs"] = logprobs;
        }
        choices
    }
}
