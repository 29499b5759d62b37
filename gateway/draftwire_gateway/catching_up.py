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
        target: TargetLink,
        link: DraftLink,
        timings: Timings,
        tracing: Tracing,
        metrics: Metrics,
    ) -> None:
        self._target, self._link = target, link
        self._timings, self._tracing, self._metrics = timings, tracing, metrics
        # Seconds that drafts would have saved requests whose prefix only the target had cached.
        self._forgone = 0.0

    def backlog(self, turn: Turn) -> int:
        unread = self._link.unread_tokens(turn)
        return unread if unread > _FEW_TOKENS else 0

    def seconds(self, turn: Turn) -> float:
        """What is left for this request to repay.

        A prefix that is in use again will probably go on being so. No one answer may repay its
        reading, so those that went without have paid towards it.
        """
        sequence_id, unread = turn.generation.sequence_id, self._link.unread_tokens(turn)
        missing = self._link.features.roughly_missing(sequence_id, unread)
        seconds = self._timings.seconds_to_catch_up(self.backlog(turn), missing)
        return seconds - min(seconds * self._reused_share(turn), self._forgone)

    def note_refused(self, turns: Sequence[Turn], seconds_saved_per_token: float) -> None:
        self._forgone += seconds_saved_per_token * sum(map(self._reused_share, turns))

    async def prepare(self, turns: Sequence[Turn]) -> list[Turn]:
        """Leaves what a hop for trees can carry. Returns the turns that still have a budget."""
        await self.recall(turns)
        for _ in range(_MAX_PASSES):
            behind = [turn for turn in turns if turn.node_budget and self.backlog(turn)]
            if sum(map(self.backlog, behind)) <= self._link.pass_rows or not await self.read(
                behind
            ):
                break
        return [turn for turn in turns if turn.node_budget]

    async def read(self, turns: Sequence[Turn]) -> bool:
        """One pass of the drafter. Says whether there was anything to send."""
        trace, unread = RoundTrace(self._tracing), sum(map(self._link.unread_tokens, turns))
        if (hop := await self._link.catch_up(turns, trace)) and hop.response:
            read = unread - sum(map(self._link.unread_tokens, turns))
            self._timings.note_draft(0, read if read > _FEW_TOKENS else 0, hop.seconds)
            self._metrics.count_hop("propose", hop)
            self._spend(hop.seconds)
        trace.record_apart(turns)
        return hop is not None

    async def recall(self, turns: Sequence[Turn]) -> None:
        """One pass of the target at most, as for a prompt, so that no stream stalls for long."""
        features = self._link.features
        if not features.are_wanted:
            return
        spare_rows, gaps = self._link.pass_rows, {}
        lengths = {turn.generation.sequence_id: turn.end for turn in turns}
        for turn in turns:
            sequence_id = turn.generation.sequence_id
            gap = self._link.feature_gap(turn)[:spare_rows]
            if gap and features.may_recall(sequence_id, gap.start, turn.end):
                gaps[sequence_id] = gap
                spare_rows -= len(gap)
        if gaps:
            for sequence_id, recalled in (await self._target.recall(gaps)).items():
                features.add_recalled(sequence_id, recalled, lengths[sequence_id])
            rows = sum(map(len, gaps.values()))
            self._metrics.recalled_tokens.inc(rows)
            self._spend(self._timings.seconds_to_catch_up(0, rows))

    def _reused_share(self, turn: Turn) -> float:
        """Of the unread tokens, those that the target found in its cache."""
        unread = self._link.unread_tokens(turn)
        reused = turn.generation.tally.cached_tokens - (turn.end - unread)
        return min(max(reused, 0) / max(unread, 1), 1)

    def _spend(self, seconds: float) -> None:
        self._forgone = max(self._forgone - seconds, 0)
