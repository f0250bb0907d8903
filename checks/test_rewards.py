"""The example rewards that rely on other people's code."""

import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from driver import ROOT, TINY_MODELS, parse_lines, train

SHORT_RUN = [f"model={TINY_MODELS / 'qwen2'}", "steps=1", "rollout.prompts=4", "rollout.group_size=4"]


class MockJudge(BaseHTTPRequestHandler):
    """Grades a reply by its length. It turns the first requests away, once all 16 of a step are open."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.models.append(request["model"])
            number = len(self.server.models)
        if number <= 16:
            self.server.all_open.wait(timeout=20)
        reply = request["messages"][-1]["content"].partition("\n\nReply: ")[2]
        content = "Hard to say." if number == 4 else f"Grade: 0 would be harsh. Grade: {len(reply) % 11}"
        body = json.dumps({"choices": [{"message": {"role": "assistant", "content": content}}]}).encode()
        self.send_response(429 if number <= 3 else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockJudge)
        self.lock = threading.Lock()
        self.all_open = threading.Barrier(16)
        self.models = []


@pytest.fixture
def judge(monkeypatch):
    with MockServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_judge_grades_a_whole_step_at_once_and_is_asked_again_where_it_failed(judge, tmp_path):
    run = train(tmp_path, str(ROOT / "examples/judge/recipe.yaml"), *SHORT_RUN)
    rollouts = run.rollouts(1)
    assert [row["reward"] for row in rollouts] == [len(row["text"]) % 11 / 10 for row in rollouts]
    assert not judge.all_open.broken
    assert judge.models == ["gpt-4o-mini"] * (16 + 4)
    assert run.steps()[0]["grad_norm"] > 0


def test_reasoning_gym_makes_the_tasks_and_checks_the_replies(tmp_path):
    example = shutil.copytree(ROOT / "examples/reasoning-gym", tmp_path / "example")
    subprocess.run([sys.executable, example / "gym_task.py"], check=True)
    tasks = parse_lines((example / "tasks.jsonl").read_text())
    # A tiny model solves nothing, so this wrapper answers for it: rightly on the even samples.
    (example / "helped.py").write_text(
        "import gym_task\n"
        "def score(completions, answer, **given):\n"
        "    replies = [gold if k % 2 == 0 else '?' for k, gold in enumerate(answer)]\n"
        "    return gym_task.score(replies, answer, **given)\n"
    )
    rewards = f"reward=['{example}/gym_task.py:score', {{use: '{example}/helped.py:score', name: helped}}]"
    run = train(
        tmp_path, str(example / "recipe.yaml"), *SHORT_RUN, "rollout.prompts=8", "eval.limit=2", rewards
    )
    rollouts = run.rollouts(1)
    generators = {tasks[row["task"]]["metadata"]["source_dataset"] for row in rollouts}
    assert generators == {"chain_sum", "spell_backward"}
    for row in rollouts:
        assert tasks[row["task"]]["question"] in row["context"]
        assert 0 <= row["rewards"]["score"] < 1
        assert (row["rewards"]["helped"] == 1) == (row["sample"] % 2 == 0)
