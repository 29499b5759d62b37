"""A head's sequences, whose cache has an entry for each token but the first."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from draftwire.sequence_table import Refusal, SequenceKey, Update
from draftwire_engine.page_pool import PagePool


class Sequences:
    """Entry j depends on every token up to j + 1, so the prefix cache knows it by that token."""

    def __init__(self, pool: PagePool, vocab_size: int) -> None:
        self._pool, self._vocab_size = pool, vocab_size
        self._tokens: defaultdict[SequenceKey, array[int]] = defaultdict(lambda: array("q"))

    def restore(self, key: SequenceKey, token_ids: list[int]) -> int:
        entries = self._pool.restore(key, self._names(token_ids, 0))
        tokens = self._tokens[key] = array("q", token_ids[: entries + 1])
        return len(tokens)

    def reserve(self, update: Update, scratch_entries: int) -> bool:
        try:
            self._pool.rewind(update.key, first_entry(update))
        except Refusal as refusal:
            raise Refusal.resend((refusal.held or 0) + 1) from None
        if has_room := self._pool.reserve(update.key, update.end - 1 + scratch_entries):
            self._tokens[update.key][update.start :] = array("q", update.token_ids)
        return has_room

    def tokens_of(self, key: SequenceKey) -> Sequence[int]:
        """With those of the update that was last reserved."""
        return self._tokens[key]

    def commit(self, update: Update) -> None:
        self._pool.commit(update.key, self._names(self._tokens[update.key], first_entry(update)))

    def release(self, key: SequenceKey) -> None:
        self._pool.release(key)
        self._tokens.pop(key, None)

    def _names(self, token_ids: Sequence[int], start: int) -> list[int]:
        """Of the entries from `start` on. The first stands for two tokens."""
        names = list(token_ids[start + 1 :])
        if names and not start:
            names[0] += token_ids[0] * self._vocab_size
        return names


def first_entry(update: Update) -> int:
    return max(update.start - 1, 0)
