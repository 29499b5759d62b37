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
from draftwire.tracing import Tracing

# Set by `Cluster`. Stdout then carries one line of JSON, and the end of stdin means "stop".
SUPERVISED = "_DRAFTWIRE_SUPERVISED"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# It yields the gRPC address or, for a gateway, that and the HTTP URL.
Serving = Callable[[Tracing], AbstractAsyncContextManager[str | tuple[str, str]]]

logger = logging.getLogger(__name__)


def configure_logging(name: str, level: int = logging.INFO) -> None:
    logging.basicConfig(format=f"%(asctime)s {name} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("", "_cli", "_draft", "_engine", "_gateway", "_target"):
        logging.getLogger(f"draftwire{package}").setLevel(level)


def log_ready(address: str, url: str) -> None:
    if url:
        logger.info("HTTP on %s", url)
    logger.info("ready on %s", address)


def run_service(name: str, serving: Serving) -> None:
    """Serves until SIGINT or SIGTERM. Call it before anything imports torch."""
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
        asyncio.run(_serve(name, serving, supervised))
    except StartupError as error:
        if not supervised:
            raise
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)


async def _serve(name: str, serving: Serving, supervised: bool) -> None:
    tracing = Tracing.from_environment(name)
    stop = asyncio.Event()
    async with serving(tracing) as where:
        address, url = (where, "") if isinstance(where, str) else where
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        gc.freeze()  # Or each full collection would walk all that the libraries imported.
        log_ready(address, url)
        if supervised:
            print(json.dumps({"address": address, "url": url}), flush=True)
        await stop.wait()
    await asyncio.to_thread(tracing.shutdown)


def _stop_with_parent() -> None:
    """The pipe closes however the parent ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
