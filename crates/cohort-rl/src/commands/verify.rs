//! `cohort verify`: whether each completion's final answer is the gold one.

use std::path::PathBuf;

use cohort_verify::{Kind, Verdict, Verifier};
use serde::Deserialize;
use serde_json::Value;

use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::jsonl;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines of `gold`, `completion` and `kind` (number, math or choice) [default: standard input]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// The letters that name options, such as ABCD or A-J [default: A-E]
    #[arg(long, value_name = "LETTERS")]
    choices: Option<String>,
}

#[derive(Deserialize)]
struct Case {
    gold: Value,
    completion: String,
    kind: Kind,
}

pub fn run(args: Args) -> Result<()> {
    let choices = args.choices.as_deref().map(Verifier::with_choices).transpose().map_err(Error::input)?;
    let mut unusable_golds = 0;
    jsonl::map(args.input.as_deref(), |case: Case| -> Result<Verdict> {
        let gold = match case.gold {
            Value::String(text) => text,
            Value::Number(number) => number.to_string(),
            _ => return Err(Error::input("gold must be text or a number")),
        };
        let verifier =
            choices.clone().filter(|_| case.kind == Kind::Choice).unwrap_or(Verifier::new(case.kind));
        unusable_golds += usize::from(!verifier.can_match(&gold));
        Ok(verifier.judge(&gold, &case.completion))
    })?;
    if unusable_golds > 0 {
        tell(format!(
            "warning: on {unusable_golds} of the lines gold is no answer of that kind, so nothing could be \
             correct; check kind and --choices"
        ));
    }
    Ok(())
}
