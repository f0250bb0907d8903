//! From a demonstration to its ids, and those of them that are trained.

use serde_json::Value;

use super::reply::WrittenTurn;
use super::{Framing, Tokenizer};
use crate::episode::{Message, Prompt};
use crate::error::{Error, Result, excerpt};
use crate::example::{Conversation, Demonstration, Example, LossOn, SampledTurn};

/// The ids before a seam that show how a tokenizer spells those after it.
const SEAM_TOKENS: usize = 8;

/// A text with its ids.
#[derive(Default)]
struct Encoded {
    text: String,
    ids: Vec<u32>,
}

struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    loss_on: LossOn,
    limit: usize,
    example: Example,
}

impl Tokenizer {
    /// Past `limit` tokens the example may be incomplete, so that a huge row costs little.
    pub(crate) fn encode_example(
        &self,
        demonstration: &Demonstration,
        loss_on: LossOn,
        limit: usize,
    ) -> Result<Example> {
        let mut encoder = Encoder { tokenizer: self, loss_on, limit, example: Example::default() };
        match demonstration {
            Demonstration::Conversation(conversation) => encoder.add_conversation(conversation),
            Demonstration::Pair { system, prompt, reply } => encoder.add_pair(
                prompt,
                reply,
                Framing { system_prompt: system.clone(), ..Framing::default() },
            ),
            Demonstration::Text(text) => encoder.add_text(text),
            Demonstration::Sampled(turns) => turns.iter().try_for_each(|turn| encoder.add_sampled(turn)),
        }?;
        Ok(encoder.example)
    }

    fn end_of_text(&self) -> Option<u32> {
        let named = self.vocabulary.named.get("eos_token").and_then(Value::as_str);
        named.and_then(|token| self.vocabulary.core.token_to_id(token)).or(self.end_tokens().first().copied())
    }
}

impl Encoder<'_> {
    fn add_conversation(&mut self, conversation: &Conversation) -> Result<()> {
        if self.loss_on != LossOn::Replies {
            return self.add_whole(conversation);
        }
        let Conversation { messages, prompt_len, framing } = conversation;
        let mut earlier = Encoded::default();
        for (position, message) in messages.iter().enumerate().skip(*prompt_len) {
            if message.role != "assistant" || message.is_unwanted() {
                continue;
            }
            self.check_has_no_end_inside(&message.content)?;
            let WrittenTurn { prompt, reply } =
                self.tokenizer.write_turn(&messages[..position], message, framing)?;
            let prompt = self.going_on_from(&earlier, prompt)?;
            let ids = self.with_reply(&prompt, &reply, self.tokenizer.end_of_text())?;
            let text = prompt.text + &self.tokenizer.spell(&ids[prompt.ids.len()..])?;
            earlier = Encoded { text, ids: ids.clone() };
            self.example.add_turn(ids, prompt.ids.len());
            if prompt.ids.len() > self.limit {
                break;
            }
        }
        Ok(())
    }

    /// The finished conversation as the template writes it.
    fn add_whole(&mut self, conversation: &Conversation) -> Result<()> {
        let Conversation { messages, prompt_len, framing } = conversation;
        let ids =
            self.encode(&self.tokenizer.render_messages(messages.clone(), &framing.finished())?, false)?;
        let mut start = 0;
        if self.loss_on == LossOn::Completions && *prompt_len > 0 {
            let prompt = self.tokenizer.render_messages(messages[..*prompt_len].to_vec(), framing)?;
            start = self.encode(&prompt, false)?.iter().zip(&ids).take_while(|(a, b)| a == b).count();
        }
        self.example.add_turn(ids, start);
        Ok(())
    }

    fn add_pair(&mut self, prompt: &str, reply: &str, framing: Framing) -> Result<()> {
        let tokenizer = self.tokenizer;
        let is_rendered = tokenizer.is_left_as_rendered(prompt);
        if tokenizer.is_chat() && !is_rendered {
            let messages = vec![Message::new("user", prompt), Message::new("assistant", reply)];
            return self.add_conversation(&Conversation { messages, prompt_len: 1, framing });
        }
        self.check_has_no_end_inside(reply)?;
        let rendered = tokenizer.render_framed(&Prompt::Text(prompt.to_owned()), &framing)?;
        let ids = self.encode(&rendered.text, !rendered.has_its_special_tokens)?;
        let prompt = Encoded { text: rendered.text, ids };
        let end = tokenizer.end_of_turn().filter(|_| is_rendered).or(tokenizer.end_of_text());
        let start = if self.loss_on == LossOn::All { 0 } else { prompt.ids.len() };
        self.example.add_turn(self.with_reply(&prompt, reply, end)?, start);
        Ok(())
    }

    fn add_text(&mut self, text: &str) -> Result<()> {
        let rendered = self.tokenizer.plain(text.to_owned());
        let mut ids = self.encode(text, !rendered.has_its_special_tokens)?;
        ids.extend(self.tokenizer.end_of_text().filter(|end| ids.last() != Some(end)));
        self.example.add_turn(ids, 0);
        Ok(())
    }

    fn add_sampled(&mut self, turn: &SampledTurn) -> Result<()> {
        let ids = [&turn.prompt_ids[..], &turn.completion_ids].concat();
        let is_known = ids.iter().all(|&id| (id as usize) < self.tokenizer.decodable());
        if !is_known || !self.tokenizer.spell(&turn.prompt_ids)?.ends_with(turn.context.trim_start()) {
            return Err(Error::input(
                "another tokenizer than the model's made these ids. To learn the text, keep only the columns \
                 `context` and `text`, and set data.prompt=context data.completion=text",
            ));
        }
        self.example.add_turn(ids, if self.loss_on == LossOn::All { 0 } else { turn.prompt_ids.len() });
        Ok(())
    }

    /// The `prompt`'s ids, and the reply's up to its end token. One that has none is given `end`.
    fn with_reply(&self, prompt: &Encoded, reply: &str, end: Option<u32>) -> Result<Vec<u32>> {
        let mut ids = self.continued(prompt, reply)?;
        let is_end = |id| self.tokenizer.end_tokens().contains(id);
        match ids[prompt.ids.len()..].iter().position(is_end) {
            Some(last) => ids.truncate(prompt.ids.len() + last + 1),
            None => ids.extend(end),
        }
        Ok(ids)
    }

    /// Where `text` goes on from an `earlier` turn it keeps that turn's ids, as it would in an episode.
    fn going_on_from(&self, earlier: &Encoded, text: String) -> Result<Encoded> {
        let ids = match text.strip_prefix(&earlier.text).filter(|_| !earlier.ids.is_empty()) {
            Some(rest) => self.continued(earlier, rest)?,
            None => self.encode(&text, false)?,
        };
        Ok(Encoded { text, ids })
    }

    /// The ids of `before`, and then those of `rest`. No token spans the seam, since a prompt's ids are fixed before
    /// its reply is written.
    fn continued(&self, before: &Encoded, rest: &str) -> Result<Vec<u32>> {
        let spell = |ids: &[u32]| self.tokenizer.spell(ids);
        let alone = self.encode(rest, false)?;
        let seam = &before.ids[before.ids.len().saturating_sub(SEAM_TOKENS)..];
        if spell(&[seam, &alone].concat())? == spell(seam)? + rest {
            return Ok([&before.ids[..], &alone].concat());
        }
        // Some tokenizers put a space before whatever they are given.
        let first = self.encode(&before.text, false)?;
        let together = self.encode(&format!("{}{rest}", before.text), false)?;
        Ok([&before.ids[..], together.strip_prefix(&first[..]).unwrap_or(&alone)].concat())
    }

    /// Only as much of `text` as surely has more tokens than the limit.
    fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let enough = (self.limit + 2).saturating_mul(self.tokenizer.longest_token_bytes + 1);
        self.tokenizer.encode_text(&text[..text.floor_char_boundary(enough)], adds_special_tokens)
    }

    /// The model would stop there, and the rest of the reply would be lost.
    fn check_has_no_end_inside(&self, reply: &str) -> Result<()> {
        for &id in self.tokenizer.end_tokens() {
            let token = self.tokenizer.spell(&[id])?;
            if reply
                .split_once(&token)
                .is_some_and(|(_, after)| !token.is_empty() && !after.trim().is_empty())
            {
                return Err(Error::input(format!(
                    "a reply has the end token `{}` in its middle; remove that, or split the reply into messages",
                    excerpt(&token)
                )));
            }
        }
        Ok(())
    }
}
