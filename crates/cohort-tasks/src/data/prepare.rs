//! Counts the tokens of a data set's prompts, and leaves out the tasks that cannot be trained on or judged.

use super::parallel::in_parallel;
use super::remarks::{Remark, Remarks, Skipped};
use super::{Dataset, Reading};
use crate::episode::Task;
use crate::error::{Error, Result, excerpt, listing};
use crate::rewards::Rewards;
use crate::text::{TokenCounter, Tokenizer};

#[derive(Debug)]
pub struct Prepared {
    pub tasks: Vec<Task>,
    /// The length of each task's prompt. One that was not counted may have a higher number, but none is higher than the
    /// longest prompt's.
    pub prompt_tokens: Vec<usize>,
    pub skipped: Skipped,
    pub remarks: Remarks,
}

/// What becomes of one task.
enum Finding {
    Usable { tokens: usize },
    NoAnswer(String),
    TooLong,
    Broken(Box<Error>),
}

impl Dataset {
    /// The prompts of tasks whose index is a multiple of `counts_every` are counted, and the others only if need be.
    pub fn prepare(
        self,
        tokenizer: &Tokenizer,
        max_prompt_tokens: usize,
        counts_every: usize,
        rewards: &[&Rewards],
    ) -> Result<Prepared> {
        let Self {
            mut tasks,
            locations,
            columns,
            mut skipped,
            mut remarks,
            reading,
            demonstrations,
            threads,
            ..
        } = self;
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

        let examine = |counter: &mut TokenCounter, task: &Task| {
            if let Some(fault) = answer_fault(task) {
                return Finding::NoAnswer(fault);
            }
            let length = match task.index.is_multiple_of(counts_every) {
                true => counter.count_within(&task.prompt, max_prompt_tokens),
                false => counter.bound_within(&task.prompt, max_prompt_tokens),
            };
            match length {
                Ok(Some(tokens)) => Finding::Usable { tokens },
                Ok(None) => Finding::TooLong,
                // It knew no limit on templates or ids, and so such a row has its place in the run's order.
                Err(_) if is_first_reading => Finding::Usable { tokens: 1 },
                Err(cause) => Finding::Broken(Box::new(cause)),
            }
        };
        let mut findings = in_parallel(&tasks, threads, || TokenCounter::new(tokenizer), examine).into_iter();
        // `None` for a task that is left out.
        let mut kept = Vec::with_capacity(tasks.len());
        for of_one_file in tasks.chunk_by(|a, b| locations[a.index].file == locations[b.index].file) {
            let mut faults = Vec::new();
            for (task, finding) in of_one_file.iter().zip(&mut findings) {
                let location = &locations[task.index];
                let mut kept_length = None;
                match finding {
                    Finding::Usable { tokens } => kept_length = Some(tokens),
                    Finding::NoAnswer(fault) => skipped.add_no_answer(location, &fault),
                    Finding::TooLong => skipped.add_too_long(location, max_prompt_tokens),
                    Finding::Broken(cause) => faults.push(location.error(cause)),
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
