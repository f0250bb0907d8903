//! Puts the lines of `rollouts.jsonl` together into samples and groups.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use super::excerpt::{LONGEST_TEXT, excerpt};
use crate::support::figures::mean;

/// However many turns an episode has, this much of each text is kept.
const SHORTEST_EXCERPT: usize = 400;
/// What the names and numbers of a sample, a turn or a group add to the page, roughly.
const RECORD_BYTES: usize = 100;

/// Fields that earlier releases did not log have defaults.
#[derive(Deserialize)]
struct Line {
    step: usize,
    task: usize,
    #[serde(default)]
    sample: usize,
    #[serde(default)]
    turn: usize,
    answer: Option<String>,
    #[serde(default)]
    rewards: Map<String, Value>,
    success: Option<bool>,
    #[serde(default)]
    role: String,
    #[serde(default)]
    context: String,
    text: String,
    #[serde(default)]
    finish: String,
    reward: Option<f64>,
    #[serde(default)]
    step_reward: f32,
    #[serde(default)]
    advantage: f32,
    kept: Option<bool>,
    #[serde(default)]
    invalid: bool,
}

/// What the samples of a group share.
#[derive(Serialize)]
pub struct Group {
    /// Its place in the log.
    #[serde(skip)]
    pub id: usize,
    pub step: usize,
    task: usize,
    prompt: String,
    answer: Option<String>,
    size: usize,
    mean: Option<f64>,
}

/// A reply, or a whole episode.
#[derive(Serialize)]
pub struct Sample {
    #[serde(serialize_with = "by_id")]
    pub group: Arc<Group>,
    sample: usize,
    pub reward: Option<f64>,
    /// The mean over its turns.
    advantage: f32,
    parts: Map<String, Value>,
    success: Option<bool>,
    turns: Vec<Turn>,
}

#[derive(Serialize)]
struct Turn {
    role: String,
    /// `None` where it is the group's prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<String>,
    text: String,
    /// Its role's.
    reward: Option<f64>,
    step_reward: f32,
    advantage: f32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<&'static str>,
}

/// Holds lines back until their group is whole.
#[derive(Default)]
pub struct Assembler {
    lines: Vec<Line>,
    groups: usize,
}

impl Assembler {
    /// Gives the samples of the group before `line`, if that begins another.
    pub fn add(&mut self, line: &str) -> Option<Vec<Arc<Sample>>> {
        let line = Line::parse(line)?;
        let goes_on = self.lines.last().is_some_and(|last| last.step == line.step && last.task == line.task);
        let whole = if goes_on { None } else { self.finish() };
        self.lines.push(line);
        whole
    }

    /// Gives the samples of the last group.
    pub fn finish(&mut self) -> Option<Vec<Arc<Sample>>> {
        let mut lines = std::mem::take(&mut self.lines);
        let first = lines.first()?;
        let prompt = first.context.clone();
        let episodes = || lines.chunk_by(Line::is_followed_by);
        let group = Arc::new(Group {
            id: self.groups,
            step: first.step,
            task: first.task,
            prompt: excerpt(prompt.clone(), LONGEST_TEXT),
            answer: first.answer.clone().map(|answer| excerpt(answer, LONGEST_TEXT)),
            size: episodes().count(),
            mean: mean(episodes().filter_map(total_reward)),
        });
        self.groups += 1;
        let sample = |turns: &mut [Line]| Arc::new(Sample::new(&group, &prompt, turns));
        Some(lines.chunk_by_mut(Line::is_followed_by).map(sample).collect())
    }
}

impl Line {
    /// Token ids and log-probabilities come last and are most of a line, so they are not parsed if that can be helped.
    fn parse(line: &str) -> Option<Self> {
        let front = line.split_once(r#","prompt_ids":"#).map(|(front, _)| format!("{front}}}"));
        front.and_then(|front| serde_json::from_str(&front).ok()).or_else(|| serde_json::from_str(line).ok())
    }

    fn is_followed_by(&self, next: &Self) -> bool {
        next.turn > self.turn
    }
}

/// Each turn has the total of its episode, or that of its role. The episode's is then the mean over the roles.
fn total_reward(turns: &[Line]) -> Option<f64> {
    let first = turns.first()?.reward;
    if turns.iter().all(|turn| turn.reward == first) {
        return first;
    }
    let mut roles = BTreeSet::new();
    mean(turns.iter().filter(|turn| roles.insert(&turn.role)).filter_map(|turn| turn.reward))
}

impl Sample {
    fn new(group: &Arc<Group>, prompt: &str, lines: &mut [Line]) -> Self {
        let limit = (LONGEST_TEXT / lines.len()).max(SHORTEST_EXCERPT);
        Self {
            group: Arc::clone(group),
            sample: lines[0].sample,
            reward: total_reward(lines),
            advantage: mean(lines.iter().map(|line| f64::from(line.advantage))).unwrap_or(0.0) as f32,
            parts: std::mem::take(&mut lines[0].rewards),
            success: lines[0].success,
            turns: lines.iter_mut().map(|line| Turn::new(line, prompt, limit)).collect(),
        }
    }

    /// Orders the highest reward first. Among equals, that is the one that stood out most in its group.
    pub fn rank(&self, other: &Self) -> std::cmp::Ordering {
        let reward = |sample: &Self| sample.reward.unwrap_or(f64::NEG_INFINITY);
        reward(other).total_cmp(&reward(self)).then(other.advantage.total_cmp(&self.advantage))
    }

    pub fn bytes(&self) -> usize {
        let of_turn = |turn: &Turn| turn.context.as_ref().map_or(0, String::len) + turn.text.len();
        RECORD_BYTES * (1 + self.turns.len()) + self.turns.iter().map(of_turn).sum::<usize>()
    }
}

impl Turn {
    fn new(line: &mut Line, prompt: &str, limit: usize) -> Self {
        let context = std::mem::take(&mut line.context);
        let notes = [
            (line.finish == "length").then_some("truncated"),
            line.invalid.then_some("invalid"),
            (line.kept == Some(false)).then_some("not trained on"),
        ];
        Self {
            role: std::mem::take(&mut line.role),
            context: (line.turn > 0 || context != prompt).then(|| excerpt(context, limit)),
            text: excerpt(std::mem::take(&mut line.text), limit),
            reward: line.reward,
            step_reward: line.step_reward,
            advantage: line.advantage,
            notes: notes.into_iter().flatten().collect(),
        }
    }
}

/// What `samples` add to the page, which holds each of their groups once.
pub fn bytes_of(samples: &[Arc<Sample>]) -> usize {
    let mut seen = BTreeSet::new();
    let groups = samples.iter().map(|sample| &sample.group).filter(|group| seen.insert(group.id));
    let of_group = |group: &Arc<Group>| group.prompt.len() + group.answer.as_ref().map_or(0, String::len);
    groups
        .map(|group| RECORD_BYTES + of_group(group))
        .chain(samples.iter().map(|sample| sample.bytes()))
        .sum()
}

fn by_id<S: Serializer>(group: &Arc<Group>, serializer: S) -> Result<S::Ok, S::Error> {
    group.id.serialize(serializer)
}

pub fn serialize_all<S: Serializer>(samples: &[Arc<Sample>], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(samples.iter().map(Arc::as_ref))
}
