//! ALFWorld, prompted, parsed and rewarded as in verl-agent, except that no thought is taken for an action.
//! The games run behind `alfworld_shim.py`.

use std::sync::Arc;

use cohort_verify::{Reply, THINK};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Environment, Exchange, Step, conversation};
use crate::child::{Attempt, Resident, Workers};
use crate::episode::{Prompt, Task};
use crate::workflow::WorkflowOptions;

const WIN_REWARD: f64 = 10.0;
/// A worker grows by about 20 MB with each game, and never shrinks.
const GAMES_PER_WORKER: usize = 16;
/// How much of the end of a reply is sent to the game when it has no action tags.
const FALLBACK_CHARACTERS: usize = 30;
const GOAL_MARKER: &str = "Your task is to: ";
const INTRODUCTION: &str = "You are an agent in ALFRED, a household that you explore by text commands.";
const REQUEST: &str = "First reason about your situation inside <think> </think> tags. \
                       Then give exactly one of those commands inside <action> </action> tags.";

pub(super) struct AlfWorld {
    worker: Resident,
    games_played: usize,
    is_one_conversation: bool,
    goal: String,
    /// The start, and the scene after each action so far.
    scenes: Vec<Scene>,
}

#[derive(Deserialize)]
struct Scene {
    text: String,
    commands: Vec<String>,
    won: bool,
    done: bool,
}

impl AlfWorld {
    pub fn new(options: &WorkflowOptions, workers: &Arc<Workers>) -> Self {
        let worker = workers.resident(include_str!("alfworld_shim.py"), Vec::new());
        let is_one_conversation = options.history.is_none();
        Self { worker, games_played: 0, is_one_conversation, goal: String::new(), scenes: Vec::new() }
    }

    /// A user's message that shows the scene after `step` actions.
    fn situation(&self, step: usize, preamble: &str) -> String {
        let Scene { text, commands, .. } = &self.scenes[step];
        let commands: String = commands.iter().map(|command| format!("'{command}'\n")).collect();
        format!(
            "{preamble}Step {}. You observe: {text}\nThe commands that you can give:\n{commands}\n{REQUEST}",
            step + 1
        )
    }

    fn recap(&self, recent: &[Exchange]) -> String {
        let taken = self.scenes.len() - 1;
        let lines =
            (taken - recent.len() + 1..).zip(recent).map(|(step, Exchange { observation, reply })| {
                format!("Observation {step}: {observation}\nAction {step}: {}\n", read_action(reply).0)
            });
        let lines: String = lines.collect();
        format!("{GOAL_MARKER}{}\nSteps taken so far: {taken}. The latest:\n{lines}", self.goal)
    }
}

impl Environment for AlfWorld {
    fn reset(&mut self, task: &Task, _: u32, stop: &dyn Fn() -> bool) -> Attempt<String> {
        if self.games_played == GAMES_PER_WORKER {
            self.worker.retire();
            self.games_played = 0;
        }
        let game = game_of(task)?;
        self.worker.start(stop)?;
        self.games_played += 1;
        let scene: Scene = self.worker.request(json!({ "game": game }), || false, stop)?;
        let text = scene.text.clone();
        self.goal = text.split_once(GOAL_MARKER).map_or("", |(_, goal)| goal.trim()).to_owned();
        self.scenes = vec![scene];
        Ok(text)
    }

    fn step(&mut self, reply: &str, stop: &dyn Fn() -> bool) -> Attempt<Step> {
        let (action, is_valid) = read_action(reply);
        let scene: Scene = self.worker.request(json!({ "action": action }), || false, stop)?;
        let step = Step {
            observation: scene.text.clone(),
            reward: if scene.won { WIN_REWARD } else { 0.0 },
            done: scene.done,
            invalid: !is_valid,
            success: Some(scene.won),
        };
        self.scenes.push(scene);
        Ok(step)
    }

    fn prompt(&self, recent: &[Exchange], _: &str) -> Prompt {
        let now = self.scenes.len() - 1;
        let introduction = format!("{INTRODUCTION}\n");
        if self.is_one_conversation {
            let message = |step| self.situation(step, if step == 0 { &introduction } else { "" });
            let shown = |(step, past): (usize, &Exchange)| Exchange {
                observation: message(step),
                reply: past.reply.clone(),
            };
            return conversation(&recent.iter().enumerate().map(shown).collect::<Vec<_>>(), &message(now));
        }
        let recap = if recent.is_empty() { String::new() } else { self.recap(recent) };
        Prompt::Text(self.situation(now, &(introduction + &recap)))
    }

    fn check(&mut self, example: &Task) -> Attempt<()> {
        game_of(example)?;
        self.worker.start(&|| false)
    }
}

fn game_of(task: &Task) -> Attempt<&str> {
    let fix =
        "ALFWorld's tasks need a `game` column; set data.train to a folder of games, or to builtin:alfworld";
    task.column("game").and_then(Value::as_str).ok_or_else(|| fix.into())
}

/// The command for the game, and whether the reply had the form that was asked for.
fn read_action(text: &str) -> (String, bool) {
    let reply = Reply::read(text);
    let answer = reply.answer.to_lowercase();
    let Some(action) = tagged_action(&answer).or_else(|| tagged_action(&reply.preamble.to_lowercase()))
    else {
        let skipped = answer.chars().count().saturating_sub(FALLBACK_CHARACTERS);
        return (answer.chars().skip(skipped).collect(), false);
    };
    let has_reasoned = text.contains(THINK.open) && !reply.is_thinking;
    let has_chinese = text.contains(|c| ('\u{4e00}'..='\u{9fff}').contains(&c));
    (action, has_reasoned && !has_chinese)
}

fn tagged_action(text: &str) -> Option<String> {
    let start = text.find("<action>")? + "<action>".len();
    let end = text.find("</action>")?;
    Some(text.get(start..end).unwrap_or_default().trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::read_action;

    #[test]
    fn a_reply_is_read_as_verl_agent_reads_it_but_for_its_thinking() {
        for (reply, action, is_valid) in [
            ("<think>a</think><action> Go To Desk 1 </action><action>look</action>", "go to desk 1", true),
            ("<action>look</action>", "look", false),
            ("<think>\u{597d}</think><action>look</action>", "look", false),
            ("<think>a</think></action>look<action>", "", true),
            ("<think>there is no tag</think> I will Go to the desk", " i will go to the desk", false),
            ("<think>or <action>open safe 1</action>?</think><action>look</action>", "look", true),
            ("<think>or <action>open safe 1</action>", "", false),
            ("<action>look</action><think>a</think>", "look", true),
        ] {
            let (found, was_valid) = read_action(reply);
            assert_eq!((found.as_str(), was_valid), (action, is_valid), "{reply}");
        }
    }
}
