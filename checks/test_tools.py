"""Tools are described as transformers describes them, and an episode with them goes as it does under TRL."""

import json
import re
import runpy
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from datasets import Dataset
from driver import ROOT, train
from parrot import write_parrot
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer

EXAMPLES = ROOT / "examples"
OPENENV_PYTHON = Path(f"{sys.prefix}-openenv/bin/python")
ONE_GROUP = ["steps=1", "rollout.prompts=1", "rollout.group_size=2"]

SIGNATURES = '''
from __future__ import annotations

import enum, functools
from typing import Any, Dict, List, Literal, Optional, Tuple, Union

class Unit(enum.Enum):
    METRE = "m"
    NONE = 0

class Page: ...

def nothing():
    """Takes nothing, in Köln."""

async def scalars(a: int, b: float, c: str = "", *, d: bool = False, e: Any = None) -> None:
    """A first line.

    And a second paragraph,
    of two lines.

    Args:
        a (int): One.
        b (`float`, *optional*):
            Starts on the next line,

            note: and has a colon further in.
        c: Goes on
        at the same depth. (choices: [" tea", "coffee"])
        e:Out of order.
        d: D.
        unknown: Is no argument.

    Returns:
        Nothing,
        at length.

    Raises:
        ValueError: Never.
    """

def containers(
    a: list, b: List[int], c: dict[str, list[float]], d: Dict, e: tuple[int, str], f: Tuple
) -> list[str]:
    """Holds.
    Args:
        a: A.
        b: B.
        c: C.
        d: D.
        e: E.
        f: F.
    Returns: on the same line.
    """

def unions(
    a: Optional[int], b: str | int | None, c: Union[list, tuple], d: list[int] | str, e: Optional[Unit] = None
) -> Page:
    """Chooses. Raises: nothing.

    Args:
        a: A.
        b: B. (Choices: [1, "two"])
        c: C (choices: [1]) in the middle.
        d: D.
        e: E.

    Returns:
        What JSON lacks.
    """

@functools.cache
def choices(a: Literal["x", "y"], b: Literal[1, "z", True, None], c: Unit, d: Literal[1] | int) -> int | None:
    """Picks.

    Args:
      a: A.
      b: B.
      c: C.
      d: D.
    Raises:
      KeyError: Often.
    """
'''

SHOP = '''
import json, pathlib

async def price(item: str) -> float:
    """Gives a price.

    Args:
        item: Its name.
    """
    return 1.5

class Shop:
    def reset(self, stock, **row):
        self.stock = stock
        return f" There are {stock}."

    def sell(self, count: int) -> dict:
        """Sells some.

        Args:
            count: How many.
        """
        if count > self.stock:
            raise ValueError(f"only {self.stock} are left")
        self.stock -= count
        return {"left": self.stock}

    def get_reward(self):
        return self.stock / 4

def witness(prompts, completions, completion_ids, environments, **rest):
    seen = [prompts[0], completions[0], completion_ids[0], environments[0].stock]
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
    return [1.0] * len(prompts)
'''


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def in_xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def test_a_schema_is_that_of_transformers_down_to_the_order_of_its_keys(tmp_path):
    file = tmp_path / "signatures.py"
    file.write_text(SIGNATURES)
    names = ["nothing", "scalars", "containers", "unions", "choices"]
    model = write_parrot(tmp_path / "model", "Done.", "{{ tools | tojson }}", "<|end|>")
    tools = json.dumps([f"{file}:{name}" for name in names])
    settings = [f"model={model}", "data.train=builtin:arithmetic", "reward=number", f"workflow.tools={tools}"]
    run = train(tmp_path, *settings, *ONE_GROUP)
    functions = {}
    exec(SIGNATURES, functions)
    expected = [get_json_schema(functions[name]) for name in names]
    assert run.rollouts(1)[0]["context"] == json.dumps(expected, ensure_ascii=False)


CALLS = "\n".join([tagged("sell", count="2"), tagged("steal"), tagged("price", item="tea")])
XML_CALLS = "\n".join([in_xml("sell", count=2), in_xml("steal"), in_xml("price", item="007")])


@pytest.mark.parametrize(
    ("name", "reply", "end", "limits"),
    [
        ("qwen2_5", f"Sure.\n{CALLS}", "<|im_end|>", {"max_completion_length": 400}),
        ("qwen3", f"<think>\nHm.\n</think>\n\n{CALLS}", "<|im_end|>", {"max_tool_calling_iterations": 2}),
        ("qwen3_5_think", f"Hm.\n</think>\n\n{XML_CALLS}", "<|im_end|>", {"max_tool_calling_iterations": 2}),
        (
            "llama3_1",
            '{"name": "sell", "parameters": {"count": 2}}',
            "<|eot_id|>",
            {"max_completion_length": 99},
        ),
    ],
    ids=["qwen2_5", "qwen3", "qwen3_5", "llama3_1"],
)
def test_the_rewards_see_what_they_see_under_trl(name, reply, end, limits, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model = write_parrot(tmp_path / "model", reply, template(name), end)
    code = tmp_path / "shop.py"
    code.write_text(SHOP)
    row = {"prompt": [{"role": "user", "content": "Sell."}], "stock": 3}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    options = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2} | limits

    tools = json.dumps([f"{code}:price", f"{code}:Shop"])
    settings = [f"data.train={tmp_path}/rows.jsonl", f"workflow.tools={tools}", f"reward={code}:witness"]
    flags = [f"--{key}={value}" for key, value in options.items()]
    run = train(tmp_path, f"--model_name_or_path={model}", *flags, *settings)
    ours = json.loads((tmp_path / "seen.json").read_text())

    shop = runpy.run_path(str(code))
    config = GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, logging_steps=1, **options)
    trainer = GRPOTrainer(
        str(model),
        shop["witness"],
        config,
        Dataset.from_list([row]),
        tools=[shop["price"]],
        environment_factory=shop["Shop"],
    )
    trainer.train()
    assert ours == json.loads((tmp_path / "seen.json").read_text())
    assert [message["role"] for message in ours[1]].count("assistant") > 1

    (step,) = run.steps()
    logged = trainer.state.log_history[0]
    assert step["reward"] == pytest.approx(logged["reward"])
    assert step["rewards"]["Shop"] == pytest.approx(logged["rewards/Shop/mean"])
    assert step["tool_calls"] == pytest.approx(logged["tools/call_frequency"])
    assert step["tool_failure_share"] == pytest.approx(logged["tools/failure_frequency"])
    offered = [shop["price"], shop["Shop"]().sell]
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(ours[0], tools=offered, add_generation_prompt=True)
    assert run.rollouts(1)[0]["prompt_ids"] == prompt["input_ids"]


def test_a_call_that_cannot_be_read_is_explained_in_the_templates_own_syntax(tmp_path):
    reply = in_xml("sell", count=2).replace("</parameter>", "")
    model = write_parrot(tmp_path / "model", reply, template("qwen3_5_nothink"), "<|im_end|>")
    (tmp_path / "shop.py").write_text(SHOP)
    settings = ["data.train=builtin:arithmetic", "reward=number", "workflow.max_turns=2", *ONE_GROUP]
    run = train(tmp_path, f"model={model}", f"workflow.tools={tmp_path}/shop.py:price", *settings)
    assert run.steps()[0]["tool_failure_share"] == 1
    assert "cannot be read. It must be <function=NAME>" in run.rollouts(1)[1]["context"]


@pytest.mark.skipif(not OPENENV_PYTHON.exists(), reason=f"needs OpenEnv in {OPENENV_PYTHON.parents[1]}")
def test_the_openenv_example_trains(tmp_path, monkeypatch):
    model = write_parrot(tmp_path / "model", "It is 9.", template("smollm2"), "<|im_end|>")
    command = [
        OPENENV_PYTHON,
        "-m",
        "uvicorn",
        f"--app-dir={EXAMPLES / 'openenv'}",
        "digits_server:app",
        "--port=0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            monkeypatch.setenv("OPENENV_URL", url)
            settings = [
                f"model={model}",
                "steps=1",
                "rollout.group_size=2",
                "workflow.workers=1",
                "data.test=null",
            ]
            run = train(tmp_path, str(EXAMPLES / "openenv/recipe.yaml"), *settings, python=OPENENV_PYTHON)
        finally:
            server.terminate()
    rows = run.rollouts(1)
    assert len(rows) == 4 * 2 * 3
    assert all(row["step_reward"] == ("9" in row["context"].rpartition("[")[2]) / 3 for row in rows)
    assert any(row["step_reward"] for row in rows)
    assert all(a["context"] == b["context"] for a, b in zip(rows[::6], rows[3::6], strict=True))
