"""Picks each round's requests and prompt chunks. No tensors and no I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from draftwire.tree import TokenTree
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
    def is_decoding(self) -> bool:
        """The prompt's own pass carries no tree, which would only delay the first token."""
        return self.yields_tokens and self.end - self.start == 1 and self.generation.emitted > 0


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

    def plan(self, free_kv_tokens: int) -> list[Turn]:
        self._admit(free_kv_tokens)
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

    def _admit(self, free_kv_tokens: int) -> None:
        free_kv_tokens -= sum(map(_kv_still_needed, self.running))
        while self.waiting and len(self.running) < self._max_running:
            free_kv_tokens -= _kv_still_needed(self.waiting[0])
            # A lone request is always tried: the count of free KV may be out of date.
            if free_kv_tokens < 0 and self.running:
                break
            self.running.append(self.waiting.popleft())


def _kv_still_needed(generation: Generation) -> int:
    return len(generation.tokens) - generation.target_held + _KV_HEADROOM_TOKENS
