"""A script's tools and environments, as entries of `workflow.tools`."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from cohort._binary import Error
from cohort._caller import Caller
from cohort._inputs import Row
from cohort._settings import on_own_thread
from cohort._shims import Function
from cohort.trl._rewards import Reward

NO_TOOLS = ("reset", "get_reward")


class Environments:
    """Lends an instance to each episode until its rewards are known, and then to a later one, as TRL does.

    The trainer would reset an instance before the rewards have seen it, so it gets a stand-in that passes
    each call on.
    """

    def __init__(self, factories: Any, caller: Caller, row_at: Callable[[str], Row]) -> None:
        self.is_chosen_by_row = isinstance(factories, Mapping)
        self.factories: Mapping[Any, Function] = factories if self.is_chosen_by_row else {None: factories}
        self.caller = caller
        self.row_at = row_at
        self.idle: dict[Any, list[Any]] = defaultdict(list)
        self.lent: list[Any] = []
        self.kinds_lent: list[Any] = []
        self.classes = {}
        for kind, factory in self.factories.items():
            first = factory()
            if not callable(getattr(first, "reset", None)):
                raise Error(f"the environment {type(first).__name__} needs a method `reset`")
            self.idle[kind].append(first)
            self.classes[kind] = type(first)
        self.stand_ins = {kind: self.stand_in_for(self.idle[kind][0]) for kind in self.factories}

    def rewards(self) -> list[Reward]:
        classes = [one for one in dict.fromkeys(self.classes.values()) if hasattr(one, "get_reward")]
        return [Reward(one.__name__, own_reward(one)) for one in classes]

    def take_back(self) -> None:
        for kind, instance in zip(self.kinds_lent, self.lent, strict=True):
            self.idle[kind].append(instance)
        self.lent = []
        self.kinds_lent = []

    def begin_episode(self, stand_in: Any, key: str) -> Any:
        row = dict(self.row_at(key))
        kind = row.pop("environment", None) if self.is_chosen_by_row else None
        if kind not in self.factories:
            raise Error(
                f"a row's `environment` is {kind!r}, but the factories are for {list(self.factories)}"
            )
        instance = self.idle[kind].pop() if self.idle[kind] else self.factories[kind]()
        stand_in.__class__ = self.stand_ins[kind]
        # The rewards are offered this attribute, and find the instance by it.
        stand_in.place = len(self.lent)
        self.lent.append(instance)
        self.kinds_lent.append(kind)
        return instance.reset(**row)

    def stand_in_for(self, instance: Any) -> type:
        def reset(stand_in: Any, row: str) -> Any:
            return self.caller.on_own_thread(lambda: self.begin_episode(stand_in, row)).result()

        def forward(method: Function) -> Function:
            @functools.wraps(method)
            def call(stand_in: Any, /, **arguments: Any) -> Any:
                bound = getattr(self.lent[stand_in.place], method.__name__)
                return on_own_thread(bound, self.caller)(**arguments)

            return call

        members: dict[str, Any] = {"reset": reset}
        for name, method in inspect.getmembers(type(instance), inspect.isfunction):
            if not name.startswith("_") and name not in NO_TOOLS:
                is_static = inspect.isfunction(getattr(instance, name))
                members[name] = staticmethod(method) if is_static else forward(method)
        return type(type(instance).__name__, (), members)


def own_reward(kind: type[Any]) -> Function:
    def plain(environments: list[Any], **_: Any) -> list[Any]:
        return [one.get_reward() if type(one) is kind else None for one in environments]

    async def awaited(environments: list[Any], **_: Any) -> list[Any]:
        return [None if reward is None else await reward for reward in plain(environments)]

    return awaited if inspect.iscoroutinefunction(kind.get_reward) else plain
