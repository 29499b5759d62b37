"""Why a request can fail, and the status that each API gives it."""

from traceback import walk_tb
from typing import Self

from grpc import StatusCode

from draftwire.rpc import MAX_DETAIL_LENGTH

INTERNAL_ERROR = "the gateway failed; its log has the cause"


class RequestError(Exception):
    """The message is for the client, and `param` is the field at fault, where that is known.

    `cause` is for the log, so it has none of the request's text.
    """

    grpc_status = StatusCode.INTERNAL
    http_status = 500
    may_quote_request = True

    def __init__(self, message: str, *, param: str | None = None, cause: str = "") -> None:
        super().__init__(message)
        self.param = param
        self._cause = cause or ("" if self.may_quote_request else message)

    @classmethod
    def of(cls, param: str | None, message: str) -> Self:
        """Makes an error whose message has none of the request's text, and so can be logged."""
        return cls(message, param=param, cause=message)

    @property
    def cause(self) -> str:
        """A message that may quote the request is replaced by the name of the check that failed."""
        cause = self._cause or type(self).__name__
        if not self._cause and (frames := list(walk_tb(self.__traceback__))):
            frame, _ = frames[-1]
            cause += f" from {frame.f_globals['__name__']}.{frame.f_code.co_qualname}"
        return cause if (self.param or "") in cause else f"{self.param}: {cause}"

    @property
    def detail(self) -> str:
        return str(self)[:MAX_DETAIL_LENGTH]


class InvalidRequest(RequestError):
    grpc_status = StatusCode.INVALID_ARGUMENT
    http_status = 400


class PromptTooLong(InvalidRequest):
    may_quote_request = False

    def __init__(self, limit: int, found: str) -> None:
        # LiteLLM and other clients match on these words of OpenAI's.
        super().__init__(f"This model's maximum context length is {limit} tokens, but {found}")


class Unauthenticated(RequestError):
    grpc_status = StatusCode.UNAUTHENTICATED
    http_status = 401
    may_quote_request = False


class Forbidden(RequestError):
    grpc_status = StatusCode.PERMISSION_DENIED
    http_status = 403
    may_quote_request = False


class Aborted(RequestError):
    grpc_status = StatusCode.ABORTED
    http_status = 503
    may_quote_request = False


class OtherNumerics(RequestError):
    grpc_status = StatusCode.FAILED_PRECONDITION
    http_status = 409


class UnknownModel(RequestError):
    grpc_status = StatusCode.NOT_FOUND
    http_status = 404


class TooSlow(RequestError):
    grpc_status = StatusCode.DEADLINE_EXCEEDED
    http_status = 408
    may_quote_request = False


class TooLarge(RequestError):
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    http_status = 413
    may_quote_request = False


class Overloaded(RequestError):
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    http_status = 429
    may_quote_request = False


class Unavailable(RequestError):
    grpc_status = StatusCode.UNAVAILABLE
    http_status = 503
    may_quote_request = False


class NoTarget(Unavailable):
    """The request has had its wait, so a client should not try this gateway again for it."""


class TargetFailure(RequestError):
    """The request failed in a target's pass, or crashed two targets."""
