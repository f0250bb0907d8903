"""Every built-in recipe takes real steps, scaled down to SmolLM2, local data and short completions."""

import json
import math

import pytest
import yaml
from driver import DENSE_REWARD, cohort, train

# By a word in the name of a recipe's hub data set.
LOCAL_DATA = {
    "alfworld": ["alfworld/json_2.1.1/valid_train", "alfworld/json_2.1.1/valid_seen"],
    "gsm8k": ["gsm8k/train.jsonl", "gsm8k/test.jsonl"],
    "amc": ["amc12/amc12_full_sample.jsonl", "amc12/amc12_full_sample.jsonl"],
    "math": ["math/train.jsonl", "math/math500.jsonl"],
}
STEPS = 2
# One for each kind of workflow and source of data. The others differ from these in their numbers.
USUAL = ["alfworld", "cppo-math", "marti_gsm8k"]


def pytest_generate_tests(metafunc):
    names = [line.split()[0] for line in cohort("recipes").splitlines()]
    # It is supervised, and needs no real model.
    names.remove("countdown_base")
    metafunc.parametrize(
        "recipe", [n if n in USUAL else pytest.param(n, marks=pytest.mark.long) for n in names]
    )


def local_data(source, request):
    if source in ("builtin:arithmetic", "builtin:orders", "builtin:seeds", "builtin:countdown5"):
        return []
    folder = request.getfixturevalue("shared_data")
    training, test = next(files for word, files in LOCAL_DATA.items() if word in source.lower())
    return [f"data.train={folder / training}", f"data.test={folder / test}"]


def test_recipe_takes_steps(recipe, smollm2, request, tmp_path):
    settings = yaml.safe_load(cohort("train", recipe, "--dry-run"))
    # So small a model earns none of the recipe's own rewards in a few tokens, which would leave no gradient.
    rewards = [*settings["reward"], DENSE_REWARD]
    run = train(
        tmp_path,
        *[recipe, f"model={smollm2}", *local_data(settings["data"]["train"], request), "data.limit=64"],
        *[f"steps={STEPS}", "rollout.prompts=2", "rollout.max_tokens=8", "eval.limit=2", "eval.max_tokens=8"],
        *["workflow.max_turns=2", "workflow.workers=2", "rollout.group_size=2"] * (recipe == "alfworld"),
        "warm_start=null",
        f"reward={json.dumps(rewards)}",
    )
    steps = run.steps()
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert all(0 < step["grad_norm"] < math.inf and step["logprob_gap"] == 0 for step in steps)
    assert all(len(line["rewards"]) == len(rewards) for line in run.lines("rollouts.jsonl"))
    assert all(line["reward"] is not None for line in run.lines("rollouts.jsonl"))
    assert len(run.accuracies()) == 2
    assert (run.model / "model.safetensors").is_file()
