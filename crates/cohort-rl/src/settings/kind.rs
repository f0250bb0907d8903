//! The kinds of value that a setting takes, and the check of a value against its kind.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::path::Path;

use cohort_tasks::{AgentSpec, Chain, EnvSpec, RewardSpec, ToolsSpec};
use serde_json::Value;

use super::layer::Entry;
use super::schema::Field;

/// Each unit of a size, largest first within its family.
const UNITS: [(&str, u64); 8] = [
    ("TB", 1_000_000_000_000),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("KB", 1_000),
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
];

#[derive(Clone, Copy)]
pub enum Kind {
    Section(&'static [Field]),
    Switch,
    /// From the first to the second, inclusive.
    Whole(u64, u64),
    Number(Range),
    /// A number of steps from this one on, a fraction of the run, or `epoch`.
    Every(u64),
    /// A number of bytes, written with a unit.
    Size,
    Choice(&'static [&'static str]),
    /// One or several of these, which it puts in this order.
    Choices(&'static [&'static str]),
    /// A word, or a list of them.
    Names,
    Text,
    /// One text that is not empty, or a list of them.
    Texts,
    /// Something to read: a local path if there is one, and otherwise a name.
    Location,
    /// One location, or a list of them.
    Locations,
    /// A path to write to.
    Destination,
    /// A path if it has a slash, and otherwise a name on PATH.
    Program,
    /// A map with any keys, each of which is a setting of the kind `Any`.
    Options,
    Any,
    Reward,
    Rewards,
    Environment,
    Roles,
    Agent,
    Tools,
    /// A number of turns, or `all`.
    Window,
    /// A setting of the algorithm, which `cohort_algo` checks.
    Stage,
}

#[derive(Clone, Copy)]
pub struct Range(Bound<f64>, Bound<f64>);

impl Kind {
    pub fn is_text(self) -> bool {
        matches!(
            self,
            Self::Text | Self::Texts | Self::Location | Self::Locations | Self::Destination | Self::Program
        )
    }

    /// The value of `entry`, which is not null, in the form that the record reads; or what is wrong with it.
    pub fn check(self, entry: &Entry) -> Result<Value, String> {
        let value = &entry.value;
        let checked = match self {
            Self::Any => Some(value.clone()),
            Self::Switch => value.as_bool().map(Value::from),
            Self::Whole(low, high) => whole(value).filter(|n| (low..=high).contains(n)).map(Value::from),
            Self::Number(range) => number(value).filter(|x| (range.0, range.1).contains(x)).map(Value::from),
            Self::Every(_) if entry.text().eq_ignore_ascii_case("epoch") => Some("epoch".into()),
            Self::Every(least) => {
                let fraction = number(value).filter(|&x| 0.0 < x && x < 1.0).map(Value::from);
                fraction.or(whole(value).filter(|&steps| steps >= least).map(Value::from))
            }
            Self::Texts => Some(texts(entry)?),
            Self::Size => size(&entry.text()).map(Value::from),
            Self::Choice(words) => {
                let typed = entry.text();
                words.iter().find(|word| word.eq_ignore_ascii_case(&typed)).map(|&word| word.into())
            }
            Self::Names => Some(names(entry).into()),
            Self::Choices(words) if ["all", "all-linear"].contains(&entry.text().as_str()) => {
                Some(words.into())
            }
            Self::Choices(words) => {
                let given = names(entry);
                let is_valid = !given.is_empty() && given.iter().all(|word| words.contains(&word.as_str()));
                is_valid.then(|| {
                    words.iter().copied().filter(|word| given.iter().any(|given| given == word)).collect()
                })
            }
            // A file may have brackets in its name.
            Self::Locations if value.is_array() && !Path::new(&entry.text()).exists() => locations(value),
            Self::Text | Self::Location | Self::Locations | Self::Destination | Self::Program => {
                // YAML has already turned 1.10 into 1.1.
                let is_intact = entry.typed.is_some() || value.is_string() || value.is_i64();
                if !is_intact {
                    return Err("it needs text as its value; in a file, put that in quotes".into());
                }
                Some(entry.text())
                    .filter(|text| !text.is_empty() || matches!(self, Self::Text))
                    .map(Value::from)
            }
            Self::Reward => Some(reward(value)?),
            Self::Rewards => {
                let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                Some(list.iter().map(reward).collect::<Result<_, _>>()?)
            }
            Self::Environment => Some(readable(EnvSpec::parse(&entry.text()), &entry.text().into())?),
            Self::Roles => Some(readable(Chain::parse(value), value)?),
            Self::Agent => Some(readable(AgentSpec::parse(value), value)?),
            Self::Tools => {
                Some(ToolsSpec::parse(value).map_err(|error| error.to_string())?.anchored(Path::new("")))
            }
            Self::Window if entry.text().eq_ignore_ascii_case("all") => Some("all".into()),
            Self::Window => whole(value).map(Value::from),
            Self::Stage => Some(stage(&entry.key, value)?),
            Self::Section(_) | Self::Options => None,
        };
        checked.ok_or_else(|| format!("it must be {self}"))
    }
}

fn names(entry: &Entry) -> Vec<String> {
    entry.text().split(|c| "[],\"' ".contains(c)).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

fn texts(entry: &Entry) -> Result<Value, String> {
    let items = match (&entry.value, &entry.typed) {
        (Value::Array(items), _) => items.clone(),
        (Value::String(_), _) | (_, None) => vec![entry.value.clone()],
        (_, Some(typed)) => vec![typed.as_str().into()],
    };
    if !items.iter().all(|item| item.as_str().is_some_and(|text| !text.is_empty())) {
        return Err(r#"it must be text or a list of texts, none empty, such as ["</answer>", "Q:"]"#.into());
    }
    Ok(items.into())
}

/// A list of one is that one, and an empty list is none.
fn locations(list: &Value) -> Option<Value> {
    let location = |item: &Value| match item {
        Value::String(text) if !text.is_empty() => Some(item.clone()),
        _ => item.as_u64().map(|number| number.to_string().into()),
    };
    let mut items: Vec<Value> = list.as_array()?.iter().map(location).collect::<Option<_>>()?;
    Some(if items.len() > 1 { items.into() } else { items.pop().into() })
}

/// A number, also one that a file has in quotes.
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|x: &f64| x.is_finite())
}

/// A whole number, also as `1e3` or `8.0`.
fn whole(value: &Value) -> Option<u64> {
    let is_exact = |x: &f64| x.fract() == 0.0 && (0.0..=2f64.powi(53)).contains(x);
    value.as_u64().or_else(|| number(value).filter(is_exact).map(|x| x as u64))
}

fn size(text: &str) -> Option<u64> {
    let (amount, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
    let is_named = |name: &str| [name, &name[..name.len() - 1]].iter().any(|n| n.eq_ignore_ascii_case(unit));
    let factor = if unit == "B" { 1 } else { UNITS.iter().find(|(name, _)| is_named(name))?.1 };
    let bytes = (amount.trim().parse::<f64>().ok()? * factor as f64).round();
    (1.0..1e18).contains(&bytes).then_some(bytes as u64)
}

/// A number of bytes, exactly, in the largest unit that divides it.
pub fn size_text(bytes: u64) -> String {
    let units = UNITS.into_iter().filter(|&(_, factor)| bytes.is_multiple_of(factor));
    let (unit, factor) = units.max_by_key(|&(_, factor)| factor).unwrap_or(("B", 1));
    format!("{}{unit}", bytes / factor)
}

fn reward(value: &Value) -> Result<Value, String> {
    readable(RewardSpec::parse(value), value)
}

/// `value` as it is, if it could be `parsed`.
fn readable<T>(parsed: cohort_tasks::Result<T>, value: &Value) -> Result<Value, String> {
    parsed.map(|_| value.clone()).map_err(|error| error.to_string())
}

fn stage(key: &str, value: &Value) -> Result<Value, String> {
    let name = key.trim_start_matches("algorithm.");
    let value = match value {
        Value::Number(_) if name == "reward_weights" => vec![value.clone()].into(),
        _ => whole(value).map(Value::from).or(number(value).map(Value::from)).unwrap_or(value.clone()),
    };
    let changed = cohort_algo::Settings::default().with(&[(name.to_owned(), value)].into_iter().collect());
    Ok(changed.map_err(|error| error.message)?.to_map()[name].clone())
}

impl Range {
    pub const fn at_least(low: f64) -> Self {
        Self(Bound::Included(low), Bound::Unbounded)
    }

    pub const fn above(low: f64) -> Self {
        Self(Bound::Excluded(low), Bound::Unbounded)
    }

    pub const fn to(self, high: f64) -> Self {
        Self(self.0, Bound::Included(high))
    }

    pub const fn below(self, high: f64) -> Self {
        Self(self.0, Bound::Excluded(high))
    }
}

/// Finishes "it must be ...".
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Section(fields) => {
                write!(f, "a map of {}", fields.iter().map(|field| field.name).collect::<Vec<_>>().join(", "))
            }
            Self::Switch => f.write_str("true or false"),
            Self::Whole(low, u64::MAX) => write!(f, "a whole number from {low}"),
            Self::Whole(low, high) => write!(f, "a whole number from {low} to {high}"),
            Self::Number(Range(low, high)) => {
                f.write_str("a number")?;
                match low {
                    Bound::Included(low) => write!(f, " from {low}")?,
                    Bound::Excluded(low) => write!(f, " above {low}")?,
                    Bound::Unbounded => {}
                }
                match high {
                    Bound::Included(high) => write!(f, " up to {high}"),
                    Bound::Excluded(high) => write!(f, " and below {high}"),
                    Bound::Unbounded => Ok(()),
                }
            }
            Self::Every(least) => {
                write!(f, "a number of steps from {least}, a fraction of the run below 1, or epoch")
            }
            Self::Texts => f.write_str("text, or a list of texts"),
            Self::Size => f.write_str("a size with its unit, such as 4GB or 512MiB"),
            Self::Choice([word]) => f.write_str(word),
            Self::Choice(words) => write!(f, "one of {}", words.join(", ")),
            Self::Choices(words) => write!(f, "a list of some of {}", words.join(", ")),
            Self::Names => f.write_str("a name or a list of them"),
            Self::Text => f.write_str("text"),
            Self::Location | Self::Program => f.write_str("a path or a name"),
            Self::Locations => f.write_str("a path or a name, or a list of them"),
            Self::Destination => f.write_str("a path"),
            Self::Options => f.write_str("a map"),
            Self::Reward => f.write_str("a reward"),
            Self::Rewards => f.write_str("a reward or a list of them"),
            Self::Environment => f.write_str("an environment"),
            Self::Roles => f.write_str("a list of roles"),
            Self::Agent => f.write_str("an agent"),
            Self::Tools => f.write_str("a tool or a list of them"),
            Self::Window => f.write_str("a whole number, or all"),
            Self::Any | Self::Stage => f.write_str("a value"),
        }
    }
}
