//! `cohort train --preview`: one prompt as the model sees it, its samples, and what each reward makes of them.
//! For supervised steps, a few examples with their trained tokens marked.

use cohort_engine::Workload;
use cohort_tasks::{Episode, Example, Finish, Outcome, Part, Passage, Tokenizer, Turn, printable};

use crate::model::Model;
use crate::ranks::Team;
use crate::rollout::judge::Judge;
use crate::rollout::tasks::{MemoryInUse, TaskSet};
use crate::rollout::{RolloutWorker, Round};
use crate::settings::Settings;
use crate::support::console::print;
use crate::support::error::{Error, Result};
use crate::support::figures::counted;
use crate::train::ReadData;

const EXAMPLES_SHOWN: usize = 3;

/// Writes no file.
pub fn preview(settings: &Settings) -> Result<()> {
    let data = ReadData::read(settings, None, &Team::alone())?.without_test();
    let judge = Judge::start(settings, data.graded(), &[])?;
    let model = Model::open(settings, &Team::alone())?;
    let data = data.prepare(settings, &model, &judge)?;
    for (number, example) in (1..).zip(data.examples.iter().flat_map(|set| &set.all).take(EXAMPLES_SHOWN)) {
        print(&printable(&describe_example(number, example, &model.tokenizer)?))?;
    }
    data.tasks.map_or(Ok(()), |task_set| play_first_task(settings, model, judge, &task_set))
}

/// Its text, stretch by stretch: what the model only reads, and what it is trained to write.
fn describe_example(number: usize, example: &Example, tokenizer: &Tokenizer) -> Result<String> {
    let mut text = String::new();
    for (position, Passage { ids, trained }) in example.passages.iter().enumerate() {
        let afresh = if position > 0 { ", from a new start" } else { "" };
        text += &format!("Example {number}{afresh}\n");
        let mut shown = 0;
        for range in trained {
            for (what, ids) in [("Read", &ids[shown..range.start]), ("Trained", &ids[range.clone()])] {
                text += &format!(
                    "{what} ({}):\n{}\n",
                    counted(ids.len(), "token"),
                    quoted(&tokenizer.spell(ids)?)
                );
            }
            shown = range.end;
        }
        text += "\n";
    }
    Ok(text)
}

/// As the first step would.
fn play_first_task(settings: &Settings, model: Model, judge: Judge, task_set: &TaskSet) -> Result<()> {
    let task = &task_set.all[0];
    let workload = Workload::Inference {
        longest_row: task_set.limits.row,
        sequences: settings.algorithm.rollouts_per_prompt(settings.rollout.group_size),
    };
    let plan = MemoryInUse::beside(&model).with_tasks(Some(task_set)).plan(&workload, None)?;
    let (mut worker, mut engine) = RolloutWorker::start(settings, model, plan, judge, Some(task))?;

    worker.judge.set_progress(0, task_set.run_length(settings));
    worker.judge.set_steps_per_epoch(task_set.draws_per_epoch(settings));
    let groups = worker.play(&mut engine, &[task], &Round::training(settings, task_set, 1))?.groups;
    if let Some(failure) = groups[0].failures.first().filter(|_| groups[0].episodes.is_empty()) {
        return Err(Error::failure(format!("every episode failed: {}", failure.cause)));
    }
    let verdicts = worker.grade(&groups)?.concat();
    let mut text = String::new();
    for (position, (episode, verdict)) in groups[0].episodes.iter().zip(&verdicts).enumerate() {
        for (number, turn) in (1..).zip(&episode.turns) {
            // One episode's prompts are enough to show how they are made.
            if position == 0 {
                let tokens = counted(turn.prompt_ids.len(), "token");
                let prompt = worker.tokenizer.spell(&turn.prompt_ids)?;
                text += &format!(
                    "{}Prompt ({tokens}):\n{}\n",
                    if number > 1 { "\n" } else { "" },
                    quoted(&prompt)
                );
            }
            if position == 0 && number == 1 {
                text += &format!("Answer: {}\n", task.answer.as_deref().unwrap_or("none given"));
            }
            let place = if settings.workflow.is_single() {
                String::new()
            } else {
                format!(", turn {number}, {}", turn.role.0)
            };
            text += &format!("\nSample {}{place} {}", episode.sample + 1, describe_turn(turn));
        }
        text += &describe_score(episode, verdict, &worker.judge);
    }
    worker.progress.clear();
    print(&printable(&text))?;
    if groups[0].episodes.iter().all(|episode| episode.score.failed()) {
        return Err(Error::failure("a reward failed on every sample"));
    }
    Ok(())
}

fn describe_turn(turn: &Turn) -> String {
    let tokens = counted(turn.completion_ids.len(), "token");
    let cut = if turn.finish == Finish::Length { ", truncated" } else { "" };
    let invalid = if turn.feedback.invalid { ", invalid" } else { "" };
    format!("({tokens}{cut}{invalid}):\n{}\n", quoted(&turn.text))
}

fn describe_score(episode: &Episode, verdict: &Part, judge: &Judge) -> String {
    let mut text =
        episode.ending.success.map_or_else(String::new, |success| format!("  success: {success}\n"));
    for (name, part) in judge.rewards.names().into_iter().zip(&episode.score.parts) {
        text += &format!("  {name}: {}\n", outcome(part));
    }
    for (name, value) in &episode.ending.parts {
        text += &format!("  {name}: {}\n", short(*value));
    }
    // The usual metric is one of the rewards, and says nothing new.
    if judge.metric.is_some() && !episode.score.parts.contains(verdict) {
        text += &format!("  eval.metric: {}\n", outcome(verdict));
    }
    text + &format!("  reward: {}\n", episode.score.total.map_or("unscored".to_owned(), short))
}

fn outcome(part: &Part) -> String {
    let value = match part.outcome {
        Outcome::Value(value) => short(value),
        Outcome::NoOpinion => "no opinion".to_owned(),
        Outcome::Failed => "failed".to_owned(),
    };
    match (&part.extracted, part.correct) {
        (Some(answer), _) => format!("{value} (extracted {answer:?})"),
        (None, Some(_)) => format!("{value} (no answer extracted)"),
        (None, None) => value,
    }
}

/// To six significant digits, without zeros at the end.
fn short(reward: f64) -> String {
    format!("{reward:.5e}").parse().unwrap_or(reward).to_string()
}

/// Sets text apart, so that its ends show and it cannot pass for one of our lines.
fn quoted(text: &str) -> String {
    format!("  | {}", text.replace('\n', "\n  | "))
}
