//! From settings to a run that is ready for its first step.

use std::sync::Arc;

use cohort_engine::Workload;
use cohort_tasks::RewardSpec;

use super::learner::Learner;
use super::recorder::Recorder;
use super::resume::Resumed;
use super::rollouts::Rollouts;
use super::state::{Fingerprint, State};
use super::testing::Testing;
use super::{Run, summary};
use crate::console::tell;
use crate::data::{self, Problems, Reading};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::judge::Judge;
use crate::library::Outcome;
use crate::model::Model;
use crate::run_folder::{CONFIG, PLAN, RunFolder};
use crate::session::Session;
use crate::settings::{Precision, Resolved, Settings};
use crate::team::Team;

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
    team.check_same(resolved.common_to_ranks())?;
    let folder = RunFolder::claim(&settings.output, resolved.config_yaml(), resumes, team)?;
    let resumed = team.follow(|| Resumed::latest(&folder, settings))?;
    let earlier = resumed.as_ref().map(|resumed| &resumed.state.ground);

    let reading = earlier.map_or(Reading::LATEST, |earlier| earlier.reading);
    let (train, test) = team.leader_first(|| data::read_as(settings, reading))?;
    let judge = Judge::start(settings, test.as_ref().unwrap_or(&train), own_rewards)?;
    let settings = &Settings { algorithm: judge.algorithm.clone(), ..settings.clone() };
    let model = Model::open(settings, team)?;
    let train = data::prepare_train(train, settings, &model, &judge)?;
    let test = test.map(|test| data::prepare_test(test, settings, &model, &judge)).transpose()?;

    let split = earlier.and_then(|earlier| earlier.split_on(&model.device));
    let held = data::Held::new(&model, [&train].into_iter().chain(&test));
    let plan = held.plan(&model, &workload(settings, &model.device, &train, test.as_ref()), split)?;
    let ground = Fingerprint::new(&model, &train, test.as_ref(), own_rewards.len(), &plan)?;
    earlier.map_or(Ok(()), |earlier| ground.check_is_as(earlier, folder.path()))?;
    tell(format!("memory: {plan}{held}; the budget is {:.2} GB", model.device.budget as f64 / 1e9));
    let plan_json = serde_json::to_string(&plan).map_err(Error::failure)? + "\n";

    let example = summary::example(test.iter().chain([&train]).flat_map(|problems| &problems.all));
    let mut session = Session::load(settings, model, plan, judge, &train.all[0])?;
    let state = State { ground, ..resumed.as_ref().map(|resumed| resumed.state.clone()).unwrap_or_default() };
    // Not before every rank has loaded, and no rank goes on before it is done.
    team.gather(())?;
    team.follow(|| folder.rewind(&state.logs))?;
    folder.write(CONFIG, folder.config())?;
    folder.write(PLAN, &plan_json)?;

    session.judge.set_steps_per_epoch(train.draws_per_epoch(settings));
    let mut source = Rollouts::new(settings, train, folder.path())?;
    let mut testing = Testing::new(settings, test);
    if let Some(resumed) = &resumed {
        announce(resumed, settings);
        let checkpoint = resumed.path_in(&folder);
        session.engine.restore(&checkpoint, state.updates)?;
        source.restore(&checkpoint, &state)?;
        testing.history = state.evaluations.clone();
        resumed.remove_damaged(&folder)?;
    }
    let learner = Learner { settings, team: team.clone() };
    let tokenizer = Arc::clone(&session.tokenizer);
    let recorder = Recorder::new(settings, folder, &state, team.clone(), session.progress.clone(), tokenizer);
    let mut run = Run { settings, session, source, learner, testing, state, recorder };
    run.complete()?;

    run.session.progress.clear();
    let latest = run.testing.history.latest.as_ref();
    let outcome = Outcome {
        folder: settings.output.clone(),
        steps: run.state.steps,
        accuracy: latest.and_then(|latest| latest.accuracy),
        reward: latest.and_then(|latest| latest.reward),
    };
    Ok(Finished { outcome, summary: summary::text(&run, &example) })
}

fn announce(resumed: &Resumed, settings: &Settings) {
    tell(format!("resuming after step {}", resumed.state.steps));
    if resumed.state.ground.is_of_first_release() && settings.precision == Precision::Bf16 {
        tell(
            "note: weights are now rounded to bf16 by dithering, so small updates count at once. The run will not \
             go on to the byte as it would have under the version that began it.",
        );
    }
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
