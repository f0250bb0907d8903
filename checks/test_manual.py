"""The manual's commands work as they are written."""

import json
import os
import re
import shlex
import shutil
import subprocess
from urllib.request import urlopen

import pytest
from datasets import Dataset
from driver import BINARY, ROOT, TINY_MODELS, Run, cohort, parse_lines

PAGE = (ROOT / "docs/your-task.md").read_text()
EXAMPLE = ROOT / "examples/plurals"
AREAL_FILE = """
experiment_name: manual
gconfig: {n_samples: 4}
actor:
  path: m
  kl_ctl: 0
  optimizer: {lr: 1e-6}
  reward_norm: {mean_level: group, group_size: "${gconfig.n_samples}"}
train_dataset: {path: openai/gsm8k}
"""


def fenced(language, page):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def blocks(language):
    found = fenced(language, PAGE)
    assert found, f"the page has no {language} block"
    return found


def test_the_page_quotes_the_examples_files():
    for language, name in {"csv": "words.csv", "python": "reward.py", "yaml": "recipe.yaml"}.items():
        assert blocks(language)[0] in (EXAMPLE / name).read_text()


def test_the_guide_to_a_warm_start_quotes_its_recipe():
    [quoted] = fenced("yaml", (ROOT / "docs/warm-start.md").read_text())
    assert quoted == cohort("recipes", "extraction")


def test_the_pages_commands_train_a_better_model(smollm2, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "examples/plurals")
    (tmp_path / "cohort").symlink_to(BINARY)
    printed = subprocess.check_output(
        ["bash", "-euo", "pipefail", "-c", "".join(blocks("sh"))],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        text=True,
    )
    metrics = Run(tmp_path / "runs/plurals").lines("metrics.jsonl")
    before, *_, after = (line["eval_reward"] for line in metrics if "eval_reward" in line)
    (reply,) = parse_lines(printed.splitlines()[-1])
    print(f"test reward from {before:.2f} to {after:.2f}; the last command's reply is {reply['text']!r}")
    assert after > before


def one_line_examples():
    pages = sorted({ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/your-task.md"})
    text = "".join(block for page in pages for block in fenced("sh", page.read_text()))
    lines = [line.partition("  #")[0] for line in text.replace("|\n", "|").splitlines()]
    found = [line for line in lines if re.search(r"(^|\| *)cohort ", line)]
    assert found, "the manual has no examples"
    return found


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The runs and files that the examples speak of, with a tiny model."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "mine.yaml").write_text("optimizer:\n  lr: 1e-6\n")
    (folder / "mc-grpo-gsm8k-qwen3-1.7b.yaml").write_text(
        "model_name_or_path: m\ndataset_name: gsm8k\nreward_funcs: [accuracy]\n"
    )
    for name in ["gsm8k_grpo.yaml", "config_marti_grpo-gsm8k.yaml"]:
        (folder / name).write_text(AREAL_FILE)
    task = {"question": "What is 6 times 7?", "answer": "42"}
    (folder / "aime2024.jsonl").write_text(json.dumps(task))
    Dataset.from_list([task]).to_parquet(folder / "data/gsm8k/test.parquet")
    settings = (
        f"quickstart model={TINY_MODELS / 'qwen2'} reward=length rollout.prompts=1 rollout.group_size=2 "
        "rollout.max_tokens=2 eval.limit=2 steps=100 save.every=100 save.keep=9 save.best=true"
    )
    cohort("train", *settings.split(), f"output={folder / 'runs/first'}")
    for name in ["grpo", "dapo"]:
        shutil.copytree(folder / "runs/first", folder / "runs" / name)
    return folder


@pytest.mark.parametrize("line", one_line_examples())
def test_an_example_on_another_page_works(smollm2, workspace, line):
    """Of a new run, only the settings are checked."""
    if "cohort eval math" in line:
        line += (
            f" model={TINY_MODELS / 'qwen2'} data.test=builtin:arithmetic eval.by=answer eval.max_tokens=2"
        )
    if "cohort eval" in line:
        line += " eval.limit=2"
    if "cohort train" in line and "--resume" not in line:
        line = line.removesuffix("--preview").removesuffix("--dry-run") + " --dry-run"
    command = ["bash", "-c", re.sub(r"\bcohort (?=[a-z])", f"exec {shlex.quote(str(BINARY))} ", line)]
    if "cohort serve" not in line:
        subprocess.run(command, cwd=workspace, check=True)
        return
    command[-1] = re.sub(r" --port \d+", "", command[-1]) + " --port 0"
    with subprocess.Popen(command, cwd=workspace, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        try:
            address = next(filter(None, (re.search(rb"http://\S+/v1", said) for said in server.stdout)))
            assert json.load(urlopen(address[0].decode() + "/models"))["data"]
        finally:
            server.terminate()
