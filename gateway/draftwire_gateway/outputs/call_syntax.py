"""Reads the whole text of a tool call into its name and its arguments as JSON."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

from draftwire_gateway.formats import schemas
from draftwire_gateway.formats.tools import INPUT_SCHEMA, NAME, PLACEHOLDER, Parameter, ToolFormat

# The quantifiers are possessive or bounded, so that no text takes more than linear time.
_PLACEHOLDERS = {
    "name": rf"(?P<name>{NAME}+)",
    "number": r"(?P<number>\d{1,9})",
    "any": r"[^{]{0,80}?",
    "key": r'(?P<key>[^<>"\n]{1,256}+)',
    "string": "(?P<string>true|false)",
}
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*+:\s*+')
_OBJECT_HEAD = re.compile(
    rf'\s*+[\[,]?\s*+\{{\s*+"name"\s*+:\s*+"(?P<name>{NAME}+)"\s*+,\s*+{_ARGUMENTS_KEY.pattern}(?=\{{)'
)
_BARE_KEY = re.compile(r"(?<=[{,])\s*+([^\s{}\[\],:\"][^{}\[\],:\"]*+):")
_PYTHON_NONE = re.compile(r"(?<=[:,\[])\s*+None(?=\s*+[,}\]])")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ESCAPE_OR_STRAY = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|[\\\x00-\x1f]')
# A client sends a call back within a request, whose JSON may nest 200 deep.
_MAX_DEPTH = 128


class ParsedCall(NamedTuple):
    name: str
    arguments: str
    number: str = ""


def read_call(
    format: ToolFormat, body: str, tools: Mapping[str, str], *, is_marked: bool
) -> ParsedCall | None:
    """`tools` has each tool's schema as JSON text. Returns None for a malformed body."""
    for template in (format.body, *format.other_bodies):
        if match := _pattern(template).fullmatch(body.strip()):
            with suppress(ValueError, RecursionError):
                call = _checked(_read(format, match, tools))
                # With no marker, any JSON answer with a "name" would be a call.
                has_arguments = format.open or _ARGUMENTS_KEY.search(body)
                return call if is_marked or (call.name in tools and has_arguments) else None
    return None


def may_start_call(format: ToolFormat, character: str) -> bool:
    if format.kind.startswith("object"):
        return character in "{[,]"
    bodies = (format.body, *format.other_bodies)
    return any(body.lstrip()[0] in ("$", character) for body in bodies)


def match_head(format: ToolFormat, text: str) -> re.Match[str] | None:
    """Matches a call's body up to its first argument."""
    if format.kind.startswith("object"):
        return _OBJECT_HEAD.match(text)
    first = format.parameter.open if format.parameter else "{"
    heads = (_head(body, format.kind, first) for body in (format.body, *format.other_bodies))
    return next(filter(None, (head.match(text) for head in heads)), None)


def parameter_head(syntax: Parameter) -> re.Pattern[str]:
    return _pattern(syntax.open + syntax.head)


class ParameterValue:
    """The type of an argument whose syntax does not show it."""

    def __init__(self, head: re.Match[str], root: schemas.Schema) -> None:
        self.key, self._declared = head["key"].strip(), head.groupdict().get("string")
        self._schema, self._root = schemas.property_schema(root, self.key), root
        self._types = {"string"} if root == INPUT_SCHEMA else schemas.types_of(self._schema, root)
        self.is_container = "string" not in self._types or self._declared == "false"

    def is_string(self, start: str) -> bool:
        """Whether every value that starts like this is a string."""
        if self._declared:
            return self._declared == "true"
        types, start = self._types, start[:64].strip()
        if types == {"string"}:
            return True
        if len(start) <= len("false") or (types and "string" not in types):
            return False
        only_words = types and types <= {"string", "null", "boolean"}
        return bool(only_words) or start[0] not in '[{("-0123456789'

    def as_json(self, text: str) -> str:
        """A value is a string unless it reads as another type that its schema allows."""
        if self.is_string(text):
            return dump(text)
        written = repair_strings(text.strip())
        if self._declared:
            load(written)
            return written
        if schemas.names_string(self._schema, self._root, text):
            return dump(text)
        types = self._types
        others = types - {"string"} | ({"integer"} if "number" in types else set())
        with suppress(ValueError):
            kind = schemas.type_of(load(written))
            is_other = kind in others or (kind != "string" and "string" not in types)
            return written if is_other else dump(text)
        # Some templates, and so their models, write True, None and {'a': 1}.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, OverflowError):
            if others and schemas.type_of(value := ast.literal_eval(text.strip())) in others:
                return dump(value)
        return dump(text)


@cache
def _head(template: str, kind: str, first: str) -> re.Pattern[str]:
    before = _pattern(template.partition(f"${kind}")[0]).pattern
    return re.compile(rf"{before}\s*+(?={re.escape(first)})")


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


def _read(format: ToolFormat, match: re.Match[str], tools: Mapping[str, str]) -> ParsedCall:
    text = match["arguments"].strip()
    if format.kind == "objects" and text.startswith(("[", ",")):
        text = text[1:]
    if format.kind.startswith("object"):
        text = repair_strings(text)
        call = _from_object(load(text), text)
    else:
        call = ParsedCall(match["name"], text, match.groupdict().get("number", ""))
    text, schema = call.arguments, load(tools.get(call.name) or "{}")
    wrapper = format.parameter.open if format.parameter else "{"
    is_input = schema == INPUT_SCHEMA and text.strip() and not text.lstrip().startswith(wrapper)
    if is_input and not (format.parameter and wrapper in text):
        text = dump({"input": text})  # The model wrote a custom tool's text with no wrapper.
    elif format.parameter:
        text = _from_parameters(format.parameter, text, schema)
    elif format.quote:
        text = _from_bare(text, format.quote)
    return call._replace(arguments=repair_strings(text))


def _checked(call: ParsedCall) -> ParsedCall:
    if not (re.fullmatch(NAME, call.name) and isinstance(value := load(call.arguments), dict)):
        raise ValueError("not a name and an object")
    if depth_of(value) > _MAX_DEPTH:
        raise ValueError("nested too deep")
    dump(value).encode()  # An escape can make half a surrogate pair.
    return call


def _from_object(call: Any, text: str) -> ParsedCall:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("no name")
    field = next((each for each in ("arguments", "parameters") if each in call), "input")
    arguments = call.get(field)
    if call.keys() - {"name", field, "id", "type"}:
        raise ValueError("some arguments are under another key, and would be lost")
    if isinstance(arguments, str):
        return ParsedCall(call["name"], arguments)
    if arguments is not None and (key := _ARGUMENTS_KEY.search(text)):
        written, end = json.JSONDecoder().raw_decode(text, key.end())
        if written == arguments:  # The model's own text keeps every digit of a number.
            return ParsedCall(call["name"], text[key.end() : end])
    return ParsedCall(call["name"], dump({} if arguments is None else arguments))


def _from_parameters(syntax: Parameter, text: str, schema: schemas.Schema) -> str:
    head, position = parameter_head(syntax), 0
    members: dict[str, str] = {}
    while position < len(text):
        if not (match := head.match(text, position)):
            raise ValueError("not a parameter")
        end = text.index(syntax.close, match.end())
        value = text[match.end() : end].removeprefix(syntax.padding).removesuffix(syntax.padding)
        if syntax.open in value:
            raise ValueError("a parameter was left open")
        typed = ParameterValue(match, schema)
        key, member = typed.key, f"{dump(typed.key)}: {typed.as_json(value)}"
        if members.setdefault(key, member) != member:
            raise ValueError("a parameter has two values, and one would be lost")
        position = end + len(syntax.close)
    return f"{{{', '.join(members.values())}}}"


def _from_bare(text: str, quote: str) -> str:
    parts = text.split(quote)
    if len(parts) % 2 == 0:
        raise ValueError("a string was left open")
    parts[1::2] = map(dump, parts[1::2])
    parts[::2] = map(quote_keys, parts[::2])
    return "".join(parts)


def quote_keys(text: str) -> str:
    """Makes JSON of what stands between two strings of a call with bare keys."""
    text = _PYTHON_NONE.sub("null", text)
    return _BARE_KEY.sub(lambda key: dump(key[1].strip().strip("'")) + ":", text)


def repair_strings(text: str) -> str:
    """Escapes what models leave raw in JSON's strings: newlines, tabs and a regex's backslashes."""

    def repair(string: re.Match[str]) -> str:
        return _ESCAPE_OR_STRAY.sub(lambda each: each[1] or dump(each[0])[1:-1], string[0])

    return _STRING.sub(repair, text)


def depth_of(value: Any) -> int:
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in level for item in (each.values() if type(each) is dict else each)]
        depth += 1
    return depth


def load(text: str) -> Any:
    return json.loads(text, parse_constant=_refuse_constant)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
