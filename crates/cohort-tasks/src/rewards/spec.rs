//! The `reward` setting: which reward, its options, its weight and its name.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::builtin::{self, Builtin};
use crate::child::{Program, PythonName, command_words};
use crate::episode::Task;
use crate::error::{Error, Result, excerpt, listing, suggestion};

/// One entry of the `reward` setting.
#[derive(Clone, Debug)]
pub struct RewardSpec {
    pub(super) name: String,
    weight: f64,
    pub(super) scorer: Scorer,
    pub(super) batching: Batching,
    setting: Value,
}

/// How many completions a reward gets at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Batching {
    /// Each group as soon as it is whole.
    Group,
    /// All of a step or an evaluation, in the order of its tasks.
    Step,
}

#[derive(Clone, Debug)]
pub(super) enum Scorer {
    Builtin(Builtin),
    External(OwnReward),
    Native(Native),
}

#[derive(Clone, Debug)]
pub(super) struct OwnReward {
    pub program: Program,
    /// Further arguments for a Python function.
    pub kwargs: Map<String, Value>,
}

/// A Rust function of a task and a completion.
#[derive(Clone)]
pub(super) struct Native(pub Arc<NativeFunction>);
type NativeFunction = dyn Fn(&Task, &str) -> Option<f64> + Send + Sync;

impl fmt::Debug for Native {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a Rust function")
    }
}

impl RewardSpec {
    /// Checks the setting, but opens no file and starts nothing.
    pub fn parse(setting: &Value) -> Result<Self> {
        let mut options = Options::new(setting)?;
        let (name, scorer) = match (options.text("use")?, options.take("command")) {
            (Some(text), None) => parse_text(text.trim(), &mut options)?,
            (None, Some(words)) => command(&words)?,
            _ => {
                return Err(Error::input(format!(
                    "the reward {} needs either `use` or `command`, as in {{use: boxed, weight: 0.5}}",
                    excerpt(&setting.to_string())
                )));
            }
        };
        let batching = batching(&scorer, &mut options)?;
        let weight = options.number("weight")?.unwrap_or(1.0);
        let label = options.text("name")?;
        options.finish(&name)?;
        Ok(Self { name: label.unwrap_or(name), weight, scorer, batching, setting: setting.clone() })
    }

    pub fn native(name: &str, judge: impl Fn(&Task, &str) -> Option<f64> + Send + Sync + 'static) -> Self {
        Self {
            name: name.to_owned(),
            weight: 1.0,
            scorer: Scorer::Native(Native(Arc::new(judge))),
            batching: Batching::Group,
            setting: Value::Null,
        }
    }

    pub fn weight(&self) -> f64 {
        self.weight
    }

    /// Whether it says of each completion that it is right or wrong.
    pub fn is_answer_check(&self) -> bool {
        self.answer_check().is_some()
    }

    /// The setting that measures accuracy with the same check.
    pub fn default_metric(&self) -> Option<Value> {
        let mut setting = self.setting.clone();
        if let Value::Object(options) = &mut setting {
            options.shift_remove("weight");
        }
        self.is_answer_check().then_some(setting)
    }

    /// The same setting, with a full path for each file that it names and `folder` has.
    pub fn anchor(setting: &Value, folder: &Path) -> Value {
        let Ok(Self { scorer: Scorer::External(OwnReward { program, .. }), .. }) = Self::parse(setting)
        else {
            return setting.clone();
        };
        let anchored = program.anchored(folder);
        let key = if anchored.is_string() { "use" } else { "command" };
        if key == "use" && setting.is_string() {
            return anchored;
        }
        let mut options = setting.as_object().cloned().unwrap_or_default();
        options.shift_remove("use");
        options.shift_insert(0, key.to_owned(), anchored);
        Value::Object(options)
    }

    pub(super) fn answer_check(&self) -> Option<&Builtin> {
        match &self.scorer {
            Scorer::Builtin(builtin) => builtin.is_answer_check().then_some(builtin),
            Scorer::External(_) | Scorer::Native(_) => None,
        }
    }
}

fn parse_text(text: &str, options: &mut Options) -> Result<(String, Scorer)> {
    if let Some((_, build)) = builtin::ALL.iter().find(|(name, _)| *name == text) {
        return Ok((text.to_owned(), Scorer::Builtin(build(options)?)));
    }
    if let Some(function) = PythonName::parse(text) {
        let name = function.name.clone();
        let kwargs =
            options.typed("kwargs", "a map", |value| value.as_object().cloned())?.unwrap_or_default();
        return Ok((name, Scorer::External(OwnReward { program: Program::Python(function), kwargs })));
    }
    if text.contains(['/', ' ']) {
        return command(&text.into());
    }
    Err(unknown_reward(text))
}

fn unknown_reward(text: &str) -> Error {
    let names = builtin::ALL.iter().map(|(name, _)| *name);
    let with_extension = PythonName::parse(&text.replacen(':', ".py:", 1)).filter(|_| !text.contains('.'));
    let hint = suggestion(text, names.clone());
    let fix = if text.ends_with(".py") {
        format!("Name a function in that file, as {}:FUNCTION", excerpt(text))
    } else if let Some(function) = with_extension {
        format!("A function in a file is named with the file's extension, as {function}")
    } else {
        format!(
            "A reward of your own is `file.py:function`, `module.function`, or a command such as `./judge.sh`.\n\
             The built-in rewards are {}",
            listing(names)
        )
    };
    Error::input(format!("there is no reward `{}`{hint}. {fix}", excerpt(text)))
}

fn batching(scorer: &Scorer, options: &mut Options) -> Result<Batching> {
    let read = |value: &Value| match value.as_str()? {
        "group" => Some(Batching::Group),
        "step" => Some(Batching::Step),
        _ => None,
    };
    let chosen = match scorer {
        Scorer::External(OwnReward { program: Program::Python(_), .. }) => {
            options.typed("batch", "`group` or `step`", read)?
        }
        Scorer::Builtin(Builtin::Priced { compares_step: true, .. }) => Some(Batching::Step),
        _ => None,
    };
    Ok(chosen.unwrap_or(Batching::Group))
}

/// A command is named after its script: `judge` for `node tools/judge.js --strict`.
fn command(line: &Value) -> Result<(String, Scorer)> {
    let words = command_words(line)?;
    let is_script = |word: &&String| {
        let extension = word.rsplit_once('.').map_or("", |(_, extension)| extension);
        (1..=4).contains(&extension.len()) && extension.chars().all(|c| c.is_ascii_alphabetic())
    };
    let script = Path::new(words.iter().find(is_script).unwrap_or(&words[0]));
    let name = script.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    Ok((name, Scorer::External(OwnReward { program: Program::Command(words), kwargs: Map::new() })))
}

/// A reward's keys. Each is taken once, and those left over are an error.
pub(super) struct Options {
    given: Map<String, Value>,
    known: Vec<&'static str>,
}

impl Options {
    fn new(setting: &Value) -> Result<Self> {
        let given = match setting {
            Value::String(_) => Map::from_iter([("use".to_owned(), setting.clone())]),
            Value::Object(given) => given.clone(),
            other => {
                return Err(Error::input(format!(
                    "a reward is text or a map, not {}",
                    excerpt(&other.to_string())
                )));
            }
        };
        Ok(Self { given, known: Vec::new() })
    }

    pub fn text(&mut self, key: &'static str) -> Result<Option<String>> {
        self.typed(key, "text", |value| value.as_str().map(str::to_owned))
    }

    pub fn number(&mut self, key: &'static str) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    pub fn count(&mut self, key: &'static str, least: usize) -> Result<Option<usize>> {
        let read = |value: &Value| usize::try_from(value.as_u64()?).ok().filter(|&count| count >= least);
        self.typed(key, &format!("a whole number of at least {least}"), read)
    }

    pub fn texts(&mut self, key: &'static str) -> Result<Option<Vec<String>>> {
        self.typed(key, "a list of texts", |value| serde_json::from_value(value.clone()).ok())
    }

    pub fn switch(&mut self, key: &'static str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    fn typed<T>(
        &mut self,
        key: &'static str,
        kind: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let wrong =
            || Error::input(format!("a reward's `{key}` is {kind}, not {}", excerpt(&value.to_string())));
        read(&value).map(Some).ok_or_else(wrong)
    }

    fn take(&mut self, key: &'static str) -> Option<Value> {
        self.known.push(key);
        self.given.shift_remove(key).filter(|value| !value.is_null())
    }

    fn finish(self, reward: &str) -> Result<()> {
        let Some(key) = self.given.keys().next() else { return Ok(()) };
        Err(Error::input(format!(
            "the reward `{reward}` has no option `{}`{}; it takes {}",
            excerpt(key),
            suggestion(key, self.known.iter().copied()),
            listing(&self.known[2..])
        )))
    }
}
