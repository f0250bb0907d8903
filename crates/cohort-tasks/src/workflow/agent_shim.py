"""Runs the user's agent function for Cohort, one episode at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cohort_child import HOST, Code, Row, finite, run, serve


def start(code: Code) -> Callable[[Row], Row]:
    agent = code.load()

    def play(request: Row) -> Row:
        variables = request["variables"]
        HOST.begin_episode(request["seed"], variables)
        result = run(agent(request["task"], variables["OPENAI_BASE_URL"], variables["OPENAI_API_KEY"]))
        return {"reward": plain(result)}

    return play


def plain(result: Any) -> Any:
    if isinstance(result, dict):
        return {str(role): finite(reward, f"the reward of `{role}`") for role, reward in result.items()}
    return None if result is None else finite(result, "its reward")


serve(start)
