//! The rewards that need no code from the user.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use cohort_verify::{Kind, Reply, THINK, Verdict, Verifier, last_answer_tags, last_box};
use regex::Regex;

use super::lane::{Judgement, guarded};
use super::spec::Options;
use super::{ScoringRequest, json, published, stock};
use crate::countdown;
use crate::episode::{Episode, Outcome, Part, Task, Turn};
use crate::error::{Error, Result};

type Build = fn(&mut Options) -> Result<Builtin>;

pub(super) const ALL: &[(&str, Build)] = &[
    ("number", |_| Ok(verified(Verifier::new(Kind::Number), 1.0))),
    ("math", |_| Ok(verified(Verifier::new(Kind::Math), 1.0))),
    ("choice", choice),
    ("exact", |options| Ok(Builtin::Exact { ignore_case: options.switch("ignore_case")?.unwrap_or(false) })),
    ("json", |_| Ok(Builtin::Json)),
    ("countdown", |options| Ok(Builtin::Countdown { is_graded: options.switch("graded")?.unwrap_or(false) })),
    ("think_answer", |_| Ok(Builtin::Shape(has_think_then_answer))),
    ("boxed", |_| Ok(Builtin::Shape(has_box))),
    ("regex", regex),
    ("length", length),
    ("mc_grpo_gsm8k", |_| Ok(Builtin::Published(Kind::Number, published::mc_grpo_gsm8k))),
    ("mc_grpo_gsm8k_eval", |_| Ok(Builtin::Published(Kind::Number, published::mc_grpo_gsm8k_eval))),
    ("mc_grpo_math", |_| Ok(verified(Verifier::new(Kind::Math), 2.0))),
    ("mc_grpo_boxed", |_| pattern(published::MC_GRPO_BOXED, 1.0, 0.0)),
    ("cppo_format", |_| pattern(published::CPPO_FORMAT, 1.0, 0.0)),
    ("trinity_accuracy", |_| Ok(Builtin::Published(Kind::Math, published::trinity_accuracy))),
    ("trinity_format", |_| pattern(published::TRINITY_FORMAT, 0.1, -0.1)),
    ("trl_reasoning_accuracy", stock::trl_reasoning_accuracy),
    ("trl_cosine", stock::trl_cosine),
    ("trl_think_format", |_| Ok(Builtin::Shape(stock::has_one_think_block))),
    ("trl_repetition_penalty", stock::trl_repetition_penalty),
    ("trl_soft_overlong", stock::trl_soft_overlong),
    ("open_r1_cosine", stock::open_r1_cosine),
    ("open_r1_length", |_| Ok(stock::open_r1_length())),
    ("open_r1_format", |_| pattern(stock::OPEN_R1_FORMAT, 1.0, 0.0)),
    ("open_r1_code_format", stock::open_r1_code_format),
    ("open_r1_tag_count", |_| Ok(stock::open_r1_tag_count())),
    ("open_r1_reasoning_steps", |_| Ok(stock::open_r1_reasoning_steps())),
    ("open_r1_repetition_penalty", stock::open_r1_repetition_penalty),
];

#[derive(Clone, Debug)]
pub(crate) enum Builtin {
    Verified {
        verifier: Verifier,
        points: f64,
    },
    Exact {
        ignore_case: bool,
    },
    Json,
    Countdown {
        is_graded: bool,
    },
    /// An answer check with rules of its own, from the gold answer and the completion.
    Published(Kind, fn(&str, &str) -> Part),
    /// `math` on what follows the first of these that occurs, and wrong if none does.
    AfterReasoning {
        delimiters: Vec<String>,
    },
    /// `math`, with a formula for the worth of each verdict.
    Priced {
        right: Formula,
        wrong: Formula,
        /// Whether a completion's worth depends on the others of its step.
        compares_step: bool,
    },
    Formula(Formula),
    Shape(fn(&str) -> bool),
    Pattern {
        regex: Regex,
        found: f64,
        missing: f64,
    },
    Length {
        target: f64,
        scale: f64,
    },
}

/// A completion, as a formula gets it.
pub(crate) struct Seen<'a> {
    pub task: &'a Task,
    /// With the `<think>` that the prompt opened, if it did.
    pub text: &'a str,
    pub sampled: &'a str,
    pub ids: &'a [u32],
    /// From the shortest completion of its batch to the longest.
    pub batch_characters: &'a RangeInclusive<usize>,
}

impl Seen<'_> {
    pub fn characters(&self) -> usize {
        self.sampled.chars().count()
    }
}

#[derive(Clone)]
pub(crate) struct Formula(Arc<dyn Fn(&Seen) -> f64 + Send + Sync>);

impl Formula {
    pub fn new(formula: impl Fn(&Seen) -> f64 + Send + Sync + 'static) -> Self {
        Self(Arc::new(formula))
    }
}

impl fmt::Debug for Formula {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a formula")
    }
}

impl Builtin {
    pub(super) fn judge_batch(&self, batch: &ScoringRequest) -> Vec<Judgement> {
        let lengths = || batch.rows().map(|(_, episode)| episode.completion().0.chars().count());
        let batch_characters = &(lengths().min().unwrap_or(0)..=lengths().max().unwrap_or(0));
        let judge = |(task, episode): (&Task, &Episode)| {
            let (sampled, ids) = episode.completion();
            // TRL's formulas count all that follows a tool user's prompt.
            let is_whole = matches!(self, Self::Formula(_)) && episode.ending.tool_use.is_some();
            let all_ids = is_whole.then(|| episode.ids_after_prompt());
            let ids = all_ids.as_deref().unwrap_or(ids);
            let text = &episode.turns.last().map(Turn::whole_text).unwrap_or_default();
            guarded(|| Ok(self.judge(&Seen { task, text, sampled, ids, batch_characters })))
        };
        batch.rows().map(judge).collect()
    }

    fn judge(&self, seen: &Seen) -> Part {
        let Seen { task, text, sampled, ids, .. } = *seen;
        let value = |value| Outcome::Value(value).into();
        match self {
            Self::Formula(formula) => value(formula.0(seen)),
            Self::Shape(holds) => value(holds(text).into()),
            // Its author may have written it with or without the tag that the prompt opens.
            Self::Pattern { regex, found, missing } => {
                value(if regex.is_match(text) || regex.is_match(sampled) { *found } else { *missing })
            }
            Self::Length { target, scale } => {
                value(0.0 - ((ids.len() as f64 - target).abs() / scale).min(1.0))
            }
            _ => {
                let gold = task.answer.as_deref().filter(|gold| self.could_judge(gold));
                let Some(mut part) = gold.and_then(|gold| self.check(gold, text)) else {
                    return Outcome::NoOpinion.into();
                };
                if let Self::Priced { right, wrong, .. } = self {
                    let price = if part.correct == Some(true) { right } else { wrong };
                    part.outcome = Outcome::Value(price.0(seen));
                }
                part
            }
        }
    }

    /// `None` from a reward that is no answer check.
    fn check(&self, gold: &str, text: &str) -> Option<Part> {
        match self {
            Self::Verified { verifier, points } => Some(earned(*points, verifier.judge(gold, text))),
            Self::Published(_, check) => Some(check(gold, text)),
            Self::Exact { .. } => {
                let answer = Reply::read(text).answer;
                let tagged = last_answer_tags(&answer).unwrap_or(&answer);
                let narrowed = last_box(tagged).unwrap_or(tagged).trim();
                // The gold answer may itself be markup.
                let stated = if self.same_answer(gold, answer.trim()) { answer.trim() } else { narrowed };
                let extracted = (!stated.is_empty()).then(|| stated.to_owned());
                Some(earned(1.0, Verdict { correct: self.same_answer(gold, stated), extracted }))
            }
            Self::Json => Some(earned(1.0, json::judge(gold, text))),
            Self::Countdown { is_graded } => Some(countdown::check::judge(gold, text, *is_graded)),
            Self::AfterReasoning { delimiters } => {
                let after = |mark: &String| text.split(mark.as_str()).skip(1).last();
                Some(earned(
                    1.0,
                    self.verifier()?.judge(gold, delimiters.iter().find_map(after).unwrap_or("")),
                ))
            }
            Self::Priced { .. } => Some(earned(1.0, self.verifier()?.judge(gold, text))),
            Self::Formula(_) | Self::Shape(_) | Self::Pattern { .. } | Self::Length { .. } => None,
        }
    }

    pub(super) fn is_answer_check(&self) -> bool {
        !matches!(self, Self::Formula(_) | Self::Shape(_) | Self::Pattern { .. } | Self::Length { .. })
    }

    /// False for a gold answer that no completion could match: a word where a number is wanted, or a map.
    pub(crate) fn can_judge(&self, gold: &str) -> bool {
        let is_earned_by = |text: &str| self.check(gold, text).is_none_or(|part| part.correct == Some(true));
        match self {
            Self::Published(kind, _) => {
                Verifier::new(*kind).can_match(gold)
                    && [format!("<answer>{gold}</answer>"), format!("\\boxed{{{gold}}}")]
                        .iter()
                        .any(|text| is_earned_by(text))
            }
            _ => self.verifier().map_or_else(|| is_earned_by(gold), |verifier| verifier.can_match(gold)),
        }
    }

    /// The looser test by which the first release kept rows. Runs that it stored must keep the same ones.
    pub(crate) fn could_judge(&self, gold: &str) -> bool {
        self.verifier().is_none_or(|verifier| verifier.gold(gold).is_some())
    }

    pub(super) fn same_answer(&self, a: &str, b: &str) -> bool {
        match self {
            Self::Exact { ignore_case: true } => a.to_lowercase() == b.to_lowercase(),
            Self::Json => json::judge(a, b).correct,
            _ => a == b || self.verifier().is_some_and(|verifier| verifier.same(a, b)),
        }
    }

    fn verifier(&self) -> Option<Verifier> {
        match self {
            Self::Verified { verifier, .. } => Some(verifier.clone()),
            Self::Published(kind, _) => Some(Verifier::new(*kind)),
            Self::AfterReasoning { .. } | Self::Priced { .. } => Some(Verifier::new(Kind::Math)),
            _ => None,
        }
    }
}

/// `points` for a right answer, and 0 for a wrong one.
pub(super) fn earned(points: f64, Verdict { correct, extracted }: Verdict) -> Part {
    Part { correct: Some(correct), extracted, ..Outcome::Value(if correct { points } else { 0.0 }).into() }
}

fn verified(verifier: Verifier, points: f64) -> Builtin {
    Builtin::Verified { verifier, points }
}

fn choice(options: &mut Options) -> Result<Builtin> {
    let verifier = match options.text("choices")? {
        Some(letters) => Verifier::with_choices(&letters).map_err(Error::input)?,
        None => Verifier::new(Kind::Choice),
    };
    Ok(verified(verifier, 1.0))
}

fn regex(options: &mut Options) -> Result<Builtin> {
    let missing =
        || Error::input("the reward `regex` needs a pattern, as in {use: regex, pattern: '^Answer:'}");
    pattern(&options.text("pattern")?.ok_or_else(missing)?, 1.0, 0.0)
}

fn pattern(pattern: &str, found: f64, missing: f64) -> Result<Builtin> {
    let regex = Regex::new(pattern)
        .map_err(|cause| Error::input(format!("a reward's pattern is invalid: {cause}")))?;
    Ok(Builtin::Pattern { regex, found, missing })
}

fn length(options: &mut Options) -> Result<Builtin> {
    let target = options.number("target")?.unwrap_or(0.0);
    let scale = options.number("scale")?.unwrap_or(1000.0);
    if target < 0.0 || scale <= 0.0 {
        return Err(Error::input("the reward `length` needs a `target` of at least 0 and a `scale` above 0"));
    }
    Ok(Builtin::Length { target, scale })
}

fn has_box(text: &str) -> bool {
    last_box(&Reply::read(text).answer).is_some_and(|inside| !inside.trim().is_empty())
}

/// One think block, then one answer block that is not empty, and only white space around them.
fn has_think_then_answer(text: &str) -> bool {
    let Reply { answer, .. } = Reply::read(text);
    let inside = answer.trim().strip_prefix("<answer>").and_then(|rest| rest.strip_suffix("</answer>"));
    text.trim_start().starts_with(THINK.open)
        && [THINK.open, THINK.close, "<answer>", "</answer>"].iter().all(|tag| text.matches(tag).count() == 1)
        && inside.is_some_and(|inside| !inside.trim().is_empty())
}
