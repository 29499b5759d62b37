"""Which of the window group's pages are worth keeping, and the order in which they are evicted.

A prompt can resume only where its window is cached, and a recurrent state is too large to keep at
every page. So there are three kinds of pages:

- Checkpoints are those that a row would read where a later prompt is likely to resume.
- Samples serve a later prompt that shares an unknown part of this one.
- The rest stay only while there is room.

A page's weight is about how many pages of prefill it saves. It stays that much longer, so an aging
prompt's samples thin out evenly, where plain LRU would drop its whole start.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

# Prompts most often part near an end, so samples at doubling distances from the ends weigh more.
_END_BOOST = 16

PageT = TypeVar("PageT", bound=Hashable)


class Priority(NamedTuple):
    is_checkpoint: bool
    weight: int  # It is a power of two, so that there are few queues.


LOW = Priority(False, 0)


def checkpoint_priority(pages: int) -> Priority:
    """Weighs a checkpoint that has this many pages before it."""
    return Priority(True, 1 << pages.bit_length())


def sample_points(pages: int, window_pages: int) -> list[tuple[Priority, int]]:
    """Weighs the point after each count of pages, the heaviest first.

    Those of any least weight are evenly spaced, apart from a few more towards each end. Points
    near an end cost little, since their windows overlap.
    """
    weights = {count: count & -count for count in range(1, pages + 1)}
    for distance in (1 << power for power in range(pages.bit_length())):
        boosted = max(distance, 1 << window_pages.bit_length()) * _END_BOOST
        for count in (distance, pages + 1 - distance):
            weights[count] = max(weights[count], boosted)
    return sorted(((Priority(False, each), count) for count, each in weights.items()), reverse=True)


class EvictionOrder(Generic[PageT]):
    """Holds the pages that may be evicted."""

    def __init__(self) -> None:
        self.prompts = 0  # This is the clock by which pages age.
        self._priorities: dict[PageT, Priority] = {}
        # Each queue maps its pages to the times when they were added, the oldest first.
        self._queues: dict[Priority, OrderedDict[PageT, int]] = {}

    def __len__(self) -> int:
        return len(self._priorities)

    @property
    def has_low(self) -> bool:
        return LOW in self._queues

    def add(self, page: PageT, priority: Priority) -> None:
        self._priorities[page] = priority
        self._queues.setdefault(priority, OrderedDict())[page] = self.prompts

    def discard(self, page: PageT) -> None:
        if (priority := self._priorities.pop(page, None)) is not None:
            del self._queues[priority][page]
            if not self._queues[priority]:
                del self._queues[priority]

    def next_victim(self) -> PageT:
        """Samples and checkpoints share the room, so that neither kind drives the other out."""
        if self.has_low:
            return next(iter(self._queues[LOW]))
        checkpoints = sum(len(queue) for each, queue in self._queues.items() if each.is_checkpoint)
        has_more_checkpoints = 2 * checkpoints > len(self)
        candidates = (each for each in self._queues if each.is_checkpoint == has_more_checkpoints)
        return next(iter(self._queues[max(candidates, key=self._staleness)]))

    def _staleness(self, priority: Priority) -> tuple[float, int]:
        """The newest prompt's pages have no age, so they go last, the lightest first."""
        added = next(iter(self._queues[priority].values()))
        return (self.prompts - added) / priority.weight, -priority.weight
