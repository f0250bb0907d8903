//! Stop strings: a completion ends with the token that completes one.

use std::sync::Arc;

use cohort_engine::Sampler;
use cohort_tasks::Tokenizer;

/// Some tokenizers drop a space from the start of whatever they spell, so the tail begins a token early.
const LEAD_TOKENS: usize = 1;

/// Special tokens count with their text, so a stop string can name one.
pub fn stopping_at<'a>(strings: &[String], sampler: Sampler<'a>, tokenizer: &Arc<Tokenizer>) -> Sampler<'a> {
    // A token has at least one byte.
    let Some(most_tokens) = strings.iter().map(String::len).max() else { return sampler };
    let strings = strings.to_vec();
    let tokenizer = Arc::clone(tokenizer);
    sampler.stopping_when(move |completion| {
        let tail = &completion[completion.len().saturating_sub(most_tokens + LEAD_TOKENS)..];
        // What cannot be spelt is reported when the completion is decoded.
        tokenizer.spell(tail).is_ok_and(|text| strings.iter().any(|string| text.contains(string)))
    })
}
