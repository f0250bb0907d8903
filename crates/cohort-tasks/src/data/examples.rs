//! Tokenises a data set's demonstrations, counts those that are too long, and packs the others.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Dataset;
use super::parallel::in_parallel;
use super::remarks::{Remark, Remarks, Skipped};
use crate::error::{Error, Result};
use crate::example::{Demonstration, Example, LossOn, TooLong};
use crate::text::Tokenizer;

#[derive(Clone, Copy, Debug)]
pub struct Encoding {
    pub loss_on: LossOn,
    pub max_tokens: usize,
    pub too_long: TooLong,
}

#[derive(Debug)]
pub struct Examples {
    /// In the order of their rows. Never empty.
    pub all: Vec<Example>,
    pub skipped: Skipped,
    pub remarks: Remarks,
}

impl Dataset {
    pub fn examples(&self, tokenizer: &Tokenizer, encoding: Encoding) -> Result<Examples> {
        let Encoding { loss_on, max_tokens, too_long } = encoding;
        if self.demonstrations.values().any(|one| matches!(one, Demonstration::Conversation(_))) {
            tokenizer.require_chat_template()?;
        }
        let demonstrations = Vec::from_iter(&self.demonstrations);
        let mut encoded = in_parallel(
            &demonstrations,
            self.threads,
            || (),
            |(), (_, demonstration)| tokenizer.encode_example(demonstration, loss_on, max_tokens),
        )
        .into_iter();
        let mut examples =
            Examples { all: Vec::new(), skipped: self.skipped.clone(), remarks: Remarks::default() };
        for of_one_file in
            demonstrations.chunk_by(|a, b| self.locations[*a.0].file == self.locations[*b.0].file)
        {
            let mut faults = Vec::new();
            for (&(&index, _), example) in of_one_file.iter().zip(&mut encoded) {
                let location = &self.locations[index];
                let mut example = match example {
                    Ok(example) => Example { index, ..example },
                    Err(cause) => {
                        faults.push(location.error(cause));
                        continue;
                    }
                };
                let is_too_long = example.length() > max_tokens;
                example.cut(max_tokens);
                match (is_too_long, example.passages.is_empty()) {
                    (false, false) => examples.all.push(example),
                    (false, true) => {
                        faults.push(location.error("it has no token to learn; give a reply a `weight` of 1"))
                    }
                    (true, false) if too_long == TooLong::Cut => {
                        examples.remarks.add(Remark::Cut, location);
                        examples.all.push(example);
                    }
                    (true, _) => examples.skipped.add_long_example(location, max_tokens),
                }
            }
            examples.skipped.add_broken(&faults, of_one_file.len())?;
        }
        if examples.all.is_empty() {
            return Err(Error::input(format!("no row can be used: {}", examples.skipped)));
        }
        Ok(examples)
    }
}

impl Examples {
    /// Longest first, each joins the fullest pack that has room for it. A pack's examples never see each other.
    pub fn pack(&mut self, max_tokens: usize) {
        let mut examples = std::mem::take(&mut self.all);
        examples.sort_by_key(|example| Reverse(example.length()));
        // Each pack's free tokens, and its place in `all`.
        let mut rooms = BTreeSet::new();
        for example in examples {
            let length = example.length();
            match rooms.range((length, 0)..).next().copied() {
                Some(entry @ (room, pack)) => {
                    rooms.remove(&entry);
                    rooms.insert((room - length, pack));
                    self.all[pack].passages.extend(example.passages);
                }
                None => {
                    rooms.insert((max_tokens - length, self.all.len()));
                    self.all.push(example);
                }
            }
        }
        self.all.sort_by_key(|pack| pack.index);
    }
}
