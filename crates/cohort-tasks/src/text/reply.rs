//! What a model would have to write after its prompt, to give the reply that a conversation has.
//!
//! The template renders the conversation with and without that reply, and the reply is the difference. So no template
//! needs to mark it. Templates of reasoning models need two repairs: some drop a reply's thinking, and some open a think
//! block in the prompt that the finished conversation lacks.

use cohort_verify::{THINK, opened_thinking};
use serde_json::Value;

use super::chat::PLACEHOLDER;
use super::{Framing, Tokenizer};
use crate::episode::Message;
use crate::error::{Error, Result, excerpt};

pub(super) const THINKING_FIELD: &str = "reasoning_content";
/// The fields in which a message may keep its thinking apart from its content.
const THINKING_FIELDS: [&str; 3] = [THINKING_FIELD, "reasoning", "thinking"];

pub(super) struct WrittenTurn {
    /// As the sampler would be given it.
    pub prompt: String,
    /// With whatever the template puts after it.
    pub reply: String,
}

impl Tokenizer {
    pub(super) fn write_turn(
        &self,
        history: &[Message],
        message: &Message,
        framing: &Framing,
    ) -> Result<WrittenTurn> {
        let prompt = self.render_messages(history.to_vec(), framing)?;
        let opening = opened_thinking(&prompt);
        let before_opening = &prompt[..prompt.len() - opening.len()];
        let finished = framing.finished();
        let write = |message: Message| {
            let whole = self.render_messages([history, &[message]].concat(), &finished)?;
            self.after_prompt(&whole, before_opening, history, &finished)
        };

        let needs_field = self.template.as_ref().is_some_and(|template| template.needs_thinking_in_field);
        let message = &if needs_field { with_thinking_in_field(message) } else { message.clone() };
        let mut reply = write(message.clone())?;
        if let Some(thinking) = thinking(message).filter(|thinking| !reply.contains(thinking)) {
            // Without its closing tag, a template cannot find the thinking to drop it.
            reply = write(hiding_thinking(message, thinking))?.replacen(PLACEHOLDER, THINK.close, 1);
        }
        check_calls_are_written(message, &reply)?;
        Ok(WrittenTurn { reply: after_opening(reply, opening), prompt })
    }

    /// What the `whole` conversation has after the `prompt` of its last reply.
    fn after_prompt(
        &self,
        whole: &str,
        prompt: &str,
        history: &[Message],
        finished: &Framing,
    ) -> Result<String> {
        if let Some(reply) = whole.strip_prefix(prompt) {
            return Ok(reply.to_owned());
        }
        // The two differ before the reply, so a stand-in shows where it begins.
        let stand_in = [history, &[Message::new("assistant", PLACEHOLDER)]].concat();
        let stand_in = self.render_messages(stand_in, finished)?;
        let closing = self.chat_template()?.after_reply();
        let before_reply =
            stand_in.rsplit_once(PLACEHOLDER).filter(|(_, after)| Some(*after) == closing.as_deref());
        let reply = before_reply.and_then(|(before, _)| {
            let has_gap = prompt.ends_with(char::is_whitespace);
            whole.strip_prefix(if has_gap { before } else { before.trim_end_matches(' ') })
        });
        let forbids_thinking = prompt.trim_end().ends_with(THINK.close);
        let reply = reply.filter(|reply| !(forbids_thinking && reply.contains(THINK.close)));
        reply.map(str::to_owned).ok_or_else(|| misaligned(prompt, whole))
    }
}

/// The text of the message's thinking, wherever it keeps that.
fn thinking(message: &Message) -> Option<&str> {
    let in_content = message.content.split_once(THINK.close).map(|(thinking, _)| thinking);
    let in_field = || THINKING_FIELDS.iter().find_map(|&name| message.extra.get(name)?.as_str());
    let thinking = in_content.or_else(in_field)?.trim().trim_start_matches(THINK.open).trim();
    Some(thinking).filter(|thinking| !thinking.is_empty())
}

fn with_thinking_in_field(message: &Message) -> Message {
    let mut moved = message.clone();
    if let Some((_, answer)) = message.content.split_once(THINK.close) {
        moved.content = answer.trim_start_matches('\n').to_owned();
    }
    moved.extra.extend(thinking(message).map(|thinking| (THINKING_FIELD.to_owned(), thinking.into())));
    moved
}

fn hiding_thinking(message: &Message, thinking: &str) -> Message {
    let mut hiding = message.clone();
    hiding.extra.retain(|name, _| !THINKING_FIELDS.contains(&name.as_str()));
    hiding.content = match message.content.split_once(THINK.close) {
        Some((before, after)) => format!("{before}{PLACEHOLDER}{after}"),
        None => format!("{}\n{thinking}\n{PLACEHOLDER}\n\n{}", THINK.open, message.content),
    };
    hiding
}

/// `reply` as it goes on from the think block that the prompt has opened, if it has.
fn after_opening(reply: String, opening: &str) -> String {
    if opening.is_empty() {
        return reply;
    }
    if let Some(rest) = reply.strip_prefix(opening) {
        return rest.to_owned();
    }
    match reply.trim_start().strip_prefix(THINK.open) {
        Some(rest) => rest.trim_start().to_owned(),
        None if reply.contains(THINK.close) => reply,
        None => format!("\n{}\n\n{reply}", THINK.close),
    }
}

fn check_calls_are_written(message: &Message, reply: &str) -> Result<()> {
    let calls = message.extra.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
    let mut names = calls.filter_map(|call| call["function"]["name"].as_str());
    names.find(|name| !reply.contains(name)).map_or(Ok(()), |name| {
        Err(Error::input(format!(
            "the chat template leaves out the call of `{}`; describe the tools in a column `tools`, or set \
             chat_template to one that writes calls",
            excerpt(name)
        )))
    })
}

fn misaligned(prompt: &str, whole: &str) -> Error {
    let shared = prompt.char_indices().zip(whole.chars()).find(|&((_, a), b)| a != b);
    let at = shared.map_or(prompt.len().min(whole.len()), |((at, _), _)| at);
    let fix = if prompt[at..].contains(THINK.close) || whole[at..].contains(THINK.close) {
        "Make the reply's thinking and chat_template_kwargs.enable_thinking agree"
    } else {
        "Set chat_template to one whose prompt is the start of the finished conversation, or sft.loss_on=all"
    };
    Error::input(format!(
        "the chat template cannot be aligned: its prompt goes on with {:?} where the finished conversation has {:?}. \
         {fix}",
        excerpt(&prompt[at..]),
        excerpt(&whole[at..])
    ))
}
