"""Drafts by lookup: what followed the sequence's last few tokens when they last appeared in it."""

from collections import defaultdict
from collections.abc import Sequence

from draftwire.ledger import SequenceKey
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2
from draftwire_draft.drafters.interface import DraftJob

_LONGEST_MATCH = 4


class _History:
    """One sequence's tokens. Nothing in it ever drafts for another sequence."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._follower: dict[tuple[int, ...], int] = {}  # N-gram -> index of what last came next.

    def update(self, start: int, token_ids: list[int]) -> None:
        if start < len(self._tokens):
            token_ids = self._tokens[:start] + token_ids
            self._tokens, self._follower = [], {}
        for token in token_ids:
            for suffix in self._suffixes():
                self._follower[suffix] = len(self._tokens)
            self._tokens.append(token)

    def continuation(self, budget: int) -> TokenTree:
        match = next((suffix for suffix in self._suffixes() if suffix in self._follower), None)
        if match is None:
            return TokenTree()
        start = self._follower[match]
        period = len(self._tokens) - start  # A copy that reaches the end goes on repeating itself.
        token_ids = [self._tokens[start + index % period] for index in range(budget)]
        # A match of n tokens is taken to go on with chance n / (n + 2).
        chances, chance = [], 1.0
        for length in range(len(match), len(match) + budget):
            chance *= length / (length + 2)
            chances.append(chance)
        return TokenTree.chain(token_ids, chances)

    def _suffixes(self) -> list[tuple[int, ...]]:
        """Longest first."""
        tail = tuple(self._tokens[-_LONGEST_MATCH:])
        return [tail[start:] for start in range(len(tail))]


class NgramDrafter:
    name = "ngram"
    tokenizer_fingerprint = ""

    def __init__(self, max_model_len: int | None = None) -> None:
        self.max_model_len = max_model_len
        self._histories: defaultdict[SequenceKey, _History] = defaultdict(_History)

    def restore(self, key: SequenceKey, token_ids: list[int]) -> int:
        self._histories[key].update(0, token_ids)
        return len(token_ids)

    def reserve(self, job: DraftJob) -> bool:
        return True

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        trees = []
        for job in jobs:
            history = self._histories[job.update.key]
            history.update(job.update.start, job.update.token_ids)
            trees.append(history.continuation(job.node_budget))
        return trees

    def release(self, key: SequenceKey) -> None:
        self._histories.pop(key, None)

    def load(self) -> common_pb2.WorkerLoad:
        return common_pb2.WorkerLoad()

    def graphs(self) -> list[common_pb2.GraphShape]:
        return []
