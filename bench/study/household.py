"""ALFWorld with a short prompt, and the planner's games as examples for it.

The built-in environment repeats the instructions and every admissible command in each turn. This one shows
only what the game prints, so that an episode is one short conversation.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

BANNER = "-= Welcome to TextWorld, ALFRED! =-"
REFUSAL = "Nothing happens."
MOST_DETOURS = 3


@cache
def shared_engine(is_planning: bool) -> Any:
    """A process keeps its engine, since each new one takes memory that is never given back."""
    import fast_downward
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs import PddlEnv

    # `load` and `reset` each translate the game twice, once for the planner alone. That would double
    # the time that the games take.
    translate = lru_cache(2)(fast_downward.interface.pddl2sas)
    fast_downward.pddl2sas = translate if is_planning else lambda *game, **_: translate(*game)

    wanted = EnvInfos(won=True, extras=["walkthrough"] if is_planning else [])
    return AlfredDemangler(PddlEnv(wanted), shuffle=False)


def shown(state: Any) -> str:
    return str(state.feedback).removeprefix(BANNER).strip()


class Household:
    def reset(self, task: dict[str, Any]) -> str:
        self.engine = shared_engine(is_planning=False)
        self.engine.load(task["game"])
        return shown(self.engine.reset())

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, bool]]:
        state, reward, is_over = self.engine.step(reply)
        return shown(state), reward, is_over, {"success": state["won"], "invalid": shown(state) == REFUSAL}


@dataclass(frozen=True)
class Move:
    command: str
    outcome: str


def play(engine: Any, command: str) -> Move:
    state, _, _ = engine.step(command)
    return Move(command, shown(state))


def sought(plan: list[str]) -> str | None:
    """The kind of thing that the plan now goes to take or to use, if it does."""
    found = re.match(r"go to [^;]+;(?:open [^;]+;)?(?:take|use) (\w+)", ";".join(plan))
    return found[1] if found else None


def with_places_in_sight(plan: list[str]) -> list[str]:
    """Places can share a spot, and the planner goes to any of them. This goes to the one it then uses."""
    commands = []
    for command, following in pairwise([*plan, ""]):
        used = re.search(r"(?:^open|^(?:take|move|clean|heat|cool) .+) (\w+ \d+)$", following)
        commands.append(f"go to {used[1]}" if used and command.startswith("go to") else command)
    return commands


def look_in_vain(engine: Any, place: str, thing: str) -> list[Move]:
    """No moves if `thing` is there, since walking past it would be a bad example."""
    moves = [play(engine, f"go to {place}")]
    if "is closed" in moves[0].outcome:
        moves.append(play(engine, f"open {place}"))
    return [] if f" {thing} " in moves[-1].outcome else moves


def planners_game(engine: Any, draws: random.Random) -> list[dict[str, str]]:
    """The planner knows where everything is. So that its game teaches searching, it first looks elsewhere."""
    start = engine.reset()
    plan = with_places_in_sight(start["extra.walkthrough"])
    places = re.findall(r"\ba (\w+ \d+)", start.feedback)
    elsewhere = [place for place in places if not any(place in command for command in plan)]
    draws.shuffle(elsewhere)
    moves = []
    for at, command in enumerate(plan):
        if thing := sought(plan[at:]):
            for _ in range(min(len(elsewhere), draws.randint(0, MOST_DETOURS))):
                moves += look_in_vain(engine, elsewhere.pop(), thing)
        moves.append(play(engine, command))
    assert engine.state["won"], f"detours spoiled the plan: {moves}"

    messages = [{"role": "user", "content": shown(start)}]
    for move in moves:
        messages += [
            {"role": "assistant", "content": move.command},
            {"role": "user", "content": move.outcome},
        ]
    return messages[:-1]


def example_games(games: str, repeats: int) -> Iterator[dict[str, Any]]:
    draws = random.Random(0)
    engine = shared_engine(is_planning=True)
    for game in sorted(Path(games).glob("*/*/game.tw-pddl")):
        engine.load(str(game))
        for _ in range(repeats):
            messages = planners_game(engine, draws)
            # The game refuses a walk between two places that share a spot.
            if all(message["content"] != REFUSAL for message in messages):
                yield {"messages": messages}
