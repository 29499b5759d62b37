"""The page pools of data-parallel attention, where a sequence's KV is on one rank alone."""

from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from draftwire_engine.kv_cache.page_pool import KvUsage, PagePool
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS

_SUMMED = (
    "free_kv_tokens",
    "total_kv_tokens",
    "cached_kv_tokens",
    "free_window_tokens",
    "total_window_tokens",
)


class _Place(NamedTuple):
    rank: int
    prompt_tokens: int  # They count against the rank at once, though a prefill takes many passes.


class _Use(NamedTuple):
    usage: KvUsage
    tokens: int  # It counts the rank's sequences' tokens, even those still to be prefilled.
    room: int  # It counts the free tokens that no prefill will take.


class RankPools:
    """Rank 0 allocates for all ranks. The methods are PagePool's, on the owner's rank."""

    def __init__(self, pools: Sequence[PagePool]) -> None:
        self._pools = pools
        self._places: dict[Hashable, _Place] = {}

    def usage(self) -> KvUsage:
        uses = self._uses()
        sums = {name: sum(getattr(each.usage, name) for each in uses) for name in _SUMMED}
        longest = max(0, *(each.room for each in uses))
        return uses[0].usage._replace(**sums, longest_free_kv_tokens=longest)

    @property
    def by_rank(self) -> Sequence[PagePool]:
        return self._pools

    def rank_of(self, owner: Hashable) -> int:
        return self._places[owner].rank if owner in self._places else 0

    def pages_of(self, owner: Hashable) -> list[int]:
        return self._pool(owner).pages_of(owner)

    def tokens_of(self, owner: Hashable) -> Sequence[int]:
        return self._pool(owner).tokens_of(owner)

    def salt_of(self, owner: Hashable) -> int:
        return self._pool(owner).salt_of(owner)

    def history(self, owner: Hashable, new_token_ids: Sequence[int]) -> Sequence[int]:
        return self._pool(owner).history(owner, new_token_ids)

    def holds(self, owner: Hashable, start: int, end: int) -> bool:
        return self._pool(owner).holds(owner, start, end)

    def cached_length(self, token_ids: Sequence[int], salt: int = 0) -> int:
        return max(each.cached_length(token_ids, salt) for each in self._pools)

    def restore(
        self,
        owner: Hashable,
        token_ids: Sequence[int],
        salt: int = 0,
        eos_token_ids: Container[int] = (),
    ) -> int:
        self.release(owner)
        hits = [each.cached_length(token_ids, salt) for each in self._pools]
        self._place(owner, len(token_ids) + 1, hits)
        return self._pool(owner).restore(owner, token_ids, salt, eos_token_ids)

    def rewind(self, owner: Hashable, length: int) -> int:
        return self._pool(owner).rewind(owner, length)

    def reserve(self, owner: Hashable, tokens: int, salt: int = 0, scratch: int = 0) -> bool:
        if is_new := owner not in self._places:
            self._place(owner, tokens, [0] * len(self._pools))
        fits = self._pool(owner).reserve(owner, tokens, salt, scratch)
        if is_new and not fits:
            del self._places[owner]
        return fits

    def commit(self, owner: Hashable, token_ids: Sequence[int]) -> None:
        self._pool(owner).commit(owner, token_ids)

    def release(self, owner: Hashable) -> None:
        self._pool(owner).release(owner)
        self._places.pop(owner, None)

    def reset_prefix_cache(self) -> None:
        for each in self._pools:
            each.reset_prefix_cache()

    def clear(self) -> None:
        for each in self._pools:
            each.clear()
        self._places.clear()

    @property
    def most_borrowed(self) -> int:
        return self._pools[0].most_borrowed

    @contextmanager
    def borrowed(self, tokens: int) -> Iterator[list[int]]:
        """No request holds a page yet, so every rank may write to these."""
        with self._pools[0].borrowed(tokens) as pages:
            yield pages

    def _pool(self, owner: Hashable) -> PagePool:
        return self._pools[self.rank_of(owner)]

    def _place(self, owner: Hashable, tokens: int, hits: Sequence[int]) -> None:
        """Takes the rank with the fewest tokens, less those that its prefix cache saves."""
        uses = self._uses()

        def cost(rank: int) -> tuple[int, ...]:
            use = uses[rank]
            in_window = min(tokens, use.usage.sequence_window_tokens) - use.usage.free_window_tokens
            return max(tokens - use.room, in_window, 0), use.tokens - hits[rank], -hits[rank]

        self._places[owner] = _Place(min(range(len(uses)), key=cost), tokens)

    def _uses(self) -> list[_Use]:
        usages = [each.usage() for each in self._pools]
        tokens, room = [0] * len(usages), [each.free_kv_tokens for each in usages]
        for owner, (rank, prompt_tokens) in self._places.items():
            computed = len(self._pools[rank].tokens_of(owner))
            tokens[rank] += max(computed, prompt_tokens, PAGE_TOKENS)
            room[rank] -= max(prompt_tokens - computed, 0)
        return [*map(_Use, usages, tokens, room)]


Pool: TypeAlias = PagePool | RankPools
