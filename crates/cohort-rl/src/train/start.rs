//! From settings to a run that is ready for its first step.

use std::path::Path;
use std::sync::Arc;

use cohort_tasks::RewardSpec;

use super::branch::Parent;
use super::data::ReadData;
use super::recorder::{Fingerprint, Recorder, State};
use super::resume::Resumed;
use super::source::{ExampleSource, Position, Queue, RolloutSource, Source};
use super::{Outcome, Run, summary};
use crate::model::{Model, Teacher};
use crate::ranks::Team;
use crate::rollout::RolloutWorker;
use crate::rollout::judge::Judge;
use crate::rollout::tasks::MemoryInUse;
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
    // Once a branch has a checkpoint of its own, it is resumed like any run.
    let parent = settings.from.as_deref().filter(|_| resumed.is_none()).map(Parent::open).transpose()?;
    let earlier = resumed.as_ref().map(|resumed| &resumed.state.fingerprint);
    let inherited = earlier.or(parent.as_ref().map(|parent| &parent.state.fingerprint));

    let data = ReadData::read(settings, inherited, team)?;
    let mut judge = Judge::start(settings, data.graded(), own_rewards)?;
    let settings = &Settings { algorithm: judge.algorithm.clone(), ..settings.clone() };
    let model =
        Model::open_as(settings, team, inherited.map(|earlier| earlier.start.opening()).unwrap_or_default())?;
    parent.iter().try_for_each(|parent| parent.check_fits(settings, &model))?;
    let data = data.prepare(settings, &model, &judge)?;
    let mut teacher = Teacher::open(settings, &model, data.longest_sampled_row())?;
    judge.set_steps_per_epoch(data.tasks.as_ref().map_or(0, |tasks| tasks.draws_per_epoch(settings)));

    let in_use = MemoryInUse::beside(&model)
        .with_tasks(data.tasks.as_ref())
        .with_examples(data.examples.as_ref())
        .with_test(data.test.as_ref())
        .with_teacher(teacher.as_ref());
    let split = earlier.and_then(|earlier| earlier.split_on(&model.device));
    let plan = in_use.plan(&data.workload(settings, &model.device), split)?;
    let fingerprint = Fingerprint::new(&model, teacher.as_ref(), &data, own_rewards.len(), &plan)?;
    earlier.map_or(Ok(()), |earlier| fingerprint.check_is_as(earlier, &model, folder.path()))?;
    tell(format!("memory: {plan}{in_use}; the budget is {:.2} GB", model.device.budget as f64 / 1e9));
    let mut spare_bytes = in_use.bytes_left() - plan.total_bytes();
    if let Some(teacher) = &mut teacher {
        spare_bytes = teacher.stretch(data.largest_group(settings), spare_bytes);
    }
    // A GPU's budget says nothing of the host's memory.
    let spare_host_bytes = if model.device.is_gpu() { u64::MAX } else { spare_bytes };
    let plan_json = serde_json::to_string(&plan).map_err(Error::failure)? + "\n";
    let state = match (&resumed, &parent) {
        (Some(resumed), _) => resumed.state.clone(),
        (None, Some(parent)) => parent.first_state(settings, &data, &fingerprint)?,
        (None, None) => State::default(),
    };
    let state = State { fingerprint, ..state };

    let example = summary::example(data.task_sets().rev().flat_map(|tasks| &tasks.all));
    let (worker, engine) = RolloutWorker::start(settings, model, plan, judge, data.first_task())?;
    let teacher = teacher.map(Teacher::load).transpose()?;
    // Not before every rank has loaded, and no rank goes on before it is done.
    team.gather("the models to load", ())?;
    team.follow("the logs to be rewound", || folder.rewind(state.steps, &state.logs))?;
    folder.write(CONFIG, folder.config())?;
    folder.write(PLAN, &plan_json)?;

    let progress = worker.progress.clone();
    let tokenizer = Arc::clone(&worker.tokenizer);
    let supervised = settings.supervised();
    let source = Source {
        settings,
        worker,
        examples: supervised
            .as_ref()
            .zip(data.examples)
            .map(|(settings, all)| ExampleSource::new(settings, all)),
        rollouts: data.tasks.map(|tasks| RolloutSource::new(settings, tasks)),
        test: data.test,
        queue: Queue::new(folder.path(), &settings.sync)?,
        position: Position::default(),
    };
    let own_checkpoint = resumed.as_ref().map(|resumed| resumed.path_in(&folder));
    let recorder =
        Recorder::new(settings, folder, &state, team.clone(), progress.clone(), tokenizer, spare_host_bytes);
    let mut run = Run { settings, team, progress, engine, teacher, state, terms: None, source, recorder };
    if let Some((resumed, checkpoint)) = resumed.zip(own_checkpoint) {
        announce(&resumed, settings);
        let restored = run.restore(&checkpoint).and_then(|_| resumed.remove_damaged(run.recorder.folder()));
        if restored.is_err() {
            run.recorder.finish_report(&restored);
        }
        restored?;
    } else if let Some(parent) = parent {
        run.branch_off(&parent.checkpoint)?;
    }
    run.complete()?;

    run.progress.clear();
    Ok(Finished { outcome: summary::outcome(&run), summary: summary::text(&run, &example) })
}

fn announce(resumed: &Resumed, settings: &Settings) {
    tell(format!("resuming after step {}", resumed.state.steps));
    if resumed.state.fingerprint.start.is_of_first_release() && settings.precision == Precision::Bf16 {
        tell(
            "note: weights are now rounded to bf16 by dithering, so small updates count at once. The run will not \
             go on to the byte as it would have under the version that began it.",
        );
    }
}

impl Run<'_> {
    /// Takes what `state` does not hold from the checkpoint. Says whether that has a reference of its own.
    fn restore(&mut self, checkpoint: &Path) -> Result<bool> {
        self.engine.restore(checkpoint, self.state.updates)?;
        self.source.restore(checkpoint, self.state.position, &self.state.outstanding, self.state.steps)?;
        self.recorder.restore_reference(&mut self.engine, checkpoint)
    }

    fn branch_off(&mut self, checkpoint: &Path) -> Result<()> {
        let has_reference = self.restore(checkpoint)?;
        let steps = self.state.steps;
        tell(format!("branching off {} after step {steps}, with its optimiser", checkpoint.display()));
        let has_lost_reference =
            !has_reference && self.state.position.supervised > 0 && !self.state.ends_supervised;
        if has_lost_reference && self.settings.algorithm.needs_reference() {
            tell(
                "note: the checkpoint has not kept the model that its supervised steps made, so it is the reference itself",
            );
            self.recorder.adopt_reference(&mut self.engine)?;
        }
        Ok(())
    }
}
