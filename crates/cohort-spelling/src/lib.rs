//! Which known name a mistyped one stands for. Internal to Cohort: it may change freely.
//!
//! A wrong hint costs the reader more than none, so names are judged by the part in which they differ. A long common
//! beginning does not make `rollout.stop` a misspelling of `rollout.top_p`.

/// In shorter names, few slips can be told from other names.
const SHORTEST_SLIP: usize = 4;
/// The same for a letter that is replaced: `top_a` and `top_k`, `text` and `test`.
const SHORTEST_WITH_WRONG_LETTER: usize = 5;
/// A word of this length may still have a letter too few or too many, or be the larger part of another.
const SHORTEST_WORD: usize = 3;
/// Policy optimisation. Such a name is an acronym, in which any other letter makes another method: `dpo` and `dapo`.
const END_OF_ACRONYM: &str = "po";
const KEYBOARD_ROWS: [&str; 3] = ["qwertyuiop", "asdfghjkl", "zxcvbnm"];
/// The letters that the differing words need before two edits are a slip. `min` in `min_tokens` is not one of `max`.
const SHORTEST_WITH_TWO_EDITS: usize = 7;
const SHORTEST_ABBREVIATION: usize = 4;
/// A name must have this many letters to be known with an ending or a word added, and those may have no more.
const STEM_LETTERS: usize = 5;
/// More names than this are a list, and no hint.
const MOST_SUGGESTIONS: usize = 4;

/// How far a typed name is from one that it may stand for. The closest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    /// This many letters are missing, extra, wrong or swapped. Case, `-` and `_` do not count.
    Slip(usize),
    /// The name was cut short: `temp` for `temperature`.
    Abbreviation,
    /// The name was drawn out: `distillation` for `distill`.
    Extension,
}

impl Gap {
    pub fn is_slip(&self) -> bool {
        matches!(self, Self::Slip(_))
    }
}

/// `None` if `typed` is another name than `known`.
pub fn gap(typed: &str, known: &str) -> Option<Gap> {
    let [typed, known] = [typed, known].map(str::to_lowercase);
    let [typed, known] = differing_parts([&typed, &known], &['.']).map(|parts| parts.join("."));
    let [words, known_words] =
        differing_parts([&typed, &known], &['.', '_', '-']).map(|words| words.concat());
    let word_letters = words.chars().count();
    let has_other_short_word =
        word_letters < SHORTEST_SLIP && words.chars().next() != known_words.chars().next();
    let [typed, known] = [typed, known].map(|name| name.replace(['_', '-'], ""));
    let letters = typed.chars().count();
    let missing = known.chars().count().abs_diff(letters);

    let is_word = !typed.ends_with(END_OF_ACRONYM);

    let is_slip = |edits: &usize| match edits {
        0 => true,
        1 if missing == 0 && strsim::hamming(&typed, &known) == Ok(2) => is_word || letters >= SHORTEST_SLIP,
        _ if has_other_short_word => false,
        1 if missing == 0 => {
            letters >= SHORTEST_WITH_WRONG_LETTER
                || is_word && letters >= SHORTEST_SLIP && is_next_key(&typed, &known)
        }
        1 => letters >= if is_word { SHORTEST_WORD } else { SHORTEST_SLIP },
        2 => word_letters >= SHORTEST_WITH_TWO_EDITS,
        _ => false,
    };
    let slip = (missing <= 2).then(|| strsim::osa_distance(&typed, &known)).filter(is_slip).map(Gap::Slip);
    let is_telling = letters >= SHORTEST_ABBREVIATION || letters >= SHORTEST_WORD && missing <= letters;
    let has_stem = missing <= STEM_LETTERS && letters >= missing + STEM_LETTERS;
    slip.or((is_telling && known.starts_with(&typed)).then_some(Gap::Abbreviation))
        .or((has_stem && typed.starts_with(&known)).then_some(Gap::Extension))
}

/// Whether the letter in which two names differ lies beside the other in a row of the keyboard.
fn is_next_key(typed: &str, known: &str) -> bool {
    let are_neighbours = |(a, b)| {
        let pairs = [String::from_iter([a, b]), String::from_iter([b, a])];
        KEYBOARD_ROWS.iter().any(|row| pairs.iter().any(|pair| row.contains(pair)))
    };
    typed.chars().zip(known.chars()).any(are_neighbours)
}

/// Both names, cut at `separators`, without the parts with which both begin or end.
fn differing_parts<'a>(names: [&'a str; 2], separators: &[char]) -> [Vec<&'a str>; 2] {
    let [typed, known] = names.map(|name| Vec::from_iter(name.split(separators)));
    let leading = typed.iter().zip(&known).take_while(|(a, b)| a == b).count();
    let rests = [&typed[leading..], &known[leading..]];
    let trailing = rests[0].iter().rev().zip(rests[1].iter().rev()).take_while(|(a, b)| a == b).count();
    rests.map(|rest| rest[..rest.len() - trailing].to_vec())
}

/// "did you mean a or b?", of the `known` names that are closest to `typed`, if any is close.
pub fn hint<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    hint_among(known.into_iter().filter_map(|name| Some((gap(typed, name)?, name.to_owned()))))
}

/// The same, for names that have been measured, and are written as they should be shown.
pub fn hint_among(candidates: impl IntoIterator<Item = (Gap, String)>) -> Option<String> {
    let candidates = Vec::from_iter(candidates);
    let least = candidates.iter().map(|(gap, _)| *gap).min()?;
    let mut names = Vec::new();
    for (gap, name) in candidates {
        if gap == least && !names.contains(&name) {
            names.push(name);
        }
    }
    match &names[..] {
        [name] => Some(format!("did you mean {name}?")),
        [others @ .., last] if names.len() <= MOST_SUGGESTIONS => {
            Some(format!("did you mean {} or {last}?", others.join(", ")))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_or_an_abbreviation_is_near() {
        for (typed, known, expected) in [
            ("MC-GRPO", "mc_grpo", Gap::Slip(0)),
            ("gpro", "grpo", Gap::Slip(1)),
            ("step", "steps", Gap::Slip(1)),
            ("actor.eps_clp", "actor.eps_clip", Gap::Slip(1)),
            ("optimiser.lr", "optimizer.lr", Gap::Slip(1)),
            ("tempreture", "temperature", Gap::Slip(2)),
            ("réponce", "réponse", Gap::Slip(1)),
            ("rollout.temp", "rollout.temperature", Gap::Abbreviation),
            ("sed", "seed", Gap::Slip(1)),
            ("lora.ranl", "lora.rank", Gap::Slip(1)),
            ("optimizer.rl", "optimizer.lr", Gap::Slip(1)),
            ("box", "boxed", Gap::Abbreviation),
            ("exact_match", "exact", Gap::Extension),
        ] {
            assert_eq!(gap(typed, known), Some(expected), "{typed}");
        }
    }

    #[test]
    fn another_name_is_not() {
        for (typed, known) in [
            ("rollout.stop", "rollout.top_p"),
            ("actor_rollout_ref.rollout.top_a", "actor_rollout_ref.rollout.top_k"),
            ("rollout.min_tokens", "rollout.max_tokens"),
            ("ppo", "cppo"),
            ("ppo-gsm8k", "cppo-gsm8k"),
            ("dpo", "dapo"),
            ("gmpo", "grpo"),
            ("gtpo", "grpo"),
            ("rollout.stop_token_ids", "rollout.stop"),
            ("reinforce_plus_plus", "reinforce"),
            ("data.text", "data.test"),
            ("", "a"),
        ] {
            assert_eq!(gap(typed, known), None, "{typed}");
        }
    }

    #[test]
    fn a_hint_names_all_that_are_closest_unless_they_are_many() {
        assert_eq!(hint("beta", ["betamax", "beta1", "beta2"]).unwrap(), "did you mean beta1 or beta2?");
        assert_eq!(hint("beta", ["beta1", "beta2", "beta3", "beta4", "beta5"]), None);
        assert_eq!(hint("beta", ["gamma"]), None);
    }
}
