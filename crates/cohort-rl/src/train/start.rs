//! From settings to a run that is ready for its first step.

use std::sync::Arc;

use cohort_engine::Workload;
use cohort_tasks::RewardSpec;

use super::learner::Learner;
use super::recorder::{Fingerprint, Recorder, State};
use super::resume::Resumed;
use super::source::Source;
use super::{Outcome, Run, summary};
use crate::model::{Device, Model};
use crate::ranks::Team;
use crate::rollout::RolloutWorker;
use crate::rollout::judge::Judge;
use crate::rollout::tasks::{self, Reading, TaskSet};
use crate::run_folder::{CONFIG, PLAN, RunFolder};
use crate::settings::{Precision, Resolved, Settings};
use crate::support::console::tell;
use crate::support::error::{Error, Result};

pub struct Finished {
    pub outcome: Outcome,
    /// For a person.
    pub summary: String,
}

/// Trains a model. Whatever can be refused is refused before the weights load, and before a run that it
/// `resumes` is touched.
pub fn train(
    resolved: &Resolved,
    resumes: bool,
    own_rewards: &[RewardSpec],
    team: &Team,
) -> Result<Finished> {
    let settings = &resolved.settings;
    team.check_same("the settings", resolved.common_to_ranks())?;
    let folder = RunFolder::claim(&settings.output, resolved.config_yaml(), resumes, team)?;
    let resumed = team.follow("the checkpoint to resume from", || Resumed::latest(&folder, settings))?;
    let earlier = resumed.as_ref().map(|resumed| &resumed.state.fingerprint);

    let reading = earlier.map_or(Reading::LATEST, |earlier| earlier.reading);
    let (mut train, mut test) =
        team.leader_first("the data's download", || tasks::read_as(settings, reading))?;
    if let Some(earlier) = earlier {
        earlier.pin_tasks(&mut train, test.as_mut());
    }
    let judge = Judge::start(settings, test.as_ref().unwrap_or(&train), own_rewards)?;
    let settings = &Settings { algorithm: judge.algorithm.clone(), ..settings.clone() };
    let model = Model::open_as(settings, team, earlier.map(Fingerprint::opening).unwrap_or_default())?;
    let train = tasks::prepare_train(train, settings, &model, &judge)?;
    let test = test.map(|test| tasks::prepare_test(test, settings, &model, &judge)).transpose()?;

    let split = earlier.and_then(|earlier| earlier.split_on(&model.device));
    let data_memory = tasks::DataMemory::new(&model, [&train].into_iter().chain(&test));
    let plan = data_memory.plan(&model, &workload(settings, &model.device, &train, test.as_ref()), split)?;
    let fingerprint = Fingerprint::new(&model, &train, test.as_ref(), own_rewards.len(), &plan)?;
    earlier.map_or(Ok(()), |earlier| fingerprint.check_is_as(earlier, folder.path()))?;
    tell(format!("memory: {plan}{data_memory}; the budget is {:.2} GB", model.device.budget as f64 / 1e9));
    let plan_json = serde_json::to_string(&plan).map_err(Error::failure)? + "\n";

    let example = summary::example(test.iter().chain([&train]).flat_map(|tasks| &tasks.all));
    let (worker, mut engine) = RolloutWorker::start(settings, model, plan, judge, &train.all[0])?;
    let state =
        State { fingerprint, ..resumed.as_ref().map(|resumed| resumed.state.clone()).unwrap_or_default() };
    // Not before every rank has loaded, and no rank goes on before it is done.
    team.gather("the models to load", ())?;
    team.follow("the logs to be rewound", || folder.rewind(&state.logs))?;
    folder.write(CONFIG, folder.config())?;
    folder.write(PLAN, &plan_json)?;

    let progress = worker.progress.clone();
    let tokenizer = Arc::clone(&worker.tokenizer);
    let mut source = Source::new(settings, worker, train, test, folder.path())?;
    if let Some(resumed) = &resumed {
        announce(resumed, settings);
        let checkpoint = resumed.path_in(&folder);
        engine.restore(&checkpoint, state.updates)?;
        source.restore(&checkpoint, state.position, state.steps)?;
        resumed.remove_damaged(&folder)?;
    }
    let learner = Learner { settings, team: team.clone() };
    let recorder = Recorder::new(settings, folder, &state, team.clone(), progress.clone(), tokenizer);
    let mut run = Run { settings, team, progress, engine, state, source, learner, recorder };
    run.complete()?;

    run.progress.clear();
    Ok(Finished { outcome: summary::outcome(&run), summary: summary::text(&run, &example) })
}

fn announce(resumed: &Resumed, settings: &Settings) {
    tell(format!("resuming after step {}", resumed.state.steps));
    if resumed.state.fingerprint.is_of_first_release() && settings.precision == Precision::Bf16 {
        tell(
            "note: weights are now rounded to bf16 by dithering, so small updates count at once. The run will not \
             go on to the byte as it would have under the version that began it.",
        );
    }
}

fn workload(settings: &Settings, device: &Device, train: &TaskSet, test: Option<&TaskSet>) -> Workload {
    let Settings { algorithm, rollout, eval, .. } = settings;
    let ranks = device.team.count();
    let prompts = algorithm.prompts_per_batch(rollout.prompts).min(train.all.len()).div_ceil(ranks);
    let test_sequences = test
        .map_or(0, |test| test.all.len().div_ceil(ranks) * eval.samples)
        .min(device.profile.busy_sequences);
    let sequences = prompts * algorithm.rollouts_per_prompt(rollout.group_size);
    // How many turns an episode will have is not known beforehand.
    let is_predictable = settings.sync.is_on_policy() && settings.workflow.is_single();
    Workload::Training {
        longest_row: train.limits.row.max(test.map_or(0, |test| test.limits.row)),
        sequences: sequences.max(test_sequences),
        reference: algorithm.needs_reference(),
        ranks,
        fresh_tokens: if is_predictable {
            prompts * train.long_prompt + sequences * train.limits.completion
        } else {
            0
        },
    }
}
