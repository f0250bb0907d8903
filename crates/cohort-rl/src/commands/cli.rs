//! The command line: which command to run, and the exit status.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use cohort_tasks::printable;
use serde_json::json;

use crate::commands;
use crate::ranks::{Team, launch};
use crate::settings;
use crate::support::caller;
use crate::support::console::{print, tell};
use crate::support::error::{Error, Result};

/// Group-relative reinforcement learning for language models.
#[derive(Parser)]
#[command(name = "cohort", version, after_help = "Start with: cohort train quickstart")]
enum Command {
    /// Train a model by reinforcement learning, from examples, or from a teacher
    #[command(after_help = "Examples:\n  cohort train quickstart\n  \
        cohort train gsm8k algorithm=dapo lora.rank=16 --dry-run\n  \
        cohort train model=Qwen/Qwen3-0.6B data.train=questions.csv reward=math\n  \
        cohort train --resume runs/gsm8k-1 steps=400")]
    Train(commands::train::Args),
    /// Score a model, or a run's model, on test data
    #[command(after_help = "Example:\n  cohort eval runs/quickstart-1 eval.samples=8 --json")]
    Eval(commands::eval::Args),
    /// Sample a completion for each prompt
    #[command(
        after_help = "Example:\n  echo '{\"prompt\": \"What is 2 + 3?\"}' | cohort generate runs/quickstart-1"
    )]
    Generate(commands::generate::Args),
    /// Give the log-probabilities of completions
    #[command(
        after_help = "Example:\n  cohort score runs/quickstart-1 --input runs/quickstart-1/rollouts.jsonl"
    )]
    Score(commands::score::Args),
    /// Offer a model through OpenAI's chat completions API
    #[command(after_help = "Example:\n  cohort serve runs/quickstart-1 --port 8080")]
    Serve(commands::serve::Args),
    /// Write one HTML page about a run, or comparing several
    #[command(after_help = "Example:\n  cohort report runs/grpo runs/dapo -o compared.html")]
    Report(commands::report::Args),
    /// Turn a checkpoint into a Hugging Face folder of safetensors
    #[command(after_help = "Example:\n  cohort export runs/gsm8k-1/checkpoints/step-100 step-100")]
    Export(commands::export::Args),
    /// Judge final answers against gold ones
    Verify(commands::verify::Args),
    /// Show what an algorithm does to a batch of rewards and log-probabilities
    Loss(commands::loss::Args),
    /// List the built-in algorithms, or print one
    Algorithms(commands::algorithms::Args),
    /// List the built-in recipes, or print one
    Recipes(commands::recipes::Args),
    /// Show the devices, check their arithmetic, and time it
    Doctor(commands::doctor::Args),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "Example:\n  source <(cohort completions bash)")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self, team: &Team) -> Result<()> {
        match self {
            Self::Train(args) => commands::train::run(args, team),
            Self::Eval(args) => commands::eval::run(args, team),
            Self::Generate(args) => commands::generate::run(args),
            Self::Score(args) => commands::score::run(args),
            Self::Serve(args) => commands::serve::run(args),
            Self::Report(args) => commands::report::run(args),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "cohort", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
            Self::Export(args) => commands::export::run(args),
            Self::Doctor(args) => commands::doctor::run(args),
            Self::Verify(args) => commands::verify::run(args),
            Self::Loss(args) => commands::loss::run(args),
            Self::Algorithms(args) => commands::algorithms::run(args),
            Self::Recipes(args) => commands::recipes::run(args),
        }
    }
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let ended = parse().and_then(|command| {
        caller::attach()?;
        let has_ranks = matches!(command, Command::Train(_) | Command::Eval(_));
        // The error is shown before any rank exits, since a launcher then ends the others.
        let run = |team: &Team| conclude(team.settle(command.run(team)));
        if has_ranks { launch::join(run) } else { Ok(run(&Team::alone())) }
    });
    ended.unwrap_or_else(|error| conclude(Err(error)))
}

fn conclude(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    match error {
        Error::OutputClosed => {}
        Error::Interrupted => tell(&error),
        // The caller raises it as an exception.
        _ if caller::notify(|| json!({"event": "error", "message": printable(&error.to_string())})) => {}
        _ => tell(format!("error: {error}")),
    }
    ExitCode::from(error.exit_status())
}

fn parse() -> Result<Command> {
    let words = std::env::args_os().map(|word| {
        word.into_string().map_err(|word| Error::input(format!("the argument {word:?} is not UTF-8 text")))
    });
    let words = settings::flags_to_assignments(words.collect::<Result<_>>()?, Command::command());
    Ok(Command::parse_from(words))
}
