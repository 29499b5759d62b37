"""Why a request can fail, and the status that each API gives it."""

from grpc import StatusCode

# gRPC's details travel in a header, and a template's error can quote a whole message.
_MAX_DETAIL_LENGTH = 500
INTERNAL_ERROR = "the gateway failed; its log has the cause"


class RequestError(Exception):
    """The message is for the client. `param` is the field at fault, where that is known."""

    grpc_status = StatusCode.INTERNAL
    http_status = 500

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    @property
    def detail(self) -> str:
        return str(self)[:_MAX_DETAIL_LENGTH]


class InvalidRequest(RequestError):
    grpc_status = StatusCode.INVALID_ARGUMENT
    http_status = 400


class PromptTooLong(InvalidRequest):
    def __init__(self, limit: int, found: str) -> None:
        # OpenAI's words, which LiteLLM and other clients match on.
        super().__init__(f"This model's maximum context length is {limit} tokens, but {found}")


class Unauthenticated(RequestError):
    grpc_status = StatusCode.UNAUTHENTICATED
    http_status = 401


class OtherNumerics(RequestError):
    grpc_status = StatusCode.FAILED_PRECONDITION
    http_status = 409


class UnknownModel(RequestError):
    grpc_status = StatusCode.NOT_FOUND
    http_status = 404


class TooSlow(RequestError):
    grpc_status = StatusCode.DEADLINE_EXCEEDED
    http_status = 408


class TooLarge(RequestError):
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    http_status = 413


class Overloaded(RequestError):
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    http_status = 429


class Unavailable(RequestError):
    grpc_status = StatusCode.UNAVAILABLE
    http_status = 503


class NoTarget(Unavailable):
    """The request has had its wait, so a client should not try this gateway again for it."""


class TargetFailure(RequestError):
    pass
