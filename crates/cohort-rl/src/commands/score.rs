//! `cohort score`

use std::path::PathBuf;

use cohort_engine::{Row, Weights, Workload};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::Model;
use crate::settings::{Arguments, Purpose};
use crate::team::Team;
use crate::{interrupt, jsonl};

/// Lines that are scored together, and so share their prefixes, before they are printed.
const LINES_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines with `prompt_ids` and `completion_ids` [default: standard input]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    #[command(flatten)]
    settings: Arguments,
}

#[derive(Deserialize)]
struct Input {
    prompt_ids: Vec<u32>,
    completion_ids: Vec<u32>,
}

#[derive(Serialize)]
struct Output {
    logprobs: Vec<f32>,
}

pub fn run(args: Args) -> Result<()> {
    let settings = &args.settings.resolve(Purpose::Inference)?.settings;
    interrupt::listen()?;
    let reader = jsonl::Reader::open(args.input.as_deref())?;
    let model = Model::open(settings, &Team::alone())?;
    let inputs = reader.read_all(|input: Input| {
        model.check_row(&input.prompt_ids, &input.completion_ids, 0).map(|()| input)
    })?;
    let rows: Vec<Row> = inputs
        .iter()
        .map(|input| Row { prompt: &input.prompt_ids, completion: &input.completion_ids })
        .collect();

    let lengths = rows.iter().map(|row| row.prompt.len() + row.completion.len());
    let Some(longest_row) = lengths.max() else { return Ok(()) };
    let plan = model.plan(&Workload::Inference { longest_row, sequences: 1 }, None)?;
    let (mut engine, _) = model.load(settings, plan)?;
    for rows in rows.chunks(LINES_AT_ONCE) {
        for scores in engine.score(rows, settings.rollout.temperature, Weights::Policy)? {
            jsonl::print(&Output { logprobs: scores.logp })?;
        }
    }
    Ok(())
}
