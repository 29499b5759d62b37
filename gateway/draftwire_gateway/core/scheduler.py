"""Picks each round's requests and prompt chunks. No tensors and no I/O."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2
from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.observability.fallbacks import Fallback

# Kept free for each running request, so that admitting one does not soon preempt another.
_KV_HEADROOM_TOKENS = 32
# Each takes a row of logits on the target.
_MAX_SCORED_ROWS = 256
_NO_TREE = TokenTree()


@dataclass(slots=True, eq=False)
class Turn:
    """One request's part in one round. The scheduler makes it, and each stage fills in its own."""

    generation: Generation
    start: int  # The target runs `generation.tokens[start:end]`.
    end: int
    yields_tokens: bool  # False for a prompt chunk that has more after it.
    is_trial: bool = False  # Of rows that may have crashed a target. It has its pass to itself.
    node_budget: int = 0
    proposed: TokenTree | None = None  # The drafter's tree, before the policy pruned it.
    tree: TokenTree = _NO_TREE
    masks: Sequence[bytes] = ()
    top_logits: int = 0  # To ask the target for, on the drafter's behalf.
    wants_features: bool = False  # The same.
    fallback: Fallback | None = None
    draft_seconds: float = 0.0

    @property
    def is_single_step(self) -> bool:
        return self.yields_tokens and self.end - self.start == 1

    @property
    def is_decoding(self) -> bool:
        """The prompt's own pass carries no tree, which would only delay the first token."""
        return self.is_single_step and self.generation.emitted > 0

    @property
    def useful_nodes(self) -> int:
        """The bonus token comes free, so the last token is never drafted."""
        return min(self.generation.tokens_left - 1, self.generation.request.max_draft_nodes)

    @property
    def precedes_drafting(self) -> bool:
        """Whether it is part of a prompt whose answer has a token to draft."""
        wants_drafts = self.generation.request.max_draft_nodes and self.generation.tokens_left > 2
        return bool(wants_drafts) and not self.is_decoding


def fall_back(turns: Sequence[Turn], reason: Fallback) -> None:
    for turn in turns:
        if turn.node_budget:
            turn.node_budget, turn.tree, turn.fallback = 0, _NO_TREE, reason


class Scheduler:
    """First come, first served. `running` and `parked` are ordered by age."""

    def __init__(self, max_running: int, max_rows: int) -> None:
        self.max_running = min(max_running, max_rows)
        self._max_rows = max_rows
        self.running: list[Generation] = []
        self.waiting: deque[Generation] = deque()
        self.parked: list[Generation] = []  # Finished, and keeping their KV for a next turn.

    def __iter__(self) -> Iterator[Generation]:
        return chain(self.running, self.waiting)

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def has_place(self) -> bool:
        return len(self) < self.max_running

    @property
    def is_short_of_kv(self) -> bool:
        """Whether a request waits though there is a place, which after `admit` means for KV."""
        return bool(self.waiting) and len(self.running) < self.max_running

    def retire(self) -> list[Generation]:
        """Parks or drops the finished requests. Returns those whose KV is no longer wanted."""
        ended = self.parked + [each for each in self.running if each.done]
        self.running = [each for each in self.running if not each.done]
        self.parked = [each for each in ended if each.keeps_kv]
        return [each for each in ended if not each.keeps_kv]

    def admit(self, kv: common_pb2.WorkerLoad) -> None:
        if not self.waiting:
            return
        free = kv.free_kv_tokens - sum(map(_kv_still_needed, self.running))
        while self.is_short_of_kv:
            free -= _kv_still_needed(self.waiting[0]) - self._shared_tokens(self.waiting[0], kv)
            # A lone request does without headroom, and an empty target can get no emptier.
            fits_alone = free + _KV_HEADROOM_TOKENS >= 0 or kv.free_kv_tokens == kv.total_kv_tokens
            if free < 0 and (self.running or not fits_alone):
                break
            self.running.append(self.waiting.popleft())

    def _shared_tokens(self, generation: Generation, kv: common_pb2.WorkerLoad) -> int:
        """Those in the full pages of a prompt that another of the request's choices holds."""
        if not (generation.follows_sibling and kv.page_tokens):
            return 0
        held = (each.target_held for each in self.running if each.request is generation.request)
        shared = min(max(held, default=0), len(generation.tokens) - 1)
        return shared - shared % kv.page_tokens

    def unpark_one(self) -> Generation:
        """The oldest, unless the next request in the queue is about to take one's place."""
        continued = self.waiting[0].continues if self.waiting else None
        own = (index for index, each in enumerate(self.parked) if each.sequence_id == continued)
        return self.parked.pop(next(own, 0))

    def unpark_continued(self) -> list[Generation]:
        """Removes and returns the turns whose successors are about to look for their KV."""
        if not self.parked:
            return []
        continued = {each.continues for each in self.running}
        unparked = [each for each in self.parked if each.sequence_id in continued]
        self.parked = [each for each in self.parked if each.sequence_id not in continued]
        return unparked

    def plan(self, most_rows: int = sys.maxsize) -> list[Turn]:
        # Every running request gets one row, and the oldest prompts share the rest. A trial is a
        # round of its own.
        spare_rows = max(min(self._max_rows, most_rows) - len(self.running), 0)
        turns = []
        for generation in self.running:
            if generation.done or generation.awaits_masks:
                continue
            start, length = generation.target_held, len(generation.tokens)
            end = min(length, start + 1 + spare_rows)
            if generation.is_scoring_prompt:
                # The last token's row is only for generating.
                end = min(end, start + _MAX_SCORED_ROWS, length - (not generation.tokens_left))
            if suspected := generation.suspected_rows:
                if start >= suspected.start:
                    return [
                        Turn(generation, start, end, yields_tokens=end == length, is_trial=True)
                    ]
                end = min(end, suspected.start)
            spare_rows -= end - start - 1
            turns.append(Turn(generation, start, end, yields_tokens=end == length))
        return turns

    def preempt_youngest(self) -> Generation:
        generation = self.running.pop()
        generation.evict()
        if not generation.done:
            self.waiting.appendleft(generation)
        return generation


def _kv_still_needed(generation: Generation) -> int:
    return len(generation.tokens) - generation.target_held + _KV_HEADROOM_TOKENS
