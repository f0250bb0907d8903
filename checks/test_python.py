"""`import cohort`."""

import asyncio
import inspect
import json
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from pathlib import Path

import datasets
import driver
import numpy
import pandas
import pytest

import cohort

MODEL = str(driver.TINY_MODELS / "qwen2")
ROWS = [{"prompt": f"What is {n} + {n}?", "answer": str(2 * n), "level": n} for n in range(8)]
SMALL = {
    "model": MODEL,
    "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 6},
    "optimizer": {"lr": 1e-3},
    "precision": "f32",
    "steps": 3,
}


def by_length(completions, level, **_):
    return [len(c) % 5 + n for c, n in zip(completions, level, strict=True)]


def train(**settings):
    return cohort.train(**{**SMALL, "data": ROWS, "reward": by_length, **settings})


def weights(run):
    return (run.model / "model.safetensors").read_bytes()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def by_command_line(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (folder / "reward.py").write_text(inspect.getsource(by_length))
    run = driver.train(
        folder,
        *f"model={MODEL} data.train={folder}/rows.jsonl reward={folder}/reward.py:by_length steps=3".split(),
        *[
            "rollout.prompts=2",
            "rollout.group_size=4",
            "rollout.max_tokens=6",
            "optimizer.lr=1e-3",
            "precision=f32",
        ],
    )
    return cohort.Run(run.folder)


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        iter(ROWS),
        {"train": {name: [row[name] for row in ROWS] for name in ROWS[0]}},
        pandas.DataFrame(ROWS),
        pandas.DataFrame(ROWS).set_index("level"),
        datasets.Dataset.from_list(ROWS).with_format("numpy"),
        datasets.Dataset.from_list(ROWS).with_format("pandas"),
        datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
        datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
        datasets.Dataset.from_list(ROWS).data.table,
    ],
    ids=lambda data: type(data).__name__,
)
def test_data_in_memory_and_a_callable_train_the_weights_that_files_do(data, by_command_line):
    run = train(data=data)
    assert weights(run) == weights(by_command_line)
    assert run.rollouts == by_command_line.rollouts
    assert [line["step"] for line in run.metrics] == [1, 2, 3]


def test_a_run_evaluates_with_its_closures_and_generates():
    threads = set()

    def on_main_thread(completions):
        threads.add(threading.current_thread())
        return [0.5] * len(completions)

    async def awaited(completions, scale):
        await asyncio.sleep(0)
        return [scale] * len(completions)

    rewards = [on_main_thread, lambda completions: map(len, completions), lambda prompts: [1] * len(prompts)]
    rewards.append({"use": awaited, "weight": 2, "kwargs": {"scale": 3}})
    run = train(reward=rewards, data={"train": ROWS, "test": {"few": ROWS[:2], "more": ROWS[2:]}})
    assert threads == {threading.main_thread()}
    means = run.metrics[1]["rewards"]
    assert list(means) == ["on_main_thread", "lambda", "lambda_2", "awaited"]
    assert run.metrics[1]["reward"] == pytest.approx(7.5 + means["lambda"])

    report = run.evaluate()
    assert report["reward"] == run.metrics[-1]["eval_reward"]
    assert {name: figures["count"] for name, figures in report["sets"].items()} == {"few": 2, "more": 6}
    assert run.evaluate(ROWS[:3], reward=lambda completions: [4] * len(completions))["reward"] == 4
    assert run.evaluate() == report

    greedy = {"rollout": {"temperature": 0}}
    (line,) = driver.answers([{"prompt": "Hi"}], "generate", str(run.folder), "rollout.temperature=0")
    conversation = [{"role": "user", "content": "Hi"}]
    assert run.generate("Hi", **greedy) == run.generate(conversation, **greedy) == line["text"]
    assert run.generate(["Hi", conversation], **greedy) == [line["text"]] * 2


def test_an_environment_and_an_agent_may_be_closures():
    secrets = []

    class Game:
        def reset(self, task):
            secrets.append(random.random())
            return f"Guess {secrets[-1]}"

        def step(self, reply):
            return "", len(reply) % 3, True, {}

    random.seed(1)
    before = random.getstate()
    train(reward=None, data=None, workflow={"env": Game}, steps=1, eval={"limit": 1})
    assert random.getstate() == before
    assert sorted(map(secrets.count, set(secrets)))[-2:] == [4, 4], "a group starts from one state"

    import openai

    def agent(task, base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        reply = client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": task["prompt"]}]
        )
        return task["level"] + len(reply.choices[0].message.content) % 2

    environment = dict(os.environ)
    run = train(reward=None, workflow={"agent": agent}, steps=1)
    assert {line["reward"] - line["task"] for line in run.rollouts} == {0, 1}
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout": {"group_sze": 4}}, "rollout.group_size"),
        ({"optimizer": {"lr": float("nan")}}, "optimizer.lr"),
        ({"data": [{"prompt": "a", "picture": b"\x89PNG"}]}, "`picture` in row 0 of train is bytes"),
        ({"data": [{"prompt": "a"}, "b"]}, "row 1 of train is str"),
        ({"data": {"train": {"prompt": ["a", "b"], "level": [1]}}}, "lengths"),
        ({"data": []}, "no rows|empty"),
        ({"model": object()}, "model"),
        ({"reward": lambda completion: 1}, "call that `completions`"),
    ],
)
def test_bad_input_is_an_exception_that_names_the_cause(settings, message):
    with pytest.raises(cohort.Error, match=message):
        train(**settings)


def test_a_failing_reward_is_the_cause_of_the_error(capsys):
    def broken(completions):
        return [1 / 0]

    with pytest.raises(cohort.Error) as caught:
        train(reward=broken)
    cause = caught.value.__cause__
    assert isinstance(cause, ZeroDivisionError)
    assert traceback.extract_tb(cause.__traceback__)[-1].line == "return [1 / 0]"
    shown = capsys.readouterr().err
    assert "return [1 / 0]" in shown
    assert "cohort/_" not in shown


def test_text_reaches_the_trainer_as_it_is():
    text = "- a: \"b\" # \\n 😀\u2028\n'é'"
    seen = []

    def note(completions, extra, word):
        seen.append((extra[0], word))
        return range(len(completions))

    rows = [{"prompt": "a", "extra": {"text": text, "gap": numpy.nan, "array": numpy.arange(2)}}]
    run = train(data=rows, reward={"use": note, "kwargs": {"word": text}}, system_prompt=text, steps=1)
    assert seen == [({"text": text, "gap": None, "array": [0, 1]}, text)]
    assert text in run.rollouts[0]["context"]


def test_running_again_keeps_the_earlier_run(by_command_line):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    first = train(output="out")
    with pytest.raises(cohort.Error, match="stps"):
        train(output="out", stps=2)
    assert first.folder == Path("out").absolute()

    second = train(output="out", model=first.model, steps=1)
    assert first.folder == Path("out-earlier-1").absolute()
    assert weights(first) == weights(by_command_line) != weights(second)
    assert f"model: {first.model}" in (second.folder / "config.yaml").read_text()
    assert Path("out/notes.txt").read_text() == "mine"
    assert len(train(resume=first, steps=4).metrics) == 4


@pytest.fixture
def ctrl_c_heard():
    """A shell starts its background jobs with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c_heard")
def test_ctrl_c_in_a_reward_saves_and_the_run_goes_on_to_the_same_weights(by_command_line, capsys):
    def interrupted(completions, level, trainer_state):
        if trainer_state.global_step == 2:
            signal.raise_signal(signal.SIGINT)
        return by_length(completions, level)

    interrupted.__name__ = "by_length"
    with pytest.raises(KeyboardInterrupt):
        train(reward=interrupted, output="out")
    assert 'to go on: call cohort.train again, with resume="out"' in capsys.readouterr().err
    assert len(cohort.Run("out").metrics) == 2
    assert weights(train(resume="out")) == weights(by_command_line)


def test_the_trainer_saves_and_ends_when_its_caller_is_killed():
    script = f"""
        import os, cohort
        def reward(completions, trainer_state):
            if trainer_state.global_step == 1 and os.fork() != 0:
                os.kill(os.getpid(), 9)
            if trainer_state.global_step == 1:
                # This fork keeps the connections open, until the test closes its input.
                os._exit(len(os.read(0, 1)))
            return range(len(completions))
        cohort.train(**{SMALL}, data={ROWS}, reward=reward, output="out")
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], stdin=subprocess.PIPE) as caller:
        assert caller.wait() == -signal.SIGKILL
        deadline = time.monotonic() + 60
        while (is_locked := subprocess.call(["flock", "-n", "out", "true"])) and time.monotonic() < deadline:
            time.sleep(0.1)
    assert not is_locked
    assert Path("out/checkpoints/step-1").is_dir()
    assert Path("out/model").is_dir()


def test_importing_it_imports_nothing_beyond_the_standard_library():
    script = (
        "import sys; known = set(sys.modules); import cohort, cohort.trl; print(*set(sys.modules) - known)"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"cohort"}
