//! `cohort serve`

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use cohort_engine::{Request, Sampling, Workload};
use cohort_tasks::{Endpoint, Limits, Policy};

use crate::model::{Model, USUAL_PROMPT_TOKENS};
use crate::ranks::Team;
use crate::rollout::service::SamplerService;
use crate::rollout::{sampling, stopping_at};
use crate::settings::{Arguments, Purpose};
use crate::support::console::tell;
use crate::support::error::{Error, Result};
use crate::support::interrupt;
use crate::support::random::Stream;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; any but loopback needs a key
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The key that clients must send
    #[arg(long, value_name = "KEY", env = "COHORT_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    #[command(flatten)]
    settings: Arguments,
}

pub fn run(args: Args) -> Result<()> {
    let settings = &args.settings.resolve(Purpose::Inference)?.settings;
    let key = args.api_key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
    if key.is_none() && !args.host.is_loopback() {
        return Err(Error::input(format!(
            "--host {} lets other machines in, so it needs a key: set COHORT_API_KEY, or give --api-key",
            args.host
        )));
    }
    interrupt::listen()?;
    let listener = Endpoint::listen((args.host, args.port).into())?;
    let model = Model::open(settings, &Team::alone())?;
    model.tokenizer.require_chat_template()?;
    let rollout = &settings.rollout;
    let prompt = rollout.max_prompt_tokens.unwrap_or(0).max(USUAL_PROMPT_TOKENS);
    let row = (prompt + rollout.max_tokens).min(model.config.context());
    let plan = model
        .plan(&Workload::Inference { longest_row: row, sequences: model.device.profile.busy_sequences })?;
    let (mut engine, tokenizer) = model.load(settings, plan)?;

    let limits = Limits { prompt: prompt.min(row - 1), completion: row, row };
    let tokenizer = Arc::new(tokenizer);
    let mut sampler = stopping_at(&rollout.stop, engine.sampler(), &tokenizer);
    let (policy, events) = Policy::new(tokenizer, limits);
    let endpoint = Endpoint::for_clients(listener, settings.model.clone(), policy, key)?;
    tell(format!("serving at {}; Ctrl-C stops it", endpoint.base_url()));
    let mut service = SamplerService::new(events);
    let usual = sampling(settings);
    loop {
        service.advance(&mut sampler, Duration::MAX, |call| {
            Some(Request {
                prompt: call.prompt_ids.clone(),
                sampling: Sampling {
                    temperature: call.temperature.unwrap_or(usual.temperature),
                    top_p: call.top_p.unwrap_or(usual.top_p),
                    max_tokens: call.max_tokens,
                    ..usual
                },
                key: Stream::Generation.key(settings.seed, &call.coordinates),
            })
        })?;
    }
}
