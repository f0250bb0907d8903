"""Runs the user's environment class for Cohort: a fresh instance for each episode."""

from __future__ import annotations

import inspect
import reprlib
from typing import Any

from cohort_child import HOST, Code, MisuseError, Row, finite, run, serve
from cohort_text import Reply


class Episodes:
    def __init__(self, code: Code) -> None:
        self.make = code.load("class")
        self.environment: Any = None
        for method in ("reset", "step"):
            if inspect.isclass(self.make) and not hasattr(self.make, method):
                raise MisuseError(f"the class `{code.name}` has no method `{method}`")

    def __call__(self, request: Row) -> Any:
        if "task" in request:
            return self.reset(request["task"], request["seed"])
        return self.step(request) if "reply" in request else self.close()

    def reset(self, task: Row, seed: int) -> str:
        # The episodes of a group get one seed, so that they start from the same state.
        with HOST.seeded(seed):
            self.environment = self.make()
            takes_seed = "seed" in inspect.signature(self.environment.reset).parameters
            options = {"seed": seed} if takes_seed else {}
            return text(run(self.environment.reset(task, **options)))

    def step(self, request: Row) -> Row:
        reply = Reply(request["reply"])
        reply.thinking = request["thinking"]
        reply.answer = request["answer"]
        result = run(self.environment.step(reply))
        if not isinstance(result, (tuple, list)) or len(result) != 4 or not isinstance(result[3] or {}, dict):
            raise MisuseError(f"it must return (observation, reward, done, info), not {reprlib.repr(result)}")
        observation, reward, done, info = result
        return {
            "observation": "" if done else text(observation),
            "reward": finite(reward, "its reward"),
            "done": bool(done),
            "invalid": bool((info or {}).get("invalid")),
            "success": bool(info["success"]) if "success" in (info or {}) else None,
        }

    def close(self) -> Row:
        environment, self.environment = self.environment, None
        if hasattr(environment, "close"):
            run(environment.close())
        return {}


def text(observation: Any) -> str:
    if not isinstance(observation, str):
        raise MisuseError(f"an observation must be text, not {reprlib.repr(observation)}")
    return observation


serve(Episodes)
