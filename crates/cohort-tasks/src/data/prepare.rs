//! Tokenises a data set's prompts, and leaves out the tasks that cannot be trained on or judged.

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::remarks::{Remark, Remarks, Skipped};
use super::{Dataset, Reading};
use crate::episode::Task;
use crate::error::{Error, Result, excerpt, listing};
use crate::rewards::Rewards;
use crate::text::Tokenizer;

#[derive(Debug)]
pub struct Prepared {
    pub tasks: Vec<Task>,
    /// The length of each task's prompt.
    pub prompt_tokens: Vec<usize>,
    pub skipped: Skipped,
    pub remarks: Remarks,
}

impl Dataset {
    pub fn prepare(
        self,
        tokenizer: &Tokenizer,
        max_prompt_tokens: usize,
        rewards: &[&Rewards],
    ) -> Result<Prepared> {
        let Self { mut tasks, locations, columns, mut skipped, mut remarks, reading, demonstrations, .. } =
            self;
        for (&index, _) in demonstrations.iter().filter(|(_, demonstration)| demonstration.has_own_framing())
        {
            remarks.add(Remark::ToolsUnseen, &locations[index]);
        }
        let checks: Vec<_> = rewards.iter().flat_map(|rewards| rewards.answer_checks()).collect();
        let has_answers = tasks.iter().any(|task| task.answer.is_some());
        if let Some(((name, _), task)) = checks.first().zip(tasks.first())
            && !has_answers
        {
            return Err(Error::input(format!(
                "{}: the reward `{name}` needs answers, and none was found; choose their column with \
                 data.answer=COLUMN. The columns are {}",
                locations[task.index].file,
                listing(columns)
            )));
        }
        let is_first_reading = reading == Some(Reading::First);
        let needs_answers = if is_first_reading { has_answers } else { !checks.is_empty() };
        let answer_fault = |task: &Task| match &task.answer {
            None => {
                needs_answers.then(|| "it is empty, or a mark for a missing value such as N/A".to_owned())
            }
            Some(answer) => {
                let (name, _) = checks.iter().find(|(_, check)| match is_first_reading {
                    true => !check.could_judge(answer),
                    false => !check.can_judge(answer),
                })?;
                Some(format!("the reward `{name}` cannot check `{}`", excerpt(answer).replace('\n', " ")))
            }
        };

        let mut lengths = prompt_lengths(&tasks, tokenizer, max_prompt_tokens).into_iter();
        // `None` for a task that is left out.
        let mut kept = Vec::with_capacity(tasks.len());
        for of_one_file in tasks.chunk_by(|a, b| locations[a.index].file == locations[b.index].file) {
            let mut faults = Vec::new();
            for (task, length) in of_one_file.iter().zip(&mut lengths) {
                let location = &locations[task.index];
                let mut kept_length = None;
                match (answer_fault(task), length) {
                    (Some(fault), _) => skipped.add_no_answer(location, &fault),
                    // It knew no limit on templates or ids, and so such a row has its place in the run's order.
                    (None, Err(_)) if is_first_reading => kept_length = Some(1),
                    (None, Err(cause)) => faults.push(location.error(cause)),
                    (None, Ok(None)) => skipped.add_too_long(location, max_prompt_tokens),
                    (None, Ok(length)) => kept_length = length,
                }
                if kept_length.is_some() && has_answers && task.answer.is_none() {
                    remarks.add(Remark::NoAnswer, location);
                }
                kept.push(kept_length);
            }
            skipped.add_broken(&faults, of_one_file.len())?;
        }
        let mut is_kept = kept.iter().map(Option::is_some);
        tasks.retain(|_| is_kept.next() == Some(true));
        if tasks.is_empty() {
            return Err(Error::input(format!("no row can be used: {skipped}")));
        }
        Ok(Prepared { tasks, prompt_tokens: kept.into_iter().flatten().collect(), skipped, remarks })
    }
}

/// `None` for a prompt of more than `limit` tokens.
fn prompt_lengths(tasks: &[Task], tokenizer: &Tokenizer, limit: usize) -> Vec<Result<Option<usize>>> {
    in_parallel(tasks, |task| Ok(tokenizer.encode_within(&task.prompt, limit)?.map(|ids| ids.len())))
}

pub(super) fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Send + Sync) -> Vec<R> {
    // The system may refuse threads, and rayon's global pool would then panic.
    match ThreadPoolBuilder::new().build() {
        Ok(pool) => pool.install(|| items.par_iter().map(work).collect()),
        Err(_) => items.iter().map(work).collect(),
    }
}
