"""The client's end of a Converse call: one turn at a time, each read as a stream of its own."""

import asyncio
import queue
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, Self, TypeVar, Unpack

import grpc

from draftwire.client.gateways import Attempts, Gateways
from draftwire.client.interrupts import Shielded
from draftwire.client.options import Options, Prompt, build_request
from draftwire.client.streams import AsyncStream, Stream
from draftwire.errors import DraftwireError
from draftwire.v1 import gateway_pb2

StreamT = TypeVar("StreamT", Stream, AsyncStream)
Put = Callable[[gateway_pb2.ConverseRequest | None], None]


class _Turn:
    """One turn of a Converse call, with the interface of a Generate call."""

    def __init__(self, call: Any, replayed_turns: int) -> None:
        self._call = call
        self._finishes_left = replayed_turns + 1

    def __iter__(self) -> Iterator[gateway_pb2.GenerateResponse]:
        while self._finishes_left:
            if response := self._unwrap(next(self._call, None)):
                yield response

    async def read(self) -> object:
        while self._finishes_left:
            if response := self._unwrap(await self._call.read()):
                return response
        return grpc.aio.EOF

    def cancel(self) -> None:
        if self._finishes_left:
            self._call.cancel()

    def _unwrap(self, message: object) -> gateway_pb2.GenerateResponse | None:
        """Returns None for the events of a replayed turn."""
        if not isinstance(message, gateway_pb2.ConverseResponse):
            raise DraftwireError(grpc.StatusCode.UNAVAILABLE, "the conversation has ended")
        is_own = self._finishes_left == 1
        self._finishes_left -= message.response.HasField("finish")
        return message.response if is_own else None


class _Turns(ABC):
    """After a failover, it resends the earlier turns with their tokens, so none is regenerated."""

    def __init__(self, gateways: Gateways) -> None:
        self._gateways = gateways
        self._call: Any = None
        self._put: Put = lambda _: None
        self._earlier: list[gateway_pb2.GenerateRequest] = []
        self._latest: Stream | AsyncStream | None = None
        self._is_closed = False

    def close(self) -> None:
        """Ends the conversation, and frees what the server holds for it."""
        self._is_closed = True
        if self._latest:
            self._latest.cancel()
        self._hang_up()

    @abstractmethod
    def _outbox(self) -> tuple[object, Put]:
        """Returns a call's request iterator, and a function that adds to it. None ends it."""

    def _start(self, kind: type[StreamT], prompt: Prompt, options: Options) -> StreamT:
        request, latest = build_request(prompt, options), self._latest
        is_unfinished = latest and "finish" not in latest._events
        if self._is_closed or is_unfinished:
            has_ended = self._is_closed or self._call.done()
            cause = "the conversation has ended" if has_ended else "the last turn is unread"
            raise DraftwireError(grpc.StatusCode.FAILED_PRECONDITION, cause)
        if latest:
            self._earlier.append(latest._resume_request())
            self._earlier[-1].resume.ClearField("prompt_token_ids")  # The server rebuilds them.
        attempts = Attempts(self._gateways)
        self._latest = stream = kind(request, partial(self._send, attempts), attempts)
        return stream

    def _send(self, attempts: Attempts, request: gateway_pb2.GenerateRequest) -> _Turn:
        replayed = []
        if self._call is None or self._call.done():
            self._hang_up()
            requests, self._put = self._outbox()
            self._call, replayed = attempts.call("Converse", requests), self._earlier
        for turn in (*replayed, request):
            self._put(gateway_pb2.ConverseRequest(turn=turn))
        return _Turn(self._call, len(replayed))

    def _hang_up(self) -> None:
        if self._call is not None:
            self._call.cancel()
        self._put(None)


class Conversation(_Turns):
    """Each turn's prompt holds only what is new. A turn that fails or is cancelled ends it."""

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        return self._start(Stream, prompt, options)

    def close(self) -> None:
        """Ends the conversation, and frees what the server holds for it."""
        Shielded(super().close).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _outbox(self) -> tuple[object, Put]:
        outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        return iter(outbox.get, None), outbox.put


class AsyncConversation(_Turns):
    """Conversation, for asyncio."""

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        return self._start(AsyncStream, prompt, options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _outbox(self) -> tuple[object, Put]:
        outbox: asyncio.Queue[Any] = asyncio.Queue()

        async def requests() -> AsyncIterator[Any]:
            while (request := await outbox.get()) is not None:
                yield request

        return requests(), outbox.put_nowait
