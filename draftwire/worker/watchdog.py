"""Knows when a worker's step has taken too long, and ends a worker that hangs."""

import asyncio
import logging
import os
import time
from typing import NoReturn

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 120.0
_DECAY = 0.99  # The longest step shrinks by this each step, so that a slow one is forgotten.


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._started: float | None = None
        self._longest = 0.0

    @property
    def overdue_seconds(self) -> float:
        """See WorkerStatus."""
        return max(self._running_seconds - 2 * self._longest, 0)

    def start_step(self) -> None:
        self._started = time.monotonic()

    def end_step(self) -> None:
        self._longest = max(self._running_seconds, _DECAY * self._longest)
        self._started = None

    async def run(self) -> None:
        while (seconds_left := self._timeout - self._running_seconds) > 0:
            await asyncio.sleep(seconds_left)
        end_worker(f"a step has run for {self._timeout:g} s, which is --watchdog-timeout")

    @property
    def _running_seconds(self) -> float:
        started = self._started  # It is read once, since the model thread sets it.
        return time.monotonic() - started if started else 0


def end_worker(cause: str) -> NoReturn:
    """An orderly exit could hang on the device. Gateways send everything again to a successor."""
    logger.critical("this worker ends: %s", cause)
    os._exit(1)
