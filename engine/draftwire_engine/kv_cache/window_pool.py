"""The pages of layers that read only a window: sliding attention and recurrent layers.

They form a second KV cache group, with its own page table. A sequence gives back the pages that
have left its window. eviction.py decides which of those stay cached.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from draftwire_engine.kv_cache.eviction import (
    LOW,
    EvictionOrder,
    Priority,
    checkpoint_priority,
    sample_points,
)
from draftwire_engine.kv_cache.prefix_tree import CachedPage
from draftwire_engine.kv_layouts.pages import NULL_PAGE, PAGE_TOKENS, PageLayout, pages_for

# A sequence or a checkpoint can also resume this many tokens earlier. A chat's next prompt often
# lacks the last few: the opening of a thought, or what was accepted after a stop.
_REWIND_TOKENS = 8
# The pages that a sequence is promised leave room for a tree of this many nodes.
_TREE_NODES = 16
# These pages serve a larger tree, and the window that a recurrent layer's chunk starts from.
_SPARE_PAGES = 4
# A prompt's samples take this share of the free pages. It is below the half that all samples have,
# so that earlier prompts keep their heaviest.
_SAMPLE_SHARE = 0.4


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


@dataclass(eq=False, slots=True)
class WindowTable:
    """A sequence's window pages. For a shared CachedPage, it has that one's or none."""

    pages: list[int] = field(default_factory=list)
    first: int = 0  # All pages before this index are null.
    # It maps the indices of checkpoints and samples to their priorities.
    priorities: dict[int, Priority] = field(default_factory=dict)
    prompt_pages: int = 0  # It is zero if the prompt is not to be cached.
    # These are the indices of pages that the next pass fills only for the prefix cache.
    optional: list[int] = field(default_factory=list)

    def priority(self, place: int) -> Priority:
        return self.priorities.get(place, LOW)

    def keep(self, places: Iterable[int], priority: Priority) -> None:
        for place in places:
            self.priorities[place] = max(self.priority(place), priority)


# A page that may be taken is a cached one with no users, or an optional one at a table's index.
_Evictable: TypeAlias = CachedPage | tuple[WindowTable, int]


class WindowPool:
    """PagePool drives it, and passes each sequence's `shared` pages of the prefix tree."""

    def __init__(
        self, window: Window, pages: int, pass_rows: int, copy_page: Callable[[int, int], None]
    ) -> None:
        self.window, self._copy_page = window, copy_page
        self.pages = pages - 1  # The null page is never handed out.
        self._pass_pages = window.pass_pages(pass_rows)
        self._empty = list(reversed(range(NULL_PAGE + 1, pages)))
        self._evictable = EvictionOrder[_Evictable]()

    @property
    def free_pages(self) -> int:
        return len(self._empty) + len(self._evictable)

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

    def add_prompt(
        self,
        table: WindowTable,
        token_ids: Sequence[int],
        *,
        hit: int,
        matched: int,
        eos_token_ids: Container[int],
    ) -> None:
        """Chooses the checkpoints and samples of a prompt that resumes at `hit`.

        Its first `matched` tokens are in the prefix tree, so it parts from a cached prompt there.
        """
        self._evictable.prompts += 1
        length, first = len(token_ids), hit // PAGE_TOKENS
        table.prompt_pages = pages_for(length)
        self._add_checkpoint(table, length)
        self._add_checkpoint(table, matched)
        # A chat's first message is its system prompt, and the next one's header is shared too.
        if eos := next((at for at in range(1, length) if token_ids[at] in eos_token_ids), None):
            self._add_checkpoint(table, min(eos + 1 + _REWIND_TOKENS, length))
        most = len(table.priorities) + self.free_pages * _SAMPLE_SHARE
        points = sample_points(length // PAGE_TOKENS - first, pages_for(self.window.tokens))
        for priority, count in points:
            if len(table.priorities) < most:
                table.keep(self.window.read_at((first + count) * PAGE_TOKENS), priority)

    def _add_checkpoint(self, table: WindowTable, position: int) -> None:
        table.keep(self.window.kept_at(position), checkpoint_priority(position // PAGE_TOKENS))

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

        Returns False if there are too few pages. The middle of a recurrent layer's chunk needs
        none. It gets optional ones, which others may take back until the pass has been committed.
        """
        while table.optional:  # An earlier pass was never committed.
            self._free(self._take_back(table, table.optional[-1]))
        pages, size = table.pages, pages_for(end + scratch)
        written = range(start // PAGE_TOKENS, size)
        missing = [place for place in written if place >= len(pages) or pages[place] == NULL_PAGE]
        first = self.window.kept_at(end).start if self.window.is_recurrent else 0
        needed = [place for place in missing if place >= first]
        if len(needed) > self.free_pages:
            return False
        self.truncate(table, size)
        pages += [NULL_PAGE] * (size - len(pages))
        for place in needed:
            pages[place] = self._take_page()
        for place in missing:
            priority = table.priority(place)
            has_room = self._empty or (
                self._evictable.has_low if priority == LOW else self._evictable
            )
            if place < min(first, table.prompt_pages) and has_room:
                pages[place] = self._take_page()
                table.optional.append(place)
                self._evictable.add((table, place), priority)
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
        self._add_checkpoint(table, position)
        self._give_back(table, shared, len(table.pages))

    def evict(self, cached: CachedPage) -> None:
        self._evictable.discard(cached)
        self._free(cached.window_page)
        cached.window_page, cached.priority = NULL_PAGE, LOW

    def _give_back(self, table: WindowTable, shared: Sequence[CachedPage], end: int) -> None:
        while table.optional:
            self._evictable.discard((table, table.optional.pop()))
        for place in range(table.first, end):
            page, table.pages[place], table.first = table.pages[place], NULL_PAGE, place + 1
            if place >= len(shared):
                self._free(page)
            elif page != NULL_PAGE:
                cached = shared[place]
                cached.priority = max(cached.priority, table.priority(place))
                cached.window_users -= 1
                if cached.window_users:
                    continue
                # Recurrent states are large, and no prompt resumes in the middle of an answer.
                is_in_prompt = place < table.prompt_pages
                if cached.priority != LOW or is_in_prompt or not self.window.is_recurrent:
                    self._evictable.add(cached, cached.priority)
                else:
                    self.evict(cached)

    def _use(self, cached: CachedPage) -> int:
        if cached.window_page != NULL_PAGE:
            cached.window_users += 1
            self._evictable.discard(cached)
        return cached.window_page

    def _take_back(self, table: WindowTable, place: int) -> int:
        self._evictable.discard((table, place))
        table.optional.remove(place)
        page, table.pages[place] = table.pages[place], NULL_PAGE
        return page

    def _free(self, page: int) -> None:
        if page != NULL_PAGE:
            self._empty.append(page)

    def _take_page(self) -> int:
        if not self._empty:
            victim = self._evictable.next_victim()
            if not isinstance(victim, CachedPage):
                return self._take_back(*victim)
            self.evict(victim)
        return self._empty.pop()
