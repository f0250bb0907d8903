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
        let earlier = self.0.iter().filter(|(text, _)| rendered.text.starts_with(text));
        if let Some((text, ids)) = earlier.max_by_key(|(text, _)| text.len()) {
            let ids = [&ids[..], &tokenizer.encode_text(&rendered.text[text.len()..], false)?].concat();
            // Some tokenizers put a space before whatever they are given.
            if tokenizer.spell(&ids)? == rendered.text {
                return Ok(ids);
            }
        }
        tokenizer.encode(rendered)
    }
}
