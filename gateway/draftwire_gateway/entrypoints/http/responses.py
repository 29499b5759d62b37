"""JSON on the wire, errors in OpenAI's shape among it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from draftwire_gateway.errors import RequestError, TargetFailure, Unauthenticated, UnknownModel

Json = dict[str, Any]

# ASCII only: some clients split an event stream at U+2028 and U+0085 as well as at line feeds.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

_REQUEST_ID = re.compile(r"[ -~]{1,256}")
_CODES = {UnknownModel: "model_not_found", Unauthenticated: "invalid_api_key"}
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


def error_json(error: RequestError) -> str:
    return _error_json(error.http_status, error.detail, error.param, _CODES.get(type(error)))


def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # The router's 404 and 405.
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        text = _error_json(error.status_code, message)
        return json_response(request, text, error.status_code, error.headers)
    # uvicorn drops the connection after any other exception, so the client must not reuse it.
    is_expected = isinstance(error, RequestError)
    headers = _HEADERS.get(type(error)) if is_expected else {"connection": "close"}
    error = as_request_error(error)
    return json_response(request, error_json(error), error.http_status, headers)


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    return RequestError("the gateway failed; its log has the cause")


def _error_json(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> str:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    if status == 429:
        kind, code = "rate_limit_error", "rate_limit_exceeded"
    return to_json({"error": {"message": message, "type": kind, "param": param, "code": code}})
