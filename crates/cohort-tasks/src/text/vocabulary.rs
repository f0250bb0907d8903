//! A model's tokens as transformers puts them together, and which of them end a text or stay out of it.

use std::collections::{BTreeMap, HashSet};

use cohort_verify::{THINK, TOOL_CALL};
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::files::{
    ADDED_TOKENS, CONFIG, CORE, GENERATION_CONFIG, MODEL_CONFIG, SPECIAL_TOKENS, TokenizerFiles,
};
use crate::error::{Error, Result};

/// In the order in which transformers adds those that the vocabulary lacks.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const KNOWN_TAGS: [&str; 6] =
    [THINK.open, THINK.close, TOOL_CALL.open, TOOL_CALL.close, "<answer>", "</answer>"];

pub(super) struct Vocabulary {
    pub core: tokenizers::Tokenizer,
    /// `bos_token`, `eos_token` and their like, as text.
    pub named: Map<String, Value>,
    /// The tokens that `tokenizer.json` lacks and another file declares.
    pub declared_elsewhere: Vec<String>,
    pub end_tokens: Vec<u32>,
    /// The special and ending tokens that a reply's text leaves out.
    pub silent: HashSet<u32>,
    /// Those that it keeps, because they are tags that give it its meaning.
    pub special_tags: HashSet<u32>,
}

/// The tokens that the files beside `tokenizer.json` declare.
struct Declared {
    by_id: BTreeMap<u32, AddedToken>,
    named: Vec<(String, AddedToken)>,
    extra: Vec<AddedToken>,
}

impl Vocabulary {
    pub fn read(files: &TokenizerFiles) -> Result<Self> {
        let mut core = read_core(files)?;
        let declared = Declared::read(files, &core)?;
        let named =
            declared.named.iter().map(|(name, token)| (name.clone(), token.content.clone().into())).collect();
        let additions = declared.additions_to(&core);
        let is_new = |text: &String| !core.get_added_vocabulary().get_vocab().contains_key(text);
        let declared_elsewhere = additions.iter().map(|token| token.content.clone()).filter(is_new).collect();
        core.add_tokens(additions).map_err(|cause| files.unreadable(CONFIG, cause))?;

        let end_tokens = end_tokens(files, &core, &named)?;
        let added = core.get_added_tokens_decoder();
        let special = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id);
        let is_tag = |id: &u32| core.id_to_token(*id).is_some_and(|text| is_tag(&text, &core, &named));
        let (special_tags, silent) = special.chain(end_tokens.iter().copied()).partition(is_tag);
        Ok(Self { core, named, declared_elsewhere, end_tokens, silent, special_tags })
    }
}

impl Declared {
    fn read(files: &TokenizerFiles, core: &tokenizers::Tokenizer) -> Result<Self> {
        let mut config = files.json(CONFIG)?;
        let listed = config.shift_remove("added_tokens_decoder");
        // Before the config listed every added token, two other files did.
        if listed.is_none() {
            config.extend(files.json(SPECIAL_TOKENS)?);
        }
        let is_filled = |list: &&Value| list.as_array().is_some_and(|list| !list.is_empty());
        let mut lists =
            ["extra_special_tokens", "additional_special_tokens"].iter().filter_map(|key| config.get(*key));
        let extra = lists.find(is_filled).and_then(Value::as_array).into_iter().flatten();
        let extra: Vec<_> = extra.filter_map(|entry| token(entry, true)).collect();

        let usual = USUAL_NAMES.iter().filter_map(|name| config.get_key_value(*name));
        let own = config
            .iter()
            .filter(|(name, _)| name.ends_with("_token") && !USUAL_NAMES.contains(&name.as_str()));
        let mapped = config.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let named = usual.chain(own).chain(mapped);
        let named = named.filter_map(|(name, entry)| Some((name.clone(), token(entry, true)?))).collect();

        let mut declared = Self { by_id: BTreeMap::new(), named, extra };
        match listed {
            Some(listed) => {
                for (id, entry) in listed.as_object().into_iter().flatten() {
                    let malformed =
                        || files.unreadable(CONFIG, format!("added_tokens_decoder has a broken entry {id}"));
                    let (id, token) = id.parse().ok().zip(token(entry, false)).ok_or_else(malformed)?;
                    declared.by_id.insert(id, token);
                }
            }
            None => {
                for (text, id) in files.json(ADDED_TOKENS)? {
                    let id =
                        serde_json::from_value(id).map_err(|cause| files.unreadable(ADDED_TOKENS, cause))?;
                    let is_special = declared.special().any(|token| token.content == text);
                    declared.by_id.insert(id, AddedToken::from(text, is_special));
                }
                declared.by_id.extend(core.get_added_tokens_decoder());
            }
        }
        Ok(declared)
    }

    fn special(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().map(|(_, token)| token).chain(&self.extra)
    }

    /// Listed tokens overrule `core`'s own entries. Named ones are added only where they are missing.
    fn additions_to(&self, core: &tokenizers::Tokenizer) -> Vec<AddedToken> {
        let present = core.get_added_vocabulary();
        let is_changed =
            |(id, token): &(&u32, &AddedToken)| present.get_added_tokens_decoder().get(id) != Some(token);
        let mut additions: Vec<_> =
            self.by_id.iter().filter(is_changed).map(|(_, token)| token.clone()).collect();
        for token in self.special() {
            let is_added = additions.iter().any(|added| added.content == token.content);
            if !is_added && !present.get_vocab().contains_key(&token.content) {
                additions.push(token.clone());
            }
        }
        for token in &mut additions {
            token.special |= self.named.iter().any(|(_, named)| named.content == token.content);
        }
        additions
    }
}

/// A token written as its text, or as an object with its `content` and switches.
fn token(entry: &Value, is_special: bool) -> Option<AddedToken> {
    let content = entry.as_str().or(entry["content"].as_str()).filter(|content| !content.is_empty())?;
    let special = is_special || entry["special"] == true;
    Some(AddedToken {
        content: content.to_owned(),
        single_word: entry["single_word"] == true,
        lstrip: entry["lstrip"] == true,
        rstrip: entry["rstrip"] == true,
        normalized: entry["normalized"].as_bool().unwrap_or(!special),
        special,
    })
}

/// One of a pair such as `<action>` and `</action>`, but not of `<s>` and `</s>`.
fn is_tag(text: &str, core: &tokenizers::Tokenizer, named: &Map<String, Value>) -> bool {
    let name = text
        .strip_prefix('<')
        .and_then(|rest| rest.strip_suffix('>'))
        .map(|name| name.trim_start_matches('/'));
    let is_half =
        |half: &String| core.token_to_id(half).is_some() && named.values().all(|token| token != half);
    KNOWN_TAGS.contains(&text)
        || name.is_some_and(|name| {
            name != "s" && [format!("<{name}>"), format!("</{name}>")].iter().all(is_half)
        })
}

fn read_core(files: &TokenizerFiles) -> Result<tokenizers::Tokenizer> {
    let bytes = files.bytes(CORE).ok_or_else(|| {
        let folder = files.folder.display();
        Error::input(format!("{folder} has no {CORE}; save the model's tokenizer there with transformers"))
    })?;
    let mut core = tokenizers::Tokenizer::from_bytes(bytes).map_err(|cause| files.unreadable(CORE, cause))?;
    // The file keeps the padding and truncation that its last user asked for.
    core.with_padding(None).with_truncation(None).map_err(|cause| files.unreadable(CORE, cause))?;
    Ok(core)
}

fn end_tokens(
    files: &TokenizerFiles,
    core: &tokenizers::Tokenizer,
    named: &Map<String, Value>,
) -> Result<Vec<u32>> {
    let mut ids = Vec::from_iter(named.get("eos_token").and_then(|token| core.token_to_id(token.as_str()?)));
    for (name, mut config) in [
        (GENERATION_CONFIG, files.json(GENERATION_CONFIG)?),
        (MODEL_CONFIG, files.json(MODEL_CONFIG)?),
        (MODEL_CONFIG, files.text_config()?),
    ] {
        let listed = match config.shift_remove("eos_token_id") {
            None | Some(Value::Null) => continue,
            Some(list @ Value::Array(_)) => list,
            Some(id) => Value::Array(vec![id]),
        };
        let listed: Vec<u32> = serde_json::from_value(listed)
            .map_err(|cause| files.unreadable(name, format!("eos_token_id: {cause}")))?;
        ids.extend(listed);
    }
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}
