//! Which columns hold the prompt and the answer.

use super::DataOptions;
use super::rows::Rows;
use crate::error::{Error, Result, listing, suggestion};
use crate::text::PromptTemplate;

/// Usual names, best first. Two columns of one rank are ambiguous.
type Ranks = &'static [&'static [&'static str]];

pub(super) const PROMPT_NAMES: Ranks = &[
    &["prompt"],
    &["question.stem"],
    &["question", "problem", "questions", "problems"],
    &["messages", "query", "instruction", "input"],
    &["text", "task"],
    &["question_stem"],
];
pub(super) const ANSWER_NAMES: Ranks = &[
    &["reward_model.ground_truth"],
    &["answer", "answers", "final_answer", "correct_answer", "expected_answer", "ground_truth", "gold"],
    &["solution"],
    &["target", "label", "expected"],
];
/// For multiple choice that has none of the above.
pub(super) const CHOICE_ANSWER_NAMES: Ranks =
    &[&["answerKey", "answer_key", "correct_option", "cop"], &["answer_idx", "answer_index"], &["correct"]];
/// For supervised steps. Without any of these, the gold answer is the reply.
pub(super) const REPLY_NAMES: Ranks = &[&["completion"], &["response", "output", "reply"], &["solution"]];
pub(super) const CONVERSATION_NAMES: &[&str] =
    &["messages", "conversations", "conversation", "chat", "dialogue"];

/// The names that are looked for. By them a table's header is told from a title above it.
pub(super) fn expected_names(options: &DataOptions, template: Option<&PromptTemplate>) -> Vec<String> {
    let names = |chosen: &Option<String>, usual: Ranks| match chosen {
        Some(name) => vec![name.clone()],
        None => usual.concat().into_iter().map(str::to_owned).collect(),
    };
    let variables = template.map(|template| template.variables.clone()).unwrap_or_default();
    let of_examples = options.examples.iter().flat_map(|examples| {
        [names(&examples.completion, REPLY_NAMES), names(&examples.text, &[CONVERSATION_NAMES])].concat()
    });
    [
        names(&options.prompt, PROMPT_NAMES),
        names(&options.answer, ANSWER_NAMES),
        variables,
        of_examples.collect(),
    ]
    .concat()
}

/// The column that `data.SETTING` has `chosen`, or else the one with a `usual` name.
pub(super) fn find_column(
    rows: &Rows,
    setting: &str,
    chosen: Option<&str>,
    usual: Ranks,
) -> Result<Option<String>> {
    if let Some(name) = chosen {
        if !rows.has_column(name) {
            let hint = suggestion(name, rows.columns.iter().map(String::as_str));
            return Err(refusal(rows, &format!("data.{setting}={name} is not a column{hint}")));
        }
        return Ok(Some(name.to_owned()));
    }
    for rank in usual {
        match rank.iter().filter(|name| rows.has_column(name)).collect::<Vec<_>>().as_slice() {
            [] => {}
            [name] => return Ok(Some(name.to_string())),
            several => {
                let several = listing(several);
                let problem =
                    format!("each of {several} could be the {setting}; choose with data.{setting}=COLUMN");
                return Err(refusal(rows, &problem));
            }
        }
    }
    Ok(None)
}

pub(super) fn refusal(rows: &Rows, problem: &str) -> Error {
    rows.error(format!("{problem}. The columns are {}", listing(&rows.columns)))
}
