"""What the laboratory's runs start from, and how long they are. Each seed has starting models of its own."""

from . import chain, game
from .training import Data, PythonClass, Replies, Settings, Training

# Runs go side by side, each on one core.
SMALL_RUN: Settings = {"device": "cpu", "threads": 1, "save.rollouts": 0}
BASE = Training("countdown_base", SMALL_RUN)

STEPS = 40
SAMPLES = 360
UPDATES = 4


def groups(size: int, extra: int = 0) -> Settings:
    """A step of the usual samples and updates. Each group draws `extra` samples that it does not train on."""
    prompts = SAMPLES // (size + extra)
    return {
        "rollout.prompts": prompts,
        "rollout.group_size": size,
        "optimizer.minibatch_rows": prompts * size // UPDATES,
    }


TESTS: Settings = {"eval.every": 0.2, "eval.samples": 2}
# With one update on each batch, no clip would ever act, and most presets would be one algorithm.
PUZZLES = Training("countdown", {**SMALL_RUN, **TESTS, **groups(8), "model": BASE, "steps": STEPS})
# As in REC's runs, a batch feeds one update. There are as many updates as above, of about as many samples.
SMALL_BATCHES: Settings = {"rollout.prompts": 11, "optimizer.minibatch_rows": None, "steps": STEPS * UPDATES}
TEACHER = Training("countdown", {**SMALL_RUN, "model": BASE, "data.test": None})


def replies(source: str, count: int, changes: Settings) -> Replies:
    """Of the starting model, to the first puzzles of `source`. A line also has its puzzle and the answer."""
    return Replies(
        "countdown", {**SMALL_RUN, "model": BASE, "data.test": source, "data.limit": count, **changes}
    )


def warm_start(examples: Data, steps: int) -> Training:
    return BASE | {
        "model": BASE,
        "init": "pretrained",
        "data.train": examples,
        "steps": steps,
        "optimizer.lr": 1e-3,
    }


PUZZLES_ONLY: Settings = {"rollout.max_tokens": 1}

# A puzzle of four numbers takes three moves, so a win takes at least twelve turns.
PUZZLES_IN_A_GAME = 4
GAME_PUZZLES = replies("builtin:countdown4:train", 20_000, PUZZLES_ONLY)
GAME_TEST_PUZZLES = replies("builtin:countdown4:test", 500, PUZZLES_ONLY)
GAME = PUZZLES | {
    **SMALL_BATCHES,
    "model": warm_start(Data(game.example_moves, {"puzzles": GAME_PUZZLES}), 6000),
    "data.train": Data(game.games, {"puzzles": GAME_PUZZLES, "size": PUZZLES_IN_A_GAME}),
    "data.test": Data(game.games, {"puzzles": GAME_TEST_PUZZLES, "size": PUZZLES_IN_A_GAME}),
    "reward": None,
    "rollout.prompts": 6,
    "rollout.max_tokens": 4,
    "workflow.env": PythonClass(game.Puzzles),
    "workflow.history": 0,
    "workflow.max_turns": 30,
    "workflow.workers": 1,
    "workflow.episodes_per_worker": 48,
}

# With the column `completion` as the answer, which only the reward `exact` accepts.
WORKED: Settings = {**PUZZLES_ONLY, "data.answer": "completion", "reward": "exact"}
CHAIN_EXAMPLES = Data(
    chain.example_turns,
    {
        "sampled": replies("builtin:countdown5:train", 8000, {}),
        "worked": replies("builtin:countdown5:train", 8000, WORKED),
    },
)
# One agent is the chain's first role alone, so both start from this model.
ROLES_LEARNT = PUZZLES | {"model": warm_start(CHAIN_EXAMPLES, 1250), "algorithm": "marti", **groups(4)}
