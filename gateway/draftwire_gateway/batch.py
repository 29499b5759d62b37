"""The values that a round's stages hand on: schedule, propose, verify, commit."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from draftwire.tree import NO_TREE, TokenTree
from draftwire.v1 import common_pb2, draft_pb2, target_pb2
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.request import Request

# A target takes at most this many plain steps on one message. New work interrupts them.
MAX_STEPS = 32

ResponseT = TypeVar("ResponseT", draft_pb2.ProposeResponse, target_pb2.VerifyResponse)


class ScheduledSequence(NamedTuple):
    """A sequence as it stood when it was scheduled. The target runs `tokens[start:end]`."""

    sequence_id: int
    request: Request
    tokens: Sequence[int]  # This is the sequence's own list, so it later grows past `length`.
    length: int
    start: int
    end: int
    # The target first looks for `tokens[:start]` in its prefix cache, and prefills what it misses.
    needs_lookup: bool
    scores_prompt: bool
    cached_tokens: int  # The prompt's first lookup found this many.

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - self.length

    @property
    def samples(self) -> bool:
        """It is False for a prefill chunk that has more after it."""
        return self.end == self.length

    @property
    def is_decode(self) -> bool:
        """A prefill carries no tree, which would only delay the first token."""
        is_last_row = self.start + 1 == self.length > len(self.request.prompt)
        return is_last_row and not self.needs_lookup

    def write_lookup(self, lookup: common_pb2.PrefixLookup, end: int) -> None:
        lookup.sequence_id, lookup.cache_salt = self.sequence_id, self.request.cache_salt
        lookup.adapter = self.request.version.adapter
        lookup.token_ids.extend(self.tokens[:end])

    def write_update(self, update: common_pb2.SequenceUpdate, start: int, end: int) -> None:
        """Writes in place, since protobuf would copy a message that was built apart."""
        request = self.request
        update.sequence_id, update.num_computed_tokens = self.sequence_id, start
        update.token_ids.extend(self.tokens[start:end])
        sampling = request.sampling_at(end) if end == self.length else request.unadjusted
        update.sampling.CopyFrom(sampling)
        if request.cache_salt:
            update.cache_salt, update.adapter = request.cache_salt, request.version.adapter


class SchedulerOutput(NamedTuple):
    """What the scheduler chose for a round."""

    sequences: list[ScheduledSequence]
    spare_rows: int = 0  # Draft nodes and the tokens that lookups miss may take these.
    expected_misses: int = 0  # The lookups will probably miss this many tokens.
    max_steps: int = 1
    is_isolated: bool = False  # Its rows may have crashed a target, so it has the pass to itself.


class Proposal(NamedTuple):
    """A scheduled sequence with its draft tree, which is empty for a plain step or a prefill."""

    sequence: ScheduledSequence
    tree: TokenTree = NO_TREE
    node_budget: int = 0
    fallback: Fallback | None = None
    max_steps: int = MAX_STEPS
    wants_hidden_states: bool = False
    top_logits: int = 0  # The target returns this many at each node, for token recycling.
    drafted: TokenTree | None = None  # This is the drafter's own tree, if it was asked for one.
    draft_seconds: float = 0.0
    masks: Sequence[bytes] = ()
    predicted: tuple[int, ...] = ()  # The request's `prediction` proposed these nodes.


@dataclass(slots=True)
class Rpc(Generic[ResponseT]):
    """One round trip. `response` is None if the stream ended, or the sender gave up waiting."""

    response: ResponseT | None
    sent_ns: int
    ended_ns: int
    hidden_states: Sequence[memoryview] = ()  # These rows were cut out of the results.

    @property
    def seconds(self) -> float:
        return (self.ended_ns - self.sent_ns) / 1e9

    def seconds_by_part(self) -> tuple[float, float, float]:
        """Returns the time in the worker's queue, in its step, and on the wire."""
        assert self.response
        queue, compute = self.response.timings.queue_seconds, self.response.timings.compute_seconds
        return queue, compute, max(self.seconds - queue - compute, 0)


class StepResult(NamedTuple):
    """One pass of the target. Only a round's first step runs the trees and prefills."""

    number: int
    proposals: Sequence[Proposal]
    rpc: Rpc[target_pb2.VerifyResponse]
    results: Sequence[target_pb2.VerifyResult]  # It is empty if the target was lost.
    cache_hits: dict[int, int]  # Each sequence that was looked up found this many tokens.


def defer(work: Callable[..., object], *arguments: object) -> None:
    """Runs the work once the next RPC has left, so that no worker waits for it.

    gRPC writes a message in the event loop's iteration after the one that queues it.
    """
    loop = asyncio.get_running_loop()
    loop.call_soon(loop.call_soon, work, *arguments)
