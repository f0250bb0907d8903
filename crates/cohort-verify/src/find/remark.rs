//! Closing remarks: what a reply says after it has given its answer.

use super::sentence::{self, RETRACTIONS, has_digit, has_word, is_among, words};

/// Whatever follows one of these is addressed to the reader, or comments on the answer.
const OPENINGS: &[&str] = &[
    "let me know",
    "please",
    "just let",
    "feel free",
    "i hope",
    "hope this",
    "hope that",
    "hope it",
    "good luck",
    "have a nice",
    "have a great",
    "have a good",
    "thank",
    "thanks",
    "would you like",
    "do you",
    "is there anything",
    "if you have any",
    "if you have more",
    "if you d like",
    "if you would like",
    "don t hesitate",
    "happy to",
    "i m happy",
    "i can help",
    "i can explain",
    "i can show",
    "i checked",
    "i double checked",
    "i verified",
    "i have checked",
    "i have verified",
    "to check",
    "to verify",
    "you can check",
    "you can verify",
    "confidence",
    "p s",
];
/// The same, before a colon.
const HEADINGS: [&str; 5] = ["note", "check", "verification", "tip", "source"];
const COURTESIES: [&str; 9] =
    ["hope", "luck", "thanks", "welcome", "glad", "cheers", "regards", "enjoy", "happy"];
/// Whatever is said of these is no answer.
const METHODS: [&str; 7] =
    ["reasoning", "explanation", "approach", "method", "working", "calculation", "anything"];
/// A sentence with one of these speaks of the reply, and not of the problem.
const REFERENCES: [&str; 14] = [
    "this",
    "that",
    "it",
    "i",
    "me",
    "you",
    "your",
    "answer",
    "solution",
    "result",
    "problem",
    "question",
    "everything",
    "steps",
];
/// Said of the answer, or on their own, these are no answer themselves.
const APPROVALS: [&str; 21] = [
    "correct",
    "right",
    "all",
    "it",
    "done",
    "complete",
    "solved",
    "verified",
    "confirmed",
    "consistent",
    "expected",
    "answer",
    "solution",
    "result",
    "form",
    "helpful",
    "clear",
    "easy",
    "simple",
    "great",
    "qed",
];
/// With one of these, the work is unfinished or in doubt.
const RESERVATIONS: [&str; 19] = [
    "finally",
    "next",
    "now",
    "then",
    "must",
    "still",
    "first",
    "find",
    "but",
    "however",
    "no",
    "not",
    "t",
    "cannot",
    "wrong",
    "incorrect",
    "impossible",
    "maybe",
    "or",
];

/// `text` up to its closing remarks. They are only remarks if something before them could be the answer.
pub fn without_closing(text: &str) -> &str {
    let mut end = text.len();
    let mut has_value = false;
    let mut previous = None::<&str>;
    let mut rest = text;
    while let Some((sentence, after)) = sentence::first(rest) {
        let may_be_remark =
            previous.is_some_and(|previous| !leads_in(previous)) && (has_value || !has_math(sentence));
        if !(may_be_remark && is_remark(sentence)) {
            end = text.len() - after.len();
        }
        has_value |= has_math(sentence);
        previous = Some(sentence);
        rest = after;
    }
    &text[..end]
}

/// Whether `text` says nothing but closing remarks.
pub fn is_all(text: &str) -> bool {
    sentence::split(sentence::ending(text)).into_iter().all(is_remark)
}

/// Whether the answer may be on the next line.
fn leads_in(sentence: &str) -> bool {
    sentence.ends_with(':')
        || sentence.split(' ').next_back().is_some_and(|last| is_among(last, &["is", "are", "answer"]))
}

fn is_remark(sentence: &str) -> bool {
    if has_math(sentence) {
        let states_answer = sentence::announced(sentence).is_some_and(|(statement, _)| has_math(statement));
        let counts_steps =
            has_word(sentence, &["steps"]) && has_word(sentence, &["solved", "solve", "solution"]);
        return (opens_as_remark(sentence) || counts_steps) && !states_answer;
    }
    opens_as_remark(sentence) || has_word(sentence, &COURTESIES) || adds_nothing(sentence)
}

fn opens_as_remark(sentence: &str) -> bool {
    let opens_with = |opening: &&str| {
        let mut own = words(sentence);
        opening.split(' ').all(|word| own.next().is_some_and(|own| own.eq_ignore_ascii_case(word)))
    };
    let heading = sentence.split_once(':').map(|(heading, _)| heading.trim_matches(['(', '*', '_', ' ']));
    let is_assurance = has_word(sentence, &["sure", "confident"]) && sentence.contains('%');
    (OPENINGS.iter().any(opens_with) && !sentence.starts_with(char::is_numeric))
        || heading.is_some_and(|heading| is_among(heading, &HEADINGS))
        || is_assurance
}

/// Of a sentence with no mathematics: "That is all." or "Keep it up!", but neither "It is odd." nor "Next we must find the area."
fn adds_nothing(sentence: &str) -> bool {
    let approves = words(sentence).next_back().is_some_and(|last| is_among(last, &APPROVALS));
    let is_finished = !sentence.ends_with(|last: char| last.is_alphanumeric() || last == ':' || last == ',');
    let is_about_method = has_word(sentence, &METHODS);
    let has_predicate =
        sentence.rsplit_once(" is ").is_some_and(|(_, predicate)| words(predicate).count() <= 2);
    let states_something = sentence::concludes(sentence)
        || sentence::announced(sentence).is_some()
        || (has_predicate && !is_about_method);
    let is_working = has_word(sentence, &["we"]);
    let is_about_reply = is_about_method || has_word(sentence, &REFERENCES) || words(sentence).count() <= 3;
    let is_settled = !has_word(sentence, &RESERVATIONS) && !has_word(sentence, &RETRACTIONS);
    is_settled && ((approves && is_about_reply) || (is_finished && !states_something && !is_working))
}

/// Whether it has a number, a formula, or a letter that stands for an option or a variable.
fn has_math(sentence: &str) -> bool {
    let is_letter =
        |(at, word): (usize, &str)| match word.trim_matches(|mark: char| mark.is_ascii_punctuation()) {
            "I" => false,
            "a" | "A" if at == 0 || word == "a" => word.len() > 1,
            word => word.len() == 1,
        };
    has_digit(sentence)
        || sentence.contains(['$', '\\', '=', 'π', '√', '∞'])
        || sentence.split_whitespace().enumerate().any(is_letter)
}
