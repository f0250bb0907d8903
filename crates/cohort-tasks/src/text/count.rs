//! Counts the tokens of many prompts, at a small part of the cost of tokenising them.
//!
//! In most vocabularies no token reaches from a letter or a digit across a space. A text can then be cut at every such
//! space, its count is the sum of its words', and the same words come again and again.

use std::collections::HashMap;

use tokenizers::ModelWrapper;
use tokenizers::models::bpe::BPE;

use super::{Framing, Rendered, Tokenizer};
use crate::episode::Prompt;
use crate::error::Result;

/// Stands for the end of the word before, since many tokenizers treat the start of a text specially.
const LETTER: &str = "a";
/// More than any tokenizer puts around a text.
const MOST_SPECIAL_TOKENS: usize = 8;
/// No Unicode normalisation makes a character's bytes more than this many times as many.
const MOST_EXPANSION: usize = 11;
/// These bound the memory that a counter takes.
const MOST_WORDS: usize = 100_000;
const LONGEST_WORD: usize = 100;

type Counts = HashMap<Box<str>, usize>;

pub struct TokenCounter<'a> {
    tokenizer: &'a Tokenizer,
    /// Of words that follow another, each with its space.
    words: Counts,
    /// Of first words, by whether the text has its special tokens.
    first_words: [Counts; 2],
    /// The highest count that it has given.
    longest: usize,
}

/// The shortcuts that are sound for a tokenizer.
#[derive(Clone, Copy)]
pub(super) struct Shortcuts {
    /// Whether a text has the tokens of its words.
    has_separate_words: bool,
    /// Whether every text has ids that the model knows. Otherwise only tokenising finds a prompt that is broken.
    takes_any_text: bool,
}

impl Shortcuts {
    /// `ids` is the whole vocabulary, of which the model has `embedded`.
    pub(super) fn of(
        core: &tokenizers::Tokenizer,
        ids: &HashMap<String, u32>,
        embedded: Option<u64>,
    ) -> Self {
        let added = core.get_added_tokens_decoder();
        let has_unknown_token =
            |bpe: &BPE| bpe.get_unk_token().as_ref().is_none_or(|token| ids.contains_key(token));
        let never_fails = matches!(core.get_model(), ModelWrapper::BPE(bpe) if has_unknown_token(bpe));
        let is_embedded = |&id: &u32| embedded.is_none_or(|embedded| u64::from(id) < embedded);
        Self {
            has_separate_words: core.encode_fast(LETTER, false).is_ok()
                && !ids.iter().any(|(token, id)| joins_words(token, added.contains_key(id))),
            takes_any_text: never_fails && ids.values().all(is_embedded),
        }
    }
}

/// Whether a token would keep a text from being cut into words. After one that `is_added`, a tokenizer starts afresh.
fn joins_words(token: &str, is_added: bool) -> bool {
    let ends_in_word = |text: &str| text.ends_with(|last: char| last.is_ascii_alphanumeric());
    // A space as it is, and as byte-level vocabularies and SentencePiece spell it.
    let spans_cut = token.match_indices([' ', 'Ġ', '▁']).any(|(at, _)| ends_in_word(&token[..at]));
    spans_cut || is_added && ends_in_word(token)
}

impl<'a> TokenCounter<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, words: Counts::new(), first_words: Default::default(), longest: 0 }
    }

    /// The length of [`Tokenizer::encode_within`]'s ids, and its errors.
    pub fn count_within(&mut self, prompt: &Prompt, limit: usize) -> Result<Option<usize>> {
        let rendered = self.tokenizer.render_within(prompt, &Framing::default(), limit)?;
        rendered.map_or(Ok(None), |rendered| self.count(&rendered, limit))
    }

    /// The same, but a prompt that surely is no longer than an earlier one may be given that one's count.
    pub fn bound_within(&mut self, prompt: &Prompt, limit: usize) -> Result<Option<usize>> {
        match self.tokenizer.render_within(prompt, &Framing::default(), limit)? {
            None => Ok(None),
            Some(rendered) if self.longest <= limit && self.is_surely_short(&rendered.text) => {
                Ok(Some(self.longest))
            }
            Some(rendered) => self.count(&rendered, limit),
        }
    }

    /// A text's bytes bound its tokens, and each word that is known tightens that.
    fn is_surely_short(&self, text: &str) -> bool {
        let tokenizer = self.tokenizer;
        if !tokenizer.shortcuts.takes_any_text {
            return false;
        }
        let mut bound = text.len() + MOST_SPECIAL_TOKENS;
        if !text.is_ascii() && tokenizer.vocabulary.core.get_normalizer().is_some() {
            bound += MOST_EXPANSION * text.bytes().filter(|byte| !byte.is_ascii()).count();
        }
        let mut words = words_of(text, tokenizer).skip(1);
        while bound > self.longest {
            let Some(word) = words.next() else { return false };
            bound -= self.words.get(word).map_or(0, |&count| word.len().saturating_sub(count));
        }
        true
    }

    fn count(&mut self, rendered: &Rendered, limit: usize) -> Result<Option<usize>> {
        let tokenizer = self.tokenizer;
        let length =
            |text: &str, adds_special_tokens| Ok(tokenizer.encode_text(text, adds_special_tokens)?.len());
        let mut words = words_of(&rendered.text, tokenizer);
        let first_words = &mut self.first_words[usize::from(rendered.has_its_special_tokens)];
        let first = words.next().unwrap_or_default();
        let mut count =
            remembered(first_words, first, |word| length(word, !rendered.has_its_special_tokens))?;
        for word in words {
            let after_letter = |word: &str| {
                let letter = remembered(&mut self.first_words[1], LETTER, |letter| length(letter, false))?;
                Ok(length(&[LETTER, word].concat(), false)?.saturating_sub(letter))
            };
            count += remembered(&mut self.words, word, after_letter)?;
        }
        if count > limit {
            return Ok(None);
        }
        self.longest = self.longest.max(count);
        Ok(Some(count))
    }
}

/// The whole text is one word for a tokenizer that joins them.
fn words_of<'t>(text: &'t str, tokenizer: &Tokenizer) -> impl Iterator<Item = &'t str> + use<'t> {
    let cuttable = if tokenizer.shortcuts.has_separate_words { text.as_bytes() } else { &[] };
    let is_cut = move |&at: &usize| cuttable[at] == b' ' && cuttable[at - 1].is_ascii_alphanumeric();
    let ends = (1..cuttable.len()).filter(is_cut).chain([text.len()]);
    ends.scan(0, |start, end| Some(&text[std::mem::replace(start, end)..end]))
}

fn remembered(known: &mut Counts, word: &str, count: impl FnOnce(&str) -> Result<usize>) -> Result<usize> {
    if let Some(&count) = known.get(word) {
        return Ok(count);
    }
    let count = count(word)?;
    if known.len() < MOST_WORDS && word.len() <= LONGEST_WORD {
        known.insert(word.into(), count);
    }
    Ok(count)
}

#[test]
fn only_a_token_that_spans_a_cut_joins_words() {
    for token in ["ofĠthe", "in▁a", "<turn 1>"] {
        assert!(joins_words(token, false), "{token}");
    }
    for token in ["Ġthe", "▁▁", ">▁</", "word"] {
        assert!(!joins_words(token, false), "{token}");
    }
    assert!(joins_words("word", true) && !joins_words("<|user|>", true));
}
