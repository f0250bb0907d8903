//! The data model. A task is attempted by a group of episodes, and an episode is a list of turns.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::data::Columns;
use crate::error::{Error, Result, excerpt};
use crate::rewards::Logs;

/// One row of a data set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    /// The row's position in the data set. Skipped rows keep their number, so no setting changes it.
    pub index: usize,
    pub prompt: Prompt,
    /// The final answer, without the working that may precede it in its column.
    pub answer: Option<String>,
    /// The whole row as it was read.
    pub columns: Columns,
}

impl Task {
    /// The value of a column; `a.b` names a field of a nested one.
    pub fn column(&self, name: &str) -> Option<&Value> {
        column(self.columns.as_map(), name)
    }

    /// What an environment or an agent is told: the row, with the `prompt` that Cohort made of it, and its
    /// `answer` if no column has that name.
    pub(crate) fn briefing(&self) -> Map<String, Value> {
        let mut row = with_plain_names(&self.columns);
        if !self.prompt.is_empty() {
            row.insert("prompt".to_owned(), serde_json::json!(self.prompt));
        }
        if let Some(answer) = &self.answer {
            row.entry("answer").or_insert_with(|| answer.as_str().into());
        }
        row
    }
}

/// The row, with each column also under its plain name, so that code can call `Final Answer` `final_answer`.
pub(crate) fn with_plain_names(row: &Columns) -> Map<String, Value> {
    let mut named = row.to_map();
    for (name, value) in named.clone() {
        named.entry(identifier(&name)).or_insert(value);
    }
    named
}

/// Finds a column by its name as written, or else whatever its letter case.
pub(crate) fn column<'a>(row: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    let field = |name: &str| {
        row.get(name).or_else(|| row.iter().find(|(key, _)| same_name(key, name)).map(|(_, value)| value))
    };
    field(name).or_else(|| {
        let (outer, inner) = name.split_once('.')?;
        column(field(outer)?.as_object()?, inner)
    })
}

/// Whether two column names differ only as headers typed by people do.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    plain_name(a).eq(plain_name(b))
}

/// A name that Jinja and Python take: `Difficulty (1-5)` gives `difficulty_1_5`.
fn identifier(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty());
    Vec::from_iter(words).join("_").to_lowercase()
}

fn plain_name(name: &str) -> impl Iterator<Item = char> {
    let joined = name.trim().chars().map(|c| if c == '-' || c.is_whitespace() { '_' } else { c });
    joined.flat_map(char::to_lowercase)
}

/// What the model is asked, before the system prompt and the chat template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Messages(Vec<Message>),
}

impl Prompt {
    /// Only the tasks of environments and agents may ask nothing.
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Text(text) if text.is_empty())
    }

    /// Reads text, or a list of `{"role": ..., "content": ...}` objects.
    pub fn from_json(value: &Value) -> Result<Self> {
        match value {
            Value::String(text) => Ok(Self::Text(text.clone())),
            Value::Array(items) if !items.is_empty() => {
                items.iter().map(Message::from_json).collect::<Result<_>>().map(Self::Messages)
            }
            other => Err(Error::input(format!(
                "a prompt is text or a list of chat messages, not {}",
                excerpt(&other.to_string())
            ))),
        }
    }
}

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Fields that only the chat template reads, such as `tool_calls`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.to_owned(), content: content.into(), extra: Map::new() }
    }

    pub(crate) fn from_json(value: &Value) -> Result<Self> {
        let malformed = || {
            Error::input(format!(
                "a chat message needs a `role` and text as its `content`, unlike {}",
                excerpt(&value.to_string())
            ))
        };
        let mut extra = value.as_object().ok_or_else(malformed)?.clone();
        // Parquet gives every message the fields of all the others, as nulls.
        extra.retain(|_, field| !field.is_null());
        let Some(Value::String(role)) = extra.shift_remove("role") else { return Err(malformed()) };
        let content = match extra.shift_remove("content") {
            Some(Value::String(text)) => text,
            Some(Value::Number(number)) => number.to_string(),
            Some(Value::Array(parts)) => {
                parts.iter().map(|part| part["text"].as_str()).collect::<Option<_>>().ok_or_else(malformed)?
            }
            None if extra.contains_key("tool_calls") => String::new(),
            _ => return Err(malformed()),
        };
        Ok(Self { role, content, extra })
    }

    /// Whether it is marked, as OpenAI's training files do, as a reply that is not to be learnt.
    pub(crate) fn is_unwanted(&self) -> bool {
        self.extra.get("weight").and_then(Value::as_f64) == Some(0.0)
    }

    /// From the form of OpenAI's API to the one that chat templates expect.
    pub(crate) fn from_api(value: &Value) -> Result<Self> {
        let mut message = Self::from_json(value)?;
        match message.role.as_str() {
            "developer" => message.role = "system".to_owned(),
            "system" | "user" | "assistant" | "tool" => {}
            other => {
                return Err(Error::input(format!(
                    "a message cannot have the role `{}`; use system, user, assistant or tool",
                    excerpt(other)
                )));
            }
        }
        // Some templates take the mere key for a call.
        message.extra.retain(|name, calls| {
            name != "tool_calls" || calls.as_array().is_some_and(|calls| !calls.is_empty())
        });
        // The API has a call's arguments as JSON in a string, and templates have them as an object.
        for call in message.extra.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(arguments) = call.pointer_mut("/function/arguments")
                && let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str)
            {
                *arguments = parsed;
            }
        }
        Ok(message)
    }
}

/// The part that the model plays in a turn. Single-turn work has only the default one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Role(pub String);

impl Default for Role {
    fn default() -> Self {
        Self("policy".to_owned())
    }
}

/// Why a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    /// The model wrote an end token, or a caller's stop string, with the last of the turn's ids.
    Stop,
    /// The token limit cut it short.
    Length,
}

/// One reply, with exactly the context that it was sampled from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    pub role: Role,
    pub prompt_ids: Vec<u32>,
    /// The ids as sampled. Training never tokenises `text` again.
    pub completion_ids: Vec<u32>,
    /// The sampler's log-probability of each of `completion_ids`.
    pub logprobs: Vec<f32>,
    /// How many steps the weights had taken when they drew its first token. 0 unless rollouts outlast their step.
    #[serde(default)]
    pub version: usize,
    pub text: String,
    /// The end of the prompt from `<think>` on, if that left a think block open. `text` goes on from it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub opening: String,
    pub finish: Finish,
    pub feedback: Feedback,
}

impl Turn {
    /// The reply, which reads the same whether the prompt or the model opened its think block.
    pub(crate) fn whole_text(&self) -> String {
        format!("{}{}", self.opening, self.text)
    }
}

/// What an environment made of a turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Feedback {
    /// Equal for turns that were taken in the same state.
    pub state: u64,
    pub reward: f64,
    pub invalid: bool,
}

/// What an environment or an agent made of a whole episode.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// Either one for all turns, or one for each role.
    pub reward: Option<f64>,
    pub role_rewards: BTreeMap<Role, f64>,
    pub success: Option<bool>,
    /// Figures that are reported beside the rewards, and add nothing to them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<String, f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_use: Option<ToolUse>,
}

/// An episode with tools, as a conversation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolUse {
    /// With what the environment added.
    pub prompt: Vec<Message>,
    /// The model's and the tools', after the prompt.
    pub messages: Vec<Message>,
    /// Its public attributes at the end.
    pub environment: Option<Map<String, Value>>,
    /// Those that were answered, failures included.
    pub calls: usize,
    pub failures: usize,
}

impl Ending {
    pub fn reward_of(&self, role: &Role) -> Option<f64> {
        self.reward.or(self.role_rewards.get(role).copied())
    }

    /// The reward of the episode as a whole: with one for each role, their mean.
    pub fn overall(&self) -> Option<f64> {
        let sum = self.role_rewards.values().copied().reduce(|sum, reward| sum + reward);
        self.reward.or(sum.map(|sum| sum / self.role_rewards.len() as f64))
    }
}

/// An attempt that came to no end. It is never scored or trained on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub sample: usize,
    pub cause: String,
}

/// One attempt at a task. Rewards judge its last turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Episode {
    /// Which of its group's attempts this is, whatever order they finished in.
    pub sample: usize,
    pub turns: Vec<Turn>,
    pub ending: Ending,
    /// Empty until the rewards have run.
    pub score: Score,
}

impl Episode {
    /// An episode that is not scored yet.
    pub fn new(sample: usize, turns: Vec<Turn>) -> Self {
        Self { sample, turns, ending: Ending::default(), score: Score::default() }
    }

    /// The text and ids that rewards judge.
    pub(crate) fn completion(&self) -> (&str, &[u32]) {
        self.turns.last().map_or(("", &[]), |turn| (&turn.text, &turn.completion_ids))
    }

    /// All that follows the first prompt, where each turn goes on from the one before.
    pub(crate) fn ids_after_prompt(&self) -> Vec<u32> {
        let Some((first, last)) = self.turns.first().zip(self.turns.last()) else { return Vec::new() };
        last.prompt_ids.iter().skip(first.prompt_ids.len()).chain(&last.completion_ids).copied().collect()
    }
}

/// The attempts at one task, whose rewards are compared with each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub task: Task,
    pub episodes: Vec<Episode>,
    pub failures: Vec<Failure>,
}

impl Group {
    pub fn new(task: Task, episodes: Vec<Episode>) -> Self {
        Self { task, episodes, failures: Vec::new() }
    }

    /// Files an attempt by its sample number. Returns how many there are now.
    pub fn add(&mut self, attempt: std::result::Result<Episode, Failure>) -> usize {
        match attempt {
            Ok(episode) => self.episodes.push(episode),
            Err(failure) => self.failures.push(failure),
        }
        self.episodes.sort_by_key(|episode| episode.sample);
        self.failures.sort_by_key(|failure| failure.sample);
        self.episodes.len() + self.failures.len()
    }
}

/// What the rewards made of an episode.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Score {
    /// The weighted sum, which the algorithm works out. `None` when any reward failed or none had an opinion.
    pub total: Option<f64>,
    /// One for each reward, in the order they were given.
    pub parts: Vec<Part>,
}

impl Score {
    /// Whether a reward failed on this episode, as opposed to having no opinion.
    pub fn failed(&self) -> bool {
        self.parts.iter().any(|part| part.outcome == Outcome::Failed)
    }
}

/// What one reward made of an episode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub outcome: Outcome,
    /// Set by answer checks only.
    pub correct: Option<bool>,
    /// The final answer that an answer check found in the completion.
    pub extracted: Option<String>,
    #[serde(default, skip_serializing_if = "Logs::is_empty")]
    pub logs: Logs,
}

impl From<Outcome> for Part {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, correct: None, extracted: None, logs: Logs::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Finite, and not yet weighted.
    Value(f64),
    /// The reward does not apply to this episode.
    NoOpinion,
    /// The reward raised, hung, or returned something other than a finite number.
    Failed,
}

impl Outcome {
    pub fn value(self) -> Option<f64> {
        match self {
            Self::Value(value) => Some(value),
            Self::NoOpinion | Self::Failed => None,
        }
    }
}
