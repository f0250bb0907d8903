"""Training makes SmolLM2 better, also by transformers' count."""

import json
import math
import os
import re
from pathlib import Path

import peer
import pytest
from driver import DENSE_REWARD, ROOT, Run, cohort, parse_lines, train
from transformers import AutoTokenizer

TEST_SET = ROOT / "crates/cohort-tasks/data/arithmetic-test.jsonl"


def accuracy_in_transformers(folder):
    """Greedy replies from the run's own files; one is right if its last number is the answer."""
    tasks = parse_lines(TEST_SET.read_text())
    system = {"role": "system", "content": "Answer briefly."}
    chats = [[system, {"role": "user", "content": task["question"]}] for task in tasks]
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = peer.load(folder).generate(**prompts, max_new_tokens=16, do_sample=False)
    replies = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", reply.replace(",", ""))[-1:] for reply in replies]
    return sum(found == [task["answer"]] for found, task in zip(numbers, tasks, strict=True)) / len(tasks)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in [1, 2])])
def test_quickstart_learns(seed, smollm2, tmp_path, request):
    if seed != 0:
        run = train(tmp_path, "quickstart", f"model={smollm2}", f"seed={seed}")
    elif existing := os.environ.get("COHORT_QUICKSTART_RUN"):
        run = Run(Path(existing))
    else:
        folder, _ = request.getfixturevalue("first_run")
        run = Run(folder / "runs/first")
    before, *_, after = run.accuracies()
    evaluated = json.loads(cohort("eval", str(run.folder), "--json"))["accuracy"]
    confirmed = accuracy_in_transformers(run.model)
    print(f"accuracy from {before:.1%} to {after:.1%}; {confirmed:.1%} in transformers")
    assert before <= 0.2
    assert after >= 0.5
    assert evaluated == after
    assert confirmed >= 0.5
    assert {step["logprob_gap"] for step in run.steps()} == {0}


@pytest.mark.long
@pytest.mark.parametrize("preset", ["mc_grpo", "cppo", "rec_one_side_nois", "raft_pp"])
def test_preset_gains_20_points_on_the_quickstart(preset, smollm2, tmp_path):
    before, *_, after = train(tmp_path, "quickstart", f"model={smollm2}", f"algorithm={preset}").accuracies()
    print(f"accuracy from {before:.1%} to {after:.1%}")
    assert round(after - before, 6) >= 0.2


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_extraction_learns_after_its_warm_start(seed, smollm2, tmp_path):
    before, warmed, after = train(tmp_path, "extraction", f"model={smollm2}", f"seed={seed}").accuracies()
    print(f"accuracy from {before:.1%} to {warmed:.1%} after the warm start, and {after:.1%} after RL")
    assert after > 0.85


@pytest.mark.long
def test_extraction_does_not_learn_by_rl_alone(smollm2, tmp_path):
    run = train(tmp_path, "extraction", f"model={smollm2}", "warm_start=null", "steps=20")
    print(f"accuracy {run.accuracies()}")
    assert max(run.accuracies()) < 0.4


@pytest.mark.long
@pytest.mark.parametrize("preset", ["grpo", "mc_grpo"])
def test_gsm8k_in_groups_of_two_has_gradients(preset, smollm2, shared_data, tmp_path):
    run = train(
        tmp_path,
        *["gsm8k", f"model={smollm2}", f"data.train={shared_data / 'gsm8k/train.jsonl'}", "data.test=null"],
        *[f"algorithm={preset}", f"reward={DENSE_REWARD}", "steps=10"],
        *["rollout.prompts=4", "rollout.group_size=2", "rollout.max_tokens=128"],
    )
    assert [0 < step["grad_norm"] < math.inf for step in run.steps()] == 10 * [True]
    assert sum(line["kept"] for line in run.rollouts(10)) == 4 * 2
