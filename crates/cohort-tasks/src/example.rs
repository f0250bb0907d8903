//! What supervised steps learn from. A row of data is a [`Demonstration`], and its tokens are an [`Example`].

use std::ops::Range;

use serde::Deserialize;

use crate::episode::Message;
use crate::text::Framing;

/// Which tokens of an example are trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LossOn {
    /// What the assistant writes, up to each turn's end token.
    Replies,
    /// All that follows the prompt of a row that sets one apart, and all of any other row.
    Completions,
    All,
}

/// What becomes of an example with too many tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TooLong {
    Skip,
    Cut,
}

#[derive(Clone, Debug)]
pub(crate) enum Demonstration {
    Conversation(Conversation),
    /// Whether the two become a conversation depends on the model, as it does for any prompt in text.
    Pair {
        system: Option<String>,
        prompt: String,
        reply: String,
    },
    Text(String),
    /// The turns of one episode in a run's `rollouts.jsonl`.
    Sampled(Vec<SampledTurn>),
}

#[derive(Clone, Debug)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    /// How many of them the row sets apart as its prompt. They are only read.
    pub prompt_len: usize,
    pub framing: Framing,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct SampledTurn {
    pub prompt_ids: Vec<u32>,
    pub completion_ids: Vec<u32>,
    /// The end of the prompt as text, which shows whether the ids are the model's own.
    #[serde(default)]
    pub context: String,
}

/// The tokens of one row, or of a pack of rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Example {
    /// The `Task::index` of its row, or of the pack's first.
    pub index: usize,
    /// A conversation is one, unless its template rewrites earlier turns.
    pub passages: Vec<Passage>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Passage {
    pub ids: Vec<u32>,
    /// In order, none empty, and none at the first id, which nothing predicts.
    pub trained: Vec<Range<usize>>,
}

impl Demonstration {
    /// Whether its row adds to the prompt what a task's prompt cannot hold.
    pub fn has_own_framing(&self) -> bool {
        matches!(self, Self::Conversation(Conversation { framing, .. }) if !framing.is_empty())
    }
}

impl Example {
    /// Each stretch of trained ids, after the ids that it is predicted from.
    pub fn turns(&self) -> impl Iterator<Item = (&[u32], &[u32])> {
        self.passages.iter().flat_map(|Passage { ids, trained }| {
            trained.iter().map(|range| (&ids[..range.start], &ids[range.clone()]))
        })
    }

    pub fn trained_tokens(&self) -> usize {
        self.turns().map(|(_, trained)| trained.len()).sum()
    }

    /// The length of its longest passage.
    pub fn length(&self) -> usize {
        self.passages.iter().map(|passage| passage.ids.len()).max().unwrap_or(0)
    }

    /// Adds `ids`, of which those from `start` on are trained. History that they share with the last turn is kept once.
    pub(crate) fn add_turn(&mut self, ids: Vec<u32>, start: usize) {
        let trained = Some(start.max(1)..ids.len()).filter(|range| !range.is_empty());
        match self.passages.last_mut() {
            Some(last) if last.ids.len() <= start && ids.starts_with(&last.ids) => {
                last.ids = ids;
                last.trained.extend(trained);
            }
            _ => self.passages.push(Passage { ids, trained: trained.into_iter().collect() }),
        }
    }

    pub(crate) fn cut(&mut self, limit: usize) {
        for Passage { ids, trained } in &mut self.passages {
            trained.retain(|range| range.start < limit);
            trained.iter_mut().for_each(|range| range.end = range.end.min(limit));
            ids.truncate(limit);
        }
        self.passages.retain(|passage| !passage.trained.is_empty());
    }
}
