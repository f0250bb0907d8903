"""Environments, chains and agents, with a real model, real data and OpenAI's own clients."""

import contextlib
import itertools
import json
import math
import re
import subprocess
import sys
from urllib.request import urlopen

import openai
import peer
import pytest
import torch
from driver import BINARY, DENSE_REWARD, ROOT, TINY_MODELS, train
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

PAGE = (ROOT / "docs/agents.md").read_text()
EXAMPLES = ROOT / "examples"
SHORT = ["steps=1", "rollout.prompts=2", "rollout.group_size=4", "eval.limit=2"]

CHAIN_AGENT = """
import openai

finished = []

def run(task, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    for key in ["wrong", *finished[-1:]]:
        try:
            client.with_options(api_key=key).models.list()
            raise AssertionError(f"the key {key} was let in")
        except openai.AuthenticationError:
            pass
    finished.append(api_key)

    messages = [{"role": "user", "content": task["prompt"]}]
    stream = client.chat.completions.create(
        model="m", messages=messages, stream=True, metadata={"role": "writer"}
    )
    draft = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    if len(draft) % 11 == 0:
        raise ValueError("this draft will not do")
    messages += [{"role": "assistant", "content": draft}, {"role": "user", "content": "Sure?"}]
    reply = openai.OpenAI(default_headers={"X-Cohort-Role": "critic"}).chat.completions.create(
        model="m", messages=messages, stop=["e"], temperature=0.2
    )
    return {"writer": len(draft), "critic": reply.usage.completion_tokens}
"""

COMMAND_AGENT = """
import json, sys, time, openai

task = json.load(sys.stdin)
print("[42]", json.dumps({"event": "start", "reward": 0}), sep="\\n")
messages = [{"role": "user", "content": task["prompt"]}]
reply = openai.OpenAI().chat.completions.create(model="m", messages=messages)
if task["prompt"] == "hang":
    time.sleep(1000)
print(json.dumps({"reward": len(reply.choices[0].message.content)}))
"""


def assert_learnt_from_what_was_sampled(run):
    assert all(0 < step["grad_norm"] < math.inf and step["logprob_gap"] == 0 for step in run.steps())


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_agent_quickstart_learns(seed, smollm2, tmp_path):
    run = train(tmp_path, "agent_quickstart", f"seed={seed}")
    before, *_, after = run.accuracies()
    turns = [step["turns"] for step in run.steps()]
    print(f"success from {before:.1%} to {after:.1%}, with {min(turns):.2f} turns an episode or more")
    assert after - before >= 0.3
    assert min(turns) > 1.5


@pytest.mark.parametrize(
    "name",
    [
        "guess/game.py",
        "guess/recipe.yaml",
        "review/recipe.yaml",
        "tools/calculate.py",
        "tools/recipe.yaml",
        "openenv/digits_client.py",
    ],
)
def test_the_manual_quotes_the_examples(name):
    assert (EXAMPLES / name).read_text() in PAGE


@pytest.mark.parametrize("example", ["guess", "review"])
def test_example_trains(example, smollm2, tmp_path):
    run = train(tmp_path, str(EXAMPLES / example / "recipe.yaml"), *SHORT, f"reward={DENSE_REWARD}")
    assert_learnt_from_what_was_sampled(run)
    assert run.steps()[0]["turns"] > 1


def test_an_agents_sdk_agent_uses_its_tool_and_trains(smollm2, tmp_path):
    run = train(tmp_path, str(EXAMPLES / "calculator/recipe.yaml"), *SHORT, "workflow.workers=4")
    assert_learnt_from_what_was_sampled(run)
    rows = run.rollouts(1)
    calls = [(a, b) for a, b in itertools.pairwise(rows) if b["turn"] == 1]
    print(f"{len(calls)} of {run.steps()[0]['episodes']} episodes used the tool")
    assert calls
    assert all("<tool_call>" in call["text"] for call, _ in calls)
    assert run.steps()[0]["failed_episodes"] == 0


def test_a_chain_on_the_openai_client_trains_each_role_on_its_sampled_ids(smollm2, tmp_path):
    (tmp_path / "agent.py").write_text(CHAIN_AGENT)
    settings = [
        f"workflow.agent={tmp_path}/agent.py:run",
        "workflow.workers=2",
        "algorithm=dr_mas",
        "reward=null",
    ]
    run = train(tmp_path, "quickstart", *settings, *SHORT, "rollout.prompts=4", "data.test=null")
    assert_learnt_from_what_was_sampled(run)
    rows = run.rollouts(1)
    assert len(rows) == 2 * (16 - run.steps()[0]["failed_episodes"])
    for writer, critic in zip(rows[::2], rows[1::2], strict=True):
        sampled = writer["prompt_ids"] + writer["completion_ids"]
        assert critic["prompt_ids"][: len(sampled)] == sampled
        assert (writer["role"], writer["reward"]) == ("writer", len(writer["text"]))
        assert (critic["role"], critic["reward"]) == ("critic", len(critic["completion_ids"]))
        assert "e" not in critic["text"]
    for row in rows:
        peers = [other for other in rows if (other["task"], other["role"]) == (row["task"], row["role"])]
        rewards = torch.tensor([other["reward"] for other in peers]).double()
        assert row["advantage"] == pytest.approx((row["reward"] - rewards.mean()) / (rewards.std() + 1e-6))


def test_a_command_is_an_agent_and_a_hang_costs_one_episode(tmp_path):
    (tmp_path / "agent.py").write_text(COMMAND_AGENT)
    (tmp_path / "tasks.csv").write_text("prompt\none\nhang\nthree\n")
    run = train(
        tmp_path,
        *[
            f"model={TINY_MODELS / 'llama'}",
            f"data.train={tmp_path}/tasks.csv",
            "rollout.max_tokens=12",
            "steps=1",
        ],
        *[
            f"workflow.agent={sys.executable} {tmp_path}/agent.py",
            "workflow.workers=2",
            "workflow.timeout=15",
        ],
        "rollout.group_size=2",
    )
    assert run.steps()[0]["failed_episodes"] == 2
    assert {row["task"] for row in run.rollouts(1)} == {0, 2}
    assert all(row["reward"] == len(row["text"]) for row in run.rollouts(1))


@contextlib.contextmanager
def serving(*settings):
    command = [BINARY, "serve", *settings, "--port=0", "--api-key=secret"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
        finally:
            server.terminate()


def test_serve_answers_the_openai_client(smollm2):
    with serving(f"model={smollm2}") as url:
        client = openai.OpenAI(base_url=url, api_key="secret")
        question = {"role": "user", "content": "What is the capital of France?"}
        request = {"model": client.models.list().data[0].id, "messages": [question], "max_tokens": 12}
        whole = client.chat.completions.create(**request, temperature=0)
        with client.chat.completions.stream(**request, temperature=0) as stream:
            streamed = "".join(event.delta for event in stream if event.type == "content.delta")
        seeded = [client.chat.completions.create(**request, temperature=2, seed=s) for s in (1, 1, 2)]
        with pytest.raises(openai.BadRequestError, match="response_format"):
            client.chat.completions.create(**request, response_format={"type": "json_object"})
    assert "Paris" in streamed
    assert whole.choices[0].message.content == streamed
    assert seeded[0].choices == seeded[1].choices != seeded[2].choices


def test_serve_gives_several_choices_with_the_log_probabilities_of_transformers():
    folder = TINY_MODELS / "llama"
    messages = [{"role": "user", "content": "Hello"}]
    request = {"model": "m", "messages": messages, "max_tokens": 12, "seed": 1, "n": 3, "logprobs": True}
    with serving(f"model={folder}", "precision=f32") as url:
        assert urlopen(url.replace("/v1", "/health")).status == 200
        client = openai.OpenAI(base_url=url, api_key="secret")
        whole = client.chat.completions.create(**request)
        stream = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            stream.handle_chunk(chunk)
    assert len({choice.message.content for choice in whole.choices}) == 3

    tokenizer = AutoTokenizer.from_pretrained(folder)
    characters = bytes_to_unicode()
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for choice, streamed in zip(whole.choices, stream.current_completion_snapshot.choices, strict=True):
        tokens = choice.logprobs.content
        assert streamed.logprobs.content == tokens
        ids = tokenizer.convert_tokens_to_ids(["".join(map(characters.get, token.bytes)) for token in tokens])
        expected, _ = peer.score(peer.load(folder), {"prompt_ids": prompt_ids, "completion_ids": ids})
        assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "data"),
    [
        pytest.param("alfworld", "alfworld/json_2.1.1/valid_train", marks=pytest.mark.long),
        ("marti_gsm8k", "gsm8k/train.jsonl"),
        pytest.param("marti_math500", "math/math500.jsonl", marks=pytest.mark.long),
        pytest.param("marti_amc12", "amc12/amc12_full_sample.jsonl", marks=pytest.mark.long),
    ],
)
def test_pytorch_finds_the_gradient_of_a_step(recipe, data, smollm2, shared_data, tmp_path):
    """As in test_replay.py, clipping makes AdamW's step proportional to the gradient."""
    clip = 4e-9
    run = train(
        tmp_path,
        *[recipe, f"model={smollm2}", f"data.train={shared_data / data}", "data.test=null", "precision=f32"],
        *["steps=1", "rollout.prompts=1", "rollout.group_size=3", "rollout.max_tokens=12"],
        *["workflow.max_turns=2", "workflow.workers=2", f"reward={json.dumps([DENSE_REWARD])}"],
        *[
            "optimizer.lr=1",
            "optimizer.warmup=0",
            "optimizer.weight_decay=0",
            f"optimizer.max_grad_norm={clip}",
        ],
    )
    model, rows = peer.load(smollm2), run.rollouts(1)
    entropy_coef = 0.001 if recipe == "alfworld" else 0
    tokens = sum(len(row["completion_ids"]) for row in rows)
    for row in rows:
        logp, entropy = peer.score(model, row)
        (-(row["advantage"] * logp + entropy_coef * entropy).sum() / tokens).backward()
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item()
    torch.optim.AdamW(model.parameters(), lr=1, weight_decay=0).step()
    expected = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    ours = torch.nn.utils.parameters_to_vector(peer.load(run.model).parameters()).detach()
    error = ((ours - expected).norm() / (expected - before).norm()).item()
    print(f"relative error {error:.1e} over {len(rows)} turns")
    assert any(row["advantage"] != 0 for row in rows)
    assert run.steps()[0]["grad_norm"] == pytest.approx(norm, rel=1e-3)
    assert error <= 1e-3
