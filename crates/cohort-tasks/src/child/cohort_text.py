"""The kinds of text that the user's code is given. They can be pickled, and read back in any process."""

from __future__ import annotations

from typing import Any

# Another process cannot import this module, which has no file. So a pickle brings the source along, which
# whoever makes the module leaves in SOURCE.
INSTALL = """
import sys, types
if "cohort_text" not in sys.modules:
    module = types.ModuleType("cohort_text")
    module.SOURCE = source
    exec(source, vars(module))
    sys.modules["cohort_text"] = module
"""
REBUILD = "exec(install) or getattr(sys.modules['cohort_text'], kind)(text)"


class Portable(str):
    def __reduce__(self) -> tuple[Any, ...]:
        source = globals()["SOURCE"]
        names = {"install": INSTALL, "source": source, "kind": type(self).__name__, "text": str(self)}
        return eval, (REBUILD, names), vars(self)


class Reply(Portable):
    """A model's whole reply, with the parts that Cohort read in it."""

    thinking: str | None
    answer: str


class Text(Portable):
    """Reads as a conversation of one message too, as `completion[0]["content"]` expects."""

    message: dict[str, str]

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            return self.message[key]
        if key in (0, -1):
            return with_message(str(self)[key] if self else "", self.message)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def with_message(text: str, message: dict[str, str]) -> Text:
    both = Text(text)
    both.message = message
    return both
