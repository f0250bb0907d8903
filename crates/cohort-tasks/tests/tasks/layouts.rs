//! Columns, templates, the held-out split, and rows that are skipped.

mod choices;

use std::collections::HashSet;

use cohort_tasks::*;
use serde_json::{Value, json};

use crate::support::*;

fn task_with(row: Value, options: &DataOptions) -> Value {
    pairs(load_with("a.jsonl", row.to_string(), options))[0].clone()
}

fn template(source: &str) -> DataOptions {
    DataOptions { template: Some(source.into()), ..DataOptions::default() }
}

fn arithmetic(split: Split) -> Dataset {
    Dataset::load(&Source::local("builtin:arithmetic", split).unwrap().unwrap(), &DataOptions::default())
        .unwrap()
}

fn prompts(dataset: &Dataset) -> HashSet<String> {
    dataset.tasks.iter().map(|task| json!(task.prompt).to_string()).collect()
}

fn prepare(dataset: Result<Dataset>, reward: &str, max_prompt_tokens: usize) -> Result<Prepared> {
    let tokenizer =
        Tokenizer::load(&model("qwen2"), ChatOptions { chat: Some(false), ..Default::default() })?;
    dataset?.prepare(&tokenizer, max_prompt_tokens, 1, &[&start(&[json!(reward)])?])
}

#[test]
fn usual_layouts_need_no_settings() {
    let user = json!({"role": "user", "content": "Q"});
    let cases = [
        (json!({"question": "Q", "answer": "Add.\n#### 1,200"}), json!(["Q", "1,200"])),
        (json!({"problem": "Q", "solution": "\\boxed{1}", "answer": "2"}), json!(["Q", "2"])),
        (json!({"Problem": "Q", "solution": "So $\\boxed{\\frac{1}{2}}$."}), json!(["Q", "\\frac{1}{2}"])),
        (json!({"problem": "Q", "choices": ["x", 2], "answer": "B"}), json!(["Q\n\n(A) x\n(B) 2", "B"])),
        (
            json!({"prompt": [user], "question": "no", "reward_model": {"ground_truth": 3.0}}),
            json!([[user], "3"]),
        ),
        (json!({"messages": [user, {"role": "assistant", "content": "4"}]}), json!([[user], "4"])),
        (json!({"question": 12, "answer": [0.000001]}), json!(["12", "0.000001"])),
    ];
    for (row, expected) in cases {
        assert_eq!(task_with(row, &DataOptions::default()), expected);
    }
}

#[test]
fn a_missing_or_ambiguous_column_lists_those_found() {
    assert_refused(load("a.csv", "riddle,key\na,b"), &["data.prompt", "`riddle`, `key`"]);
    assert_refused(load("a.csv", "question,problem,id\na,b,c"), &["each of `question`, `problem`", "`id`"]);
    assert_refused(load("a.csv", "question,answer,gold\na,b,c"), &["data.answer", "`gold`"]);
    assert_refused(prepare(load("a.csv", "question,key\na,1"), "number", 9), &["data.answer", "`key`"]);
    let chosen = |prompt: &str| DataOptions {
        prompt: Some(prompt.into()),
        answer: Some("Key".into()),
        ..Default::default()
    };
    let table = "Week 1,by Ana\nriddle,key\na,b";
    assert_eq!(pairs(load_with("a.csv", table, &chosen("riddle"))), json!([["a", "b"]]));
    assert_refused(load_with("a.csv", table, &chosen("ridle")), &["did you mean `riddle`"]);
}

#[test]
fn a_template_sees_the_prompt_and_every_column() {
    let row = json!({"Start Word": "{{ cat }}", "hint": null, "more": {"n": 2}});
    let options = template("{{ start_word }}{{ hint }} x{{ more.n }}: \\boxed{}\n");
    assert_eq!(task_with(row, &options), json!(["{{ cat }} x2: \\boxed{}\n", null]));
    let row = json!({"prompt": [{"role": "user", "content": "Q"}]});
    assert_eq!(task_with(row, &template("{{ prompt }}!"))[0], json!([{"role": "user", "content": "Q!"}]));

    let refused = |source| load_with("a.csv", "word\ncat", &template(source));
    assert_refused(refused("{{ wrod }}"), &["line 2", "`wrod`", "`word`"]);
    assert_refused(refused("Spell {word}"), &["names no column"]);
    assert_refused(refused("{{ word"), &["not valid Jinja"]);
}

#[test]
fn unusable_rows_are_skipped_and_counted() {
    let table = "question,answer\n,1\nqq,\nqq,many\nqqqq,2\nqqq,3\n".to_owned() + &"q".repeat(9999) + ",4";
    let Prepared { tasks, prompt_tokens, skipped, .. } = prepare(load("a.csv", &table), "number", 3).unwrap();
    assert_eq!((tasks.len(), tasks[0].index, prompt_tokens[0]), (1, 4, 3));
    assert_eq!((skipped.no_prompt, skipped.no_answer, skipped.too_long, skipped.total()), (1, 2, 2, 5));
    assert_mentions(&skipped.to_string(), &["1 row with no prompt", "line 2", "line 3", "line 5"]);
    assert_refused(prepare(load("a.csv", &table), "number", 2), &["no row", "rollout.max_prompt_tokens"]);
    assert_eq!(prepare(load("a.csv", "question\nq"), "boxed", 3).unwrap().tasks.len(), 1);
}

#[test]
fn the_built_in_splits_are_right_and_share_nothing() {
    let train = arithmetic(Split::Train);
    let test = arithmetic(Split::Test);
    assert_eq!((train.tasks.len(), test.tasks.len()), (1760, 200));
    assert!(prompts(&train).is_disjoint(&prompts(&test)));
    for task in train.tasks.iter().chain(&test.tasks) {
        let Prompt::Text(question) = &task.prompt else { panic!("not text") };
        let words: Vec<_> = question.trim_end_matches('?').split(' ').collect();
        let (a, b): (i32, i32) = (words[2].parse().unwrap(), words[4].parse().unwrap());
        let result = match words[3] {
            "+" => a + b,
            "-" => a - b,
            _ => a * b,
        };
        assert_eq!(task.answer, Some(result.to_string()));
    }
}

#[test]
fn a_holdout_ignores_row_order_and_keeps_repeats_together() {
    let mut train = arithmetic(Split::Train);
    let mut doubled = arithmetic(Split::Train);
    doubled.tasks.extend(train.tasks.clone());
    doubled.tasks.reverse();
    let test = train.split_off(0.1).unwrap();
    let doubled_test = doubled.split_off(0.1).unwrap();
    assert_eq!((train.tasks.len(), test.tasks.len(), doubled_test.tasks.len()), (1584, 176, 352));
    assert_eq!(prompts(&test), prompts(&doubled_test));
    assert!(prompts(&doubled).is_disjoint(&prompts(&doubled_test)));

    for share in [0.001, 0.999] {
        assert_eq!(load("a.csv", "question\na\nb").unwrap().split_off(share).unwrap().tasks.len(), 1);
    }
    assert_refused(load("a.csv", "question\na\na").unwrap().split_off(0.5), &["two different prompts"]);
}

#[test]
#[ignore = "needs the public data sets in COHORT_SHARED"]
fn public_data_sets_need_no_settings() {
    let data = shared("");
    for (path, reward, rows, skipped, first_answer) in [
        ("gsm8k", "number", 7473, 0, "72"),
        ("gsm8k/hub", "number", 256, 0, "72"),
        ("gsm8k/verl", "number", 256, 0, "72"),
        ("math/train.jsonl", "math", 7500, 2, "0"),
        ("math/math500.jsonl", "math", 500, 0, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("aime/aime2024.jsonl", "math", 30, 0, "204"),
        ("aime/aime2025.jsonl", "number", 30, 0, "70"),
        ("amc12/amc12_choices.jsonl", "choice", 1107, 0, "C"),
        ("amc12/amc12_full_sample.jsonl", "choice", 250, 1, "B"),
    ] {
        let prepared = prepare(load_path(&data.join(path), &DataOptions::default()), reward, 9999).unwrap();
        assert_eq!(prepared.skipped.total(), skipped, "{}", prepared.skipped);
        assert_eq!(prepared.tasks.len(), rows - skipped, "{path}");
        assert_eq!(prepared.tasks[0].answer.as_deref(), Some(first_answer));
    }
}

#[test]
fn ordinary_tables_are_not_misread() {
    assert_refused(
        load("a.csv", "english,german\ncat,Katze\nquestion,Frage\ndog,Hund"),
        &["`english`, `german`"],
    );
    assert_eq!(pairs(load("a.tsv", "question\tanswer\n\"Hi\" has?\t2")), json!([["\"Hi\" has?", "2"]]));
    assert_eq!(pairs(load("a.csv", "question,answer\na,#DIV/0!")), json!([["a", null]]));
    assert_eq!(
        pairs(load("a.csv", "question,A,B,C,answer\nq,1,2,3,B")),
        json!([["q\n\n(A) 1\n(B) 2\n(C) 3", "B"]])
    );
    assert_eq!(pairs(load("a.jsonl", r#"{"question": "q", "answer": ["1", "2"]}"#)), json!([["q", "1, 2"]]));
}

#[test]
fn a_list_of_one_answer_is_that_answer() {
    for (gold, expected) in [
        (json!("[\"18\"]"), "18"),
        (json!(" [18] "), "18"),
        (json!("['\\\\frac{1}{2}']"), "\\frac{1}{2}"),
        (json!("[\"\\frac{1}{2}\"]"), "\\frac{1}{2}"),
        (json!("[\"\\u03c0 \\ud83d\\ude00\"]"), "π 😀"),
        (json!("array([2.5])"), "2.5"),
        (json!("[np.str_(\"it's\")]"), "it's"),
        (json!(["[\"18\"]"]), "18"),
        (json!("[1, 2]"), "[1, 2]"),
        (json!("[1,000]"), "[1,000]"),
        (json!("[x]"), "[x]"),
        (json!("[1] + [2]"), "[1] + [2]"),
    ] {
        assert_eq!(task_with(json!({"question": "Q", "answer": gold}), &DataOptions::default())[1], expected);
    }
}

#[test]
fn what_a_data_frame_wrote_as_python_text_is_read_or_named() {
    // As pandas saves verl's Parquet files: the messages are a numpy array, with no commas.
    let table = "prompt,reward_model,extra_info,tags\n\
                 \"[{'content': 'Be brief.', 'role': 'system'}\n {'content': \"\"It's\\n2 * 9?\"\", 'role': 'user'}]\",\
                 \"{'ground_truth': '18', 'style': None}\",{'index': 7},['sums']\n";
    let dataset = load("a.csv", table).unwrap();
    assert_eq!(dataset.tasks[0].column("extra_info.index"), Some(&json!(7)));
    assert_eq!(dataset.tasks[0].column("tags"), Some(&json!("['sums']")));
    assert_mentions(
        &dataset.remarks.lines().concat(),
        &["read as messages", "read as a map", ", `tags` holds"],
    );
    assert!(!dataset.remarks.lines().concat().contains("2 rows"));
    let messages =
        json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's\n2 * 9?"}]);
    assert_eq!(pairs(Ok(dataset)), json!([[messages, "18"]]));

    assert_refused(
        load("a.tsv", "prompt\tanswer\n[{'role': 'user', 'content': 'What is...\t1"),
        &["cut short"],
    );
    let deep = "[".repeat(100_000);
    assert_eq!(task_with(json!({"prompt": deep}), &DataOptions::default())[0], deep);
}

#[test]
fn a_row_with_no_answer_is_kept_unless_a_check_needs_one() {
    let table = "question,answer\na,1\nb,\nc,N/A";
    let Prepared { tasks, remarks, .. } = prepare(load("a.csv", table), "boxed", 9).unwrap();
    assert_eq!(tasks.len(), 3);
    assert_mentions(&remarks.lines().concat(), &["note:", "2 rows", "line 3"]);
    assert_eq!(prepare(load("a.csv", table), "exact", 9).unwrap().tasks.len(), 1);
}

#[test]
fn a_row_that_a_template_fails_on_is_skipped() {
    let rows = "{\"word\": \"a\"}\n{\"other\": \"b\"}\n{\"word\": \"c\"}";
    let dataset = load_with("a.jsonl", rows, &template("{{ word }}")).unwrap();
    assert_eq!(Vec::from_iter(dataset.tasks.iter().map(|task| task.index)), [0, 2]);
    assert_mentions(&dataset.skipped.to_string(), &["line 2", "`word`"]);

    let folder = Folder::new();
    folder.write("tokenizer.json", std::fs::read(model("qwen2").join("tokenizer.json")).unwrap());
    folder
        .write("chat_template.jinja", "{{ raise_exception('no b') if messages[0].content == 'b' else 'x' }}");
    let tokenizer = Tokenizer::load(folder.path(), ChatOptions::default()).unwrap();
    let prepare = |table| load("a.csv", table).unwrap().prepare(&tokenizer, 9, 1, &[]);
    assert_mentions(&prepare("question\na\nb\nc").unwrap().skipped.to_string(), &["1 row", "line 3", "no b"]);
    assert_refused(prepare("question\na\nb\nb"), &["line 3", "no b", "2 of 3 rows"]);
}

#[test]
fn a_row_that_is_valid_but_not_what_was_meant_draws_a_warning() {
    let said = |row: &str| {
        let options = DataOptions { checked: Checked::AsValues, ..DataOptions::default() };
        load_with("a.jsonl", row, &options).unwrap().remarks.lines().concat()
    };
    for (row, cause) in [
        (r#"{"question": "Put it in \boxed{}.", "answer": "1"}"#, "lost its backslash"),
        (r#"{"prompt": [{"role": "user", "content": "2 \times 3"}], "answer": "6"}"#, "lost its backslash"),
        (r#"{"question": "Half?", "answer": "\frac12"}"#, "lost its backslash"),
        (r#"{"question": "Q", "answer": "b'18'"}"#, "as Python prints it"),
        (r#"{"question": "Q", "answer": "('18',)"}"#, "as Python prints it"),
        (r#"{"question": "Q", "answer": ["18", "18.0"]}"#, "must give them all"),
        (r#"{"Body": "Tom has 9.", "Question": "How many?", "Answer": 9}"#, "the column `body`"),
    ] {
        assert_mentions(&said(row), &[cause]);
    }
    assert_eq!(said(r#"{"context": "Tom", "question": "Tom\tthen \\frac12", "answer": "(1, 2)"}"#), "");
}
