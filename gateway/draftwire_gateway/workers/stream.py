"""The gateway's end of one long-lived stream of batches to a worker."""

import asyncio
import itertools
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Generic, NamedTuple

import grpc

from draftwire_gateway.batch import ResponseT, Rpc

# gRPC says one of these of a peer that fell silent or was stopped. All else is taken for a crash.
_NO_CRASH = re.compile("timeout|timed out|cancelling all calls|shutdown", re.IGNORECASE)


class Received(NamedTuple, Generic[ResponseT]):
    """One response. A message on the wire may hold several."""

    response: ResponseT
    hidden_states: Sequence[memoryview] = ()
    is_last: bool = True  # It is False if the same request will get another response.


class BatchStream(Generic[ResponseT]):
    """gRPC's own task is the only writer, and one task of ours the only reader.

    Replies go to callbacks, because cancelling a read or a write would cancel the whole call.
    """

    def __init__(
        self,
        channel: grpc.aio.Channel,
        method: str,
        parse: Callable[[bytes], list[Received[ResponseT]]],
        headers: tuple[tuple[str, str], ...] = (),
    ) -> None:
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._in_flight: deque[tuple[int, int, Callable[[Rpc[ResponseT]], object]]] = deque()
        self._batch_ids = itertools.count(1)
        call: Any = channel.stream_stream(method, response_deserializer=parse)
        self._call = call(self._requests(), metadata=headers)
        self.is_open = True
        self.cause = ""  # It says why the stream ended.
        self.has_crashed = False  # It is True if a batch may have crashed the worker.
        self.on_close: Callable[[], None] = lambda: None
        self._reader = asyncio.create_task(self._read())

    def send(
        self,
        request: Any,
        on_reply: Callable[[Rpc[ResponseT]], object],
        serialize: Callable[[Any], bytes] | None = None,
    ) -> None:
        """`on_reply` gets each response, and an Rpc without one if the stream ends first."""
        now = time.time_ns()
        if self.is_open:
            request.batch_id = next(self._batch_ids)
            self._in_flight.append((request.batch_id, now, on_reply))
            self._outbox.put_nowait(
                serialize(request) if serialize else request.SerializeToString()
            )
        else:
            on_reply(Rpc(None, now, now))

    def close(self, cause: str, *, as_crash: bool = False) -> None:
        """Ends the stream, which makes the worker free its sequences."""
        if self.is_open:
            self.is_open, self.cause, self.has_crashed = False, cause, as_crash
            self._call.cancel()
            self._outbox.put_nowait(None)
            while self._in_flight:
                _, sent_ns, on_reply = self._in_flight.popleft()
                on_reply(Rpc(None, sent_ns, time.time_ns()))
            self.on_close()

    async def _requests(self) -> AsyncIterator[bytes]:
        while (request := await self._outbox.get()) is not None:
            yield request

    async def _read(self) -> None:
        try:
            async for message in self._call:
                if message is None:
                    self.close("it sent a message that does not parse")
                for received in message or ():
                    self._deliver(received)
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
            self.close(cause, as_crash=not _NO_CRASH.search(cause))
        finally:
            self.close("it closed the stream")

    def _deliver(self, received: Received[ResponseT]) -> None:
        if not self._in_flight or self._in_flight[0][0] != received.response.batch_id:
            self.close("it answered a batch out of order")
            return
        (batch_id, sent_ns, on_reply), now = self._in_flight.popleft(), time.time_ns()
        if not received.is_last:
            self._in_flight.appendleft((batch_id, now, on_reply))
        on_reply(Rpc(received.response, sent_ns, now, received.hidden_states))
