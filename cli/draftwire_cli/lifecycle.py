"""The life of one service's process: logging, signals, and reporting to its parent."""

import asyncio
import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from draftwire.errors import StartupError
from draftwire.rpc import Service
from draftwire.tracing import Tracing

# Set by `Cluster`. Stdout then carries one line of JSON, and the end of stdin means "stop".
SUPERVISED = "_DRAFTWIRE_SUPERVISED"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Serving = Callable[[Tracing], AbstractAsyncContextManager[Service]]

logger = logging.getLogger(__name__)


def configure_logging(name: str, level: int = logging.INFO) -> None:
    logging.basicConfig(format=f"%(asctime)s {name} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("", "_cli", "_draft", "_engine", "_gateway", "_target"):
        logging.getLogger(f"draftwire{package}").setLevel(level)


def log_ready(address: str, url: str) -> None:
    if url:
        logger.info("HTTP on %s", url)
    logger.info("ready on %s", address)


def run_service(name: str, serving: Serving, drain_timeout: float) -> None:
    """SIGTERM drains it. SIGINT, or a second signal, stops it at once.

    Call this before anything imports torch.
    """
    # Draft and target take turns on the same cores. Idle threads should spin through the gaps
    # within a pass, but not, as they do by default, into the other process's turn.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    # A load cannot be interrupted, and until it is done there is nothing to tidy.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)

    supervised = SUPERVISED in os.environ
    configure_logging(name, logging.WARNING if supervised else logging.INFO)
    if supervised:
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        asyncio.run(_serve(name, serving, drain_timeout, supervised))
    except StartupError as error:
        if not supervised:
            raise
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)


async def _serve(name: str, serving: Serving, drain_timeout: float, supervised: bool) -> None:
    tracing = Tracing.from_environment(name)
    signals: asyncio.Queue[int] = asyncio.Queue()
    async with serving(tracing) as service:
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        gc.freeze()  # Or each full collection would walk all that the libraries imported.
        log_ready(service.address, service.url)
        if supervised:
            print(json.dumps({"address": service.address, "url": service.url}), flush=True)
        if await signals.get() == signal.SIGTERM:
            logger.info("draining, for %g s at most", drain_timeout)
            ends = [asyncio.ensure_future(each) for each in (service.drain(), signals.get())]
            await asyncio.wait(ends, timeout=drain_timeout, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.to_thread(tracing.shutdown)


def _stop_with_parent() -> None:
    """The pipe closes however the parent ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGINT)
