//! Chains and environments, played by a script.

use std::collections::HashSet;
use std::time::Duration;

use cohort_tasks::{
    AgentSpec, Chain, DataOptions, Dataset, EnvSpec, Source, Split, Workflow, WorkflowOptions, WorkflowSpec,
};
use serde_json::{Value, json};

use crate::scripted::{PROMPT_LIMIT, Script, options, tasks};
use crate::support::{Folder, assert_refused};

fn env(name: &str) -> WorkflowSpec {
    WorkflowSpec::Env(EnvSpec::parse(name).unwrap())
}

fn seeds(split: Split, limit: usize) -> Vec<cohort_tasks::Task> {
    let options = DataOptions { prompt_is_optional: true, limit: Some(limit), ..Default::default() };
    Dataset::load(&Source::Seeds(split), &options).unwrap().tasks
}

fn word_after(start: &str, prompt: &str) -> String {
    prompt.rsplit_once(start).unwrap().1.split(' ').next().unwrap().to_owned()
}

fn safe_door(prompt: &str) -> String {
    word_after("You find a ", prompt)
}

#[test]
fn doors_is_won_by_reading_and_not_by_guessing() {
    let script = Script::new();
    let games = seeds(Split::Test, 200);
    let wins = |reply: &dyn Fn(&str) -> String| {
        let groups = script.play((env("doors"), options(4, Some(0))), &games, 1, |prompt, _| reply(prompt));
        groups.iter().filter(|group| group.episodes[0].ending.success == Some(true)).count()
    };
    assert_eq!(wins(&safe_door), 200);
    assert!(wins(&|prompt| word_after("The doors are ", prompt)) < 20);
    assert_eq!(wins(&|prompt| prompt.to_owned()), 0, "naming every door opens none");
}

#[test]
fn a_door_that_is_only_thought_of_is_not_opened() {
    let success = |reply: &dyn Fn(&str) -> String| {
        let game = seeds(Split::Test, 1);
        let groups =
            Script::new().play((env("doors"), options(3, Some(0))), &game, 1, |prompt, _| reply(prompt));
        groups[0].episodes[0].ending.success
    };
    let doors = |prompt: &str| prompt.rsplit_once("The doors are").unwrap().1[..30].to_owned();
    assert_eq!(
        success(&|prompt| format!("<think>{}</think>{}", doors(prompt), safe_door(prompt))),
        Some(true)
    );
    assert_eq!(success(&|prompt| format!("<think>{}", safe_door(prompt))), None);
}

#[test]
#[ignore = "needs Python"]
fn a_python_environment_gets_a_reply_with_its_parts_and_can_send_it_to_a_pool() {
    let source = "
import multiprocessing
def parts(reply): return [reply, reply.thinking, reply.answer]
class Game:
    def reset(self, task): return 'go'
    def step(self, reply):
        with multiprocessing.get_context('spawn').Pool(1) as pool:
            assert pool.apply(parts, [reply]) == ['<think>1</think>2', '1', '2']
        return '', 1, True, {}";
    let folder = Folder::new();
    let class = format!("{}:Game", folder.write("game.py", source).display());
    let reply = |_: &str, _| "<think>1</think>2".to_owned();
    let groups = Script::new().play((env(&class), options(1, None)), &tasks([json!({})]), 1, reply);
    assert_eq!(groups[0].failures, []);
    assert_eq!(groups[0].episodes[0].ending.reward, Some(1.0));
}

#[test]
fn sparse_doors_pays_for_a_win_alone() {
    let reward = |name, turns| {
        let (game, reply) = (seeds(Split::Train, 1), |prompt: &str, _| safe_door(prompt));
        Script::new().play((env(name), options(turns, Some(0))), &game, 1, reply)[0].episodes[0].ending.reward
    };
    assert_eq!([reward("doors", 2), reward("doors", 3)], [Some(2.0 / 3.0), Some(1.0)]);
    assert_eq!([reward("doors_sparse", 2), reward("doors_sparse", 3)], [Some(0.0), Some(1.0)]);
}

#[test]
fn no_test_game_of_doors_is_a_training_game() {
    let games = |split| -> HashSet<Vec<u64>> {
        let groups =
            Script::new().play((env("doors"), options(4, Some(0))), &seeds(split, 300), 1, |prompt, _| {
                safe_door(prompt)
            });
        groups
            .iter()
            .map(|group| group.episodes[0].turns.iter().map(|turn| turn.feedback.state).collect())
            .collect()
    };
    let train = games(Split::Train);
    let test = games(Split::Test);
    assert!(train.len() == 300 && test.len() == 200 && train.is_disjoint(&test));
}

#[test]
fn history_is_a_window_and_one_conversation_keeps_the_sampled_ids() {
    for (history, last_shows) in [(Some(0), 0), (Some(2), 2), (None, 4)] {
        let script = Script::new();
        let reply = |_: &str, [_, _, turn]: [usize; 3]| format!("the answer is the {turn}th");
        let groups = script.play((env("doors"), options(5, history)), &seeds(Split::Train, 1), 1, reply);
        let turns = &groups[0].episodes[0].turns;
        assert!(turns.len() == 5 && turns.iter().all(|turn| turn.feedback.invalid));
        let last = script.tokenizer.spell(&turns[4].prompt_ids).unwrap();
        let shown: Vec<_> = (0..4).filter(|turn| last.contains(&format!("the {turn}th"))).collect();
        assert_eq!(shown, Vec::from_iter(4 - last_shows..4));
        let goes_on =
            turns[4].prompt_ids.starts_with(&[&turns[3].prompt_ids[..], &turns[3].completion_ids].concat());
        assert_eq!(goes_on, history.is_none());
    }
}

#[test]
fn a_chain_quotes_columns_and_replies_as_text() {
    let roles = json!([
        {"name": "first", "prompt": "{{ prompt }} ({{ hint_text }})"},
        {"name": "second", "system": "Check {{ hint_text }}", "prompt": "Is [{{ first.splitlines()[-1] }}] right?"},
    ]);
    let script = Script::new();
    let chain = WorkflowSpec::Chain(Chain::parse(&roles).unwrap());
    let rows = tasks([json!({"prompt": "{{ 6 * 7 }}", "Hint text": "{% if"})]);
    let groups = script.play((chain, options(1, None)), &rows, 1, |_, _| "{{ prompt }}".to_owned());
    let [first, second] = &groups[0].episodes[0].turns[..] else { panic!("not two turns") };
    let prompts = [first, second].map(|turn| script.tokenizer.spell(&turn.prompt_ids).unwrap());
    assert_eq!((first.role.0.as_str(), second.role.0.as_str()), ("first", "second"));
    assert!(prompts[0].contains("{{ 6 * 7 }} ({% if)"), "{prompts:?}");
    assert!(
        prompts[1].contains("Check {% if") && prompts[1].contains("Is [{{ prompt }}] right?"),
        "{prompts:?}"
    );
}

#[test]
fn a_chain_that_cannot_work_is_refused_at_the_start() {
    let role = |name: &str, prompt: &str| json!({"name": name, "prompt": prompt});
    assert_refused(
        Chain::parse(&json!([role("a", "{{ prompt }}"), role("a", "{{ a }}")])),
        &["`a`", "used once"],
    );
    assert_refused(Chain::parse(&json!([{"name": "a", "promt": "x"}])), &["promt"]);
    assert_refused(Chain::parse(&json!([role("a", "{{ prompt")])), &["role `a`", "Jinja"]);
    let chain = Chain::parse(&json!([role("a", "{{ b }}"), role("b", "{{ a }}")])).unwrap();
    let started = Workflow::start(
        WorkflowSpec::Chain(chain),
        &options(1, None),
        tasks([json!({"prompt": "x"})]).first(),
    );
    assert_refused(started.map(drop), &["role `a`", "uses `b`"]);
}

const MOODY: &str = r#"
import os, random, time

class Moody:
    def reset(self, task):
        self.steps = 0
        return f"{task['name']} {random.random()}"

    async def step(self, reply):
        print("noise")
        self.steps += 1
        if reply == "raise": raise ValueError("no luck")
        if reply == "exit": os._exit(3)
        if reply == "hang": time.sleep(1000)
        if reply == "nan": return "x", float("nan"), False, {}
        if reply == "short": return "x", 1
        if reply == "long": return "x" * 100_000, 0, False, {}
        if reply == "huge": return "x" * 3_500_000, 0, False, {}
        if reply == "rich": return "x", 1e308, self.steps == 2, {}
        return "on", 0.25, self.steps == 2, {"invalid": self.steps == 1, "success": self.steps == 2}
"#;

#[test]
#[ignore = "needs Python"]
fn a_python_environment_that_fails_costs_only_its_own_episode() {
    let folder = Folder::new();
    let class = format!("{}:Moody", folder.write("moody.py", MOODY).display());
    let replies =
        ["fine", "raise", "fine", "exit", "hang", "nan", "short", "long", "huge", "huge", "rich", "fine"];
    let options = WorkflowOptions { timeout: Duration::from_secs(3), ..options(9, None) };
    let rows = tasks([json!({"name": "a"})]);
    let group = Script::new()
        .play((env(&class), options), &rows, replies.len(), |_, [_, sample, _]| replies[sample].into())
        .remove(0);

    assert_eq!(group.episodes.iter().map(|episode| episode.sample).collect::<Vec<_>>(), [0, 2, 11]);
    for episode in &group.episodes {
        assert_eq!((episode.ending.reward, episode.ending.success), (Some(0.5), Some(true)));
        assert_eq!(episode.turns.iter().map(|turn| turn.feedback.invalid).collect::<Vec<_>>(), [true, false]);
        assert_eq!(
            episode.turns[0].prompt_ids, group.episodes[0].turns[0].prompt_ids,
            "a group starts alike"
        );
    }
    let limit = PROMPT_LIMIT.to_string();
    let causes = [
        "ValueError: no luck",
        "exit status: 3",
        "workflow.timeout=3",
        "finite",
        "(observation, reward",
        &limit,
        "limit of 1 MB",
        "limit of 1 MB",
        "add up to inf",
    ];
    assert_eq!(group.failures.len(), causes.len());
    for (failure, cause) in group.failures.iter().zip(causes) {
        assert!(failure.cause.contains(cause), "{}", failure.cause);
    }
}

#[test]
fn a_command_agent_that_prints_two_rewards_gets_neither() {
    let script = r#"echo '{"reward": 0}'; echo '{"reward": 1}'"#;
    let agent = WorkflowSpec::Agent(AgentSpec::parse(&json!(["sh", "-c", script])).unwrap());
    let groups = Script::new().play((agent, options(1, None)), &tasks([json!({})]), 1, |_, _| String::new());
    assert!(groups[0].failures[0].cause.contains("two different rewards"), "{groups:?}");
}

#[test]
fn a_line_with_more_than_a_reward_is_a_report_only_at_a_clean_end() {
    let no_call = "finished no call";
    for (rest, cause) in [(r#"echo '{"reward": 1}'"#, no_call), ("true", no_call), ("false", "exited before")]
    {
        let script = format!(r#"echo '{{"reward": 0, "success": true}}'; {rest}"#);
        let agent = WorkflowSpec::Agent(AgentSpec::parse(&json!(["sh", "-c", script])).unwrap());
        let groups =
            Script::new().play((agent, options(1, None)), &tasks([json!({})]), 1, |_, _| String::new());
        assert!(groups[0].failures[0].cause.contains(cause), "{groups:?}");
    }
}

/// `COHORT_ALFWORLD_GAMES=60` plays them all.
#[test]
#[ignore = "needs ALFWorld for Python, and its games in COHORT_SHARED"]
fn recorded_alfworld_games_are_won_with_the_recorded_observations() {
    let folder = crate::support::shared("alfworld");
    let text = std::fs::read_to_string(folder.join("transcripts.jsonl")).unwrap();
    let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let count: usize = std::env::var("COHORT_ALFWORLD_GAMES").map_or(3, |count| count.parse().unwrap());
    let records: Vec<_> =
        records.filter(|record| record["policy"] == "planner").step_by(60 / count).collect();
    let games =
        tasks(records.iter().map(|record| json!({"game": folder.join(record["game"].as_str().unwrap())})));

    let mut unlike = Vec::new();
    let groups =
        Script::new().play((env("alfworld"), options(50, Some(2))), &games, 1, |prompt, [game, _, turn]| {
            let steps = &records[game]["steps"];
            let goal = records[game]["task"].as_str().unwrap();
            let commands = steps[turn]["admissible"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|command| *command != "help");
            let commands: String =
                commands.map(|command| format!("'{}'\n", command.as_str().unwrap())).collect();
            let observation = format!(
                "You observe: {}\n",
                steps[turn]["observation"].as_str().unwrap_or("nothing recorded")
            );
            if ![&observation, &commands, goal].iter().all(|part| prompt.contains(part)) {
                unlike.push(prompt.to_owned());
            }
            format!(
                "<think>Next.</think><action>{}</action>",
                steps[turn + 1]["action"].as_str().unwrap_or("look")
            )
        });
    assert_eq!(unlike.first(), None);
    for (group, record) in groups.iter().zip(&records) {
        assert_eq!(group.failures, []);
        let episode = &group.episodes[0];
        assert_eq!((episode.ending.reward, episode.ending.success), (Some(10.0), Some(true)));
        assert_eq!(episode.turns.len() + 1, record["steps"].as_array().unwrap().len());
    }
    println!("won {} games", groups.len());
}
