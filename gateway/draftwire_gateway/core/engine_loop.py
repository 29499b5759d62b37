"""One target's round loop. It alone changes what the target holds, so nothing can race a round."""

import asyncio
import sys
from collections.abc import Callable, Sequence

from draftwire.tracing import Tracing
from draftwire.v1 import common_pb2, target_pb2
from draftwire_gateway.core.residence import Residence
from draftwire_gateway.core.scheduler import Scheduler, Turn
from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.errors import TargetFailure
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.speculation.speculator import Drafting
from draftwire_gateway.structured.masker import Masker
from draftwire_gateway.workers.target_client import TargetLink, VerifyHop

# Long enough for the next request to be on its way to a worker.
_SPAN_DELAY_SECONDS = 0.001
# A round waits for masks this long, or for this share of a pass, and then goes on without.
_MASK_SECONDS, _MASK_SHARE = 0.002, 0.1


class Rounds:
    def __init__(
        self,
        scheduler: Scheduler,
        target: TargetLink,
        drafting: Drafting | None,
        tracing: Tracing,
        metrics: Metrics,
        on_retire: Callable[[Sequence[Generation]], None],
    ) -> None:
        self._scheduler, self._target, self._drafting = scheduler, target, drafting
        self._tracing, self._metrics = tracing, metrics
        self._residence = Residence(scheduler, target, drafting, metrics, on_retire)
        self._has_work = asyncio.Event()
        self._masker = Masker(scheduler.max_running, self.wake)
        target.stream.on_close = self.wake

    def add(self, generation: Generation) -> None:
        self._scheduler.waiting.append(generation)
        if generation.masking:  # Begun on a lane that has ended.
            generation.masking.add_done_callback(lambda _: self.wake())
        self.wake()

    def wake(self) -> None:
        self._has_work.set()

    async def run(self) -> None:
        """Until the target's stream ends."""
        scheduler, drafting = self._scheduler, self._drafting
        while self._target.stream.is_open:
            self._has_work.clear()
            await self._residence.admit()
            if turns := scheduler.plan(drafting.most_rows if drafting else sys.maxsize):
                await self._round(turns)
            elif scheduler.waiting and not scheduler.running:
                await self._residence.wait_for_other_gateways()
            elif not any(each.done for each in scheduler.running):
                await self._has_work.wait()

    async def _round(self, turns: list[Turn]) -> None:
        """Draft, mask, verify, commit."""
        trace, drafting = RoundTrace(self._tracing), self._drafting
        if drafting:
            await drafting.before_verify(turns, trace)
        patience = max(_MASK_SECONDS, _MASK_SHARE * self._target.pass_seconds)
        if not (turns := await self._masker.mask(turns, patience)):
            return
        verifying = self._verify_and_commit(turns, trace)
        if drafting and drafting.overlaps:
            hop, _ = await asyncio.gather(verifying, drafting.beside_verify(turns))
        else:
            hop = await verifying
        if not hop.response:
            return
        if drafting:
            drafting.after_verify(turns, hop.response)
        if any(r.outcome.status == common_pb2.ITEM_STATUS_NO_ROOM for r in hop.response.results):
            await self._residence.make_room()

    async def _verify_and_commit(self, turns: list[Turn], trace: RoundTrace) -> VerifyHop:
        hop = await self._target.verify(turns, trace)
        self._metrics.count_hop("verify", hop)
        if trace.is_sampled:
            asyncio.get_running_loop().call_later(_SPAN_DELAY_SECONDS, trace.record, turns, hop)
        if response := hop.response:
            self._metrics.count_pass(response.results)
            for turn, result in zip(turns, response.results, strict=True):
                _commit(turn, result, response.timings.compute_seconds)
        return hop


def _commit(turn: Turn, result: target_pb2.VerifyResult, verify_seconds: float) -> None:
    generation, outcome = turn.generation, result.outcome
    generation.target_held, status = outcome.held, outcome.status
    if turn.is_trial and outcome.held >= generation.suspected_rows.stop:
        generation.suspected_rows = range(0)
    if status in (common_pb2.ITEM_STATUS_INVALID, common_pb2.ITEM_STATUS_FAILED):
        generation.fail(TargetFailure(f"the target could not run the request: {outcome.detail}"))
    elif not generation.done:
        if chunk := generation.commit(turn.start, result):
            seconds = turn.draft_seconds, verify_seconds
            generation.tally.count_round(result, chunk, len(turn.tree), turn.fallback, seconds)
        generation.finish_if_over()
