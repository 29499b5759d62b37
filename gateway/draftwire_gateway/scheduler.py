"""Picks each round's requests and prompt chunks. No tensors and no I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.generation import Generation

# Kept free for each running request, so that admitting one does not soon preempt another.
_KV_HEADROOM_TOKENS = 32


@dataclass(slots=True)
class Turn:
    """One request's part in one round. The scheduler makes it, and each stage fills in its own."""

    generation: Generation
    start: int  # The target runs `generation.tokens[start:end]`.
    end: int
    yields_tokens: bool  # False for a prompt chunk that has more after it.
    node_budget: int = 0
    tree: TokenTree = field(default_factory=TokenTree)
    fallback: Fallback | None = None
    draft_seconds: float = 0.0

    @property
    def is_single_step(self) -> bool:
        return self.yields_tokens and self.end - self.start == 1

    @property
    def is_decoding(self) -> bool:
        """The prompt's own pass carries no tree, which would only delay the first token."""
        return self.is_single_step and self.generation.emitted > 0


class Scheduler:
    """First come, first served. `running` is ordered by age."""

    def __init__(self, max_running: int, max_rows: int) -> None:
        self._max_running = min(max_running, max_rows)
        self._max_rows = max_rows
        self.running: list[Generation] = []
        self.waiting: deque[Generation] = deque()

    def __iter__(self) -> Iterator[Generation]:
        return chain(self.running, self.waiting)

    def retire(self) -> list[Generation]:
        """Removes and returns the running requests that have finished or were cancelled."""
        retired = [each for each in self.running if each.done]
        self.running = [each for each in self.running if not each.done]
        return retired

    def plan(self, kv: common_pb2.WorkerLoad) -> list[Turn]:
        self._admit(kv)
        # Every running request gets one row, and the oldest prompts share the rest.
        spare_rows = self._max_rows - len(self.running)
        turns = []
        for generation in self.running:
            start, length = generation.target_held, len(generation.tokens)
            end = min(length, start + 1 + spare_rows)
            spare_rows -= end - start - 1
            turns.append(Turn(generation, start, end, yields_tokens=end == length))
        return turns

    def preempt_youngest(self) -> Generation:
        generation = self.running.pop()
        generation.target_held = 0
        if not generation.done:
            self.waiting.appendleft(generation)
        return generation

    def _admit(self, kv: common_pb2.WorkerLoad) -> None:
        free = kv.free_kv_tokens - sum(map(_kv_still_needed, self.running))
        while self.waiting and len(self.running) < self._max_running:
            free -= _kv_still_needed(self.waiting[0])
            # A lone request does without headroom, and an empty target can get no emptier.
            fits_alone = free + _KV_HEADROOM_TOKENS >= 0 or kv.free_kv_tokens == kv.total_kv_tokens
            if free < 0 and (self.running or not fits_alone):
                break
            self.running.append(self.waiting.popleft())


def _kv_still_needed(generation: Generation) -> int:
    return len(generation.tokens) - generation.target_held + _KV_HEADROOM_TOKENS
