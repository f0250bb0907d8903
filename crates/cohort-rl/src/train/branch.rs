//! A new run that begins at another's checkpoint: with its weights, its optimiser and its place in the data.

use std::path::{Path, PathBuf};

use super::recorder::{Fingerprint, State};
use super::source::{Place, Position};
use crate::model::{Model, adapter_targets};
use crate::rollout::tasks::RunData;
use crate::run_folder::checkpoint::Checkpoint;
use crate::settings::{Init, Lora, Settings};
use crate::support::console::tell;
use crate::support::error::{Error, Result};

/// The checkpoint that a run branches off.
pub struct Parent {
    pub checkpoint: PathBuf,
    pub state: State,
    settings: Settings,
}

impl Parent {
    /// `path` is a checkpoint, or a run for its latest.
    pub fn open(path: &Path) -> Result<Self> {
        let Checkpoint { path: checkpoint, settings } = Checkpoint::open(path)?;
        Ok(Self { state: State::read(&checkpoint)?, settings, checkpoint })
    }

    /// The optimiser's state fits only the same weights, trained in the same way.
    pub fn check_fits(&self, settings: &Settings, model: &Model) -> Result<()> {
        let refuse = |cause: &str| {
            let checkpoint = self.checkpoint.display();
            Error::input(format!(
                "{cause}. To take only its weights, give model={checkpoint} in place of --from"
            ))
        };
        let shape = |lora: &Lora| {
            (lora.rank, lora.alpha, adapter_targets(lora, &model.config), lora.adapter.is_some())
        };
        if shape(&settings.lora) != shape(&self.settings.lora) {
            return Err(refuse("a branch must have the `lora` settings of its checkpoint"));
        }
        if settings.long_rope != self.settings.long_rope {
            return Err(refuse("a branch must have the `long_rope` of its checkpoint"));
        }
        if settings.quantize != self.settings.quantize && model.config.adapter.is_some() {
            return Err(refuse("a branch must have the `quantize` of its checkpoint"));
        }
        if settings.warm_start.is_wanted() && self.settings.algorithm.is_supervised() {
            return Err(refuse(
                "the checkpoint has had its supervised steps, so go on to RL with warm_start=null",
            ));
        }
        // Another `seed` draws other weights, which the checkpoint's then replace unless they are the reference.
        let is_drawn = [settings, &self.settings].iter().all(|settings| settings.init == Init::Random);
        let start = &self.state.fingerprint.start;
        let fits = match is_drawn && !settings.algorithm.needs_reference() {
            true => start.check_description(model),
            false => start.check_weights(model),
        };
        fits.map_err(|error| refuse(&error.to_string()))
    }

    /// Where a branch with this `fingerprint` begins. Its logs, its evaluations and its warnings are its own.
    pub fn first_state(
        &self,
        settings: &Settings,
        data: &RunData,
        fingerprint: &Fingerprint,
    ) -> Result<State> {
        let State { steps, updates, ends_supervised, .. } = self.state;
        let mut earlier = self.state.position.without_queue(steps);
        // A branch may draw otherwise, so it goes back to the first draw that has a task left.
        earlier.drawn = self.state.outstanding.first().map_or(earlier.drawn, |ticket| ticket.draw);
        let own = &self.state.fingerprint;
        let mut position = Position { drawn: 0, examples_drawn: 0, ..earlier };
        let is_past_warm_start = settings.warm_start.is_wanted() && earlier.sampled > 0;
        let mut has_steps_left = false;
        if is_past_warm_start {
            tell("note: RL has begun at the checkpoint, so the branch takes no warm start");
        } else if let Some((examples, supervised)) = data.examples.as_ref().zip(settings.supervised()) {
            let parents = self.settings.supervised().unwrap_or_else(|| supervised.clone());
            let place = Place { settings: &parents, rows: examples.all.len(), drawn: earlier.examples_drawn };
            position.examples_drawn = going_on(&place, &supervised, own.examples == fingerprint.examples);
            let length = supervised.run_length(place.rows);
            has_steps_left = supervised.length_done(position.supervised, position.examples_drawn) < length;
        }
        if let Some(tasks) = &data.tasks {
            let place = Place { settings: &self.settings, rows: tasks.all.len(), drawn: earlier.drawn };
            position.drawn = going_on(&place, settings, own.train == fingerprint.train);
            has_steps_left |=
                settings.length_done(position.sampled, position.drawn) < tasks.run_length(settings);
        }
        if !has_steps_left {
            let length = if settings.steps.is_some() { "steps" } else { "epochs" };
            return Err(Error::input(format!(
                "a branch counts on from step {steps} of its checkpoint, which leaves it none to take; raise `{length}`"
            )));
        }
        Ok(State { steps, updates, ends_supervised, position, ..State::default() })
    }
}

/// The draws that lie behind a branch with these `settings`.
fn going_on(place: &Place, settings: &Settings, has_same_rows: bool) -> usize {
    if place.drawn == 0 {
        return 0;
    }
    if !has_same_rows {
        tell("note: the training data is not the checkpoint's, so the branch starts at its beginning");
        return 0;
    }
    if !place.has_order_of(settings) {
        tell(
            "note: the data is in another order than the checkpoint's, so this epoch repeats some rows and misses others",
        );
    }
    place.draws_under(settings)
}
