//! Notices when the sampler has too little to do, only because episodes wait for a worker.

use std::time::Duration;

use cohort_engine::Sampler;

use crate::support::progress::Progress;

/// Less than this may be the processes' start.
const NOTABLE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Starvation {
    playing: Duration,
    starved: Duration,
    is_told: bool,
}

impl Starvation {
    /// `time` has passed. `full_capacity` is how many episodes are being played, if others wait for them.
    pub fn observe(
        &mut self,
        time: Duration,
        sampler: &Sampler,
        full_capacity: Option<usize>,
        progress: &Progress,
    ) {
        self.playing += time;
        let Some(capacity) = full_capacity.filter(|_| 2 * sampler.open_requests() < sampler.appetite())
        else {
            return;
        };
        self.starved += time;
        if self.starved > NOTABLE.max(self.playing / 2) && !std::mem::replace(&mut self.is_told, true) {
            // No warning, since those are logged, and a log must not depend on the clock.
            progress.say(format!(
                "note: the sampler is starved. It could run {} sequences at once, and mostly has less than half of \
                 that, while episodes wait because only {capacity} are played at a time. Raise workflow.workers, or \
                 let each serve several with workflow.episodes_per_worker.",
                sampler.appetite()
            ));
        }
    }
}
