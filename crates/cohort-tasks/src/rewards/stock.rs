//! The rewards that come with TRL and Open R1, quirks included. Their options have the originals' names.

use std::collections::HashSet;
use std::f64::consts::PI;
use std::hash::Hash;

use cohort_verify::THINK;
use regex::Regex;

use super::builtin::{Builtin, Formula, Seen};
use super::spec::Options;
use crate::error::{Error, Result};

pub(super) const OPEN_R1_FORMAT: &str = r"(?sm)\A<think>\n.*\n</think>\n<answer>\n.*\n</answer>$";
const SIGNS_OF_STEPS: &str = r"Step \d+:|\A\d+\.|\n[-*]|First,|Second,|Next,|Finally,";
const ENOUGH_STEPS: f64 = 3.0;

pub(super) fn has_one_think_block(text: &str) -> bool {
    text.strip_prefix(THINK.open).is_some_and(|rest| rest.contains(THINK.close) && !rest.contains(THINK.open))
}

pub(super) fn trl_reasoning_accuracy(options: &mut Options) -> Result<Builtin> {
    let delimiters = options.texts("reasoning_delimiters")?.unwrap_or(vec![THINK.close.to_owned()]);
    if delimiters.is_empty() || delimiters.iter().any(String::is_empty) {
        return Err(Error::input("`reasoning_delimiters` must have a delimiter, and none that is empty"));
    }
    Ok(Builtin::AfterReasoning { delimiters })
}

pub(super) fn trl_cosine(options: &mut Options) -> Result<Builtin> {
    let longest = required(options.count("max_len", 1)?, "max_len")?;
    cosine(options, -1.0, move |seen| (seen.ids.len() as f64 / longest as f64).min(1.0))
}

/// It counts characters, and its cosine turns back up past `max_len`.
pub(super) fn open_r1_cosine(options: &mut Options) -> Result<Builtin> {
    let longest = options.count("max_len", 1)?.unwrap_or(1000);
    cosine(options, 0.0, move |seen| seen.characters() as f64 / longest as f64)
}

/// `progress` is 0 for an empty completion, and 1 for one of the full length.
fn cosine(
    options: &mut Options,
    usual_short_and_wrong: f64,
    progress: impl Fn(&Seen) -> f64 + Copy + Send + Sync + 'static,
) -> Result<Builtin> {
    let between = |short: f64, long: f64| {
        Formula::new(move |seen| long + 0.5 * (short - long) * (1.0 + (progress(seen) * PI).cos()))
    };
    let mut value = |key, usual| Ok::<_, Error>(options.number(key)?.unwrap_or(usual));
    Ok(Builtin::Priced {
        wrong: between(value("min_value_wrong", usual_short_and_wrong)?, value("max_value_wrong", -0.5)?),
        right: between(value("max_value_correct", 1.0)?, value("min_value_correct", 0.5)?),
        compares_step: false,
    })
}

pub(super) fn open_r1_length() -> Builtin {
    let brevity = |seen: &Seen| {
        let shortest = *seen.batch_characters.start();
        match seen.batch_characters.end() - shortest {
            0 => 0.0,
            spread => 0.5 - (seen.characters() - shortest) as f64 / spread as f64,
        }
    };
    Builtin::Priced {
        right: Formula::new(brevity),
        wrong: Formula::new(move |seen| brevity(seen).min(0.0)),
        compares_step: true,
    }
}

pub(super) fn trl_repetition_penalty(options: &mut Options) -> Result<Builtin> {
    repetition_penalty(options, |seen, size| repeated_share(seen.ids, size))
}

pub(super) fn open_r1_repetition_penalty(options: &mut Options) -> Result<Builtin> {
    repetition_penalty(options, |seen, size| {
        let text = seen.sampled.to_lowercase();
        let is_space_in_python = |c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c);
        let words = text.split(is_space_in_python).filter(|word| !word.is_empty());
        repeated_share(&Vec::from_iter(words), size)
    })
}

fn repetition_penalty(options: &mut Options, share: fn(&Seen, usize) -> f64) -> Result<Builtin> {
    let size = options.count("ngram_size", 1)?.unwrap_or(3);
    let penalty = options.number("max_penalty")?.unwrap_or(-1.0);
    if penalty > 0.0 {
        return Err(Error::input(format!("`max_penalty` is at most 0, not {penalty}")));
    }
    // The sum makes 0 of -0.
    Ok(Builtin::Formula(Formula::new(move |seen| share(seen, size) * penalty + 0.0)))
}

/// The share of the n-grams that occurred before.
fn repeated_share<T: Eq + Hash>(items: &[T], size: usize) -> f64 {
    match items.windows(size).len() {
        0 => 0.0,
        all => 1.0 - items.windows(size).collect::<HashSet<_>>().len() as f64 / all as f64,
    }
}

pub(super) fn trl_soft_overlong(options: &mut Options) -> Result<Builtin> {
    let longest = required(options.count("max_completion_len", 1)?, "max_completion_len")?;
    let slope = required(options.count("soft_punish_cache", 0)?, "soft_punish_cache")?;
    Ok(Builtin::Formula(Formula::new(move |seen| match longest.checked_sub(seen.ids.len()) {
        None => -1.0,
        Some(spare) if spare >= slope => 0.0,
        Some(spare) => -((slope - spare) as f64) / slope as f64,
    })))
}

pub(super) fn open_r1_tag_count() -> Builtin {
    let tags = ["<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>"];
    Builtin::Formula(Formula::new(move |seen| {
        tags.iter().filter(|tag| seen.text.matches(*tag).count() == 1).count() as f64 / tags.len() as f64
    }))
}

pub(super) fn open_r1_reasoning_steps() -> Builtin {
    let signs = Regex::new(SIGNS_OF_STEPS).expect("a valid pattern");
    Builtin::Formula(Formula::new(move |seen| {
        (signs.find_iter(seen.sampled).count() as f64 / ENOUGH_STEPS).min(1.0)
    }))
}

pub(super) fn open_r1_code_format(options: &mut Options) -> Result<Builtin> {
    let usual = options.text("language")?.unwrap_or("python".to_owned());
    Ok(Builtin::Formula(Formula::new(move |seen| {
        let language = seen.task.column("language").and_then(|name| name.as_str()).unwrap_or(&usual);
        let fence = format!("```{language}");
        let after_code = seen.text.strip_prefix("<think>\n").and_then(|rest| {
            let marks = ["\n</think>\n<answer>\n", &fence, "```"];
            marks.iter().try_fold(rest, |rest, mark| Some(rest.split_once(mark)?.1))
        });
        after_code.is_some_and(|rest| rest.split('\n').skip(1).any(|line| line == "</answer>")).into()
    })))
}

fn required(value: Option<usize>, key: &str) -> Result<usize> {
    value.ok_or_else(|| Error::input(format!("this reward needs a number of tokens as its option `{key}`")))
}
