"""The reasons for which a round speculates less than it could."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum


class Fallback(StrEnum):
    """The values are public: they are in responses, spans and logs."""

    # With this reason, the round still speculates.
    GRAPH_SMALLER_TREES = "graph_smaller_trees"
    # With these, it decodes plainly.
    GRAPH_CAPTURE_FAILED = "graph_capture_failed"
    GRAPH_BATCH_TOO_LARGE = "graph_batch_too_large"
    BATCH_FULL = "batch_full"
    TIMING_PLAIN_STEP = "timing_plain_step"
    REQUEST_OFF = "request_off"
    # With these, it has no drafter, but the sources that need no model may still give it a tree.
    DOES_NOT_PAY = "does_not_pay"
    DRAFT_DOWN = "draft_down"
    DRAFT_LATE = "draft_late"
    DRAFT_BEHIND = "draft_behind"
    DRAFT_CONTEXT = "draft_context"
    DRAFT_NO_ROOM = "draft_no_room"
    DRAFT_ERROR = "draft_error"


def describe_fallbacks(reasons: Mapping[str, int], rounds: int) -> str:
    """Returns a line such as "9 of 80 rounds fell back: 8 does_not_pay, 1 draft_late"."""
    counts = ", ".join(f"{count} {reason}" for reason, count in Counter(reasons).most_common())
    return f"{sum(reasons.values())} of {rounds} rounds fell back: {counts}"
