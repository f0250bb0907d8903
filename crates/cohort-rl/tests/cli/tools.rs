//! Training with `workflow.tools`, and what an agent may say beside its reward.

use serde_json::{Value, json};

use crate::dry_run::dry_run;
use crate::parrot::Parrot;
use crate::runs::{assert_close, mean, numbers, workspace};
use crate::support::Scratch;

const GOOD_CALL: &str = r#"<tool_call>{"name": "knock", "arguments": {}}</tool_call>"#;
const BAD_CALL: &str = r#"<tool_call>{"name": "ring", "arguments": {}}</tool_call>"#;
const USUAL: &str = "model=parrot rollout.group_size=8 workflow.max_turns=4 workflow.workers=2 steps=1";

const CODE: &str = r#"
import json, os, urllib.request

def knock() -> str:
    """Knocks."""
    return "Who is there?"

class Door:
    def reset(self, **row):
        self.knocks = 0
        return " Knock."

    def knock(self) -> int:
        """Knocks."""
        self.knocks += 1
        return self.knocks

    def get_reward(self):
        return self.knocks

def heard(prompts, completions, completion_ids, environments, **rest):
    for prompt, messages, ids, door in zip(prompts, completions, completion_ids, environments):
        assert [message["role"] for message in prompt] == ["user"]
        assert door.knocks == sum(message.get("name") == "knock" for message in messages)
        assert all("tool_calls" in message for message in messages[:-1:2]) and len(ids) >= 2 * len(messages)
    return [len(messages) for messages in completions]

def agent(task, base_url, api_key):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    text = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    return {"reward": len(text), "success": text == "Nobody.", "parts": {"rings": "ring" in text}}
"#;

fn house() -> Scratch {
    let scratch = workspace(3, 2);
    Parrot::saying(&[GOOD_CALL, BAD_CALL, "Nobody."]).write(&scratch, "parrot");
    scratch.write("code.py", CODE);
    scratch
}

#[test]
#[ignore = "needs Python"]
fn an_episode_with_tools_is_one_sample_and_its_rewards_see_all_of_it() {
    let scratch = house();
    let run = scratch.train("run", &format!("{USUAL} workflow.tools=code.py:Door reward=code.py:heard"));
    let mut answered = Vec::new();
    for group in run.groups_of(1) {
        let episodes = Vec::from_iter(group.chunk_by(|a, b| a["sample"] == b["sample"]));
        let rewards = numbers(episodes.iter().map(|turns| turns[0]), "reward");
        let centre = mean(&rewards);
        let deviation = (rewards.iter().map(|reward| (reward - centre).powi(2)).sum::<f64>() / 7.0).sqrt();
        for (turns, reward) in episodes.iter().zip(&rewards) {
            let calls = &turns[..turns.len() - 1];
            let knocks = calls.iter().filter(|turn| turn["text"] == GOOD_CALL).count() as f64;
            let messages = (2 * turns.len() - 1) as f64;
            assert_eq!(turns[0]["rewards"], json!({"heard": messages, "Door": knocks}));
            assert_eq!(*reward, messages + knocks);
            let advantage = (reward - centre) / (deviation + 1e-4);
            assert_close(&numbers(turns.iter().copied(), "advantage"), &vec![advantage; turns.len()]);
            answered.extend(calls.iter().map(|turn| f64::from(turn["text"] == BAD_CALL)));
        }
    }
    assert_close(&run.metric("tool_calls"), &[answered.len() as f64 / 24.0]);
    assert_close(&run.metric("tool_failure_share"), &[mean(&answered)]);
    assert_eq!(run.metric("completion_tokens"), [2.0 * run.rollouts.len() as f64]);
    assert!(run.metric("grad_norm")[0] > 0.0 && run.metric("logprob_gap") == [0.0]);
    assert!(str::from_utf8(&scratch.read("run/model/chat_template.jinja")).unwrap().contains("tools"));
    scratch.run(&["train", "--resume", "run", "steps=2"]).ok();
}

#[test]
#[ignore = "needs Python"]
fn tools_are_previewed_and_evaluated_and_need_a_reward() {
    let scratch = house();
    let settings = format!("{USUAL} workflow.tools=[code.py:knock]");
    let shown = scratch.try_train("run", &format!("{settings} --preview")).ok().stdout;
    assert!(shown.contains(r#""description": "Knocks.""#) && shown.contains("turn 2"), "{shown}");
    scratch.try_train("run", &format!("{settings} reward=null")).refused(&["nothing judges", "get_reward"]);

    let words =
        ["eval", "model=parrot", "workflow.tools=code.py:Door", "eval.limit=4", "eval.samples=4", "--json"];
    let report = &scratch.run(&words).ok().lines()[0];
    assert!(report["turns"].as_f64() > Some(1.0) && report["reward"].as_f64() > Some(0.0), "{report}");
}

#[test]
fn the_settings_of_tools_are_checked_and_trls_limits_are_translated() {
    let scratch = Scratch::new();
    for (settings, words) in [
        ("workflow.tools=code.py", "file.py:function"),
        ("workflow.tools=a.py:f,b.py:g", "in brackets"),
        ("workflow.tools=[]", "at least one"),
        ("workflow.tools=a.py:f workflow.env=doors", "two workflows"),
        ("workflow.max_tokens=9", "needs workflow.tools"),
    ] {
        scratch.try_dry_run(&format!("quickstart {settings}")).refused(&[words]);
    }
    let unit = |settings| {
        dry_run(&format!("quickstart workflow.tools=a.py:f {settings}")).settings["algorithm"]["unit"].clone()
    };
    assert_eq!(["", "algorithm=step_grpo", "algorithm=mc_grpo"].map(unit), ["episode", "row", "row"]);

    let limits = |options: &str| -> Value {
        let line = format!("--model_name_or_path m --dataset_name a/b workflow.tools=a.py:f {options}");
        let settings = dry_run(&line).settings;
        json!([
            settings["rollout"]["max_tokens"],
            settings["workflow"]["max_tokens"],
            settings["workflow"]["max_turns"]
        ])
    };
    assert_eq!(limits(""), json!([512, 512, 100_000]));
    assert_eq!(limits("--max_completion_length 64 --max_tool_calling_iterations 2"), json!([64, 64, 3]));
}

#[test]
#[ignore = "needs Python"]
fn an_agents_success_is_its_accuracy_and_its_parts_are_logged() {
    let scratch = house();
    let settings = format!("{USUAL} workflow.agent=code.py:agent reward=null data.test=test.jsonl");
    let run = scratch.train("run", &settings);
    let share =
        |text: &str| mean(&Vec::from_iter(run.rollouts.iter().map(|row| f64::from(row["text"] == text))));
    assert!(share("Nobody.") > 0.0 && share(BAD_CALL) > 0.0);
    assert_close(&run.metric("accuracy"), &[share("Nobody.")]);
    assert_close(&numbers([&run.steps[0]["rewards"]], "rings"), &[share(BAD_CALL)]);
    assert!(run.rollouts.iter().all(|row| row["reward"] == row["text"].as_str().unwrap().len() as f64));
    assert!(run.evaluations[0]["eval_accuracy"].is_number());
}
