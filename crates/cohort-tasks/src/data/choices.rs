//! Multiple choice: where a file keeps its options, and how they are shown.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::literal::structured;
use super::rows::{Row, Rows, is_blank};
use crate::episode::{column, same_name};

const LETTERS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";
const LIST_NAMES: [&str; 6] =
    ["choices", "options", "question.choices", "answer_choices", "answer_options", "endings"];
/// These hold options only if the answer must be a letter.
const VAGUE_LIST_NAMES: [&str; 3] = ["candidates", "alternatives", "multiple_choice_targets"];
/// What precedes the letter or number of a column that holds one option, as in `option_a`, `opa` and `sol1`.
const COLUMN_STEMS: [&str; 7] = ["option", "choice", "answer", "opt", "op", "ending", "sol"];

pub(super) fn letter(position: usize) -> &'static str {
    &LETTERS[position..=position]
}

/// The columns that hold a file's options.
pub(super) enum OptionColumns {
    List(&'static str),
    OneEach { names: Vec<String>, is_numbered_from_1: bool },
}

pub(super) enum Options {
    /// At most one for each letter.
    Listed(Vec<Choice>),
    /// Text that has its own labels, or more options than there are letters.
    Written(String),
}

pub(super) struct Choice {
    /// What the file calls it.
    pub label: Option<String>,
    pub text: String,
}

impl OptionColumns {
    /// Columns named by a bare letter are as often the variables of a sum. They are options if `letters_are_wanted`,
    /// or if they are three or more capitals and no template decides what the prompt shows.
    pub fn find(rows: &Rows, letters_are_wanted: bool, has_template: bool) -> Option<Self> {
        let vague = VAGUE_LIST_NAMES.into_iter().filter(|_| letters_are_wanted);
        let lists = LIST_NAMES.into_iter().chain(vague).filter(|name| rows.has_column(name)).map(Self::List);
        let numbers = |first: usize| Vec::from_iter((first..first + LETTERS.len()).map(|n| n.to_string()));
        let letters = Vec::from_iter(LETTERS.chars().map(String::from));
        let series = |stem: &str, labels: &[String]| {
            let named = |label: &String| {
                let spellings = [format!("{stem}{label}"), format!("{stem}_{label}")];
                rows.columns.iter().find(|name| spellings.iter().any(|s| same_name(name, s))).cloned()
            };
            let names = Vec::from_iter(labels.iter().map_while(named));
            (names.len() > 1).then(|| Self::OneEach { names, is_numbered_from_1: labels[0] == "1" })
        };
        let labels = [letters.clone(), numbers(0), numbers(1)];
        // Several numbered answers may all be right.
        let stems =
            COLUMN_STEMS.into_iter().filter(|stem| letters_are_wanted || ["option", "choice"].contains(stem));
        let stemmed = stems.flat_map(|stem| labels.iter().filter_map(move |labels| series(stem, labels)));
        let has_capitals = letters[..3].iter().all(|letter| rows.columns.contains(letter));
        let bare = series("", &letters).filter(|_| letters_are_wanted || has_capitals && !has_template);
        let mut candidates = lists.chain(stemmed).chain(bare);
        candidates.find(|columns| rows.iter().any(|row| columns.options(&row).is_some()))
    }

    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::List(name) => vec![name],
            Self::OneEach { names, .. } => names.iter().map(String::as_str).collect(),
        }
    }

    pub fn options(&self, row: &Row) -> Option<Options> {
        static LABELLED: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(?is)^\W*a ?[).:].*\bb ?[).:]").expect("a valid pattern"));
        let mut choices = match self {
            Self::List(name) => match structured(column(row, name)?).as_ref() {
                Value::String(text) => {
                    return LABELLED.is_match(text).then(|| Options::Written(text.trim().to_owned()));
                }
                value => listed(value)?,
            },
            Self::OneEach { names, .. } => {
                let choice =
                    |name: &String| Choice::new(Some(name.clone()), row.get(name).unwrap_or_default());
                names.iter().map(choice).collect()
            }
        };
        while choices.pop_if(|choice| choice.text.is_empty()).is_some() {}
        if choices.len() > LETTERS.len() {
            let lines = Vec::from_iter(choices.iter().map(|choice| format!("- {}", choice.text)));
            return Some(Options::Written(lines.join("\n")));
        }
        remove_letters(&mut choices);
        (!choices.is_empty()).then_some(Options::Listed(choices))
    }
}

impl Choice {
    fn new(label: Option<String>, value: &Value) -> Self {
        Self { label, text: if is_blank(value) { String::new() } else { text(value) } }
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The options of a list of texts, `[letter, text]` or `{label, text}`, of `{label: [..], text: [..]}`, or of a map of letters.
fn listed(value: &Value) -> Option<Vec<Choice>> {
    let field = |value: &'_ Value, names: [&str; 3]| names.iter().find_map(|name| value.get(name)).cloned();
    let label_of = |value: &Value| field(value, ["label", "key", "letter"]);
    let text_of = |value: &Value| field(value, ["text", "value", "content"]);
    let mut choices: Vec<Choice> = match (value, text_of(value)) {
        (Value::Array(items), _) => {
            let choice = |item: &Value| match item.as_array().map(Vec::as_slice) {
                Some([Value::String(label), option]) if label.len() == 1 && LETTERS.contains(label) => {
                    Choice::new(Some(label.clone()), option)
                }
                _ => Choice::new(label_of(item).as_ref().map(text), text_of(item).as_ref().unwrap_or(item)),
            };
            items.iter().map(choice).collect()
        }
        (_, Some(Value::Array(texts))) => {
            let labels = label_of(value).unwrap_or_default();
            texts.iter().enumerate().map(|(at, item)| Choice::new(labels.get(at).map(text), item)).collect()
        }
        (Value::Object(fields), _) if fields.keys().all(|key| is_label(key)) => {
            fields.iter().map(|(key, item)| Choice::new(Some(key.clone()), item)).collect()
        }
        _ => return None,
    };
    if choices.iter().all(|choice| choice.label.as_deref().is_some_and(is_label)) {
        choices.sort_by_key(|choice| choice.label.as_ref().map(|label| (label.len(), label.to_uppercase())));
    }
    Some(choices)
}

fn is_label(text: &str) -> bool {
    let bare = bare_label(text);
    bare.parse::<u8>().is_ok() || bare.len() == 1 && LETTERS.contains(&bare.to_uppercase())
}

/// `B` for `(B)` and `B.`.
pub(super) fn bare_label(text: &str) -> &str {
    text.trim_matches(['(', ')', '.', ':', ' '])
}

/// What follows the letter of `position` in `A) slate`, `(A) slate` or `A. slate`.
pub(super) fn after_letter(position: usize, text: &str) -> Option<&str> {
    let (first, rest) = text.strip_prefix('(').unwrap_or(text).split_at_checked(1)?;
    let rest = rest.trim_start().strip_prefix([')', '.', ':'])?;
    first.eq_ignore_ascii_case(letter(position)).then_some(rest.trim_start())
}

/// Where every option begins with its own letter.
fn remove_letters(choices: &mut [Choice]) {
    let without = |(at, choice): (usize, &Choice)| after_letter(at, &choice.text).map(str::to_owned);
    let texts: Option<Vec<_>> = choices.iter().enumerate().map(without).collect();
    for (choice, text) in choices.iter_mut().zip(texts.into_iter().flatten()) {
        choice.text = text;
    }
}

impl Options {
    /// The lines that follow the question.
    pub fn shown(&self) -> String {
        match self {
            Self::Listed(choices) => lettered(choices.iter().map(|choice| choice.text.clone())),
            Self::Written(text) => format!("\n\n{text}"),
        }
    }

    /// Whether `prompt` has each option after its letter, whatever punctuation and markup lie between.
    pub fn are_in(&self, prompt: &str) -> bool {
        let is_markup = |c: char| c.is_whitespace() || "()[]{}.,:*$\\|-–".contains(c);
        let plain = |text: &str| text.to_lowercase().replace(is_markup, "");
        let prompt = plain(prompt);
        match self {
            Self::Listed(choices) => {
                let mut lines =
                    choices.iter().enumerate().map(|(at, choice)| letter(at).to_owned() + &choice.text);
                lines
                    .try_fold(prompt.as_str(), |rest, line| Some(rest.split_once(&plain(&line))?.1))
                    .is_some()
            }
            Self::Written(text) => prompt.contains(&plain(text)),
        }
    }
}

fn lettered(texts: impl Iterator<Item = String>) -> String {
    let lines: String =
        LETTERS.chars().zip(texts).map(|(letter, text)| format!("\n({letter}) {text}")).collect();
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

/// What `Reading::First` shows: a `choices` list, or with no template the columns `A`, `B`, `C`, ...
pub(super) fn shown_by_first_reading(row: &Row, has_template: bool) -> String {
    let in_columns: Vec<&Value> = LETTERS.chars().map_while(|letter| row.get(&letter.to_string())).collect();
    match column(row, "choices") {
        Some(list) => lettered(list.as_array().into_iter().flatten().map(text)),
        None if !has_template && in_columns.len() > 2 => lettered(in_columns.into_iter().map(text)),
        None => String::new(),
    }
}
