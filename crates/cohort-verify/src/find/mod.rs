//! Finds the final answer: in the last box, answer tags or `####` line, and failing those in the prose.

mod choice;
mod label;
mod markup;
mod mention;
mod remark;
mod sentence;
mod tag;

pub use choice::InvalidChoices;
pub(crate) use choice::{Choices, names_option};
use markup::Marked;
pub use markup::last_box;
pub use tag::last_answer_tags;

use std::borrow::Cow;

use crate::Kind;
use crate::math::{LONGEST_ANSWER, Reading};

/// The part of a reply in which to look. Thoughts and reasons in tags count only if the rest states no answer.
pub(crate) fn statement(reply: &str) -> Cow<'_, str> {
    if tag::is_unfinished_thought(reply) {
        return "".into();
    }
    let states_answer = |text: &String| {
        let prose = sentence::plain(sentence::ending(text));
        let is_value = prose.split_whitespace().count() == 1 && remark::has_math(&prose);
        let announces = sentence::announced(&prose).is_some_and(|(answer, _)| remark::has_math(answer));
        is_value || announces || markup::marked(text).is_some()
    };
    tag::outside_working(reply).filter(states_answer).map_or(reply.into(), Cow::Owned)
}

/// For the kinds `number` and `math`.
pub(crate) fn final_answer(reply: &str, kind: Kind) -> Option<String> {
    let answer = match markup::marked(reply) {
        Some(marked) if marked.text().len() > LONGEST_ANSWER => return None,
        Some(Marked::Boxed(answer)) => boxed_sentence(&answer, kind).unwrap_or(answer),
        Some(Marked::Delimited(text)) => {
            let text = sentence::plain(text);
            let statement = sentence::trim(remark::without_closing(&text));
            stated(statement, kind)
                .filter(|_| !is_prose(statement))
                .or_else(|| in_prose(&text, kind))
                .unwrap_or(text)
        }
        None => in_prose(&sentence::plain(sentence::ending(reply)), kind)?,
    };
    usable(&answer)
}

pub(crate) fn gold_answer(gold: &str) -> Option<String> {
    usable(markup::marked_in_gold(gold).as_ref().map_or(gold, Marked::text))
}

/// Whether `text` has more plain words than any answer.
pub(crate) fn is_prose(text: &str) -> bool {
    const MOST_WORDS: usize = 12;
    let is_word = |word: &&str| word.len() > 1 && word.bytes().all(|letter| letter.is_ascii_alphabetic());
    text.split_whitespace().filter(is_word).count() > MOST_WORDS
}

/// Whether `text` is a map, or a list of maps, as JSON or Python writes it.
pub(crate) fn is_record(text: &str) -> bool {
    let inside = text.trim_start_matches(['[', ' ', '\n']).strip_prefix('{');
    inside.is_some_and(|inside| inside.trim_start().starts_with(['"', '\'']) && inside.contains(':'))
}

/// `["18", "eighteen"]`, unlike the interval `[1, 2]`.
pub(crate) fn is_list_of_texts(text: &str) -> bool {
    text.starts_with('[') && text.trim_start_matches(['[', ' ', '\n']).starts_with(['"', '\''])
}

fn usable(answer: &str) -> Option<String> {
    Some(answer.trim()).filter(|answer| (1..=LONGEST_ANSWER).contains(&answer.len())).map(String::from)
}

/// The answer in `\boxed{\text{The answer is } 5}`. For `math`, other text may be the answer itself.
fn boxed_sentence(inside: &str, kind: Kind) -> Option<String> {
    let text = inside.starts_with("\\text{").then(|| sentence::plain(&markup::unwrap_text(inside)))?;
    (kind == Kind::Number || sentence::announced(&text).is_some()).then(|| in_prose(&text, kind))?
}

/// `statement`, if it is an answer and nothing else.
fn stated(statement: &str, kind: Kind) -> Option<String> {
    let is_phrase =
        kind == Kind::Math && sentence::words(statement).filter(|word| word.len() > 1).count() <= 2;
    let may_be_answer =
        kind == Kind::Math || statement.split_whitespace().count() == 1 || sentence::has_digit(statement);
    (!statement.is_empty() && may_be_answer && (is_phrase || Reading::of(statement).is_math()))
        .then(|| statement.to_string())
}

fn in_prose(text: &str, kind: Kind) -> Option<String> {
    let text = remark::without_closing(text);
    if let Some((statement, after)) = sentence::announced(text) {
        let is_value = sentence::has_digit(statement) || !sentence::has_digit(after);
        let answer = stated(statement, kind).filter(|_| is_value);
        // A whole sentence after "Answer:" may only be the start of the working.
        let answer =
            answer.or_else(|| mention::conclusion(statement, kind).filter(|_| !sentence::has_digit(after)));
        if answer.is_some() {
            return answer;
        }
    }
    let mut sentences = sentence::split(text).into_iter().rev();
    match kind {
        Kind::Number => {
            let last = sentences.find(|sentence| sentence::has_digit(sentence))?;
            mention::conclusion(sentence::without_remark(last), kind)
        }
        _ => {
            let last = sentence::main_clause(sentences.next()?);
            let predicate = || stated(sentence::trim(last.rsplit_once(" is ")?.1), kind);
            (!sentence::has_digit(last)).then(predicate).flatten().or_else(|| mention::conclusion(last, kind))
        }
    }
}
