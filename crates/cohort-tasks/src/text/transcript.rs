//! Keeps a conversation in the ids that were sampled, though it comes back as text.
//!
//! A model often writes a text in other tokens than the tokenizer would. Tokenised afresh, each turn's prompt
//! would leave the turn before at its reply, and the two could share no work from there on.

use super::{Rendered, Tokenizer};
use crate::error::Result;

/// The prompts and replies so far, each pair as one text with its ids.
#[derive(Default)]
pub(crate) struct Transcript(Vec<(String, Vec<u32>)>);

impl Transcript {
    pub fn add(&mut self, tokenizer: &Tokenizer, prompt_ids: &[u32], completion_ids: &[u32]) {
        let ids = [prompt_ids, completion_ids].concat();
        self.0.extend(tokenizer.spell(&ids).ok().map(|text| (text, ids)));
    }

    /// The ids of `rendered`. Where it goes on from an earlier turn, they start with that turn's own.
    pub fn encode(&self, tokenizer: &Tokenizer, rendered: &Rendered) -> Result<Vec<u32>> {
        if let Some((text, ids)) = self.longest_start_of(&rendered.text) {
            let ids = [&ids[..], &tokenizer.encode_text(&rendered.text[text.len()..], false)?].concat();
            // Some tokenizers put a space before whatever they are given.
            if tokenizer.spell(&ids)? == rendered.text {
                return Ok(ids);
            }
        }
        self.with_sampled_start(tokenizer, tokenizer.encode(rendered)?)
    }

    /// For a tokenizer whose ids do not spell the text that they were made of. Phi-3's drops the line break after a
    /// marker, and adds a space. So the turns are looked for in what the `fresh` ids spell.
    fn with_sampled_start(&self, tokenizer: &Tokenizer, fresh: Vec<u32>) -> Result<Vec<u32>> {
        if self.0.is_empty() {
            return Ok(fresh);
        }
        let whole = tokenizer.spell(&fresh)?;
        let Some((text, sampled)) = self.longest_start_of(&whole) else { return Ok(fresh) };
        let is_too_few =
            |&count: &usize| tokenizer.spell(&fresh[..count]).is_ok_and(|start| !start.starts_with(text));
        let replaced = Vec::from_iter(0..fresh.len()).partition_point(is_too_few);
        let ids = [&sampled[..], &fresh[replaced..]].concat();
        Ok(if tokenizer.spell(&ids)? == whole { ids } else { fresh })
    }

    fn longest_start_of(&self, whole: &str) -> Option<&(String, Vec<u32>)> {
        self.0.iter().filter(|(text, _)| whole.starts_with(text)).max_by_key(|(text, _)| text.len())
    }
}
