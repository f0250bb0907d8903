"""Examples of tool calls, for checks and benchmarks that need a model which makes them."""

from collections.abc import Callable
from importlib import resources
from typing import Any

from transformers.utils import get_json_schema

# TRL can parse the calls of this one.
TEMPLATE = (resources.files("trl") / "chat_templates/qwen2_5.jinja").read_text()


def demonstration(
    question: str, tool: Callable[..., Any], arguments: dict[str, Any], reply: str
) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": tool.__name__, "arguments": arguments}}
    try:
        result = tool(**arguments)
    except ValueError as error:
        result = {"error": str(error)}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": tool.__name__, "content": str(result)},
        {"role": "assistant", "content": reply},
    ]
    return {"messages": messages, "tools": [get_json_schema(tool)]}
