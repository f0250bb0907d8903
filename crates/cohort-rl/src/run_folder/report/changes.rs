//! The test tasks whose result changed between two evaluations, from `evaluations.jsonl`.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::excerpt::{LONGEST_TEXT, excerpt};
use super::metrics::Metrics;
use crate::support::figures::mean;

/// What the names and numbers of a change add to the page, roughly.
const RECORD_BYTES: usize = 300;

#[derive(Deserialize)]
struct Line {
    step: usize,
    set: Option<String>,
    task: usize,
    #[serde(default)]
    prompt: Value,
    answer: Option<String>,
    text: Option<String>,
    extracted: Option<String>,
    correct: Option<bool>,
    reward: Option<f64>,
    turns: Option<usize>,
}

/// The evaluations that are worth comparing: the first, the one after a warm start, and the latest.
#[derive(Default)]
pub struct Evaluations {
    by_step: BTreeMap<usize, BTreeMap<usize, Task>>,
}

struct Task {
    set: Option<String>,
    prompt: String,
    answer: Option<String>,
    /// Only the first of each verdict keeps its text.
    replies: Vec<Reply>,
}

#[derive(Serialize)]
struct Reply {
    text: Option<String>,
    extracted: Option<String>,
    correct: Option<bool>,
    reward: Option<f64>,
    turns: Option<usize>,
}

#[derive(Serialize)]
pub struct Comparison<'a> {
    from: usize,
    to: usize,
    /// If not, tasks are compared by their mean reward.
    by_verdict: bool,
    better: Changes<'a>,
    worse: Changes<'a>,
    unchanged: usize,
    /// Among the unchanged.
    stayed_right: usize,
    /// Those that one of the two evaluations lacks or could not judge.
    not_compared: usize,
}

#[derive(Default, Serialize)]
struct Changes<'a> {
    count: usize,
    /// The first, as far as the page has room.
    shown: Vec<Change<'a>>,
    #[serde(skip)]
    bytes: usize,
}

#[derive(Serialize)]
struct Change<'a> {
    task: usize,
    set: Option<&'a str>,
    prompt: &'a str,
    answer: Option<&'a str>,
    before: Showing<'a>,
    after: Showing<'a>,
}

/// How a task did in one evaluation.
#[derive(Serialize)]
struct Showing<'a> {
    samples: usize,
    right: usize,
    mean: Option<f64>,
    reply: &'a Reply,
}

impl Evaluations {
    pub fn add(&mut self, line: &str, metrics: &Metrics) {
        let Ok(line) = serde_json::from_str::<Line>(line) else { return };
        // An evaluation is whole once it has its line in the metrics.
        if metrics.tests.steps.binary_search(&line.step).is_err() {
            return;
        }
        if !self.by_step.contains_key(&line.step) {
            let first = self.by_step.keys().next().copied();
            let lasting = [first, metrics.logged.last_supervised_step];
            self.by_step.retain(|&step, _| lasting.contains(&Some(step)));
        }
        let task = self.by_step.entry(line.step).or_default().entry(line.task).or_insert_with(|| Task {
            set: line.set,
            prompt: excerpt(prompt_text(&line.prompt), LONGEST_TEXT),
            answer: line.answer.map(|answer| excerpt(answer, LONGEST_TEXT)),
            replies: Vec::new(),
        });
        let is_first_of_its_kind = task.replies.iter().all(|reply| reply.correct != line.correct);
        let shown =
            |text: Option<String>| Some(excerpt(text.filter(|_| is_first_of_its_kind)?, LONGEST_TEXT));
        task.replies.push(Reply {
            text: shown(line.text),
            extracted: shown(line.extracted),
            correct: line.correct,
            reward: line.reward,
            turns: line.turns,
        });
    }

    /// The first with the latest, and then the two halves of a run with a warm start.
    pub fn compare(&self, metrics: &Metrics, budget: usize) -> Vec<Comparison<'_>> {
        let Some((&first, &latest)) = self.by_step.keys().next().zip(self.by_step.keys().next_back()) else {
            return Vec::new();
        };
        let is_between = |step: &usize| first < *step && *step < latest && self.by_step.contains_key(step);
        let pairs = match metrics.end_of_warm_start().filter(is_between) {
            Some(warmed) => vec![first..latest, first..warmed, warmed..latest],
            None => Vec::from_iter((first < latest).then_some(first..latest)),
        };
        pairs.iter().map(|pair| self.comparison(pair.start, pair.end, budget / pairs.len() / 2)).collect()
    }

    /// Each of its two lists may take `budget` bytes.
    fn comparison(&self, from: usize, to: usize, budget: usize) -> Comparison<'_> {
        let earlier = &self.by_step[&from];
        let later = &self.by_step[&to];
        let by_verdict = later.values().any(|task| task.is_right().is_some());
        let mut comparison = Comparison {
            from,
            to,
            by_verdict,
            better: Changes::default(),
            worse: Changes::default(),
            unchanged: 0,
            stayed_right: 0,
            not_compared: earlier.keys().filter(|index| !later.contains_key(index)).count(),
        };
        let score =
            |task: &Task| if by_verdict { task.is_right().map(f64::from) } else { task.mean_reward() };
        for (&index, after) in later {
            let before = earlier.get(&index).filter(|before| before.prompt == after.prompt);
            let order = before.and_then(|before| score(after)?.partial_cmp(&score(before)?));
            match before.zip(order) {
                Some((before, Ordering::Greater)) => comparison.better.add(index, before, after, budget),
                Some((before, Ordering::Less)) => comparison.worse.add(index, before, after, budget),
                Some((_, Ordering::Equal)) => {
                    comparison.unchanged += 1;
                    comparison.stayed_right += usize::from(after.is_right() == Some(true));
                }
                None => comparison.not_compared += 1,
            }
        }
        comparison
    }
}

impl Task {
    fn count(&self, verdict: bool) -> usize {
        self.replies.iter().filter(|reply| reply.correct == Some(verdict)).count()
    }

    /// Whether most of the samples that were judged are.
    fn is_right(&self) -> Option<bool> {
        (self.count(true) + self.count(false) > 0).then(|| self.count(true) > self.count(false))
    }

    fn mean_reward(&self) -> Option<f64> {
        mean(self.replies.iter().filter_map(|reply| reply.reward))
    }

    fn showing(&self) -> Showing<'_> {
        let verdict = self.is_right();
        Showing {
            samples: self.replies.len(),
            right: self.count(true),
            mean: self.mean_reward(),
            reply: self.replies.iter().find(|reply| reply.correct == verdict).unwrap_or(&self.replies[0]),
        }
    }
}

impl<'a> Changes<'a> {
    fn add(&mut self, task: usize, before: &'a Task, after: &'a Task, budget: usize) {
        self.count += 1;
        if self.bytes > budget {
            return;
        }
        let change = Change {
            task,
            set: after.set.as_deref(),
            prompt: &after.prompt,
            answer: after.answer.as_deref(),
            before: before.showing(),
            after: after.showing(),
        };
        let replies = [change.before.reply, change.after.reply].map(|reply| reply.text.as_deref());
        let texts = replies.into_iter().chain([Some(change.prompt), change.answer]).flatten();
        self.bytes += RECORD_BYTES + texts.map(str::len).sum::<usize>();
        self.shown.push(change);
    }
}

/// A prompt is text, or a list of messages.
fn prompt_text(prompt: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let Some(messages) = prompt.as_array() else { return text(prompt) };
    let lines =
        messages.iter().map(|message| format!("{}: {}", text(&message["role"]), text(&message["content"])));
    Vec::from_iter(lines).join("\n")
}
