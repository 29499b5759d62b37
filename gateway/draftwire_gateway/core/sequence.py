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
    """The target has KV for `tokens[:num_computed_tokens]`, which never includes the last token.

    Workers hold only a cache, so `evict` is all that preemption or a lost target takes.
    """

    def __init__(self, sequence_id: int, request: Request, listener: Listener) -> None:
        self.id, self.request, self.listener = sequence_id, request, listener
        self.queue_order = request.priority, sequence_id  # The lowest runs first.
        self.tokens = [*request.prompt, *request.resumed_tokens]
        self.num_computed_tokens = 0
        self.kv_rank = 0  # Under data-parallel attention, this rank of the target has its KV.
        self.is_finished = False
        self.needs_lookup = True  # Its target's prefix cache has not been asked yet.
        self.expected_hit = 0  # The router expects the lookup to find this many tokens.
        self.shares_prompt_kv = request.choice > 0  # The first choice has those pages.
        self.keeps_kv = False  # A conversation keeps a finished turn's KV for the next.
        self.previous_turn_id: int | None = None
        self.crashed_rows = range(0)  # These rows were in a pass when its target crashed.
        self._max_length = len(request.prompt) + request.max_tokens
        self._scored_until = request.num_prompt_logprobs
        self._scheduled_at = 0.0
        self._cached_tokens: int | None = None

    @property
    def tokens_left(self) -> int:
        return self._max_length - len(self.tokens)

    @property
    def scores_prompt(self) -> bool:
        return self.num_computed_tokens < self._scored_until

    def scheduled(self, start: int, end: int) -> ScheduledSequence:
        self._scheduled_at = self._scheduled_at or time.monotonic()
        state = start > self.num_computed_tokens, self.scores_prompt, self._cached_tokens or 0
        tokens = self.tokens
        return ScheduledSequence(self.id, self.request, tokens, len(tokens), start, end, *state)

    def commit(
        self, proposal: Proposal, result: target_pb2.VerifyResult, hit: int, seconds: float
    ) -> SequenceOutput:
        """This is the only place where tokens and KV are added. `hit` is what a lookup found."""
        if self._cached_tokens is None:  # After a preemption it would find its own tokens.
            self._cached_tokens = min(hit, len(self.request.prompt))
        self.tokens += (token_ids := result.token_ids[:])
        self.num_computed_tokens, self.needs_lookup = result.outcome.num_computed_tokens, False
        self.kv_rank = result.kv_rank
        if self.num_computed_tokens >= self.crashed_rows.stop:
            self.crashed_rows = range(0)
        if not self.scores_prompt:
            self._scored_until = 0  # Otherwise an eviction would score it again.
            has_stopped = not self.request.stop_token_ids.isdisjoint(token_ids)
            self.is_finished = has_stopped or len(self.tokens) >= self._max_length
        admission = self._scheduled_at, self._cached_tokens
        return SequenceOutput(proposal, result, token_ids, seconds, self.is_finished, *admission)

    def note_crash(self, end: int) -> None:
        # A target that takes several steps may crash before it has sent the last result.
        rows = range(self.num_computed_tokens, max(end, self.num_computed_tokens + 2))
        self.crashed_rows = self.crashed_rows or rows

    def evict(self) -> None:
        self.num_computed_tokens = self.expected_hit = 0
        self.needs_lookup, self.shares_prompt_kv = True, False

    def join(self, queue: "deque[Sequence]") -> None:
        insort(queue, self, key=lambda each: each.queue_order)

    def abort(self, error: RequestError | None = None) -> None:
        if error and not self.is_finished:
            defer(self.listener, error)  # It must follow the outputs that are on their way.
        self.is_finished = True
