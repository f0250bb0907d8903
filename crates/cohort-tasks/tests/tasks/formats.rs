//! Files and folders: every way of saving the same rows reads alike, and a broken one names its fault.

use cohort_tasks::{Checked, DataOptions, Dataset, Source, Split};
use serde_json::json;

use crate::support::*;

#[test]
fn the_same_rows_read_alike_however_they_were_saved() {
    let first = r#"{"question": "Café, \"2\" + 2?", "answer": 4}"#;
    let second = r#"{"question": "Half\nof 5?", "answer": "2.5"}"#;
    let rows = "\"Café, \"\"2\"\" + 2?\",4\n\"Half\nof 5?\",2.5\n";
    let separated = |delimiter: &str| {
        format!("question,answer\n{rows}").replace(",a", ";a").replace("\",", "\";").replace(';', delimiter)
    };
    let files = [
        ("a.jsonl", format!("{first}\n{second}")),
        ("a.JSONL", format!("\n{first}\n  \n{{}}\n\u{feff}{second}\n\n")),
        ("a.jsonl", format!("[{first},\n{second}]")),
        ("a.json", format!(" [\n{first},\n{second}\n]\n")),
        ("a.json", format!("{first}\n{second}\n")),
        ("a.json", format!(r#"{{"version": "1", "data": [{first}, {second}]}}"#)),
        ("a.csv", separated(",")),
        ("a.csv", separated(";")),
        ("a.csv", format!("sep=;\n{}", separated(";"))),
        ("a.csv", separated("\t")),
        ("a.tsv", separated("\t") + "Total\t6.5"),
        ("a.csv", format!("QUESTION, Final Answer ,,\n,,,\n\n{rows},,,\n")),
        ("a.csv", format!("Questions, week 1\nQuestion,\n\nquestion,answer\n{rows}question,answer\n")),
    ];
    let expected = json!([["Café, \"2\" + 2?", "4"], ["Half\nof 5?", "2.5"]]);
    for (name, text) in files {
        let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for bytes in [text.clone().into_bytes(), text.replace('\n', "\r").into(), windows.into(), utf16] {
            assert_eq!(pairs(load(name, bytes)), expected, "{text}");
        }
    }
}

#[test]
fn cells_stay_text_unless_they_hold_messages() {
    let table =
        ",prompt,answer\n0,[1],007\n1,\"[{\"\"role\"\": \"\"user\"\", \"\"content\"\": \"\"Hi\"\"}]\",1.50";
    assert_eq!(
        pairs(load("a.csv", table)),
        json!([["[1]", "007"], [[{"role": "user", "content": "Hi"}], "1.50"]])
    );
}

#[test]
fn a_broken_row_is_reported_with_file_line_and_cause() {
    let cases: &[(&str, &[u8], &[&str])] = &[
        (
            "a.jsonl",
            b"{\"question\": \"a\"}\n\n{\"question\": \"b\"\n{}",
            &["a.jsonl, line 3", "invalid JSON"],
        ),
        ("a.jsonl", b"{\"question\": NaN}", &["line 1", "NaN"]),
        ("a.jsonl", b"{\"question\": \"\\sqrt 2\"}", &["line 1", "backslash"]),
        ("a.jsonl", b"{\"question\": \"a\"}\n7", &["line 2", "must be an object"]),
        ("a.jsonl", b"{\"question\": \"caf\xe9\"}", &["line 1", "UTF-8"]),
        ("a.jsonl", b"{\"question\": {\"a\": 1}}", &["line 1", "text or a list of chat messages"]),
        ("a.jsonl", b"{\"prompt\": [{\"text\": \"a\"}]}", &["line 1", "`role`"]),
        ("a.jsonl", b"{\"question\": \"a\", \"answer\": 123456789012345678901234}", &["line 1", "as text"]),
        ("a.json", b"[\n{\"question\": \"a\"},\n{\"question\" \"b\"}]", &["a.json, line 3", "expected `:`"]),
        ("a.json", b"[{\"question\": \"a\"}, \"b\"]", &["row 2", "must be an object"]),
        ("a.json", b"{\"question\": {\"0\": \"a\"}, \"answer\": {\"0\": 1}}", &["one list of rows"]),
        (
            "a.csv",
            b"question,answer\r\n\"a\r\nb\",1\r\n\r\nc, d,2\r\n",
            &["a.csv, line 5", "3 cells", "quotes"],
        ),
        ("a.csv", b"question,answer\na,1\n\"b\nb,2\nc,3\n", &["line 3", "never closed"]),
        ("a.csv", b"question,answer\ncaf\xe9,1", &["line 2", "UTF-8"]),
        ("a.csv", b"question,answer,Answer\na,1,2", &["line 1", "two columns are named"]),
        ("a.csv", b"question;answer\na;1,250", &["line 2", "`1,250`", "decimal"]),
        ("a.csv", b"question,answer\n", &["has no rows"]),
        ("a.jsonl", b"", &["has no rows"]),
        ("a.xlsx", b"PK", &["a.xlsx", ".csv"]),
        ("a.parquet", b"question,answer\n", &["a.parquet", "Parquet"]),
    ];
    for (name, content, parts) in cases {
        let told =
            load(name, content).map_or_else(|error| error.to_string(), |rest| rest.skipped.to_string());
        assert_mentions(&told, parts);
    }
}

#[test]
fn messages_cannot_drive_a_terminal() {
    let error = load("a.csv", "\u{1b}[2Jx,y\n1,2").unwrap_err().to_string();
    assert!(error.contains("[2Jx") && !error.contains('\u{1b}'), "{error:?}");
}

#[test]
fn input_past_a_limit_is_refused() {
    let long = "x".repeat(17 << 20);
    assert_refused(load("a.jsonl", format!("{{\"question\": \"{long}\"}}")), &["line 1", "16 MiB"]);
    assert_refused(load("a.json", format!("[{{\"question\": \"{long}\"}}]")), &["16 MiB"]);
    assert_refused(load("a.csv", format!("question\n{long}")), &["line 2", "16 MiB"]);
    assert_refused(load_path(&file("huge-row.parquet"), &DataOptions::default()), &["16 MiB"]);
    assert_refused(load_path(&file("deep.parquet"), &DataOptions::default()), &["128 levels"]);
    for name in ["a.jsonl", "a.json"] {
        assert_refused(load(name, format!("{{\"question\": {}", "[".repeat(100_000))), &["128 levels"]);
    }
    assert_refused(load("a.csv", format!("question{}\na", ",b".repeat(2000))), &["limit of 1024"]);
}

#[test]
fn the_size_limit_is_for_a_row_and_not_the_file() {
    let row = format!("{}\n", "x".repeat(6 << 20));
    assert_eq!(load("a.csv", format!("question\n{}", row.repeat(3))).unwrap().tasks.len(), 3);
}

#[test]
fn a_limit_reads_no_further() {
    let options = DataOptions { limit: Some(1), ..DataOptions::default() };
    for (name, text) in [
        ("a.jsonl", "{\"question\": \"a\"}\nbroken"),
        ("a.json", "[{\"question\": \"a\"}, broken"),
        ("a.csv", "question\na\n\"broken"),
    ] {
        assert_eq!(pairs(load_with(name, text, &options)), json!([["a", null]]));
    }
}

#[test]
fn parquet_written_by_pyarrow_reads_back() {
    let read = |name: &str| load_path(&file(name), &DataOptions::default());
    for codec in ["snappy", "zstd", "gzip"] {
        let tasks = read(&format!("nested-{codec}.parquet")).unwrap().tasks;
        assert_eq!(tasks.len(), 5);
        assert_eq!(json!(tasks[4].prompt), json!([{"role": "user", "content": "What is 4 + 1?"}]));
        assert_eq!(tasks[4].answer.as_deref(), Some("5"));
        assert_eq!(tasks[4].column("extra_info.index"), Some(&json!(4)));
    }
    assert_eq!(pairs(read("floats.parquet")), json!([["A tenth?", "0.1"], ["Seven?", "7"]]));
    assert_refused(read("nested-brotli.parquet"), &["brotli", "snappy"]);
}

#[test]
fn damaged_parquet_is_refused_without_a_panic() {
    let whole = std::fs::read(file("nested-snappy.parquet")).unwrap();
    let mut refused = 0;
    for index in (0..whole.len()).step_by(3) {
        let mut bytes = whole.clone();
        bytes[index] ^= 0x55;
        if let Err(error) = load("a.parquet", bytes) {
            assert_mentions(&error.to_string(), &["a.parquet"]);
            refused += 1;
        }
    }
    assert!(refused > 100);
}

/// `checks/test_saved_data.py` has every type, and the folders of `datasets` itself.
#[test]
fn arrow_written_by_pyarrow_reads_back() {
    let tasks = load_path(&file("nested.arrow"), &DataOptions::default()).unwrap().tasks;
    assert_eq!(json!(tasks[2].prompt), json!([{"role": "user", "content": "What is 2 + 1?"}]));
    assert_eq!(Vec::from_iter(tasks.iter().filter_map(|task| task.answer.as_deref())), ["1", "2", "3"]);
    assert_eq!(
        json!(Vec::from_iter(tasks.iter().map(|task| task.column("tags")))),
        json!([null, ["é"], ["é", "é"]])
    );
}

#[test]
fn damaged_arrow_is_refused_without_a_panic() {
    let whole = std::fs::read(file("nested.arrow")).unwrap();
    let mut refused = 0;
    for (index, mask) in (0..whole.len()).zip([0x55, 0x80, 0x01].into_iter().cycle()) {
        let mut bytes = whole.clone();
        bytes[index] ^= mask;
        if let Err(error) = load("a.arrow", bytes) {
            assert_mentions(&error.to_string(), &["a.arrow"]);
            refused += 1;
        }
    }
    assert!(refused > 100);
    for len in [0, 5, 100, whole.len() - 20, whole.len() - 8] {
        assert_refused(load("a.arrow", &whole[..len]), &["a.arrow", "cut short"]);
    }
}

#[test]
fn a_folder_gives_the_shards_of_the_split() {
    let folder = Folder::new();
    for name in ["main/train-1", "main/train-0", "main/validation-0", "main/old/train", "main/.train"] {
        folder.write(&format!("{name}.jsonl"), json!({"question": name}).to_string());
    }
    let read = |split| {
        let source = Source::local(folder.path().to_str().unwrap(), split)?.unwrap();
        Dataset::load(&source, &DataOptions::default())
    };
    assert_eq!(pairs(read(Split::Train)), json!([["main/train-0", null], ["main/train-1", null]]));
    assert_eq!(read(Split::Train).unwrap().tasks[1].index, 1);
    assert_eq!(pairs(read(Split::Test)), json!([["main/validation-0", null]]));
    folder.write("main/train.csv", "question\na");
    assert_refused(read(Split::Train), &["several formats"]);
    folder.write("other/train.jsonl", "");
    assert_refused(read(Split::Train), &["several subsets", "other/train.jsonl"]);
    std::fs::remove_file(folder.path().join("main/validation-0.jsonl")).unwrap();
    assert_refused(read(Split::Test), &["no test split"]);
}

#[test]
fn a_missing_path_is_not_taken_for_a_hub_id() {
    for spec in ["sums.csv", "data/sums.jsonl", "./sums", "/no/sums", "a/b/c", "sums/"] {
        assert_refused(Source::local(spec, Split::Train), &[spec]);
    }
    assert_eq!(Source::local("owner/sums:main:train", Split::Train).unwrap(), None);
    assert_refused(Source::local("builtin:sums", Split::Train), &["builtin:arithmetic"]);
}

#[test]
fn a_broken_row_costs_only_itself_unless_most_are_broken() {
    let long = "x".repeat(17 << 20);
    let line = |question: &str| format!("{{\"question\": \"{question}\"}}");
    let cases: [(&str, [&str; 2], Vec<u8>, &str); 7] = [
        (
            "a.jsonl",
            ["{\"question\": \"a\"}\n", "\n{\"question\": \"c\"}"],
            b"{\"question\": ".into(),
            "invalid JSON",
        ),
        ("a.jsonl", ["{\"question\": \"a\"}\n", "\n{\"question\": \"c\"}"], b"\"caf\xe9\"".into(), "UTF-8"),
        ("a.jsonl", ["{\"question\": \"a\"}\n", "\n{\"question\": \"c\"}"], line(&long).into(), "16 MiB"),
        ("a.json", ["[{\"question\": \"a\"},", ",{\"question\": \"c\"}]"], b"7".into(), "must be an object"),
        ("a.csv", ["question,n\na,1\n", "\nc,3"], b"b, b,2".into(), "3 cells"),
        ("a.csv", ["question,n\na,1\n", "\nc,3"], b"caf\xe9,2".into(), "UTF-8"),
        ("a.csv", ["question,n\na,1\n", "\nc,3"], format!("{long},2").into(), "16 MiB"),
    ];
    for (name, [before, after], broken, cause) in cases {
        let dataset = load(name, [before.as_bytes(), &broken, after.as_bytes()].concat()).unwrap();
        assert_mentions(&dataset.skipped.to_string(), &["1 row with a fault", name, cause]);
        assert_eq!(dataset.tasks[1].index, 2);
        assert_eq!(pairs(Ok(dataset)), json!([["a", null], ["c", null]]));
    }
    assert_refused(load("a.jsonl", line("a") + "\nb\nc"), &["line 2", "2 of 3 rows"]);
    assert_refused(load("a.jsonl", "b\n".repeat(5000)), &["line 1", "1000 of 1000 rows"]);
}

#[test]
fn a_stray_quote_swallows_no_row() {
    let rest = "What is 1+1?,2\nSay \"hi\" thrice,3\n\"a,\n\"\"b\"\"\",4\n";
    for (line, question) in [
        ("\"He is tall,6", "\"He is tall"),
        ("\"Hi\" has?,\"6\"", "\"Hi\" has?"),
        ("\"Say \"hi\" now\",6", "\"Say \"hi\" now\""),
    ] {
        let dataset = load("a.csv", format!("question,answer\n\n{line}\n{rest}")).unwrap();
        assert_mentions(&dataset.remarks.lines().concat(), &["double quote", "line 3"]);
        let expected =
            json!([[question, "6"], ["What is 1+1?", "2"], ["Say \"hi\" thrice", "3"], ["a,\n\"b\"", "4"]]);
        assert_eq!(pairs(Ok(dataset)), expected);
    }
    let unclosed = load("a.csv", format!("question,answer\n{0}\"b,2\n{0}", "a,1\n".repeat(30_000))).unwrap();
    assert_eq!(unclosed.tasks.len(), 60_001);
    assert_mentions(&unclosed.remarks.lines().concat(), &["line 30002"]);
}

#[test]
fn numbers_that_a_spreadsheet_may_mean_otherwise_are_named() {
    let options = DataOptions { checked: Checked::AsValues, ..DataOptions::default() };
    let told = |table| load_with("a.csv", table, &options).unwrap().remarks.lines().concat();
    assert_mentions(&told("question;answer\na;0.125\nb;1.234\nc;(3)"), &["spreadsheet", "2 rows", "line 3"]);
    assert_eq!(told("question,answer\na,1.234"), "");
}

#[test]
fn rows_that_may_be_misread_are_named() {
    let told = |rows: &str| {
        load("a.csv", format!("question,answer,notes\n{rows}")).unwrap().remarks.lines().concat()
    };
    assert_mentions(&told("a,1,\nb,2\nc,3,"), &["not as many cells", "line 3"]);
    assert_mentions(&told("a,1,\nb, b,2,\nc,3,"), &["not as many cells", "line 3"]);
    assert_mentions(&told("\"a,1,x\nb is 5\",2,x"), &["look like rows", "line 2"]);
    assert_eq!(told("a,1,x,\nb,2,x,\n\"c, d, e\nf\",3,x,"), "");
}
