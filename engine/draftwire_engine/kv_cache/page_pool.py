"""The KV page allocator and prefix cache. A page is what vLLM calls a block.

A full page of committed tokens never changes, so sequences share it. A prefix that ends within a
page is copied, which makes a cache hit exact to the token. window_pool.py has the second group of
pages, for a model whose layers do not all read the whole sequence.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

from draftwire.errors import StartupError
from draftwire_engine.kv_cache.prefix_tree import CachedPage
from draftwire_engine.kv_cache.window_pool import WindowPool, WindowTable
from draftwire_engine.kv_layouts.pages import NULL_PAGE, PAGE_TOKENS, PageTable, pages_for

# It maps a page's first position to the page's key in the prefix tree.
_Keys: TypeAlias = Callable[[int], tuple[int, ...]]


class KvUsage(NamedTuple):
    """How full the cache is. The protocol's WorkerLoad has the same fields, and defines them."""

    free_kv_tokens: int
    cached_kv_tokens: int
    total_kv_tokens: int
    free_window_tokens: int = 0
    total_window_tokens: int = 0
    sequence_window_tokens: int = 0
    longest_free_kv_tokens: int | None = None
    page_tokens: int = PAGE_TOKENS


@dataclass(slots=True)
class _Allocation:
    salt: int = 0
    # These are committed, and have KV.
    token_ids: "array[int]" = field(default_factory=lambda: array("q"))
    pages: list[int] = field(default_factory=list)
    # These leading pages are in the prefix cache.
    shared: list[CachedPage] = field(default_factory=list)
    window: WindowTable = field(default_factory=WindowTable)

    def unshared_tokens(self) -> tuple[int, ...]:
        """Returns the key of the first page that is not in the prefix cache."""
        return self.page_key(self.token_ids, len(self.shared) * PAGE_TOKENS)

    def page_key(self, token_ids: Sequence[int], start: int) -> tuple[int, ...]:
        """The salt goes into the first token, so sequences of two salts differ from their start."""
        key = tuple(token_ids[start : start + PAGE_TOKENS])
        return key if start or not key else (key[0] + (self.salt << 64), *key[1:])


class _Hit(NamedTuple):
    pages: list[CachedPage]  # These pages match in full.
    next: CachedPage  # Its first `common` tokens match too.
    common: int

    @property
    def length(self) -> int:
        return len(self.pages) * PAGE_TOKENS + self.common


class PagePool:
    def __init__(
        self,
        pages: int,
        copy_page: Callable[[int, int], None],
        *,
        caching: bool,
        windows: WindowPool | None = None,
    ) -> None:
        self._pages = pages
        self._copy_page = copy_page
        self._caching = caching
        self._windows = windows
        # This is a stack, so that the latest pages are reused and the OS never maps the rest.
        self._empty = list(reversed(range(pages)))
        self._root = CachedPage(-1, ())
        # These cached pages have no users. The oldest is first, and a page precedes its parent.
        self._idle: OrderedDict[CachedPage, None] = OrderedDict()
        self._allocations: dict[Hashable, _Allocation] = {}

    def usage(self) -> KvUsage:
        usage = KvUsage(
            free_kv_tokens=self._free_pages * PAGE_TOKENS,
            cached_kv_tokens=len(self._idle) * PAGE_TOKENS,
            total_kv_tokens=self._pages * PAGE_TOKENS,
        )
        if not (windows := self._windows):
            return usage
        tables = (each.window for each in self._allocations.values())
        return usage._replace(
            free_window_tokens=windows.unpromised_pages(tables) * PAGE_TOKENS,
            total_window_tokens=windows.promisable_pages * PAGE_TOKENS,
            sequence_window_tokens=windows.window.sequence_pages * PAGE_TOKENS,
        )

    @property
    def by_rank(self) -> Sequence["PagePool"]:
        return [self]

    def rank_of(self, owner: Hashable) -> int:
        """Only under data-parallel attention does a sequence have a rank of its own."""
        return 0

    def pages_of(self, owner: Hashable) -> list[int]:
        return self._allocations[owner].pages

    def tokens_of(self, owner: Hashable) -> Sequence[int]:
        return self._allocations[owner].token_ids if owner in self._allocations else ()

    def salt_of(self, owner: Hashable) -> int:
        return self._allocations[owner].salt

    def history(self, owner: Hashable, new_token_ids: Sequence[int]) -> Sequence[int]:
        """Returns the committed tokens and then these, in an array that numpy need not convert."""
        return self._allocations[owner].token_ids + array("q", new_token_ids)

    def holds(self, owner: Hashable, start: int, end: int) -> bool:
        """Tells whether the owner still has KV from the window of a row at `start` to `end`."""
        return not self._windows or self._windows.holds(self._allocations[owner].window, start, end)

    def cached_length(self, token_ids: Sequence[int], salt: int = 0) -> int:
        """Returns how many tokens `restore` would find, given a free page."""
        keys = partial(_Allocation(salt).page_key, token_ids)
        return self._resumable(self._longest_match(keys), keys, may_copy=True).length

    def restore(
        self,
        owner: Hashable,
        token_ids: Sequence[int],
        salt: int = 0,
        eos_token_ids: Container[int] = (),
    ) -> int:
        """Restarts the owner from the longest cached prefix. Returns its length.

        `eos_token_ids` show the window group where a chat's system prompt ends.
        """
        keys = partial(_Allocation(salt).page_key, token_ids)
        self.release(owner)
        match = self._longest_match(keys)
        for may_copy in (True, False):
            hit = self._resumable(match, keys, may_copy=may_copy)
            if self._start_from(hit, owner, salt):
                break
        allocation = self._allocations[owner]
        allocation.token_ids.extend(token_ids[: hit.length])
        if self._windows and self._caching:
            self._windows.add_prompt(
                allocation.window,
                token_ids,
                hit=hit.length,
                matched=match.length,
                eos_token_ids=eos_token_ids,
            )
        return hit.length

    def rewind(self, owner: Hashable, length: int) -> int:
        """Drops the owner's tokens past `length`, before others are written there.

        Returns how many still have KV. If that is below `length`, the rest must be recomputed.
        """
        allocation = self._allocations.get(owner) or _Allocation()
        if length >= len(allocation.token_ids):
            return len(allocation.token_ids)
        is_private = length >= len(allocation.shared) * PAGE_TOKENS
        if is_private and self.holds(owner, length, length):
            del allocation.token_ids[length:]
            return length
        computed = self.restore(owner, allocation.token_ids[:length], allocation.salt)
        for place, priority in allocation.window.priorities.items():
            self._allocations[owner].window.keep([place], priority)
        return computed

    def reserve(self, owner: Hashable, tokens: int, salt: int = 0, scratch: int = 0) -> bool:
        """Sizes the owner's pages for a pass that ends at `tokens` committed ones, and writes
        `scratch` entries after them. Returns False with no change if there are too few."""
        allocation = self._allocations.get(owner) or self._new_allocation(salt)
        needed = pages_for(tokens + scratch)
        if needed - len(allocation.pages) > self._free_pages:
            return False
        start = len(allocation.token_ids)
        if self._windows and not self._windows.resize(allocation.window, start, tokens, scratch):
            return False
        self._allocations[owner] = allocation
        while len(allocation.pages) < needed:
            allocation.pages.append(self._take_page())
        while len(allocation.pages) > needed:
            self._empty.append(allocation.pages.pop())
        return True

    def commit(self, owner: Hashable, token_ids: Sequence[int]) -> None:
        """Appends tokens whose KV has been written, and caches each page that they fill.

        It frees the pages after them, and those that have left the window.
        """
        allocation = self._allocations[owner]
        allocation.token_ids.extend(token_ids)
        length = len(allocation.token_ids)
        while len(allocation.pages) > pages_for(length):
            self._empty.append(allocation.pages.pop())
        while self._caching and length // PAGE_TOKENS > len(allocation.shared):
            self._cache_next_page(allocation)
        if self._windows:
            self._windows.truncate(allocation.window, len(allocation.pages))
            self._windows.slide(allocation.window, allocation.shared, length)

    def release(self, owner: Hashable) -> None:
        if (allocation := self._allocations.pop(owner, None)) is None:
            return
        if self._caching and allocation.unshared_tokens():
            self._cache_next_page(allocation)
        if self._windows:
            self._windows.release(allocation.window, allocation.shared, len(allocation.token_ids))
        self._empty.extend(reversed(allocation.pages[len(allocation.shared) :]))
        for cached in reversed(allocation.shared):
            cached.users -= 1
            if not cached.users:
                self._idle[cached] = None

    def reset_prefix_cache(self) -> None:
        """Evicts every cached page that no sequence uses."""
        while self._idle:
            self._empty.append(self._evict_oldest())

    def clear(self) -> None:
        """Drops all KV, that of running sequences too."""
        for owner in list(self._allocations):
            self.release(owner)
        self.reset_prefix_cache()

    @property
    def most_borrowed(self) -> int:
        """`borrowed` can lend pages for this many tokens."""
        return PAGE_TOKENS * min(self._pages, self._windows.pages if self._windows else self._pages)

    @contextmanager
    def borrowed(self, tokens: int) -> Iterator[list[int]]:
        """Lends pages to a pass that belongs to no request."""
        if not self.reserve(self, 0, scratch=tokens):
            raise StartupError(
                f"the KV cache cannot take {tokens} tokens: raise --kv-cache-memory-bytes"
            )
        try:
            yield self.pages_of(self)
        finally:
            self.release(self)

    @property
    def _free_pages(self) -> int:
        return len(self._empty) + len(self._idle)

    def _new_allocation(self, salt: int) -> _Allocation:
        allocation = _Allocation(salt)
        if self._windows:
            allocation.pages = PageTable((), allocation.window.pages)
        return allocation

    def _longest_match(self, keys: _Keys) -> _Hit:
        pages: list[CachedPage] = []
        parent = self._root
        while True:
            cached, common = parent.closest_child(key := keys(len(pages) * PAGE_TOKENS))
            if common < len(key) and (running := self._running_page(parent, key)):
                return _Hit(pages, running, len(key))
            if common < PAGE_TOKENS:
                return _Hit(pages, cached, common)
            pages.append(parent := cached)

    def _running_page(self, parent: CachedPage, key: tuple[int, ...]) -> CachedPage | None:
        """Finds the end of a prompt in the page that a running sequence is still filling. That page
        is not in the prefix tree yet, and without it each of a request's choices would prefill."""
        if not self._caching or len(key) == PAGE_TOKENS:
            return None
        for each in self._allocations.values():
            if self._last_shared(each) is parent and each.unshared_tokens()[: len(key)] == key:
                index = len(each.shared)
                window_page = each.window.pages[index] if self._windows else NULL_PAGE
                return CachedPage(each.pages[index], key, window_page=window_page)
        return None

    def _resumable(self, match: _Hit, keys: _Keys, *, may_copy: bool) -> _Hit:
        """Shortens `match` until the window group has the pages that the next row reads."""
        if not self._windows:
            return match if may_copy else match._replace(common=0)
        read_at, path = self._windows.window.read_at, [self._root, *match.pages]
        # Among the first n pages, all from index firsts[n] on still have their window pages.
        firsts = [0]
        for count, cached in enumerate(match.pages, start=1):
            firsts.append(count if cached.window_page == NULL_PAGE else firsts[-1])
        for count in reversed(range(len(path))):
            start = count * PAGE_TOKENS
            if count == len(match.pages) and match.next.window_page != NULL_PAGE:
                cached, common = match.next, match.common
            else:
                cached, common = path[count].closest_windowed_child(keys(start))
            for more in (common, 0) if may_copy and common < PAGE_TOKENS else (0,):
                if firsts[count] <= read_at(start + more).start:
                    return _Hit(match.pages[:count], cached, more)
        raise AssertionError("a sequence can always start from nothing")

    def _start_from(self, hit: _Hit, owner: Hashable, salt: int) -> bool:
        """Returns False, and holds nothing, if no page is free for a copy of the last one."""
        allocation = self._allocations[owner] = self._new_allocation(salt)
        for cached in hit.pages:
            allocation.pages.append(cached.page)
            self._share(allocation, cached)
        if windows := self._windows:
            windows.resume(allocation.window, allocation.shared, hit.length)
        if not hit.common:
            return True
        if not self._free_pages or (windows and not windows.free_pages):
            self.release(owner)
            return False
        # Taking a page may evict the source, whose content is then still in place.
        if windows:
            windows.append_copy(allocation.window, hit.next.window_page)
        allocation.pages.append(self._take_page())
        self._copy_page(hit.next.page, allocation.pages[-1])
        return True

    def _last_shared(self, allocation: _Allocation) -> CachedPage:
        return allocation.shared[-1] if allocation.shared else self._root

    def _share(self, allocation: _Allocation, cached: CachedPage) -> None:
        allocation.shared.append(cached)
        cached.users += 1
        self._idle.pop(cached, None)

    def _cache_next_page(self, allocation: _Allocation) -> None:
        index, token_ids = len(allocation.shared), allocation.unshared_tokens()
        cached, common = self._last_shared(allocation).closest_child(token_ids)
        # A longer cached page must not adopt our window page, which lacks its later tokens' KV.
        lacks_window = (
            self._windows and cached.window_page == NULL_PAGE and common < len(cached.token_ids)
        )
        if common == len(token_ids) and not lacks_window:  # It is cached already, so ours is freed.
            self._empty.append(allocation.pages[index])
            allocation.pages[index] = cached.page
        else:
            cached = self._last_shared(allocation).add_child(allocation.pages[index], token_ids)
        self._share(allocation, cached)
        if self._windows:
            self._windows.share(allocation.window, index, cached)

    def _take_page(self) -> int:
        return self._empty.pop() if self._empty else self._evict_oldest()

    def _evict_oldest(self) -> int:
        oldest, _ = self._idle.popitem(last=False)
        oldest.detach()
        if self._windows:
            self._windows.evict(oldest)
        return oldest.page
