"""The pages of the prefix cache, as a trie of their tokens."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from draftwire.lookup import common_length
from draftwire_engine.kv_cache.eviction import LOW, Priority
from draftwire_engine.kv_layouts.pages import NULL_PAGE

_BY_TOKENS = attrgetter("token_ids")


@dataclass(eq=False, slots=True)
class CachedPage:
    """Holds the KV of `token_ids`, which follow its ancestors' tokens. The root is empty."""

    page: int
    token_ids: tuple[int, ...]
    parent: "CachedPage | None" = None
    children: list["CachedPage"] = field(default_factory=list)  # They are sorted by their tokens.
    users: int = 0
    # Its page in the window group may be evicted before this one.
    window_page: int = NULL_PAGE
    window_users: int = 0
    priority: Priority = LOW

    def closest_child(self, token_ids: tuple[int, ...]) -> tuple["CachedPage", int]:
        """Returns the child that shares the longest prefix with `token_ids`, and that length."""
        place = bisect_left(self.children, token_ids, key=_BY_TOKENS)
        return self._closest(self.children[max(place - 1, 0) : place + 1], token_ids)

    def closest_windowed_child(self, token_ids: tuple[int, ...]) -> tuple["CachedPage", int]:
        """Like `closest_child`, but considers only the children that have a window page."""
        place = bisect_left(self.children, token_ids, key=_BY_TOKENS)
        neighbours: list[CachedPage] = []
        for side in (reversed(self.children[:place]), self.children[place:]):
            neighbours += islice((child for child in side if child.window_page != NULL_PAGE), 1)
        return self._closest(neighbours, token_ids)

    def _closest(
        self, children: list["CachedPage"], token_ids: tuple[int, ...]
    ) -> tuple["CachedPage", int]:
        matches = ((child, _common_length(child.token_ids, token_ids)) for child in children)
        return max(matches, key=lambda match: match[1], default=(self, 0))

    def add_child(self, page: int, token_ids: tuple[int, ...]) -> "CachedPage":
        child = CachedPage(page, token_ids, self)
        insort(self.children, child, key=_BY_TOKENS)
        return child

    def detach(self) -> None:
        assert self.parent
        assert not self.children
        siblings = self.parent.children
        del siblings[bisect_left(siblings, self.token_ids, key=_BY_TOKENS)]


def _common_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    return len(first) if first == second else common_length(first, second)
