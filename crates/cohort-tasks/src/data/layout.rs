//! How a file lays out its tasks, and the task that a row makes.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::choices::{self, OptionColumns, Options};
use super::names::{ANSWER_NAMES, CHOICE_ANSWER_NAMES, PROMPT_NAMES, find_column, refusal};
use super::notation::{Notation, Survey};
use super::remarks::Remark;
use super::rows::{Row, Rows, is_blank};
use super::{Checked, Columns, DataOptions, Reading, answer, literal, slips};
use crate::episode::{Prompt, Task, column, same_name, with_plain_names};
use crate::error::{Error, Result, listing};
use crate::text::PromptTemplate;

/// Columns that data sets expect the model to read along with the question.
const CONTEXT_NAMES: [&str; 8] =
    ["context", "passage", "article", "story", "body", "input", "system", "system_prompt"];

pub(super) struct Layout<'a> {
    settings: &'a DataOptions,
    template: Option<&'a PromptTemplate>,
    /// `None` when the template has no use for it.
    prompt: Option<String>,
    pub answer: Option<String>,
    options: Option<OptionColumns>,
    /// How the answers name an option, if they are to become letters.
    notation: Option<Notation>,
    decimal_commas: bool,
    /// The most options that any row lists.
    pub most_options: usize,
}

impl<'a> Layout<'a> {
    pub fn detect(
        rows: &mut Rows,
        settings: &'a DataOptions,
        template: Option<&'a PromptTemplate>,
    ) -> Result<Self> {
        let reads_prompt = template.is_none_or(PromptTemplate::uses_prompt);
        let prompt = match reads_prompt {
            true => find_column(rows, "prompt", settings.prompt.as_deref(), PROMPT_NAMES)?,
            false => None,
        };
        if reads_prompt && prompt.is_none() && !settings.prompt_is_optional {
            return Err(refusal(
                rows,
                "no column is named like a prompt; choose one with data.prompt=COLUMN",
            ));
        }
        let mut layout = Self {
            settings,
            template,
            prompt,
            answer: find_column(rows, "answer", settings.answer.as_deref(), ANSWER_NAMES)?,
            options: None,
            notation: None,
            decimal_commas: rows.decimal_commas,
            most_options: 0,
        };
        if settings.reading > Reading::First {
            layout.detect_options(rows)?;
            layout.remark_on_python_text(rows);
            layout.remark_on_unread_context(rows);
        }
        Ok(layout)
    }

    /// The gold answer's column under any name that it may have.
    pub fn answer_column(rows: &Rows, settings: &DataOptions) -> Result<Option<String>> {
        let usual = find_column(rows, "answer", settings.answer.as_deref(), ANSWER_NAMES)?;
        let has_options = OptionColumns::find(rows, settings.checked == Checked::AsLetters, false).is_some();
        if usual.is_none() && has_options {
            find_column(rows, "answer", None, CHOICE_ANSWER_NAMES)
        } else {
            Ok(usual)
        }
    }

    fn detect_options(&mut self, rows: &mut Rows) -> Result<()> {
        let wants_letters = self.settings.checked == Checked::AsLetters;
        self.options = OptionColumns::find(rows, wants_letters, self.template.is_some());
        if self.answer.is_none() && (wants_letters || self.options.is_some()) {
            self.answer = find_column(rows, "answer", None, CHOICE_ANSWER_NAMES)?;
        }
        let Some(columns) = &self.options else { return Ok(()) };
        let has_numbers =
            rows.iter().next().is_some_and(|row| cell(&row, &self.answer).is_some_and(Value::is_number));
        let is_numbered_from_1 = matches!(columns, OptionColumns::OneEach { is_numbered_from_1: true, .. });
        let mut survey = Survey::new(wants_letters && has_numbers, is_numbered_from_1);
        for row in rows.iter() {
            let Some(Options::Listed(choices)) = columns.options(&row) else { continue };
            self.most_options = self.most_options.max(choices.len());
            if let Ok(Some(gold)) = self.gold(&row, &mut drop) {
                survey.add(&gold, &choices);
            }
        }
        let (notation, doubt) =
            self.settings.notation.map_or_else(|| survey.verdict(), |given| (given, None));
        let is_lettered = match self.settings.checked {
            Checked::AsLetters => true,
            // A reply can give an option's text, but cannot know its position's number.
            Checked::AsValues => notation.is_index() && self.adds_options(),
            Checked::Not => false,
        };
        self.notation = (is_lettered || self.settings.notation.is_some()).then_some(notation);
        if let Some(doubt) = doubt.filter(|_| self.settings.checked != Checked::Not) {
            rows.remarks.add_line(format!("warning: in {}, {doubt}", rows.file));
        }
        Ok(())
    }

    /// Other columns stay text, since a reward may be written to parse them.
    fn remark_on_python_text(&self, rows: &mut Rows) {
        let mut parsed = self.options.as_ref().map_or(Vec::new(), OptionColumns::names);
        parsed.extend(self.prompt.as_deref().into_iter().chain(self.answer.as_deref()));
        parsed.retain(|name| !self.template_names(name));
        let unparsed =
            rows.python_columns.iter().filter(|name| !parsed.iter().any(|other| same_name(name, other)));
        let names = listing(unparsed);
        if !names.is_empty() {
            rows.remarks.add_line(format!(
                "note: in {}, {names} holds lists or maps as Python prints them. Rewards and templates get them \
                 as text; to keep their structure, save the data as JSON Lines or Parquet",
                rows.file
            ));
        }
    }

    /// A template, an environment or an agent decides for itself what the model reads.
    fn remark_on_unread_context(&self, rows: &mut Rows) {
        if self.template.is_some() || self.settings.prompt_is_optional {
            return;
        }
        let Some(row) = rows.iter().next() else { return };
        let Some(Ok(prompt)) = cell(&row, &self.prompt).map(Prompt::from_json) else { return };
        let prompt = whole_text(&prompt);
        let is_unread = |name: &&str| {
            column(&row, name).and_then(Value::as_str).is_some_and(|text| !prompt.contains(text.trim()))
        };
        // An example has its system message from such a column.
        let is_context = |name: &&str| self.settings.examples.is_none() || !name.starts_with("system");
        for name in CONTEXT_NAMES.into_iter().filter(is_context).filter(is_unread) {
            rows.remarks.add_line(format!(
                "warning: in {}, the model does not read the column `{name}`; if it should, set \
                 data.template='{{{{ {name} }}}} {{{{ prompt }}}}'",
                rows.file
            ));
        }
    }

    fn remark_on_slips(&self, row: &Row, remark: &mut impl FnMut(Remark)) {
        let answer = cell(row, &self.answer);
        if cell(row, &self.prompt).into_iter().chain(answer).any(slips::has_lost_backslash) {
            remark(Remark::LostBackslash);
        }
        match answer.filter(|_| self.settings.checked == Checked::AsValues) {
            Some(Value::String(text)) if slips::is_printed_value(text) => remark(Remark::PrintedAnswer),
            Some(Value::Array(items)) if items.len() > 1 => remark(Remark::SeveralAnswers),
            _ => {}
        }
    }

    fn template_names(&self, column: &str) -> bool {
        let mut variables = self.template.iter().flat_map(|template| &template.variables);
        variables.any(|variable| variable != "prompt" && same_name(variable, column))
    }

    /// A template that names the options shows them in its own way.
    fn adds_options(&self) -> bool {
        let mut names = self.options.iter().flat_map(OptionColumns::names);
        self.template.is_none_or(PromptTemplate::uses_prompt) && !names.any(|name| self.template_names(name))
    }

    /// `None` for a row whose prompt is empty.
    pub fn task(
        &self,
        index: usize,
        columns: Columns,
        remark: &mut impl FnMut(Remark),
    ) -> Result<Option<Task>> {
        let row = columns.to_map();
        self.remark_on_slips(&row, remark);
        let gold = self.gold(&row, remark)?;
        let mut prompt = match cell(&row, &self.prompt) {
            Some(Value::Number(number)) => Prompt::Text(number.to_string()),
            // The line of sums under a spreadsheet.
            Some(Value::String(text)) if same_name(text, "total") => return Ok(None),
            Some(Value::String(text)) if self.is_corrected() && spells_messages(text) => {
                let messages = literal::parse(text).ok_or_else(|| {
                    Error::input("the prompt begins as a list of chat messages, but is cut short or damaged")
                })?;
                remark(Remark::MessagesInText);
                Prompt::from_json(&messages)?
            }
            Some(value) => Prompt::from_json(value)?,
            None if self.prompt.is_some() && !self.settings.prompt_is_optional => return Ok(None),
            None => Prompt::Text(String::new()),
        };
        // A whole conversation ends with the reply that the model is meant to find.
        let reply = match &mut prompt {
            Prompt::Messages(messages)
                if self.prompt.as_deref().is_some_and(|name| same_name(name, "messages")) =>
            {
                messages.pop_if(|last| last.role == "assistant")
            }
            _ => None,
        };
        let answer = gold.or_else(|| reply.map(|reply| answer::final_answer(&reply.content).to_owned()));
        self.finish(Task { index, prompt, answer, columns }, &row, remark)
    }

    /// The same, for a `prompt` and its `reply` that have been read from the row already.
    pub fn task_asking(
        &self,
        index: usize,
        columns: Columns,
        prompt: Prompt,
        reply: Option<&str>,
        remark: &mut impl FnMut(Remark),
    ) -> Result<Option<Task>> {
        let row = columns.to_map();
        self.remark_on_slips(&row, remark);
        let answer =
            self.gold(&row, remark)?.or_else(|| reply.map(|reply| answer::final_answer(reply).to_owned()));
        self.finish(Task { index, prompt, answer, columns }, &row, remark)
    }

    /// Adds the options and the template to the prompt, and makes a letter of an answer that names an option.
    fn finish(&self, task: Task, row: &Row, remark: &mut impl FnMut(Remark)) -> Result<Option<Task>> {
        let Task { index, mut prompt, answer, columns } = task;
        let options = self.options.as_ref().and_then(|columns| columns.options(row));
        let shown = self.options_to_add(row, options.as_ref(), &prompt, remark);
        let Some(question) = question(&mut prompt) else { return Ok(None) };
        question.push_str(&shown);
        if let Some(template) = self.template {
            let mut values = with_plain_names(&columns);
            values.insert("prompt".to_owned(), question.as_str().into());
            *question = template.render(&values)?;
        }
        let is_empty = question.trim().is_empty();
        // A tool may well return nothing.
        let is_tools_result = self.settings.examples.is_some()
            && matches!(&prompt, Prompt::Messages(all) if all.last().is_some_and(|last| last.role == "tool"));
        if is_empty && !self.settings.prompt_is_optional && !is_tools_result {
            return Ok(None);
        }
        if self.is_corrected() && self.settings.checked == Checked::AsLetters && !mentions_letters(&prompt) {
            remark(Remark::OptionsMissing);
        }
        let answer = match (answer, options) {
            (Some(gold), Some(Options::Listed(choices))) => Some(self.lettered(gold, &choices, remark)?),
            (answer, _) => answer,
        };
        let answer = answer.filter(|answer| !answer::is_missing(answer));
        let is_ambiguous = |answer: &String| answer::is_ambiguous(answer, self.decimal_commas);
        if self.settings.checked == Checked::AsValues && answer.as_ref().is_some_and(is_ambiguous) {
            remark(Remark::AmbiguousNumber);
        }
        Ok(Some(Task { index, prompt, answer, columns }))
    }

    fn is_corrected(&self) -> bool {
        self.settings.reading > Reading::First
    }

    fn gold(&self, row: &Row, remark: &mut impl FnMut(Remark)) -> Result<Option<String>> {
        let Some(value) = cell(row, &self.answer) else { return Ok(None) };
        let item = answer::unwrapped(value).filter(|_| self.is_corrected());
        if item.is_some() {
            remark(Remark::AnswerUnwrapped);
        }
        answer::text(item.as_ref().unwrap_or(value), self.decimal_commas).map(Some)
    }

    fn options_to_add(
        &self,
        row: &Row,
        options: Option<&Options>,
        prompt: &Prompt,
        remark: &mut impl FnMut(Remark),
    ) -> String {
        let at_first = choices::shown_by_first_reading(row, self.template.is_some());
        if !self.is_corrected() {
            return at_first;
        }
        let is_needed = |options: &&Options| self.adds_options() && !options.are_in(&whole_text(prompt));
        // An environment writes the prompts of rows that have none.
        let is_asked = !prompt.is_empty() || !at_first.is_empty();
        let shown = options.filter(is_needed).filter(|_| is_asked).map_or_else(String::new, Options::shown);
        if shown != at_first && self.template.is_none_or(PromptTemplate::uses_prompt) {
            remark(if at_first.is_empty() { Remark::OptionsAdded } else { Remark::OptionsTidied });
        }
        shown
    }

    /// A gold that names no option is left for the check to take or refuse.
    fn lettered(
        &self,
        gold: String,
        choices: &[choices::Choice],
        remark: &mut impl FnMut(Remark),
    ) -> Result<String> {
        let Some(notation) = self.notation else { return Ok(gold) };
        let position =
            [notation, Notation::Label, Notation::Text].iter().find_map(|n| n.position(&gold, choices));
        match position.map(choices::letter) {
            Some(letter) if letter != gold => {
                remark(Remark::AnswerLettered);
                Ok(letter.to_owned())
            }
            None if matches!(gold.as_bytes(), [b'A'..=b'Z']) => Err(Error::input(format!(
                "the answer is {gold}, but there are only {} options",
                choices.len()
            ))),
            _ => Ok(gold),
        }
    }
}

pub(super) fn cell<'a>(row: &'a Row, name: &Option<String>) -> Option<&'a Value> {
    column(row, name.as_deref()?).filter(|value| !is_blank(value))
}

fn spells_messages(text: &str) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^\s*(array\()?\[\s*\{\s*['"](role|content)['"]\s*:"#).expect("a valid pattern")
    });
    START.is_match(text)
}

fn mentions_letters(prompt: &Prompt) -> bool {
    static LETTERS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?is-u:\ba\b)(?s:.*)(?is-u:\bb\b)").expect("a valid pattern"));
    prompt.is_empty() || LETTERS.is_match(&whole_text(prompt))
}

fn whole_text(prompt: &Prompt) -> String {
    match prompt {
        Prompt::Text(text) => text.clone(),
        Prompt::Messages(messages) => messages.iter().flat_map(|message| [&message.content, "\n"]).collect(),
    }
}

/// The text of a prompt, or of its last message.
fn question(prompt: &mut Prompt) -> Option<&mut String> {
    match prompt {
        Prompt::Text(text) => Some(text),
        Prompt::Messages(messages) => messages.last_mut().map(|message| &mut message.content),
    }
}
