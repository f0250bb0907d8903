//! Training on episodes of several turns, and `cohort serve`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::dry_run::{dry_run, refused};
use crate::runs::{Run, assert_close, column, mean, numbers, workspace};
use crate::support::{Scratch, model};

pub const CHAIN: &str = "workflow.roles=[{name: draft, prompt: '{{ prompt }}'}, {name: final, prompt: '{{ prompt }}{{ draft }}'}]";
pub const DOORS: &str = "workflow.env=doors workflow.max_turns=3 data.train=builtin:seeds data.chat=true rollout.max_prompt_tokens=1024";

/// Episodes last until a reply has a capital letter, so their lengths and rewards differ by chance.
const CAPITALS: &str = r#"
import re

class Capitals:
    def reset(self, task):
        self.steps = 0
        return task["question"]

    def step(self, reply):
        self.steps += 1
        if self.steps == 1 and len(reply) % 7 == 0:
            raise KeyError("unlucky")
        won = bool(re.search("[A-M]", reply))
        return f"again {self.steps}", won / self.steps, won, {"success": won, "invalid": "e" in reply}

class Broken(Capitals):
    def step(self, reply):
        raise KeyError("always")
"#;

fn standardised(values: &[f64], against: &[f64]) -> Vec<f64> {
    let centre = mean(against);
    let variance =
        against.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / (against.len() - 1) as f64;
    values.iter().map(|value| (value - centre) / (variance.sqrt() + 1e-6)).collect()
}

fn capitals(scratch: &Scratch, name: &str, settings: &str) -> Run {
    scratch.write("game.py", CAPITALS);
    let usual = "workflow.env=game.py:Capitals workflow.max_turns=4 workflow.workers=3 reward=null data.chat=true \
                 rollout.group_size=8 rollout.max_prompt_tokens=512";
    scratch.train(name, &format!("{usual} {settings}"))
}

#[test]
#[ignore = "needs Python"]
fn naive_grpo_counts_each_episode_once_and_step_grpo_each_turn() {
    let scratch = workspace(6, 0);
    let naive = capitals(&scratch, "naive", "algorithm.adv_estimator=naive_grpo");
    let by_step = capitals(&scratch, "step", "algorithm=step_grpo");
    for (by_episode, by_turn) in naive.groups_of(1).into_iter().zip(by_step.groups_of(1)) {
        let rewards = numbers(by_episode.iter().copied(), "reward");
        let of_episodes = numbers(by_episode.iter().copied().filter(|row| row["turn"] == 0), "reward");
        assert_close(&numbers(by_episode, "advantage"), &standardised(&rewards, &of_episodes));
        assert_close(&numbers(by_turn, "advantage"), &standardised(&rewards, &rewards));
    }
    assert_ne!(column(naive.rollouts_of(1), "advantage"), column(by_step.rollouts_of(1), "advantage"));

    let first = &naive.steps[0];
    let starts = naive.rollouts_of(1).into_iter().filter(|row| row["turn"] == 0);
    let successes: Vec<f64> = starts.map(|row| f64::from(row["success"] == true)).collect();
    assert!(first["failed_episodes"].as_u64() > Some(0) && first["turns"].as_f64() > Some(1.0));
    assert_eq!(first["failed_episodes"], 24 - successes.len());
    assert_close(&naive.metric("accuracy")[..1], &[successes.iter().sum::<f64>() / 24.0]);
}

#[test]
#[ignore = "needs Python"]
fn step_rewards_and_invalid_actions_reach_the_algorithm_whatever_the_workers() {
    let scratch = workspace(6, 0);
    let gigpo = "algorithm=gigpo algorithm.invalid_penalty=0.3";
    let run = capitals(&scratch, "run", gigpo);
    let rows = run.rollouts_of(1);
    let row = |row: &&Value| {
        // The game's observation depends on the turn alone.
        json!({"prompt": row["task"], "episode": row["episode"], "state": row["turn"], "rewards": [row["reward"]],
               "step_reward": row["step_reward"], "invalid": row["invalid"], "mask": [1], "logp": [0], "sampler_logp": [0]})
    };
    let case = json!({"settings": {"preset": "gigpo", "invalid_penalty": 0.3}, "rows": Vec::from_iter(rows.iter().map(row))});
    let expected = scratch.pipe(&["loss"], case.to_string()).ok().lines().remove(0);
    assert_eq!(expected["advantages"], json!(column(rows.iter().copied(), "advantage")));
    assert!(
        rows.iter().any(|row| row["invalid"] == true) && rows.iter().any(|row| row["step_reward"] == 0.5)
    );
    assert_eq!(run.weights, capitals(&scratch, "alone", &format!("{gigpo} workflow.workers=1")).weights);
}

#[test]
#[ignore = "needs Python"]
fn a_broken_environment_is_refused_or_stops_the_run() {
    let scratch = workspace(6, 0);
    scratch.write("game.py", CAPITALS);
    scratch.try_train("a", "workflow.env=game.py:Capital").refused(&["no class `Capital`", "Capitals"]);
    scratch.try_train("b", "workflow.env=absent.py:Game").refused(&["absent.py"]);
    scratch
        .try_train("c", "workflow.env=game.py:Broken workflow.workers=2")
        .exits(1, &["12 of the last 12", "KeyError: 'always'"]);
}

#[test]
fn each_turn_is_trained_on_the_context_it_was_sampled_from() {
    let scratch = workspace(0, 0);
    for file in std::fs::read_dir(model("qwen3")).unwrap().map(Result::unwrap) {
        scratch
            .write(&format!("rewriter/{}", file.file_name().display()), std::fs::read(file.path()).unwrap());
    }
    // Like Qwen3's, it shows earlier replies differently from how they were written.
    let template = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content[-2:] if m.role == 'assistant' else m.content }}\
                    <|end_of_turn|>{% endfor %}<|turn|>assistant\n<think>";
    scratch.write("rewriter/chat_template.jinja", template);
    let run = scratch.train("run", &format!("{DOORS} model=./rewriter algorithm=naive_grpo"));
    assert_eq!((run.metric("logprob_gap"), run.metric("turns")), (vec![0.0; 2], vec![3.0; 2]));
    assert!(run.metric("grad_norm").iter().all(|&norm| norm > 0.0));
    let rows = run.rollouts_of(1);
    assert!(
        !rows[1]["prompt_ids"].as_array().unwrap().starts_with(rows[0]["prompt_ids"].as_array().unwrap())
    );
    assert_eq!(scratch.logprobs("./rewriter", "", &rows), column(rows, "logprobs"));
}

#[test]
fn a_run_whose_episodes_overrun_their_prompts_stops() {
    let scratch = workspace(0, 0);
    let settings = format!("{DOORS} rollout.max_prompt_tokens=250 workflow.max_turns=9");
    scratch.try_train("run", &settings).exits(1, &["most episodes fail", "rollout.max_prompt_tokens"]);
}

#[test]
fn a_chain_shares_its_last_reward_and_is_measured_by_role() {
    let scratch = workspace(6, 4);
    scratch.try_train_with("run", "algorithm=dr_mas data.test=test.jsonl", &[CHAIN]).ok();
    let run = scratch.finished("run");
    for group in run.groups_of(1) {
        assert_eq!(column(group.iter().copied(), "role"), ["draft", "final"].repeat(4));
        let finals = numbers(group.iter().copied().skip(1).step_by(2), "reward");
        let of_rows: Vec<f64> = finals.iter().flat_map(|&reward| [reward; 2]).collect();
        assert_close(&numbers(group, "advantage"), &standardised(&of_rows, &finals));
    }
    let roles = &run.steps[0]["roles"];
    assert_eq!((&roles["draft"]["rows"], &roles["final"]["reward"]), (&json!(12), &run.steps[0]["reward"]));
    assert_eq!(run.evaluations[0]["eval_turns"], 2.0);

    scratch.run(&["train", "run/config.yaml", "output=again"]).ok();
    assert_eq!(scratch.finished("again").weights, run.weights);
    scratch.run(&["train", "run/config.yaml", "output=single", "workflow=single"]).ok();
    assert_eq!(scratch.finished("single").metric("turns"), [1.0; 2]);
    let preview = scratch.run(&["train", "run/config.yaml", "output=none", "--preview"]).ok().stdout;
    assert!(
        preview.matches("Prompt (").count() == 2 && preview.contains("Sample 4, turn 2, final"),
        "{preview}"
    );
}

#[test]
fn a_chain_of_one_role_trains_as_one_agent_does() {
    let scratch = workspace(6, 0);
    let single = scratch.train("single", "algorithm=marti");
    let role = "workflow.roles=[{name: only, prompt: '{{ prompt }}'}]";
    scratch.try_train_with("chain", "algorithm=marti", &[role]).ok();
    assert!(single.metric("grad_norm").iter().any(|&norm| norm > 0.0));
    assert_eq!(scratch.finished("chain").weights, single.weights);
}

#[test]
fn a_later_workflow_replaces_an_earlier_one() {
    dry_run("marti_gsm8k workflow=single").has("workflow=single reward=[math]");
    dry_run("marti_gsm8k workflow.agent=a.py:run").has("workflow.roles=null workflow.agent=a.py:run");
    dry_run("model=m workflow.env=g.py:G")
        .has("data.train=builtin:seeds data.test=builtin:seeds workflow.history=all");
    dry_run("model=m workflow.env=g.py:G data.test=null").has("data.train=builtin:seeds data.test=null");
    dry_run("alfworld algorithm.adv_estimator=gigpo")
        .has("algorithm.preset=gigpo algorithm.invalid_penalty=0.1 reward=[]");
    dry_run("quickstart workflow.agent=a.py:run").has("algorithm.group_by=prompt_role");
    dry_run("quickstart workflow.agent=a.py:run algorithm.group_by=prompt").has("algorithm.group_by=prompt");
    refused("quickstart workflow.agent=a.py", &["a.py:run"]);
    refused("quickstart workflow.env=doors workflow.agent=a.py:run", &["two workflows"]);
    refused("quickstart workflow=alfworld", &["workflow.env=alfworld"]);
    refused("quickstart workflow.env=alfword", &["did you mean `alfworld`"]);
    refused("agent_quickstart workflow.history=some", &["whole number, or all"]);
}

#[test]
fn serve_answers_as_generate_does_and_guards_other_addresses() {
    let scratch = Scratch::new();
    let model = format!("model={}", model("llama"));
    scratch.run(&["serve", &model, "--host", "0.0.0.0"]).refused(&["--api-key"]);
    let mut server =
        scratch.command(&["serve", &model, "--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address =
        log.find_map(|line| Some(line.split_once("http://")?.1.split_once('/')?.0.to_owned())).unwrap();

    let request = json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 9})
        .to_string();
    let mut stream = TcpStream::connect(&address).unwrap();
    let mut response = String::new();
    write!(
        stream,
        "POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {}\r\n\r\n{request}",
        request.len()
    )
    .unwrap();
    stream.read_to_string(&mut response).unwrap();
    let busy = scratch.run(&["serve", &model, "--port", address.rsplit(':').next().unwrap()]);
    server.kill().and_then(|()| server.wait()).unwrap();

    busy.refused(&["cannot listen"]);
    let served: Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
    let generated = scratch
        .pipe(&["generate", &model, "rollout.temperature=0", "rollout.max_tokens=9"], r#"{"prompt": "Hi"}"#);
    let generated = generated.ok().lines().remove(0);
    assert_eq!(served["choices"][0]["message"]["content"], generated["text"]);
    assert_eq!(served["usage"]["prompt_tokens"], generated["prompt_ids"].as_array().unwrap().len());
}
