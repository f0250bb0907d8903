//! A chat completion request. An option that would change the reply, and that we lack, is refused.

use std::ops::RangeInclusive;

use axum::http::HeaderMap;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Fault;
use crate::data::refuse_media;
use crate::episode::{Message, Prompt, Role};
use crate::error::excerpt;
use crate::policy::Question;
use crate::text::Framing;

const ROLE_HEADER: &str = "x-cohort-role";
const LONGEST_ROLE: usize = 64;
/// Anything colder is greedy: dividing by it could overflow.
const COLDEST: f32 = 1e-5;
const MOST_STOP_STRINGS: usize = 16;
const MOST_CHOICES: usize = 128;

pub(super) struct ChatRequest {
    pub prompt: Prompt,
    pub question: Question,
    pub choices: usize,
    pub wants_logprobs: bool,
    pub model: Option<String>,
    pub seed: Option<i64>,
    pub may_call_tools: bool,
    pub separates_thinking: bool,
    pub streams_usage: bool,
}

struct Fields(Map<String, Value>);

impl ChatRequest {
    pub fn read(body: &[u8], headers: &HeaderMap) -> Result<Self, Fault> {
        let fields = serde_json::from_slice(body)
            .map_err(|cause| Fault::invalid(format!("the request is not a JSON object: {cause}")))?;
        refuse_media(&fields).map_err(Fault::invalid)?;
        let fields = Fields(fields);
        fields.refuse_what_is_lacking()?;
        let messages: Vec<Value> = fields.get("messages")?.unwrap_or_default();
        if messages.is_empty() {
            return Err(Fault::invalid("`messages` must list at least one message"));
        }
        let max_tokens: Option<usize> = fields.get("max_completion_tokens")?.or(fields.get("max_tokens")?);
        if max_tokens == Some(0) {
            return Err(Fault::invalid("`max_tokens` must be at least 1"));
        }
        let choices = fields.get("n")?.unwrap_or(1);
        if !(1..=MOST_CHOICES).contains(&choices) {
            return Err(Fault::invalid(format!("`n` must be from 1 to {MOST_CHOICES}")));
        }
        let question = Question {
            role: fields.role(headers)?,
            framing: Framing {
                tools: fields.tools()?,
                template_kwargs: fields.get("chat_template_kwargs")?.unwrap_or_default(),
                system_prompt: None,
            },
            stop: fields.stop_strings()?,
            max_tokens,
            temperature: fields.number("temperature", 0.0..=2.0)?.map(|t| if t < COLDEST { 0.0 } else { t }),
            top_p: fields.number("top_p", 0.0..=1.0)?.map(|top_p| top_p.max(f32::MIN_POSITIVE)),
            is_streamed: fields.get("stream")?.unwrap_or(false),
            may_race: true,
        };
        Ok(Self {
            prompt: Prompt::Messages(messages.iter().map(message).collect::<Result<_, _>>()?),
            choices,
            wants_logprobs: fields.get("logprobs")?.unwrap_or(false),
            model: fields.get("model")?,
            seed: fields.get("seed")?,
            may_call_tools: !question.framing.tools.is_empty() && fields.value("tool_choice") != "none",
            separates_thinking: fields.get("separate_reasoning")?.unwrap_or(true),
            streams_usage: fields.value("stream_options")["include_usage"] == true,
            question,
        })
    }
}

impl Fields {
    fn value(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Fault> {
        let invalid =
            |cause: serde_json::Error| Fault::invalid(format!("`{name}`: {}", excerpt(&cause.to_string())));
        serde_json::from_value(self.value(name).clone()).map_err(invalid)
    }

    fn number(&self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>, Fault> {
        match self.get(name)? {
            Some(number) if !range.contains(&number) => {
                Err(Fault::invalid(format!("`{name}` must be from {} to {}", range.start(), range.end())))
            }
            number => Ok(number),
        }
    }

    fn refuse_what_is_lacking(&self) -> Result<(), Fault> {
        let neutral = json!({
            "frequency_penalty": [0, 0.0],
            "presence_penalty": [0, 0.0],
            "logit_bias": [{}],
            "top_logprobs": [0],
            "response_format": [{"type": "text"}],
            "tool_choice": ["auto", "none"],
            "functions": [[]],
            "add_generation_prompt": [true],
            "continue_final_message": [false],
        });
        for (name, allowed) in neutral.as_object().into_iter().flatten() {
            let value = self.value(name);
            let allowed = allowed.as_array().map_or(&[][..], Vec::as_slice);
            if !value.is_null() && !allowed.contains(value) {
                let message = format!("this endpoint has only `{name}`: {}; leave it out", allowed[0]);
                return Err(Fault::invalid(message));
            }
        }
        Ok(())
    }

    fn role(&self, headers: &HeaderMap) -> Result<Role, Fault> {
        let in_header = headers.get(ROLE_HEADER).map(|value| String::from_utf8_lossy(value.as_bytes()));
        match self.value("metadata")["role"].as_str().or(in_header.as_deref()) {
            None => Ok(Role::default()),
            Some(name) if (1..=LONGEST_ROLE).contains(&name.len()) => Ok(Role(name.to_owned())),
            Some(_) => Err(Fault::invalid(format!("a role's name has 1 to {LONGEST_ROLE} bytes"))),
        }
    }

    fn tools(&self) -> Result<Vec<Value>, Fault> {
        let tools: Vec<Value> = self.get("tools")?.unwrap_or_default();
        if tools.iter().any(|tool| !tool["function"]["name"].is_string()) {
            return Err(Fault::invalid("each of `tools` must have a `function` with a `name`"));
        }
        Ok(tools)
    }

    fn stop_strings(&self) -> Result<Vec<String>, Fault> {
        let stops: Vec<String> = match self.value("stop") {
            Value::String(one) => vec![one.clone()],
            _ => self.get("stop")?.unwrap_or_default(),
        };
        if stops.len() > MOST_STOP_STRINGS || stops.iter().any(String::is_empty) {
            return Err(Fault::invalid(format!(
                "`stop` takes up to {MOST_STOP_STRINGS} strings, none empty"
            )));
        }
        Ok(stops)
    }
}

fn message(value: &Value) -> Result<Message, Fault> {
    Message::from_api(value).map_err(Fault::invalid)
}
