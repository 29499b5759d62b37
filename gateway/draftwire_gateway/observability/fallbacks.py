"""The reasons for speculating less than we would like."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 60


class Fallback(StrEnum):
    """The values are public: they are in responses, spans and logs."""

    # The round still speculates.
    GRAPH_SMALLER_TREES = "graph_smaller_trees"
    # The round decodes plainly.
    GRAPH_CAPTURE_FAILED = "graph_capture_failed"
    GRAPH_BATCH_TOO_LARGE = "graph_batch_too_large"
    BATCH_FULL = "batch_full"
    DOES_NOT_PAY = "does_not_pay"
    TIMING_PLAIN_STEP = "timing_plain_step"
    REQUEST_OFF = "request_off"
    DRAFT_DOWN = "draft_down"
    DRAFT_LATE = "draft_late"
    DRAFT_BEHIND = "draft_behind"
    DRAFT_CONTEXT = "draft_context"
    DRAFT_NO_ROOM = "draft_no_room"
    DRAFT_ERROR = "draft_error"


_CHOICES = {
    Fallback.BATCH_FULL,
    Fallback.DOES_NOT_PAY,
    Fallback.TIMING_PLAIN_STEP,
    Fallback.REQUEST_OFF,
}


def describe_fallbacks(reasons: Mapping[str, int], rounds: int) -> str:
    """Such as "9 of 80 rounds fell back: 8 does_not_pay, 1 draft_late"."""
    counts = ", ".join(f"{count} {reason}" for reason, count in Counter(reasons).most_common())
    return f"{sum(reasons.values())} of {rounds} rounds fell back: {counts}"


class FallbackLog:
    """Warns of a fault at once, and says each minute why rounds fell back in it."""

    def __init__(self) -> None:
        self._reasons: Counter[str] = Counter()
        self._rounds = 0

    def note(self, reasons: Sequence[Fallback | None]) -> None:
        """Takes one entry for each request of a round."""
        if not self._rounds:
            asyncio.get_running_loop().call_later(_LOG_INTERVAL_SECONDS, self._summarize)
        self._rounds += len(reasons)
        for reason in filter(None, reasons):
            if reason not in self._reasons and reason not in _CHOICES:
                logger.warning("falling back: %s", reason.value)
            self._reasons[reason.value] += 1

    def _summarize(self) -> None:
        if self._reasons:
            logger.info("%s", describe_fallbacks(self._reasons, self._rounds))
        self._reasons, self._rounds = Counter(), 0
