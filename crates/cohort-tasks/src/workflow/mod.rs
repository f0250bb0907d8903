//! How episodes are played. One of several turns runs as plain sequential code on a thread from a pool, and so
//! waits for its environment or agent without holding up any other. A single turn needs no thread.

mod agent;
mod chain;
mod env;
mod pool;
mod single;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use agent::AgentSpec;
pub use chain::Chain;
pub use env::EnvSpec;
pub use pool::Playing;
pub use single::SingleTurn;

use crate::child::{Attempt, make_room_for_children};
use crate::episode::{Ending, Task, Turn};
use crate::error::{Error, Result};
use crate::policy::{Policy, Session};
use pool::{MakePlayer, Pool};

/// Episodes in flight when they need no process of their own: more than any sampler runs at once.
pub const EPISODES_IN_FLIGHT: usize = 1024;

#[derive(Clone, Debug)]
pub enum WorkflowSpec {
    /// One reply to the task's prompt.
    Single,
    Chain(Chain),
    Env(EnvSpec),
    Agent(AgentSpec),
}

#[derive(Clone, Debug)]
pub struct WorkflowOptions {
    pub max_turns: usize,
    /// How many earlier turns an environment's prompt shows. `None`: all.
    pub history: Option<usize>,
    /// The longest that outside code may keep an episode waiting.
    pub timeout: Duration,
    /// Child processes, each of which plays one episode at a time.
    pub workers: usize,
    pub python: Option<PathBuf>,
}

/// One episode to play.
pub struct Job<'a> {
    pub task: &'a Task,
    pub sample: usize,
    /// The same for a whole group, so that its episodes start alike.
    pub seed: u32,
}

/// Plays episodes one after another, and keeps between them whatever is slow to start.
trait Player: Send {
    /// `stop` turns true when the episode is no longer wanted.
    fn play(
        &mut self,
        job: &Job,
        session: &Arc<Session>,
        stop: &dyn Fn() -> bool,
    ) -> Attempt<(Vec<Turn>, Ending)>;

    /// Finds what would fail in every episode.
    fn check(&mut self, _example: &Task) -> Attempt<()> {
        Ok(())
    }
}

/// Dropping it ends its child processes.
pub struct Workflow {
    pub spec: WorkflowSpec,
    /// `None` for single turns.
    pool: Option<Pool>,
}

impl WorkflowSpec {
    /// Whether an environment or an agent writes the prompts and gives a reward.
    pub fn is_interactive(&self) -> bool {
        matches!(self, Self::Env(_) | Self::Agent(_))
    }

    /// Whether each episode in flight has a child process.
    fn has_children(&self) -> bool {
        match self {
            Self::Single | Self::Chain(_) => false,
            Self::Env(env) => !env.is_in_process(),
            Self::Agent(_) => true,
        }
    }

    fn most_turns(&self, options: &WorkflowOptions) -> usize {
        match self {
            Self::Single => 1,
            Self::Chain(chain) => chain.roles(),
            Self::Env(_) | Self::Agent(_) => options.max_turns,
        }
    }

    /// `None` for single turns.
    fn player_maker(&self, options: &WorkflowOptions) -> Result<Option<MakePlayer>> {
        let options = options.clone();
        Ok(Some(match self.clone() {
            Self::Single => return Ok(None),
            Self::Chain(chain) => Box::new(move || Box::new(chain.clone())),
            Self::Env(env) => Box::new(move || Box::new(env.player(&options))),
            Self::Agent(agent) => {
                let endpoint = Arc::new(crate::Endpoint::for_episodes()?);
                Box::new(move || Box::new(agent.player(&options, &endpoint)))
            }
        }))
    }
}

impl Workflow {
    /// Starts one of its processes, if it has any, so that broken code is found before a model loads.
    pub fn start(spec: WorkflowSpec, options: &WorkflowOptions, example: Option<&Task>) -> Result<Self> {
        let cannot_start = |cause| Error::input(format!("cannot start the workflow: {cause}"));
        let workers = if spec.has_children() { options.workers } else { EPISODES_IN_FLIGHT };
        let room = if spec.has_children() { make_room_for_children(workers) } else { Ok(()) };
        let Some(make_player) = spec.player_maker(options)? else { return Ok(Self { spec, pool: None }) };
        let mut first = make_player();
        example.map_or(Ok(()), |task| first.check(task)).map_err(cannot_start)?;
        let pool =
            Pool::start(first, make_player, workers, spec.most_turns(options)).map_err(cannot_start)?;
        if let Err(cramped) = room {
            pool.limit_to(cramped.children, cramped.cause);
        }
        Ok(Self { spec, pool: Some(pool) })
    }

    /// Starts playing, and returns at once. Each job ends with an event to the `policy`'s sampler.
    /// `None` for single turns, which the sampler's own thread plays with [`SingleTurn`].
    pub fn play(&mut self, jobs: &[Job], policy: Policy) -> Option<Playing> {
        Some(self.pool.as_mut()?.play(jobs, &policy))
    }

    /// Says so if a limit of the system has lowered the number of episodes in flight since the last call.
    pub fn take_warning(&self) -> Option<String> {
        self.pool.as_ref()?.take_warning()
    }
}
