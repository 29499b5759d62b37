"""Reads a request's body and parses it, within limits."""

import asyncio
import codecs
from typing import TypeVar

from google.protobuf.message import Message
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from draftwire_gateway.entrypoints.http.common.fields import Ignored
from draftwire_gateway.entrypoints.http.common.near_miss import MAX_NAME_LENGTH
from draftwire_gateway.errors import InvalidRequest, TooLarge, TooSlow
from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_SECONDS = 60
# An agent sends every image that its tools have returned with each turn. This is Anthropic's limit.
MAX_BYTES_WITH_MEDIA = 32 << 20
# The parser holds the GIL, and arrays, objects and keys are what it is slow to make. Counting their
# marks is quick, though it counts those in strings too.
MAX_MARKS = 200_000
_MAX_COMMAS = MAX_REQUEST_BYTES // 2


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
    if sum(map(body.count, b"[{:")) > MAX_MARKS:
        raise TooLarge(f"a request's body may have {MAX_MARKS} opening brackets and colons")
    if len(body) > MAX_REQUEST_BYTES and body.count(b",") > _MAX_COMMAS:
        raise TooLarge(f"a request's body may have {_MAX_COMMAS} commas")
    try:
        # Unlike the standard parser, this one refuses lone surrogates and deep nesting.
        value = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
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
