"""Reads the whole text of a tool call into its name and its arguments as JSON."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

from draftwire_gateway.formats import schemas
from draftwire_gateway.formats.tools import NAME, PLACEHOLDER, Parameter, ToolFormat

# The quantifiers are possessive or bounded, so that no text takes more than linear time.
_PLACEHOLDERS = {
    "name": rf"(?P<name>{NAME}+)",
    "number": r"(?P<number>\d{1,9})",
    "any": r"[^{]{0,80}?",
    "key": r'(?P<key>[^<>"\n]{1,256}+)',
    "string": "(?P<string>true|false)",
}
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*+:\s*+')
_BARE_KEY = re.compile(r"(?<=[{,])\s*+([^\s{}\[\],:\"][^{}\[\],:\"]*+):")
_PYTHON_NONE = re.compile(r"(?<=[:,\[])\s*+None(?=\s*+[,}\]])")


class Call(NamedTuple):
    name: str
    arguments: str
    number: str = ""


def read_calls(format: ToolFormat, body: str, tools: Mapping[str, str]) -> list[Call]:
    """`tools` has each tool's schema as JSON text. Returns nothing for a malformed body."""
    for template in (format.body, *format.other_bodies):
        if match := _pattern(template).fullmatch(body.strip()):
            with suppress(ValueError, RecursionError):
                return [_checked(call) for call in _read(format, match, tools)]
    return []


@cache
def _pattern(template: str) -> re.Pattern[str]:
    parts = [
        _PLACEHOLDERS.get(part, "(?P<arguments>.*)")
        if index % 2
        else r"\s*+".join(map(re.escape, re.sub("(?<=>)(?=<)", " ", part).split()))
        for index, part in enumerate(PLACEHOLDER.split(template))
    ]
    # The arguments take the white space after them, or matching it would be quadratic.
    spaced = (part if "<arguments>" in part else rf"{part}\s*+" for part in parts if part)
    return re.compile(r"\s*+" + "".join(spaced).removesuffix(r"\s*+"), re.DOTALL)


def _read(format: ToolFormat, match: re.Match[str], tools: Mapping[str, str]) -> list[Call]:
    text = match["arguments"].strip()
    if format.kind == "objects":
        if not isinstance(objects := _load(text), list):
            raise ValueError("not a list")
        return [_from_object(each) for each in objects]
    if format.kind == "object":
        call = _from_object(value := _load(text), text)
        # With no marker, any JSON answer with a "name" would be a call.
        is_call = format.open or (call.name in tools and {"arguments", "parameters"} & value.keys())
        return [call] if is_call else []
    if format.parameter:
        text = _from_parameters(format.parameter, text, _load(tools.get(match["name"]) or "{}"))
    elif format.quote:
        text = _from_bare(text, format.quote)
    return [Call(match["name"], text, match.groupdict().get("number", ""))]


def _checked(call: Call) -> Call:
    if not (re.fullmatch(NAME, call.name) and isinstance(value := _load(call.arguments), dict)):
        raise ValueError("not a name and an object")
    _dump(value).encode()  # An escape can make half a surrogate pair.
    return call


def _from_object(call: Any, text: str = "") -> Call:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("no name")
    arguments = call.get("arguments", call.get("parameters"))
    if call.keys() - {"name", "arguments" if "arguments" in call else "parameters", "id", "type"}:
        raise ValueError("some arguments are under another key, and would be lost")
    if isinstance(arguments, str):
        return Call(call["name"], arguments)
    if arguments is not None and (key := _ARGUMENTS_KEY.search(text)):
        written, end = json.JSONDecoder().raw_decode(text, key.end())
        if written == arguments:  # The model's own text keeps every digit of a number.
            return Call(call["name"], text[key.end() : end])
    return Call(call["name"], _dump({} if arguments is None else arguments))


def _from_parameters(syntax: Parameter, text: str, schema: schemas.Schema) -> str:
    head, position = _pattern(syntax.open + syntax.head), 0
    members: dict[str, str] = {}
    while position < len(text):
        if not (match := head.match(text, position)):
            raise ValueError("not a parameter")
        end = text.index(syntax.close, match.end())
        value = text[match.end() : end].removeprefix(syntax.padding).removesuffix(syntax.padding)
        if syntax.open in value:
            raise ValueError("a parameter was left open")
        key = match["key"].strip()
        if declared := match.groupdict().get("string"):
            value = _dump(value) if declared == "true" else _whole_json(value)
        else:
            value = _typed(value, schemas.property_schema(schema, key), schema)
        member = f"{_dump(key)}: {value}"
        if members.setdefault(key, member) != member:
            raise ValueError("a parameter has two values, and one would be lost")
        position = end + len(syntax.close)
    return f"{{{', '.join(members.values())}}}"


def _typed(text: str, schema: schemas.Schema, root: schemas.Schema) -> str:
    """A value as JSON. It is a string unless it reads as another type that its schema allows."""
    types = schemas.types_of(schema, root)
    if types == {"string"} or schemas.names_string(schema, root, text):
        return _dump(text)
    others = types - {"string"} | ({"integer"} if "number" in types else set())
    with suppress(ValueError):
        kind = schemas.type_of(_load(text))
        is_other = kind in others or (kind != "string" and "string" not in types)
        return text.strip() if is_other else _dump(text)
    # Some templates, and so their models, write True, None and {'a': 1}.
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, OverflowError):
        if others and schemas.type_of(value := ast.literal_eval(text.strip())) in others:
            return _dump(value)
    return _dump(text)


def _from_bare(text: str, quote: str) -> str:
    parts = text.split(quote)
    if len(parts) % 2 == 0:
        raise ValueError("a string was left open")
    parts[1::2] = map(_dump, parts[1::2])
    parts[::2] = (
        _BARE_KEY.sub(lambda key: f"{_dump(key[1].strip())}:", _PYTHON_NONE.sub("null", part))
        for part in parts[::2]
    )
    return "".join(parts)


def _whole_json(text: str) -> str:
    _load(text)
    return text.strip()


def _load(text: str) -> Any:
    return json.loads(text, parse_constant=_refuse_constant)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
