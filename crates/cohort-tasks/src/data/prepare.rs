//! Tokenises a data set's prompts, and leaves out the tasks that cannot be trained on or judged.

use std::fmt;

use rayon::prelude::*;

use super::Dataset;
use super::rows::Place;
use crate::episode::Task;
use crate::error::{Error, Result, excerpt, listing, printable};
use crate::rewards::Rewards;
use crate::text::Tokenizer;

#[derive(Debug)]
pub struct Prepared {
    pub tasks: Vec<Task>,
    /// The length of each task's prompt.
    pub prompt_tokens: Vec<usize>,
    pub skipped: Skipped,
}

/// The rows that were left out. It displays as a line for the user.
#[derive(Debug, Default)]
pub struct Skipped {
    pub no_prompt: usize,
    pub no_answer: usize,
    pub too_long: usize,
    /// The first row of each count, in the same order, and what is wrong with it.
    examples: [Option<String>; 3],
}

impl Dataset {
    pub fn prepare(
        self,
        tokenizer: &Tokenizer,
        max_prompt_tokens: usize,
        rewards: &[&Rewards],
    ) -> Result<Prepared> {
        let Self { tasks, places, columns, skipped } = self;
        let checks: Vec<_> = rewards.iter().flat_map(|rewards| rewards.answer_checks()).collect();
        let has_answers = tasks.iter().any(|task| task.answer.is_some());
        if let Some(((name, _), task)) = checks.first().zip(tasks.first())
            && !has_answers
        {
            return Err(Error::input(format!(
                "{}: the reward `{name}` needs answers, and none was found; choose their column with \
                 data.answer=COLUMN. The columns are {}",
                places[task.index].file,
                listing(columns)
            )));
        }
        let answer_fault = |task: &Task| match &task.answer {
            None => has_answers.then(|| "it is empty, or a mark for a missing value such as N/A".to_owned()),
            Some(answer) => {
                let (name, _) = checks.iter().find(|(_, check)| !check.can_judge(answer))?;
                Some(format!("the reward `{name}` cannot check `{}`", excerpt(answer).replace('\n', " ")))
            }
        };

        let mut prepared = Prepared { tasks: Vec::new(), prompt_tokens: Vec::new(), skipped };
        let length =
            |task: &Task| Ok(tokenizer.encode_within(&task.prompt, max_prompt_tokens)?.map(|ids| ids.len()));
        let lengths: Vec<Result<_>> = tasks.par_iter().map(length).collect();
        for (task, length) in tasks.into_iter().zip(lengths) {
            let place = &places[task.index];
            if let Some(fault) = answer_fault(&task) {
                prepared.skipped.add_no_answer(place, &fault);
                continue;
            }
            match length.map_err(|cause| place.error(cause))? {
                Some(length) => {
                    prepared.tasks.push(task);
                    prepared.prompt_tokens.push(length);
                }
                None => prepared.skipped.add_too_long(place, max_prompt_tokens),
            }
        }
        if prepared.tasks.is_empty() {
            return Err(Error::input(format!("no row can be used: {}", prepared.skipped)));
        }
        Ok(prepared)
    }
}

impl Skipped {
    pub fn total(&self) -> usize {
        self.no_prompt + self.no_answer + self.too_long
    }

    pub(super) fn add_no_prompt(&mut self, place: &Place) {
        self.no_prompt += 1;
        self.examples[0].get_or_insert_with(|| place.to_string());
    }

    fn add_no_answer(&mut self, place: &Place, fault: &str) {
        self.no_answer += 1;
        self.examples[1].get_or_insert_with(|| format!("{place}: {fault}"));
    }

    fn add_too_long(&mut self, place: &Place, limit: usize) {
        self.too_long += 1;
        self.examples[2]
            .get_or_insert_with(|| format!("{place}; see rollout.max_prompt_tokens, now {limit}"));
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let counts = [
            (self.no_prompt, "no prompt"),
            (self.no_answer, "no answer"),
            (self.too_long, "a prompt that is too long"),
        ];
        let clauses = counts.iter().zip(&self.examples).filter_map(|((count, reason), example)| {
            let (rows, first) = if *count == 1 { ("row", "") } else { ("rows", "first: ") };
            Some(format!("{count} {rows} with {reason} ({first}{})", example.as_ref()?))
        });
        match clauses.collect::<Vec<_>>().join(", ").as_str() {
            "" => f.write_str("skipped no rows"),
            clauses => write!(f, "skipped {}", printable(clauses)),
        }
    }
}
