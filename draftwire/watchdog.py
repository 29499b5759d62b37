"""Knows when a worker's step has taken too long, and ends a worker that hangs."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 120.0
_FADING = 0.99  # For each step, so that one slow step does not blunt it for good.


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._started: float | None = None
        self._longest = 0.0

    @property
    def overdue_seconds(self) -> float:
        """See WorkerStatus."""
        return max(time.monotonic() - self._started - 2 * self._longest, 0) if self._started else 0

    @contextmanager
    def watching_step(self) -> Iterator[None]:
        cause = f"a step has run for {self._timeout:g} s, which is --watchdog-timeout"
        alarm = asyncio.get_running_loop().call_later(self._timeout, end_worker, cause)
        self._started = started = time.monotonic()
        try:
            yield
        finally:
            alarm.cancel()
            self._started = None
            self._longest = max(time.monotonic() - started, _FADING * self._longest)


def end_worker(cause: str) -> NoReturn:
    """An orderly exit could hang on the device. Gateways send everything again to a successor."""
    logger.critical("this worker ends: %s", cause)
    os._exit(1)
