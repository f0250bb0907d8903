//! The chat endpoint over HTTP, with a script behind it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use cohort_tasks::{ChatOptions, Endpoint, Tokenizer};
use serde_json::{Value, json};

use crate::scripted::Script;
use crate::support::{Folder, model};

const CHAT: &str = "POST /v1/chat/completions";
const KEY: &str = "Authorization: Bearer secret\r\n";
const CALL: &str = "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>";

struct Served {
    script: Script,
    endpoint: Endpoint,
}

impl Served {
    fn new(script: Script, key: Option<&str>) -> Self {
        let listener = Endpoint::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let endpoint =
            Endpoint::for_clients(listener, "tiny".into(), script.policy.clone(), key.map(Into::into));
        Self { script, endpoint: endpoint.unwrap() }
    }

    /// HTTP/1.0, so that a body is sent as it is and ends with the connection.
    fn send(&self, route: &str, headers: &str, body: &str) -> TcpStream {
        let url = self.endpoint.base_url();
        let mut stream =
            TcpStream::connect(url.trim_start_matches("http://").trim_end_matches("/v1")).unwrap();
        write!(stream, "{route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()).ok();
        stream
    }

    /// The prompt that the model saw, and the body of the response when it says `reply`.
    fn chat(&self, mut request: Value, reply: &str) -> (String, String) {
        request.as_object_mut().unwrap().entry("messages").or_insert(hello());
        let stream = self.send(CHAT, KEY, &request.to_string());
        let call = self.script.next_call();
        self.script.answer(&call, reply);
        (self.script.tokenizer.spell(&call.prompt_ids).unwrap(), receive(stream).1)
    }
}

fn hello() -> Value {
    json!([{"role": "user", "content": "Hello"}])
}

fn tools() -> Value {
    json!([{"type": "function", "function": {"name": "add", "parameters": {}}}])
}

fn receive(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).ok();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn chunks(body: &str) -> Vec<Value> {
    let data =
        body.strip_suffix("data: [DONE]\n\n").unwrap().lines().filter_map(|line| line.strip_prefix("data: "));
    data.map(|chunk| serde_json::from_str(chunk).unwrap()).collect()
}

#[test]
fn a_stream_adds_up_to_the_whole_reply_and_never_leaks_a_stop_string_or_a_call() {
    let served = Served::new(Script::new(), Some("secret"));
    for (options, reply, content, finish_reason) in [
        (json!({}), "na\u{ef}ve \u{1f600}!", json!("na\u{ef}ve \u{1f600}!"), "stop"),
        (json!({"stop": ["END", "\n\n"]}), "an E, an EN\nand END more", json!("an E, an EN\nand "), "stop"),
        (json!({"stop": "END"}), "ends in EN", json!("ends in EN"), "stop"),
        (json!({"tools": tools()}), &format!("Sure.{CALL}"), json!("Sure."), "tool_calls"),
        (json!({"tools": tools()}), r#"{"name": "add", "parameters": {"a": 1}}"#, Value::Null, "tool_calls"),
        (json!({"tools": tools()}), "<tool_call>{broken", json!("<tool_call>{broken"), "stop"),
        (json!({"tools": tools(), "tool_choice": "none"}), CALL, json!(CALL), "stop"),
    ] {
        let whole: Value = serde_json::from_str(&served.chat(options.clone(), reply).1).unwrap();
        let choice = &whole["choices"][0];
        assert_eq!(
            (&choice["message"]["content"], &choice["finish_reason"]),
            (&content, &json!(finish_reason))
        );
        let function = &choice["message"]["tool_calls"][0]["function"];
        assert_eq!(
            *function == json!({"name": "add", "arguments": "{\"a\":1}"}),
            finish_reason == "tool_calls"
        );

        let mut options = options;
        (options["stream"], options["stream_options"]) = (true.into(), json!({"include_usage": true}));
        let chunks = chunks(&served.chat(options, reply).1);
        let deltas = || chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]);
        let text: String = deltas().filter_map(|delta| delta["content"].as_str()).collect();
        assert_eq!(text, content.as_str().unwrap_or_default());
        let streamed_call = deltas().find_map(|delta| delta.get("tool_calls"));
        assert_eq!(streamed_call, choice["message"].get("tool_calls"));
        assert_eq!(chunks[chunks.len() - 2]["choices"][0]["finish_reason"], finish_reason);
        assert_eq!(chunks[chunks.len() - 1]["usage"], whole["usage"]);
    }
}

#[test]
fn each_choice_has_its_own_reply_and_the_bytes_of_its_tokens() {
    let served = Served::new(Script::new(), None);
    let replies = ["na\u{ef}ve \u{1f600}\n", "No. END", "Yes"];
    let respond = |is_streamed: bool| {
        let request = json!({"messages": hello(), "n": 3, "logprobs": true, "stop": "END", "seed": 1,
                             "stream": is_streamed, "stream_options": {"include_usage": true}});
        let stream = served.send(CHAT, "", &request.to_string());
        let calls = replies.map(|_| served.script.next_call());
        assert!(calls[0].coordinates != calls[1].coordinates && calls[1].coordinates != calls[2].coordinates);
        calls.iter().zip(replies).rev().for_each(|(call, reply)| served.script.answer(call, reply));
        receive(stream).1
    };
    let whole: Value = serde_json::from_str(&respond(false)).unwrap();
    let chunks = chunks(&respond(true));
    let spelled = [format!("{}<|end_of_turn|>", replies[0]), "No. END".into(), "Yes<|end_of_turn|>".into()];
    let mut token_count = 0;
    for (index, spelled) in spelled.iter().enumerate() {
        let choice = &whole["choices"][index];
        let tokens = choice["logprobs"]["content"].as_array().unwrap();
        let bytes = tokens.iter().flat_map(|token| token["bytes"].as_array().unwrap());
        assert_eq!(Vec::from_iter(bytes.map(|byte| byte.as_u64().unwrap() as u8)), spelled.as_bytes());
        assert_eq!(choice["message"]["content"], replies[index].trim_end_matches("END"));
        token_count += tokens.len();

        let own = || chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|own| own["index"] == index);
        let streamed = own().filter_map(|own| own["logprobs"]["content"].as_array()).flatten();
        assert_eq!(Vec::from_iter(streamed.cloned()), *tokens);
        let text = String::from_iter(own().filter_map(|own| own["delta"]["content"].as_str()));
        assert_eq!(choice["message"]["content"], text);
        assert_eq!(own().next_back().unwrap()["finish_reason"], "stop");
    }
    assert_eq!(whole["usage"]["completion_tokens"], token_count);
    assert_eq!(chunks[chunks.len() - 1]["usage"], whole["usage"]);
}

/// A model whose chat template is `source`.
fn served_with(source: &str) -> Served {
    let folder = Folder::new();
    Tokenizer::load(&model("qwen2"), ChatOptions::default()).unwrap().save(folder.path()).unwrap();
    folder.write("chat_template.jinja", source);
    Served::new(Script::with(Tokenizer::load(folder.path(), ChatOptions::default()).unwrap()), None)
}

#[test]
fn thinking_is_set_apart_whoever_opened_it_and_however_it_is_sent() {
    let served = served_with("{{ messages[-1].content }}:{{ opening }}");
    let weighed = CALL.replace("add", "refund");
    for (rest, reasoning, content, calls) in [
        ("1 < 2\n</think>\n\nYes. ".to_owned(), "1 < 2".to_owned(), json!("Yes. "), 0),
        (format!("{weighed}</think>\nSure.\n{CALL}"), weighed.clone(), json!("Sure."), 1),
        (format!("So.</think>{CALL}\n{CALL}"), "So.".to_owned(), Value::Null, 2),
        (format!("Perhaps {CALL}"), format!("Perhaps {CALL}"), json!(""), 0),
    ] {
        for (opening, reply) in [("", format!("<think>\n{rest}")), ("<think>\n", rest.clone())] {
            let mut request = json!({"tools": tools(), "chat_template_kwargs": {"opening": opening}});
            let whole: Value = serde_json::from_str(&served.chat(request.clone(), &reply).1).unwrap();
            let message = &whole["choices"][0]["message"];
            assert_eq!((&message["reasoning_content"], &message["content"]), (&json!(reasoning), &content));
            let made = message["tool_calls"].as_array().cloned().unwrap_or_default();
            assert!(made.len() == calls && made.iter().all(|call| call["function"]["name"] == "add"));

            request["stream"] = true.into();
            let chunks = chunks(&served.chat(request, &reply).1);
            let deltas =
                |field| chunks.iter().filter_map(move |chunk| chunk["choices"][0]["delta"].get(field));
            let text = |field| String::from_iter(deltas(field).filter_map(Value::as_str));
            assert_eq!(text("reasoning_content"), reasoning);
            assert_eq!(text("content"), content.as_str().unwrap_or_default());
            assert_eq!(deltas("tool_calls").count(), calls);
        }
    }
    let request = json!({"tools": tools(), "separate_reasoning": false});
    let reply = format!("<think>{weighed}</think>Sure.{CALL}");
    let whole: Value = serde_json::from_str(&served.chat(request, &reply).1).unwrap();
    assert_eq!(whole["choices"][0]["message"]["content"], format!("<think>{weighed}</think>Sure."));
}

#[test]
fn tools_reach_the_model_through_its_template_or_else_as_text() {
    let call = json!({"id": "c", "type": "function", "function": {"name": "add", "arguments": "{\"a\":1}"}});
    let request = json!({"tools": tools(), "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Add."}]},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]});
    let prompt = Served::new(Script::new(), None).chat(request.clone(), "2").0;
    for part in ["\"parameters\": {}", CALL, "user\n<tool_response>\n2\n"] {
        assert!(prompt.contains(part), "{prompt}");
    }

    let template = "{{ tools[0].function.name }}|{{ messages[1].tool_calls[0].function.arguments.a }}|{{ messages[2].role }}";
    assert_eq!(served_with(template).chat(request, "2").0, "add|1|tool");
}

#[test]
fn arguments_in_xml_get_their_declared_types_and_go_back_to_the_template_as_a_map() {
    let served = served_with(
        "{% if tools %}{% for call in messages[-1].tool_calls %}{% for name, value in call.function.arguments | items %}\
         <parameter={{ name }}>{{ value | string }}{% endfor %}{% endfor %}{% endif %}:",
    );
    let properties =
        json!({"code": {"type": "string"}, "step": {"type": "number"}, "exact": {"type": "boolean"}});
    let tools = json!([{"function": {"name": "add", "parameters": {"properties": properties}}}]);
    let reply = "<tool_call>\n<function=add>\n<parameter=code>\n7\n</parameter>\n<parameter=step>\n1e-07\n</parameter>\n\
                 <parameter=exact>\nTrue\n</parameter>\n</function>\n</tool_call>";
    let whole: Value = serde_json::from_str(&served.chat(json!({"tools": tools}), reply).1).unwrap();
    let mut message = whole["choices"][0]["message"].clone();
    assert_eq!(message["tool_calls"][0]["function"]["arguments"], r#"{"code":"7","step":1e-7,"exact":true}"#);
    let chunks = chunks(&served.chat(json!({"tools": tools, "stream": true}), reply).1);
    assert_eq!(chunks[1]["choices"][0]["delta"], json!({"tool_calls": message["tool_calls"]}));

    let request = |message: &Value| json!({"tools": tools, "messages": [message]});
    assert_eq!(
        served.chat(request(&message), "").0,
        "<parameter=code>7<parameter=step>1e-07<parameter=exact>True:"
    );
    message["tool_calls"][0]["function"]["arguments"] = "".into();
    assert_eq!(served.chat(request(&message), "").0, ":");
    message["tool_calls"][0]["function"]["arguments"] = "{broken".into();
    let (status, body) = receive(served.send(CHAT, "", &request(&message).to_string()));
    assert!(status == 400 && body.contains("write them as a JSON object"), "{body}");
}

#[test]
fn a_bad_request_gets_an_error_in_openais_shape() {
    let locked = Served::new(Script::new(), Some("secret"));
    let open = Served::new(Script::new(), None);
    let with = |name: &str, value: Value| json!({"messages": hello(), name: value}).to_string();
    let picture = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]);
    let long = json!([{"role": "user", "content": "?".repeat(50_000)}]);
    for (served, route, headers, body, status, word) in [
        (&locked, CHAT, "", with("n", 1.into()), 401, "key"),
        (&locked, "GET /v1/models", "Authorization: Bearer secre\r\n", String::new(), 401, "key"),
        (&open, CHAT, "Origin: https://example.com\r\n", with("n", 1.into()), 401, "localhost"),
        (&open, CHAT, "Host: example.com:8000\r\n", with("n", 1.into()), 401, "localhost"),
        (&locked, "POST /v1/responses", KEY, String::new(), 404, "/v1/chat/completions"),
        (&locked, CHAT, KEY, "{\"messages\": ".into(), 400, "JSON"),
        (&locked, CHAT, KEY, "[".repeat(100_000), 400, "JSON"),
        (&locked, CHAT, KEY, " ".repeat((8 << 20) + 1), 413, "8 MB"),
        (&locked, CHAT, KEY, with("messages", json!([])), 400, "messages"),
        (&locked, CHAT, KEY, with("messages", json!([{"role": "user"}])), 400, "content"),
        (&locked, CHAT, KEY, with("messages", picture), 400, "`messages` holds an image"),
        (&locked, CHAT, KEY, with("messages", long), 400, "context_length_exceeded"),
        (&locked, CHAT, KEY, with("max_tokens", (-1).into()), 400, "max_tokens"),
        (&locked, CHAT, KEY, with("temperature", 7.into()), 400, "temperature"),
        (&locked, CHAT, KEY, with("n", 0.into()), 400, "`n`"),
        (&locked, CHAT, KEY, with("n", 129.into()), 400, "`n`"),
        (&locked, CHAT, KEY, with("top_logprobs", 2.into()), 400, "top_logprobs"),
        (&locked, CHAT, KEY, with("tool_choice", "required".into()), 400, "tool_choice"),
        (&locked, CHAT, KEY, with("stop", "".into()), 400, "stop"),
        (&locked, CHAT, KEY, with("chat_template_kwargs", 1.into()), 400, "chat_template_kwargs"),
        (&locked, CHAT, KEY, with("continue_final_message", true.into()), 400, "continue_final_message"),
    ] {
        let (found, body) = receive(served.send(route, headers, &body));
        let error = &serde_json::from_str::<Value>(&body).unwrap()["error"];
        assert!(found == status && body.contains(word), "{found} {body}");
        assert!(error["message"].is_string() && error["type"] == "invalid_request_error", "{body}");
    }
    assert_eq!(receive(open.send("GET /v1/models", "Host: localhost:8000\r\n", "")).0, 200);
    assert_eq!(receive(locked.send("GET /health", "", "")), (200, r#"{"status":"ok"}"#.to_owned()));
}

#[test]
fn a_client_that_disconnects_gives_up_its_call() {
    let served = Served::new(Script::new(), None);
    for is_streamed in [false, true] {
        let stream = served.send(CHAT, "", &json!({"messages": hello(), "stream": is_streamed}).to_string());
        let call = served.script.next_call();
        let start = Instant::now();
        assert!(!call.is_abandoned());
        drop(stream);
        while !call.is_abandoned() {
            assert!(start.elapsed() < Duration::from_secs(60), "the call is still wanted");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
