"""What the draft and target services share: one model thread, fed by streams of batches."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from draftwire.errors import DeviceLost
from draftwire.inbox import Inbox, Letter
from draftwire.rpc import Endpoint, Server, Service
from draftwire.sequence_table import MAX_BATCH_ENTRIES, SequenceTable
from draftwire.tracing import Tracing, parse_traceparent
from draftwire.v1 import common_pb2, target_pb2
from draftwire.watchdog import Watchdog, end_worker

# At most, for word that a step begins to go out. A peer that reads nothing must not hold it up.
_ANNOUNCE_SECONDS = 0.1
_MAX_TRACEPARENT_LENGTH = 256

Write = Callable[[Any], Awaitable[None]]


class Worker(Protocol):
    sequences: SequenceTable

    def fit_one_step(self, requests: Sequence[Any]) -> bool:
        """Called between steps, on requests that are not checked yet."""

    def run(self, batches: Sequence[tuple[int, Any]]) -> Sequence[Any]:
        """Answers each stream's ProposeRequest or VerifyRequest, all in one step."""


WorkerT = TypeVar("WorkerT", bound=Worker)


class WorkerHost(Generic[WorkerT]):
    """Loads a worker and runs its batches, all on one thread.

    The worker then needs no locks, and OpenMP keeps one team of threads instead of one per caller.
    """

    def __init__(
        self, load: Callable[[], WorkerT], tracing: Tracing, span_name: str, watchdog: Watchdog
    ) -> None:
        self._load = load
        self._tracing = tracing
        self._span_name = span_name
        self._watchdog = watchdog
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._loaded: asyncio.Future[WorkerT] = asyncio.get_running_loop().create_future()
        self._inbox = Inbox(lambda requests: self._loaded.result().fit_one_step(requests))
        self._stream_numbers = itertools.count()
        self._status = common_pb2.WorkerStatus(worker_id=secrets.token_hex(8))
        self._stream_ended = asyncio.Event()

    @asynccontextmanager
    async def serving(self, server: Server, endpoint: Endpoint) -> AsyncIterator[Service]:
        """Listens before it loads, so that a busy port fails at once and probes get an answer."""
        address = await server.start(endpoint)
        steps = asyncio.create_task(self._run_steps())
        try:
            self._loaded.set_result(await asyncio.wrap_future(self._thread.submit(self._load)))
            await server.set_serving(True)
            yield Service(address, partial(self._drain, server))
        finally:
            self._status.draining = True
            await server.stop()
            steps.cancel()

    async def worker(self) -> WorkerT:
        """Waits for the load, which a cancelled caller must not cancel."""
        return await asyncio.shield(self._loaded)

    def status(self) -> common_pb2.WorkerStatus:
        self._status.overdue_seconds = self._watchdog.overdue_seconds
        return self._status

    async def answer(self, requests: AsyncIterator[Any], write: Write) -> None:
        """Serves one stream, and frees its sequences however it ends."""
        worker = await self.worker()
        stream = next(self._stream_numbers)
        self._status.streams += 1
        try:
            async for request in requests:
                response = await self._wait_for_step(stream, request, write)
                finished_ns = time.time_ns()
                await write(response)
                self._record_spans(request, response, finished_ns)
        finally:
            self._inbox.forget(stream)
            self._thread.submit(worker.sequences.release_stream, stream)
            self._status.streams -= 1
            self._stream_ended.set()

    async def _wait_for_step(self, stream: int, request: Any, write: Write) -> Any:
        letter, writing = Letter(stream, request), list[asyncio.Future[None]]()

        async def announce() -> None:
            begun = target_pb2.VerifyResponse(batch_id=request.batch_id, begun=True)
            writing.append(asyncio.ensure_future(write(begun)))
            await asyncio.wait(writing, timeout=_ANNOUNCE_SECONDS)

        if isinstance(request, target_pb2.VerifyRequest) and request.alone:
            letter.announce = announce
        self._inbox.put(letter)
        response = await letter.reply
        for each in writing:  # Writes must not overlap.
            await each
        return response

    async def _run_steps(self) -> None:
        worker, loop = await self.worker(), asyncio.get_running_loop()
        while True:
            letters = await self._inbox.take()
            if announce := letters[0].announce:
                await announce()
                if letters[0].reply.cancelled():  # Its stream has been released.
                    continue
            with self._watchdog.watching_step():
                step = loop.run_in_executor(self._thread, _run_timed, worker, letters)
                await asyncio.wait([step])
            error = step.exception()
            if not error:
                self._inbox.note_step(letters, step.result()[0].timings.compute_seconds)
            for index, letter in enumerate(letters):
                if letter.reply.cancelled():
                    continue
                if error:
                    letter.reply.set_exception(error)
                else:
                    letter.reply.set_result(step.result()[index])

    async def _drain(self, server: Server) -> None:
        """Gateways read the status, and close their streams when their requests are done."""
        self._status.draining = True
        await server.set_serving(False)
        while self._status.streams:
            self._stream_ended.clear()
            await self._stream_ended.wait()

    def _record_spans(self, request: Any, response: Any, finished_ns: int) -> None:
        started_ns = finished_ns - int(response.timings.compute_seconds * 1e9)
        for item in request.items[:MAX_BATCH_ENTRIES]:
            if 0 < len(item.update.traceparent) <= _MAX_TRACEPARENT_LENGTH:
                attributes = {
                    "draftwire.batch.items": len(request.items),
                    "draftwire.new_tokens": len(item.update.token_ids),
                }
                parent = parse_traceparent(item.update.traceparent)
                self._tracing.record(self._span_name, parent, started_ns, finished_ns, attributes)


def _run_timed(worker: Worker, letters: Sequence[Letter]) -> Sequence[Any]:
    started = time.perf_counter()
    for letter in letters:
        worker.sequences.release(letter.stream, letter.request.released_sequence_ids)
    try:
        responses = worker.run([(letter.stream, letter.request) for letter in letters])
    except DeviceLost as error:
        end_worker(f"the device is lost: {error}")
    seconds = time.perf_counter() - started
    for letter, response in zip(letters, responses, strict=True):
        response.batch_id = letter.request.batch_id
        response.timings.queue_seconds = started - letter.arrived
        response.timings.compute_seconds = seconds
    return responses
