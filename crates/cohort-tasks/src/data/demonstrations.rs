//! How a file lays out what supervised steps learn, and the demonstration that a row makes.
//!
//! A row's prompt is made by the [`Layout`] that RL would use, so that both train on the same one.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::layout::{Layout, cell};
use super::names::{CONVERSATION_NAMES, REPLY_NAMES, find_column, refusal};
use super::remarks::Remark;
use super::rows::{Format, Row, Rows};
use super::{Columns, DataOptions, answer, conversation, slips};
use crate::episode::{Message, Prompt, Task, column, same_name};
use crate::error::{Error, Result};
use crate::example::{Conversation, Demonstration, LossOn, SampledTurn};
use crate::text::PromptTemplate;

const ALPACA_TEMPLATE: &str = "{{ prompt }}{% if input %}\n\n{{ input }}{% endif %}";

/// The settings that decide how rows become demonstrations.
#[derive(Clone, Debug)]
pub struct ExampleOptions {
    pub completion: Option<String>,
    pub text: Option<String>,
    pub loss_on: LossOn,
    pub min_reward: Option<f64>,
    /// Whether a file with nothing to learn is read as tasks alone, as test data may be.
    pub are_optional: bool,
    /// Whether the settings that name columns were written for other files, and apply only where they fit.
    pub shares_settings: bool,
}

/// Where the rows keep what is learnt.
pub(super) enum Shape {
    /// A run's `rollouts.jsonl`.
    Sampled {
        min_reward: f64,
    },
    Conversation(String),
    /// `None`: the gold answer is the reply.
    Pair {
        reply: Option<String>,
    },
    Text(String),
}

/// A file's shape, and the settings under which its prompts are read.
pub(super) struct Plan {
    shape: Shape,
    options: DataOptions,
    template: Option<PromptTemplate>,
    loss_on: LossOn,
}

/// What a row comes to.
pub(super) enum Read {
    Task(Task),
    Example(Task, Demonstration),
    /// A later turn of the episode in the row before.
    NextTurn(SampledTurn),
    NoPrompt,
    LowReward,
}

pub(super) struct Reader<'a> {
    plan: &'a Plan,
    /// `None` for shapes that have no prompt to make.
    layout: Option<Layout<'a>>,
    is_parquet: bool,
    /// The `step` and the `episode` of the last sampled turn that was kept.
    episode: Option<[Value; 2]>,
}

impl Plan {
    /// `None` for a file that need not have examples, and has none.
    pub fn detect(
        rows: &mut Rows,
        options: &DataOptions,
        examples: &ExampleOptions,
        template: Option<&PromptTemplate>,
    ) -> Result<Option<Self>> {
        let mut options = options.clone();
        let mut template = template.cloned();
        if examples.shares_settings {
            drop_what_does_not_fit(rows, &mut options, &mut template);
        }
        let Some(shape) = Shape::detect(rows, &options, examples)? else {
            let problem = "no column is named like a conversation, a reply or a text; choose the reply with \
                           data.completion=COLUMN, or a plain text with data.text=COLUMN";
            return if examples.are_optional { Ok(None) } else { Err(refusal(rows, problem)) };
        };
        let is_alpaca =
            rows.has_column("instruction") && rows.has_column("input") && !rows.has_column("prompt");
        match &shape {
            Shape::Conversation(name) => options.prompt = Some(name.clone()),
            Shape::Pair { .. } if is_alpaca && options.prompt.is_none() => {
                options.prompt = Some("instruction".to_owned());
                template = template.or(Some(PromptTemplate::new("Alpaca's prompt", ALPACA_TEMPLATE)?));
            }
            _ => {}
        }
        Ok(Some(Self { shape, options, template, loss_on: examples.loss_on }))
    }

    pub fn reader(&self, rows: &mut Rows) -> Result<Reader<'_>> {
        let has_prompts = matches!(self.shape, Shape::Conversation(_) | Shape::Pair { .. });
        let layout =
            has_prompts.then(|| Layout::detect(rows, &self.options, self.template.as_ref())).transpose()?;
        let learnt = match &self.shape {
            Shape::Sampled { min_reward } => {
                format!("the sampled turns with a reward of at least {min_reward}")
            }
            Shape::Conversation(name) => format!("the conversations in `{name}`"),
            Shape::Text(name) => format!("the plain text in `{name}`"),
            Shape::Pair { reply } => {
                let reply = reply.as_ref().or(layout.as_ref().and_then(|layout| layout.answer.as_ref()));
                format!("the replies in `{}`", reply.map_or("", String::as_str))
            }
        };
        rows.remarks.add_line(format!("note: the examples of {} are {learnt}", rows.file));
        let is_parquet = Format::of(Path::new(&*rows.file)) == Some(Format::Parquet);
        Ok(Reader { plan: self, layout, is_parquet, episode: None })
    }
}

fn drop_what_does_not_fit(rows: &mut Rows, options: &mut DataOptions, template: &mut Option<PromptTemplate>) {
    let is_missing = |name: &String| !rows.has_column(name);
    let lacks_variable = |template: &mut PromptTemplate| {
        template.variables.iter().any(|name| name != "prompt" && is_missing(name))
    };
    options.prompt.take_if(|name| is_missing(name));
    options.answer.take_if(|name| is_missing(name));
    if template.take_if(lacks_variable).is_some() {
        rows.remarks.add_line(format!(
            "warning: {} lacks the columns of data.template, so its prompts are used as they are",
            rows.file
        ));
    }
}

impl Shape {
    /// What the settings name comes first, and then what TRL would take.
    fn detect(rows: &Rows, options: &DataOptions, examples: &ExampleOptions) -> Result<Option<Self>> {
        if rows.has_column("prompt_ids") && rows.has_column("completion_ids") {
            let missing =
                || rows.error("these are a run's rollouts; choose the ones to learn with sft.min_reward=1");
            return Ok(Some(Self::Sampled { min_reward: examples.min_reward.ok_or_else(missing)? }));
        }
        let holds_messages = |name: &str| {
            let first = || rows.iter().find_map(|row| cell(&row, &Some(name.to_owned())).cloned());
            rows.has_column(name) && first().is_some_and(|cell| conversation::is_conversation(&cell))
        };
        let is_whole = |name: &str| holds_messages(name) && !begins_with_reply(rows, name);
        let pair = |reply: String| {
            if is_whole(&reply) { Self::Conversation(reply) } else { Self::Pair { reply: Some(reply) } }
        };
        if examples.completion.is_some() {
            return Ok(
                find_column(rows, "completion", examples.completion.as_deref(), REPLY_NAMES)?.map(pair)
            );
        }
        if rows.has_column("prompt") && rows.has_column("completion") {
            return Ok(Some(pair("completion".to_owned())));
        }
        let named = options.prompt.as_deref().map_or(CONVERSATION_NAMES.to_vec(), |prompt| vec![prompt]);
        let is_conversation =
            |name: &&str| holds_messages(name) && (has_reply(rows, name) || options.prompt.is_none());
        let conversation = named.into_iter().find(is_conversation);
        if let Some(name) = conversation.filter(|name| has_reply(rows, name)) {
            return Ok(Some(Self::Conversation(name.to_owned())));
        }
        let text = find_column(rows, "text", examples.text.as_deref(), &[&["text"]])?;
        let is_text_meant =
            examples.text.is_some() || examples.loss_on != LossOn::Replies && options.prompt.is_none();
        if let Some(name) = text.clone().filter(|_| is_text_meant) {
            return Ok(Some(Self::Text(name)));
        }
        if let Some(reply) = find_column(rows, "completion", None, REPLY_NAMES)? {
            return Ok(Some(pair(reply)));
        }
        if Layout::answer_column(rows, options)?.is_some() {
            return Ok(Some(Self::Pair { reply: None }));
        }
        // Its rows will each be named for what they lack.
        let unanswered =
            conversation.filter(|_| !examples.are_optional).map(|name| Self::Conversation(name.to_owned()));
        Ok(unanswered.or(text.map(Self::Text)))
    }
}

fn conversations<'a>(rows: &'a Rows, name: &'a str) -> impl Iterator<Item = Vec<Message>> {
    rows.iter().filter_map(move |row| conversation::messages(column(&row, name)?).ok())
}

fn begins_with_reply(rows: &Rows, name: &str) -> bool {
    conversations(rows, name)
        .next()
        .is_some_and(|all| all.first().is_some_and(|first| first.role == "assistant"))
}

/// Whether any conversation ends with the assistant, or goes on after it.
fn has_reply(rows: &Rows, name: &str) -> bool {
    conversations(rows, name).any(|all| all.iter().any(|message| message.role == "assistant"))
}

impl Reader<'_> {
    pub fn most_options(&self) -> usize {
        self.layout.as_ref().map_or(0, |layout| layout.most_options)
    }

    pub fn read(&mut self, index: usize, columns: Columns, remark: &mut impl FnMut(Remark)) -> Result<Read> {
        let row = self.row(&columns);
        let without_layout = |prompt: &str, columns| Task {
            index,
            prompt: Prompt::Text(prompt.to_owned()),
            answer: None,
            columns,
        };
        match (&self.plan.shape, &self.layout) {
            (&Shape::Sampled { min_reward }, _) => {
                if column(&row, "reward").and_then(Value::as_f64).is_none_or(|reward| reward < min_reward) {
                    return Ok(Read::LowReward);
                }
                let turn = SampledTurn::deserialize(&row).map_err(Error::input)?;
                let episode = ["step", "episode"].map(|name| row.get(name).cloned().unwrap_or_default());
                let is_later_turn = row.get("turn").and_then(Value::as_u64) > Some(0);
                if self.episode.replace(episode.clone()) == Some(episode) && is_later_turn {
                    return Ok(Read::NextTurn(turn));
                }
                // The row is mostly ids and log-probabilities, of which a task needs none.
                let task = without_layout(&turn.context, serde_json::Map::new().into());
                Ok(Read::Example(task, Demonstration::Sampled(vec![turn])))
            }
            (Shape::Text(name), _) => match cell(&row, &Some(name.clone())) {
                Some(Value::String(text)) => {
                    Ok(Read::Example(without_layout(text, columns), Demonstration::Text(text.clone())))
                }
                Some(_) => Err(Error::input(format!("`{name}` must be text"))),
                None => Err(Error::input(format!("`{name}` is empty; fill it in, or remove the row"))),
            },
            (Shape::Conversation(name), Some(layout)) => {
                let Some(cell) = cell(&row, &Some(name.clone())) else { return Ok(Read::NoPrompt) };
                self.conversation(layout, index, columns, conversation::messages(cell)?, remark)
            }
            (Shape::Pair { reply }, Some(layout)) => self.pair(layout, index, columns, reply, remark),
            (_, None) => unreachable!("these shapes are given a layout"),
        }
    }

    fn row(&self, columns: &Columns) -> Row {
        let mut row = columns.to_map();
        row.values_mut().filter(|_| self.is_parquet).for_each(conversation::drop_nulls);
        row
    }

    /// Its task asks for the last reply.
    fn conversation(
        &self,
        layout: &Layout,
        index: usize,
        columns: Columns,
        mut messages: Vec<Message>,
        remark: &mut impl FnMut(Remark),
    ) -> Result<Read> {
        let row = self.row(&columns);
        self.check(&messages, 0, remark)?;
        let last_reply =
            messages.iter().rposition(|message| message.role == "assistant").filter(|&at| at > 0);
        let rest = messages.split_off(last_reply.unwrap_or(messages.len()));
        let prompt = Prompt::Messages([conversation::lead_in(&row, &messages), messages].concat());
        let reply = rest.first().map(|reply| reply.content.as_str());
        let task = layout.task_asking(index, columns, prompt, reply, remark)?;
        let Some(Task { prompt: Prompt::Messages(asked), .. }) = &task else { return Ok(Read::NoPrompt) };
        let conversation = Conversation {
            messages: [&asked[..], &rest].concat(),
            prompt_len: 0,
            framing: conversation::framing(&row)?,
        };
        Ok(task.map_or(Read::NoPrompt, |task| Read::Example(task, Demonstration::Conversation(conversation))))
    }

    fn pair(
        &self,
        layout: &Layout,
        index: usize,
        columns: Columns,
        reply_column: &Option<String>,
        remark: &mut impl FnMut(Remark),
    ) -> Result<Read> {
        let row = self.row(&columns);
        let Some(mut task) = layout.task(index, columns, remark)? else { return Ok(Read::NoPrompt) };
        let reply_column = if reply_column.is_some() { reply_column } else { &layout.answer };
        let empty = || {
            Error::input("the reply is empty, or a mark for a missing value; fill it in, or remove the row")
        };
        let cell = cell(&row, reply_column).ok_or_else(empty)?;
        let is_gold =
            reply_column.as_deref().zip(layout.answer.as_deref()).is_some_and(|(a, b)| same_name(a, b));
        if !is_gold && slips::has_lost_backslash(cell) {
            remark(Remark::LostBackslash);
        }
        let replies = match cell {
            _ if conversation::is_conversation(cell) => conversation::messages(cell)?,
            _ => vec![Message::new(
                "assistant",
                reply_text(cell, task.answer.as_deref().filter(|_| is_gold))?.ok_or_else(empty)?,
            )],
        };
        let last = replies.last().map_or("", |reply| &reply.content);
        task.answer = task
            .answer
            .or_else(|| Some(answer::final_answer(last).to_owned()).filter(|_| layout.answer.is_none()));

        let asked = match &task.prompt {
            Prompt::Text(text) => vec![Message::new("user", text)],
            Prompt::Messages(messages) => conversation::messages(&serde_json::json!(messages))?,
        };
        let lead_in = conversation::lead_in(&row, &asked);
        let framing = conversation::framing(&row)?;
        let is_bare = lead_in.is_empty() && framing.is_empty();
        if let Prompt::Text(prompt) = &task.prompt
            && is_bare
            && !conversation::is_conversation(cell)
        {
            let pair = Demonstration::Pair { prompt: prompt.clone(), reply: last.to_owned() };
            return Ok(Read::Example(task, pair));
        }
        let asked = [lead_in, asked].concat();
        let messages = [&asked[..], &replies].concat();
        self.check(&messages, asked.len(), remark)?;
        let conversation = Conversation { messages, prompt_len: asked.len(), framing };
        Ok(Read::Example(
            Task { prompt: Prompt::Messages(asked), ..task },
            Demonstration::Conversation(conversation),
        ))
    }

    /// Where every token is learnt, any conversation that the template takes will do.
    fn check(&self, messages: &[Message], prompt_len: usize, remark: &mut impl FnMut(Remark)) -> Result<()> {
        if self.plan.loss_on != LossOn::Replies {
            return Ok(());
        }
        conversation::check_replies(&messages[prompt_len..])?;
        conversation::check_order(messages, remark)
    }
}

/// `gold` is what the layout made of the same cell, such as the letter of an option. `None` for a missing value.
fn reply_text(cell: &Value, gold: Option<&str>) -> Result<Option<String>> {
    let text = match (cell, gold) {
        (Value::String(text), Some(_)) if answer::final_answer(text) != text.trim() => text.clone(),
        (Value::Array(items), _) if items.iter().any(Value::is_object) => cell.to_string(),
        (_, Some(gold)) => gold.to_owned(),
        (Value::String(text), None) => text.clone(),
        (other, None) => answer::text(other, false)?,
    };
    Ok(Some(text).filter(|text| !answer::is_missing(text.trim())))
}
