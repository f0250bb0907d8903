//! Prompts to token ids and back, with the model's own tokenizer and chat template.

mod chat;
mod jinja;
mod template;
pub(crate) mod tools;
mod transcript;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::episode::{Message, Prompt};
use crate::error::{Error, Result};
use chat::ChatTemplate;
pub(crate) use template::PromptTemplate;
pub(crate) use transcript::Transcript;

/// The files beside the weights that say how a model reads and ends text. Only the first is required.
pub const TOKENIZER_FILES: &[&str] = &[
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "generation_config.json",
];

/// How a prompt becomes the text that the model reads.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    /// Whether text prompts go through the chat template; `None`: if the model has one.
    pub chat: Option<bool>,
    /// For prompts that have no system message of their own.
    pub system_prompt: Option<String>,
    pub template_kwargs: Map<String, Value>,
}

pub struct Tokenizer {
    core: tokenizers::Tokenizer,
    folder: PathBuf,
    template: Option<ChatTemplate>,
    options: ChatOptions,
    end_tokens: Vec<u32>,
    decodable: usize,
    longest_token_bytes: usize,
}

impl Tokenizer {
    pub fn load(folder: &Path, options: ChatOptions) -> Result<Self> {
        let core = read_core(folder)?;
        let mut config = read_json(&folder.join("special_tokens_map.json"))?;
        config.extend(read_json(&folder.join("tokenizer_config.json"))?);
        let special_tokens = special_tokens(&config);
        let vocabulary = core.get_vocab(true);
        Ok(Self {
            template: ChatTemplate::load(folder, &config, &special_tokens, &options.template_kwargs)?,
            end_tokens: end_tokens(folder, &core, &special_tokens)?,
            decodable: vocabulary.values().max().map_or(0, |&id| id as usize + 1),
            longest_token_bytes: vocabulary.keys().map(String::len).max().unwrap_or(0),
            folder: folder.to_owned(),
            core,
            options,
        })
    }

    /// The text that the model continues.
    pub fn render(&self, prompt: &Prompt) -> Result<String> {
        self.render_with_tools(prompt, &[])
    }

    /// `tools` are described as in OpenAI's API.
    pub(crate) fn render_with_tools(&self, prompt: &Prompt, tools: &[Value]) -> Result<String> {
        let system = self.options.system_prompt.as_deref();
        let mut messages = match prompt {
            Prompt::Text(text) if !self.is_chat(prompt) => {
                return Ok(system.map_or_else(|| text.clone(), |system| format!("{system}\n\n{text}")));
            }
            Prompt::Text(text) => vec![Message::new("user", text)],
            Prompt::Messages(messages) => messages.clone(),
        };
        if let Some(system) = system
            && messages.iter().all(|message| message.role != "system")
        {
            messages.insert(0, Message::new("system", system));
        }
        self.chat_template()?.render(messages, tools)
    }

    /// For work that cannot be done without conversations.
    pub fn require_chat_template(&self) -> Result<()> {
        self.chat_template().map(drop)
    }

    fn chat_template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or_else(|| {
            Error::input(format!(
                "the model in {} has no chat template; use an instruction-tuned model, or text prompts with \
                 data.chat=false",
                self.folder.display()
            ))
        })
    }

    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        self.encode(&self.render(prompt)?, prompt)
    }

    /// The prompt's ids if there are at most `limit`. Text that cannot fit is not tokenised at all.
    pub(crate) fn encode_within(&self, prompt: &Prompt, limit: usize) -> Result<Option<Vec<u32>>> {
        let text = self.render(prompt)?;
        if !self.could_fit(&text, limit) {
            return Ok(None);
        }
        Ok(Some(self.encode(&text, prompt)?).filter(|ids| ids.len() <= limit))
    }

    /// A token may also swallow the space before it.
    pub(crate) fn could_fit(&self, text: &str, tokens: usize) -> bool {
        text.len() <= tokens.saturating_mul(self.longest_token_bytes + 1)
    }

    /// The text of a completion, without special tokens or the token that ended it.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let spoken: Vec<u32> = ids.iter().copied().filter(|id| !self.end_tokens.contains(id)).collect();
        self.core.decode(&spoken, true).map_err(undecodable)
    }

    /// The text of `ids`, special tokens included.
    pub fn spell(&self, ids: &[u32]) -> Result<String> {
        self.core.decode(ids, false).map_err(undecodable)
    }

    /// Every id that the generation config, the model config or the tokenizer lists as ending text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// How many ids the tokenizer has. A model's output layer may be wider.
    pub fn decodable(&self) -> usize {
        self.decodable
    }

    /// Copies the tokenizer, the chat template and the generation config into `folder`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        for name in TOKENIZER_FILES {
            // Not `fs::copy`, which would carry over a cache's read-only permissions.
            if let Some(bytes) = read_if_present(&self.folder.join(name))? {
                let path = folder.join(name);
                fs::write(&path, bytes)
                    .map_err(|cause| Error::failure(format!("cannot write {}: {cause}", path.display())))?;
            }
        }
        Ok(())
    }

    pub(crate) fn is_chat(&self, prompt: &Prompt) -> bool {
        matches!(prompt, Prompt::Messages(_)) || self.options.chat.unwrap_or(self.template.is_some())
    }

    fn encode(&self, rendered: &str, prompt: &Prompt) -> Result<Vec<u32>> {
        // A chat template writes the token that begins a text itself.
        let encoding = self.core.encode_fast(rendered, !self.is_chat(prompt));
        Ok(encoding.map_err(|cause| Error::input(format!("cannot tokenise: {cause}")))?.get_ids().to_vec())
    }
}

fn undecodable(cause: tokenizers::Error) -> Error {
    Error::failure(format!("cannot decode: {cause}"))
}

fn read_core(folder: &Path) -> Result<tokenizers::Tokenizer> {
    let path = folder.join("tokenizer.json");
    let bytes = read_if_present(&path)?.ok_or_else(|| {
        Error::input(format!(
            "{} has no tokenizer.json; save the model's tokenizer there with transformers",
            folder.display()
        ))
    })?;
    let mut core =
        tokenizers::Tokenizer::from_bytes(bytes).map_err(|cause| Error::unreadable(&path, cause))?;
    // The file keeps the padding and truncation that its last user asked for.
    core.with_padding(None).with_truncation(None).map_err(|cause| Error::unreadable(&path, cause))?;
    Ok(core)
}

/// `bos_token`, `eos_token` and their like, as text.
fn special_tokens(config: &Map<String, Value>) -> Map<String, Value> {
    let text = |token: &Value| token.as_str().or(token["content"].as_str()).map(Value::from);
    let named = config.iter().filter(|(name, _)| name.ends_with("_token"));
    named.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect()
}

fn end_tokens(folder: &Path, core: &tokenizers::Tokenizer, special: &Map<String, Value>) -> Result<Vec<u32>> {
    let mut ids =
        Vec::from_iter(special.get("eos_token").and_then(|token| core.token_to_id(token.as_str()?)));
    for name in ["generation_config.json", "config.json"] {
        let path = folder.join(name);
        let listed = match read_json(&path)?.shift_remove("eos_token_id") {
            None | Some(Value::Null) => continue,
            Some(list @ Value::Array(_)) => list,
            Some(id) => Value::Array(vec![id]),
        };
        let listed: Vec<u32> = serde_json::from_value(listed)
            .map_err(|cause| Error::unreadable(&path, format!("eos_token_id: {cause}")))?;
        ids.extend(listed);
    }
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}

fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|cause| Error::unreadable(path, cause)),
    }
}

/// A missing file is an empty object.
fn read_json(path: &Path) -> Result<Map<String, Value>> {
    let Some(bytes) = read_if_present(path)? else { return Ok(Map::new()) };
    serde_json::from_slice(&bytes).map_err(|cause| Error::unreadable(path, cause))
}
