//! `cohort generate`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use cohort_engine::{Request, Sampling, Workload};
use cohort_tasks::{Finish, Prompt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::text_input;
use crate::model::Model;
use crate::ranks::Team;
use crate::rollout::service::finish;
use crate::rollout::{sampling, stopping_at};
use crate::settings::{Arguments, Purpose};
use crate::support::error::{Error, Result};
use crate::support::random::Stream;
use crate::support::{interrupt, jsonl};

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines with `prompt` (text or messages) or `prompt_ids` [default: standard input]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    #[command(flatten)]
    settings: Arguments,
}

#[derive(Deserialize)]
struct Input {
    prompt: Option<Value>,
    prompt_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
struct Output {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<Value>,
    text: String,
    ids: Vec<u32>,
    logprobs: Vec<f32>,
    finish: Finish,
    prompt_ids: Vec<u32>,
}

pub fn run(args: Args) -> Result<()> {
    let settings = &args.settings.resolve(Purpose::Inference)?.settings;
    interrupt::listen()?;
    let lines = text_input::read(args.input.as_deref())?;
    let model = Model::open(settings, &Team::alone())?;
    let inputs = lines.checked(|input: Input| Ok((input.prompt.clone(), prompt_ids(&model, input)?)))?;
    let (as_given, prompts): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();

    // A completion ends where the context does.
    let context = model.config.context();
    let row = |prompt: &Vec<u32>| (prompt.len() + settings.rollout.max_tokens).min(context);
    let Some(longest_row) = prompts.iter().map(row).max() else { return Ok(()) };
    let workload = Workload::Inference {
        longest_row,
        sequences: prompts.len().min(model.device.profile.busy_sequences),
    };
    let plan = model.plan(&workload)?;
    let (mut engine, tokenizer) = model.load(settings, plan)?;

    let tokenizer = Arc::new(tokenizer);
    let mut sampler = stopping_at(&settings.rollout.stop, engine.sampler(), &tokenizer);
    let mut requests = Vec::new();
    for (position, prompt) in prompts.into_iter().enumerate() {
        let sampling = Sampling { max_tokens: row(&prompt) - prompt.len(), ..sampling(settings) };
        let key = Stream::Generation.key(settings.seed, &[position]);
        requests.push((sampler.submit(Request { prompt: prompt.clone(), sampling, key })?, prompt));
    }
    let mut finished = BTreeMap::new();
    for ((request, prompt_ids), prompt) in requests.into_iter().zip(as_given) {
        let sampled = loop {
            match finished.remove(&request) {
                Some(sampled) => break sampled,
                None => finished.extend(sampler.poll()?),
            }
        };
        let text = tokenizer.decode(&sampled.ids)?;
        let finish = finish(&sampled);
        jsonl::print(&Output {
            prompt,
            text,
            ids: sampled.ids,
            logprobs: sampled.logprobs,
            finish,
            prompt_ids,
        })?;
    }
    Ok(())
}

fn prompt_ids(model: &Model, input: Input) -> Result<Vec<u32>> {
    let ids = match (input.prompt_ids, input.prompt) {
        (Some(ids), _) => ids,
        (None, Some(prompt)) => {
            let context = model.config.context();
            let too_long = || {
                Error::input(format!(
                    "the prompt is too long for the model's context of {context} tokens; shorten it"
                ))
            };
            model.tokenizer.encode_within(&Prompt::from_json(&prompt)?, context)?.ok_or_else(too_long)?
        }
        (None, None) => return Err(Error::input("expected `prompt` (text or messages) or `prompt_ids`")),
    };
    model.config.check_row(&ids, &[], 1)?;
    Ok(ids)
}
