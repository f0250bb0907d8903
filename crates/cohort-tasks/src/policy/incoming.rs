//! A completion as it arrives. Dropping it stops the sampler's work on it.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;

use super::{Drawn, Refusal, Session};
use crate::episode::{Finish, Turn};

pub(crate) struct Incoming {
    session: Arc<Session>,
    number: usize,
    stop: Vec<String>,
    drawn: UnboundedReceiver<Drawn>,
    /// With the tokens so far, and no text until it ends.
    turn: Turn,
}

impl Incoming {
    pub(super) fn new(
        session: Arc<Session>,
        number: usize,
        stop: Vec<String>,
        drawn: UnboundedReceiver<Drawn>,
        turn: Turn,
    ) -> Self {
        Self { session, number, stop, drawn, turn }
    }

    pub fn wait(mut self) -> Result<Turn, Refusal> {
        loop {
            let drawn = self.drawn.blocking_recv();
            if let Some(turn) = self.take_in(drawn)? {
                return Ok(turn);
            }
        }
    }

    /// Waits for one more token. Gives the turn when that ends it.
    pub async fn advance(&mut self) -> Result<Option<Turn>, Refusal> {
        let drawn = self.drawn.recv().await;
        self.take_in(drawn)
    }

    /// The start of the whole text that no later token can change or turn into a stop string.
    pub fn settled_text(&self) -> Result<String, Refusal> {
        let text = self.text()?;
        let whole_characters = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let cuts = self.stop.iter().map(|stop| before_start_of(stop, whole_characters));
        let settled = cuts.min_by_key(|cut| cut.len()).unwrap_or(whole_characters);
        Ok(format!("{}{settled}", self.turn.opening))
    }

    /// The bytes and the log-probability of each token so far, after the first `skipped`.
    pub fn tokens(&self, skipped: usize) -> impl Iterator<Item = (Vec<u8>, f32)> {
        let drawn = self.turn.completion_ids.iter().zip(&self.turn.logprobs).skip(skipped);
        drawn.map(|(&id, &logprob)| (self.session.policy.tokenizer.token_bytes(id), logprob))
    }

    /// Tells the user something about how replies are read.
    pub fn note(&self, note: &str) {
        self.session.note(note);
    }

    /// Stop strings are looked for after each token, so where a turn ends never depends on timing.
    fn take_in(&mut self, drawn: Option<Drawn>) -> Result<Option<Turn>, Refusal> {
        match drawn.ok_or(Refusal::Closed)? {
            Drawn::End(finish) => Ok(Some(self.finish(self.text()?, finish))),
            Drawn::Refused(cause) => Err(Refusal::Unreadable(cause)),
            Drawn::Token { id, logprob, version } => {
                self.turn.version = version;
                self.turn.completion_ids.push(id);
                self.turn.logprobs.push(logprob);
                if self.stop.is_empty() {
                    return Ok(None);
                }
                let text = self.text()?;
                let first_stop = self.stop.iter().filter_map(|stop| text.find(stop)).min();
                Ok(first_stop.map(|at| self.finish(text[..at].to_owned(), Finish::Stop)))
            }
        }
    }

    fn finish(&mut self, text: String, finish: Finish) -> Turn {
        self.drawn.close();
        let turn = Turn { text, finish, ..self.turn.clone() };
        self.session.keep(self.number, turn.clone());
        turn
    }

    fn text(&self) -> Result<String, Refusal> {
        Ok(self.session.policy.tokenizer.decode(&self.turn.completion_ids)?)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.session.close_call();
    }
}

/// `text` up to `marker`, or up to an ending that more text could turn into it.
fn before_start_of<'a>(marker: &str, text: &'a str) -> &'a str {
    let unfinished = || text.char_indices().map(|(at, _)| at).find(|&at| marker.starts_with(&text[at..]));
    &text[..text.find(marker).or_else(unfinished).unwrap_or(text.len())]
}
