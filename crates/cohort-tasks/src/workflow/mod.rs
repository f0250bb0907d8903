//! How episodes are played. One of several turns runs as plain sequential code on a thread from a pool, and so
//! waits for its environment or agent without holding up any other. A single turn needs no thread.

mod agent;
mod chain;
mod env;
mod pool;
mod single;
mod tools;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use agent::AgentSpec;
pub use chain::Chain;
pub use env::EnvSpec;
pub use pool::Playing;
pub use single::SingleTurn;
pub use tools::ToolsSpec;

use crate::child::{Attempt, Setback, Timeout, WorkerLimit, Workers, make_room_for_children};
use crate::episode::{Ending, Task, Turn};
use crate::error::{Error, Result};
use crate::policy::{Policy, Session};
use pool::{MakePlayer, Pool};
use tools::ToolPlayer;

/// Episodes in flight when they need no process of their own: more than any sampler runs at once.
pub const EPISODES_IN_FLIGHT: usize = 1024;

#[derive(Clone, Debug)]
pub enum WorkflowSpec {
    /// One reply to the task's prompt.
    Single,
    Chain(Chain),
    Env(EnvSpec),
    Agent(AgentSpec),
    Tools(ToolsSpec),
}

#[derive(Clone, Debug)]
pub struct WorkflowOptions {
    pub max_turns: usize,
    /// The most tokens after the prompt of an episode with tools, their results included.
    pub max_tokens: Option<usize>,
    /// How many earlier turns an environment's prompt shows. `None`: all.
    pub history: Option<usize>,
    /// The longest that outside code may keep an episode waiting.
    pub timeout: Duration,
    /// Child processes.
    pub workers: WorkerLimit,
    pub episodes_per_worker: usize,
    pub python: Option<PathBuf>,
}

/// The episodes of one group, to be played.
pub struct Jobs<'a> {
    pub task: &'a Task,
    /// One for all, so that they start alike.
    pub seed: u32,
    /// One for each sample, by which its calls and its end are known.
    pub numbers: Range<usize>,
}

/// One of those episodes.
struct Job<'a> {
    task: &'a Task,
    seed: u32,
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
    /// Whether its episodes may come with a reward of their own.
    pub gives_reward: bool,
    /// `None` for single turns.
    pool: Option<Pool>,
}

/// The players of a workflow of several turns.
struct Cast {
    make_player: MakePlayer,
    /// Whether each episode in flight has a child process.
    needs_child_each: bool,
    gives_reward: bool,
}

impl WorkflowSpec {
    /// Whether the user's code or an environment may write the prompts and give a reward.
    pub fn is_interactive(&self) -> bool {
        matches!(self, Self::Env(_) | Self::Agent(_) | Self::Tools(_))
    }

    fn has_children(&self) -> bool {
        match self {
            Self::Single | Self::Chain(_) => false,
            Self::Env(env) => !env.is_in_process(),
            Self::Agent(_) | Self::Tools(_) => true,
        }
    }

    /// Why its episodes cannot be threads of one process, if they have processes and cannot.
    fn obstacle_to_sharing(&self) -> Option<&'static str> {
        match self {
            Self::Env(env) if env.is_alfworld() => {
                Some("ALFWorld's games cannot run side by side in one process")
            }
            Self::Agent(agent) if agent.is_command() => Some("a command is started anew for each episode"),
            _ => None,
        }
    }

    fn most_turns(&self, options: &WorkflowOptions) -> usize {
        match self {
            Self::Single => 1,
            Self::Chain(chain) => chain.roles(),
            Self::Env(_) | Self::Agent(_) | Self::Tools(_) => options.max_turns,
        }
    }

    /// `None` for single turns.
    fn cast(&self, options: &WorkflowOptions, workers: Arc<Workers>) -> Result<Option<Cast>> {
        let options = options.clone();
        let mut needs_child_each = self.has_children();
        let mut gives_reward = self.is_interactive();
        let make_player: MakePlayer = match self.clone() {
            Self::Single => return Ok(None),
            Self::Chain(chain) => Box::new(move || Box::new(chain.clone())),
            Self::Env(env) => Box::new(move || Box::new(env.player(&options, &workers))),
            Self::Agent(agent) => {
                let endpoint = Arc::new(crate::Endpoint::for_episodes()?);
                Box::new(move || Box::new(agent.player(&workers, &endpoint)))
            }
            Self::Tools(tools) => {
                let toolbox = tools.open(workers).map_err(cannot_start)?;
                needs_child_each = toolbox.has_environment();
                gives_reward = toolbox.gives_reward();
                let player = ToolPlayer::new(Arc::new(toolbox), &options);
                Box::new(move || Box::new(player.clone()))
            }
        };
        Ok(Some(Cast { make_player, needs_child_each, gives_reward }))
    }
}

fn cannot_start(cause: Setback) -> Error {
    Error::input(format!("cannot start the workflow: {cause}"))
}

impl Workflow {
    /// Starts one of its processes, if it has any, so that broken code is found before a model loads.
    pub fn start(spec: WorkflowSpec, options: &WorkflowOptions, example: Option<&Task>) -> Result<Self> {
        if let Some(obstacle) = spec.obstacle_to_sharing().filter(|_| options.episodes_per_worker > 1) {
            return Err(Error::input(format!(
                "workflow.episodes_per_worker must be 1, since {obstacle}; raise workflow.workers instead"
            )));
        }
        let timeout = Timeout::Workflow(options.timeout);
        let workers =
            Workers::new(options.workers, options.episodes_per_worker, options.python.clone(), timeout);
        if spec.has_children() {
            // What does not fit shows below, once it is known how many there will be.
            make_room_for_children(1).ok();
        }
        let Some(Cast { make_player, needs_child_each, gives_reward }) =
            spec.cast(options, Arc::clone(&workers))?
        else {
            return Ok(Self { spec, gives_reward: false, pool: None });
        };
        let mut first = make_player();
        example.map_or(Ok(()), |task| first.check(task)).map_err(cannot_start)?;

        let room = if spec.has_children() { make_room_for_children(workers.most_episodes()) } else { Ok(()) };
        let threads = if needs_child_each { workers.most_episodes() } else { EPISODES_IN_FLIGHT };
        let pool =
            Pool::start(first, make_player, threads, spec.most_turns(options)).map_err(cannot_start)?;
        if let Err(cramped) = room {
            pool.limit_to(cramped.children, cramped.cause);
        }
        Ok(Self { spec, gives_reward, pool: Some(pool) })
    }

    /// Starts playing, and returns at once. Each job ends with an event to the `policy`'s sampler.
    /// `None` for single turns, which the sampler's own thread plays with [`SingleTurn`].
    pub fn play(&mut self, jobs: Jobs, policy: &Policy) -> Option<Playing> {
        Some(self.pool.as_mut()?.play(jobs, policy))
    }

    pub fn has_several_turns(&self) -> bool {
        self.pool.is_some()
    }

    /// How many episodes it plays at once, if they wait for outside code.
    pub fn capacity(&self) -> Option<usize> {
        self.pool.as_ref().filter(|_| self.spec.has_children()).map(Pool::capacity)
    }

    /// Says so if a limit of the system has lowered the number of episodes in flight since the last call.
    pub fn take_warning(&self) -> Option<String> {
        self.pool.as_ref()?.take_warning()
    }
}
