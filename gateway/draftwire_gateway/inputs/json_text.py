"""Reads the JSON that a request carries as text: schemas, arguments and template variables."""

import json
from typing import Any

from pydantic_core import from_json

from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.outputs.call_syntax import load

MAX_JSON_BYTES = 256 << 10
MAX_JSON_DEPTH = 64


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
    if _depth(value) > MAX_JSON_DEPTH:
        raise too_deep
    return value


def read_arguments(text: str) -> dict[str, Any]:
    """Clients send back a call that was cut off, so that is read as far as it goes."""
    what = "the text of a tool call's arguments"
    try:
        return read_json_object(what, text or "{}", "messages")
    except InvalidRequest as error:
        try:
            start = from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
        except ValueError:
            raise error from None
        if "Extra data" in str(error):
            raise
        return read_json_object(what, json.dumps(start, ensure_ascii=False), "messages")


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in level for item in (each.values() if type(each) is dict else each)]
        depth += 1
    return depth
