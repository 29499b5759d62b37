"""Prefills the drafter with the tokens that it lacks, where the policy says that this pays."""

import time
from collections.abc import Sequence

from draftwire.tracing import Tracing
from draftwire_gateway.core.scheduler import Turn, fall_back
from draftwire_gateway.observability.fallbacks import Fallback
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.speculation.policy.fixed import FixedPolicy
from draftwire_gateway.workers.draft_client import DraftLink
from draftwire_gateway.workers.target_client import TargetLink

# An accepted path seldom leaves more, so they are part of an ordinary round.
_FEW_TOKENS = 16
# Chunks that may hold up one round. A draft model's are far shorter than a target's.
_MAX_CHUNKS = 8
# A prefix that the target had cached is taken to be shared by this many requests.
_PREFIX_USES = 16


class DraftPrefill:
    def __init__(
        self, target: TargetLink, link: DraftLink, tracing: Tracing, metrics: Metrics
    ) -> None:
        self._target, self._link = target, link
        self._tracing, self._metrics = tracing, metrics

    async def prepare(self, turns: Sequence[Turn], policy: FixedPolicy) -> list[Turn]:
        """Returns the turns that the drafter is ready for. The others fall back."""
        turns = await self._link.place(turns)
        for chunk in range(_MAX_CHUNKS):
            # Asked for each chunk, since the last one's time may change the answer.
            fall_back([t for t in turns if not self._pays(t, policy)], Fallback.DOES_NOT_PAY)
            turns = [turn for turn in turns if turn.node_budget]
            if not chunk:
                await self.recall(turns)
            if not await self.run_chunk(list(filter(self._is_behind, turns)), policy):
                break
        fall_back(list(filter(self._is_behind, turns)), Fallback.DRAFT_BEHIND)
        return [turn for turn in turns if turn.node_budget]

    async def run_chunk(self, turns: Sequence[Turn], policy: FixedPolicy) -> bool:
        """Says whether there was anything to send."""
        if not turns:
            return False
        trace, unread = RoundTrace(self._tracing), sum(map(self._link.unread_tokens, turns))
        started = time.perf_counter()
        if (hop := await self._link.prefill(turns, trace)) and hop.response:
            self._metrics.count_hop("propose", hop)
            if (tokens := unread - sum(map(self._link.unread_tokens, turns))) >= _FEW_TOKENS:
                policy.note_prefill(tokens, time.perf_counter() - started)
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
            self._metrics.recalled_tokens.inc(sum(map(len, gaps.values())))

    def _is_behind(self, turn: Turn) -> bool:
        return self._link.unread_tokens(turn) > _FEW_TOKENS

    def _pays(self, turn: Turn, policy: FixedPolicy) -> bool:
        if not self._is_behind(turn):
            return True
        generation, unread = turn.generation, self._link.unread_tokens(turn)
        shared = min(max(generation.tally.cached_tokens - (turn.end - unread), 0), unread)
        own_share = 1 - shared / unread * (1 - 1 / _PREFIX_USES)
        missing = self._link.features.roughly_missing(generation.sequence_id, unread)
        recall_seconds = missing * self._target.seconds_per_row
        return policy.prefill_pays(
            unread * own_share, generation.tokens_left, recall_seconds * own_share
        )
