"""Each guide's commands work as they are written, and do what its page says.

`test_shipping.py` follows the last guide. Where a real model would take minutes, a tiny one stands in for it.
"""

import json
import re
import shlex
import shutil
import subprocess

import pytest
from driver import BINARY, ROOT, TINY_MODELS, Run, cohort
from guides import commands, fenced, follow, page
from parrot import write_parrot

TINY = TINY_MODELS / "qwen2"
EMULATOR = BINARY.with_name("cohort-emulator")
# Like SmolLM2's, it has no place for tools.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ONE_GROUP = "steps=1 rollout.prompts=1 rollout.group_size=2 eval.limit=2"


def replies(printed):
    return [json.loads(line)["text"] for line in printed.splitlines() if line.startswith('{"prompt"')]


@pytest.mark.parametrize(
    ("guide", "language", "file"),
    [
        ("your-task", "python", "plurals/reward.py"),
        ("your-task", "yaml", "plurals/recipe.yaml"),
        ("python", "python", "multiply/train.py"),
        ("agents", "python", "tools/calculate.py"),
        ("agents", "yaml", "tools/recipe.yaml"),
        ("judge", "python", "cheerful/tone.py"),
        ("judge", "yaml", "cheerful/recipe.yaml"),
    ],
)
def test_a_guide_quotes_the_file_that_it_runs(guide, language, file):
    assert (ROOT / "examples" / file).read_text() in fenced(language, page(guide))


def test_first_run(first_run):
    """`test_learning.py` checks what this run learns."""
    folder, printed = first_run
    assert "Answer: 67" in printed
    assert "Trained for 3 steps." in printed
    assert len(replies(printed)) == 1
    assert "mc_grpo" in (folder / "compared.html").read_text()


def test_your_task(smollm2, tmp_path):
    (rows,) = fenced("csv", page("your-task"))
    assert (ROOT / "examples/plurals/words.csv").read_text().startswith(rows)
    printed = follow("your-task", tmp_path)
    before, after = Run(tmp_path / "runs/plurals").accuracies()
    print(f"accuracy from {before:.1%} to {after:.1%}; the last command's reply is {replies(printed)}")
    assert before < 0.1
    assert after >= 0.5
    assert "by kind" in printed
    assert len(replies(printed)) == 1


def test_python(tmp_path):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for script in [examples / "multiply/train.py", examples / "trl/quickstart.py"]:
        script.write_text(script.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(TINY)))
    assert fenced("python", page("python"))[1] in (examples / "trl/quickstart.py").read_text()
    follow("python", tmp_path)
    assert len(Run(tmp_path / "runs/multiply").steps()) == 5
    assert len(Run(tmp_path / "runs/length").steps()) == 16


def test_warm_start(tmp_path):
    """With `--long`, `test_learning.py` checks what the real model learns."""
    assert fenced("yaml", page("warm-start")) == [cohort("recipes", "extraction")]
    printed = follow("warm-start", tmp_path, settings=f"model={TINY} rollout.prompts=2 eval.limit=2")
    assert "warning: no learning signal for 5 steps" in printed
    assert "Trained (" in printed
    assert "after the warm start" in printed
    assert len(Run(tmp_path / "runs/orders").steps()) == 16 + 4


def test_agents(tmp_path):
    call = {"name": "calculate", "arguments": {"a": 6, "sign": "*", "b": 7}}
    reply = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    model = write_parrot(tmp_path / "model", reply, TEMPLATE, "<|im_end|>")
    # This tokenizer needs several times as many tokens as SmolLM2's.
    settings = f"model={model} rollout.max_prompt_tokens=2048 data.limit=40 {ONE_GROUP}"
    printed = follow("agents", tmp_path, settings=settings)
    run = Run(tmp_path / "runs/tools")
    assert "Sample 1, turn 2" in printed
    assert run.steps()[0]["tool_calls"] == 2
    assert run.steps()[0]["tool_failure_share"] == 0
    assert "<tool_response>\n42\n" in run.rollouts(1)[1]["context"]


def test_judge(tmp_path):
    """The reader's second terminal is a process here, on a free port, whose model always says yes."""
    serve = commands("judge")[0]
    judge = write_parrot(tmp_path / "judge", "Yes", TEMPLATE, "<|im_end|>")
    command = [BINARY, *shlex.split(serve)[1:], f"model={judge}", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            edits = {serve: "", "http://127.0.0.1:8000/v1": url}
            printed = follow("judge", tmp_path, settings=f"model={TINY} {ONE_GROUP}", edits=edits)
        finally:
            server.terminate()
    assert "cheerful: 1" in printed
    assert [line["reward"] for line in Run(tmp_path / "runs/cheerful").rollouts(1)] == pytest.approx([1, 1])


@pytest.mark.skipif(not EMULATOR.exists(), reason="needs `cargo build --workspace --bins`, and g++")
def test_gpu(tmp_path):
    """The runs are on the emulator. `cohort doctor` is not, as the Rust tests already try it there."""
    data = "data.train=builtin:arithmetic data.test=null"
    printed = follow(
        "gpu",
        tmp_path,
        settings=f"model={TINY} {data} {ONE_GROUP} rollout.prompts=2 rollout.max_tokens=2 system_prompt=null",
        edits={"cohort train": f"EMULATED_GPUS=2 {shlex.quote(str(EMULATOR))} cohort train"},
    )
    assert printed.count("operations match the reference") == 2
    assert "on the CPU" not in printed
    for name in ["gsm8k", "large", "two"]:
        assert len(Run(tmp_path / "runs" / name).steps()) == 1
    assert (tmp_path / "runs/large/adapter").is_dir()
