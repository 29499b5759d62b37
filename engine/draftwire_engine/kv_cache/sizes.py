"""What a model's KV cache costs, and how its two groups divide one budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftwire_engine.kv_cache.window_pool import Window
from draftwire_engine.kv_layouts.pages import CacheOps, PageLayout, pages_for

# Both groups fill up together when sequences are this long.
_TYPICAL_TOKENS = 8192
# For each such sequence, the window group has this many more pages for checkpoints.
_CHECKPOINT_PAGES = 2
# A small window would then leave room for few sequences, however short. So the window group may
# take this share of the budget, until it serves this many.
_WINDOW_SHARE, _MANY_SEQUENCES = 0.25, 256


@dataclass(frozen=True)
class KvSizes:
    full_bytes: int  # This is one page of all layers that have no window.
    window_bytes: int = 0  # This is one page of all layers that have a window.
    window: Window | None = None
    pass_rows: int = 0

    @classmethod
    def of(cls, layouts: Sequence[PageLayout], ops: CacheOps, pass_rows: int | None) -> "KvSizes":
        """With no `pass_rows` there is one group."""
        window = Window.of(layouts) if pass_rows else None
        windowed = sum(each.page_bytes(ops) for each in layouts if window and each.window)
        total = sum(each.page_bytes(ops) for each in layouts)
        return cls(total - windowed, windowed, window, pass_rows or 0)

    def context_bytes(self, length: int) -> int:
        """Returns the fewest bytes that serve one sequence of this length."""
        pages = pages_for(length)
        return pages * self.full_bytes + min(pages, self._least_window_pages) * self.window_bytes

    def cache_bytes(self, pages: int, window_pages: int) -> int:
        return pages * self.full_bytes + (window_pages or pages) * self.window_bytes

    def longest_pages(self, budget: int) -> int:
        """Returns the pages of the longest context that fits. The budget must limit it."""
        least = self._least_window_pages
        if (pages := budget // (self.full_bytes + self.window_bytes)) < least:
            return pages
        return (budget - least * self.window_bytes) // self.full_bytes

    def default_pages(self, budget: int, length: int) -> int:
        """Chooses a context that leaves the window group room for more than one sequence."""
        context = pages_for(length)
        pages = context if budget >= self.context_bytes(length) else self.longest_pages(budget)
        if not (self.window and self.full_bytes):
            return pages
        in_one_group = budget // (self.full_bytes + self.window_bytes)
        return min(pages, max(self._full_share(budget, context), in_one_group))

    def divide(self, budget: int, length: int) -> tuple[int, int]:
        """Returns each group's pages. The window group gets none if it would save nothing."""
        context, least = pages_for(length), self._least_window_pages
        in_one_group = budget // (self.full_bytes + self.window_bytes)
        if not self.window:
            return in_one_group, 0
        pages = max(self._full_share(budget, context), context)
        if context <= least and pages <= in_one_group:
            return in_one_group, 0
        # Past this, the full group would always run out first.
        window_pages = min((budget - pages * self.full_bytes) // self.window_bytes, pages + least)
        return pages, window_pages

    def _full_share(self, budget: int, context: int) -> int:
        """Returns the full group's fair number of pages, which a long context may exceed."""
        assert self.window
        own, least = self.window.sequence_pages, self._least_window_pages
        typical = min(context, max(pages_for(_TYPICAL_TOKENS), 2 * own))
        if not self.full_bytes:  # Its pages are then only the prefix tree's nodes.
            typical = context
        in_window = (own + _CHECKPOINT_PAGES) * self.window_bytes
        shared = budget - (least - own) * self.window_bytes
        pages = shared * typical // (typical * self.full_bytes + in_window)
        if self.full_bytes:
            floor = min(int(shared * _WINDOW_SHARE), _MANY_SEQUENCES * in_window)
            pages = min(pages, (shared - floor) // self.full_bytes)
        return pages

    @property
    def _least_window_pages(self) -> int:
        """The group needs pages for one sequence and one pass, and the null page."""
        window = self.window
        return window.sequence_pages + window.pass_pages(self.pass_rows) + 1 if window else 0
