"""What the draft and target services share: one model thread, fed by streams of batches."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from draftwire.errors import DeviceLost
from draftwire.rpc import Endpoint, Server, Service
from draftwire.tracing import Tracing, parse_traceparent
from draftwire.v1 import common_pb2
from draftwire.worker.inbox import Inbox, PendingBatch
from draftwire.worker.modes import RequestModes
from draftwire.worker.outbox import Outbox, StepReply
from draftwire.worker.sequence_table import MAX_BATCH_ENTRIES, SequenceTable
from draftwire.worker.watchdog import Watchdog, end_worker

logger = logging.getLogger(__name__)

# A step waits only this long for its announcement to be written, in case the peer reads nothing.
_ANNOUNCEMENT_SECONDS = 0.1
_MAX_TRACEPARENT_LENGTH = 256

Write = Callable[[Any], Awaitable[None]]


class Worker(Protocol):
    sequences: SequenceTable

    def fit_one_step(self, requests: Sequence[Any]) -> bool:
        """It is called between steps, on requests that are not checked yet."""

    def run(self, batches: Sequence[tuple[int, Any]]) -> Sequence[Any]:
        """Answers each stream's ProposeRequest or VerifyRequest, all in one step."""


WorkerT = TypeVar("WorkerT", bound=Worker)
Result = TypeVar("Result")


class WorkerHost(Generic[WorkerT]):
    """Loads a worker and runs its batches, all on one thread.

    The worker then needs no locks. The event loop only reads and writes the streams, beside the
    next step.
    """

    def __init__(
        self,
        load: Callable[[], WorkerT],
        tracing: Tracing,
        span_name: str,
        watchdog: Watchdog,
        modes: RequestModes,
    ) -> None:
        self._load, self._modes = load, modes
        self._tracing, self._span_name = tracing, span_name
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
        watching = asyncio.create_task(self._watchdog.run())
        try:
            self._loaded.set_result(await asyncio.wrap_future(self._thread.submit(self._load)))
            self._thread.submit(self._run_steps, self._loaded.result())
            await server.set_serving(True)
            yield Service(address, partial(self._drain, server))
        finally:
            self._status.draining = True
            try:
                await server.stop()
            finally:
                self._inbox.close()
                watching.cancel()

    async def worker(self) -> WorkerT:
        """Waits for the load, which a cancelled caller must not cancel."""
        return await asyncio.shield(self._loaded)

    def status(self) -> common_pb2.WorkerStatus:
        self._status.overdue_seconds = self._watchdog.overdue_seconds
        return self._status

    async def between_steps(self, job: Callable[[], Result]) -> Result:
        """Runs a job on the model thread. The watchdog does not time it, since it may be a load."""
        result = Future[Result]()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(job())
            except DeviceLost:
                raise
            except Exception as error:
                result.set_exception(error)

        self._inbox.put_job(run)
        return await asyncio.wrap_future(result)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Tells the gateways that the weights are being replaced."""
        self._status.updating = True
        try:
            yield
        finally:
            self._status.updating = False

    @property
    def has_streams(self) -> bool:
        return bool(self._status.streams)

    async def wait_for_streams_to_end(self) -> None:
        while self.has_streams:
            self._stream_ended.clear()
            await self._stream_ended.wait()

    async def answer(self, requests: AsyncIterator[Any], write: Write) -> None:
        """Serves one stream, and frees its sequences however it ends."""
        await self.worker()
        stream, requests = next(self._stream_numbers), aiter(requests)
        outbox, reading = Outbox(), None
        self._status.streams += 1
        try:
            while request := await (reading or anext(requests, None)):
                batch, reading = PendingBatch(stream, request, outbox.put, self._modes), None
                self._inbox.put(batch)
                if batch.has_steps:  # The next request interrupts them.
                    reading = asyncio.create_task(_read_next(requests, batch))
                await self._write_replies(batch, outbox, write)
        finally:
            if reading:
                reading.cancel()
            self._inbox.end_stream(stream)
            self._status.streams -= 1
            self._stream_ended.set()

    async def _write_replies(self, batch: PendingBatch, outbox: Outbox, write: Write) -> None:
        while True:
            replies = await outbox.take()
            if isinstance(error := replies[-1].response, Exception):
                raise error
            for message in self._modes.messages(batch.request, [each.response for each in replies]):
                await write(message)
            if batch.announced:
                batch.announced.set()
            for reply in replies:
                self._record_spans(reply)
            if replies[-1].is_last:
                return

    def _run_steps(self, worker: WorkerT) -> None:
        """The model thread's loop."""
        try:
            while work := self._inbox.take():
                for stream in work.ended_streams:
                    worker.sequences.release_stream(stream)
                if work.job:
                    work.job()
                if work.batches:
                    self._step(worker, work.batches)
        except DeviceLost as error:
            end_worker(f"the device is lost: {error}")
        except Exception:
            logger.exception("the model thread failed")
            end_worker("it has no model thread")

    def _step(self, worker: WorkerT, batches: list[PendingBatch]) -> None:
        if announced := (first := batches[0]).announced:
            first.reply(StepReply(first.request, first.announcement, is_last=False))
            announced.wait(_ANNOUNCEMENT_SECONDS)
        self._watchdog.start_step()
        try:
            responses = _run_timed(worker, batches)
        except DeviceLost:
            raise
        except Exception as error:
            for batch in batches:
                batch.reply(StepReply(batch.request, error))
            return
        finally:
            self._watchdog.end_step()
        self._inbox.note_step(batches, responses[0].timings.compute_seconds)
        for batch, response in zip(batches, responses, strict=True):
            request, may_go_on = batch.request, batch.has_steps and not batch.is_interrupted
            if following := may_go_on and self._modes.next_step(request, response):
                batch.request, batch.arrived = following, time.perf_counter()
                self._inbox.put(batch)
            batch.reply(StepReply(request, response, time.time_ns(), is_last=not following))

    async def _drain(self, server: Server) -> None:
        """Gateways read the status, and close their streams when their requests are done."""
        self._status.draining = True
        await server.set_serving(False)
        await self.wait_for_streams_to_end()

    def _record_spans(self, reply: StepReply) -> None:
        request, response, finished_ns = reply.request, reply.response, reply.finished_ns
        if not (finished_ns and self._tracing.is_enabled):
            return
        started_ns = finished_ns - int(response.timings.compute_seconds * 1e9)
        for item in request.items[:MAX_BATCH_ENTRIES]:
            if 0 < len(item.update.traceparent) <= _MAX_TRACEPARENT_LENGTH:
                attributes = {
                    "draftwire.batch.items": len(request.items),
                    "draftwire.new_tokens": len(item.update.token_ids),
                }
                parent = parse_traceparent(item.update.traceparent)
                self._tracing.record(self._span_name, parent, started_ns, finished_ns, attributes)


async def _read_next(requests: AsyncIterator[Any], running: PendingBatch) -> Any:
    request = await anext(requests, None)
    running.is_interrupted = request is not None
    return request


def _run_timed(worker: Worker, batches: Sequence[PendingBatch]) -> Sequence[Any]:
    started = time.perf_counter()
    for batch in batches:
        worker.sequences.release(batch.stream, batch.request.released_sequence_ids)
    responses = worker.run([(batch.stream, batch.request) for batch in batches])
    seconds = time.perf_counter() - started
    for batch, response in zip(batches, responses, strict=True):
        response.batch_id = batch.request.batch_id
        response.timings.queue_seconds = started - batch.arrived
        response.timings.compute_seconds = seconds
    return responses
