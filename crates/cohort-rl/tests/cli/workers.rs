//! How many episodes are played at once, and in how many processes.

use std::collections::BTreeSet;

use crate::runs::{column, workspace};
use crate::support::{Output, Scratch};

/// No episode of `Meeting` gets past its first step until 40 have come there. Each leaves its process's id.
const GAMES: &str = r#"
import asyncio, json, os, random, time, urllib.request, uuid

def arrive():
    os.makedirs("here", exist_ok=True)
    open(f"here/{os.getpid()}-{uuid.uuid4()}", "w").close()

def are_all_here():
    return len(os.listdir("here")) >= 40

class Meeting:
    def reset(self, task):
        return f"{task['question']} {random.random()}"

    def step(self, reply):
        arrive()
        while not are_all_here():
            time.sleep(0.05)
        return "", len(reply), True, {"success": False}

class AsyncMeeting(Meeting):
    async def step(self, reply):
        arrive()
        while not are_all_here():
            await asyncio.sleep(0.05)
        return "", len(reply), True, {"success": False}

class Sleepy(Meeting):
    def step(self, reply):
        time.sleep(1.5)
        return "", len(reply), True, {"success": False}

class SlowStart(Meeting):
    def reset(self, task):
        time.sleep(1)
        return task["question"]

class Fatal(Meeting):
    def step(self, reply):
        if not os.path.exists("crashed"):
            os.mkdir("crashed")
            os._exit(3)
        return "", len(reply), True, {"success": False}

class Desk:
    def reset(self, **_):
        pass

    def get_reward(self):
        return Meeting().step("")[1]

def agent(task, base_url, api_key):
    assert "OPENAI_API_KEY" not in os.environ
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": task["question"]}]}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)).read()
    return Meeting().step("")[1]
"#;

/// One step of 40 episodes.
fn play(settings: &str) -> (Scratch, Output) {
    let scratch = workspace(10, 0);
    scratch.write("games.py", GAMES);
    let usual = "reward=null data.chat=true rollout.prompts=10 rollout.max_prompt_tokens=900 steps=1";
    let output = scratch.try_train("run", &format!("{usual} {settings}"));
    (scratch, output)
}

fn processes(scratch: &Scratch) -> usize {
    let names = scratch.path("here").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    BTreeSet::from_iter(names.map(|name| name.to_string_lossy().split('-').next().map(str::to_owned))).len()
}

#[test]
#[ignore = "needs Python"]
fn sharing_processes_changes_no_episode() {
    let (alone, output) = play("workflow.env=games.py:Meeting workflow.workers=40");
    output.ok();
    assert_eq!(processes(&alone), 40);
    for class in ["Meeting", "AsyncMeeting"] {
        let (shared, output) =
            play(&format!("workflow.env=games.py:{class} workflow.episodes_per_worker=10"));
        output.ok();
        assert_eq!(processes(&shared), 4);
        assert_eq!(shared.finished("run").rollouts, alone.finished("run").rollouts);
    }
}

#[test]
#[ignore = "needs Python"]
fn agents_and_tools_share_processes_too() {
    for workflow in ["workflow.agent=games.py:agent", "workflow.tools=games.py:Desk"] {
        let (scratch, output) = play(&format!("{workflow} workflow.episodes_per_worker=20"));
        output.ok();
        assert_eq!(processes(&scratch), 2, "{workflow}");
        assert_eq!(column(&scratch.finished("run").steps, "episodes"), [40]);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_crash_costs_the_episodes_of_one_process_and_the_next_get_a_new_one() {
    let (scratch, output) =
        play("workflow.env=games.py:Fatal workflow.workers=1 workflow.episodes_per_worker=4");
    output.exits(0, &["the process that it shares with others ended"]);
    let failed = scratch.finished("run").metric("failed_episodes")[0];
    assert!((1.0..=4.0).contains(&failed), "{failed}");
}

#[test]
#[ignore = "needs Python"]
fn slow_resets_in_one_process_do_not_wait_for_each_other() {
    let (scratch, output) =
        play("workflow.env=games.py:SlowStart workflow.episodes_per_worker=40 workflow.timeout=30");
    output.ok();
    assert_eq!(scratch.finished("run").metric("failed_episodes"), [0.0]);
}

#[test]
#[ignore = "needs Python"]
fn a_starved_sampler_is_reported() {
    let (_scratch, output) = play("workflow.env=games.py:Sleepy workflow.workers=5");
    output.exits(0, &["the sampler is starved", "only 5 are played", "workflow.workers"]);
}

#[test]
#[ignore = "needs Python"]
fn by_default_there_is_a_worker_for_each_episode_of_a_step() {
    let scratch = workspace(10, 0);
    scratch.write("games.py", GAMES.replace(">= 40", ">= 20"));
    let settings = "workflow.env=games.py:Meeting reward=null data.chat=true rollout.max_prompt_tokens=900 rollout.prompts=5 steps=1";
    assert_eq!(scratch.train("run", settings).metric("episodes"), [20.0]);
    assert_eq!(processes(&scratch), 20);
}

#[test]
fn a_command_cannot_share_a_process() {
    let (_scratch, output) = play("workflow.agent=./agent workflow.episodes_per_worker=2");
    output.refused(&["workflow.episodes_per_worker must be 1", "workflow.workers"]);
}
