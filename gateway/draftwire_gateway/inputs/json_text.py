"""Reads the JSON that a request carries as text: schemas, arguments and template variables."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.outputs.call_syntax import depth_of, load

MAX_JSON_BYTES = 256 << 10
MAX_JSON_DEPTH = 64
# A parser holds the GIL, and arrays, objects and their members are what it is slow to make.
MAX_MARKS = 200_000

_START, _HIGH, _LOW = r"\\u[dD]", "[89abAB][0-9a-fA-F]{2}", "[c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rf"{_START}(?:{_HIGH}(?!{_START}{_LOW})|(?<!{_START}{_HIGH}...){_LOW})")


def read_json_object(what: str, text: str, param: str) -> dict[str, Any]:
    def refusal(problem: str, detail: str = "") -> InvalidRequest:
        return InvalidRequest(f"{what} {problem}{detail}", param=param, cause=f"a text {problem}")

    if (size := len(text.encode())) > MAX_JSON_BYTES:
        raise refusal(f"may have {MAX_JSON_BYTES} bytes, not {size}")
    too_deep = refusal(f"may nest {MAX_JSON_DEPTH} levels deep")
    try:
        value = load(text.removeprefix("\ufeff"))
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise refusal("is not JSON", f": {error}") from error
    if not isinstance(value, dict):
        raise refusal("must be a JSON object")
    if depth_of(value) > MAX_JSON_DEPTH:
        raise too_deep
    return value


def read_arguments(text: str) -> dict[str, Any]:
    """Never refuses, since a client sends back whatever a model wrote with every later turn."""
    with suppress(ValueError, RecursionError):
        value = _load_start(replace_half_pairs(text.removeprefix("\ufeff").lstrip() or "{}"))
        if isinstance(value, dict | None) and depth_of(value) <= MAX_JSON_DEPTH:
            return value or {}
    return {"unparsed_arguments": text}


def has_too_many_marks(texts: Sequence[bytes], marks: bytes) -> bool:
    """Counts these characters outside the strings of JSON texts, without parsing them."""

    def is_over(texts: Iterable[bytes]) -> bool:
        return sum(text.count(mark) for text in texts for mark in marks) > MAX_MARKS

    return is_over(texts) and is_over(map(_without_strings, texts))


def replace_half_pairs(text: str, replacement: str = "\ufffd") -> str:
    """JavaScript escapes half a surrogate pair when it cuts a string within an emoji."""
    # An escaped backslash starts no escape, so it is hidden as a character that no text has.
    return _HALF_PAIR.sub(replacement, text.replace("\\\\", "\ud800")).replace("\ud800", "\\\\")


def _without_strings(text: bytes) -> bytes:
    """To stay quick, it stops after as many as a text within the limit is likely to have."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    return b"".join(unescaped.split(b'"', 4 * MAX_MARKS)[::2])


def _load_start(text: str) -> Any:
    """Reads JSON that was cut off as far as it goes."""
    try:
        return json.loads(text + " ", strict=False)
    except json.JSONDecodeError as error:
        if error.pos < len(text) and not error.msg.startswith("Unterminated"):
            raise
        return from_json(text, allow_partial="trailing-strings")
