"""Plays on an OpenEnv server, with a session for each episode."""

import os
from typing import Any

from openenv.core import GenericEnvClient


class Remote:
    def reset(self, task: dict[str, Any], seed: int) -> str:
        self.client = GenericEnvClient(os.environ.get("OPENENV_URL", "http://127.0.0.1:8000")).sync()
        self.mistakes = 0
        return str(self.client.reset(seed=seed).observation["text"])

    def step(self, reply: Any) -> tuple[str, float, bool, dict[str, bool]]:
        result = self.client.step({"text": reply.answer})
        self.mistakes += result.reward == 0
        success = result.done and self.mistakes == 0
        return result.observation["text"], result.reward, result.done, {"success": success}

    def close(self) -> None:
        self.client.close()
