"""Plays ALFWorld's text games for Cohort, one at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from cohort_child import MisuseError, Row, serve


class Games:
    def __init__(self) -> None:
        try:
            import textworld
            from alfworld.agents.environment.alfred_tw_env import AlfredDemangler, AlfredInfos
        except ImportError as error:
            raise MisuseError(
                f'{sys.executable} lacks ALFWorld ({error}). Run: pip install alfworld "textworld[pddl]", '
                "or name another interpreter with python=PATH"
            ) from None
        wanted = textworld.EnvInfos(won=True, admissible_commands=True)
        self.open: Callable[[str], Any] = lambda path: textworld.start(
            path, wanted, wrappers=[AlfredDemangler(shuffle=False), AlfredInfos]
        )
        self.path: str | None = None
        self.game: Any = None

    def __call__(self, request: Row) -> Row:
        if "action" in request:
            state, _, done = self.game.step(request["action"])
        else:
            state, done = self.reset(request["game"]), False
        commands = [command for command in state["admissible_commands"] if command != "help"]
        return {"text": state.feedback, "commands": commands, "won": bool(state["won"]), "done": bool(done)}

    def reset(self, path: str) -> Any:
        if path != self.path:
            if self.game is not None:
                self.game.close()
            self.path, self.game = None, None
            self.path, self.game = path, self.open(path)
        return self.game.reset()


serve(Games)
