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
    "don t",
    "do not",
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
const HEADINGS: [&str; 6] = ["note", "check", "verification", "tip", "source", "reference"];
const COURTESIES: [&str; 10] =
    ["fun", "hope", "luck", "thanks", "welcome", "glad", "cheers", "regards", "enjoy", "happy"];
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
/// The words for the reader.
const READER: &[&str] = &["you", "your"];
/// A sentence that opens with one of these tells the reader what to do, and calculates nothing.
const DIRECTIVES: &[&str] =
    &["see", "read", "refer", "consult", "visit", "try", "ask", "remember", "always", "keep"];
/// A number after one of these names a part of some text.
const LABELS: &[&str] = &[
    "section",
    "chapter",
    "theorem",
    "lemma",
    "figure",
    "appendix",
    "exercise",
    "lesson",
    "question",
    "problem",
    "reference",
];
/// What a reply counts or dates when it speaks of itself.
const OWN_WORK: &[&str] =
    &["steps", "tries", "attempts", "method", "methods", "problem", "solve", "solved", "solution"];
/// With one of these, a sentence arrives at its number.
const RESULTS: &[&str] = &[
    "get", "gets", "got", "gives", "leaves", "makes", "means", "equals", "need", "needs", "total", "find",
    "found",
];
/// So does one whose number follows one of these.
const LINKS: &[&str] = &["is", "are", "was", "were", "be", "has", "have"];
/// These put what came before in doubt.
const DOUBTS: &[&str] = &["wrong", "incorrect", "impossible", "contradiction", "unsure", "maybe", "perhaps"];
/// "t" is the end of "isn't".
const NEGATIONS: &[&str] = &["no", "not", "t", "cannot"];
/// Denied, these do the same.
const VALIDITY: &[&str] = &[
    "hold",
    "right",
    "correct",
    "work",
    "sure",
    "possible",
    "valid",
    "true",
    "be",
    "solution",
    "solutions",
    "answer",
    "know",
    "tell",
    "satisfy",
    "finished",
    "done",
];
/// A sentence that opens with one of these goes on with the work, unless it turns to the reader.
const SEQUELS: &[&str] = &["finally", "next", "now", "then", "first", "but", "however", "or"];
/// So does one in which "we" or "I" do one of these.
const PLANS: &[&str] =
    &["must", "need", "still", "find", "compute", "calculate", "substitute", "get", "have"];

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
        return (opens_as_remark(sentence) || only_mentions_numbers(sentence)) && !states_answer;
    }
    opens_as_remark(sentence) || has_word(sentence, &COURTESIES) || adds_nothing(sentence)
}

/// "See section 2." or "This took me 2 tries.", but neither "She stops at page 42." nor "I get 42."
fn only_mentions_numbers(sentence: &str) -> bool {
    let is_link = sentence.contains("://");
    let has_formula = sentence.contains(['$', '\\', '=']) && !is_link;
    let is_linked = |lead: &str| lead.ends_with(':') || is_among(lead, LINKS);
    let has_result =
        sentence::concludes(sentence) || has_word(sentence, RESULTS) || number_leads(sentence).any(is_linked);
    if has_formula || has_result || has_word(sentence, &RETRACTIONS) || has_word(sentence, DOUBTS) {
        return false;
    }
    let in_brackets = sentence.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    let is_aside =
        in_brackets.is_some_and(|aside| aside.starts_with(char::is_uppercase) && words(aside).count() > 1);
    let is_citation = sentence.starts_with("[1] ");
    let has_only_labels = has_digit(sentence) && number_leads(sentence).all(|lead| has_word(lead, LABELS));
    let is_about_reply = has_word(sentence, &["this", "i", "me", "you"]) && has_word(sentence, OWN_WORK);
    is_link
        || is_aside
        || is_citation
        || is_about_reply
        || opens_with(sentence, DIRECTIVES)
        || has_only_labels
}

/// The word before each number.
fn number_leads(sentence: &str) -> impl Iterator<Item = &str> {
    let leads = std::iter::once("").chain(sentence.split_whitespace());
    leads.zip(sentence.split_whitespace()).filter(|(_, word)| has_digit(word)).map(|(lead, _)| lead)
}

fn opens_with(sentence: &str, listed: &[&str]) -> bool {
    words(sentence).next().is_some_and(|word| is_among(word, listed))
        && !sentence.starts_with(char::is_numeric)
}

fn opens_as_remark(sentence: &str) -> bool {
    let is_opening = |opening: &&str| {
        let mut own = words(sentence);
        opening.split(' ').all(|word| own.next().is_some_and(|own| own.eq_ignore_ascii_case(word)))
    };
    let heading = sentence.split_once(':').map(|(heading, _)| heading.trim_matches(['(', '*', '_', ' ']));
    let is_assurance = has_word(sentence, &["sure", "confident"]) && sentence.contains('%');
    (OPENINGS.iter().any(is_opening) && !sentence.starts_with(char::is_numeric))
        || heading.is_some_and(|heading| is_among(heading, &HEADINGS))
        || is_assurance
}

/// Of a sentence with no mathematics. Any finished one adds nothing, unless it doubts, goes on or answers in words.
fn adds_nothing(sentence: &str) -> bool {
    let is_finished = !sentence.ends_with(|last: char| last.is_alphanumeric() || last == ':' || last == ',');
    let is_about_reply =
        has_word(sentence, &METHODS) || has_word(sentence, &REFERENCES) || words(sentence).count() <= 3;
    let approves =
        is_about_reply && words(sentence).next_back().is_some_and(|last| is_among(last, &APPROVALS));
    let is_advice =
        has_word(sentence, READER) || opens_with(sentence, DIRECTIVES) || has_word(sentence, &["try"]);
    let is_settled = !doubts(sentence) && (is_advice || !goes_on(sentence));
    is_settled && (approves || (is_finished && !answers_in_words(sentence)))
}

/// "That is wrong." or "This cannot hold.", but not "No further steps are needed."
fn doubts(sentence: &str) -> bool {
    let denies =
        has_word(sentence, NEGATIONS) && has_word(sentence, VALIDITY) && !opens_with(sentence, DIRECTIVES);
    denies || has_word(sentence, DOUBTS) || has_word(sentence, &RETRACTIONS)
}

/// "Next comes the area." or "We must still find it."
fn goes_on(sentence: &str) -> bool {
    opens_with(sentence, SEQUELS) || (has_word(sentence, &["we", "i", "let"]) && has_word(sentence, PLANS))
}

/// "It is odd." or "So Ann wins.", but not "Practice is important."
fn answers_in_words(sentence: &str) -> bool {
    let has_predicate = sentence.rsplit_once(" is ").is_some_and(|(subject, predicate)| {
        has_word(subject, &["it", "this", "that", "the", "he", "she"]) && words(predicate).count() <= 2
    });
    (sentence::concludes(sentence) && !has_word(sentence, &["how"]))
        || sentence::announced(sentence).is_some()
        || (has_predicate && !has_word(sentence, &METHODS) && !sentence.ends_with('?'))
}

/// Whether it has a number, a formula, or a letter that stands for an option or a variable.
pub fn has_math(sentence: &str) -> bool {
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
