"""Writes tool calls as a model would, for a chat template that does not."""

import json
from collections.abc import Sequence
from string import Template
from typing import Any

from draftwire_gateway.formats.tools import Parameter, ToolFormat


def call_text(format: ToolFormat, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    """Each call is a tool's name and its arguments."""
    objects = [{"name": name, format.arguments_key: arguments} for name, arguments in calls]
    if format.kind == "objects":
        values = [{"objects": _json(objects)}]
    else:
        values = [
            {
                "name": name,
                "number": str(number),
                "object": _json(objects[number]),
                "json": _json(arguments),
                "bare": _bare(arguments, format.quote),
                "parameters": _parameters(arguments, format.parameter) if format.parameter else "",
            }
            for number, (name, arguments) in enumerate(calls)
        ]
    texts = (format.open + Template(format.body).substitute(each) + format.close for each in values)
    separator = "\n" if format.separator is None else format.separator
    return format.section[0] + separator.join(texts) + format.section[1]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bare(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_bare(each, quote)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare(each, quote) for each in value) + "]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else _json(value)


def _parameters(arguments: dict[str, Any], syntax: Parameter) -> str:
    def write(key: str, value: Any) -> str:
        head = Template(syntax.head).substitute(key=key, string=_json(isinstance(value, str)))
        text = syntax.padding + (value if isinstance(value, str) else _json(value)) + syntax.padding
        return syntax.open + head + text + syntax.close + syntax.after

    return "".join(write(key, value) for key, value in arguments.items())
