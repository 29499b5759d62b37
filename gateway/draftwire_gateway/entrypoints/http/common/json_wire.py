"""Writes JSON responses, and errors in each API's shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from draftwire_gateway.errors import (
    INTERNAL_ERROR,
    PromptTooLong,
    RequestError,
    TargetFailure,
    Unauthenticated,
    UnknownModel,
)

Json = dict[str, Any]

# Output is ASCII, since some clients split an event stream at U+2028 and U+0085 too.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

NO_ROUTE = "other"
_REQUEST_ID = re.compile(r"[ -~]{1,256}")
_CODES = {
    UnknownModel: "model_not_found",
    Unauthenticated: "invalid_api_key",
    PromptTooLong: "context_length_exceeded",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_HEADERS: dict[type[Exception], dict[str, str]] = {
    Unauthenticated: {"www-authenticate": "Bearer"},
    # OpenAI's clients would otherwise take the request to more targets.
    TargetFailure: {"x-should-retry": "false"},
}


def echoed_headers(request: Request) -> dict[str, str]:
    request_id = request.headers.get("x-request-id", "")
    return {"x-request-id": request_id} if _REQUEST_ID.fullmatch(request_id) else {}


def json_response(
    request: Request, text: str, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(
        text, status, {**echoed_headers(request), **(headers or {})}, "application/json"
    )


def is_anthropic(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/v1/messages"))


def route_of(request: Request) -> str:
    """Returns the route's pattern, since the path itself is the client's text."""
    route = request.scope.get("route")
    return str(route.path_format) if route else NO_ROUTE


def error_body(request: Request, error: RequestError) -> Json:
    code = _CODES.get(type(error))
    return _error_body(request, error.http_status, error.detail, error.param, code)


def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # The router raises these for 404 and 405.
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        text = to_json(_error_body(request, error.status_code, message))
        return json_response(request, text, error.status_code, error.headers)
    # uvicorn drops the connection after any other exception, so the client must not reuse it.
    is_expected = isinstance(error, RequestError)
    headers = _HEADERS.get(type(error)) if is_expected else {"connection": "close"}
    error = as_request_error(error)
    return json_response(request, to_json(error_body(request, error)), error.http_status, headers)


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    return RequestError(INTERNAL_ERROR, cause=type(error).__name__)


def _error_body(
    request: Request, status: int, message: str, param: str | None = None, code: str | None = None
) -> Json:
    if is_anthropic(request):
        if code == "context_length_exceeded":  # Claude Code compacts its history on these words.
            message = f"prompt is too long: {message}"
        other = "api_error" if status >= 500 else "invalid_request_error"
        error: Json = {"type": _ANTHROPIC_TYPES.get(status, other), "message": message}
        if param == "thread":  # On this code, Anthropic's tool runner sends whole histories.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}
    kind = "server_error" if status >= 500 else "invalid_request_error"
    if status == 429:
        kind, code = "rate_limit_error", "rate_limit_exceeded"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
