"""What the draft and target services share: one model thread, fed by streams of batches."""

import asyncio
import itertools
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Generic, Protocol, TypeVar

from draftwire.errors import DeviceLost
from draftwire.ledger import Ledger
from draftwire.rpc import Server
from draftwire.tracing import Tracing, parse_traceparent

logger = logging.getLogger(__name__)


class Worker(Protocol):
    ledger: Ledger

    def run(self, stream: int, request: Any) -> Any:
        """Answers one ProposeRequest or VerifyRequest."""


WorkerT = TypeVar("WorkerT", bound=Worker)


class WorkerHost(Generic[WorkerT]):
    """Loads a worker and runs its batches, all on one thread.

    The worker then needs no locks, and OpenMP keeps one team of threads instead of one per caller.
    """

    def __init__(self, load: Callable[[], WorkerT], tracing: Tracing, span_name: str) -> None:
        self._load = load
        self._tracing = tracing
        self._span_name = span_name
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._loaded: asyncio.Future[WorkerT] = asyncio.get_running_loop().create_future()
        self._stream_numbers = itertools.count()

    @asynccontextmanager
    async def serving(self, server: Server, host: str, port: int) -> AsyncIterator[str]:
        """Listens before it loads, so that a busy port fails at once and probes get an answer."""
        address = await server.start(host, port)
        try:
            self._loaded.set_result(await asyncio.wrap_future(self._thread.submit(self._load)))
            await server.set_serving(True)
            yield address
        finally:
            await server.stop()

    async def worker(self) -> WorkerT:
        """Waits for the load, which a cancelled caller must not cancel."""
        return await asyncio.shield(self._loaded)

    async def answer(
        self, requests: AsyncIterator[Any], write: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Serves one stream, and frees its sequences however it ends."""
        worker = await self.worker()
        stream = next(self._stream_numbers)
        loop = asyncio.get_running_loop()
        try:
            async for request in requests:
                arrived = time.perf_counter()
                response = await loop.run_in_executor(
                    self._thread, _run_timed, worker, stream, request, arrived
                )
                finished_ns = time.time_ns()
                await write(response)
                self._record_spans(request, response, finished_ns)
        finally:
            self._thread.submit(worker.ledger.release_stream, stream)

    def _record_spans(self, request: Any, response: Any, finished_ns: int) -> None:
        started_ns = finished_ns - int(response.timings.compute_seconds * 1e9)
        for item in request.items:
            if item.update.traceparent:
                attributes = {
                    "draftwire.batch.items": len(request.items),
                    "draftwire.new_tokens": len(item.update.token_ids),
                }
                parent = parse_traceparent(item.update.traceparent)
                self._tracing.record(self._span_name, parent, started_ns, finished_ns, attributes)


def _run_timed(worker: Worker, stream: int, request: Any, arrived: float) -> Any:
    started = time.perf_counter()
    worker.ledger.release(stream, request.released_sequence_ids)
    try:
        response = worker.run(stream, request)
    except DeviceLost as error:
        # An orderly exit could hang on the device. Gateways send everything again to our successor.
        logger.critical("the device is lost, so this worker ends: %s", error)
        os._exit(1)
    response.batch_id = request.batch_id
    response.timings.queue_seconds = started - arrived
    response.timings.compute_seconds = time.perf_counter() - started
    return response
