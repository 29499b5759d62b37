"""Workers whose passes take a set time, and a link that delays what it carries."""

import asyncio
import multiprocessing
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from draftwire.rpc import Endpoint
from draftwire.tracing import Tracing
from draftwire_draft import drafters, search
from draftwire_draft import service as draft_service
from draftwire_draft.drafters import model as model_drafter
from draftwire_engine.options import EngineOptions
from draftwire_target import service as target_service
from draftwire_target import step
from draftwire_target.loading import TargetOptions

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
    os.sched_setaffinity(0, [core])
    torch.set_num_threads(1)

    # A step is a pass and the choice of its tokens.
    for module, name in (
        (step, "run_step"),
        (search, "likely_children"),
        (model_drafter, "likely_children"),
    ):
        setattr(module, name, _paced(getattr(module, name), pass_seconds))
    engine = EngineOptions(device="cpu", max_model_len=2048)

    async def serve() -> None:
        if role == "target":
            options = TargetOptions(model=model, engine=engine)
            serving = target_service.serving(options, Endpoint(_HOST, 0), Tracing(role))
        else:
            load = partial(drafters.load_drafter, model, engine)
            serving = draft_service.serving(load, Endpoint(_HOST, 0), Tracing(role))
        async with serving as service:
            parent.send(service.address)
            await asyncio.to_thread(parent.poll, None)  # Until the parent has gone.

    asyncio.run(serve())


def _paced(step: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    def paced_step(*arguments: Any) -> Any:
        due = time.perf_counter() + seconds
        result = step(*arguments)
        _sleep_until(due)
        return result

    return paced_step


def _sleep_until(due: float) -> None:
    time.sleep(max(due - time.perf_counter(), 0))


@contextmanager
def delayed(address: str, round_trip_seconds: float) -> Iterator[str]:
    """Yields an address that leads to `address`, half a round trip away.

    It uses threads, since an event loop's timers are only good to a millisecond.
    """
    host, _, port = address.rpartition(":")

    class Link(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((host, int(port))) as far:
                back = far, self.request, round_trip_seconds / 2
                threading.Thread(target=_carry, args=back, daemon=True).start()
                _carry(self.request, far, round_trip_seconds / 2)

    with socketserver.ThreadingTCPServer((_HOST, 0), Link) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{_HOST}:{server.server_address[1]}"
        finally:
            server.shutdown()


def _carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    def deliver(data: bytes, due: float) -> None:
        _sleep_until(due)
        sink.sendall(data)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with ThreadPoolExecutor(1) as in_order, suppress(OSError):
        while data := source.recv(1 << 16):
            in_order.submit(deliver, data, time.perf_counter() + seconds)
