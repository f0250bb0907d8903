//! When a user's reward is called, with what, how many times at once, and how often again.

use std::time::Duration;

use cohort_tasks::{Group, Logs, RewardOptions, Rewards};
use serde_json::{Value, json};

use crate::support::*;

/// The function `f` of `source`, with further keys of its `setting`.
fn function(folder: &Folder, source: &str, mut setting: Value, options: RewardOptions) -> Rewards {
    setting["use"] = format!("{}:f", folder.write("judge.py", source).display()).into();
    start_with(&[setting], &options).unwrap()
}

fn judge_groups(rewards: &mut Rewards, groups: &[&[&str]]) -> Vec<Option<f64>> {
    groups.iter().for_each(|completions| rewards.submit(vec![replies(completions)]));
    collect(rewards).iter().map(first_value).collect()
}

fn all_scored(values: &[i32]) -> Vec<Option<f64>> {
    values.iter().map(|&value| Some(value.into())).collect()
}

#[test]
#[ignore = "needs Python"]
fn a_step_is_one_call_in_the_order_of_its_tasks() {
    let source =
        "def f(completions): return [int(''.join(completions)) + i for i in range(len(completions))]";
    let folder = Folder::new();
    let options = RewardOptions { workers: 3, ..options() };
    let mut rewards = function(&folder, source, json!({"batch": "step"}), options);
    for _ in 0..2 {
        for (position, completions) in [(2, &["0"][..]), (0, &["1", "2"]), (3, &[]), (1, &["3"])] {
            rewards.submit_at(position, vec![replies(completions)]);
        }
        let values = Vec::from_iter(collect(&mut rewards).iter().map(first_value));
        assert_eq!(values, all_scored(&[1230, 1231, 1232, 1233]));
    }
}

#[test]
#[ignore = "needs Python"]
fn an_async_function_has_as_many_completions_open_as_the_limit_allows() {
    // Nothing ends until 6 are open, and then the last to begin ends first.
    let source = "
import asyncio
open_now = most = 0
async def one(text):
    global open_now, most
    open_now += 1
    most = max(most, open_now)
    while most < 6:
        await asyncio.sleep(0.001)
    await asyncio.sleep(0.01 * (10 - int(text)))
    open_now -= 1
    return 10 * most + int(text)
";
    let trl = "async def f(completions): return await asyncio.gather(*map(one, completions))";
    let verl = "def f(solution_str): return one(solution_str)";
    for signature in [trl, verl] {
        let folder = Folder::new();
        let options = RewardOptions { concurrency: 7, ..options() };
        let mut rewards = function(&folder, &format!("{source}{signature}"), json!({}), options);
        let values =
            judge_groups(&mut rewards, &[&["0", "1"], &["2", "3"], &["4", "5"], &["6", "7"], &["8", "9"]]);
        assert_eq!(values, all_scored(&Vec::from_iter(60..70)));
    }
}

#[test]
#[ignore = "needs Python"]
fn calls_that_block_each_other_have_the_time_limit_each() {
    let source = "
import asyncio, time
begun = []
async def f(completions):
    begun.append(1)
    while len(begun) < 6:
        await asyncio.sleep(0)
    time.sleep(0.4)
    await asyncio.sleep(0.1)
    return [1]";
    let folder = Folder::new();
    let options = RewardOptions { timeout: Duration::from_secs(1), ..options() };
    let mut rewards = function(&folder, source, json!({}), options);
    assert_eq!(judge_groups(&mut rewards, &[&["a"][..]; 6]), all_scored(&[1; 6]));
}

#[test]
#[ignore = "needs Python"]
fn calls_that_queue_in_the_function_are_not_late_but_one_that_hangs_is() {
    let source = "
import asyncio
turn = None
async def f(completions):
    global turn
    turn = turn or asyncio.Lock()
    if completions == ['hang']:
        await asyncio.Event().wait()
    async with turn:
        await asyncio.sleep(0.25)
    return [1]";
    let folder = Folder::new();
    let options = RewardOptions { timeout: Duration::from_secs(2), retries: 2, ..options() };
    let mut rewards = function(&folder, source, json!({}), options);
    let groups = [&[&["hang"][..]][..], &[&["a"][..]; 10]].concat();
    assert_eq!(judge_groups(&mut rewards, &groups), [vec![None], vec![Some(1.0); 10]].concat());
    assert_mentions(&rewards.take_warnings().concat(), &["reward_timeout=2"]);
    assert_eq!(judge_groups(&mut rewards, &[&["a"]]), [Some(1.0)]);
}

#[test]
#[ignore = "needs Python"]
fn workers_run_side_by_side_and_each_gets_the_groups_of_its_position() {
    let source = "
import os, time
seen = ''
def f(completions, folder):
    global seen
    seen += completions[0]
    open(f'{folder}/{os.getpid()}', 'w').close()
    while len(os.listdir(folder)) < 3:
        time.sleep(0.001)
    return [int(seen)]";
    let folder = Folder::new();
    let meeting = Folder::new();
    let setting = json!({"kwargs": {"folder": meeting.path()}});
    let mut rewards = function(&folder, source, setting, RewardOptions { workers: 3, ..options() });
    let values = judge_groups(&mut rewards, &[&["1"], &["2"], &["3"], &["4"], &["5"]]);
    assert_eq!(values, all_scored(&[1, 2, 3, 14, 25]));
}

#[test]
#[ignore = "needs Python"]
fn a_call_that_raises_is_made_again_but_not_one_that_returns_nonsense() {
    // A completion says on which try it succeeds, and scores the number of tries.
    let source = "
import collections
tries = collections.Counter()
def one(text):
    tries[text] += 1
    if text == 'nan':
        return float('nan') if tries[text] == 1 else 0
    if tries[text] < int(text):
        raise ConnectionError('busy')
    return tries[text]
";
    let trl = "async def f(completions): return [one(text) for text in completions]";
    let verl = "def f(solution_str): return one(solution_str)";
    // TRL's function gets its whole group again, and verl's only the completion that failed.
    for (signature, first) in [(trl, 3.0), (verl, 1.0)] {
        let folder = Folder::new();
        let options = RewardOptions { retries: 2, ..options() };
        let mut rewards = function(&folder, &format!("{source}{signature}"), json!({}), options);
        assert_eq!(judge_groups(&mut rewards, &[&["1", "3"], &["2"]]), [Some(first), Some(3.0), Some(2.0)]);
        assert_eq!(rewards.take_warnings(), [""; 0]);
        assert_eq!(judge_groups(&mut rewards, &[&["4"], &["nan"]]), [None, None]);
        assert_mentions(&rewards.take_warnings().concat(), &["ConnectionError: busy", "NaN"]);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_call_that_ends_its_process_costs_no_other_call() {
    let source = "
import asyncio, os, sys
async def f(completions):
    if completions == ['crash']:
        os._exit(3)
    await asyncio.sleep(0.1)
    return sys.exit(1) if completions == ['exit'] else [1]";
    let folder = Folder::new();
    let mut rewards = function(&folder, source, json!({}), RewardOptions { retries: 1, ..options() });
    let values = judge_groups(&mut rewards, &[&["a"], &["exit"], &["crash"], &["b"]]);
    assert_eq!(values, [Some(1.0), None, None, Some(1.0)]);
    assert_mentions(&rewards.take_warnings().concat(), &["SystemExit", "exit status: 3"]);
}

#[test]
fn a_command_is_asked_again_for_the_rows_that_it_reports_an_error_on() {
    let script = r#"n=0; while read -r line; do n=$((n + 1)); case "$n$line" in
        2*|*'"never"'*) echo '{"error": "busy"}' ;; *) echo $n ;; esac; done"#;
    let command = json!({"command": ["sh", "-c", script]});
    let mut rewards = start_with(&[command], &RewardOptions { retries: 1, ..options() }).unwrap();
    assert_eq!(judge_groups(&mut rewards, &[&["a", "b", "never"]]), [Some(1.0), Some(4.0), None]);
    assert_mentions(&rewards.take_warnings().concat(), &["busy"]);
}

#[test]
fn a_stray_number_is_caught_when_the_command_fails_before_its_last_reply() {
    let script = r#"while read -r line; do case "$line" in
        *stray*) echo 99; sleep 0.2; echo 1 ;; *crash*) exit 3 ;; *) sleep 0.2; echo 1 ;; esac; done"#;
    let mut rewards = start(&[json!({"command": ["sh", "-c", script]})]).unwrap();
    let values = judge_groups(&mut rewards, &[&["a"], &["b", "stray"], &["c", "crash"], &["d"]]);
    assert_eq!(values, [Some(1.0), None, None, None, None, Some(1.0)]);
}

#[test]
#[ignore = "needs Python"]
fn kwargs_reach_the_function_and_are_checked_at_the_start() {
    let folder = Folder::new();
    let verl = "def f(solution_str, ground_truth, bonus=0): return bonus + (solution_str == ground_truth)";
    let mut rewards = function(&folder, verl, json!({"kwargs": {"bonus": 2}}), options());
    assert_eq!(judge_groups(&mut rewards, &[&["42", "4"]]), all_scored(&[3, 2]));
    let with = |kwargs| {
        start(&[json!({"use": format!("{}/judge.py:f", folder.path().display()), "kwargs": kwargs})])
    };
    assert_refused(with(json!({"bonuss": 2})), &["`bonuss`", "it takes: solution_str, ground_truth, bonus"]);
    assert_refused(with(json!({"ground_truth": 2})), &["`ground_truth`, which Cohort passes itself"]);
    assert_refused(with(json!([2])), &["`kwargs` is a map"]);
    assert_refused(start(&[json!({"use": "./judge.sh", "kwargs": {}})]), &["no option `kwargs`"]);
    assert_refused(start(&[json!({"use": "judge.py:f", "batch": "all"})]), &["`group` or `step`"]);
}

#[test]
#[ignore = "needs Python"]
fn logged_values_stay_with_their_episodes_however_large_they_are() {
    let source = "
def f(completions, log_metric, log_extra):
    for text in completions:
        log_metric('length', len(text))
    log_metric('odd', float('nan'))
    log_extra('echo', [text * 9000 for text in completions])
    log_extra('kind', [{'set': {1}}] * len(completions))
    log_extra('too_many', [0] * (len(completions) + 1))
    return [1] * len(completions)";
    let folder = Folder::new();
    let mut rewards = function(&folder, source, json!({}), options());
    rewards.submit(vec![replies(&["é"; 199])]);
    rewards.submit(vec![replies(&["ab"])]);
    let groups: Vec<Group> = rewards.collect(|| false).unwrap().unwrap();
    let metrics = Logs::metrics(&groups);
    assert!(metrics.len() == 1 && (metrics["length"] - 1.005).abs() < 1e-12, "{metrics:?}");
    for episode in groups.iter().flat_map(|group| &group.episodes) {
        let expected = json!({"echo": episode.turns[0].text.repeat(9000), "kind": {"set": "{1}"}});
        assert_eq!(Value::Object(Logs::extra(episode)), expected);
    }
}
