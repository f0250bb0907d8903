//! From the `data` and `sft` settings to examples that the model has room for.

use cohort_engine::TokenRow;
use cohort_tasks::{Encoding, Example};
use crc32fast::Hasher;

use super::{LoadedData, Set};
use crate::model::Model;
use crate::settings::Settings;
use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::figures::counted;

/// Examples that are ready to be learnt or scored. Never empty.
pub struct ExampleSet {
    pub all: Vec<Example>,
    /// Empty unless they come from several sources.
    pub sets: Vec<Set>,
    pub(super) bytes: usize,
}

impl ExampleSet {
    pub fn for_training(data: &LoadedData, settings: &Settings, model: &Model) -> Result<Self> {
        let encoding = encoding(settings, model);
        let mut examples = data.dataset.examples(&model.tokenizer, encoding)?;
        let mut account = account(&examples.all);
        if settings.sft.pack {
            examples.pack(encoding.max_tokens);
            account += &format!(", in {}", counted(examples.all.len(), "pack"));
        }
        let title = if settings.warm_start.is_wanted() { "warm start" } else { "training data" };
        tell(super::with_remarks(format!("{title}: {account}"), &examples.skipped, &examples.remarks));
        Ok(Self { all: examples.all, sets: Vec::new(), bytes: data.dataset.bytes })
    }

    pub(super) fn for_testing(data: &LoadedData, settings: &Settings, model: &Model) -> Result<Self> {
        let examples = data.dataset.examples(&model.tokenizer, encoding(settings, model))?;
        let most = settings.eval.limit.unwrap_or(usize::MAX);
        let set_of =
            |example: &Example| data.sets.iter().position(|set| set.indices.contains(&example.index));
        let by_set = examples.all.chunk_by(|a, b| set_of(a) == set_of(b));
        let all = Vec::from_iter(by_set.flat_map(|set| set.iter().take(most)).cloned());
        let is_unused = |set: &&Set| !all.iter().any(|example| set.indices.contains(&example.index));
        if let Some(set) = data.sets.iter().find(is_unused) {
            return Err(Error::input(format!("no row of {} is an example: {}", set.name, examples.skipped)));
        }
        tell(super::with_remarks(
            format!("test data: {}", account(&all)),
            &examples.skipped,
            &examples.remarks,
        ));
        Ok(Self { all, sets: data.sets.clone(), bytes: data.dataset.bytes })
    }

    pub fn longest(&self) -> usize {
        self.all.iter().map(Example::length).max().unwrap_or(0)
    }

    /// Of the ids, and of which of them are trained.
    pub fn checksum(&self) -> u32 {
        let mut hasher = Hasher::new();
        for passage in self.all.iter().flat_map(|example| &example.passages) {
            let bounds = passage.trained.iter().flat_map(|range| [range.start as u32, range.end as u32]);
            let numbers = passage.ids.iter().copied().chain(bounds);
            hasher.update(&Vec::from_iter(numbers.flat_map(u32::to_le_bytes)));
        }
        hasher.finalize()
    }
}

/// One for each turn.
pub fn token_rows(example: &Example) -> impl Iterator<Item = TokenRow<'_>> {
    example.turns().map(|(prompt, completion)| TokenRow { prompt, completion })
}

fn encoding(settings: &Settings, model: &Model) -> Encoding {
    let max_tokens = settings.sft.max_tokens.unwrap_or(usize::MAX).min(model.config.context());
    Encoding { loss_on: settings.sft.loss_on, max_tokens, too_long: settings.sft.too_long }
}

fn account(examples: &[Example]) -> String {
    let tokens = examples.iter().map(Example::trained_tokens).sum();
    format!("{} with {} in the loss", counted(examples.len(), "example"), counted(tokens, "token"))
}
