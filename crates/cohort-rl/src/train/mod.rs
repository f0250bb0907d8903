//! The training loop.

mod batch;
mod health;
mod learn;
mod metrics;
mod order;
mod probe;
mod queue;
mod rollouts;
mod saving;
mod schedule;
mod state;
mod summary;
mod testing;

use std::time::Instant;

use cohort_engine::Workload;
use cohort_tasks::RewardSpec;

use self::batch::Batch;
use self::learn::{Lesson, learn};
use self::metrics::{Metrics, rollout_lines};
use self::rollouts::Rollouts;
use self::schedule::learning_rate;
pub use self::state::State;
use self::state::{Ground, Resumed};
use self::testing::Testing;
use crate::data::{self, Problems};
use crate::device::Device;
use crate::error::{Error, Result, tell};
use crate::figures::headline;
use crate::interrupt;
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
    let resumed = team.follow(|| Resumed::latest(folder.path()))?;
    if let Some((steps, done)) = settings.steps.zip(resumed.as_ref().map(|resumed| resumed.state.steps))
        && steps < done
    {
        return Err(Error::input(format!(
            "the run has taken {done} steps already, which is more than steps={steps}"
        )));
    }
    if resumed.is_none() && folder.has_started() {
        tell("there is no checkpoint yet, so the run starts again");
    }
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
    earlier.map_or(Ok(()), |earlier| ground.check_is_as(earlier))?;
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
        fresh_tokens: match settings.stashes() {
            true => prompts * train.long_prompt + sequences * train.limits.completion,
            false => 0,
        },
    }
}

struct Run<'a> {
    settings: &'a Settings,
    session: Session,
    rollouts: Rollouts<'a>,
    testing: Testing<'a>,
    /// As of the end of the latest step or evaluation.
    state: State,
    /// Whether the weights may have moved on from `state`.
    is_mid_step: bool,
    /// Whether a checkpoint holds `state`, or there is nothing to hold.
    is_saved: bool,
    last_checkpoint: Instant,
    last_report: Option<Instant>,
    trackers: Trackers,
    /// Last, so that it is dropped after the queue inside it.
    folder: RunFolder,
}

impl Run<'_> {
    fn take_steps(&mut self) -> Result<()> {
        let length = self.rollouts.length();
        self.session.progress.begin(length, self.state.steps);
        loop {
            self.do_what_is_due()?;
            // Tasks -> episodes -> rewards.
            let Some(batch) = self.rollouts.next(&mut self.session, self.state.steps + 1)? else { break };

            // Advantages and selection -> forward -> d loss / d logp -> backward -> AdamW.
            self.session.progress.activity("updating".to_owned());
            // If another rank has stopped, this is the last moment at which the run can be saved.
            self.session.team.gather(())?;
            self.is_mid_step = true;
            let lr = learning_rate(&self.settings.optimizer, batch.done_before, length);
            let lesson = learn(&mut self.session, self.settings, &batch, lr)?;

            if self.session.team.is_leader() {
                self.report(&batch, &lesson)?;
            }
            self.rollouts.queue.remove(batch.step);
            (self.state.steps, self.state.position) = (batch.step, self.rollouts.position());
            self.note_progress()?;
        }
        self.evaluate()
    }

    fn do_what_is_due(&mut self) -> Result<()> {
        let steps = self.state.steps;
        if steps == 0 || self.settings.eval.every.is_some_and(|every| steps.is_multiple_of(every)) {
            self.evaluate()?;
        }
        self.save_what_is_due()?;
        interrupt::check()
    }

    fn evaluate(&mut self) -> Result<()> {
        let line = self.testing.evaluate(&mut self.session, &mut self.folder, self.state.steps)?;
        line.map_or(Ok(()), |line| self.log_metrics(line).and_then(|()| self.note_progress()))
    }

    fn report(&mut self, batch: &Batch, lesson: &Lesson) -> Result<()> {
        let Session { judge, tokenizer, .. } = &self.session;
        let (metrics, length) = (Metrics::new(batch, lesson, judge), self.rollouts.length());
        // No step is a multiple of 0.
        if batch.step.is_multiple_of(self.settings.save.rollouts) {
            self.folder.append(run_folder::ROLLOUTS, rollout_lines(batch, lesson, judge, tokenizer))?;
        }
        self.log_metrics(serde_json::to_value(&metrics).map_err(Error::failure)?)?;

        let (step, headline) = (batch.step, headline(metrics.reward, metrics.accuracy));
        let status = format!("step {step}/{}: {headline}", length.saturating_sub(batch.done_after) + step);
        let progress = &mut self.session.progress;
        progress.advance(batch.done_after, metrics.seconds, &status);
        self.state.health.examine(
            self.settings,
            progress,
            (batch, lesson, &metrics),
            batch.done_after == length,
        )
    }
}
