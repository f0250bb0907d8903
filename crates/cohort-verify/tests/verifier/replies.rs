//! A reply's thinking, answer and tool calls.

use cohort_verify::{Reply, ReplyReader, opened_thinking};
use serde_json::{Value, json};

const FINISHED: ReplyReader = ReplyReader { finds_calls: true, is_unfinished: false };

fn call(name: &str) -> String {
    format!("<tool_call>\n{}\n</tool_call>", json!({"name": name, "arguments": {}}))
}

/// The thinking, the answer, and the names of the calls.
fn parts(text: &str) -> Value {
    let Reply { thinking, answer, calls, .. } = FINISHED.read(text);
    json!([thinking, answer, Vec::from_iter(calls.iter().map(|call| &call.name))])
}

#[test]
fn thinking_is_neither_an_answer_nor_a_call() {
    let weighed = call("refund");
    let made = call("lookup");
    for (text, expected) in [
        ("Yes.".to_owned(), json!([null, "Yes.", []])),
        ("<think>a</think>b".into(), json!(["a", "b", []])),
        ("a</think>b".into(), json!(["a", "b", []])),
        ("<think>a</think>b<think>c".into(), json!(["ac", "b", []])),
        ("<think>a</think>b<think>c</think>d".into(), json!(["ac", "d", []])),
        (format!("<think>{weighed}</think>{made}"), json!([weighed, "", ["lookup"]])),
        (format!("<think>{weighed}"), json!([weighed, "", []])),
        (format!("{weighed}No.</think>{made}"), json!(["No.", "", ["lookup"]])),
        (format!("{made}<think>a</think>{made}"), json!(["a", "", ["lookup", "lookup"]])),
    ] {
        assert_eq!(parts(&text), expected, "{text}");
    }
    assert!(Reply::read("<think>a").is_thinking && !Reply::read("<think>a</think>").is_thinking);
    assert_eq!(Reply::read(&made).answer, made);
}

#[test]
fn a_call_ends_where_its_json_does() {
    let tags = "</tool_call> <tool_call> <think> </think>";
    let write = json!({"name": "write", "arguments": {"text": tags}});
    let reply = FINISHED.read(&format!("<tool_call>{write}</tool_call>"));
    assert_eq!((&reply.calls[0].arguments["text"], reply.thinking), (&json!(tags), None));
    for (text, expected) in [
        (format!("A <tool_call> follows. {}", call("a")), json!([null, "A <tool_call> follows. ", ["a"]])),
        (format!("<tool_call>{write} Sent."), json!([null, " Sent.", ["write"]])),
        (format!("<tool_call>{write}}}</tool_call>"), json!([null, "", ["write"]])),
        (format!("<tool_call>{write}\n{write}</tool_call>"), json!([null, "", ["write", "write"]])),
        (format!("<think>a</think>\n{write}; {write}"), json!(["a", "", ["write", "write"]])),
        (format!(" [{write}, {write}]"), json!([null, "", ["write", "write"]])),
        (format!("<tool_call>[{write}]</tool_call>"), json!([null, "", ["write"]])),
        ("[1, 2]".into(), json!([null, "[1, 2]", []])),
        (r#"<tool_call>{"name": "now"}</tool_call>"#.into(), json!([null, "", ["now"]])),
        (r#"<tool_call>{"name": "a", "arguments": "{}"}"#.into(), json!([null, "", ["a"]])),
        (r#"{"name": "Ada"}"#.into(), json!([null, r#"{"name": "Ada"}"#, []])),
        (r#"<tool_call>{"name": "a", "argu"#.into(), json!([null, r#"<tool_call>{"name": "a", "argu"#, []])),
    ] {
        assert_eq!(parts(&text), expected, "{text}");
    }
}

fn xml_call(name: &str, value: &str) -> String {
    format!(
        "<tool_call>\n<function={name}>\n<parameter=text>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )
}

#[test]
fn a_value_in_xml_is_all_between_the_lines_of_its_tags() {
    for value in
        ["", "007", "    if a < b:\n\n        é\n", "</function> </tool_call> </parameter> <think>", "\n"]
    {
        let reply = FINISHED.read(&xml_call("write", value));
        assert_eq!(reply.calls[0].arguments["text"], value);
        assert!(reply.thinking.is_none() && reply.answer.is_empty(), "{reply:?}");
    }
    let reply = FINISHED
        .read("<tool_call><function=f><parameter=b>1</parameter><parameter=a>2</parameter></function>");
    assert_eq!(json!(reply.calls[0].arguments).to_string(), r#"{"b":"1","a":"2"}"#);
}

#[test]
fn a_call_in_xml_counts_only_if_it_is_whole_and_outside_the_thinking() {
    let made = xml_call("a", "1");
    let unclosed = made.replace("</parameter>\n", "");
    for (text, expected) in [
        (format!("So.\n{made}\n{}", xml_call("b", "2")), json!([null, "So.\n\n", ["a", "b"]])),
        (format!("<think>{made}</think>"), json!([made, "", []])),
        (made.replace("</function>\n", ""), json!([null, "", ["a"]])),
        (
            "<tool_call><function=a></function><function=b></function> Sent.".into(),
            json!([null, " Sent.", ["a", "b"]]),
        ),
        (format!("{unclosed}{}", xml_call("b", "2")), json!([null, unclosed, ["b"]])),
        (xml_call("", "1"), json!([null, xml_call("", "1"), []])),
    ] {
        assert_eq!(parts(&text), expected, "{text}");
    }
    for end in 0..made.find("\n</tool_call>").unwrap() {
        assert_eq!(parts(&made[..end]), json!([null, made[..end], []]));
    }
}

#[test]
fn what_is_read_of_an_unfinished_reply_is_never_taken_back() {
    let text = format!("<think>1 < 2, {}</think>So é <b> {} <tool", call("a"), call("b"));
    let whole = FINISHED.read(&text);
    for (end, _) in text.char_indices() {
        let start = ReplyReader { is_unfinished: true, ..FINISHED }.read(&text[..end]);
        assert!(whole.thinking.as_ref().unwrap().starts_with(&start.thinking.unwrap_or_default()));
        assert!(whole.answer.starts_with(&start.answer) && start.calls.is_empty(), "{}", &text[..end]);
    }
}

#[test]
fn a_prompt_opens_a_think_block_only_for_the_reply() {
    for (prompt, opening) in [
        ("<｜User｜>Why?<｜Assistant｜><think>\n", "<think>\n"),
        ("User: Why?\nAssistant: Let me see.\n<think>", "<think>"),
        ("<|im_start|>assistant\n<think>\nOkay,", "<think>\nOkay,"),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", ""),
        ("<|im_start|>user\n<think> is a tag<|im_end|>\n<|im_start|>assistant\n", ""),
        ("Start with <think> and reason.\nAssistant:", ""),
    ] {
        assert_eq!(opened_thinking(prompt), opening, "{prompt}");
    }
}
