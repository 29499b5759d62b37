"""Logs why rounds fell back: a fault at once, and a summary each minute."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence

from draftwire_gateway.fallback import Fallback, describe_fallbacks

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 60
_NO_FAULT = {
    Fallback.BATCH_FULL,
    Fallback.DOES_NOT_PAY,
    Fallback.TIMING_PLAIN_STEP,
    Fallback.REQUEST_OFF,
}


class FallbackLog:
    def __init__(self) -> None:
        self._reasons: Counter[str] = Counter()
        self._rounds = 0

    def note(self, reasons: Sequence[Fallback | None]) -> None:
        """Takes one entry for each decoding sequence of a round."""
        if reasons and not self._rounds:
            asyncio.get_running_loop().call_later(_LOG_INTERVAL_SECONDS, self._summarize)
        self._rounds += len(reasons)
        for reason in filter(None, reasons):
            if reason not in self._reasons and reason not in _NO_FAULT:
                logger.warning("falling back: %s", reason)
            self._reasons[reason] += 1

    def _summarize(self) -> None:
        if self._reasons:
            logger.info("%s", describe_fallbacks(self._reasons, self._rounds))
        self._reasons, self._rounds = Counter(), 0
