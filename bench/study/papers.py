"""The papers' own tasks with a real model: one long run each, which is tested before and after."""

from pathlib import Path

from .household import Household, example_games
from .long_run import LongRun, train_and_read
from .store import Store
from .training import Data, Given, PythonClass, Training

COMMANDS = (
    "You do a task in a house. Reply with one command: go to PLACE, open PLACE, take THING from PLACE, "
    "move THING to PLACE, use THING, or clean, heat or cool THING with PLACE."
)


def gsm8k(folder: Path) -> Training:
    """The paper's optimiser and group size, without its KL term and its second pass, which cost too much."""
    return Training(
        "gsm8k",
        {
            "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
            "data.train": Given(folder / "train.jsonl"),
            "data.test": Given(folder / "test.jsonl"),
            "algorithm": "mc_grpo",
            "rollout.prompts": 32,
            "rollout.group_size": 2,
            "rollout.max_tokens": 384,
            "optimizer.lr": 2e-6,
            "optimizer.schedule": "cosine",
            "optimizer.warmup": 0.1,
            "steps": 120,
            "eval.every": None,
        },
    )


def alfworld(folder: Path) -> Training:
    games = "*/*/game.tw-pddl"
    training_games = Given(folder / "valid_train", games)
    return Training(
        "alfworld",
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data.train": training_games,
            "data.test": Given(folder / "valid_seen", games),
            "system_prompt": COMMANDS,
            "warm_start.data": Data(example_games, {"games": training_games, "repeats": 4}),
            "warm_start.lr": 1e-4,
            "workflow.env": PythonClass(Household),
            "workflow.history": "all",
            "workflow.max_turns": 25,
            "workflow.timeout": 600,
            "workflow.workers": 32,
            # Each of these terms would make Cohort train on the groups that have no signal, too.
            "algorithm.kl_coef": 0,
            "algorithm.entropy_coef": 0,
            "algorithm.invalid_penalty": 0,
            "rollout.prompts": 4,
            "rollout.max_tokens": 16,
            "rollout.max_prompt_tokens": 4096,
            "optimizer.lr": 5e-6,
            "optimizer.minibatch_rows": None,
            "steps": 50,
            "eval.every": None,
            "eval.limit": None,
        },
    )


PAPERS = {"gsm8k": gsm8k, "alfworld": alfworld}


def long_run(store: Store, name: str, data: Path) -> LongRun:
    return LongRun(**store.recall_or_measure(train_and_read, PAPERS[name](data), seed=0))
