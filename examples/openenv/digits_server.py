"""An OpenEnv server with a small game: name the largest digit, three times. It knows nothing of Cohort."""

import random
import re
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    text: str


class Question(Observation):
    text: str


class Digits(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self.rounds: list[list[int]] = []

    def reset(self, seed: int | None = None, **_: Any) -> Question:
        draw = random.Random(seed)
        self.rounds = [draw.sample(range(10), 3) for _ in range(3)]
        return self.ask(reward=0)

    def step(self, action: Say, **_: Any) -> Question:
        is_right = re.findall(r"\d+", action.text)[-1:] == [str(max(self.rounds.pop()))]
        return self.ask(reward=is_right / 3)

    def ask(self, reward: float) -> Question:
        text = f"Which is the largest of {self.rounds[-1]}?" if self.rounds else ""
        return Question(text=text, reward=reward, done=not self.rounds)

    @property
    def state(self) -> State:
        return State(step_count=3 - len(self.rounds))


app = create_fastapi_app(Digits, Say, Question, max_concurrent_envs=64)
