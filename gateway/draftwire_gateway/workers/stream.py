"""The gateway's end of one long-lived stream of batches to a worker."""

import asyncio
import itertools
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc

from draftwire.v1 import draft_pb2, target_pb2

ResponseT = TypeVar("ResponseT", draft_pb2.ProposeResponse, target_pb2.VerifyResponse)

# What gRPC says of a peer that fell silent or was stopped. All else is taken for a crash.
_NO_CRASH = re.compile("timeout|timed out|cancelling all calls|shutdown", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Hop(Generic[ResponseT]):
    """One round trip. `response` is None if the stream ended, or the sender gave up waiting."""

    response: ResponseT | None
    sent_ns: int
    ended_ns: int

    @property
    def seconds(self) -> float:
        return (self.ended_ns - self.sent_ns) / 1e9

    def seconds_by_part(self) -> tuple[float, float, float]:
        """In the worker's queue, in its step, and on the wire."""
        assert self.response
        queue, compute = self.response.timings.queue_seconds, self.response.timings.compute_seconds
        return queue, compute, max(self.seconds - queue - compute, 0)


class BatchStream(Generic[ResponseT]):
    """gRPC's own task is the only writer, and one task of ours the only reader.

    Callers wait on futures, because cancelling a read or a write would cancel the whole call.
    """

    def __init__(self, method: Callable[[AsyncIterator[Any]], Any]) -> None:
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        self._in_flight: deque[tuple[int, int, asyncio.Future[Hop[ResponseT]]]] = deque()
        self._batch_ids = itertools.count(1)
        self._call = method(self._requests())
        self.is_open = True
        self.cause = ""  # Why it ended.
        self.has_crashed = False  # Whether a batch may have been that cause.
        self.begun_batch_id = 0  # See VerifyRequest.alone.
        self.on_close: Callable[[], None] = lambda: None
        self._reader = asyncio.create_task(self._read())

    def send(
        self, request: draft_pb2.ProposeRequest | target_pb2.VerifyRequest
    ) -> asyncio.Future[Hop[ResponseT]]:
        reply: asyncio.Future[Hop[ResponseT]] = asyncio.get_running_loop().create_future()
        now = time.time_ns()
        if self.is_open:
            request.batch_id = next(self._batch_ids)
            self._in_flight.append((request.batch_id, now, reply))
            self._outbox.put_nowait(request)
        else:
            reply.set_result(Hop(None, now, now))
        return reply

    def close(self, cause: str, *, as_crash: bool = False) -> None:
        """The worker then frees the stream's sequences."""
        if self.is_open:
            self.is_open, self.cause, self.has_crashed = False, cause, as_crash
            self._call.cancel()
            self._outbox.put_nowait(None)
            while self._in_flight:
                self._resolve_oldest(None)
            self.on_close()

    async def _requests(self) -> AsyncIterator[Any]:
        while (request := await self._outbox.get()) is not None:
            yield request

    async def _read(self) -> None:
        try:
            async for response in self._call:
                if not self._in_flight or self._in_flight[0][0] != getattr(response, "batch_id", 0):
                    self.close("it answered a batch out of turn")
                elif getattr(response, "begun", False):
                    self.begun_batch_id = response.batch_id
                else:
                    self._resolve_oldest(response)
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
            self.close(cause, as_crash=not _NO_CRASH.search(cause))
        finally:
            self.close("it closed the stream")

    def _resolve_oldest(self, response: ResponseT | None) -> None:
        _, sent_ns, reply = self._in_flight.popleft()
        if not reply.cancelled():
            reply.set_result(Hop(response, sent_ns, time.time_ns()))
