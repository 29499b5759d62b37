"""The client's end of a Converse call: one turn at a time, each read as a stream of its own."""

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self, Unpack

import grpc

from draftwire.errors import DraftwireError
from draftwire.options import Options, Prompt, build_request
from draftwire.streams import AsyncStream, Stream
from draftwire.v1 import gateway_pb2


class _Turn:
    """Looks like a Generate call to a stream."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self.is_over = False

    def __iter__(self) -> Iterator[gateway_pb2.GenerateResponse]:
        while not self.is_over:
            yield self._unwrap(next(self._call, None))

    async def read(self) -> object:
        return grpc.aio.EOF if self.is_over else self._unwrap(await self._call.read())

    def cancel(self) -> None:
        if not self.is_over:
            self._call.cancel()

    def _unwrap(self, message: object) -> gateway_pb2.GenerateResponse:
        if not isinstance(message, gateway_pb2.ConverseResponse):
            raise DraftwireError(grpc.StatusCode.UNAVAILABLE, "the conversation has ended")
        self.is_over = message.response.HasField("finish")
        return message.response


class _Turns:
    def __init__(self, call: Any, send: Callable[[Any], None]) -> None:
        self._call = call
        self._send = send
        self._turn: _Turn | None = None

    def close(self) -> None:
        """Ends the conversation, and frees what the server holds for it."""
        self._call.cancel()
        self._send(None)

    def _start(self, prompt: Prompt, options: Options) -> _Turn:
        if self._call.done() or (self._turn and not self._turn.is_over):
            cause = "the conversation has ended" if self._call.done() else "the last turn is unread"
            raise DraftwireError(grpc.StatusCode.FAILED_PRECONDITION, cause)
        self._send(gateway_pb2.ConverseRequest(turn=build_request(prompt, options)))
        self._turn = _Turn(self._call)
        return self._turn


class Conversation(_Turns):
    """Each turn's prompt holds only what is new. A turn that fails or is cancelled ends it."""

    def __init__(self, method: Callable[[Iterator[Any]], Any]) -> None:
        outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        super().__init__(method(iter(outbox.get, None)), outbox.put)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        return Stream(self._start(prompt, options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncConversation(_Turns):
    """Conversation, for asyncio."""

    def __init__(self, method: Callable[[AsyncIterator[Any]], Any]) -> None:
        outbox: asyncio.Queue[Any] = asyncio.Queue()

        async def requests() -> AsyncIterator[Any]:
            while (request := await outbox.get()) is not None:
                yield request

        super().__init__(method(requests()), outbox.put_nowait)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        return AsyncStream(self._start(prompt, options))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
