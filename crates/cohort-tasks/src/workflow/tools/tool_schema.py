"""Describes a function to a model, from its signature and its docstring, exactly as transformers does."""

from __future__ import annotations

import enum
import inspect
import json
import re
import types
import typing
from typing import Any

from cohort_child import Function, MisuseError, Row

SCALARS: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
CONTAINERS: dict[Any, str] = {list: "array", tuple: "array", dict: "object"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
# `name: text` or `name (type): text`
ARGUMENT = re.compile(r"(?P<indent>[ \t]*)(?P<name>\w+)(?:[ \t]*\([^()]*\))?:(?P<text>.*)")
CHOICES = re.compile(r"(?P<text>.*?)\(choices:(?P<choices>.*)\)", re.IGNORECASE)


def tool_schema(function: Function) -> Row:
    docstring = inspect.getdoc(function)
    if not docstring:
        raise MisuseError("it needs a docstring, which tells the model what it does")
    hints = typing.get_type_hints(function)
    texts = argument_texts(section(docstring, "Args:", "Returns:|Raises:") or "")
    parameters = inspect.signature(function).parameters.values()
    properties = {parameter.name: argument_schema(parameter, hints, texts) for parameter in parameters}
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    schema: Row = {
        "name": function.__name__,
        "description": re.split("Args:|Returns:|Raises:", docstring)[0].strip(),
        "parameters": {"type": "object", "properties": properties},
    }
    if required:
        schema["parameters"]["required"] = required
    result = result_schema(hints, section(docstring, "Returns:", "Raises:"))
    return {"type": "function", "function": schema if result is None else {**schema, "return": result}}


def section(docstring: str, heading: str, later_headings: str) -> str | None:
    _, *bodies = re.split(rf"(?m)^[ \t]*{heading}\n", docstring, maxsplit=1)
    return re.split(later_headings, bodies[0])[0] if bodies else None


def argument_texts(body: str) -> dict[str, str]:
    """A line goes on with the argument before it if it is indented further, or names no argument."""
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    indent = None
    for line in body.split("\n"):
        start = ARGUMENT.fullmatch(line)
        if start and (indent is None or len(start["indent"]) <= indent):
            indent = len(start["indent"])
            current = lines[start["name"]] = [start["text"]]
        else:
            current.append(line)
    return {name: " ".join(filter(None, map(str.strip, text))) for name, text in lines.items()}


def argument_schema(parameter: inspect.Parameter, hints: Row, texts: dict[str, str]) -> Row:
    name = parameter.name
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise MisuseError(f"the model gives each argument by its name, which `{name}` does not allow")
    if name not in hints:
        raise MisuseError(f"its argument `{name}` needs a type hint")
    if name not in texts:
        raise MisuseError(f"its docstring needs a line `{name}: what it is`, under a line `Args:`")
    schema = type_schema(hints[name])
    listed = CHOICES.fullmatch(texts[name])
    if not listed:
        return {**schema, "description": texts[name]}
    try:
        choices = [item.strip() if isinstance(item, str) else item for item in json.loads(listed["choices"])]
    except (TypeError, ValueError):
        raise MisuseError(f'the choices of `{name}` must be a JSON list, such as ["a", "b"]') from None
    return {**schema, "enum": choices, "description": listed["text"].strip()}


def result_schema(hints: Row, text: str | None) -> Row | None:
    """The model writes no result, so one of a type that JSON lacks is only left undescribed."""
    try:
        schema = type_schema(hints["return"])
    except (KeyError, MisuseError):
        return None
    return schema if text is None else {**schema, "description": text.strip()}


def type_schema(hint: Any) -> Row:
    kind = typing.get_origin(hint) or hint
    inner = typing.get_args(hint)
    if hint is Any:
        return {}
    if kind in UNIONS:
        nullable = {"nullable": True} if type(None) in inner else {}
        return {**either([type_schema(one) for one in inner if one is not type(None)]), **nullable}
    if kind is typing.Literal or isinstance(kind, enum.EnumMeta):
        values = list(inner) or [member.value for member in typing.cast(Any, kind)]
        if values and all(type(value) in SCALARS for value in values):
            return {"type": type_names([SCALARS[type(value)] for value in values]), "enum": values}
    elif not inner and (kind in SCALARS or kind in CONTAINERS):
        return {"type": {**SCALARS, **CONTAINERS}[kind]}
    elif kind is list:
        return {"type": "array", "items": type_schema(inner[0])}
    elif kind is tuple and len(inner) > 1 and ... not in inner:
        return {"type": "array", "prefixItems": [type_schema(one) for one in inner]}
    elif kind is dict and len(inner) == 2:
        return {"type": "object", "additionalProperties": type_schema(inner[1])}
    raise MisuseError(
        f"the model cannot write a {hint!r}. Use str, int, float, bool, a Literal or an Enum, or a list, a "
        "dict, a union or a tuple of two or more of these"
    )


def either(options: list[Row]) -> Row:
    if len(options) == 1:
        return options[0]
    if all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
        return {"type": type_names(sorted(option["type"] for option in options))}
    return {"anyOf": options}


def type_names(names: list[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(names))
    return distinct if len(distinct) > 1 else distinct[0]
