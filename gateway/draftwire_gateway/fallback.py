"""The reasons for speculating less than we would like."""

import logging
import time
from collections.abc import Iterable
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
    REQUEST_OFF = "request_off"
    DRAFT_DOWN = "draft_down"
    DRAFT_LATE = "draft_late"
    DRAFT_BEHIND = "draft_behind"
    DRAFT_CONTEXT = "draft_context"
    DRAFT_NO_ROOM = "draft_no_room"
    DRAFT_ERROR = "draft_error"


class FallbackLog:
    """Logs each reason once a minute at most. The policy's own choices are no warning."""

    def __init__(self) -> None:
        self._quiet_until: dict[Fallback, float] = {}

    def note(self, reasons: Iterable[Fallback | None]) -> None:
        for reason in set(filter(None, reasons)) - {Fallback.REQUEST_OFF}:
            if (now := time.monotonic()) >= self._quiet_until.get(reason, 0):
                self._quiet_until[reason] = now + _LOG_INTERVAL_SECONDS
                is_choice = reason in (Fallback.BATCH_FULL, Fallback.DOES_NOT_PAY)
                level = logging.INFO if is_choice else logging.WARNING
                logger.log(level, "falling back: %s", reason.value)
