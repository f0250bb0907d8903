//! How rows of data become the tokens that supervised steps learn, as `--preview` shows them.

use serde_json::{Value, json};

use crate::support::{Output, Scratch, model};

const END: &str = "<|end_of_turn|>";

fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn exchange(question: &str, reply: &str) -> Value {
    json!({"messages": [said("user", question), said("assistant", reply)]})
}

impl Scratch {
    fn preview_file(&self, file: &str, settings: &str) -> Output {
        let first =
            format!("train --preview algorithm=sft model={} data.train={file} {settings}", model("qwen2"));
        self.run(&Vec::from_iter(first.split_whitespace()))
    }

    fn preview_rows(&self, rows: &[Value], settings: &str) -> Output {
        self.write("rows.jsonl", rows.iter().map(|row| format!("{row}\n")).collect::<String>());
        self.preview_file("rows.jsonl", settings)
    }
}

fn preview(rows: &[Value], settings: &str) -> Output {
    Scratch::new().preview_rows(rows, settings)
}

/// The text of the examples, with what is trained between `«` and `»`.
#[track_caller]
fn marked(preview: Output) -> String {
    let shown = preview.ok().stdout;
    let lines = Vec::from_iter(shown.lines());
    let stretch = |lines: &[&str]| {
        let text = Vec::from_iter(lines[1..].iter().map(|line| &line["  | ".len()..])).join("\n");
        if lines[0].starts_with("Trained") { format!("«{text}»") } else { text }
    };
    lines.chunk_by(|_, next| next.starts_with("  | ")).map(stretch).collect()
}

fn chat(system: &str, turns: &[(&str, &str)]) -> String {
    let turn = |(question, reply): &(&str, &str)| {
        format!("\n<|turn|>user\n{question}{END}\n<|turn|>assistant\n{reply}")
    };
    format!("<|turn|>system\n{system}{END}{}", turns.iter().map(turn).collect::<String>())
}

#[test]
fn every_layout_of_one_exchange_gives_the_same_tokens() {
    let expected = chat("Be brief.", &[("Add.\n\n2 and 3", &format!("«It is 5.\n#### 5{END}»"))]);
    let question = "Add.\n\n2 and 3";
    let reply = "It is 5.\n#### 5";
    let layouts = [
        exchange(question, reply),
        json!({"prompt": question, "messages": exchange(question, reply)["messages"].to_string()}),
        json!({"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": reply}]}),
        json!({"instruction": "Add.", "input": "2 and 3", "output": reply, "text": "unread"}),
        json!({"instruction": question, "input": "", "output": reply}),
        json!({"prompt": question, "completion": reply}),
        json!({"prompt": [said("user", question)], "completion": [said("assistant", reply)]}),
        json!({"question": question, "answer": reply}),
        json!({"problem": question, "solution": reply, "answer": 5}),
        json!({"messages": [said("user", question)], "response": reply}),
        json!({"prompt": question, "text": reply, "ids": [1], "prompt_ids": [2], "finish": "stop"}),
    ];
    for row in layouts {
        assert_eq!(marked(preview(std::slice::from_ref(&row), "")), expected, "{row}");
    }
    let scratch = Scratch::new();
    scratch.write("rows.csv", format!("\u{feff}Question,Response\r\n\"{question}\",\"{reply}\"\r\n"));
    assert_eq!(marked(scratch.preview_file("rows.csv", "")), expected);
    let preferences = json!({"chosen": exchange(question, reply)["messages"], "rejected": []});
    assert_eq!(marked(preview(&[preferences], "data.completion=chosen")), expected);
}

#[test]
fn a_conversation_is_one_passage_in_which_each_wanted_reply_is_trained() {
    let unwanted = json!({"role": "assistant", "content": "Wrong.", "weight": 0});
    let messages = [
        said("user", "A?"),
        said("assistant", "One."),
        said("user", "B?"),
        unwanted,
        said("user", "C?"),
        said("assistant", "Three."),
        said("user", "Thanks."),
    ];
    let shown = preview(&[json!({"system": "Count.", "messages": messages})], "");
    assert_eq!(shown.stdout.matches("Example").count(), 1);
    let turns =
        [("A?", format!("«One.{END}»")), ("B?", format!("Wrong.{END}")), ("C?", format!("«Three.{END}»"))];
    assert_eq!(
        marked(shown),
        chat("Count.", &turns.each_ref().map(|(question, reply)| (*question, reply.as_str())))
    );
}

#[test]
fn loss_on_chooses_the_tokens() {
    let pair = [json!({"prompt": "2+3=", "completion": "5"})];
    assert_eq!(marked(preview(&pair, "data.chat=false")), format!("2+3=«5{END}»"));
    assert_eq!(marked(preview(&pair, "data.chat=false sft.loss_on=all")), format!("2«+3=5{END}»"));
    assert!(marked(preview(&pair, "sft.loss_on=completions")).ends_with(&format!("assistant\n«5{END}\n»")));
    assert!(
        marked(preview(&[exchange("A?", "B.")], "sft.loss_on=completions")).starts_with("<|turn|>«system")
    );

    let labelled = [json!({"text": "Good", "label": 1})];
    assert_eq!(marked(preview(&labelled, "data.chat=false")), format!("Good«1{END}»"));
    for settings in ["sft.loss_on=completions", "data.text=text"] {
        assert_eq!(marked(preview(&labelled, settings)), format!("G«ood{END}»"));
    }
}

#[test]
fn a_reply_is_what_the_check_would_accept() {
    let reply_of =
        |row: Value, settings| marked(preview(&[row], settings)).split_once('«').unwrap().1.to_owned();
    let choice = json!({"question": "Which?", "choices": ["red", "blue"], "answer": 1});
    assert_eq!(reply_of(choice, "reward=choice data.choice_answer=from_0"), format!("B{END}»"));
    assert_eq!(
        reply_of(json!({"question": "Who?", "answer": [{"role": "cook"}]}), ""),
        format!("[{{\"role\": \"cook\"}}]{END}»")
    );
}

#[test]
fn a_reply_keeps_its_white_space_its_nulls_and_its_lists() {
    let cases = [
        (json!({"question": "f", "answer": "    return 1\n"}), "    return 1\n"),
        (
            json!({"prompt": "f", "completion": {"name": "A", "phone": null}}),
            r#"{"name": "A", "phone": null}"#,
        ),
        (json!({"prompt": "f", "completion": ["apple", "pear"]}), r#"["apple", "pear"]"#),
        (json!({"prompt": "f", "completion": "N/A"}), "N/A"),
    ];
    for (row, reply) in cases {
        assert_eq!(marked(preview(&[row], "data.chat=false")), format!("f«{reply}{END}»"));
    }
    let scratch = Scratch::new();
    scratch.write("code.csv", "prompt,completion,system\n\"def f():\n\",    return 1,Code.\n");
    let code = marked(scratch.preview_file("code.csv", "data.chat=false"));
    assert_eq!(code, format!("Code.\n\ndef f():\n«    return 1{END}»"));
}

#[test]
fn earlier_turns_are_only_read_wherever_a_row_keeps_them() {
    let earlier = [said("user", "A?"), said("assistant", "One.")];
    let expected = chat("Be brief.", &[("A?", &format!("One.{END}")), ("B?", &format!("«Two.{END}»"))]);
    for row in [
        json!({"messages": [earlier[0], earlier[1], said("user", "B?")], "completion": "Two."}),
        json!({"history": earlier, "instruction": "B?", "output": "Two."}),
        json!({"history": [["A?", "One."]], "instruction": "B?", "output": "Two."}),
    ] {
        assert_eq!(marked(preview(&[row], "")), expected);
    }
}

#[test]
fn what_a_row_holds_but_does_not_teach_is_told() {
    let alpaca = json!({"instruction": "Add.", "input": "2 and 3", "output": "5", "reasoning": "Count."});
    preview(&[alpaca], "data.prompt=instruction")
        .exits(0, &["does not read the column `input`", "`reasoning` is not learnt"]);
    let labelled = [true, false].map(|label| json!({"prompt": "A?", "completion": "B.", "label": label}));
    preview(&labelled, "").exits(0, &["1 example ", "1 row with a `label` of false (rows.jsonl, line 2)"]);
    preview(&[json!({"prompt": "A?", "text": "B", "finish": "length"})], "")
        .exits(0, &["cut off at its token limit"]);
    preview(&[json!({"text": "B", "prompt_ids": [1], "ids": [2]})], "").refused(&["makes the ids itself"]);
}

#[test]
fn tools_that_the_data_has_spelled_out_are_not_spelled_again() {
    let turns = [
        ("system", "<tools>[add]</tools>"),
        ("human", "Add."),
        ("gpt", "<tool_call>add</tool_call>"),
        ("tool", "<tool_response>2</tool_response>"),
        ("gpt", "2"),
    ];
    let turns = turns.map(|(from, value)| json!({"from": from, "value": value}));
    let shown = marked(preview(&[json!({"conversations": turns, "tools": [{"name": "add"}]})], ""));
    assert_eq!(["add", "<tool_response>"].map(|part| shown.matches(part).count()), [2, 1], "{shown}");
}

#[test]
fn tools_and_their_calls_are_written_in_any_of_their_forms() {
    let tool = json!({"name": "add", "parameters": {"type": "object", "default": null}});
    let call = json!({"type": "function", "function": {"name": "add", "arguments": "{\"a\": 2}"}});
    let messages = [
        said("user", "Add."),
        json!({"role": "assistant", "tool_calls": [call]}),
        said("tool", ""),
        said("assistant", "2"),
    ];
    let expected = marked(preview(
        &[json!({"messages": messages, "tools": [{"type": "function", "function": tool}]})],
        "",
    ));
    let trained_call =
        format!("«<tool_call>\n{{\"name\": \"add\", \"arguments\": {{\"a\": 2}}}}\n</tool_call>{END}»");
    assert!(expected.contains(&trained_call) && expected.contains("\"default\": null"), "{expected}");
    assert_eq!(expected.matches('«').count(), 2);

    let turns = [
        ("human", "Add."),
        ("function_call", r#"{"name": "add", "arguments": {"a": 2}}"#),
        ("observation", ""),
        ("gpt", "2"),
    ];
    let turns = turns.map(|(from, value)| json!({"from": from, "value": value}));
    assert_eq!(
        marked(preview(&[json!({"conversations": turns, "tools": json!([tool]).to_string()})], "")),
        expected
    );
    preview(&[json!({"messages": messages})], "").refused(&[
        "line 1",
        "leaves out the call of `add`",
        "`tools`",
    ]);
}

#[test]
fn a_row_that_cannot_be_learnt_is_named_by_its_line_with_the_fix() {
    let cases = [
        (json!([said("user", "A?")]), "no assistant's turn to learn; add one"),
        (json!([said("assistant", "B."), said("user", "A?")]), "out of order: message 1 is the assistant's"),
        (
            json!([said("user", "A?"), said("assistant", "B."), said("assistant", "C.")]),
            "message 3 is the assistant's second",
        ),
        (
            json!([said("user", "A?"), said("system", "Hm."), said("assistant", "B.")]),
            "message 2 is a system message",
        ),
        (json!([said("user", "A?"), said("assistant", " ")]), "turn is empty; fill it in"),
        (json!([said("user", "A?"), said("narrator", "B.")]), "cannot have the role `narrator`"),
        (json!([said("user", "A?"), said("assistant", &format!("B{END}C"))]), "end token"),
    ];
    for (messages, cause) in cases {
        let row = json!({"messages": messages});
        preview(&[exchange("A?", "B."), row.clone()], "")
            .exits(0, &["1 example ", "rows.jsonl, line 2", cause]);
        preview(&[row], "").refused(&["rows.jsonl, line 1", cause]);
    }
    preview(&[json!({"question": "A?", "notes": "B"})], "").refused(&["data.completion=COLUMN", "`notes`"]);

    let scratch = Scratch::new();
    scratch.write(
        "backwards.jinja",
        "{% for message in messages | reverse %}{{ message.content }};{% endfor %}",
    );
    scratch.preview_rows(&[exchange("A?", "B.")], "chat_template=backwards.jinja").refused(&[
        "rows.jsonl, line 1",
        "cannot be aligned",
        "Set chat_template",
    ]);
}

#[test]
fn a_long_row_is_counted_whether_it_is_skipped_or_cut() {
    let rows = ["1+1=2", "1+1+1+1=4", &"1+".repeat(500_000)].map(|text| json!({"text": text}));
    let skipped = preview(&rows, "sft.max_tokens=6")
        .exits(0, &["1 example ", "skipped 2 rows with too many tokens", "line 2"]);
    assert_eq!(marked(skipped), format!("1«+1=2{END}»"));
    let cut = preview(&rows, "sft.max_tokens=6 sft.too_long=cut")
        .exits(0, &["3 examples", "is cut", "2 rows, first: rows.jsonl, line 2"]);
    assert!(marked(cut).ends_with("»1«+1+1+»1«+1+1+»"));
    preview(&[exchange("A?", "B.")], "sft.max_tokens=6 sft.too_long=cut")
        .refused(&["no row can be used", "sft.max_tokens"]);
}

#[test]
fn packs_hold_every_example_apart() {
    let rows = ["1+1", "1+1+1+1", "1+1+1", "2"].map(|text| json!({"text": text}));
    let packed = preview(&rows, "sft.pack=true sft.max_tokens=10").exits(0, &["4 examples", "in 2 packs"]);
    assert_eq!(marked(packed).replace(END, "."), "1«+1+1+1.»2«.»1«+1+1.»1«+1.»");
}
