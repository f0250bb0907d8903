//! A reward that is a command: it reads a JSON line for each row, and prints a line for each, in order.
//!
//! Only their order matches replies to rows, so one stray number shifts all later rewards. That shows when
//! the last true reply comes with no row left for it, which may be several calls later. So answers are held
//! back until the command has stayed silent for longer than a reply takes. If it speaks or fails before
//! then, each of those calls is made again by itself, which finds the one at fault.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use super::call::{Answer, Call, Ended};
use super::{Process, TICK};
use crate::child::{Attempt, Child, Line, Setback, Timeout, Timer, oversized_reply, spawn_command};
use crate::episode::Outcome;
use crate::error::excerpt;

/// The bounds on the silence that confirms answers.
const SHORTEST_SILENCE: Duration = Duration::from_millis(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
const SURPLUS: &str = "it gave more replies than there were completions, so they cannot be matched up; \
                       print logs to standard error";

pub(super) struct CommandReward {
    words: Vec<String>,
    timeout: Duration,
    /// `None` after a failure, until the next call starts another.
    child: Option<Child>,
    unconfirmed: Option<Unconfirmed>,
}

/// The latest calls, whose answers a reply too many would discredit.
struct Unconfirmed {
    calls: Vec<Ended>,
    slowest_reply: Duration,
    silence: Timer,
}

struct Replies {
    answers: Vec<Answer>,
    slowest: Duration,
}

/// OWNER/NAME, where there is no folder OWNER and NAME is no script's.
fn looks_like_hub_id(word: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    };
    let is_script =
        word.rsplit_once('.').is_some_and(|(_, extension)| extension.chars().all(char::is_alphabetic));
    !is_script
        && word
            .split_once('/')
            .is_some_and(|(owner, name)| is_name(owner) && is_name(name) && !Path::new(owner).exists())
}

impl CommandReward {
    pub fn start(words: Vec<String>, timeout: Duration) -> Attempt<Self> {
        if let [word] = &words[..]
            && looks_like_hub_id(word)
        {
            return Err(format!(
                "`{word}` looks like a model on the hub, and no file has that path. A reward cannot be a model by \
                 itself: load the model in a Python function, and give reward=file.py:function"
            )
            .into());
        }
        let child = Some(spawn_command(&words, &[])?);
        Ok(Self { words, timeout, child, unconfirmed: None })
    }

    /// On any error the child is dropped, since its replies may no longer line up with our rows.
    fn ask(&mut self, call: &Call, stop: &dyn Fn() -> bool) -> Attempt<Replies> {
        let mut child = self.child.take().map_or_else(|| spawn_command(&self.words, &[]), Ok)?;
        child.send(call.requests().iter().map(|row| format!("{row}\n")).collect());
        let mut timer = Timer::new(self.timeout);
        let mut answers = Vec::new();
        let mut slowest = Duration::ZERO;
        while answers.len() < call.rows.len() {
            let left_before = timer.left();
            let Some(answer) = next_reply(&mut child, &mut timer, stop)? else {
                let answered = format!("It had answered {} of {} lines", answers.len(), call.rows.len());
                let hint = |cause: &str| format!("{cause}. {answered}; print and flush one reply for each");
                return Err(Timeout::Reward(self.timeout).missed().reworded(hint));
            };
            answers.push(answer?);
            slowest = slowest.max(left_before.saturating_sub(timer.left()));
        }
        self.child = Some(child);
        Ok(Replies { answers, slowest })
    }

    /// Waits for the silence after it, so that a reply too many can only be its own.
    fn ask_alone(&mut self, call: Call, stop: &dyn Fn() -> bool) -> Ended {
        match self.ask(&call, stop) {
            Ok(replies) if self.speaks_within(silence_after(replies.slowest), stop) => surplus(call),
            replies => Ended { call, answers: replies.map(|replies| replies.answers) },
        }
    }

    fn take_unconfirmed(&mut self) -> Vec<Ended> {
        self.unconfirmed.take().map_or_else(Vec::new, |unconfirmed| unconfirmed.calls)
    }

    fn ask_unconfirmed_again(&mut self, stop: &dyn Fn() -> bool) -> Vec<Ended> {
        self.take_unconfirmed().into_iter().map(|ended| self.ask_alone(ended.call, stop)).collect()
    }

    /// Listens for up to `time`, and gives the unconfirmed calls if that settles them. `None` if there are none.
    fn listen(&mut self, time: Duration, stop: &dyn Fn() -> bool) -> Option<Vec<Ended>> {
        let left = self.unconfirmed.as_mut()?.silence.left();
        // An exit may have taken the place of the reply too many.
        if self.speaks_within(left.min(time), stop) || self.child.is_none() {
            return Some(self.ask_unconfirmed_again(stop));
        }
        Some(if left <= time { self.take_unconfirmed() } else { Vec::new() })
    }

    /// Drops a child that replies or exits.
    fn speaks_within(&mut self, time: Duration, stop: &dyn Fn() -> bool) -> bool {
        let Some(child) = &mut self.child else { return false };
        let heard = next_reply(child, &mut Timer::new(time), stop);
        self.child.take_if(|_| !matches!(heard, Ok(None)));
        matches!(heard, Ok(Some(_)))
    }
}

impl Process for CommandReward {
    fn has_room_for(&self, _: &Call) -> bool {
        true
    }

    fn begin(&mut self, call: Call, stop: &dyn Fn() -> bool) -> Vec<Ended> {
        let mut ended = match self.listen(Duration::ZERO, stop) {
            Some(ended) => ended,
            None if self.speaks_within(Duration::ZERO, stop) => return vec![surplus(call)],
            None => Vec::new(),
        };
        match self.ask(&call, stop) {
            Ok(Replies { answers, slowest }) => {
                let slowest_reply =
                    self.unconfirmed.as_ref().map_or(slowest, |earlier| earlier.slowest_reply.max(slowest));
                let mut calls = self.take_unconfirmed();
                calls.push(Ended { call, answers: Ok(answers) });
                let silence = Timer::new(silence_after(slowest_reply));
                self.unconfirmed = Some(Unconfirmed { calls, slowest_reply, silence });
            }
            Err(setback) if self.unconfirmed.is_none() || matches!(setback, Setback::Late(_)) => {
                ended.extend(self.ask_unconfirmed_again(stop));
                ended.push(Ended { call, answers: Err(setback) });
            }
            // An earlier call may be what ended the child.
            Err(_) => {
                ended.extend(self.ask_unconfirmed_again(stop));
                ended.push(self.ask_alone(call, stop));
            }
        }
        ended
    }

    fn wait(&mut self, stop: &dyn Fn() -> bool) -> Option<Vec<Ended>> {
        self.listen(TICK, stop)
    }
}

fn silence_after(slowest_reply: Duration) -> Duration {
    (2 * slowest_reply).clamp(SHORTEST_SILENCE, LONGEST_SILENCE)
}

fn surplus(call: Call) -> Ended {
    Ended { answers: Ok(vec![Answer::Final(Err(SURPLUS.to_owned())); call.rows.len()]), call }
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
) -> Attempt<Option<Attempt<Answer>>> {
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
fn read_reply(line: &Line) -> Option<Attempt<Answer>> {
    match line.is_cut {
        true => has_reward_key(&line.text).then(|| Err(oversized_reply())),
        false => parse_reply(&line.text).map(Ok),
    }
}

fn parse_reply(line: &str) -> Option<Answer> {
    let wrong = |value: &str| {
        Answer::Final(Err(format!("it returned {}, not a finite number or null", excerpt(value))))
    };
    let scored = |outcome: Outcome| Answer::Final(Ok(outcome.into()));
    let value = match serde_json::from_str(line) {
        Ok(Value::Object(mut fields)) => match fields.shift_remove("error") {
            Some(Value::String(cause)) => return Some(Answer::Raised(cause)),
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
        Value::Null => scored(Outcome::NoOpinion),
        Value::Bool(yes) => scored(Outcome::Value(yes.into())),
        other => {
            other.as_f64().map_or_else(|| wrong(&other.to_string()), |value| scored(Outcome::Value(value)))
        }
    })
}

/// Whether a line that does not parse was meant as a reply.
fn has_reward_key(line: &str) -> bool {
    line.starts_with('{') && (line.contains("\"reward\"") || line.contains("\"score\""))
}
