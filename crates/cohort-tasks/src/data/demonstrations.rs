//! The demonstration that a row makes, given its file's [`Shape`].
//!
//! A row's prompt is made by the [`Layout`] that RL would use, so that both train on the same one.

use serde::Deserialize;
use serde_json::Value;

use super::layout::{Layout, cell};
use super::remarks::Remark;
use super::rows::{Row, Rows};
use super::shape::{ExampleOptions, Shape};
use super::{Columns, DataOptions, answer, conversation, slips};
use crate::episode::{Message, Prompt, Task, column, same_name};
use crate::error::{Error, Result};
use crate::example::{Conversation, Demonstration, LossOn, SampledTurn};
use crate::text::{PromptTemplate, dumps};

const THINKING_NAMES: [&str; 5] = ["reasoning_content", "reasoning", "thinking", "rationale", "complex_cot"];
const ALPACA_TEMPLATE: &str = "{{ prompt }}{% if input %}\n\n{{ input }}{% endif %}";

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
    /// Its reply is marked as a bad one.
    Unwanted,
}

pub(super) struct Reader<'a> {
    plan: &'a Plan,
    /// `None` for shapes that have no prompt to make.
    layout: Option<Layout<'a>>,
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
            return if examples.are_optional { Ok(None) } else { Err(Shape::missing(rows)) };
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
        if matches!(shape, Shape::Pair { .. }) {
            remark_on_unread_columns(rows, &options, template.as_ref(), is_alpaca);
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
            Shape::Pair { reply } => format!("the replies in `{reply}`"),
        };
        rows.remarks.add_line(format!("note: the examples of {} are {learnt}", rows.file));
        Ok(Reader { plan: self, layout, episode: None })
    }
}

/// What a row holds beside its prompt and its reply, that the user would expect the model to see.
fn remark_on_unread_columns(
    rows: &mut Rows,
    options: &DataOptions,
    template: Option<&PromptTemplate>,
    is_alpaca: bool,
) {
    let is_read = |name: &str| {
        let variables = template.iter().flat_map(|template| &template.variables);
        variables.chain(&options.prompt).any(|read| same_name(read, name))
    };
    let file = &rows.file;
    let input = (is_alpaca && !is_read("input")).then(|| {
        format!("warning: in {file}, the model does not read the column `input`; add {{{{ input }}}} to data.template")
    });
    let thinking = THINKING_NAMES.into_iter().find(|name| rows.has_column(name) && !is_read(name)).map(|name| {
        format!("warning: in {file}, the column `{name}` is not learnt; to teach it, put it into the reply in <think> tags")
    });
    input.into_iter().chain(thinking).for_each(|line| rows.remarks.add_line(line));
}

fn is_false(cell: &Value) -> bool {
    *cell == false || cell.as_str().is_some_and(|text| text.eq_ignore_ascii_case("false"))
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

impl Reader<'_> {
    pub fn most_options(&self) -> usize {
        self.layout.as_ref().map_or(0, |layout| layout.most_options)
    }

    pub fn read(&mut self, index: usize, columns: Columns, remark: &mut impl FnMut(Remark)) -> Result<Read> {
        let row = columns.to_map();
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
                self.conversation(layout, index, columns, &row, conversation::messages(cell)?, remark)
            }
            (Shape::Pair { reply }, Some(layout)) => self.pair(layout, index, columns, &row, reply, remark),
            (_, None) => unreachable!("these shapes are given a layout"),
        }
    }

    /// Its task asks for the last reply.
    fn conversation(
        &self,
        layout: &Layout,
        index: usize,
        columns: Columns,
        row: &Row,
        mut messages: Vec<Message>,
        remark: &mut impl FnMut(Remark),
    ) -> Result<Read> {
        let framing = conversation::framing(row, &mut messages)?;
        self.check(&messages, 0, remark)?;
        let last_reply =
            messages.iter().rposition(|message| message.role == "assistant").filter(|&at| at > 0);
        let rest = messages.split_off(last_reply.unwrap_or(messages.len()));
        let prompt = Prompt::Messages([conversation::lead_in(row, &messages)?, messages].concat());
        let reply = rest.first().map(|reply| reply.content.as_str());
        let task = layout.task_asking(index, columns, prompt, reply, remark)?;
        let Some(Task { prompt: Prompt::Messages(asked), .. }) = &task else { return Ok(Read::NoPrompt) };
        let conversation = Conversation { messages: [&asked[..], &rest].concat(), prompt_len: 0, framing };
        Ok(task.map_or(Read::NoPrompt, |task| Read::Example(task, Demonstration::Conversation(conversation))))
    }

    fn pair(
        &self,
        layout: &Layout,
        index: usize,
        columns: Columns,
        row: &Row,
        reply_column: &str,
        remark: &mut impl FnMut(Remark),
    ) -> Result<Read> {
        let Some(mut task) = layout.task(index, columns, remark)? else { return Ok(Read::NoPrompt) };
        let empty = || {
            Error::input("the reply is empty, or a mark for a missing value; fill it in, or remove the row")
        };
        let cell = cell(row, &Some(reply_column.to_owned())).ok_or_else(empty)?;
        // As in the data of KTO.
        if !same_name(reply_column, "label") && column(row, "label").is_some_and(is_false) {
            return Ok(Read::Unwanted);
        }
        if row.get("finish").is_some_and(|finish| finish == "length") {
            remark(Remark::UnfinishedReply);
        }
        let is_gold = layout.answer.as_deref().is_some_and(|answer| same_name(answer, reply_column));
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

        let mut asked = match &task.prompt {
            Prompt::Text(text) => vec![Message::new("user", text)],
            Prompt::Messages(messages) => conversation::messages(&serde_json::json!(messages))?,
        };
        let lead_in = conversation::lead_in(row, &asked)?;
        let framing = conversation::framing(row, &mut asked)?;
        if let Prompt::Text(prompt) = task.prompt.clone()
            && lead_in.iter().all(|message| message.role == "system")
            && framing.is_empty()
            && !conversation::is_conversation(cell)
        {
            let system = lead_in.first().map(|system| system.content.clone());
            task.prompt =
                if system.is_some() { Prompt::Messages([lead_in, asked].concat()) } else { task.prompt };
            return Ok(Read::Example(task, Demonstration::Pair { system, prompt, reply: last.to_owned() }));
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
            if messages[prompt_len..].iter().any(Message::is_unwanted) {
                remark(Remark::UnwantedLearnt);
            }
            return Ok(());
        }
        conversation::check_replies(&messages[prompt_len..])?;
        conversation::check_order(messages, remark)
    }
}

/// `gold` is what the layout made of the same cell, such as the letter of an option. `None` for a missing value.
fn reply_text(cell: &Value, gold: Option<&str>) -> Result<Option<String>> {
    let is_plain_list = |items: &[Value]| !items.iter().any(Value::is_object);
    Ok(Some(match (cell, gold) {
        // Unlike a spreadsheet's errors, it may well be what a model should say.
        (Value::String(text), None) if answer::is_missing(text.trim()) && text != "N/A" => return Ok(None),
        // The cell is a bare answer, which the layout has made something else of.
        (Value::String(text), Some(gold))
            if answer::final_answer(text) == text.trim() && text.trim() != gold =>
        {
            gold.to_owned()
        }
        (Value::String(text), _) => text.clone(),
        (Value::Array(items), Some(gold)) if is_plain_list(items) => gold.to_owned(),
        (Value::Array(_) | Value::Object(_), _) => dumps(cell),
        (_, Some(gold)) => gold.to_owned(),
        (scalar, None) => answer::text(scalar, false)?,
    }))
}
