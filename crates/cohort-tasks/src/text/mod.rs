//! Prompts to token ids and back, with the model's own tokenizer and chat template.

mod arguments;
mod chat;
mod count;
mod example;
mod files;
mod generation;
mod jinja;
mod json;
mod modelfile;
mod notes;
mod preamble;
mod reply;
mod saving;
mod template;
mod token_bytes;
mod tool_results;
mod transcript;
mod vocabulary;

use std::path::Path;
use std::time::SystemTime;

use cohort_verify::CallSyntax;
use serde_json::{Map, Value};

use crate::episode::{Message, Prompt};
use crate::error::{Error, Result, excerpt, listing};
pub(crate) use arguments::give_declared_types;
use chat::ChatTemplate;
use count::Shortcuts;
pub use count::TokenCounter;
pub use files::{FILES_WITH_SETTINGS, PROCESSOR_FILES, TOKENIZER_FILES, TokenizerFiles};
pub use generation::{Generation, Sampling};
pub(crate) use json::dumps;
use notes::Notes;
pub use preamble::{Preamble, SYSTEM_PROMPT, TEMPLATE_OPTIONS};
pub(crate) use template::PromptTemplate;
pub(crate) use transcript::Transcript;
use vocabulary::Vocabulary;

/// Tokenising takes over 100 times a text's size in memory, so a long one is first counted in pieces of this size.
const PIECE_BYTES: usize = 1 << 16;
/// The tokens at the end of a prompt in which it may open a think block.
const OPENING_TOKENS: usize = 64;

/// How a prompt becomes the text that the model reads.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    /// Whether text prompts go through the chat template; `None`: if the model has one, and they have not yet.
    pub chat: Option<bool>,
    /// For prompts that have no system message of their own.
    pub system_prompt: Option<String>,
    pub template_kwargs: Map<String, Value>,
    /// The system prompt and the options of an earlier run; `None`: those that it saved in the template.
    pub inherited: Option<Preamble>,
    /// How replies are sampled, for the saved model to tell. `None` saves the model's own settings.
    pub generation: Option<Generation>,
    /// For a template that prints the date; `None`: when the tokenizer is made.
    pub now: Option<SystemTime>,
    /// Whether training may offer tools, so that a saved template must write them as we do.
    pub may_train_on_tools: bool,
    /// Whether supervised steps will teach the model to end its turns as the template does.
    pub learns_to_end_turns: bool,
    /// Shows the user a note.
    pub tell: Option<fn(&str)>,
}

/// What one turn adds to the options of all.
#[derive(Clone, Debug, Default)]
pub(crate) struct Framing {
    pub system_prompt: Option<String>,
    /// Described as in OpenAI's API.
    pub tools: Vec<Value>,
    pub template_kwargs: Map<String, Value>,
}

impl Framing {
    pub fn is_empty(&self) -> bool {
        self.system_prompt.is_none() && self.tools.is_empty() && self.template_kwargs.is_empty()
    }

    /// For a conversation that is over, and so does not hand over to the assistant.
    fn finished(&self) -> Self {
        let mut finished = self.clone();
        finished.template_kwargs.insert("add_generation_prompt".to_owned(), false.into());
        finished
    }
}

/// The text that the model continues.
pub(crate) struct Rendered {
    text: String,
    /// A chat template writes the token that begins a text itself. Other text leaves that to the tokenizer.
    has_its_special_tokens: bool,
}

pub struct Tokenizer {
    files: TokenizerFiles,
    vocabulary: Vocabulary,
    template: Option<ChatTemplate>,
    options: ChatOptions,
    pub(crate) notes: Notes,
    decodable: usize,
    /// How many ids the model has embeddings for, if its config says.
    embedded: Option<u64>,
    longest_token_bytes: usize,
    shortcuts: Shortcuts,
}

impl Tokenizer {
    pub fn load(folder: &Path, options: ChatOptions) -> Result<Self> {
        Self::new(TokenizerFiles::read(folder)?, options)
    }

    pub fn new(files: TokenizerFiles, options: ChatOptions) -> Result<Self> {
        let vocabulary = Vocabulary::read(&files)?;
        let notes = Notes::new(options.tell);
        if files.has_adapters_own {
            notes.tell_once(
                "the adapter has tokenizer files or a chat template of its own, and those are used",
            );
        }
        if !vocabulary.declared_elsewhere.is_empty() {
            let tokens = listing(&vocabulary.declared_elsewhere);
            notes.tell_once(&format!(
                "the tokenizer's config declares tokens that tokenizer.json lacks; each is one token, as in \
                 transformers: {tokens}"
            ));
        }
        let ids = vocabulary.core.get_vocab(true);
        let embedded = files.vocab_size()?;
        let mut tokenizer = Self {
            shortcuts: Shortcuts::of(&vocabulary.core, &ids, embedded),
            template: ChatTemplate::load(&files, &vocabulary.named, &options)?,
            decodable: ids.values().max().map_or(0, |&id| id as usize + 1),
            embedded,
            longest_token_bytes: ids.keys().map(String::len).max().unwrap_or(0),
            files,
            vocabulary,
            options,
            notes,
        };
        if tokenizer.options.learns_to_end_turns {
            tokenizer.end_turns_as_template_does()?;
        }
        Ok(tokenizer)
    }

    /// A base model often ships a template whose turns end in a token that it does not stop at. Once it has learnt
    /// that token, it would write on past the end of every reply.
    fn end_turns_as_template_does(&mut self) -> Result<()> {
        let Some(id) = self.end_of_turn().filter(|id| !self.end_tokens().contains(id)) else { return Ok(()) };
        self.vocabulary.end_tokens.push(id);
        self.vocabulary.silent.insert(id);
        self.notes.tell_once(&format!(
            "the chat template ends a reply with {}, which is none of the model's end tokens. It becomes one, in \
             the saved model too",
            self.spell(&[id])?
        ));
        self.files.set_end_tokens(&self.vocabulary.end_tokens)
    }

    /// The token with which the chat template closes a reply, if it has one.
    fn end_of_turn(&self) -> Option<u32> {
        let ids = self.encode_text(&self.template.as_ref()?.after_reply()?, false).ok()?;
        let added = self.vocabulary.core.get_added_tokens_decoder();
        let is_marker = |id: &u32| added.get(id).is_some_and(|token| !token.content.trim().is_empty());
        let end_token = ids.iter().copied().find(|id| self.end_tokens().contains(id));
        end_token.or_else(|| ids.into_iter().find(is_marker))
    }

    /// Why this cannot read the ids of `other`. It may have more tokens than that.
    pub fn difference_from(&self, other: &Self) -> Option<String> {
        let token = |tokenizer: &Self, id| tokenizer.vocabulary.core.id_to_token(id);
        let differs = |&id: &u32| token(other, id).is_some_and(|theirs| token(self, id) != Some(theirs));
        let id = (0..other.decodable as u32).find(differs)?;
        let [own, theirs] = [self, other].map(|tokenizer| {
            token(tokenizer, id).map_or("unknown".into(), |text| format!("`{}`", excerpt(&text)))
        });
        Some(format!("the id {id} is {own} and not {theirs}"))
    }

    /// Whether both make the same text of a question.
    pub fn prompts_like(&self, other: &Self) -> bool {
        let question = Prompt::Text("What is 2 + 3?".to_owned());
        self.render(&question).ok() == other.render(&question).ok()
    }

    pub fn files(&self) -> &TokenizerFiles {
        &self.files
    }

    /// Whether the chat template prints the date.
    pub fn reads_clock(&self) -> bool {
        self.template.as_ref().is_some_and(|template| template.reads_clock)
    }

    /// How the chat template asks for calls. Either kind is read, whatever it asks for.
    pub(crate) fn call_syntax(&self) -> CallSyntax {
        self.template.as_ref().map_or(CallSyntax::Json, |template| template.call_syntax)
    }

    /// The text that the model continues.
    pub fn render(&self, prompt: &Prompt) -> Result<String> {
        Ok(self.render_framed(prompt, &Framing::default())?.text)
    }

    /// For work that cannot be done without conversations.
    pub fn require_chat_template(&self) -> Result<()> {
        self.chat_template().map(drop)
    }

    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        self.encode(&self.render_framed(prompt, &Framing::default())?)
    }

    /// The prompt's ids if there are at most `limit`. Text that cannot fit is refused after little work.
    pub fn encode_within(&self, prompt: &Prompt, limit: usize) -> Result<Option<Vec<u32>>> {
        let Some(rendered) = self.render_within(prompt, &Framing::default(), limit)? else { return Ok(None) };
        Ok(Some(self.encode(&rendered)?).filter(|ids| ids.len() <= limit))
    }

    /// `None` for a prompt that surely has more than `limit` tokens.
    pub(crate) fn render_within(
        &self,
        prompt: &Prompt,
        framing: &Framing,
        limit: usize,
    ) -> Result<Option<Rendered>> {
        let is_huge = |text: &str| !self.could_fit(text, limit);
        match (self.render_framed(prompt, framing), prompt) {
            (Ok(rendered), _) => Ok(Some(rendered).filter(|rendered| !is_huge(&rendered.text))),
            // Its size alone may have used up the template's fuel.
            (Err(_), Prompt::Text(text)) if is_huge(text) => Ok(None),
            (Err(_), Prompt::Messages(all)) if all.iter().any(|message| is_huge(&message.content)) => {
                Ok(None)
            }
            (Err(error), _) => Err(error),
        }
    }

    /// The text of a completion, without the token that ended it or any other special one that is no tag.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let Vocabulary { silent, special_tags, .. } = &self.vocabulary;
        if ids.iter().any(|id| special_tags.contains(id)) {
            self.notes
                .tell_once("tags such as <think> stay in a reply's text, though they are special tokens");
        }
        self.spell(&Vec::from_iter(ids.iter().copied().filter(|id| !silent.contains(id))))
    }

    /// The text of `ids`, special tokens included.
    pub fn spell(&self, ids: &[u32]) -> Result<String> {
        self.vocabulary
            .core
            .decode(ids, false)
            .map_err(|cause| Error::failure(format!("cannot decode: {cause}")))
    }

    /// The start of the reply that the prompt has written for the model, if that opens a think block.
    pub(crate) fn opening(&self, prompt_ids: &[u32]) -> Result<String> {
        let end = self.spell(&prompt_ids[prompt_ids.len().saturating_sub(OPENING_TOKENS)..])?;
        let opening = cohort_verify::opened_thinking(&end);
        if !opening.is_empty() {
            self.notes.tell_once(
                "the prompt opens a think block, so a reply is read as if it began with <think>: it has no \
                 answer until it writes </think>",
            );
        }
        Ok(opening.to_owned())
    }

    /// Every id that the generation config, the model config or the tokenizer lists as ending text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.vocabulary.end_tokens
    }

    /// How many ids the tokenizer has. A model's output layer may be wider.
    pub fn decodable(&self) -> usize {
        self.decodable
    }

    /// The settings that an earlier run saved in the chat template, and that the present ones leave in force.
    pub fn inherited_settings(&self) -> Vec<String> {
        let ChatOptions { system_prompt, template_kwargs, .. } = &self.options;
        let is_given = |key: &String| match key.split_once('.') {
            Some((_, option)) => template_kwargs.contains_key(option),
            None => system_prompt.is_some(),
        };
        let saved = self.template.iter().flat_map(|template| template.inherited.settings());
        saved.filter(|key| !is_given(key)).collect()
    }

    /// Whether text prompts go through the chat template. Messages always do.
    pub(crate) fn is_chat(&self) -> bool {
        self.options.chat.unwrap_or(self.template.is_some())
    }

    fn template_with_tool_prompt(&self) -> Option<&str> {
        self.template.as_ref()?.with_tool_prompt.as_deref().filter(|_| self.options.may_train_on_tools)
    }

    fn chat_template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().ok_or_else(|| {
            Error::input(format!(
                "the model in {} has no chat template; give it one with chat_template=FILE_OR_MODEL, use an \
                 instruction-tuned model, or use text prompts with data.chat=false",
                self.files.folder.display()
            ))
        })
    }

    fn render_framed(&self, prompt: &Prompt, framing: &Framing) -> Result<Rendered> {
        let system = self.system_prompt(framing);
        let messages = match prompt {
            Prompt::Text(text) if self.is_left_as_rendered(text) => {
                return Ok(Rendered { text: text.clone(), has_its_special_tokens: true });
            }
            Prompt::Text(text) if !self.is_chat() => {
                return Ok(
                    self.plain(system.map_or_else(|| text.clone(), |system| format!("{system}\n\n{text}")))
                );
            }
            Prompt::Text(text) => vec![Message::new("user", text)],
            Prompt::Messages(messages) => messages.clone(),
        };
        if messages.last().is_some_and(|last| last.role == "assistant") {
            self.notes.tell_once(
                "a prompt ends with an assistant's message, and the model answers in a new turn; to have it go \
                 on with that message, give the rendered text as the prompt",
            );
        }
        Ok(Rendered { text: self.render_messages(messages, framing)?, has_its_special_tokens: true })
    }

    fn system_prompt<'a>(&'a self, framing: &'a Framing) -> Option<&'a String> {
        framing.system_prompt.as_ref().or(self.options.system_prompt.as_ref())
    }

    fn render_messages(&self, mut messages: Vec<Message>, framing: &Framing) -> Result<String> {
        if let Some(system) = self.system_prompt(framing)
            && messages.iter().all(|message| message.role != "system")
        {
            messages.insert(0, Message::new("system", system));
        }
        if !framing.tools.is_empty() && self.template_with_tool_prompt().is_some() {
            self.notes.tell_once(
                "the chat template has no place for tools, so Cohort writes them into the messages; the saved \
                 model's template will do the same",
            );
        }
        self.chat_template()?.render(&messages, framing)
    }

    fn is_left_as_rendered(&self, text: &str) -> bool {
        if !self.template.as_ref().is_some_and(|template| template.has_rendered(text)) {
            return false;
        }
        let is_left = self.options.chat != Some(true);
        self.notes.tell_once(if is_left {
            "a prompt has been through the chat template already, so the model reads it exactly as it is, \
             without system_prompt; data.chat=true would wrap it again"
        } else {
            "a prompt has been through the chat template already, and data.chat=true wraps it again; set \
             data.chat=auto to leave it as it is"
        });
        is_left
    }

    fn plain(&self, text: String) -> Rendered {
        let first_token = self.vocabulary.named.get("bos_token").and_then(Value::as_str);
        let has_its_special_tokens = first_token.is_some_and(|token| text.starts_with(token));
        if has_its_special_tokens {
            self.notes
                .tell_once("a prompt starts with the token that begins a text, so it gets no second one");
        }
        Rendered { text, has_its_special_tokens }
    }

    /// False only if `text` has more than `limit` tokens.
    fn could_fit(&self, text: &str, limit: usize) -> bool {
        // A token may also swallow the space before it.
        let longest = self.longest_token_bytes + 1;
        if text.len() > limit.saturating_mul(longest) {
            return false;
        }
        let mut rest = text;
        let mut at_least = 0_usize;
        while text.len() > limit && rest.len() > PIECE_BYTES && at_least <= limit {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            // Each of its ends may have cut a token into bytes.
            let count = self.vocabulary.core.encode_fast(piece, false).map_or(0, |encoding| encoding.len());
            at_least += count.saturating_sub(2 * longest);
            rest = after;
        }
        at_least <= limit
    }

    fn encode(&self, rendered: &Rendered) -> Result<Vec<u32>> {
        self.encode_text(&rendered.text, !rendered.has_its_special_tokens)
    }

    fn encode_text(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.vocabulary.core.encode_fast(text, adds_special_tokens);
        let ids = encoding
            .map_err(|cause| {
                Error::input(format!(
                    "cannot tokenise it; the model may lack a token for one of its words ({cause})"
                ))
            })?
            .get_ids()
            .to_vec();
        if let Some(size) = self.embedded
            && let Some(&id) = ids.iter().find(|&&id| u64::from(id) >= size)
        {
            return Err(Error::input(format!(
                "the prompt has the token `{}`, whose id {id} is outside the model's vocabulary of {size}; leave \
                 it out, or resize the model's embeddings",
                excerpt(&self.spell(&[id])?)
            )));
        }
        Ok(ids)
    }
}
