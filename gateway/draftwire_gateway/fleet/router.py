"""The gateway's queue, and which target each sequence goes to."""

import math
from collections import deque

import xxhash

from draftwire_gateway.core.scheduler import kv_lacking
from draftwire_gateway.core.sequence import Sequence
from draftwire_gateway.errors import NoTarget
from draftwire_gateway.fleet.prefixes import prefix_keys
from draftwire_gateway.fleet.session import ReplicaSession

# A cached prefix of this length outweighs one more sequence on a target, and each doubling of it
# one more again. So a prompt that everyone shares still spreads over the targets.
_TOKENS_FOR_A_SEQUENCE = 32


class Router:
    """A sequence waits here until a target has a free slot, so a new replica shortens the queue."""

    def __init__(self) -> None:
        self.sessions: list[ReplicaSession] = []
        self._waiting: deque[Sequence] = deque()
        self._outage: str | None = None

    @property
    def running(self) -> int:
        return sum(len(each.scheduler.running) for each in self.sessions)

    @property
    def waiting(self) -> int:
        return len(self._waiting) + sum(len(each.scheduler.waiting) for each in self.sessions)

    @property
    def retained(self) -> int:
        return sum(len(each.scheduler.retained) for each in self.sessions)

    def add(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            sequence.join(self._waiting)
        self.dispatch()

    def abort(self, sequence: Sequence) -> None:
        """A running sequence leaves after the target's current pass."""
        if not sequence.is_finished:
            sequence.abort()
            for queue in (self._waiting, *(each.scheduler.waiting for each in self.sessions)):
                if sequence in queue:
                    queue.remove(sequence)
            for session in self.sessions:
                if sequence.id in session.scheduler.running:
                    session.engine.wake()

    def release_retained(self, sequence: Sequence) -> None:
        sequence.keeps_kv = False
        for session in self.sessions:
            if sequence in session.scheduler.retained:
                session.engine.wake()

    def refill(self, session: ReplicaSession, finished: list[Sequence]) -> None:
        for sequence in finished:  # A chat's next turn starts with the answer too.
            session.prefixes.note(prefix_keys(sequence.tokens, sequence.request.cache_salt))
        self.dispatch()

    def set_outage(self, cause: str | None) -> None:
        """During an outage, sequences fail instead of waiting."""
        self._outage = cause
        self.dispatch()

    def dispatch(self) -> None:
        while self._waiting and self._outage:
            self._waiting.popleft().abort(NoTarget(self._outage))
        while self._waiting and (sessions := self._candidates(self._waiting[0])):
            sequence = self._waiting.popleft()
            keys = prefix_keys(sequence.tokens, sequence.request.cache_salt)
            _, chosen = min((_cost(each, sequence, keys), i) for i, each in enumerate(sessions))
            sequence.expected_hit = sessions[chosen].prefixes.cached_tokens(keys)
            sessions[chosen].prefixes.note(keys)
            sessions[chosen].engine.add(sequence)

    def _candidates(self, sequence: Sequence) -> list[ReplicaSession]:
        sessions = [each for each in self.sessions if each.takes(sequence.request.version)]
        length = len(sequence.tokens) + sequence.tokens_left
        long_enough = [each for each in sessions if length <= each.target.info.max_model_len]
        return [each for each in long_enough or sessions if each.scheduler.has_free_slot]


def _cost(session: ReplicaSession, sequence: Sequence, keys: list[int]) -> tuple[bool, float, int]:
    cached, target = session.prefixes.cached_tokens(keys), session.target
    lacks_kv = kv_lacking(target.load, len(sequence.tokens) - cached) > 0
    load = session.num_sequences - math.log2(1 + cached / _TOKENS_FOR_A_SEQUENCE)
    # Rendezvous hashing: gateways break a tie the same way, so they agree on a prefix's target.
    opening = keys[0] if keys else sequence.id
    tie_break = xxhash.xxh64_intdigest(f"{opening} {target.info.status.worker_id}".encode())
    return lacks_kv, load, tie_break
