"""Guess a digit, and hear whether it is higher or lower."""

import random
import re
from typing import Any


class Guess:
    def reset(self, task: dict[str, Any]) -> str:
        self.secret = random.randint(1, 9)
        return "I am thinking of a digit from 1 to 9. Guess it."

    def step(self, reply: Any) -> tuple[str, float, bool, dict[str, bool]]:
        digits = re.findall(r"\d+", reply.answer)
        if len(digits) != 1:
            return "Name one digit.", 0, False, {"invalid": True}
        if int(digits[0]) == self.secret:
            return "Right!", 1, True, {"success": True}
        return "Higher." if int(digits[0]) < self.secret else "Lower.", 0, False, {}
