//! How a run is saved when it ends or stops. What the user is then told follows from what is on the disk.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::Recorder;
use super::snapshot::{Snapshot, write_model};
use super::state::State;
use crate::run_folder::checkpoint::{Order, Writing};
use crate::run_folder::{ADAPTER, LogLengths, MODEL, RunFolder, WARNINGS, checkpoint};
use crate::settings::{Data, Settings};
use crate::support::console::shell_word;
use crate::support::error::{Error, Result};

/// How the loop came to an end.
pub struct Stop {
    /// The same on all ranks.
    pub result: Result<()>,
    /// Whether all steps are spent and none has taught anything, so that resuming cannot help.
    pub is_in_vain: bool,
    /// How a Python caller would go on.
    pub how_to_resume: Option<String>,
}

impl Stop {
    /// Of another rank's error, only the message arrives.
    fn has_diverged(&self) -> bool {
        let symptom = cohort_engine::Error::NotFinite.to_string();
        self.result.as_ref().is_err_and(|error| error.to_string().contains(&symptom))
    }
}

/// What came of saving.
struct Saved {
    checkpoint: Result<()>,
    /// In the run's own folder.
    model: Result<()>,
    /// A new folder that has the model, because the run's own could not keep the weights.
    rescue: Option<RunFolder>,
}

impl Recorder<'_> {
    /// Saves the run, says where it is, and gives its verdict.
    pub fn close(&mut self, snapshot: Snapshot, stop: Stop) -> Result<()> {
        let verdict = self.put_away(snapshot, stop);
        self.finish_report(&verdict);
        verdict
    }

    fn put_away(&mut self, mut snapshot: Snapshot, stop: Stop) -> Result<()> {
        if !self.team.follow("whether the run has started", || Ok(self.folder.has_started()))? {
            return stop.result;
        }
        let state = snapshot.state;
        let has_trained = self
            .team
            .follow("whether the run has trained", || Ok(state.steps > 0 || snapshot.is_mid_step()))?;
        self.has_diverged = has_trained && stop.has_diverged();
        let saved = has_trained.then(|| self.save(&mut snapshot)).transpose()?;
        // These come of a step that was not taken, so no checkpoint counts them.
        let warnings = self.warning_lines(state.steps);
        let logged = warnings.map_or(Ok(()), |lines| self.folder.append(WARNINGS, lines));
        self.trackers.finish(&self.progress);

        let Err(error) = stop.result else {
            return saved.map_or(Ok(()), |saved| saved.verdict(&self.folder)).and(logged);
        };
        let mut folders = vec![&self.folder];
        if let Some(saved) = &saved {
            saved.faults().iter().filter(|(_, cause)| *cause != error.to_string()).for_each(
                |(what, cause)| {
                    self.progress.say(format!("{what}: {cause}"));
                },
            );
            let when = match snapshot.is_mid_step() {
                true => format!("in the middle of step {}", state.steps + 1),
                false => format!("after step {}", state.steps),
            };
            self.progress.say(format!("stopped {when}; {}", saved.whereabouts(&self.folder)));
            folders.extend(&saved.rescue);
        }
        if self.has_diverged {
            self.progress.say(after_divergence(&self.folder, state, self.settings));
        } else if !stop.is_in_vain {
            how_to_go_on(&folders, state, &self.settings.data, stop.how_to_resume)
                .iter()
                .for_each(|line| self.progress.say(line));
        }
        Err(error)
    }

    /// The checkpoint comes first, since a run that has a model and no checkpoint cannot be resumed.
    fn save(&mut self, snapshot: &mut Snapshot) -> Result<Saved> {
        let team = self.team.clone();
        if let Err(error) = team.settle(self.finish_checkpoint()) {
            self.progress.say(format!("warning: an earlier checkpoint was not finished: {error}"));
        }
        let is_due =
            team.follow("whether a last checkpoint is due", || Ok(self.lacks_checkpoint(snapshot)))?;
        let checkpoint = team.settle(if is_due { self.write_checkpoint(snapshot) } else { Ok(()) });
        let model = self.save_model(&self.folder, snapshot);
        let has_checkpoint = checkpoint.is_ok() && self.allows_checkpoint(snapshot);
        let is_safe = team.follow("whether the weights are safe", || {
            Ok(model.is_ok() || has_checkpoint && self.folder.check().is_ok())
        })?;
        let rescue = if is_safe { None } else { self.rescue(snapshot)? };
        Ok(Saved { checkpoint, model, rescue })
    }

    fn save_model(&self, folder: &RunFolder, snapshot: &mut Snapshot) -> Result<()> {
        self.progress.activity(format!("saving {MODEL}"));
        self.team.settle(write_model(folder, MODEL, ADAPTER, snapshot.engine, &self.tokenizer))
    }

    /// Makes a run folder, without logs, in the first place that takes the model.
    fn rescue(&self, snapshot: &mut Snapshot) -> Result<Option<RunFolder>> {
        let working_directory = Path::new("");
        let beside = self.folder.path().parent().unwrap_or(working_directory);
        for parent in [beside, working_directory, &std::env::temp_dir()] {
            let Ok(mut folder) = self.team.settle(self.folder.substitute_in(parent)) else { continue };
            if self.save_model(&folder, snapshot).is_err() {
                continue;
            }
            folder.keep();
            if self
                .team
                .follow("whether the rescue gets a checkpoint", || Ok(self.allows_checkpoint(snapshot)))?
            {
                // If this fails, as when queued batches were lost, the user hears that there is no checkpoint.
                let order = Order { run: &folder, step: snapshot.state.steps, keep: 1, buffer_bytes: 0 };
                let writing = snapshot.begin_checkpoint(self, &order, &LogLengths::new());
                self.team.settle(writing.and_then(Writing::finish)).ok();
            }
            return Ok(Some(folder));
        }
        Ok(None)
    }
}

impl Saved {
    /// What could not be written in the run's own folder, and why.
    fn faults(&self) -> Vec<(&'static str, String)> {
        let parts = [
            ("no new checkpoint could be written", &self.checkpoint),
            ("the model could not be saved in the run's folder", &self.model),
        ];
        let mut faults = Vec::from_iter(
            parts.into_iter().filter_map(|(what, part)| Some((what, part.as_ref().err()?.to_string()))),
        );
        faults.dedup_by(|(_, cause), (_, earlier)| cause == earlier);
        faults
    }

    fn whereabouts(&self, own: &RunFolder) -> String {
        match self.rescue.as_ref().or(self.model.is_ok().then_some(own)) {
            Some(folder) => format!("the model is saved in {}", folder.path().join(MODEL).display()),
            None if latest_checkpoint(own).is_some() => format!(
                "the model is not saved, but `cohort export {} FOLDER` makes one of the latest checkpoint",
                path_word(own.path())
            ),
            None => "the model could not be saved anywhere".to_owned(),
        }
    }

    /// For a run that took all its steps.
    fn verdict(&self, own: &RunFolder) -> Result<()> {
        let faults = Vec::from_iter(self.faults().iter().map(|(what, cause)| format!("{what}: {cause}")));
        if faults.is_empty() {
            return Ok(());
        }
        let whereabouts = self.whereabouts(own);
        Err(Error::failure(format!("{}\nThe run took all its steps; {whereabouts}", faults.join("\n"))))
    }
}

fn latest_checkpoint(folder: &RunFolder) -> Option<usize> {
    folder.check().ok().and_then(|()| checkpoint::latest_step(folder.path()))
}

/// A resumed run would come to the same weights again, so none is offered.
fn after_divergence(folder: &RunFolder, state: &State, settings: &Settings) -> String {
    let warm_start =
        settings.supervised().filter(|_| settings.warm_start.is_wanted() && state.position.sampled == 0);
    let key = if warm_start.is_some() { "warm_start.lr" } else { "optimizer.lr" };
    let lower_lr = warm_start.as_ref().unwrap_or(settings).optimizer.lr / 4.0;
    match checkpoint::latest_before(folder.path(), state.steps) {
        Some(earlier) => format!(
            "these weights cannot go on. To branch off earlier ones at a lower rate: cohort train --from {} {key}={lower_lr:e}",
            path_word(&earlier)
        ),
        None => "these weights cannot go on, and no checkpoint has earlier ones; start a new run".to_owned(),
    }
}

/// The data files that give their rows only once.
fn pipes(data: &Data) -> Vec<String> {
    let sources = data.train.iter().chain(&data.test).flat_map(|sources| sources.iter()).map(Path::new);
    let pipes = sources.filter(|path| path.metadata().is_ok_and(|file| file.file_type().is_fifo()));
    pipes.map(path_word).collect()
}

/// Offers `--resume` only for a folder that will accept it: of `folders`, the one that has come furthest.
fn how_to_go_on(
    folders: &[&RunFolder],
    state: &State,
    data: &Data,
    in_python: Option<String>,
) -> Vec<String> {
    let usable = folders.iter().filter(|folder| folder.check().is_ok());
    let Some(folder) = usable.max_by_key(|folder| latest_checkpoint(folder)) else { return Vec::new() };
    let model = folder.path().join(MODEL);
    let caveat = match latest_checkpoint(folder) {
        Some(step) if step == state.steps => None,
        Some(step) => {
            Some(format!("the latest checkpoint is of step {step}, so later steps will be taken again"))
        }
        None if model.exists() => {
            let word = path_word(&model);
            return vec![format!(
                "there is no checkpoint to go on from; a new run can start with model={word}"
            )];
        }
        None => Some("there is no checkpoint yet, so the run will start again".to_owned()),
    };
    let pipes = pipes(data);
    let command = if let Some(call) = in_python {
        format!("to go on: {}", call.replace("FOLDER", &format!("{:?}", folder.path())))
    } else if state.fingerprint.has_own_rewards() {
        format!("to go on: call `Training::resume({:?})`, with the same rewards", folder.path())
    } else if !pipes.is_empty() {
        format!(
            "the data came through a pipe, so to go on, send the same rows to {} again, and resume the run in {}",
            pipes.join(" and "),
            path_word(folder.path())
        )
    } else {
        format!("to go on: cohort train --resume {}", path_word(folder.path()))
    };
    caveat.into_iter().chain([command]).collect()
}

/// A path as a word of a command, where it cannot pass for a flag.
fn path_word(path: &Path) -> String {
    let is_like_flag = path.as_os_str().as_encoded_bytes().starts_with(b"-");
    let path = if is_like_flag { Path::new(".").join(path) } else { PathBuf::from(path) };
    shell_word(&path.display().to_string())
}
