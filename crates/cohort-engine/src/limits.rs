//! Which rows of tokens the engine takes.

use crate::{Error, MemoryPlan, ModelConfig, Result, TokenRow};

#[derive(Clone, Copy)]
pub struct RowLimits<'a> {
    pub config: &'a ModelConfig,
    pub plan: &'a MemoryPlan,
}

impl RowLimits<'_> {
    /// `room` is for tokens that are yet to be drawn.
    pub fn check(&self, prompt: &[u32], completion: &[u32], room: usize) -> Result<()> {
        self.config.check_row(prompt, completion, room)?;
        let completion_len = completion.len() + room;
        if prompt.len() + completion_len > self.plan.longest_row {
            return Err(Error::Refused(format!(
                "{} tokens of prompt and {completion_len} of completion exceed the {} planned for; shorten one of them",
                prompt.len(),
                self.plan.longest_row
            )));
        }
        Ok(())
    }

    pub fn check_rows(&self, rows: &[TokenRow]) -> Result<()> {
        rows.iter().try_for_each(|row| self.check(row.prompt, row.completion, 0))
    }
}
