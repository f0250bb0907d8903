//! From settings to a run that is ready for its first step.

use std::time::Instant;

use cohort_engine::Workload;
use cohort_tasks::RewardSpec;

use super::rollouts::Rollouts;
use super::state::{Ground, Resumed, State};
use super::testing::Testing;
use super::{Run, summary};
use crate::console::tell;
use crate::data::{self, Problems};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::judge::Judge;
use crate::library::Outcome;
use crate::model::Model;
use crate::run_folder::{self, RunFolder};
use crate::session::Session;
use crate::settings::{Resolved, Settings};
use crate::team::Team;
use crate::trackers::Trackers;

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
    let (settings, config_yaml) = (&resolved.settings, resolved.config_yaml());
    team.check_same(resolved.common_to_ranks())?;
    let folder = RunFolder::claim(&settings.output, resumes, team)?;
    if !folder.has_started() {
        folder.write(run_folder::CONFIG, &config_yaml)?;
    }
    let resumed = latest_checkpoint(&folder, settings, team)?;

    let (train, test) = team.leader_first(|| data::read_both(settings))?;
    let judge = Judge::start(settings, test.as_ref().unwrap_or(&train), own_rewards)?;
    let settings = &Settings { algorithm: judge.algorithm.clone(), ..settings.clone() };
    let model = Model::open(settings, team)?;
    let train = data::prepare_train(train, settings, &model, &judge)?;
    let test = test.map(|test| data::prepare_test(test, settings, &model, &judge)).transpose()?;

    let earlier = resumed.as_ref().map(|resumed| &resumed.state.ground);
    let split = earlier.and_then(|ground| ground.split_on(&model.device));
    let plan = model.plan(&workload(settings, &model.device, &train, test.as_ref()), split)?;
    let ground = Ground::new(&model, &train, test.as_ref(), &plan)?;
    earlier.map_or(Ok(()), |earlier| ground.check_is_as(earlier, folder.path()))?;
    tell(format!("memory: {plan}; the budget is {:.2} GB", model.device.budget as f64 / 1e9));
    let plan_json = serde_json::to_string(&plan).map_err(Error::failure)? + "\n";

    let example = summary::example(test.iter().chain([&train]).flat_map(|problems| &problems.all));
    let session = Session::load(settings, model, plan, judge, &train.all[0])?;
    // Not before every rank has loaded, and no rank goes on before it is done.
    team.gather(())?;
    team.follow(|| {
        folder.rewind(&resumed.as_ref().map(|resumed| resumed.state.logs.clone()).unwrap_or_default())
    })?;
    folder.write(run_folder::CONFIG, &config_yaml)?;
    folder.write(run_folder::PLAN, &plan_json)?;

    let trackers = team.is_leader().then(|| Trackers::start(settings, folder.path(), &session.progress));
    let trackers = trackers.unwrap_or_default();
    let rollouts = Rollouts::new(settings, train, folder.path());
    let testing = Testing::new(settings, test);
    let (state, last_checkpoint) = (State { ground, ..State::default() }, Instant::now());
    let mut run = Run {
        settings,
        session,
        rollouts,
        testing,
        state,
        is_mid_step: false,
        is_saved: true,
        last_checkpoint,
        last_report: None,
        trackers,
        folder,
    };
    resumed.map_or(Ok(()), |resumed| run.go_on_from(resumed))?;
    run.complete()?;

    run.session.progress.clear();
    let (accuracy, reward) =
        run.testing.history.latest.map_or((None, None), |last| (last.accuracy, last.reward));
    let outcome = Outcome { folder: settings.output.clone(), steps: run.state.steps, accuracy, reward };
    Ok(Finished { outcome, summary: summary::text(&run, &example) })
}

fn latest_checkpoint(folder: &RunFolder, settings: &Settings, team: &Team) -> Result<Option<Resumed>> {
    let resumed = team.follow(|| Resumed::latest(folder.path()))?;
    match (resumed.as_ref().map(|resumed| resumed.state.steps), settings.steps) {
        (Some(done), Some(steps)) if steps < done => {
            let cause = format!("the run has taken {done} steps already, which is more than steps={steps}");
            return Err(Error::input(cause));
        }
        (None, _) if folder.has_started() => tell("there is no checkpoint yet, so the run starts again"),
        _ => {}
    }
    Ok(resumed)
}

fn workload(settings: &Settings, device: &Device, train: &Problems, test: Option<&Problems>) -> Workload {
    let Settings { algorithm, rollout, eval, .. } = settings;
    let ranks = device.team.count();
    let prompts = algorithm.prompts_per_batch(rollout.prompts).min(train.all.len()).div_ceil(ranks);
    let test_sequences = test
        .map_or(0, |test| test.all.len().div_ceil(ranks) * eval.samples)
        .min(device.profile.busy_sequences);
    let sequences = prompts * algorithm.rollouts_per_prompt(rollout.group_size);
    Workload::Training {
        longest_row: train.limits.row.max(test.map_or(0, |test| test.limits.row)),
        sequences: sequences.max(test_sequences),
        reference: algorithm.needs_reference(),
        ranks,
        fresh_tokens: match settings.can_stash() {
            true => prompts * train.long_prompt + sequences * train.limits.completion,
            false => 0,
        },
    }
}
