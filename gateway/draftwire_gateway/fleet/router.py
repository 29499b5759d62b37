"""The gateway's queue, and which lane each request goes to."""

import math
from collections import deque
from collections.abc import Sequence

import xxhash

from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.errors import NoTarget
from draftwire_gateway.fleet.prefixes import prefix_keys
from draftwire_gateway.fleet.session import Lane

# A cached prefix of this length outweighs one more sequence on a target, and each doubling of it
# one more again. So a prompt that everyone shares still spreads.
_TOKENS_FOR_A_SEQUENCE = 32


class Router:
    """A request waits here until a lane has a place, so that a new replica shortens the queue."""

    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self._waiting: deque[Generation] = deque()
        self._outage: str | None = None

    @property
    def running(self) -> int:
        return sum(len(lane.scheduler.running) for lane in self.lanes)

    @property
    def waiting(self) -> int:
        return len(self._waiting) + sum(len(lane.scheduler.waiting) for lane in self.lanes)

    @property
    def parked(self) -> int:
        return sum(len(lane.scheduler.parked) for lane in self.lanes)

    def add(self, generation: Generation) -> None:
        self._waiting.append(generation)
        self.dispatch()

    def take_back(self, generations: Sequence[Generation]) -> None:
        self._waiting.extendleft(reversed(generations))
        self.dispatch()

    def cancel(self, generation: Generation) -> None:
        """A running request leaves after the round in flight."""
        if not generation.done:
            for queue in (self._waiting, *(lane.scheduler.waiting for lane in self.lanes)):
                if generation in queue:
                    queue.remove(generation)
            generation.cancel()

    def unpark(self, generation: Generation) -> None:
        if generation.keeps_kv:
            generation.keeps_kv = False
            for lane in self.lanes:
                lane.rounds.wake()

    def refill(self, lane: Lane, ended: Sequence[Generation]) -> None:
        for generation in ended:  # A chat's next turn starts with the answer too.
            lane.prefixes.note(prefix_keys(generation.tokens))
        self.dispatch()

    def set_outage(self, cause: str | None) -> None:
        """While there is one, requests fail instead of waiting."""
        self._outage = cause
        self.dispatch()

    def dispatch(self) -> None:
        while self._waiting and self._outage:
            self._waiting.popleft().fail(NoTarget(self._outage))
        while self._waiting and (lane := self._route(self._waiting[0])):
            lane.rounds.add(self._waiting.popleft())

    def _route(self, generation: Generation) -> Lane | None:
        lanes = [lane for lane in self.lanes if lane.takes_work]
        length = len(generation.tokens) + generation.tokens_left
        lanes = [lane for lane in lanes if length <= lane.target.limits.max_model_len] or lanes
        if not (lanes := [lane for lane in lanes if lane.scheduler.has_place]):
            return None
        keys = prefix_keys(generation.tokens)
        chosen = min(lanes, key=lambda lane: _cost(lane, generation, keys))
        chosen.prefixes.note(keys)
        return chosen


def _cost(lane: Lane, generation: Generation, keys: Sequence[int]) -> tuple[bool, float, int]:
    cached, target = lane.prefixes.cached_tokens(keys), lane.target
    lacks_kv = len(generation.tokens) - cached > target.load.free_kv_tokens
    busyness = lane.sequences - math.log2(1 + cached / _TOKENS_FOR_A_SEQUENCE)
    # Gateways break a tie the same way, so that they agree on a prefix's home without talking.
    opening = keys[0] if keys else generation.sequence_id
    rank = xxhash.xxh64_intdigest(f"{opening} {target.limits.status.worker_id}".encode())
    return lacks_kv, busyness, rank
