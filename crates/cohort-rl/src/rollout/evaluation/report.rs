//! An evaluation's figures, overall, by test set and by a column, for programs and for people.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cohort_tasks::{Finish, Logs};
use serde::Serialize;
use serde_json::Value;

use super::statistics::{interval, majority, pass_at};
use super::{Evaluation, Graded, TokenSum};
use crate::rollout::judge::{Judge, credits};
use crate::settings::Settings;
use crate::support::figures::{Headline, counted, mean, per, percent};

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub overall: Figures,
    samples: usize,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    logged: BTreeMap<String, f64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sets: BTreeMap<String, Figures>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    by: BTreeMap<String, Figures>,
    #[serde(skip)]
    by_column: Option<String>,
}

/// Every task weighs the same, however many of its samples were scored.
#[derive(Serialize)]
pub struct Figures {
    #[serde(flatten)]
    pub headline: Headline,
    /// The tasks behind `accuracy`, or else behind `reward`; where nothing judges replies, the rows that were scored.
    pub count: usize,
    accuracy_interval: Option<[f64; 2]>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pass_at: BTreeMap<usize, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    majority: Option<f64>,
    /// In an episode, on average.
    turns: Option<f64>,
    truncated_share: Option<f64>,
    pub unscored: usize,
    failed_episodes: usize,
}

impl Evaluation {
    pub fn report(&self, settings: &Settings, judge: &Judge) -> Report {
        let samples = settings.eval.samples;
        let mut kinds: BTreeMap<String, BTreeSet<usize>> = BTreeMap::new();
        for (task, column) in
            self.graded.iter().map(|graded| &graded.group.task).zip(settings.eval.by.iter().cycle())
        {
            kinds.entry(label(task.column(column))).or_default().insert(task.index);
        }
        let of_rows = |is_wanted: &dyn Fn(usize) -> bool| Figures::of(self, is_wanted, samples, judge);
        Report {
            overall: of_rows(&|_| true),
            samples,
            logged: Logs::metrics(self.graded.iter().map(|graded| &graded.group)),
            sets: self
                .sets
                .iter()
                .map(|set| (set.name.clone(), of_rows(&|index| set.indices.contains(&index))))
                .collect(),
            by: kinds
                .into_iter()
                .map(|(label, rows)| (label, of_rows(&|index| rows.contains(&index))))
                .collect(),
            by_column: settings.eval.by.clone(),
        }
    }
}

fn label(value: Option<&Value>) -> String {
    match value {
        Some(Value::String(text)) if !text.trim().is_empty() => text.trim().to_owned(),
        None | Some(Value::Null | Value::String(_)) => "(none)".to_owned(),
        Some(other) => other.to_string(),
    }
}

impl Figures {
    /// Of the rows whose index `is_wanted`.
    fn of(evaluation: &Evaluation, is_wanted: &dyn Fn(usize) -> bool, samples: usize, judge: &Judge) -> Self {
        let tasks =
            Vec::from_iter(evaluation.graded.iter().filter(|graded| is_wanted(graded.group.task.index)));
        let [losses, teacher_gaps] = [&evaluation.losses, &evaluation.teacher_gaps]
            .map(|sums| Vec::from_iter(sums.iter().filter(|sum| is_wanted(sum.index))));
        let per_token = |sums: &[&TokenSum]| {
            per(sums.iter().map(|sum| sum.nats).sum(), sums.iter().map(|sum| sum.tokens).sum())
        };
        let each = |figure: &dyn Fn(&Graded) -> Option<f64>| -> Vec<f64> {
            tasks.iter().filter_map(|task| figure(task)).collect()
        };
        let accuracies =
            each(&|task| mean(credits(&task.group, &task.verdicts)).filter(|_| judge.measures_accuracy()));
        let rewards =
            each(&|task| mean(task.group.episodes.iter().filter_map(|episode| episode.score.total)));
        let count = match (judge.measures_accuracy(), judge.has_an_opinion()) {
            (true, _) => accuracies.len(),
            (false, true) => rewards.len(),
            (false, false) => losses.len().max(teacher_gaps.len()),
        };
        let accuracy = mean(accuracies);
        let ks = (0..usize::BITS).map(|power| 1 << power).take_while(|&k| k < samples).chain([samples]);
        let ks = ks.filter(|_| samples > 1 && judge.measures_accuracy());
        let episodes = || tasks.iter().flat_map(|task| &task.group.episodes);
        let turns = episodes().flat_map(|episode| &episode.turns);
        Self {
            headline: Headline {
                accuracy,
                reward: mean(rewards),
                loss: per_token(&losses),
                teacher_kl: per_token(&teacher_gaps),
            },
            count,
            accuracy_interval: accuracy.map(|accuracy| interval(accuracy, count)),
            pass_at: ks.filter_map(|k| Some((k, mean(each(&|task| task.pass_at(k)))?))).collect(),
            majority: mean(each(&|task| task.majority(judge))).filter(|_| samples > 1),
            turns: mean(episodes().map(|episode| episode.turns.len() as f64)),
            truncated_share: mean(turns.map(|turn| f64::from(turn.finish == Finish::Length))),
            unscored: tasks.iter().filter(|_| judge.has_an_opinion()).map(|task| task.unscored()).sum(),
            failed_episodes: tasks.iter().map(|task| task.group.failures.len()).sum(),
        }
    }

    fn accuracy_text(&self) -> Option<String> {
        let (accuracy, [low, high]) = self.headline.accuracy.zip(self.accuracy_interval)?;
        Some(format!("{} (95% interval {} to {})", percent(accuracy), percent(low), percent(high)))
    }
}

impl Graded {
    fn pass_at(&self, k: usize) -> Option<f64> {
        let verdicts: Vec<bool> = credits(&self.group, &self.verdicts).map(|credit| credit == 1.0).collect();
        let correct = verdicts.iter().filter(|&&correct| correct).count();
        (k <= verdicts.len()).then(|| pass_at(k, verdicts.len(), correct))
    }

    /// Only an answer check finds answers to count. A sample with none does not vote.
    fn majority(&self, judge: &Judge) -> Option<f64> {
        let metric = judge.metric.as_ref().filter(|_| self.verdicts.iter().any(|v| v.correct.is_some()))?;
        let votes: Vec<_> =
            self.verdicts.iter().filter_map(|v| v.extracted.as_deref().zip(v.correct)).collect();
        Some(majority(&votes, |a, b| metric.same_answer(a, b)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = &self.overall;
        let no_metric = || "not measured; eval.metric names the check".to_owned();
        let mut rows = vec![
            match all.turns {
                None if all.headline.loss.is_some() => ("examples".to_owned(), Some(all.count.to_string())),
                _ => (
                    "tasks".to_owned(),
                    Some(format!("{}, {} each", all.count, counted(self.samples, "sample"))),
                ),
            },
            ("accuracy".to_owned(), Some(all.accuracy_text().unwrap_or_else(no_metric))),
        ];
        rows.extend(all.pass_at.iter().map(|(k, &share)| (format!("pass@{k}"), Some(percent(share)))));
        rows.extend([
            ("majority".to_owned(), all.majority.map(percent)),
            ("reward".to_owned(), all.headline.reward.map(|reward| format!("{reward:.3}"))),
            ("loss".to_owned(), all.headline.loss.map(|loss| format!("{loss:.3}"))),
            ("teacher KL".to_owned(), all.headline.teacher_kl.map(|kl| format!("{kl:.3}"))),
            ("turns".to_owned(), all.turns.filter(|&turns| turns > 1.0).map(|turns| format!("{turns:.2}"))),
            ("truncated".to_owned(), all.truncated_share.map(percent)),
            ("failed".to_owned(), (all.failed_episodes > 0).then(|| counted(all.failed_episodes, "episode"))),
            ("unscored".to_owned(), (all.unscored > 0).then(|| counted(all.unscored, "sample"))),
        ]);
        for (name, value) in rows {
            value.map_or(Ok(()), |value| writeln!(f, "{name:<10} {value}"))?;
        }
        if !self.sets.is_empty() {
            write_parts(f, "test set", &self.sets)?;
        }
        self.by_column.as_ref().map_or(Ok(()), |column| write_parts(f, column, &self.by))
    }
}

fn write_parts(f: &mut fmt::Formatter<'_>, heading: &str, parts: &BTreeMap<String, Figures>) -> fmt::Result {
    writeln!(f, "by {heading}")?;
    let width = parts.keys().map(|label| label.chars().count()).max().unwrap_or(0).min(40);
    for (label, part) in parts {
        let figure = part.accuracy_text().unwrap_or_else(|| part.headline.to_string());
        let label = label.replace(['\n', '\t'], " ");
        writeln!(f, "  {label:<width$} {:>11}  {}", counted(part.count, "task"), figure)?;
    }
    Ok(())
}
