//! Jinja in front of a saved model's chat template, which gives it the system prompt and the options of its run.
//!
//! The template is the one place that every program reads when it makes a prompt. Each statement yields to what the
//! caller gives.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::jinja;

const FIRST_LINE: &str =
    "{#- Cohort trained the model with these defaults. What the caller gives comes first. #}\n";
const LAST_LINE: &str = "{#- End of Cohort's defaults. #}\n";
/// The variable that the statement of the system prompt sets.
pub(super) const MESSAGES: &str = "messages";
/// The two settings that a preamble can hold.
pub const SYSTEM_PROMPT: &str = "system_prompt";
pub const TEMPLATE_OPTIONS: &str = "chat_template_kwargs";

/// One statement a line, each of which sets one variable. Checkpoints store it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Preamble(Vec<String>);

impl Preamble {
    /// The preamble of a template, which may be empty, and the rest.
    pub(super) fn split(source: &str) -> (Self, &str) {
        match source.strip_prefix(FIRST_LINE).and_then(|rest| rest.split_once(&format!("\n{LAST_LINE}"))) {
            Some((statements, rest)) => (Self(statements.split('\n').map(str::to_owned).collect()), rest),
            None => (Self::default(), source),
        }
    }

    pub(super) fn before(&self, template: &str) -> String {
        if self.0.is_empty() {
            return template.to_owned();
        }
        format!("{FIRST_LINE}{}\n{LAST_LINE}{template}", self.0.join("\n"))
    }

    /// The keys of the settings that it holds.
    pub(super) fn settings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|statement| setting_of(statement))
    }

    /// Without the settings that these `keys` name, by themselves or by their section.
    pub fn without(mut self, keys: &[String]) -> Self {
        let is_named = |setting: String| {
            keys.iter().any(|key| setting == *key || setting.starts_with(&format!("{key}.")))
        };
        self.0.retain(|statement| !setting_of(statement).is_some_and(is_named));
        self
    }

    pub(super) fn set_system_prompt(&mut self, text: &str) -> Result<(), minijinja::Error> {
        let lacks_one = "not (messages | selectattr('role', 'equalto', 'system') | list)";
        self.set(
            MESSAGES,
            lacks_one,
            &format!("[{{'role': 'system', 'content': {}}}] + messages", quoted(text)),
        )
    }

    /// `name` must be that of a variable.
    pub(super) fn set_option(&mut self, name: &str, value: &Value) -> Result<(), minijinja::Error> {
        self.set(name, &format!("{name} is not defined or {name} is none"), &literal(value))
    }

    /// Fails if the statement is beyond the limits of a template, so that Cohort could not read it back.
    fn set(&mut self, name: &str, condition: &str, expression: &str) -> Result<(), minijinja::Error> {
        self.0.retain(|statement| variable_of(statement) != Some(name));
        let statement = format!("{{%- if {condition} %}}{{%- set {name} = {expression} %}}{{%- endif %}}");
        jinja::add_template(&mut jinja::environment(), name, statement.clone())?;
        self.0.push(statement);
        Ok(())
    }
}

fn variable_of(statement: &str) -> Option<&str> {
    statement.split_once("{%- set ")?.1.split(' ').next()
}

fn setting_of(statement: &str) -> Option<String> {
    Some(match variable_of(statement)? {
        MESSAGES => SYSTEM_PROMPT.to_owned(),
        name => format!("{TEMPLATE_OPTIONS}.{name}"),
    })
}

fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".to_owned(),
        Value::Bool(truth) => truth.to_string(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => quoted(text),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(literal)).join(", ")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, item)| format!("{}: {}", quoted(key), literal(item)));
            format!("{{ {} }}", Vec::from_iter(fields).join(", "))
        }
    }
}

/// With only those escapes that llama.cpp's Jinja knows too. It has no `\u`.
fn quoted(text: &str) -> String {
    format!(
        "\"{}\"",
        text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r")
    )
}
