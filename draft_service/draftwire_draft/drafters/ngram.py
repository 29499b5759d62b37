"""Drafts by lookup: what followed the sequence's last few tokens when they last appeared in it."""

from collections import defaultdict
from collections.abc import Sequence

from draftwire.ledger import SequenceKey
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2
from draftwire_draft.drafters.interface import DraftJob
from draftwire_draft.lookup import History


def _continuation(history: History, budget: int) -> TokenTree:
    if (match := history.match()) is None:
        return TokenTree()
    # A match of n tokens is taken to go on with chance n / (n + 2).
    chances, chance = [], 1.0
    for length in range(match.length, match.length + budget):
        chance *= length / (length + 2)
        chances.append(chance)
    return TokenTree.chain(history.copy_from(match.follower, budget), chances)


class NgramDrafter:
    name = "ngram"
    tokenizer_fingerprint = ""

    def __init__(self, max_model_len: int | None = None) -> None:
        self.max_model_len = max_model_len
        self._histories: defaultdict[SequenceKey, History] = defaultdict(History)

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
            trees.append(_continuation(history, job.node_budget))
        return trees

    def release(self, key: SequenceKey) -> None:
        self._histories.pop(key, None)

    def load(self) -> common_pb2.WorkerLoad:
        return common_pb2.WorkerLoad()

    def graphs(self) -> list[common_pb2.GraphShape]:
        return []
