"""What every API's reply has: an id, the events that it takes, and ways to send."""

import secrets
from abc import ABC, abstractmethod
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import echoed_headers, error_response
from draftwire_gateway.entrypoints.http.common.options import GenerationBody
from draftwire_gateway.entrypoints.http.common.usage import Usage
from draftwire_gateway.errors import RequestError
from draftwire_gateway.served_model import ServedModel

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Otherwise nginx would hold the tokens back.
}


class Exchange(NamedTuple):
    """An HTTP request, and what it was read as."""

    request: Request
    body: GenerationBody
    messages: list[gateway_pb2.GenerateRequest]  # One for each prompt.
    model: ServedModel


class Reply(ABC):
    """Takes each prompt's events in order, and then one `end` or `fail`."""

    send: Send  # Set once the server asks for the response.

    def __init__(self, exchange: Exchange, id_prefix: str) -> None:
        self.request, self.body, self.messages, self._model = exchange
        self._id = id_prefix + secrets.token_hex(16)
        self._usage = Usage()
        self._has_begun = False
        header = echoed_headers(self.request).get("x-request-id")
        for message in self.messages:
            message.request_id = header or self.body.request_id or self._id
            if message.chat.tools:  # A whole reply asks too, so that it equals the streamed one.
                message.chat.stream_tool_calls = True

    async def start(self, prompt: int, start: gateway_pb2.Start) -> None:
        self._usage.start(prompt, start)

    async def echo(self, prompt: int, echo: gateway_pb2.Echo) -> None:
        """Only the APIs that can ask for an echo implement this."""
        raise NotImplementedError

    async def keep_alive(self) -> None:  # noqa: B027
        """Runs beside the request until that ends."""

    @abstractmethod
    async def chunk(self, index: int, chunk: gateway_pb2.Chunk) -> None: ...

    @abstractmethod
    async def finish(self, index: int, finish: gateway_pb2.Finish) -> None: ...

    @abstractmethod
    async def end(self) -> None: ...

    async def fail(self, error: RequestError) -> None:
        await self._respond(error_response(self.request, error))

    async def _respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self.send)

    async def _begin(self, headers: dict[str, str]) -> None:
        headers = headers | echoed_headers(self.request)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": 200, "headers": raw})
        self._has_begun = True

    async def _write(self, data: bytes, *, more: bool = True) -> None:
        await self.send({"type": "http.response.body", "body": data, "more_body": more})
