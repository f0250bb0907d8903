//! Rewards in child processes: the protocol, failures, and that none outlives us.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use cohort_tasks::{Rewards, Score};
use serde_json::{Value, json};

use crate::support::*;

/// Answers each completion as its text asks.
const OBLIGING: &str = r#"while read -r line; do case "$line" in
    *'"completion":"hang"'*) sleep 600 ;;
    *'"completion":"crash"'*) exit 3 ;;
    *'"completion":"twice"'*) printf '1\n1\n' ;;
    *'"completion":"chatty"'*) echo 'thinking it over'; echo '{"reward": 0.5}' ;;
    *'"completion":"huge"'*) printf '{"reward": 1, "why": "%3000000s"}\n' 7 ;;
    *'"completion":"verbose"'*) printf 'log%3000000s\n3\n' 7 ;;
    *'"completion":"last"'*) echo 4; exit ;;
    *'"completion":"null"'*) echo null ;;
    *'"completion":"nan"'*) echo '{"reward": NaN}' ;;
    *'"completion":"text"'*) echo '"good"' ;;
    *) echo 2 ;;
esac; done"#;

fn shell(script: &str) -> Value {
    json!({"command": ["sh", "-c", script], "name": "judge"})
}

/// Hangs, with a process of its own in the background, after writing both ids to `pids`.
fn hang(pids: &Path) -> Rewards {
    let script = r#"read -r line; sleep 600 & echo $$ $! > "$0"; wait"#;
    let mut rewards = start(&[json!({"command": ["sh", "-c", script, pids]})]).unwrap();
    rewards.submit(vec![replies(&["a"])]);
    rewards
}

fn running_pids(pids: &Path) -> Vec<String> {
    eventually(|| fs::read_to_string(pids).is_ok_and(|text| text.ends_with('\n')));
    let pids: Vec<_> = fs::read_to_string(pids).unwrap().split_whitespace().map(str::to_owned).collect();
    assert!(pids.len() == 2 && pids.iter().all(|pid| is_running(pid)));
    pids
}

#[test]
fn a_command_gets_a_line_for_each_completion() {
    let folder = Folder::new();
    let log = folder.path().join("seen");
    let script = r#"while read -r line; do printf '%s\n' "$line" >> "$0"; echo 1; done"#;
    let mut rewards = start(&[json!({"command": ["sh", "-c", script, log]})]).unwrap();
    rewards.set_progress(3, 10);
    let row = json!({"question": "Q", "answer": "So #### 4"});
    assert_eq!(values(&mut rewards, group(row.clone(), &["$(a) b"])), [Some(1.0)]);
    let expected = json!({"prompt": "Q", "completion": "$(a) b", "completion_ids": [0, 1], "answer": "4",
        "columns": row, "steps_done": 3, "steps": 10});
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(log).unwrap()).unwrap(), expected);
}

#[test]
fn a_bad_value_fails_its_row_even_when_others_answered() {
    let mut rewards = start(&[shell(OBLIGING), json!("boxed")]).unwrap();
    let scored = scores(&mut rewards, replies(&["chatty", "null", "nan", "text", "nan"]));
    let outcomes: Vec<_> = scored.iter().map(|score| (first_value(score), score.failed())).collect();
    assert_eq!(outcomes, [(Some(0.5), false), (None, false), (None, true), (None, true), (None, true)]);
    let warnings = rewards.take_warnings();
    assert_eq!(warnings.len(), 2);
    assert_mentions(&warnings.concat(), &["`judge`", "NaN", "\"good\""]);
}

#[test]
fn a_child_that_fails_a_batch_is_restarted_for_the_next() {
    for (fault, cause) in [
        ("hang", "reward_timeout=2"),
        ("crash", "exit status: 3"),
        ("twice", "more replies"),
        ("huge", "1 MB"),
    ] {
        let mut rewards = start_with_timeout(&[shell(OBLIGING)], 2.0).unwrap();
        rewards.submit(vec![replies(&[fault, "fine"])]);
        rewards.submit(vec![replies(&["fine"])]);
        let values: Vec<_> = collect(&mut rewards).iter().map(first_value).collect();
        assert_eq!(values, [None, None, Some(2.0)], "{fault}");
        assert_mentions(&rewards.take_warnings().concat(), &[cause]);
    }
}

#[test]
fn the_end_of_a_very_long_log_line_is_no_reply() {
    let mut rewards = start(&[shell(OBLIGING)]).unwrap();
    assert_eq!(values(&mut rewards, replies(&["verbose", "fine"])), [Some(3.0), Some(2.0)]);
}

#[test]
fn a_command_that_exits_between_batches_loses_none() {
    let mut rewards = start(&[shell(OBLIGING)]).unwrap();
    for _ in 0..2 {
        assert_eq!(values(&mut rewards, replies(&["fine", "last"])), [Some(2.0), Some(4.0)]);
        // Until it has surely gone.
        std::thread::sleep(std::time::Duration::from_millis(300));
    }
}

#[test]
fn a_stray_number_from_a_slow_command_shifts_no_reward() {
    let script =
        r#"while read -r line; do case "$line" in *stray*) echo 99 ;; esac; sleep 0.3; echo 1; done"#;
    let mut rewards = start(&[shell(script)]).unwrap();
    rewards.submit(vec![replies(&["stray", "a", "b", "c"])]);
    rewards.submit(vec![replies(&["d", "e"])]);
    let judged: Vec<_> = collect(&mut rewards).iter().map(first_value).collect();
    assert_eq!(judged, [None, None, None, None, Some(1.0), Some(1.0)]);
    assert_mentions(&rewards.take_warnings().concat(), &["more replies"]);
    assert_eq!(values(&mut rewards, replies(&["a"])), [Some(1.0)]);
}

#[test]
fn a_stray_number_is_caught_when_only_some_replies_are_slow() {
    let script = r#"while read -r line; do case "$line" in *stray*) echo 99 ;; *slow*) sleep 0.5 ;; esac; echo 1; done"#;
    let mut rewards = start(&[shell(script)]).unwrap();
    let completions = [&["stray", "slow"][..], &["quick"; 20], &["slow"]].concat();
    assert_eq!(values(&mut rewards, replies(&completions)), [None; 23]);
    assert_mentions(&rewards.take_warnings().concat(), &["more replies", "It was judging task `0`."]);
}

#[test]
fn two_time_outs_in_a_row_end_the_collection_but_not_the_next() {
    let mut rewards = start_with_timeout(&[shell(OBLIGING)], 1.0).unwrap();
    for completion in ["hang", "hang", "fine"] {
        rewards.submit(vec![replies(&[completion])]);
    }
    assert_eq!(collect(&mut rewards).iter().map(Score::failed).collect::<Vec<_>>(), [true; 3]);
    assert_eq!(values(&mut rewards, replies(&["fine"])), [Some(2.0)]);
}

#[test]
fn three_collections_with_nothing_scored_stop_the_run() {
    let mut rewards = start(&[shell(OBLIGING)]).unwrap();
    let mut review = |completion| {
        let scores = scores(&mut rewards, replies(&[completion]));
        rewards.review(&[&scores[0].parts])
    };
    for completion in ["nan", "nan", "fine", "nan", "nan"] {
        review(completion).unwrap();
    }
    assert_mentions(&review("crash").unwrap_err().to_string(), &["`judge` keeps failing", "exited"]);
}

#[test]
fn batches_larger_than_a_pipe_do_not_deadlock() {
    let long = "x".repeat(100);
    let mut rewards = start(&[shell("while read -r line; do printf '%999s\\n' 1; done")]).unwrap();
    assert_eq!(values(&mut rewards, replies(&[long.as_str(); 500])), [Some(1.0); 500]);
}

#[test]
fn a_missing_program_is_refused_at_the_start() {
    assert_refused(start(&[json!("./no/judge.sh")]), &["`judge`", "cannot run `./no/judge.sh`"]);
}

#[test]
fn stopping_does_not_wait_for_a_hung_reward_and_ends_all_its_processes() {
    let folder = Folder::new();
    let mut rewards = hang(&folder.path().join("pids"));
    let pids = running_pids(&folder.path().join("pids"));
    assert_eq!(rewards.collect(|| true).unwrap(), None);
    drop(rewards);
    eventually(|| !pids.iter().any(|pid| is_running(pid)));
}

#[test]
fn no_child_outlives_a_parent_that_is_killed_outright() {
    // The test runs itself again, as that parent.
    if let Some(pids) = std::env::var_os("COHORT_TEST_PIDS") {
        hang(Path::new(&pids)).collect(|| false).unwrap();
        return;
    }
    let folder = Folder::new();
    let mut parent = Command::new(std::env::current_exe().unwrap());
    parent.arg("killed_outright").env("COHORT_TEST_PIDS", folder.path().join("pids")).stdout(Stdio::null());
    let mut parent = parent.spawn().unwrap();
    let pids = running_pids(&folder.path().join("pids"));
    parent.kill().unwrap();
    parent.wait().unwrap();
    eventually(|| !pids.iter().any(|pid| is_running(pid)));
}
