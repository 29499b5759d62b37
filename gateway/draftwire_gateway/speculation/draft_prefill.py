"""Prefills the drafter with the tokens that it lacks, where the policy says that this pays."""

import sys
import time
from collections.abc import Sequence

from draftwire_gateway.batch import ScheduledSequence
from draftwire_gateway.context import Context
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.speculation.policy.fixed import FixedPolicy
from draftwire_gateway.workers.draft_client import DraftClient, Refusals
from draftwire_gateway.workers.target_client import TargetClient

# An accepted path is seldom longer, so up to this many tokens go with the request for a tree.
_FEW_TOKENS = 16
# A cached prefix is prefilled once for many requests, so its cost is spread over this many.
_PREFIX_USES = 16


class DraftPrefill:
    def __init__(self, context: Context, target: TargetClient, drafter: DraftClient) -> None:
        self._target, self._drafter = target, drafter
        self._tracing, self._metrics = context.tracing, context.metrics
        self._may_overlap = context.options.overlap

    @property
    def overlaps(self) -> bool:
        """Whether it prefills beside the target. On shared processors both would only slow."""
        ours, theirs = set(self._target.info.processors), self._drafter.info.processors
        return bool(self._may_overlap and ours and theirs and ours.isdisjoint(theirs))

    def prompt_tokens(self, sequences: Sequence[ScheduledSequence], policy: FixedPolicy) -> int:
        """How much of each prompt a draft model should read."""
        if self.overlaps and not any(each.is_decode for each in sequences):
            return sys.maxsize
        return policy.prompt_tokens(max((each.tokens_left for each in sequences), default=0))

    async def catch_up(self, decodes: Sequence[ScheduledSequence], policy: FixedPolicy) -> Refusals:
        """Returns the sequences that the drafter is still not ready for."""
        await self._drafter.wait_for_lookups(decodes, self.prompt_tokens(decodes, policy))
        refusals: Refusals = {}
        sent = 0
        while (rows := min(policy.prefill_rows() - sent, self._drafter.chunk_rows)) > 0:
            # The last chunk's time may change the policy's answer, so it is asked for each.
            for each in self._behind(decodes, refusals):
                if not self._pays(each, policy):
                    refusals[each.sequence_id] = Fallback.DOES_NOT_PAY
            if not sent and self._drafter.hidden_states.row_bytes:
                await self._recompute([s for s in decodes if s.sequence_id not in refusals])
            behind = self._behind(decodes, refusals)
            if not behind or (refused := await self._run_chunk(behind, rows, policy)) is None:
                break
            refusals, sent = refusals | refused, sent + rows
        reason = self._drafter.unavailable or Fallback.DRAFT_BEHIND
        return refusals | {each.sequence_id: reason for each in self._behind(decodes, refusals)}

    async def run_one_chunk(
        self, sequences: Sequence[ScheduledSequence], policy: FixedPolicy
    ) -> None:
        await self._drafter.wait_for_lookups(sequences, self.prompt_tokens(sequences, policy))
        if self._drafter.hidden_states.row_bytes:
            await self._recompute([each for each in sequences if not each.needs_lookup])
        await self._run_chunk(sequences, self._drafter.chunk_rows, policy)

    async def _run_chunk(
        self, sequences: Sequence[ScheduledSequence], rows: int, policy: FixedPolicy
    ) -> Refusals | None:
        """Returns None if nothing could be sent."""
        trace = RoundTrace(self._tracing)
        before = sum(map(self._drafter.num_computed_tokens, sequences))
        started = time.perf_counter()
        refusals, rpc = await self._drafter.prefill(sequences, rows, trace)
        if rpc and rpc.response:
            self._metrics.count_rpc("propose", rpc)
            tokens = sum(map(self._drafter.num_computed_tokens, sequences)) - before
            if tokens >= _FEW_TOKENS:
                policy.note_prefill(tokens, time.perf_counter() - started)
        trace.record_draft_prefill(sequences, rpc)
        return refusals if rpc else None

    async def _recompute(self, sequences: Sequence[ScheduledSequence]) -> None:
        """Gets the hidden states that a head lacks, in one pass so that no stream stalls long."""
        states, spare_rows, gaps = self._drafter.hidden_states, self._drafter.chunk_rows, {}
        for each in sequences:
            if states.rows_on_their_way(each.sequence_id):
                continue
            start = min(self._drafter.num_computed_tokens(each), each.end - 1, each.start + 1)
            gap = states.first_gap(each.sequence_id, start, each.start + 1)[:spare_rows]
            if gap and states.may_recompute(each.sequence_id, gap.start, each.end):
                gaps[each.sequence_id] = gap
                spare_rows -= len(gap)
        if gaps and not self._drafter.unavailable:
            lengths = {each.sequence_id: each.end for each in sequences}
            for sequence_id, found in (await self._target.recompute(gaps)).items():
                states.add_recomputed(sequence_id, found.start, found.rows, lengths[sequence_id])
            self._metrics.recomputed_tokens.inc(sum(map(len, gaps.values())))

    def _behind(
        self, sequences: Sequence[ScheduledSequence], refusals: Refusals
    ) -> list[ScheduledSequence]:
        num_computed_tokens = self._drafter.num_computed_tokens
        behind = (each for each in sequences if each.end - num_computed_tokens(each) > _FEW_TOKENS)
        return [each for each in behind if each.sequence_id not in refusals]

    def _pays(self, sequence: ScheduledSequence, policy: FixedPolicy) -> bool:
        unread = sequence.end - (computed := self._drafter.num_computed_tokens(sequence))
        shared = min(max(sequence.cached_tokens - computed, 0), unread)
        own_share = 1 - shared / unread * (1 - 1 / _PREFIX_USES)
        missing = self._drafter.hidden_states.roughly_missing(sequence.sequence_id, unread)
        recompute_seconds = missing * self._target.seconds_per_row
        return policy.prefill_pays(
            unread * own_share, sequence.tokens_left, recompute_seconds * own_share
        )
