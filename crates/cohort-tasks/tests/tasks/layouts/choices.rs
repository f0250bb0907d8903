//! Multiple choice: the model sees each option once, and the answer is its letter.

use cohort_tasks::*;
use serde_json::{Value, json};

use crate::support::*;

const SHOWN: &str = "Fruit?\n\n(A) slate\n(B) quince\n(C) otter";

fn checked(checked: Checked) -> DataOptions {
    DataOptions { checked, ..DataOptions::default() }
}

fn read(rows: &[Value], options: &DataOptions) -> Dataset {
    load_with("a.json", json!(rows).to_string(), options).unwrap()
}

fn asking(mut row: Value) -> Value {
    row.as_object_mut().unwrap().entry("question").or_insert("Fruit?".into());
    row
}

/// The answers that `golds` become among `choices`, and what is said of them.
fn answers(choices: Value, golds: Value, options: &DataOptions) -> (String, String) {
    let row = |gold| asking(json!({"choices": choices, "answer": gold}));
    let dataset = read(&Vec::from_iter(golds.as_array().unwrap().iter().map(row)), options);
    (
        dataset.tasks.iter().filter_map(|task| task.answer.clone()).collect(),
        dataset.remarks.lines().join("\n"),
    )
}

#[test]
fn every_common_layout_gives_one_prompt_and_one_letter() {
    let three = json!(["slate", "quince", "otter"]);
    let labelled = json!([
        {"label": "B", "text": "quince"}, {"label": "A", "text": "slate"}, {"label": "C", "text": "otter"},
    ]);
    for row in [
        json!({"choices": three, "answer": 1}),
        json!({"options": three, "answer": "B", "answer_index": 1}),
        json!({"options": three, "answer": "Quince"}),
        json!({"options": three, "answer": "(b)"}),
        json!({"options": three, "answer": "B. quince"}),
        json!({"candidates": three, "answer": "B"}),
        json!({"options": [["A", "slate"], ["B", "quince"], ["C", "otter"]], "answer": "B"}),
        json!({"endings": three, "label": "1"}),
        json!({"choices": {"text": three, "label": ["A", "B", "C"]}, "answerKey": "B"}),
        json!({"choices": {"text": three, "label": ["1", "2", "3"]}, "answerKey": "2"}),
        json!({"question": {"stem": "Fruit?", "choices": labelled}, "answerKey": "B"}),
        json!({"options": {"C": "otter", "A": "slate", "B": "quince", "D": null}, "answer": "quince"}),
        json!({"options": {"F": "slate", "G": "quince", "H": "otter"}, "answer": "G"}),
        json!({"options": ["A)slate", "B)quince", "C)otter"], "correct": "B"}),
        json!({"A": "slate", "B": "quince", "C": "otter", "D": "", "answer": "B"}),
        json!({"a": "slate", "b": "quince", "c": "otter", "answer": "b"}),
        json!({"Option A": "slate", "Option B": "quince", "Option C": "otter", "answer": "Option B"}),
        json!({"opa": "slate", "opb": "quince", "opc": "otter", "cop": 1}),
        json!({"option1": "slate", "option2": "quince", "option3": "otter", "answer": "2"}),
        json!({"choices": three.to_string(), "answer": "1.0"}),
        json!({"choices": "['slate', 'quince', 'otter']", "answer": "['B']"}),
        json!({"choices": "['slate' 'quince'\n 'otter']", "answer": "B"}),
        json!({"choices": "{'text': array(['slate', 'quince', 'otter'], dtype=object), \
                           'label': array(['A', 'B', 'C'],\n      dtype='<U1')}", "answerKey": "B"}),
    ] {
        let dataset = read(&[asking(row.clone())], &checked(Checked::AsLetters));
        assert_eq!(pairs(Ok(dataset)), json!([[SHOWN, "B"]]), "{row}");
    }
}

#[test]
fn options_are_not_shown_twice() {
    let row = |question: &str| json!({"question": question, "choices": ["slate", "quince"], "answer": 1});
    let letters = checked(Checked::AsLetters);
    for question in
        ["Fruit?\nA. slate\nB. quince", "Fruit? $\\textbf{(A)}\\ slate \\qquad \\textbf{(B)}\\ quince$"]
    {
        assert_eq!(pairs(Ok(read(&[row(question)], &letters))), json!([[question, "B"]]));
    }
    let unlettered = "Is slate or quince a fruit?";
    assert_eq!(
        pairs(Ok(read(&[row(unlettered)], &letters)))[0][0],
        format!("{unlettered}\n\n(A) slate\n(B) quince")
    );

    let with = |template: &str| {
        read(&[row("Fruit?")], &DataOptions { template: Some(template.into()), ..letters.clone() })
    };
    let own_way = with("{{ prompt }} A: {{ choices[0] }} B: {{ choices[1] }}");
    assert_eq!(pairs(Ok(own_way)), json!([["Fruit? A: slate B: quince", "B"]]));
    assert_mentions(&with("{{ question }}").remarks.lines().concat(), &["shows no options", "row 1"]);
}

#[test]
fn the_whole_file_says_how_positions_count_and_a_doubt_is_told() {
    let letters = checked(Checked::AsLetters);
    let three = || json!(["x", "y", "z"]);
    for (choices, golds, expected, doubt) in [
        (three(), json!([1, 0, 2]), "BAC", None),
        (three(), json!([1, 3, 2]), "ACB", None),
        (three(), json!([1, 2]), "BC", Some("counts from 1")),
        (json!(["2", "1", "7"]), json!(["1", "7"]), "BC", None),
        (json!(["2", "1", "7"]), json!(["0", "2"]), "AC", None),
        (json!(["2", "1", "7"]), json!(["2"]), "A", Some("an option's text")),
        (json!(["O", "A", "AB"]), json!(["A", "O", "AB"]), "BAC", None),
    ] {
        let (found, told) = answers(choices, golds.clone(), &letters);
        assert_eq!(
            (found.as_str(), told.contains("data.choice_answer")),
            (expected, doubt.is_some()),
            "{golds}"
        );
        assert_mentions(&told, &[doubt.unwrap_or("letter of its option")]);
    }
    let (found, told) =
        answers(three(), json!([1, 2]), &DataOptions { notation: Some(Notation::From1), ..letters });
    assert_eq!((found.as_str(), told.contains("warning")), ("AB", false));
}

#[test]
fn other_checks_keep_the_values_that_they_can_check() {
    let values = checked(Checked::AsValues);
    assert_eq!(answers(json!([3, 2, 1]), json!([1, 2, 3]), &values).0, "123");
    assert_eq!(answers(json!(["x", "y"]), json!([0, 1]), &values).0, "AB");
    assert_eq!(answers(json!(["x", "y"]), json!([0, 1]), &checked(Checked::Not)).0, "01");
    let variables = json!({"question": "a + b + c?", "a": 1, "b": 2, "c": 3, "answer": 6});
    assert_eq!(pairs(Ok(read(&[variables], &values))), json!([["a + b + c?", "6"]]));
}

#[test]
fn a_letter_past_the_last_option_costs_its_row() {
    let row = |gold| asking(json!({"choices": ["x", "y"], "answer": gold}));
    let dataset = read(&["A", "C", "B"].map(row), &checked(Checked::AsLetters));
    assert_eq!(dataset.tasks.len(), 2);
    assert_mentions(&dataset.skipped.to_string(), &["row 2", "only 2 options"]);
}
