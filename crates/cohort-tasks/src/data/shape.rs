//! Where the rows of a file keep what supervised steps learn.

use super::layout::Layout;
use super::names::{CONVERSATION_NAMES, REPLY_NAMES, find_column, refusal};
use super::rows::{Rows, is_blank};
use super::{DataOptions, conversation};
use crate::episode::{Message, column};
use crate::error::{Error, Result};
use crate::example::LossOn;

/// The settings that decide how rows become demonstrations.
#[derive(Clone, Debug)]
pub struct ExampleOptions {
    pub completion: Option<String>,
    pub text: Option<String>,
    pub loss_on: LossOn,
    pub min_reward: Option<f64>,
    /// Whether a file with nothing to learn is read as tasks alone, as test data may be.
    pub are_optional: bool,
    /// Whether the settings that name columns were written for other files, and apply only where they fit.
    pub shares_settings: bool,
}

pub(super) enum Shape {
    /// A run's `rollouts.jsonl`.
    Sampled {
        min_reward: f64,
    },
    Conversation(String),
    Pair {
        reply: String,
    },
    Text(String),
}

impl Shape {
    /// What the settings name comes first. Otherwise it is the first of docs/supervised.md's layouts that the file has.
    pub fn detect(rows: &Rows, options: &DataOptions, examples: &ExampleOptions) -> Result<Option<Self>> {
        let has = |name| rows.has_column(name);
        if has("prompt_ids") && has("completion_ids") {
            let missing =
                || rows.error("these are a run's rollouts; choose the ones to learn with sft.min_reward=1");
            return Ok(Some(Self::Sampled { min_reward: examples.min_reward.ok_or_else(missing)? }));
        }
        let as_trl_does = examples.loss_on != LossOn::Replies;
        let named_reply = find_column(rows, "completion", examples.completion.as_deref(), &[])?;
        let completion =
            named_reply.or((has("prompt") && has("completion")).then(|| "completion".to_owned()));
        let chats = conversation_column(rows, options);
        let finished_chats = chats.clone().filter(|name| ends_with_replies(rows, name));
        if let Some(reply) = completion {
            return Ok(Some(Self::with_reply(rows, reply)));
        }
        // TRL's scripts name a text column whatever their data.
        if let Some(name) = finished_chats.filter(|_| as_trl_does || examples.text.is_none()) {
            return Ok(Some(Self::Conversation(name)));
        }
        let text = find_column(rows, "text", examples.text.as_deref(), &[&["text"]])?;
        // `cohort generate` writes the reply to a `prompt` as `text`.
        let is_text_a_reply = has("prompt") && examples.text.is_none();
        let is_text_meant =
            examples.text.is_some() || as_trl_does && options.prompt.is_none() && !is_text_a_reply;
        if let Some(name) = text.clone().filter(|_| is_text_meant) {
            return Ok(Some(Self::Text(name)));
        }
        let reply = match find_column(rows, "completion", None, REPLY_NAMES)? {
            None => text.clone().filter(|_| is_text_a_reply).or(Layout::answer_column(rows, options)?),
            usual => usual,
        };
        // Conversations with no reply at all are taken too, so that each row is named for what it lacks.
        let unfinished = chats.filter(|name| !examples.are_optional || has_replies(rows, name));
        let plain = text.filter(|_| !has("prompt_ids"));
        Ok(reply
            .map(|reply| Self::with_reply(rows, reply))
            .or(unfinished.map(Self::Conversation))
            .or(plain.map(Self::Text)))
    }

    /// A column such as `chosen` may hold the prompt's messages too.
    fn with_reply(rows: &Rows, reply: String) -> Self {
        let begins_with_prompt =
            |messages: Vec<Message>| messages.first().is_some_and(|first| first.role != "assistant");
        let is_whole = holds_messages(rows, &reply)
            && conversations(rows, &reply).next().is_some_and(begins_with_prompt);
        if is_whole { Self::Conversation(reply) } else { Self::Pair { reply } }
    }

    /// For a file that has none.
    pub fn missing(rows: &Rows) -> Error {
        let fix = if rows.has_column("input_ids") || rows.has_column("prompt_ids") {
            "Cohort makes the ids itself, so give it the prompts and the replies as text"
        } else if rows.has_column("chosen") {
            "data.completion=chosen learns the preferred replies, and data.text=chosen learns them as plain text"
        } else {
            "choose the reply with data.completion=COLUMN, or a plain text with data.text=COLUMN. A warm start can \
             have examples of its own, in warm_start.data"
        };
        refusal(rows, &format!("no column is named like a conversation, a reply or a text; {fix}"))
    }
}

fn conversation_column(rows: &Rows, options: &DataOptions) -> Option<String> {
    let names = options.prompt.as_deref().map_or(CONVERSATION_NAMES.to_vec(), |prompt| vec![prompt]);
    names.into_iter().find(|name| holds_messages(rows, name)).map(str::to_owned)
}

fn holds_messages(rows: &Rows, name: &str) -> bool {
    let mut cells = rows.iter().filter_map(|row| column(&row, name).filter(|cell| !is_blank(cell)).cloned());
    rows.has_column(name) && cells.next().is_some_and(|cell| conversation::is_conversation(&cell))
}

fn conversations<'a>(rows: &'a Rows, name: &'a str) -> impl Iterator<Item = Vec<Message>> {
    rows.iter().filter_map(move |row| conversation::messages(column(&row, name)?).ok())
}

fn ends_with_replies(rows: &Rows, name: &str) -> bool {
    conversations(rows, name).any(|all| all.last().is_some_and(|last| last.role == "assistant"))
}

fn has_replies(rows: &Rows, name: &str) -> bool {
    conversations(rows, name).flatten().any(|message| message.role == "assistant")
}
