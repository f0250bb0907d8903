"""An environment that waits, as one behind a network does. One episode in twenty waits 20 times as long."""

import time
import zlib
from typing import Any

TURNS = 2
USUAL_SECONDS = 0.2


class SlowGame:
    def reset(self, task: dict[str, Any]) -> str:
        self.replies: list[str] = []
        return str(task["prompt"])

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, bool]]:
        self.replies.append(reply)
        # By the first reply, so that the slow ones are not whole groups.
        is_slow = zlib.crc32(self.replies[0].encode()) % 20 == 0
        time.sleep(USUAL_SECONDS * (20 if is_slow else 1))
        return "1", len(reply) % 7, len(self.replies) == TURNS, {"success": False}
