"""The manual's links lead somewhere, and the commands outside the guides work as they are written."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

import pytest
from datasets import Dataset
from driver import BINARY, ROOT, TINY_MODELS, cohort
from guides import fenced

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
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


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub names them: a heading that comes again gets a number."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        words = re.sub(r"\]\(.*?\)", "", heading.lower())
        found.append(re.sub(r"[^\w -]", "", words).replace(" ", "-"))
    return {f"{name}-{n}" if (n := found[:k].count(name)) else name for k, name in enumerate(found)}


def leads_somewhere(page, link):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = page.parent / unquote(address.path) if address.path else page
    return target.exists() and (not address.fragment or address.fragment in anchors(target))


def test_every_link_and_anchor_within_the_repository_resolves():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    ]
    broken = [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not leads_somewhere(page, link)]
    assert links
    assert not broken, "\n".join(broken)


def test_the_readmes_python_runs(tmp_path):
    script = "".join(fenced("python", (ROOT / "README.md").read_text()))
    model = TINY_MODELS / "qwen2"
    script = script.replace('"quickstart"', f'"quickstart", model="{model}"')
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("runs/*/model"))) == 1


def one_line_examples():
    pages = [page for page in PAGES if page.parent.name != "guides"]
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
