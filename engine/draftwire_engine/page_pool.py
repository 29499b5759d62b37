"""Who holds which KV pages, and the prefix cache that keeps them once nobody does.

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
class _Holding:
    token_ids: "array[int]" = field(default_factory=lambda: array("q"))  # Committed, with KV.
    pages: list[int] = field(default_factory=list)
    shared: list[CachedPage] = field(default_factory=list)  # The first of `pages`.

    def unshared_tokens(self) -> tuple[int, ...]:
        """Those of the first page that is not shared."""
        start = len(self.shared) * PAGE_TOKENS
        return tuple(self.token_ids[start : start + PAGE_TOKENS])


class PagePool:
    def __init__(self, pages: int, copy_page: Callable[[int, int], None], *, caching: bool) -> None:
        self._pages = pages
        self._copy_page = copy_page
        self._caching = caching
        # A stack: reusing the latest pages leaves the rest untouched, and so not resident.
        self._empty = list(reversed(range(pages)))
        self._root = CachedPage(-1, ())
        # Cached pages without users, oldest first. A page always comes before its parent.
        self._idle: OrderedDict[CachedPage, None] = OrderedDict()
        self._holdings: dict[Hashable, _Holding] = {}

    def load(self) -> common_pb2.WorkerLoad:
        return common_pb2.WorkerLoad(
            free_kv_tokens=self._free_pages * PAGE_TOKENS,
            cached_kv_tokens=len(self._idle) * PAGE_TOKENS,
            total_kv_tokens=self._pages * PAGE_TOKENS,
            page_tokens=PAGE_TOKENS,
        )

    def pages_of(self, owner: Hashable) -> list[int]:
        return self._holdings[owner].pages

    def tokens_of(self, owner: Hashable) -> Sequence[int]:
        return self._holdings[owner].token_ids if owner in self._holdings else ()

    def history(self, owner: Hashable, new_token_ids: Sequence[int]) -> Sequence[int]:
        """The owner's committed tokens and then these, in a form that numpy reads at no cost."""
        return self._holdings[owner].token_ids + array("q", new_token_ids)

    def restore(self, owner: Hashable, token_ids: Sequence[int]) -> int:
        """Starts the owner anew from the longest cached prefix. Returns its length."""
        self.release(owner)
        holding = self._holdings[owner] = _Holding()
        held = 0
        while True:
            wanted = tuple(token_ids[held : held + PAGE_TOKENS])
            cached, common = self._tip(holding).closest_child(wanted)
            if common < PAGE_TOKENS:
                break
            holding.pages.append(cached.page)
            self._share(holding, cached)
            held += PAGE_TOKENS
        if common and self._free_pages:
            holding.pages.append(self._take_page())  # If this evicts `cached`, it is that page.
            self._copy_page(cached.page, holding.pages[-1])
            held += common
        holding.token_ids.extend(token_ids[:held])
        return held

    def rewind(self, owner: Hashable, length: int) -> None:
        """Drops the owner's tokens past `length`, before others are written there."""
        holding = self._holdings.get(owner) or _Holding()
        if length < len(holding.shared) * PAGE_TOKENS:
            held = self.restore(owner, holding.token_ids[:length])
        else:
            del holding.token_ids[length:]
            held = len(holding.token_ids)
        if held < length:
            raise Refusal.resend(held)

    def reserve(self, owner: Hashable, tokens: int) -> bool:
        """Grows or shrinks the owner's pages to hold `tokens`, or changes nothing and says no."""
        holding, needed = self._holdings.get(owner) or _Holding(), pages_for(tokens)
        if needed - len(holding.pages) > self._free_pages:
            return False
        self._holdings[owner] = holding
        while len(holding.pages) < needed:
            holding.pages.append(self._take_page())
        while len(holding.pages) > needed:
            self._empty.append(holding.pages.pop())
        return True

    def commit(self, owner: Hashable, token_ids: Sequence[int]) -> None:
        """Notes that these tokens' KV now follows the owner's, and shares the pages they fill."""
        holding = self._holdings[owner]
        holding.token_ids.extend(token_ids)
        while self._caching and len(holding.token_ids) // PAGE_TOKENS > len(holding.shared):
            self._cache_next_page(holding)

    def release(self, owner: Hashable) -> None:
        if (holding := self._holdings.pop(owner, None)) is None:
            return
        if self._caching and holding.unshared_tokens():
            self._cache_next_page(holding)
        self._empty.extend(reversed(holding.pages[len(holding.shared) :]))
        for cached in reversed(holding.shared):
            cached.users -= 1
            if not cached.users:
                self._idle[cached] = None

    @contextmanager
    def borrowed(self, tokens: int) -> Iterator[list[int]]:
        """Pages for a pass at start, when all are free."""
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

    def _tip(self, holding: _Holding) -> CachedPage:
        return holding.shared[-1] if holding.shared else self._root

    def _share(self, holding: _Holding, cached: CachedPage) -> None:
        holding.shared.append(cached)
        cached.users += 1
        self._idle.pop(cached, None)

    def _cache_next_page(self, holding: _Holding) -> None:
        index, token_ids = len(holding.shared), holding.unshared_tokens()
        cached, common = self._tip(holding).closest_child(token_ids)
        if common == len(token_ids):  # Another sequence got there first, and one copy will do.
            self._empty.append(holding.pages[index])
            holding.pages[index] = cached.page
        else:
            cached = self._tip(holding).add_child(holding.pages[index], token_ids)
        self._share(holding, cached)

    def _take_page(self) -> int:
        if self._empty:
            return self._empty.pop()
        oldest, _ = self._idle.popitem(last=False)
        oldest.detach()
        return oldest.page
