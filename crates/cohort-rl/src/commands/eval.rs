//! `cohort eval`

use std::fs::File;
use std::path::Path;

use cohort_engine::Workload;
use cohort_tasks::printable;

use super::saved_by_run::SavedByRun;
use crate::model::{Model, Teacher};
use crate::ranks::{Team, launch};
use crate::rollout::evaluation::Evaluation;
use crate::rollout::judge::{Judge, is_users_own};
use crate::rollout::tasks::{MemoryInUse, Reading, TaskSet, TestSet};
use crate::rollout::{RolloutWorker, tasks};
use crate::run_folder::{unwritable, write_lines};
use crate::settings::{Arguments, Purpose, Resolved, Settings};
use crate::support::console::{print, tell};
use crate::support::error::{Error, Result};
use crate::support::{interrupt, jsonl};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Arguments,
}

pub fn run(args: Args, team: &Team) -> Result<()> {
    let resolved = args.settings.resolve(Purpose::Eval)?;
    interrupt::listen()?;
    launch::spread(team, &resolved.settings, |team| evaluate(&resolved, args.json, team))
}

fn evaluate(resolved: &Resolved, json: bool, team: &Team) -> Result<()> {
    let settings = &resolved.settings;
    team.check_same("the settings", resolved.common_to_ranks())?;
    settings.eval.results.as_deref().filter(|_| team.is_leader()).map_or(Ok(()), check_results_path)?;
    let saved_by_run = SavedByRun::of(settings);
    // The prompts decide what is held out, so another reading of them would test on rows that were trained on.
    let split_by_run = saved_by_run.as_ref().filter(|_| settings.data.holdout.is_some());
    let reading = split_by_run.map_or(Reading::LATEST, SavedByRun::reading);
    let test = team.leader_first("the data's download", || tasks::read_test(settings, reading))?;
    let mut judge = Judge::start(settings, &test, &[])?;
    let model = Model::open(settings, team)?;
    let test = TestSet::prepare(test, settings, &model, &judge)?;
    let teacher = Teacher::open(settings, &model, test.longest_row())?;
    if team.count() > 1 {
        team.check_same(
            "the checksums",
            [("the weights' checksum", model.checksum()?), ("the tasks' checksum", test.checksum())],
        )?;
    }
    if settings.reward.iter().chain(&settings.eval.metric).any(is_users_own) {
        let done = saved_by_run.as_ref().map_or(0, SavedByRun::steps);
        let train = team
            .leader_first("the training data's download", || Ok(training_tasks(settings, &model, &judge)))?;
        let length = train.as_ref().map(|train| train.run_length(settings)).or(settings.steps);
        judge.set_progress(done, length.unwrap_or(1).max(done));
        judge.set_steps_per_epoch(train.map_or(0, |train| train.draws_per_epoch(settings)));
    }
    let workload = Workload::Inference {
        longest_row: test.longest_row(),
        sequences: (test.task_count() * settings.eval.samples).min(model.device.profile.busy_sequences),
    };
    let in_use = MemoryInUse::beside(&model).with_test(Some(&test)).with_teacher(teacher.as_ref());
    let plan = in_use.plan(&workload, None)?;
    let first_task = test.tasks.as_ref().map(|tasks| &tasks.all[0]);
    let (mut worker, mut engine) = RolloutWorker::start(settings, model, plan, judge, first_task)?;
    let mut teacher = teacher.map(Teacher::load).transpose()?;

    let evaluation = Evaluation::run(&mut worker, &mut engine, teacher.as_mut(), settings, &test)?;
    worker.progress.clear();
    if !team.is_leader() {
        return Ok(());
    }
    let saved = settings.eval.results.as_deref().map_or(Ok(()), |path| {
        let file = File::create_new(path);
        file.and_then(|file| write_lines(file, evaluation.lines(&worker.judge)))
            .map_err(|e| unwritable(path, e))
    });
    // The figures are worth having even if the file could not be written.
    let report = evaluation.report(settings, &worker.judge);
    if report.overall.count == 0 {
        return Err(Error::input("no task could be scored: the checks failed or had no opinion"));
    }
    let printed = if json { jsonl::print(&report) } else { print(&printable(&report.to_string())) };
    saved.and(printed)
}

/// An evaluation does not fail for want of training data.
fn training_tasks(settings: &Settings, model: &Model, judge: &Judge) -> Option<TaskSet> {
    let explain = |cause: &Error| {
        if settings.data.train.is_some() {
            tell(format!("note: rewards are not told how many steps an epoch has, since {cause}"));
        }
    };
    tasks::training_tasks(settings, model, judge).inspect_err(explain).ok()
}

/// Finds out before the work that its results can be written, and that they replace nothing.
fn check_results_path(path: &Path) -> Result<()> {
    File::create_new(path).and_then(|_| std::fs::remove_file(path)).map_err(|error| {
        Error::input(format!("cannot write eval.results={}: {error}; name a new file", path.display()))
    })
}
