"""One choice of one request, as the scheduler sees it: tokens, and no text."""

import time
from bisect import insort
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from draftwire.v1 import target_pb2
from draftwire_gateway.batch import Proposal, ScheduledSequence, defer
from draftwire_gateway.errors import RequestError
from draftwire_gateway.request import Request


class SequenceOutput(NamedTuple):
    """What one step gave one sequence."""

    proposal: Proposal
    result: target_pb2.VerifyResult
    token_ids: list[int]  # They may run past a stop or `max_tokens`.
    verify_seconds: float
    is_last: bool
    scheduled_at: float
    cached_tokens: int


# Returns False to abort the sequence, as at a stop string.
Listener = Callable[[SequenceOutput | RequestError], bool]


class Sequence:
    """The target has KV for `tokens[:num_computed]`, which leaves out at least the last token.

    Workers hold only a cache, so `evict` is all that preemption or a lost target takes.
    """

    def __init__(self, sequence_id: int, request: Request, listener: Listener) -> None:
        self.id, self.request, self.listener = sequence_id, request, listener
        self.rank = request.priority, sequence_id  # The lowest runs first.
        self.tokens = [*request.prompt, *request.resumed_tokens]
        self.num_computed = 0
        self.kv_rank = 0  # The target's rank that has its KV, under data-parallel attention.
        self.is_finished = False
        self.needs_lookup = True  # In the prefix cache of the target that it is on.
        self.expected_hit = 0  # The router's guess at what that lookup will find.
        self.shares_prompt_kv = request.choice > 0  # Whose prompt pages it can share.
        self.keeps_kv = False  # Once finished, for a conversation's next turn.
        self.previous_turn_id: int | None = None  # In a conversation.
        self.suspected_rows = range(0)  # They were in a pass when its target crashed.
        self._max_length = len(request.prompt) + request.max_tokens
        self._scored_until = request.num_prompt_logprobs
        self._scheduled_at = 0.0
        self._cached_tokens: int | None = None

    @property
    def tokens_left(self) -> int:
        return self._max_length - len(self.tokens)

    @property
    def scores_prompt(self) -> bool:
        return self.num_computed < self._scored_until

    def scheduled(self, start: int, end: int) -> ScheduledSequence:
        self._scheduled_at = self._scheduled_at or time.monotonic()
        state = start > self.num_computed, self.scores_prompt, self._cached_tokens or 0
        tokens = self.tokens
        return ScheduledSequence(self.id, self.request, tokens, len(tokens), start, end, *state)

    def commit(
        self, proposal: Proposal, result: target_pb2.VerifyResult, hit: int, seconds: float
    ) -> SequenceOutput:
        """The only place where tokens and KV are added. `hit` is what a lookup found."""
        if self._cached_tokens is None:  # After a preemption it would find its own tokens.
            self._cached_tokens = min(hit, len(self.request.prompt))
        self.tokens += (token_ids := result.token_ids[:])
        self.num_computed, self.needs_lookup = result.outcome.held, False
        self.kv_rank = result.kv_rank
        if self.num_computed >= self.suspected_rows.stop:
            self.suspected_rows = range(0)
        if not self.scores_prompt:
            self._scored_until = 0  # Otherwise an eviction would score it again.
            has_stopped = not self.request.stop_token_ids.isdisjoint(token_ids)
            self.is_finished = has_stopped or len(self.tokens) >= self._max_length
        admission = self._scheduled_at, self._cached_tokens
        return SequenceOutput(proposal, result, token_ids, seconds, self.is_finished, *admission)

    def suspect(self, end: int) -> None:
        # A target that takes several steps may crash before it has sent the last result.
        rows = range(self.num_computed, max(end, self.num_computed + 2))
        self.suspected_rows = self.suspected_rows or rows

    def evict(self) -> None:
        self.num_computed = self.expected_hit = 0
        self.needs_lookup, self.shares_prompt_kv = True, False

    def join(self, queue: "deque[Sequence]") -> None:
        insort(queue, self, key=lambda each: each.rank)

    def abort(self, error: RequestError | None = None) -> None:
        if error and not self.is_finished:
            defer(self.listener, error)  # Behind the outputs that are on their way.
        self.is_finished = True
