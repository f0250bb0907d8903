//! The user's own agent: a Python function or a command, which talks to the model through the chat endpoint.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Job, Player};
use crate::child::{
    Attempt, Child, GRACE, Line, Program, PythonName, Resident, Setback, Timeout, Workers, command_words,
    spawn_command,
};
use crate::endpoint::Endpoint;
use crate::episode::{Ending, Role, Task, Turn};
use crate::error::{Error, Result, listing};
use crate::policy::Session;

#[derive(Clone, Debug)]
pub struct AgentSpec(Program);

/// What an agent gives back. With no reward, the run's `reward` setting judges its last turn.
/// A command's log line may be JSON too, so a report must have the key `reward`, and none that is unknown.
#[derive(Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct Report {
    #[serde(deserialize_with = "Option::deserialize")]
    reward: Option<Reward>,
    success: Option<bool>,
    #[serde(default)]
    parts: BTreeMap<String, f64>,
}

#[derive(Deserialize, PartialEq)]
#[serde(untagged)]
enum Reward {
    Shared(f64),
    Verdict(bool),
    ByRole(BTreeMap<Role, f64>),
}

enum Runner {
    Function(Resident),
    /// Started for each episode.
    Command(Vec<String>, Timeout),
}

struct AgentPlayer {
    runner: Runner,
    endpoint: Arc<Endpoint>,
}

impl Report {
    fn is_bare(&self) -> bool {
        self.success.is_none() && self.parts.is_empty()
    }
}

impl AgentSpec {
    /// `file.py:function`, a command line, or a command as a list of words.
    pub fn parse(setting: &Value) -> Result<Self> {
        if let Some(file) =
            setting.as_str().filter(|text| text.ends_with(".py") && !text.contains(['/', ' ']))
        {
            return Err(Error::input(format!(
                "name its function, as {file}:run, or give a command such as `python3 {file}`"
            )));
        }
        // A program's name may have a dot in it, as a function's path has.
        let is_program = |name: &&str| {
            let path = std::env::var_os("PATH").unwrap_or_default();
            !name.contains('/') && std::env::split_paths(&path).any(|folder| folder.join(name).is_file())
        };
        Ok(Self(match setting.as_str().filter(|name| !is_program(name)).and_then(PythonName::parse) {
            Some(function) => Program::Python(function),
            None => Program::Command(command_words(setting)?),
        }))
    }

    /// The setting, with a full path for each file that it names and `folder` has.
    pub fn anchored(&self, folder: &Path) -> Value {
        self.0.anchored(folder)
    }

    pub(super) fn is_command(&self) -> bool {
        matches!(self.0, Program::Command(_))
    }

    pub(super) fn player(&self, workers: &Arc<Workers>, endpoint: &Arc<Endpoint>) -> impl Player + use<> {
        let runner = match self.0.clone() {
            Program::Python(function) => {
                Runner::Function(workers.resident(include_str!("agent_shim.py"), vec![function]))
            }
            Program::Command(words) => Runner::Command(words, workers.timeout),
        };
        AgentPlayer { runner, endpoint: Arc::clone(endpoint) }
    }
}

impl Player for AgentPlayer {
    fn play(
        &mut self,
        job: &Job,
        session: &Arc<Session>,
        stop: &dyn Fn() -> bool,
    ) -> Attempt<(Vec<Turn>, Ending)> {
        let pass = self.endpoint.admit(Arc::clone(session))?;
        let base_url = self.endpoint.base_url();
        let no_proxy = no_proxy();
        let variables = [
            ("OPENAI_BASE_URL", base_url.as_str()),
            ("OPENAI_API_KEY", &pass.key),
            // The Agents SDK would send the episode, and its key, to OpenAI's tracing service.
            ("OPENAI_AGENTS_DISABLE_TRACING", "1"),
            ("NO_PROXY", &no_proxy),
            ("no_proxy", &no_proxy),
        ];
        let report = self.runner.run(job, &variables, session, stop);
        drop(pass);
        let Report { reward, success, parts } =
            report.map_err(|setback| setback.reworded(|cause| format!("the agent failed: {cause}")))?;
        let turns = session.take_turns();
        ending(reward, &turns).map(|ending| (turns, Ending { success, parts, ..ending }))
    }

    fn check(&mut self, _: &Task) -> Attempt<()> {
        match &mut self.runner {
            Runner::Function(worker) => {
                let explain = |cause: &str| match cause.contains("OPENAI_API_KEY") {
                    true => format!(
                        "{cause}\nEach episode has its own key, so make the client inside the function."
                    ),
                    false => cause.to_owned(),
                };
                worker.start(&|| false).map_err(|setback| setback.reworded(explain))
            }
            Runner::Command(..) => Ok(()),
        }
    }
}

impl Runner {
    fn run(
        &mut self,
        job: &Job,
        variables: &[(&str, &str)],
        session: &Session,
        stop: &dyn Fn() -> bool,
    ) -> Attempt<Report> {
        let task = Value::Object(job.task.briefing());
        match self {
            Self::Function(worker) => {
                let variables = BTreeMap::from_iter(variables.iter().copied());
                let request = json!({"task": task, "seed": job.seed, "variables": variables});
                worker.start(stop)?;
                worker.request(request, model_was_at_work(session), stop)
            }
            Self::Command(words, timeout) => {
                let mut child = spawn_command(words, variables)?;
                child.send(format!("{task}\n"));
                child.close_input();
                let report = await_report(&mut child, *timeout, session, stop);
                let hint = |setback: Setback| {
                    setback.reworded(|cause| {
                        format!(r#"{cause}. A command answers with the line {{"reward": NUMBER}}"#)
                    })
                };
                let report = report.map_err(hint)?;
                // It should end now. If it goes on to another report, the first was only a log.
                let differing =
                    |line: &Line| read_report(line).filter(|other| other.is_bare() && *other != report);
                match child.await_line(differing, GRACE, model_was_at_work(session), stop) {
                    Ok(Some(_)) => {
                        Err("it printed two different rewards; print logs to standard error".into())
                    }
                    _ => Ok(report),
                }
            }
        }
    }
}

/// A line that has more than the reward may be a log, so it counts only if the command ends with no bare one.
fn await_report(
    child: &mut Child,
    timeout: Timeout,
    session: &Session,
    stop: &dyn Fn() -> bool,
) -> Attempt<Report> {
    let mut latest = None;
    loop {
        match child.await_line(read_report, timeout.limit(), model_was_at_work(session), stop) {
            Ok(Some(report)) if report.is_bare() => return Ok(report),
            Ok(Some(report)) => latest = Some(report),
            Ok(None) => return Err(timeout.missed()),
            Err(setback) => {
                return latest
                    .filter(|_| child.finish().is_some_and(|status| status.success()))
                    .ok_or(setback);
            }
        }
    }
}

/// Makes a test of whether the model has worked for this episode since the test was last made.
fn model_was_at_work(session: &Session) -> impl FnMut() -> bool {
    let mut last_seen = session.idle_since();
    move || {
        let idle_since = session.idle_since();
        std::mem::replace(&mut last_seen, idle_since) != idle_since || idle_since.is_none()
    }
}

fn read_report(line: &Line) -> Option<Report> {
    let object: Map<String, Value> = serde_json::from_str(&line.text).ok()?;
    Report::deserialize(Value::Object(object)).ok()
}

fn ending(reward: Option<Reward>, turns: &[Turn]) -> Attempt<Ending> {
    if turns.is_empty() {
        return Err(
            "the agent finished no call to the model; it must use the base_url and api_key it is given"
                .into(),
        );
    }
    match reward {
        None => Ok(Ending::default()),
        Some(Reward::Shared(reward)) => Ok(Ending { reward: Some(reward), ..Ending::default() }),
        Some(Reward::Verdict(is_right)) => ending(Some(Reward::Shared(is_right.into())), turns),
        Some(Reward::ByRole(role_rewards)) => {
            match turns.iter().find(|turn| !role_rewards.contains_key(&turn.role)) {
                None => {
                    let has_spoken = |(role, _): &(Role, f64)| turns.iter().any(|turn| turn.role == *role);
                    Ok(Ending {
                        role_rewards: role_rewards.into_iter().filter(has_spoken).collect(),
                        ..Ending::default()
                    })
                }
                Some(turn) => Err(format!(
                    "the agent gave rewards to {}, but none to the role `{}`; a call names its role with \
                 metadata={{\"role\": NAME}}. Figures that are not rewards of roles go under the key `parts`",
                    listing(role_rewards.keys().map(|role| &role.0)),
                    turn.role.0
                )
                .into()),
            }
        }
    }
}

/// Loopback, and whatever else the user keeps away from a proxy.
fn no_proxy() -> String {
    let usual = std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY")).ok();
    usual
        .into_iter()
        .filter(|hosts| !hosts.is_empty())
        .chain(["127.0.0.1".to_owned()])
        .collect::<Vec<_>>()
        .join(",")
}
