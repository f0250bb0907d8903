//! The bytes that one token stands for, which may be only part of a character.

use tokenizers::Decoder;

use super::Tokenizer;

/// How a byte-level vocabulary writes a space, and how SentencePiece's does.
const BYTE_LEVEL_SPACE: &str = "\u{120}";
const SENTENCE_PIECE_SPACE: char = '\u{2581}';

impl Tokenizer {
    pub(crate) fn token_bytes(&self, id: u32) -> Vec<u8> {
        let core = &self.vocabulary.core;
        let token = core.id_to_token(id).unwrap_or_default();
        if core.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id) {
            return token.into_bytes();
        }
        let space = core.get_decoder().and_then(|decoder| decoder.decode(vec![BYTE_LEVEL_SPACE.into()]).ok());
        if space.as_deref() == Some(" ") {
            return token.chars().filter_map(byte_of).collect();
        }
        let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => vec![byte],
            None => token.replace(SENTENCE_PIECE_SPACE, " ").into_bytes(),
        }
    }
}

/// A byte-level vocabulary writes a visible byte as itself, and the others, in their order, from U+0100 on.
fn byte_of(character: char) -> Option<u8> {
    let mut invisible = (0..=u8::MAX).filter(|byte| !matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..));
    u8::try_from(character).ok().or_else(|| invisible.nth(character as usize - 0x100))
}
