//! A reward that is a command: it reads a JSON line for each row, and prints a line for each, in order.
//!
//! Only their order matches replies to rows, so one stray number shifts all later rewards. That shows when
//! the last true reply comes with no row left for it, which may be several batches later. So rewards count as
//! confirmed only once the command has stayed silent for longer than a reply takes.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::child::{Attempt, Child, Line, Timeout, Timer, oversized_reply, spawn_command};
use crate::episode::Outcome;
use crate::error::excerpt;
use crate::rewards::worker::Judgement;

/// The bounds on the silence that confirms rewards. The shortest is waited for after every batch.
const SHORTEST_SILENCE: Duration = Duration::from_millis(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
const SURPLUS: &str = "it gave more replies than there were completions, so they cannot be matched up; \
                       print logs to standard error";

pub(super) struct CommandReward {
    words: Vec<String>,
    timeout: Duration,
    /// `None` after a failure, until the next batch starts another.
    child: Option<Child>,
    unconfirmed: Option<Unconfirmed>,
}

/// The latest rewards of a collection, which a reply too many would discredit.
struct Unconfirmed {
    rows: usize,
    /// Twice the time that the slowest of their replies took.
    silence: Duration,
    last_reply: Instant,
}

impl CommandReward {
    pub fn start(words: Vec<String>, timeout: Duration) -> Attempt<Self> {
        let child = Some(spawn_command(&words, &[])?);
        Ok(Self { words, timeout, child, unconfirmed: None })
    }

    /// `earlier` is the collection so far. On any error the child is dropped, since its replies may no longer
    /// line up with our rows.
    pub fn score(
        &mut self,
        rows: &[Value],
        earlier: &mut [Judgement],
        stop: &dyn Fn() -> bool,
    ) -> Attempt<Vec<Judgement>> {
        self.expect_silence(Duration::ZERO, earlier, stop)?;
        let before = self.unconfirmed.take().filter(|before| before.last_reply.elapsed() < before.silence);
        let mut child = self.child.take().map_or_else(|| spawn_command(&self.words, &[]), Ok)?;
        child.send(rows.iter().map(|row| format!("{row}\n")).collect());

        let mut timer = Timer::new(self.timeout);
        let mut judgements = Vec::with_capacity(rows.len());
        let mut slowest = Duration::ZERO;
        while judgements.len() < rows.len() {
            let left_before = timer.left();
            let Some(line) = next_reply(&mut child, &mut timer, stop)? else {
                let answered = format!("It had answered {} of {} lines", judgements.len(), rows.len());
                let hint = |cause: &str| format!("{cause}. {answered}; print and flush one reply for each");
                return Err(Timeout::Reward(self.timeout).missed().reworded(hint));
            };
            judgements.push(line?);
            slowest = slowest.max(left_before.saturating_sub(timer.left()));
        }

        let silence = (2 * slowest).clamp(SHORTEST_SILENCE, LONGEST_SILENCE);
        self.child = Some(child);
        self.unconfirmed = before;
        self.expect_silence(SHORTEST_SILENCE, earlier, stop)?;
        if self.child.is_some() {
            let before = self.unconfirmed.as_ref();
            self.unconfirmed = Some(Unconfirmed {
                rows: rows.len() + before.map_or(0, |before| before.rows),
                silence: before.map_or(silence, |before| before.silence.max(silence)),
                last_reply: Instant::now(),
            });
        }
        Ok(judgements)
    }

    /// Waits until the latest rewards of the collection are confirmed, or have been made failures.
    pub fn conclude(&mut self, collection: &mut [Judgement], stop: &dyn Fn() -> bool) {
        if let Some(Unconfirmed { silence, last_reply, .. }) = &self.unconfirmed {
            self.expect_silence(silence.saturating_sub(last_reply.elapsed()), collection, stop).ok();
        }
        self.unconfirmed = None;
    }

    /// Drops a child that replies within `time`, and its unconfirmed rewards, which end `collection`.
    fn expect_silence(
        &mut self,
        time: Duration,
        collection: &mut [Judgement],
        stop: &dyn Fn() -> bool,
    ) -> Attempt<()> {
        let Some(child) = &mut self.child else { return Ok(()) };
        let heard = next_reply(child, &mut Timer::new(time), stop);
        if matches!(heard, Ok(None)) {
            return Ok(());
        }
        self.child = None;
        let discredited = self.unconfirmed.take().map_or(0, |unconfirmed| unconfirmed.rows);
        if heard.is_err() {
            // It has exited, with every row answered and no reply left over.
            return Ok(());
        }
        let confirmed = collection.len() - discredited;
        collection[confirmed..].fill(Err(SURPLUS.to_owned()));
        Err(SURPLUS.into())
    }
}

impl Drop for CommandReward {
    fn drop(&mut self) {
        self.child.as_mut().map(Child::finish);
    }
}

/// The child's next reply, or `None` when the timer has run out. Its other lines are shown as logs.
/// The inner error is a reply that was too long to read.
fn next_reply(
    child: &mut Child,
    timer: &mut Timer,
    stop: &dyn Fn() -> bool,
) -> Attempt<Option<Attempt<Judgement>>> {
    // Logs that are there already hide no reply, but endless ones must not keep us here.
    let mut overtime = None;
    while let Some(line) = child.next_line(timer, stop)? {
        match read_reply(&line) {
            Some(reply) => return Ok(Some(reply)),
            None => line.show(),
        }
        if timer.left().is_zero()
            && overtime.get_or_insert_with(|| Timer::new(SHORTEST_SILENCE)).left().is_zero()
        {
            break;
        }
    }
    Ok(None)
}

/// `None` for a line that is not meant as a reply.
fn read_reply(line: &Line) -> Option<Attempt<Judgement>> {
    match line.is_cut {
        true => has_reward_key(&line.text).then(|| Err(oversized_reply())),
        false => parse_reply(&line.text).map(Ok),
    }
}

fn parse_reply(line: &str) -> Option<Judgement> {
    let wrong = |value: &str| Err(format!("it returned {}, not a finite number or null", excerpt(value)));
    let value = match serde_json::from_str(line) {
        Ok(Value::Object(mut fields)) => match fields.shift_remove("error") {
            Some(Value::String(cause)) => return Some(Err(cause)),
            _ => fields.shift_remove("reward").or_else(|| fields.shift_remove("score"))?,
        },
        Ok(value) => value,
        // Not JSON, but how languages print numbers: `.5`, `NaN`, `inf`, `{"reward": NaN}`.
        Err(_) => match line.trim().parse::<f64>() {
            Ok(number) if number.is_finite() => number.into(),
            Ok(_) => return Some(wrong(line)),
            Err(_) => return has_reward_key(line).then(|| wrong(line)),
        },
    };
    Some(match value {
        Value::Null => Ok(Outcome::NoOpinion.into()),
        Value::Bool(yes) => Ok(Outcome::Value(yes.into()).into()),
        other => {
            other.as_f64().map_or_else(|| wrong(&other.to_string()), |value| Ok(Outcome::Value(value).into()))
        }
    })
}

/// Whether a line that does not parse was meant as a reply.
fn has_reward_key(line: &str) -> bool {
    line.starts_with('{') && (line.contains("\"reward\"") || line.contains("\"score\""))
}
