"""Drafts without a model, from the sequence's own text and the target's earlier logits."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from draftwire.sequence_table import SequenceKey
from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_draft.drafters.interface import DraftJob, Verified
from draftwire_draft.lookup import History
from draftwire_draft.names import NGRAM
from draftwire_draft.recycling import CONTEXT_TOKENS, TOP_LOGITS, RecycledLogits

_MAX_TOKENS = 1 << 21  # Bounds a round's time, since lookup scans the whole sequence.


class NgramDrafter:
    name = NGRAM

    def __init__(self, max_model_len: int | None = None, *, shares_recycled: bool = False) -> None:
        self.max_model_len = max_model_len or _MAX_TOKENS
        self._histories: defaultdict[SequenceKey, History] = defaultdict(History)
        common = RecycledLogits()
        self._recycled: defaultdict[SequenceKey, RecycledLogits] = defaultdict(
            (lambda: common) if shares_recycled else RecycledLogits
        )

    def describe(self) -> draft_pb2.DraftServiceInfoResponse:
        return draft_pb2.DraftServiceInfoResponse(drafter=self.name, top_logits=TOP_LOGITS)

    def restore(self, key: SequenceKey, token_ids: list[int], cache_salt: int = 0) -> int:
        self._histories[key].update(0, token_ids)
        return len(token_ids)

    def reserve(self, job: DraftJob) -> bool:
        return True

    def propose(self, jobs: Sequence[DraftJob]) -> list[TokenTree]:
        trees = []
        for job in jobs:
            if job.update.cache_salt and job.update.key not in self._recycled:
                self._recycled[job.update.key] = RecycledLogits()  # Never the shared one.
            history, recycled = self._histories[job.update.key], self._recycled[job.update.key]
            history.update(job.update.start, job.update.token_ids)
            if job.verified:
                _learn(recycled, history, job.verified)
            trees.append(_grow(job, history, recycled))
        return trees

    def release(self, key: SequenceKey) -> None:
        self._histories.pop(key, None)
        self._recycled.pop(key, None)

    def load(self) -> common_pb2.WorkerLoad:
        return common_pb2.WorkerLoad()


def _learn(recycled: RecycledLogits, history: History, verified: Verified) -> None:
    contexts = [history.last(CONTEXT_TOKENS, verified.length)]
    for token, parent in zip(verified.tree.token_ids, verified.tree.parents, strict=True):
        contexts.append((*contexts[parent], token)[-CONTEXT_TOKENS:])
    # In reverse, so that the likeliest node wins where two have the same context.
    for context, top in reversed(list(zip(contexts, verified.top_logits, strict=False))):
        recycled.note(context, top)


def _grow(job: DraftJob, history: History, recycled: RecycledLogits) -> TokenTree:
    """Best first, merging the candidates of lookup and of token recycling."""
    token_ids: list[int] = []
    parents: list[int] = []
    probs: list[float] = []
    frontier: list[tuple[float, int, tuple[int, ...]]] = []  # Minus the probability, parent, path.
    prob, ending = 1.0, history.last(CONTEXT_TOKENS)
    path: tuple[int, ...] = ()
    while len(token_ids) < job.node_budget:
        shares = history.followers(path)
        recycled.add_followers(shares, ending + path)
        if job.chain:
            frontier.clear()
        for token, share in shares.items():
            if prob * share > job.price.least_chance:
                heapq.heappush(frontier, (-prob * share, len(token_ids), (*path, token)))
        if not frontier:
            break
        prob, parent, path = heapq.heappop(frontier)
        prob = -prob
        token_ids.append(path[-1])
        parents.append(parent)
        probs.append(prob)
    return TokenTree(tuple(token_ids), tuple(parents), tuple(probs))
