"""The tokens and KV pages of a draft model's or a head's sequences."""

from collections import defaultdict
from collections.abc import Sequence

from draftwire.tree import TokenTree
from draftwire.worker.sequence_table import Refusal, SequenceKey, Update
from draftwire_draft.history import TokenHistory
from draftwire_draft.interface import DraftJob
from draftwire_engine.batch import Segment
from draftwire_engine.kv_cache.rank_pools import Pool


class Sequences:
    """KV entry j is that of token j + `shift`. The shift is 0 for a model, and 1 for a head.

    Only committed tokens keep their KV. Accepted nodes run again in the next round's first pass.
    """

    def __init__(self, pool: Pool, vocab_size: int, shift: int) -> None:
        self._pool, self._vocab_size, self._shift = pool, vocab_size, shift
        self.histories: defaultdict[SequenceKey, TokenHistory] = defaultdict(TokenHistory)

    def restore(self, key: SequenceKey, token_ids: list[int], cache_salt: int = 0) -> int:
        computed = self._pool.restore(key, self._cache_keys(token_ids, 0), cache_salt) + self._shift
        self.histories[key].update(0, token_ids[:computed])
        return min(computed, len(token_ids))

    def reserve(self, update: Update, scratch_entries: int) -> bool:
        first = self._first_entry(update)
        if (computed := self._pool.rewind(update.key, first)) < first:
            raise Refusal.resend(computed + self._shift)
        entries = update.end - self._shift
        if has_room := self._pool.reserve(update.key, entries, update.cache_salt, scratch_entries):
            self.histories[update.key].update(update.start, update.token_ids)
        return has_room

    def tokens_of(self, key: SequenceKey) -> Sequence[int]:
        """Includes the update that was last reserved."""
        return self.histories[key].token_ids

    def segment(self, job: DraftJob, tree: TokenTree | None) -> Segment:
        update, shift = job.update, self._shift + job.skipped_tokens
        start, pages = self._first_entry(update), self._pool.pages_of(update.key)
        # The target's vocabulary may be padded wider than ours. A wrong token only costs speed.
        new = self.tokens_of(update.key)[start + self._shift :]
        token_ids = [token if token < self._vocab_size else 0 for token in new]
        return Segment(pages, start, token_ids, tree, update.sampling, shift=shift)

    def commit(self, update: Update) -> None:
        keys = self._cache_keys(self.tokens_of(update.key), self._first_entry(update))
        self._pool.commit(update.key, keys)

    def release(self, key: SequenceKey) -> None:
        self._pool.release(key)
        self.histories.pop(key, None)

    def _first_entry(self, update: Update) -> int:
        return max(update.start - self._shift, 0)

    def _cache_keys(self, token_ids: Sequence[int], start: int) -> list[int]:
        """The prefix cache's key for each entry from `start` on, which is its token."""
        keys = list(token_ids[start + self._shift :])
        if self._shift and keys and not start:  # A head's first entry depends on two tokens.
            keys[0] += token_ids[0] * self._vocab_size
        return keys
