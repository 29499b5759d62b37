"""Runs a sequence's earlier tokens again, for a head that needs their hidden states."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from draftwire.sampling import SamplingOptions
from draftwire.worker.sequence_table import SequenceKey
from draftwire_engine.batch import Segment
from draftwire_engine.kv_cache.rank_pools import Pool


class Recomputer:
    """A row whose window the sequence has given back cannot run on the sequence's own pages.

    So it runs in a second sequence of the same tokens. That starts from the prefix cache, and is
    kept from one recompute to the next, since a head reads a long prompt in many.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._keys: set[SequenceKey] = set()

    def segment(self, key: SequenceKey, start: int, end: int, most_rows: int) -> Segment | None:
        """Returns the rows to run next. While the window is rebuilt, they begin before `start`."""
        pool, owner, token_ids = self._pool, (self, key), self._pool.tokens_of(key)
        if pool.holds(key, start, end):
            self.release(key)
            return replace(self._rows(key, start, token_ids[start:end]), writes_kv=False)
        computed = len(pool.tokens_of(owner))
        if (
            key not in self._keys
            or computed > start
            or pool.tokens_of(owner) != token_ids[:computed]
        ):
            self._keys.add(key)
            computed = pool.restore(owner, token_ids[:start], pool.salt_of(key))
        if end - computed > most_rows:
            end = min(computed + most_rows, start)
        if not pool.reserve(owner, end):
            return None
        return self._rows(owner, computed, token_ids[computed:end])

    def _rows(self, owner: Hashable, start: int, token_ids: Sequence[int]) -> Segment:
        pages, rank = self._pool.pages_of(owner), self._pool.rank_of(owner)
        return Segment(pages, start, token_ids, None, SamplingOptions(), rank=rank)

    def commit(self, key: SequenceKey, segment: Segment) -> None:
        if segment.writes_kv:
            self._pool.commit((self, key), segment.token_ids)
            if self._pool.holds(key, segment.start + segment.rows, len(self._pool.tokens_of(key))):
                self.release(key)

    def release(self, key: SequenceKey) -> None:
        self._keys.discard(key)
        self._pool.release((self, key))

    def release_all(self) -> bool:
        """Frees the second sequences' KV for a request. Returns whether there were any."""
        keys = [*self._keys]
        for key in keys:
            self.release(key)
        return bool(keys)
