"""The round loop. It alone changes what the workers hold, so nothing can race a round."""

import asyncio
import random
import sys
from collections.abc import Sequence
from contextlib import suppress

from draftwire.tracing import Tracing
from draftwire.v1 import common_pb2, target_pb2
from draftwire_gateway.draft_link import DraftLink
from draftwire_gateway.drafting import Drafting
from draftwire_gateway.errors import TargetFailure, Unavailable
from draftwire_gateway.generation import Generation
from draftwire_gateway.masking import Masker
from draftwire_gateway.metrics import Metrics
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.scheduler import Scheduler, Turn
from draftwire_gateway.spans import RoundTrace
from draftwire_gateway.stream import BatchStream, Hop
from draftwire_gateway.target_link import TargetLink

# At most, between looks at a target that other gateways' requests fill.
_NO_ROOM_PAUSE_SECONDS = 0.2
# Long enough for the next request to be on its way to a worker.
_SPAN_DELAY_SECONDS = 0.001
# A round waits for masks this long, or for this share of a pass, and then goes on without.
_MASK_SECONDS, _MASK_SHARE = 0.002, 0.1


class Rounds:
    def __init__(
        self,
        options: GatewayOptions,
        limits: target_pb2.TargetServiceInfoResponse,
        target: TargetLink,
        draft: DraftLink | None,
        tracing: Tracing,
        metrics: Metrics,
    ) -> None:
        self.scheduler = Scheduler(options.max_num_seqs, limits.max_pass_rows)
        self._target = target
        self._drafting = None
        if draft and options.num_speculative_tokens != 0:
            self._drafting = Drafting(options, limits, target, draft, tracing, metrics)
        self._target_timeout = options.target_timeout
        self._tracing = tracing
        self._metrics = metrics
        self._has_work = asyncio.Event()
        self._masker = Masker(options.max_num_seqs, self._has_work.set)

    def add(self, generation: Generation) -> None:
        self.scheduler.waiting.append(generation)
        self._has_work.set()

    def cancel(self, generation: Generation) -> None:
        """A running request leaves after the round in flight."""
        if not generation.done and generation in self.scheduler.waiting:
            self.scheduler.waiting.remove(generation)
        generation.cancel()

    def unpark(self, generation: Generation) -> None:
        if generation.keeps_kv:
            generation.keeps_kv = False
            self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            if any(self.scheduler):
                await self._wait_for_target()
            if stream := self._target.stream:
                await self._run_on(stream)
            else:
                await self._fail_all()

    async def _run_on(self, stream: BatchStream[target_pb2.VerifyResponse]) -> None:
        """Runs rounds until the target is lost."""
        while stream.is_open:
            self._has_work.clear()
            await self._admit(stream)
            if turns := self.scheduler.plan(
                self._drafting.most_rows if self._drafting else sys.maxsize
            ):
                await self._round(stream, turns)
            elif self.scheduler.waiting and not self.scheduler.running:
                await self._wait_for_other_gateways()
            elif not any(each.done for each in self.scheduler.running):
                await self._has_work.wait()
        for generation in self.scheduler.running:
            generation.evict()
        self.scheduler.parked.clear()
        self._has_work.set()

    async def _admit(self, stream: BatchStream[target_pb2.VerifyResponse]) -> None:
        scheduler = self.scheduler
        if self._drafting:  # Its cache will do for a conversation, which could otherwise fill it.
            self._drafting.release([each for each in scheduler.running if each.done])
        await self._release(scheduler.retire())
        scheduler.admit(self._target.load)
        while scheduler.is_short_of_kv and scheduler.parked:
            await self._release([scheduler.unpark_one()])
            scheduler.admit(self._target.load)
        if new := [each for each in scheduler.running if not each.is_placed]:
            await self._release(scheduler.unpark_continued())
            await self._target.place(stream, new)

    async def _round(
        self, stream: BatchStream[target_pb2.VerifyResponse], turns: list[Turn]
    ) -> None:
        trace, drafting = RoundTrace(self._tracing), self._drafting
        if drafting:
            turns = await drafting.before_verify(turns, trace)
        patience = max(_MASK_SECONDS, _MASK_SHARE * self._target.pass_seconds)
        if not (turns := await self._masker.mask(turns, patience)):
            return
        if drafting and drafting.overlaps:
            verifying = self._verify(stream, turns, trace)
            (hop, has_room), _ = await asyncio.gather(verifying, drafting.beside_verify(turns))
        else:
            hop, has_room = await self._verify(stream, turns, trace)
        if drafting:
            drafting.after_verify(turns, hop)
        if not has_room:
            await self._make_room()

    async def _verify(
        self, stream: BatchStream[target_pb2.VerifyResponse], turns: list[Turn], trace: RoundTrace
    ) -> tuple[Hop[target_pb2.VerifyResponse], bool]:
        """Also says whether the target had room for every turn."""
        hop = await self._target.verify(stream, turns, trace)
        self._record(trace, turns, hop)
        if not hop.response:
            return hop, True
        seconds = hop.response.timings.compute_seconds
        results = zip(turns, hop.response.results, strict=True)
        statuses = [_commit(turn, result, seconds) for turn, result in results]
        return hop, common_pb2.ITEM_STATUS_NO_ROOM not in statuses

    def _record(
        self, trace: RoundTrace, turns: list[Turn], hop: Hop[target_pb2.VerifyResponse]
    ) -> None:
        self._metrics.count_hop("verify", hop)
        self._metrics.count_pass(hop.response.results if hop.response else ())
        if trace.is_sampled:
            asyncio.get_running_loop().call_later(_SPAN_DELAY_SECONDS, trace.record, turns, hop)

    async def _make_room(self) -> None:
        if any(generation.done for generation in self.scheduler.running):
            return  # Its KV is about to be freed.
        if self.scheduler.parked:
            await self._release([self.scheduler.unpark_one()])
            return
        if len(self.scheduler.running) == 1:
            # Another gateway holds the rest, and may be stuck too. Only one of us should give way.
            free_before = self._target.load.free_kv_tokens
            await self._wait_for_other_gateways()
            if self._target.load.free_kv_tokens > free_before:
                return
        self._metrics.preemptions.inc()
        await self._release([self.scheduler.preempt_youngest()])

    async def _wait_for_other_gateways(self) -> None:
        await asyncio.sleep(random.uniform(0, _NO_ROOM_PAUSE_SECONDS))
        await self._target.refresh_load()

    async def _release(self, generations: Sequence[Generation]) -> None:
        if generations:
            if self._drafting:
                self._drafting.release(generations)
            await self._target.release(generations)

    async def _wait_for_target(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._target_timeout), self._target.changed:
                await self._target.changed.wait_for(lambda: self._target.stream)

    async def _fail_all(self) -> None:
        cause = self._target.refusal or f"the target has been down for {self._target_timeout:g} s"
        for generation in self.scheduler:
            generation.fail(Unavailable(cause))
        self.scheduler.waiting.clear()
        self._has_work.clear()
        await self._release(self.scheduler.retire())


def _commit(turn: Turn, result: target_pb2.VerifyResult, verify_seconds: float) -> int:
    """Returns the item's status."""
    generation, outcome = turn.generation, result.outcome
    generation.target_held, status = outcome.held, outcome.status
    if status in (common_pb2.ITEM_STATUS_INVALID, common_pb2.ITEM_STATUS_FAILED):
        generation.fail(TargetFailure(f"the target could not run the request: {outcome.detail}"))
    elif not generation.done:
        if chunk := generation.commit(turn.start, result):
            seconds = turn.draft_seconds, verify_seconds
            generation.tally.count_round(result, chunk, len(turn.tree), turn.fallback, seconds)
        generation.finish_if_over()
    return status
