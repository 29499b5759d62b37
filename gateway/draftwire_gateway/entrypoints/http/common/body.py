"""Reads a request's body and parses it, within limits."""

import asyncio
import codecs
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from draftwire_gateway.errors import InvalidRequest, TooLarge, TooSlow
from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_SECONDS = 60
# The parser holds the GIL, and arrays, objects and keys are what it is slow to make. Counting their
# marks is quick, though it counts those in strings too.
MAX_MARKS = 200_000
_MAX_NAME_LENGTH = 100


async def read_body(request: Request) -> bytes:
    too_large = TooLarge(f"a request's body may have {MAX_REQUEST_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_REQUEST_BYTES:
                    raise too_large
    except TimeoutError:
        raise TooSlow(f"the body did not arrive within {MAX_BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise InvalidRequest("the body was cut short") from None
    return bytes(body)


def parse(body: bytes, schema: type[Body]) -> Body:
    if sum(map(body.count, b"[{:")) > MAX_MARKS:
        raise TooLarge(f"a request's body may have {MAX_MARKS} opening brackets and colons")
    try:
        # Unlike the standard parser, this one refuses lone surrogates and deep nesting.
        value = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from error
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise _first_fault(error) from error


def _first_fault(error: ValidationError) -> InvalidRequest:
    fault = error.errors(include_url=False, include_input=False)[0]
    steps, problem = fault["loc"], fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "unsupported":
        steps = (*steps, fault["ctx"]["field"])
    elif fault["type"] == "model_type":  # pydantic's own words name our class.
        problem = "Input should be an object"
    path = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_NAME_LENGTH]}" for step in steps
    ).removeprefix(".")
    return InvalidRequest(
        f"{path or 'the body'}: {problem[:1].lower()}{problem[1:]}", param=path or None
    )
