//! Time limits on outside code. They stand still while this process is suspended, as by Ctrl-Z or a scheduler.

use std::mem;
use std::time::{Duration, Instant};

use super::Setback;

/// How often a waiting thread looks at its timer, and whether it should stop.
pub(crate) const POLL: Duration = Duration::from_millis(50);
/// No clock stops for a suspension, and SIGSTOP gives no notice. It shows as a longer gap between two looks.
const LONGEST_GAP: Duration = POLL.saturating_mul(5);

/// Counts down only as long as it is looked at every [`POLL`].
pub(crate) struct Timer {
    left: Duration,
    last_look: Instant,
}

impl Timer {
    pub fn new(limit: Duration) -> Self {
        Self { left: limit, last_look: Instant::now() }
    }

    pub fn left(&mut self) -> Duration {
        let now = Instant::now();
        let gap = now - mem::replace(&mut self.last_look, now);
        self.left = self.left.saturating_sub(if gap > LONGEST_GAP { POLL } else { gap });
        self.left
    }
}

/// A limit, by the setting that it comes from.
#[derive(Clone, Copy)]
pub(crate) enum Timeout {
    Reward(Duration),
    Workflow(Duration),
}

impl Timeout {
    pub fn limit(self) -> Duration {
        let (Self::Reward(limit) | Self::Workflow(limit)) = self;
        limit
    }

    pub fn missed(self) -> Setback {
        let seconds = self.limit().as_secs_f64();
        Setback::Late(match self {
            Self::Reward(_) => {
                format!("it timed out (reward_timeout={seconds}), so it was killed and will be restarted")
            }
            Self::Workflow(_) => format!("it hung for workflow.timeout={seconds} seconds, and was killed"),
        })
    }
}
