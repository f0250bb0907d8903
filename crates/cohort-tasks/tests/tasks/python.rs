//! Python rewards, written as they are for TRL and verl.

use cohort_tasks::{Group, Result, Rewards};
use serde_json::json;

use crate::support::*;

fn python(folder: &Folder, source: &str, function: &str) -> Result<Rewards> {
    start(&[json!(format!("{}:{function}", folder.write("my rewards.py", source).display()))])
}

/// The values of one group, and the warnings.
fn run(source: &str, function: &str, group: Group) -> (Vec<Option<f64>>, String) {
    let folder = Folder::new();
    let mut rewards = python(&folder, source, function).unwrap();
    rewards.set_progress(3, 10);
    (values(&mut rewards, group), rewards.take_warnings().concat())
}

#[track_caller]
fn assert_scores(source: &str, function: &str, group: Group, expected: &[Option<f64>]) {
    assert_eq!(run(source, function, group), (expected.to_vec(), String::new()));
}

#[test]
#[ignore = "needs Python"]
fn a_trl_function_gets_its_keywords() {
    let source = "
def f(prompts, completions, completion_ids, answer, hard_level_1_5, trainer_state, log_metric, **kwargs):
    assert prompts == ['Q'] * 3 and completions == ['é 🙂', '', 'x'] and completion_ids == [[0, 1], [], [0]]
    assert answer == ['So #### 4'] * 3 and kwargs['Hard Level (1-5)'] == hard_level_1_5 == [2] * 3
    log_metric('seen', 3)
    return [trainer_state.global_step / trainer_state.max_steps, None, True]";
    let row = json!({"question": "Q", "Answer": "So #### 4", "Hard Level (1-5)": 2});
    assert_scores(source, "f", group(row, &["é 🙂", "", "x"]), &[Some(0.3), None, Some(1.0)]);
}

#[test]
#[ignore = "needs Python"]
fn a_function_written_for_conversations_runs_on_either_kind_of_prompt() {
    let source = "
def f(prompts, completions):
    return [len(p[-1]['content'] + c[0]['content']) for p, c in zip(prompts, completions)]";
    for prompt in [json!("Q"), json!([{"role": "user", "content": "Q"}])] {
        assert_scores(source, "f", group(json!({"prompt": prompt}), &["abc", ""]), &[Some(4.0), Some(1.0)]);
    }
    let as_text = "def f(completions): return [c[0] + c[-1] + c[1:] == 'acbc' for c in completions]";
    assert_scores(as_text, "f", replies(&["abc"]), &[Some(1.0)]);
}

#[test]
#[ignore = "needs Python"]
fn one_process_serves_every_batch_whatever_it_prints() {
    let source = "
import asyncio, os
from neighbour import STEP
print(7)
calls = 0
async def f(completions, **_):
    global calls
    calls += STEP
    print(8, end='')
    os.system('echo 9; cat')
    await asyncio.sleep(0)
    return [calls]";
    let folder = Folder::new();
    folder.write("neighbour.py", "STEP = 1");
    let mut rewards = python(&folder, source, "f").unwrap();
    for calls in [1.0, 2.0] {
        assert_eq!(values(&mut rewards, replies(&["a"])), [Some(calls)]);
    }
}

#[test]
#[ignore = "needs Python"]
fn verl_functions_score_row_by_row() {
    let row = json!({"prompt": "Q", "data_source": "sums", "reward_model": {"ground_truth": [4]}, "extra_info": {"n": 2}});
    let source = "
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == 'sums'
    return {'score': extra_info['n'] * (int(solution_str) in ground_truth), 'note': 'ignored'}";
    let (values, warnings) = run(source, "compute_score", group(row, &["4", "four", "5"]));
    assert_eq!(values, [Some(2.0), None, Some(0.0)]);
    assert_mentions(&warnings, &["ValueError", "line 4"]);

    let short =
        "async def f(solution_str, ground_truth, score=0.5): return score * (solution_str == ground_truth)";
    assert_scores(short, "f", replies(&["42", "4"]), &[Some(0.5), Some(0.0)]);
}

#[test]
#[ignore = "needs Python"]
fn each_kind_of_failure_is_named_and_leaves_rows_unscored() {
    for (body, first, parts) in [
        ("return [1 / 0]", None, &["Traceback", "my rewards.py\", line 1", "ZeroDivisionError"][..]),
        ("return [1]", None, &["1 rewards for 2 completions"]),
        ("return 1.0", None, &["not a list"]),
        ("return [1, '1']", Some(1.0), &["returned '1'"]),
        ("return [1, float('nan')]", Some(1.0), &["NaN"]),
        ("return [1, float('-inf')]", Some(1.0), &["-inf"]),
        ("raise SystemExit('\\x1b[2J')", None, &["SystemExit: \\u{1b}"]),
        ("__import__('os')._exit(4)", None, &["exit status: 4"]),
    ] {
        let (values, warnings) = run(&format!("def f(**_): {body}"), "f", replies(&["a", "b"]));
        assert_eq!(values, [first, None]);
        assert_mentions(&warnings, parts);
        assert!(!warnings.contains("<string>"), "{warnings}");
    }
    assert_mentions(
        &run("def f(completions, level): pass", "f", replies(&["a"])).1,
        &["`level`", "question"],
    );
}

#[test]
#[ignore = "needs Python"]
fn a_function_that_cannot_be_loaded_is_refused_at_the_start() {
    let folder = Folder::new();
    assert_refused(python(&folder, "def g(): pass", "f"), &["no function `f`", "it has: g"]);
    assert_refused(python(&folder, "def f(:", "f"), &["SyntaxError", "line 1"]);
    assert_refused(python(&folder, "import no_such_module", "f"), &["no_such_module"]);
    assert_refused(python(&Folder::new(), "def f(completion): return 1", "f"), &["call that `completions`"]);
    assert_refused(start(&[json!("missing.py:f")]), &["no file missing.py"]);
}

#[test]
#[ignore = "needs Python"]
fn trainer_state_has_the_fields_that_trl_scripts_read() {
    let source = "
def f(trainer_state):
    assert trainer_state.is_local_process_zero and not trainer_state.is_world_process_zero
    return [trainer_state.epoch, trainer_state.num_train_epochs, trainer_state.logging_steps]";
    let folder = Folder::new();
    let mut rewards = python(&folder, source, "f").unwrap();
    rewards.set_steps_per_epoch(4);
    rewards.set_rank(8, 0);
    rewards.set_progress(6, 10);
    assert_eq!(values(&mut rewards, replies(&["a", "b", "c"])), [Some(1.5), Some(3.0), Some(1.0)]);
}

#[test]
#[ignore = "needs Python"]
fn a_process_pool_takes_the_functions_of_any_file_and_all_that_a_reward_is_given() {
    let source = "
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
def work(given):
    given['log_metric']('seen', value=1)
    return given['completions'][0], given['trainer_state'].global_step + len(given['prompts'][0][-1]['content'])
def f(**given):
    for method in 'fork', 'spawn', 'forkserver':
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            completion, number = pool.submit(work, given).result()
        assert completion == completion[0]['content'] == 'abc' and number == 16
    return [1]
if __name__ == '__main__':
    raise SystemExit('the file was run as a script')";
    for name in ["judge.py", "time.py", "judge.v2.py"] {
        let folder = Folder::new();
        let mut rewards = start(&[json!(format!("{}:f", folder.write(name, source).display()))]).unwrap();
        let values = values(&mut rewards, replies(&["abc"]));
        assert_eq!((values, rewards.take_warnings()), (vec![Some(1.0)], vec![]), "{name}");
    }
}

#[test]
#[ignore = "needs Python"]
fn no_fork_or_stray_line_shifts_a_reward() {
    let source = r#"
import gc, os, sys
def f(completions):
    if completions == ['fork']:
        os.waitpid(os.fork() or sys.exit(), 0)
    if completions[0][0] == '{':
        channel = next(thing for thing in gc.get_objects() if type(thing).__name__ == 'Channel')
        os.write(channel.replies.fileno(), completions[0].encode() + b'\n')
    return [len(completions[0])]"#;
    let folder = Folder::new();
    let mut rewards = python(&folder, source, "f").unwrap();
    for (completion, expected) in [
        ("fork", Some(4.0)),
        ("a", Some(1.0)),
        (r#"{"id": 1, "answer": [{"call": 1, "reward": 99}]}"#, None),
        ("ab", Some(2.0)),
        ("{", None),
        ("abc", Some(3.0)),
    ] {
        assert_eq!(values(&mut rewards, replies(&[completion])), [expected], "{completion}");
    }
    assert_mentions(&rewards.take_warnings().concat(), &["another request", "cannot be read"]);
}

#[test]
#[ignore = "needs Python"]
fn the_tracebacks_of_a_large_batch_cost_no_other_row() {
    let source = "def f(solution_str): return 1 if solution_str == 'a' else {}['\u{e9}' * 9000]";
    let completions = [["b"; 300].as_slice(), &["a"]].concat();
    let (values, warnings) = run(source, "f", replies(&completions));
    assert_eq!(values, [vec![None; 300], vec![Some(1.0)]].concat());
    assert_mentions(&warnings, &["Traceback"]);
}
