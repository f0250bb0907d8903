//! A model's chat template, given the variables that transformers gives it.

use cohort_verify::{CallSyntax, THINK};
use minijinja::Environment;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use regex::Regex;
use serde_json::{Map, Value, json};

use super::files::{Templates, TokenizerFiles};
use super::json::to_text;
use super::preamble::{MESSAGES, Preamble};
use super::reply::THINKING_FIELD;
use super::{ChatOptions, Framing, jinja};
use crate::episode::Message;
use crate::error::{Error, Result, excerpt};

const USUAL: &str = "chat template";
const WITH_TOOLS: &str = "chat template for tools";
/// Goes in front of a template that has no place for tools. It is Jinja, so that transformers can run it too.
const TOOL_PROMPT: &str = include_str!("tool_prompt.jinja");
/// Goes in front of that, if the template would refuse the results of several calls as several messages of the user.
pub(super) const JOINED_RESULTS: &str = include_str!("joined_results.jinja");
/// A character for private use, which no template treats specially.
pub(super) const PLACEHOLDER: &str = "\u{e000}";

pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    /// What an earlier run put in front of the template, as far as it is in force.
    pub inherited: Preamble,
    /// The templates without any such.
    sources: Templates,
    /// The whole template with our tool prompt in front, if it needs that.
    pub with_tool_prompt: Option<String>,
    pub reads_clock: bool,
    pub call_syntax: CallSyntax,
    /// Qwen3.5's templates write a think block of their own, so thinking that they miss would make a second one.
    pub needs_thinking_in_field: bool,
    marks: Option<Marks>,
}

/// What shows that a text has been through the template.
struct Marks {
    first: char,
    /// What it writes between the user's message and the reply.
    handover: String,
}

impl ChatTemplate {
    /// `None` when the model has no template.
    pub fn load(
        files: &TokenizerFiles,
        named_tokens: &Map<String, Value>,
        options: &ChatOptions,
    ) -> Result<Option<Self>> {
        let Some(stored) = files.templates()? else { return Ok(None) };
        let inherited = options.inherited.clone().unwrap_or_else(|| stored.preamble());
        let sources = stored.without_preambles();
        let Templates { default, tool_use } = sources.clone();
        let mut environment = jinja::environment();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("the delimiters are the default ones"));
        if let Some(now) = options.now {
            jinja::stop_clock(&mut environment, now);
        }
        environment.add_filter("string", to_text);
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        environment.add_global("add_generation_prompt", true);
        for (name, value) in named_tokens.iter().chain(&options.template_kwargs) {
            environment.add_global(name.clone(), Serde(value));
        }
        let add = |environment: &mut Environment<'static>, name, source: &str| {
            jinja::add_template(environment, name, inherited.before(&portable(source))).map_err(|cause| {
                Error::input(format!("cannot read the {name} of {}: {cause}", files.folder.display()))
            })
        };
        let knows_tools = add(&mut environment, USUAL, &default)?.contains("tools");
        let reads_clock = [&default].into_iter().chain(&tool_use).any(|source| source.contains(jinja::CLOCK));
        let with_tool_prompt = (!knows_tools && tool_use.is_none()).then(|| {
            let joining = if makes_roles_take_turns(&environment) { JOINED_RESULTS } else { "" };
            format!("{joining}{TOOL_PROMPT}{default}")
        });
        let for_tools = tool_use.as_ref().or(with_tool_prompt.as_ref()).unwrap_or(&default);
        add(&mut environment, WITH_TOOLS, for_tools)?;
        let call_syntax = if for_tools.contains("<parameter=") { CallSyntax::Xml } else { CallSyntax::Json };
        // Not under other templates: stored runs have the checksum of the examples that those gave.
        let needs_thinking_in_field = call_syntax == CallSyntax::Xml && default.contains(THINKING_FIELD);
        let template = Self {
            environment,
            inherited,
            sources,
            with_tool_prompt,
            reads_clock,
            call_syntax,
            needs_thinking_in_field,
            marks: None,
        };
        Ok(Some(Self { marks: template.find_marks(), ..template }))
    }

    /// The templates that a run under `options` has trained with.
    pub fn trained_with(&self, options: &ChatOptions) -> Templates {
        let with_tool_prompt = self.with_tool_prompt.clone().filter(|_| options.may_train_on_tools);
        let sources = self.sources.clone();
        Templates { default: with_tool_prompt.unwrap_or(sources.default), ..sources }
    }

    /// The templates with which another program, given only messages, prompts as this does under `options`.
    pub fn to_save(&self, options: &ChatOptions) -> Templates {
        let sources = self.trained_with(options);
        let mut preamble = self.inherited.clone();
        let read = options.template_kwargs.iter().filter(|(name, _)| sources.may_read(name));
        let mut outcomes =
            Vec::from_iter(options.system_prompt.iter().map(|text| preamble.set_system_prompt(text)));
        outcomes.extend(
            read.filter(|(name, _)| *name != MESSAGES).map(|(name, value)| preamble.set_option(name, value)),
        );
        if let Some((tell, cause)) = options.tell.zip(outcomes.into_iter().find_map(|outcome| outcome.err()))
        {
            tell(&format!(
                "the saved chat template cannot hold all of system_prompt and chat_template_kwargs: {cause}"
            ));
        }
        sources.map(|source| preamble.before(source))
    }

    pub fn render(&self, messages: &[Message], framing: &Framing) -> Result<String> {
        let mut context = framing.template_kwargs.clone();
        let mut messages = json!(messages);
        if self.call_syntax == CallSyntax::Xml {
            messages.as_array_mut().into_iter().flatten().try_for_each(unpack_arguments)?;
        }
        context.insert("messages".to_owned(), messages);
        if !framing.tools.is_empty() {
            context.insert("tools".to_owned(), json!(framing.tools));
        }
        let has_tools = context.contains_key("tools");
        self.environment
            .get_template(if has_tools { WITH_TOOLS } else { USUAL })
            .and_then(|template| template.render(Serde(context)))
            .map_err(|cause| {
                Error::input(format!(
                    "the model's chat template refused the prompt: {}",
                    jinja::explain(&cause)
                ))
            })
    }

    /// Whether `text` is this template's own output, as in data that was prepared for another trainer.
    pub fn has_rendered(&self, text: &str) -> bool {
        self.marks
            .as_ref()
            .is_some_and(|marks| text.starts_with(marks.first) && text.contains(&marks.handover))
    }

    /// What it writes after the last reply of a conversation.
    pub fn after_reply(&self) -> Option<String> {
        let messages = [Message::new("user", "Hello"), Message::new("assistant", PLACEHOLDER)];
        let text = self.render(&messages, &Framing::default().finished()).ok()?;
        Some(text.rsplit_once(PLACEHOLDER)?.1.to_owned())
    }

    /// `None` for a template of plain words, which any question might have too.
    fn find_marks(&self) -> Option<Marks> {
        let text = self.render(&[Message::new("user", PLACEHOLDER)], &Framing::default()).ok()?;
        let handover = text.rsplit_once(PLACEHOLDER)?.1.split(THINK.open).next()?.trim();
        let first = text.chars().next()?;
        handover.contains(['<', '[']).then(|| Marks { first, handover: handover.to_owned() })
    }
}

/// As Gemma's template does.
fn makes_roles_take_turns(environment: &Environment) -> bool {
    let takes_questions = |count| {
        let context = json!({"messages": vec![Message::new("user", "Hello"); count]});
        environment.get_template(USUAL).and_then(|template| template.render(Serde(context))).is_ok()
    };
    takes_questions(1) && !takes_questions(2)
}

/// A template that writes a tag for each argument needs them as a map. OpenAI's API has them as JSON in a string,
/// which is empty if there are none.
fn unpack_arguments(message: &mut Value) -> Result<()> {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        let place = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
        let Some(arguments) = call.pointer_mut(place) else { continue };
        let unpacked = match &*arguments {
            Value::Object(_) => continue,
            Value::Null => Some(Map::new()),
            Value::String(json) if json.trim().is_empty() => Some(Map::new()),
            Value::String(json) => serde_json::from_str(json).ok(),
            _ => None,
        };
        *arguments = Value::Object(unpacked.ok_or_else(|| {
            Error::input(format!(
                "the chat template needs a call's `arguments` by name; write them as a JSON object, unlike {}",
                excerpt(&arguments.to_string())
            ))
        })?);
    }
    Ok(())
}

/// Python's Jinja reads CRLF as LF, and transformers adds `generation` blocks, which only mark text.
fn portable(source: &str) -> String {
    let tag = |name| Regex::new(&format!(r"(\{{%[-+]?\s*){name}(\s*[-+]?%\}})")).expect("a valid pattern");
    let source = source.replace("\r\n", "\n");
    let opened = tag("generation").replace_all(&source, "${1}if true${2}");
    tag("endgeneration").replace_all(&opened, "${1}endif${2}").into_owned()
}
