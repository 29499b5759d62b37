"""Workers whose passes take a set time, and a link that delays what it carries."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from draftwire.tracing import Tracing

_HOST = "127.0.0.1"


@contextmanager
def paced_worker(role: str, model: str, core: int, pass_seconds: float) -> Iterator[str]:
    """The real service on one core, whose every pass lasts at least so long. Yields its address."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(
        target=_work, args=(role, model, core, pass_seconds, theirs), daemon=True
    )
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def _work(role: str, model: str, core: int, pass_seconds: float, parent: Connection) -> None:
    os.sched_setaffinity(0, [core])  # Before torch counts its threads.
    from draftwire_draft import drafters
    from draftwire_draft import service as draft_service
    from draftwire_engine.engine import Engine
    from draftwire_engine.options import EngineOptions
    from draftwire_target import service as target_service

    real_logits = Engine.logits

    def paced_logits(*arguments: Any) -> Any:
        due = time.perf_counter() + pass_seconds
        logits = real_logits(*arguments)
        time.sleep(max(due - time.perf_counter(), 0))
        return logits

    Engine.logits = paced_logits  # type: ignore[method-assign, assignment]
    engine = EngineOptions(device="cpu", max_model_len=2048)

    async def serve() -> None:
        if role == "target":
            options = target_service.TargetOptions(model=model, engine=engine)
            serving = target_service.serving(options, _HOST, 0, Tracing(role))
        else:
            load = partial(drafters.load_drafter, model, engine)
            serving = draft_service.serving(load, _HOST, 0, Tracing(role))
        async with serving as address:
            parent.send(address)
            await asyncio.to_thread(parent.poll, None)  # Until the parent has gone.

    asyncio.run(serve())


@asynccontextmanager
async def delayed(address: str, round_trip_seconds: float) -> AsyncIterator[str]:
    """Yields an address that leads to `address`, half a round trip away."""
    host, _, port = address.rpartition(":")

    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while True:
                due, data = await in_flight.get()
                # The loop's own timers are only good to a millisecond.
                await asyncio.to_thread(time.sleep, max(due - time.perf_counter(), 0))
                sink.write(data)

        delivering = asyncio.create_task(deliver())
        with suppress(ConnectionError):
            while data := await source.read(1 << 20):
                in_flight.put_nowait((time.perf_counter() + round_trip_seconds / 2, data))
        delivering.cancel()
        sink.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, int(port))
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async with await asyncio.start_server(connect, _HOST, 0) as server:
        yield f"{_HOST}:{server.sockets[0].getsockname()[1]}"
