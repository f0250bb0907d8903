"""Runs the user's agent function for Cohort, one episode at a time."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from typing import Any

from cohort_child import HOST, Code, MisuseError, Row, finite, run, serve

# A dict with any other key holds a reward for each role.
REPORT_KEYS = {"reward", "success", "parts"}


def start(code: Code) -> Callable[[Row], Row]:
    agent = code.load()

    def play(request: Row) -> Row:
        variables = request["variables"]
        HOST.begin_episode(request["seed"], variables)
        result = run(agent(request["task"], variables["OPENAI_BASE_URL"], variables["OPENAI_API_KEY"]))
        is_report = isinstance(result, dict) and result and result.keys() <= REPORT_KEYS
        return report(**result) if is_report else report(result)

    return play


def report(reward: Any = None, success: Any = None, parts: Any = None) -> Row:
    if success is not None and success not in (True, False):
        raise MisuseError(f"`success` must be True or False, not {reprlib.repr(success)}")
    if not isinstance(parts or {}, dict):
        raise MisuseError(f"`parts` must be a dict of numbers by their names, not {reprlib.repr(parts)}")
    return {
        "reward": plain(reward),
        "success": None if success is None else bool(success),
        "parts": {str(name): finite(value, f"the part `{name}`") for name, value in (parts or {}).items()},
    }


def plain(result: Any) -> Any:
    if isinstance(result, dict):
        return {str(role): finite(reward, f"the reward of `{role}`") for role, reward in result.items()}
    return None if result is None else finite(result, "its reward")


serve(start)
