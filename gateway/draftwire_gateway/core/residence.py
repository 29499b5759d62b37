"""Moves requests into a target's KV and out of it, as the scheduler decides, between rounds."""

import asyncio
import random
from collections.abc import Callable, Sequence

from draftwire_gateway.core.scheduler import Scheduler
from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.speculation.speculator import Drafting
from draftwire_gateway.workers.target_client import TargetLink

# At most, between looks at a target that other gateways' requests fill.
_NO_ROOM_PAUSE_SECONDS = 0.2


class Residence:
    def __init__(
        self,
        scheduler: Scheduler,
        target: TargetLink,
        drafting: Drafting | None,
        metrics: Metrics,
        on_retire: Callable[[Sequence[Generation]], None],
    ) -> None:
        """`on_retire` hears of the requests that have ended, and may fill their places."""
        self._scheduler, self._target, self._drafting = scheduler, target, drafting
        self._metrics, self._on_retire = metrics, on_retire

    async def admit(self) -> None:
        scheduler = self._scheduler
        ended, unwanted = [each for each in scheduler.running if each.done], scheduler.retire()
        if ended:
            self._on_retire(ended)
            # The drafter's cache will do for a conversation, which could otherwise fill it.
            if self._drafting:
                self._drafting.release(ended)
        await self._release(unwanted)
        scheduler.admit(self._target.load)
        while scheduler.parked and (scheduler.is_short_of_kv or self._target.may_starve_others):
            await self._release([scheduler.unpark_one()])
            scheduler.admit(self._target.load)
        if new := [each for each in scheduler.running if not each.is_placed]:
            await self._release(scheduler.unpark_continued())
            await self._target.place(new)

    async def make_room(self) -> None:
        scheduler = self._scheduler
        if any(generation.done for generation in scheduler.running):
            return  # Its KV is about to be freed.
        if scheduler.parked:
            await self._release([scheduler.unpark_one()])
            return
        if len(scheduler.running) == 1:
            # Another gateway holds the rest, and may be stuck too. Only one of us should give way.
            free_before = self._target.load.free_kv_tokens
            await self.wait_for_other_gateways()
            if self._target.load.free_kv_tokens > free_before:
                return
        self._metrics.preemptions.inc()
        await self._release([scheduler.preempt_youngest()])

    async def wait_for_other_gateways(self) -> None:
        await asyncio.sleep(random.uniform(0, _NO_ROOM_PAUSE_SECONDS))
        await self._target.refresh_load()

    async def _release(self, generations: Sequence[Generation]) -> None:
        if generations:
            if self._drafting:
                self._drafting.release(generations)
            await self._target.release(generations)
