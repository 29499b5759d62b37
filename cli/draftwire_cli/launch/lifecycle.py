"""The life of one service's process: logging, signals, and reporting to its parent."""

import asyncio
import importlib
import io
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from queue import SimpleQueue

import uvloop

from draftwire.errors import StartupError
from draftwire.rpc import Service
from draftwire.tracing import Tracing, exporters_from_environment
from draftwire_cli.launch import footprint

# `Cluster` sets this. Stdout then carries one line of JSON, and the end of stdin means "stop".
SUPERVISED = "_DRAFTWIRE_SUPERVISED"
# A child with this variable imports the service that it names, and reads more flags from stdin.
PRELOAD = "_DRAFTWIRE_PRELOAD"
_EXIT_SECONDS = 3

Serving = Callable[[Tracing], AbstractAsyncContextManager[Service]]

logger = logging.getLogger(__name__)


def configure_logging(name: str, level: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s {name} %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
    )
    for package in ("", "_cli", "_draft", "_engine", "_gateway", "_target"):
        logging.getLogger(f"draftwire{package}").setLevel(level.upper())


def show_request_log(is_shown: bool) -> None:
    logging.getLogger("draftwire_gateway.observability.request_log").disabled = not is_shown


def log_ready(address: str, url: str) -> None:
    if url:
        logger.info("HTTP on %s", url)
    logger.info("ready on %s", address)


def attach_to_parent() -> list[str]:
    """Ties a child's life to its parent's. Returns the flags that follow a preload."""
    if SUPERVISED not in os.environ:
        return []
    _exit_on_signals()
    # Stdout is for the report to the parent, so what NCCL and the like print goes to stderr.
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    lines = SimpleQueue[bytes]()
    threading.Thread(target=_follow_parent, args=[lines], daemon=True).start()
    if not (service := os.environ.pop(PRELOAD, None)):
        return []
    with footprint.importing():
        if service != "gateway":
            footprint.prepare_worker()
        importlib.import_module(f"draftwire_{service}.service")
    return list(json.loads(lines.get()))


def _follow_parent(lines: SimpleQueue[bytes]) -> None:
    """The pipe closes however the parent ends, even by SIGKILL."""
    line = b""
    while piece := os.read(sys.stdin.fileno(), io.DEFAULT_BUFFER_SIZE):
        if (line := line + piece).endswith(b"\n"):
            lines.put(line)
    os.kill(os.getpid(), signal.SIGINT)


def _exit_on_signals() -> None:
    """A load cannot be interrupted, and until it is done there is nothing to tidy."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def run_service(name: str, serving: Serving, drain_timeout: float, log_level: str) -> None:
    """SIGTERM drains it, and SIGINT stops it at once."""
    _exit_on_signals()
    supervised = SUPERVISED in os.environ
    configure_logging(name, log_level)
    if supervised:
        logger.setLevel(logging.WARNING)  # The parent logs when the cluster is ready.
    try:
        uvloop.run(_serve(name, serving, drain_timeout, supervised))
    except StartupError as error:
        if not supervised:
            raise
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)
    # Python waits for its threads before it exits, and a step that hangs never ends.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


async def _serve(name: str, serving: Serving, drain_timeout: float, supervised: bool) -> None:
    tracing = Tracing(name, *exporters_from_environment())
    # A second SIGTERM changes nothing. systemd sends one to each process, and `serve` another.
    terminated, interrupted = asyncio.Event(), asyncio.Event()
    with footprint.importing():
        starting = serving(tracing)
    async with starting as service:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupted.set)
        footprint.settle()
        log_ready(service.address, service.url)
        if supervised:
            print(json.dumps({"address": service.address, "url": service.url}), flush=True)
        await _first_of(terminated.wait(), interrupted.wait())
        if not interrupted.is_set():
            logger.info("draining, for %g s at most", drain_timeout)
            await _first_of(service.drain(), interrupted.wait(), asyncio.sleep(drain_timeout))
    await asyncio.to_thread(tracing.shutdown)


async def _first_of(*ends: Awaitable[object]) -> None:
    await asyncio.wait(map(asyncio.ensure_future, ends), return_when=asyncio.FIRST_COMPLETED)
