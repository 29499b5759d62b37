"""A proposer for each of one target's sequences, and the memory that they share."""

import secrets
import time
from collections.abc import Iterable, Sequence

from llguidance import LLTokenizer

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2
from draftwire_gateway.batch import Proposal, ScheduledSequence, defer
from draftwire_gateway.request import Request
from draftwire_gateway.speculation.sources.acceptance import AcceptanceModel
from draftwire_gateway.speculation.sources.corpus import Corpus
from draftwire_gateway.speculation.sources.proposer import Proposer, SharedSources
from draftwire_gateway.speculation.sources.recycling import RecycledLogits


class Proposers:
    def __init__(self, vocabulary: LLTokenizer | None, *, shares_text: bool) -> None:
        """Requests share text exactly where they share the prefix cache: never, if it is off."""
        self._memory = SharedSources(Corpus(), RecycledLogits(), AcceptanceModel())
        self._vocabulary, self._shares_text = vocabulary, shares_text
        self._by_id: dict[int, tuple[Proposer, Sequence[int]]] = {}
        self._seconds = 0.0

    def __getitem__(self, sequence: ScheduledSequence) -> Proposer:
        if sequence.sequence_id not in self._by_id:
            request = sequence.request
            scope = request.cache_salt if self._shares_text else self._own_scope(request)
            proposer = Proposer(request, self._memory, scope, self._vocabulary)
            self._by_id[sequence.sequence_id] = proposer, sequence.tokens
        return self._by_id[sequence.sequence_id][0]

    def _own_scope(self, request: Request) -> bytes:
        """Returns a scope that only the request's choices share, by their one prompt object."""
        running = (proposer for proposer, _ in self._by_id.values())
        siblings = (each.scope for each in running if each.prompt is request.prompt)
        return next(siblings, None) or secrets.token_bytes()

    def grow(self, proposals: Sequence[Proposal], min_prob: float) -> list[TokenTree]:
        """Grows a tree for each proposal, without the drafter."""
        started = time.perf_counter()
        proposers = [self[each.sequence] for each in proposals]
        # All advance first, so that each can draft from its siblings' latest tokens.
        for proposer, each in zip(proposers, proposals, strict=True):
            proposer.advance(each.sequence.tokens)
        pairs = zip(proposers, proposals, strict=True)
        trees = [proposer.grow(each.node_budget, min_prob) for proposer, each in pairs]
        self._seconds += time.perf_counter() - started
        return trees

    def recycle(self, proposal: Proposal, top_logits: Iterable[common_pb2.TopLogits]) -> None:
        started = time.perf_counter()
        self[proposal.sequence].recycle(proposal.tree, top_logits)
        self._seconds += time.perf_counter() - started

    def take_seconds(self) -> float:
        """Returns the time spent since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def release(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            if released := self._by_id.pop(sequence_id, None):
                proposer, tokens = released
                defer(proposer.advance, tokens)  # The corpus gets the rest of the answer.
