//! `cohort score`

use std::path::PathBuf;

use cohort_engine::{TokenRow, Weights, Workload};
use serde::{Deserialize, Serialize};

use super::text_input;
use crate::model::Model;
use crate::ranks::Team;
use crate::settings::{Arguments, Purpose};
use crate::support::error::Result;
use crate::support::{interrupt, jsonl};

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
    let lines = text_input::read(args.input.as_deref())?;
    let model = Model::open(settings, &Team::alone())?;
    let inputs = lines.checked(|input: Input| {
        model.config.check_row(&input.prompt_ids, &input.completion_ids, 0)?;
        Ok(input)
    })?;
    let rows: Vec<TokenRow> = inputs
        .iter()
        .map(|input| TokenRow { prompt: &input.prompt_ids, completion: &input.completion_ids })
        .collect();

    let lengths = rows.iter().map(|row| row.prompt.len() + row.completion.len());
    let Some(longest_row) = lengths.max() else { return Ok(()) };
    let plan = model.plan(&Workload::Inference { longest_row, sequences: 1 })?;
    let plan = plan.stretched(&model.config, None, model.device.budget - plan.total_bytes());
    let (mut engine, _) = model.load(settings, plan)?;
    for rows in rows.chunks(LINES_AT_ONCE) {
        for scores in engine.score(rows, settings.rollout.temperature, Weights::Policy)? {
            jsonl::print(&Output { logprobs: scores.logp })?;
        }
    }
    Ok(())
}
