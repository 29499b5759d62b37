"""Brings the drafter up to date on the tokens that it has not read, and knows what that costs."""

from collections.abc import Sequence

from draftwire.tracing import Tracing
from draftwire_gateway.draft_link import DraftLink
from draftwire_gateway.metrics import Metrics
from draftwire_gateway.policy.timings import Timings
from draftwire_gateway.scheduler import Turn
from draftwire_gateway.spans import RoundTrace
from draftwire_gateway.target_link import TargetLink

# As many as one accepted path may leave, so they are part of an ordinary round.
_FEW_TOKENS = 16
# Passes of reading that may hold up one round. A draft model's are far shorter than a target's.
_MAX_PASSES = 8


class CatchingUp:
    def __init__(
        self,
        max_rows: int,
        target: TargetLink,
        link: DraftLink,
        timings: Timings,
        tracing: Tracing,
        metrics: Metrics,
    ) -> None:
        self._max_rows, self._target, self._link = max_rows, target, link
        self._timings, self._tracing, self._metrics = timings, tracing, metrics

    def backlog(self, turn: Turn) -> int:
        unread = self._link.unread_tokens(turn)
        return unread if unread > _FEW_TOKENS else 0

    def seconds(self, turn: Turn) -> float:
        sequence_id, unread = turn.generation.sequence_id, self._link.unread_tokens(turn)
        missing = self._link.features.roughly_missing(sequence_id, unread)
        return self._timings.seconds_to_catch_up(self.backlog(turn), missing)

    async def prepare(self, turns: Sequence[Turn]) -> list[Turn]:
        """Leaves what a hop for trees can carry. Returns the turns that still have a budget."""
        await self._recall(turns)
        for _ in range(_MAX_PASSES):
            turns = [turn for turn in turns if turn.node_budget]
            if sum(map(self.backlog, turns)) <= self._max_rows:
                break
            await self.read([turn for turn in turns if self.backlog(turn)])
        return [turn for turn in turns if turn.node_budget]

    async def read(self, turns: Sequence[Turn]) -> None:
        """One pass of the drafter."""
        trace, unread = RoundTrace(self._tracing), sum(map(self._link.unread_tokens, turns))
        if (hop := await self._link.catch_up(turns, trace)) and hop.response:
            read = unread - sum(map(self._link.unread_tokens, turns))
            self._timings.note_draft(0, read if read > _FEW_TOKENS else 0, hop.seconds)
            self._metrics.count_hop("propose", hop)
        trace.record_apart(turns)

    async def _recall(self, turns: Sequence[Turn]) -> None:
        """One pass of the target at most, as for a prompt, so that no stream stalls for long."""
        features, gaps = self._link.features, {}
        spare_rows = min(self._max_rows, features.rows_in_a_message)
        for turn in turns if features.are_wanted else ():
            if gap := self._link.feature_gap(turn)[:spare_rows]:
                gaps[turn.generation.sequence_id] = gap
                spare_rows -= len(gap)
        if gaps:
            for sequence_id, recalled in (await self._target.recall(gaps)).items():
                features.add(sequence_id, recalled)
            self._metrics.recalled_tokens.inc(sum(map(len, gaps.values())))
