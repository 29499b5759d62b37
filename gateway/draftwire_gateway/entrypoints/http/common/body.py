"""Reads a request's body and parses it, within limits."""

import asyncio
import codecs
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf.message import Message
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from draftwire_gateway.entrypoints.http.common.fields import Ignored
from draftwire_gateway.entrypoints.http.common.near_miss import MAX_NAME_LENGTH
from draftwire_gateway.errors import InvalidRequest, TooLarge, TooSlow
from draftwire_gateway.inputs.json_text import MAX_MARKS, has_too_many_marks, replace_half_pairs
from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_SECONDS = 60
# An agent sends every image that its tools have returned with each turn. This is Anthropic's limit.
MAX_BYTES_WITH_MEDIA = 32 << 20
_MAX_COMMAS = MAX_REQUEST_BYTES // 2
# These fields are only shown to the model or sent back. The others have to match exactly.
_PROSE = frozenset({"messages", "input", "system", "instructions", "prediction", "metadata"})


async def read_body(request: Request, limit: int) -> bytes:
    too_large = TooLarge(f"a request's body may have {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise TooSlow(f"the body did not arrive within {MAX_BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise InvalidRequest.of(None, "the body was cut short") from None
    return bytes(body)


def parse(body: bytes, schema: type[Body], ignored: Ignored | None = None) -> Body:
    """Adds to `ignored` the unknown fields and the providers' tools."""
    if has_too_many_marks([body], b"[{:"):
        raise TooLarge(f"a request's body may have {MAX_MARKS} opening brackets and colons")
    if len(body) > MAX_REQUEST_BYTES and body.count(b",") > _MAX_COMMAS:
        raise TooLarge(f"a request's body may have {_MAX_COMMAS} commas")
    try:
        value = _load(body.removeprefix(codecs.BOM_UTF8), schema)
    except ValueError as error:
        raise InvalidRequest.of(None, f"the body is not valid JSON: {error}") from error
    try:
        return schema.model_validate(value, context=ignored)
    except ValidationError as error:
        raise _first_fault(error) from error


def check_size(message: Message) -> None:
    """Once its media is left out, a request has the same limit as over gRPC."""
    if message.ByteSize() > MAX_REQUEST_BYTES:
        raise TooLarge(f"a request may have {MAX_REQUEST_BYTES} bytes besides its media")


def _load(body: bytes, schema: type[BaseModel]) -> Any:
    """A history may have half a surrogate pair or NaN, or every later turn would fail too."""
    with suppress(ValueError):
        return from_json(body, allow_inf_nan=False)
    # A field that has either differs between two readings with different replacements.
    value, other = (from_json(replace_half_pairs(body.decode(), each)) for each in "\ufffd\ufffc")
    for name in (field.alias or name for name, field in schema.model_fields.items()):
        if (
            type(value) is dict
            and name not in _PROSE
            and _differs(value.get(name), other.get(name))
        ):
            raise InvalidRequest.of(name, f"{name}: half a surrogate pair or NaN is not valid JSON")
    return value


def _differs(first: Any, second: Any) -> bool:
    """Clients cut a tool's long description too, so that may differ."""
    if isinstance(first, dict):
        names = first.keys() - {"description"}
        return first.keys() != second.keys() or any(_differs(first[n], second[n]) for n in names)
    return any(map(_differs, first, second)) if isinstance(first, list) else bool(first != second)


def _first_fault(error: ValidationError) -> InvalidRequest:
    fault = error.errors(include_url=False, include_input=False)[0]
    steps, problem, given = fault["loc"], fault["msg"].removeprefix("Value error, "), ""
    if fault["type"] == "unsupported":
        steps, given = (*steps, fault["ctx"]["field"]), fault["ctx"]["given"]
    elif fault["type"] == "model_type":  # pydantic's own message would name our class.
        problem = "Input should be an object"
    path = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:MAX_NAME_LENGTH]}"
        for step in steps
        if step != ""
    ).removeprefix(".")
    where, problem = path or "the body", problem[:1].lower() + problem[1:]
    if not given:
        return InvalidRequest.of(path or None, f"{where}: {problem}")
    cause = f"{where}: the value {problem}"
    return InvalidRequest(f"{where}: {given!r} {problem}", param=path, cause=cause)
