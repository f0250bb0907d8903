//! Where metrics go beside `metrics.jsonl`. A tracker that fails is dropped with a warning, and the run goes on.

mod tensorboard;

use std::path::Path;

use cohort_tasks::Listener;
use serde_json::{Map, Value, json};

use self::tensorboard::EventFile;
use crate::run_folder::report::figures;
use crate::run_folder::{CONFIG, METRICS, TENSORBOARD};
use crate::settings::{self, Settings};
use crate::support::jsonl::log_lines;
use crate::support::progress::Progress;

#[derive(Default)]
pub struct Trackers {
    events: Option<EventFile>,
    wandb: Option<Listener>,
}

impl Trackers {
    /// TensorBoard's file is written afresh from what the run has logged, so a resumed run has no step twice.
    pub fn start(settings: &Settings, run: &Path, progress: &Progress) -> Self {
        let events = EventFile::create(&run.join(TENSORBOARD))
            .inspect_err(|cause| lose("TensorBoard", cause, progress));
        let mut trackers = Self { events: events.ok(), wandb: None };
        log_lines(&run.join(METRICS)).for_each(|line| trackers.log(&line, progress));
        for name in &settings.report_to {
            match name.as_str() {
                "wandb" | "all" => {
                    trackers.wandb =
                        start_wandb(settings, run).inspect_err(|cause| lose("wandb", cause, progress)).ok()
                }
                "tensorboard" | "none" | "console" => {}
                _ => progress
                    .warn(format!("report_to={name} has no effect: the trackers are tensorboard and wandb")),
            }
        }
        trackers
    }

    /// `line` is one of `metrics.jsonl`.
    pub fn log(&mut self, line: &Value, progress: &Progress) {
        let step = line["step"].as_u64().unwrap_or_default();
        let figures = figures(line);
        self.events.take_if(|file| {
            file.write(step, &figures).inspect_err(|cause| lose("TensorBoard", cause, progress)).is_err()
        });
        let figures: Map<_, _> = figures.into_iter().map(|(name, figure)| (name, figure.into())).collect();
        let message = json!({"step": step, "figures": figures});
        self.wandb.take_if(|wandb| {
            wandb.tell(&message).inspect_err(|cause| lose("wandb", cause, progress)).is_err()
        });
    }

    pub fn finish(&mut self, progress: &Progress) {
        if let Some(Err(cause)) = self.wandb.take().map(Listener::finish) {
            lose("wandb", &cause, progress);
        }
    }
}

fn start_wandb(settings: &Settings, run: &Path) -> Result<Listener, String> {
    let config = settings::as_written(&run.join(CONFIG)).map_err(|error| error.to_string())?;
    let mut wandb = Listener::start(include_str!("wandb_shim.py"), settings.python.as_deref())?;
    wandb.tell(&json!({"folder": run.display().to_string(), "config": config})).map(|()| wandb)
}

fn lose(tracker: &str, cause: &dyn std::fmt::Display, progress: &Progress) {
    progress.warn(format!("the run goes on without {tracker}: {cause}"));
}
