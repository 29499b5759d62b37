"""The KV page allocator and prefix cache. A page is what vLLM calls a block.

A full page of committed tokens never changes, so sequences share it. A prefix that ends within a
page is copied, which makes a cache hit exact to the token.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from draftwire.errors import StartupError
from draftwire.sequence_table import Refusal
from draftwire.v1 import common_pb2
from draftwire_engine.pages import PAGE_TOKENS, pages_for
from draftwire_engine.prefix_tree import CachedPage


@dataclass(slots=True)
class _Allocation:
    salt: int = 0
    token_ids: "array[int]" = field(default_factory=lambda: array("q"))  # Committed, with KV.
    pages: list[int] = field(default_factory=list)
    shared: list[CachedPage] = field(default_factory=list)  # The leading pages, once cached.

    def unshared_tokens(self) -> tuple[int, ...]:
        """The key of the first page that is not in the prefix cache."""
        return self.page_key(self.token_ids, len(self.shared) * PAGE_TOKENS)

    def page_key(self, token_ids: Sequence[int], start: int) -> tuple[int, ...]:
        """The salt goes into the first token, so sequences of two salts differ from their start."""
        key = tuple(token_ids[start : start + PAGE_TOKENS])
        return key if start or not key else (key[0] + (self.salt << 64), *key[1:])


class PagePool:
    def __init__(self, pages: int, copy_page: Callable[[int, int], None], *, caching: bool) -> None:
        self._pages = pages
        self._copy_page = copy_page
        self._caching = caching
        # A stack: reusing the latest pages leaves the rest untouched, so the OS never maps them.
        self._empty = list(reversed(range(pages)))
        self._root = CachedPage(-1, ())
        # Cached pages without users, oldest first. A page always comes before its parent.
        self._idle: OrderedDict[CachedPage, None] = OrderedDict()
        self._allocations: dict[Hashable, _Allocation] = {}

    def load(self) -> common_pb2.WorkerLoad:
        return common_pb2.WorkerLoad(
            free_kv_tokens=self._free_pages * PAGE_TOKENS,
            cached_kv_tokens=len(self._idle) * PAGE_TOKENS,
            total_kv_tokens=self._pages * PAGE_TOKENS,
            page_tokens=PAGE_TOKENS,
        )

    def pages_of(self, owner: Hashable) -> list[int]:
        return self._allocations[owner].pages

    def tokens_of(self, owner: Hashable) -> Sequence[int]:
        return self._allocations[owner].token_ids if owner in self._allocations else ()

    def history(self, owner: Hashable, new_token_ids: Sequence[int]) -> Sequence[int]:
        """The owner's committed tokens and then these, as an array that numpy need not convert."""
        return self._allocations[owner].token_ids + array("q", new_token_ids)

    def restore(self, owner: Hashable, token_ids: Sequence[int], salt: int = 0) -> int:
        """Restarts the owner from the longest cached prefix. Returns its length."""
        self.release(owner)
        allocation = self._allocations[owner] = _Allocation(salt)
        held = 0
        while True:
            wanted = allocation.page_key(token_ids, held)
            cached, common = self._last_shared(allocation).closest_child(wanted)
            if common < PAGE_TOKENS:
                break
            allocation.pages.append(cached.page)
            self._share(allocation, cached)
            held += PAGE_TOKENS
        if common and self._free_pages:
            # If this evicts `cached`, it reuses its page.
            allocation.pages.append(self._take_page())
            self._copy_page(cached.page, allocation.pages[-1])
            held += common
        allocation.token_ids.extend(token_ids[:held])
        return held

    def rewind(self, owner: Hashable, length: int) -> None:
        """Drops the owner's tokens past `length`, before others are written there."""
        allocation = self._allocations.get(owner) or _Allocation()
        if length < len(allocation.shared) * PAGE_TOKENS:
            held = self.restore(owner, allocation.token_ids[:length], allocation.salt)
        else:
            del allocation.token_ids[length:]
            held = len(allocation.token_ids)
        if held < length:
            raise Refusal.resend(held)

    def reserve(self, owner: Hashable, tokens: int, salt: int = 0) -> bool:
        """Grows or shrinks the owner's pages to hold `tokens`, or returns False with no change."""
        allocation, needed = self._allocations.get(owner) or _Allocation(salt), pages_for(tokens)
        if needed - len(allocation.pages) > self._free_pages:
            return False
        self._allocations[owner] = allocation
        while len(allocation.pages) < needed:
            allocation.pages.append(self._take_page())
        while len(allocation.pages) > needed:
            self._empty.append(allocation.pages.pop())
        return True

    def commit(self, owner: Hashable, token_ids: Sequence[int]) -> None:
        """Appends tokens whose KV has been written, and caches each page that they fill."""
        allocation = self._allocations[owner]
        allocation.token_ids.extend(token_ids)
        while self._caching and len(allocation.token_ids) // PAGE_TOKENS > len(allocation.shared):
            self._cache_next_page(allocation)

    def release(self, owner: Hashable) -> None:
        if (allocation := self._allocations.pop(owner, None)) is None:
            return
        if self._caching and allocation.unshared_tokens():
            self._cache_next_page(allocation)
        self._empty.extend(reversed(allocation.pages[len(allocation.shared) :]))
        for cached in reversed(allocation.shared):
            cached.users -= 1
            if not cached.users:
                self._idle[cached] = None

    @contextmanager
    def borrowed(self, tokens: int) -> Iterator[list[int]]:
        """Temporary pages for a warm-up pass, before any request holds one."""
        if not self.reserve(self, tokens):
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

    def _last_shared(self, allocation: _Allocation) -> CachedPage:
        return allocation.shared[-1] if allocation.shared else self._root

    def _share(self, allocation: _Allocation, cached: CachedPage) -> None:
        allocation.shared.append(cached)
        cached.users += 1
        self._idle.pop(cached, None)

    def _cache_next_page(self, allocation: _Allocation) -> None:
        index, token_ids = len(allocation.shared), allocation.unshared_tokens()
        cached, common = self._last_shared(allocation).closest_child(token_ids)
        if common == len(token_ids):  # Already cached by another sequence, so free our copy.
            self._empty.append(allocation.pages[index])
            allocation.pages[index] = cached.page
        else:
            cached = self._last_shared(allocation).add_child(allocation.pages[index], token_ids)
        self._share(allocation, cached)

    def _take_page(self) -> int:
        if self._empty:
            return self._empty.pop()
        oldest, _ = self._idle.popitem(last=False)
        oldest.detach()
        return oldest.page
