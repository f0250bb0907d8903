//! What a chat template writes between a reply that calls tools and the next reply.
//!
//! Rendering the whole conversation again would rewrite the calls in the template's spelling, and some templates drop
//! earlier thinking. So the results are rendered after a stand-in, and joined to the ids that were sampled.

use super::{Framing, Tokenizer};
use crate::episode::Message;
use crate::error::{Error, Result};

/// Characters for private use, which no template treats specially.
const STAND_IN: &str = "\u{e001}\u{e002}\u{e001}";
/// Mistral's template insists on an id of nine characters.
const CALL_ID: &str = "call00000";

impl Tokenizer {
    /// `ids`, which end with a reply, as the prompt of the reply to `results`. `None` if that exceeds `limit` tokens.
    pub(crate) fn with_tool_results(
        &self,
        mut ids: Vec<u32>,
        results: &[Message],
        framing: &Framing,
        limit: usize,
    ) -> Result<Option<Vec<u32>>> {
        let mut messages = vec![Message::new("user", "Hello"), Message::new("assistant", STAND_IN)];
        for mut result in results.iter().cloned() {
            result.extra.insert("tool_call_id".to_owned(), CALL_ID.into());
            messages.push(result);
        }
        let whole = self.render_messages(messages, framing)?;
        let (_, text) = whole.split_once(STAND_IN).ok_or_else(|| {
            Error::input("the chat template leaves out the reply before a tool's result; set chat_template")
        })?;
        if !self.could_fit(text, limit) {
            return Ok(None);
        }
        let added = self.encode_text(text, false)?;
        let is_end = |id: &u32| self.end_tokens().contains(id);
        // The template closes the reply, which the model has done already unless it was cut off.
        let mut closing = added.iter().position(is_end).map_or(0, |at| at + 1);
        if !ids.last().is_some_and(is_end) || !self.decode(&added[..closing])?.trim().is_empty() {
            closing = 0;
        }
        ids.extend(&added[closing..]);
        Ok(Some(ids).filter(|ids| ids.len() <= limit))
    }
}
