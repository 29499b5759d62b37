"""The pages of layers that read only a window: sliding attention and recurrent layers.

They form a second KV cache group, with its own page table. A sequence gives back the pages that
have left its window. The prefix cache favours checkpoints: the pages that a row would read at a
position where a later prompt is likely to resume. Other pages are evicted first. Recurrent states
are large, so the only other one that stays cached is the last full page of a prefill chunk.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from draftwire_engine.kv_cache.prefix_tree import CachedPage
from draftwire_engine.kv_layouts.pages import NULL_PAGE, PAGE_TOKENS, PageLayout, pages_for

# A sequence or a checkpoint can also resume this many tokens earlier. A chat's next prompt often
# lacks the last few: the opening of a thought, or what was accepted after a stop.
_REWIND_TOKENS = 8
# The pages that a sequence is promised leave room for a tree of this many nodes.
_TREE_NODES = 16
# These pages serve a larger tree, and the window that a recurrent layer's chunk starts from.
_SPARE_PAGES = 4


@dataclass(frozen=True)
class Window:
    tokens: int
    is_recurrent: bool = False

    @classmethod
    def of(cls, layouts: Iterable[PageLayout]) -> "Window | None":
        """Returns a window that is wide enough for all of the layouts, if any has one."""
        if not (windowed := [each for each in layouts if each.window]):
            return None
        return cls(max(e.window for e in windowed), all(e.is_recurrent for e in windowed))

    @property
    def sequence_pages(self) -> int:
        """A decoding sequence holds at most this many pages."""
        return pages_for(self.tokens + _REWIND_TOKENS + _TREE_NODES) + 1

    def pass_pages(self, rows: int) -> int:
        """One pass may need this many pages beyond each sequence's own."""
        return _SPARE_PAGES + (0 if self.is_recurrent else pages_for(rows))

    def read_at(self, position: int) -> range:
        """Returns the indices of the pages from which a row reads earlier passes' entries."""
        return range(max(position + 1 - self.tokens, 0) // PAGE_TOKENS, pages_for(position))

    def kept_at(self, position: int) -> range:
        """Like `read_at`, but also covers the positions that may be rewound to."""
        return range(self.read_at(position - _REWIND_TOKENS).start, pages_for(position))


@dataclass(slots=True)
class WindowTable:
    """A sequence's window pages. For a shared CachedPage, it has that one's or none."""

    pages: list[int] = field(default_factory=list)
    first: int = 0  # All pages before this index are null.
    checkpoints: set[int] = field(default_factory=set)  # The pages at these indices stay cached.
    # This indexes the latest chunk's last full page. A request's other choices resume after it,
    # since the page in which their prompt ends is not cached until it is full.
    chunk_end: int = -1


class WindowPool:
    """PagePool drives it, and passes each sequence's `shared` pages of the prefix tree."""

    def __init__(
        self, window: Window, pages: int, pass_rows: int, copy_page: Callable[[int, int], None]
    ) -> None:
        self.window, self._copy_page = window, copy_page
        self.pages = pages - 1  # The null page is never handed out.
        self._pass_pages = window.pass_pages(pass_rows)
        self._empty = list(reversed(range(NULL_PAGE + 1, pages)))
        # These cached pages have no users. The oldest is first.
        self._checkpoints: OrderedDict[CachedPage, None] = OrderedDict()
        self._others: OrderedDict[CachedPage, None] = OrderedDict()

    @property
    def free_pages(self) -> int:
        return len(self._empty) + len(self._checkpoints) + len(self._others)

    def unpromised_pages(self, tables: Iterable[WindowTable]) -> int:
        """Counts the pages that new sequences can take without making these tables wait."""
        most = self.window.sequence_pages
        owed = sum(min(len(t.pages), most) - min(len(t.pages) - t.first, most) for t in tables)
        return max(self.free_pages - self._pass_pages - owed, 0)

    @property
    def promisable_pages(self) -> int:
        return self.pages - self._pass_pages

    def holds(self, table: WindowTable, start: int, end: int) -> bool:
        return NULL_PAGE not in table.pages[self.window.read_at(start).start : pages_for(end)]

    def add_checkpoint(self, table: WindowTable, position: int) -> None:
        table.checkpoints.update(self.window.kept_at(position))

    def resume(self, table: WindowTable, shared: Sequence[CachedPage], position: int) -> None:
        """Fills an empty table from the prefix cache."""
        table.first = min(self.window.kept_at(position).start, len(shared))
        table.pages += [NULL_PAGE] * table.first
        for cached in shared[table.first :]:
            table.pages.append(self._use(cached))

    def append_copy(self, table: WindowTable, source: int) -> None:
        table.pages.append(self._take_page())
        self._copy_page(source, table.pages[-1])

    def resize(self, table: WindowTable, start: int, end: int, scratch: int) -> bool:
        """Sizes a table for a pass from `start` to `end`, and `scratch` entries after that.

        Returns False with no change if there are too few pages.
        """
        pages, size = table.pages, pages_for(end + scratch)
        written = range(start // PAGE_TOKENS, size)
        missing = [place for place in written if place >= len(pages) or pages[place] == NULL_PAGE]
        # After a shorter pass, the sequence still holds that page.
        if end - start > _REWIND_TOKENS:
            table.chunk_end = end // PAGE_TOKENS - 1
        if missing and self.window.is_recurrent:
            first, wanted = self.window.kept_at(end).start, {*table.checkpoints, table.chunk_end}
            missing = [place for place in missing if place >= first or place in wanted]
            if len(missing) > self.free_pages:
                missing = [place for place in missing if place >= first]
        if len(missing) > self.free_pages:
            return False
        self.truncate(table, size)
        pages += [NULL_PAGE] * (size - len(pages))
        for place in missing:
            pages[place] = self._take_page()
        table.first = min(table.first, written.start)
        return True

    def truncate(self, table: WindowTable, size: int) -> None:
        """The pages after `size` must not be shared."""
        while len(table.pages) > size:
            self._free(table.pages.pop())
        table.first = min(table.first, size)

    def share(self, table: WindowTable, place: int, cached: CachedPage) -> None:
        """Records that the sequence's page at `place` has entered the prefix tree as `cached`."""
        if (own := table.pages[place]) == NULL_PAGE:
            return
        if cached.window_page == NULL_PAGE:
            cached.window_page = own
        else:
            self._free(own)
        table.pages[place] = self._use(cached)

    def slide(self, table: WindowTable, shared: Sequence[CachedPage], position: int) -> None:
        self._give_back(table, shared, self.window.kept_at(position).start)

    def release(self, table: WindowTable, shared: Sequence[CachedPage], position: int) -> None:
        self.add_checkpoint(table, position)
        self._give_back(table, shared, len(table.pages))

    def evict(self, cached: CachedPage) -> None:
        self._unlist(cached)
        self._free(cached.window_page)
        cached.window_page, cached.is_checkpoint = NULL_PAGE, False

    def _give_back(self, table: WindowTable, shared: Sequence[CachedPage], end: int) -> None:
        for place in range(table.first, end):
            page, table.pages[place], table.first = table.pages[place], NULL_PAGE, place + 1
            if place >= len(shared):
                self._free(page)
            elif page != NULL_PAGE:
                cached = shared[place]
                cached.is_checkpoint |= place in table.checkpoints
                cached.window_users -= 1
                if cached.window_users:
                    continue
                if cached.is_checkpoint:
                    self._checkpoints[cached] = None
                elif self.window.is_recurrent and place != table.chunk_end:
                    self.evict(cached)
                else:
                    self._others[cached] = None

    def _use(self, cached: CachedPage) -> int:
        if cached.window_page != NULL_PAGE:
            cached.window_users += 1
            self._unlist(cached)
        return cached.window_page

    def _unlist(self, cached: CachedPage) -> None:
        self._checkpoints.pop(cached, None)
        self._others.pop(cached, None)

    def _free(self, page: int) -> None:
        if page != NULL_PAGE:
            self._empty.append(page)

    def _take_page(self) -> int:
        if not self._empty:
            self.evict(next(iter(self._others or self._checkpoints)))
        return self._empty.pop()
