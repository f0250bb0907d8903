//! Episodes with tools, with a script in place of the model.

use std::collections::BTreeSet;
use std::time::Duration;

use cohort_tasks::{Episode, Group, ToolUse, ToolsSpec, Workflow, WorkflowOptions, WorkflowSpec};
use serde_json::{Value, json};

use crate::scripted::{Script, options, tasks};
use crate::support::{Folder, assert_refused};

const TOOLS: &str = r#"
import asyncio, os, random, threading, time

both_threads = threading.Barrier(2)
arrived = []

def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: One.
        b: The other.
    """
    return a / b

def meet() -> str:
    """Returns once it is called twice at a time."""
    both_threads.wait(20)
    return "met"

async def greet() -> str:
    """The same."""
    arrived.append(1)
    while len(arrived) < 2:
        await asyncio.sleep(0.01)
    return "greeted"

def process() -> int:
    """Says where it runs."""
    return os.getpid()

def misbehave(how: str):
    """Does as it is told.

    Args:
        how: What to do.
    """
    if how == "hang": time.sleep(1000)
    if how == "crash": os._exit(3)
    if how == "digits": return 10 ** 5000
    if how == "exit": raise SystemExit("bye")
    return "x" * 3_000_000 if how == "flood" else [{"type": "text", "text": how}]

class Counter:
    unit = "beans"

    def reset(self, start, **rest):
        self.count, self.lock, self._secret = start, threading.Lock(), 1
        return f" From {start}, {random.random()}."

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How many.
        """
        before = self.count
        time.sleep(0.02 / amount)
        self.count = before + amount
        return self.count

    async def get_reward(self):
        return self.count / 2

def make() -> Counter:
    """A factory, though it is documented."""
    return Counter()

class Still: pass
def undocumented(a: int): pass
def untyped(a):
    "Text."
def undescribed(a: int):
    "Text."
def unwritable(a: set):
    """Text.

    Args:
        a: Some.
    """
def silent(): return 1
"#;

fn spec(folder: &Folder, names: &str) -> WorkflowSpec {
    let file = folder.write("tools.py", TOOLS);
    let entries = names.split(' ').map(|name| format!("{}:{name}", file.display()));
    WorkflowSpec::Tools(ToolsSpec::parse(&entries.collect()).unwrap())
}

fn call(name: &str, arguments: Value) -> String {
    // Not as a template would write it, so that rendering it again would show.
    format!("<tool_call>{}</tool_call>", json!({"arguments": arguments, "name": name}))
}

/// Each sample says its own replies, and then "Done."
fn play(names: &str, options: WorkflowOptions, replies: &[Vec<String>]) -> Group {
    let folder = Folder::new();
    let rows = tasks([json!({"prompt": "Go.", "start": 10})]);
    let reply =
        |_: &str, [_, sample, turn]: [usize; 3]| replies[sample].get(turn).cloned().unwrap_or("Done.".into());
    Script::new().play((spec(&folder, names), options), &rows, replies.len(), reply).remove(0)
}

fn used(episode: &Episode) -> &ToolUse {
    episode.ending.tool_use.as_ref().unwrap()
}

fn results(episode: &Episode) -> Vec<&str> {
    let of_tools = used(episode).messages.iter().filter(|message| message.role == "tool");
    of_tools.map(|message| message.content.as_str()).collect()
}

#[test]
#[ignore = "needs Python"]
fn every_call_is_answered_and_each_turn_goes_on_from_the_sampled_ids() {
    let divide = |a: Value, b: Value| call("divide", json!({"a": a, "b": b}));
    let replies = vec![
        format!("<think>\nHm.\n</think>\n\nWait.\n{}", divide("6".into(), 4.into())),
        divide(1.into(), 0.into()) + &call("fly", json!({})) + &call("divide", json!({"a": 1})),
        "<tool_call>{\"name\": </tool_call>".into(),
        ["meet", "greet", "meet", "greet"].map(|name| call(name, json!({}))).concat(),
    ];
    let group = play("divide meet greet", options(9, None), &[replies]);
    let episode = &group.episodes[0];
    let results = results(episode);
    assert_eq!(results[..3], ["1.5", "{'error': 'division by zero'}", "{'error': 'Tool fly not found.'}"]);
    assert!(
        results[3].contains("missing 1 required") && results[4].contains("cannot be read"),
        "{results:?}"
    );
    assert_eq!(results[5..], ["met", "greeted", "met", "greeted"]);
    assert_eq!((used(episode).calls, used(episode).failures, episode.turns.len()), (9, 4, 5));
    let function = json!({"name": "divide", "arguments": {"a": 6, "b": 4}});
    assert_eq!(
        json!(used(episode).messages[..2]),
        json!([
            {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.",
             "tool_calls": [{"type": "function", "function": function}]},
            {"role": "tool", "content": "1.5", "name": "divide"},
        ])
    );

    let tokenizer = Script::new().tokenizer;
    let added = Vec::from_iter(episode.turns.windows(2).map(|pair| {
        let sampled = [&pair[0].prompt_ids[..], &pair[0].completion_ids].concat();
        tokenizer.spell(pair[1].prompt_ids.strip_prefix(&sampled[..]).unwrap()).unwrap()
    }));
    assert_eq!(
        added[0],
        "\n<|turn|>user\n<tool_response>\n1.5\n</tool_response><|end_of_turn|>\n<|turn|>assistant\n"
    );
}

#[test]
#[ignore = "needs Python"]
fn numbers_that_cannot_be_passed_exactly_are_mistakes() {
    let calls = call("divide", json!({"a": 1e30, "b": 1})) + &call("misbehave", json!({"how": "digits"}));
    let group = play("divide misbehave", options(3, None), &[vec![calls]]);
    let results = results(&group.episodes[0]);
    assert!(results[0].contains("a is too large") && results[1].contains("digits"), "{results:?}");
}

#[test]
#[ignore = "needs Python"]
fn many_episodes_share_a_few_processes() {
    let replies = vec![vec![call("process", json!({}))]; 64];
    let group = play("process", options(9, None), &replies);
    let processes = BTreeSet::from_iter(group.episodes.iter().flat_map(results));
    assert!(group.episodes.len() == 64 && (1..=2).contains(&processes.len()), "{processes:?}");
}

#[test]
#[ignore = "needs Python"]
fn a_tool_that_hangs_or_crashes_costs_only_its_own_episode() {
    let replies = ["hang", "fine", "crash", "exit", "flood", "fine"]
        .map(|how| vec![call("misbehave", json!({"how": how}))]);
    let options = WorkflowOptions { timeout: Duration::from_secs(3), ..options(9, None) };
    let group = play("misbehave", options, &replies);
    let causes = Vec::from_iter(group.failures.iter().map(|failure| &failure.cause));
    assert!(causes[0].contains("workflow.timeout=3") && causes[1].contains("exit status: 3"), "{causes:?}");
    let results = Vec::from_iter(group.episodes.iter().map(results));
    assert_eq!(results, [vec!["fine"], vec!["{'error': 'bye'}"], vec![], vec!["fine"]]);
}

#[test]
#[ignore = "needs Python"]
fn an_episode_ends_at_its_limit_of_turns_or_of_tokens() {
    let replies = [vec![call("process", json!({})); 9]];
    let group = play("process", options(3, None), &replies);
    let episode = &group.episodes[0];
    assert_eq!((episode.turns.len(), used(episode).calls), (3, 2));

    let before_third = episode.turns[2].prompt_ids.len() - episode.turns[0].prompt_ids.len();
    let options = WorkflowOptions { max_tokens: Some(before_third - 10), ..options(9, None) };
    let group = play("process", options, &replies);
    let roles = Vec::from_iter(used(&group.episodes[0]).messages.iter().map(|message| message.role.as_str()));
    assert_eq!(roles, ["assistant", "tool", "assistant"]);
}

#[test]
#[ignore = "needs Python"]
fn an_environment_starts_a_group_alike_and_keeps_each_episodes_state_apart() {
    let add = |amount: usize| call("add", json!({"amount": amount}));
    let replies = Vec::from_iter((1..=5).map(|amount| vec![add(1) + &add(100), add(amount)]));
    for names in ["Counter", "divide make"] {
        let group = play(names, options(9, None), &replies);
        assert_eq!(group.episodes.len(), 5, "{:?}", group.failures);
        for (episode, count) in group.episodes.iter().zip(112..) {
            assert_eq!(results(episode), ["11", "111", &count.to_string()]);
            assert_eq!(episode.ending.reward, Some(f64::from(count) / 2.0));
            assert_eq!(json!(used(episode).environment), json!({"count": count, "unit": "beans"}));
            assert!(used(episode).prompt[0].content.starts_with("Go. From 10, 0."));
            assert_eq!(episode.turns[0].prompt_ids, group.episodes[0].turns[0].prompt_ids);
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn what_cannot_be_a_tool_is_refused_at_the_start() {
    let folder = Folder::new();
    for (names, cause) in [
        ("undocumented", "needs a docstring"),
        ("untyped", "`a` needs a type hint"),
        ("undescribed", "`Args:`"),
        ("unwritable", "cannot write a <class 'set'>"),
        ("silent", "neither a tool"),
        ("Still", "no method `reset`"),
        ("divide divide", "two tools"),
        ("Counter make", "second environment"),
        ("absent", "has no function `absent`"),
        ("divide", "no prompt"),
    ] {
        let started = Workflow::start(spec(&folder, names), &options(1, None), tasks([json!({})]).first());
        assert_refused(started.map(drop), &[cause]);
    }
}
