"""Writes the grammar of tool calls in a family's own syntax.

llguidance holds JSON to a schema. Where arguments are not JSON, the schema is followed here, down
to the values that are.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark

from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats import schemas
from draftwire_gateway.formats.schemas import Schema
from draftwire_gateway.formats.strings import STRING_FORMATS
from draftwire_gateway.formats.tools import INPUT_SCHEMA, PLACEHOLDER, Parameter, ToolFormat
from draftwire_gateway.inputs.custom_tools.terminal import write_input
from draftwire_gateway.inputs.lark import Lark, either, quoted

_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_SPACE = r"[ \n]{0,9}"
_TYPES = ("string", "number", "boolean", "null", "array", "object")
# Qwen3.5's template writes True and None, so a mask against them would hide the model's choice.
_PYTHON_SPELLINGS = {"boolean": (True, False), "null": (None,)}
_UNENFORCED = {
    "": ("allOf", "oneOf", "not", "if"),
    "object": (
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
    "array": ("prefixItems", "contains", "uniqueItems"),
}


def write_calls(
    lark: Lark,
    format: ToolFormat,
    tools: Mapping[str, Schema],
    inputs: Mapping[str, str],
    several: bool,
    after: str = "",
) -> str:
    """Writes all that follows `first_marker`, or else the tag `after` in the first call's body.

    `inputs` has the custom tools' grammars.
    """

    def any_call(format: ToolFormat) -> str:
        calls = (_call(lark, format, name, tools[name], inputs.get(name, "")) for name in tools)
        return lark.rule(either(calls))

    call = any_call(format)
    if format.kind == "objects":
        more = f'(", " {call})*' if several else ""
        return rf'/ ?\[/ {call} {more} "]" {lark.literal(format.section[1])}'
    section_open, section_close = format.section
    opening = (section_open + format.open).removeprefix(first_marker(format))
    more = ""
    if several and format.separator is not None:
        more = f"({lark.literal(format.separator + format.open)} {call})*"
        more += f" {quoted(format.separator)}?" if format.last_separator else ""
    if after:
        call = any_call(replace(format, body=format.body.partition(after)[2]))
    return f"{lark.literal(opening)} {call} {more} {lark.literal(section_close)}"


def first_marker(format: ToolFormat) -> str:
    return format.section[0].strip() or format.open


def _call(lark: Lark, format: ToolFormat, name: str, schema: Schema, grammar: str) -> str:
    text = ""
    if grammar:
        is_json = not (format.parameter or format.quote)
        schema, text = INPUT_SCHEMA, write_input(lark, name, grammar, in_json=is_json)
    json_object = f'{{"name": "{name}", "{format.arguments_key}": $json}}'
    body = re.sub(r"\$objects?", lambda _: json_object, format.body).replace("$name", name)
    parts = []
    for index, part in enumerate(PLACEHOLDER.split(body + format.close)):
        if index % 2 == 0:
            parts.append(lark.literal(part))
        elif part == "number":
            parts.append("/[0-9]{1,4}/")
        elif part == "json" and text:
            parts.append(lark.terminal(rf'/\{{{_SPACE}"input": ?"/ {text} /"{_SPACE}\}}/'))
        elif part == "json":
            parts.append(lark.json({"type": "object"} | schema))
        else:
            try:
                parts.append(_Arguments(lark, format, name, schema, text).write())
            except (TypeError, AttributeError, ValueError, RecursionError) as error:
                raise InvalidRequest(f"cannot follow the schema of {name}: {error}") from error
    return " ".join(parts)


class _Arguments:
    """Arguments come in the order that the template shows them in, and none that is not listed."""

    def __init__(self, lark: Lark, format: ToolFormat, name: str, root: Schema, text: str) -> None:
        """`text` is a terminal that its strings must match, or empty."""
        self._lark, self._format, self._root, self._text = lark, format, root, text
        self._prefix = lark.rule(quoted(name))
        self._bare_rules: dict[str, str] = {}

    def write(self) -> str:
        objects = self._alternatives({"type": "object"} | self._root)
        if not (parameter := self._format.parameter):
            return either(map(self._bare_alternative, objects))
        return either(
            self._members(each, lambda key, value: self._parameter(parameter, key, value), "")
            for each in objects
        )

    def _alternatives(self, schema: Any) -> list[Schema]:
        """Schemas of one type each, with no reference or union at the top."""
        schema = {} if schema is True else dict(schema)
        if len(schema.get("allOf", ())) == 1:
            return self._alternatives(schema.pop("allOf")[0] | schema)
        if reference := schema.pop("$ref", None):
            if (target := schemas.follow(reference, self._root)) is None:
                raise ValueError(f"{reference} is not within it")
            return self._alternatives(({} if target is True else target) | schema)
        if options := schema.pop("anyOf", None):
            found: list[Schema] = []
            for option in options:
                found += self._alternatives(schema | ({} if option is True else option))
                if len(found) > 1024:
                    raise ValueError("a value has over 1024 alternatives")
            return found
        _refuse_unenforced(schema, "")
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if "enum" in schema:
            values = schema["enum"]
            kinds = dict.fromkeys(map(schemas.type_of, values))
            return [
                {"type": kind, "enum": [each for each in values if schemas.type_of(each) == kind]}
                for kind in kinds
            ]
        types = schema.get("type", _TYPES)
        return [schema | {"type": each} for each in ([types] if isinstance(types, str) else types)]

    def _members(
        self, schema: Schema, member: Callable[[str | None, Any], str], separator: str
    ) -> str:
        _refuse_unenforced(schema, "object")
        rule, required = self._lark.rule, schema.get("required", [])
        others = schema.get("additionalProperties", True)
        listed = {k: v for k, v in schema.get("properties", {}).items() if v is not False}
        listed |= {key: others for key in required if key not in listed}
        if not listed and others is not False:
            free = rule(member(None, others))
            return f"({free} ({separator} {free})*)?"
        keys = sorted(listed, key=str.lower) if self._format.quote else list(listed)
        # What may come from each member on, as the first one written and after another.
        as_first = after_another = rule("")
        for key in reversed(keys):
            this = rule(member(key, listed[key]))
            first, later = f"{this} {after_another}", f"{separator} {this} {after_another}"
            if key not in required:
                first, later = f"{first} | {as_first}", f"{later} | {after_another}"
            as_first, after_another = rule(first), rule(later)
        return as_first

    def _parameter(self, syntax: Parameter, key: str | None, schema: Any) -> str:
        lark, forms = self._lark, []
        end = syntax.padding + syntax.close
        for each in self._alternatives(schema):
            is_string = each["type"] == "string"
            head = syntax.open + syntax.head.replace("$string", json.dumps(is_string))
            before, after = (head + syntax.padding).split("$key")
            if key is None:
                start = f"{lark.literal(before)} {_FREE_KEY} {lark.literal(after)}"
            else:
                start = lark.literal(before + key + after)
            if is_string:
                value = lark.then(self._string(each, (syntax.open, syntax.close)), end)
            else:
                python = (
                    _PYTHON_SPELLINGS.get(each["type"], ()) if "$string" not in syntax.head else ()
                )
                allowed = [repr(one) for one in python if one in each.get("enum", python)]
                value = f"{either([self._json(each), *map(quoted, allowed)])} {lark.literal(end)}"
            forms.append(f"{start} {value}")
        return f"{either(forms)} {lark.literal(syntax.after)}"

    def _json(self, schema: Schema) -> str:
        if '"$ref"' in json.dumps(schema):
            text = json.dumps(schema | {"$defs": {"root": self._root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._lark.json(schema)

    def _string(self, schema: Schema, markers: Iterable[str]) -> str:
        if "enum" in schema:
            return self._lark.terminal(either(map(quoted, schema["enum"])))
        conditions = [self._lark.text_without(markers), *filter(None, [self._text])]
        if schema.keys() & {"minLength", "maxLength"}:
            conditions.append(f"/(?s:.){_repeat(schema, 'minLength', 'maxLength')}/")
        if name := schema.get("format"):
            if name not in STRING_FORMATS:
                raise ValueError(f"this model's tool calls cannot be held to the format {name}")
            conditions.append(f"/{regex_to_lark(STRING_FORMATS[name], '')}/")
        if pattern := schema.get("pattern"):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            conditions.append(f"/{before}(?:{inner}){after}/")
        return self._lark.terminal(" & ".join(conditions))

    def _bare(self, schema: Any) -> str:
        """A rule with a name, since a schema may refer to itself."""
        if (text := json.dumps(schema)) not in self._bare_rules:
            self._bare_rules[text] = name = f"{self._prefix}_{len(self._bare_rules)}"
            self._lark.define(name, either(map(self._bare_alternative, self._alternatives(schema))))
        return self._bare_rules[text]

    def _bare_alternative(self, schema: Schema) -> str:
        lark, quote, kind = self._lark, self._format.quote, schema["type"]
        if kind == "string":
            return f"{lark.literal(quote)} {lark.then(self._string(schema, [quote]), quote)}"
        if kind not in ("object", "array"):
            return self._json(schema)
        if "enum" in schema:
            raise ValueError(
                "this model's tool calls cannot be held to an enum of lists or objects"
            )
        if kind == "object":
            return f'"{{" {self._members(schema, self._bare_member, quoted(","))} "}}"'
        _refuse_unenforced(schema, "array")
        if (most := schema.get("maxItems")) == 0:
            return '"[" "]"'
        item, least = self._bare(schema.get("items", True)), schema.get("minItems", 0)
        bounds = {"least": max(least - 1, 0)} | ({} if most is None else {"most": most - 1})
        more = "" if most == 1 else f'("," {item}){_repeat(bounds, "least", "most")}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _bare_member(self, key: str | None, schema: Any) -> str:
        start = f'{_FREE_KEY} ":"' if key is None else quoted(f"{key}:")
        if key is not None and not re.fullmatch(r"[\w$@.-]+", key):
            start = self._lark.literal(f"{self._format.quote}{key}{self._format.quote}:")
        return f"{start} {self._bare(schema)}"


def _repeat(schema: Schema, least: str, most: str) -> str:
    return f"{{{int(schema.get(least, 0))},{int(schema[most]) if most in schema else ''}}}"


def _refuse_unenforced(schema: Schema, kind: str) -> None:
    for keyword in _UNENFORCED[kind]:
        if schema.get(keyword, False) is not False:
            raise ValueError(f"this model's tool calls cannot be held to {keyword}")
