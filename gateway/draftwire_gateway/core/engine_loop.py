"""The rounds of one target: schedule, propose, verify, commit."""

import asyncio
import random
from collections.abc import Callable

from draftwire.v1 import common_pb2
from draftwire_gateway.batch import SchedulerOutput, StepResult
from draftwire_gateway.context import Context
from draftwire_gateway.core.publisher import Publisher
from draftwire_gateway.core.scheduler import Scheduler
from draftwire_gateway.core.sequence import Sequence
from draftwire_gateway.errors import RequestError
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.speculation.speculator import PlainDecoding
from draftwire_gateway.structured.masker import Masker
from draftwire_gateway.workers.target_client import TargetClient

# A target whose KV other gateways fill is polled at least this often.
_NO_ROOM_PAUSE_SECONDS = 0.2


class EngineLoop:
    def __init__(
        self,
        context: Context,
        scheduler: Scheduler,
        target: TargetClient,
        speculator: PlainDecoding,
        on_finished: Callable[[list[Sequence]], None],
    ) -> None:
        """`on_finished` may add sequences in place of those that it is given."""
        self._scheduler, self._target, self._speculator = scheduler, target, speculator
        self._context, self._on_finished = context, on_finished
        self._masker = Masker(context.model, scheduler.max_running, self.wake, self._fail)
        self._publisher = Publisher(context.metrics, self.wake)
        self._needs_reschedule = asyncio.Event()
        self._is_frozen = False
        target.stream.on_close = self._needs_reschedule.set

    async def run(self) -> None:
        """Runs rounds until the target's stream ends."""
        while self._target.stream.is_open:
            if (batch := self._schedule()).sequences:
                await self._round(batch)
            else:
                self._publisher.flush()
                await self._wait_for_work()
        self._publisher.flush()

    async def _round(self, batch: SchedulerOutput) -> None:
        trace = RoundTrace(self._context.tracing)
        proposals = await self._speculator.propose(batch, self._masker.has_tree, trace)
        running = self._scheduler.running  # A stop string may have ended one by now.
        proposals = [p for p in proposals if not running[p.sequence.sequence_id].is_finished]
        proposals = await self._masker.mask(proposals, self._target.pass_seconds)
        max_steps = 1 if self._needs_reschedule.is_set() else batch.max_steps
        self._publisher.flush()
        step = None
        async for step in self._target.verify(batch, proposals, max_steps, trace):
            outputs = self._scheduler.commit(step)
            self._speculator.note_step(step)
            self._publisher.add(step, outputs, trace)
        await self._speculator.end_round()
        if step:
            await self._recover(step)

    def add(self, sequence: Sequence) -> None:
        sequence.join(self._scheduler.waiting)
        self.wake()

    def freeze(self, is_frozen: bool) -> None:
        """While it is frozen, the running sequences keep their KV and get no rows."""
        if is_frozen != self._is_frozen:
            self._is_frozen = is_frozen
            self.wake()

    def wake(self) -> None:
        """Has the loop schedule again, as soon as the target's current pass is over."""
        self._needs_reschedule.set()
        self._target.interrupt()

    def _schedule(self) -> SchedulerOutput:
        scheduler, target, masker = self._scheduler, self._target, self._masker
        if finished := scheduler.retire():
            self._on_finished(finished)
        self._needs_reschedule.clear()
        most_rows = self._speculator.max_prefill_rows
        blocked = scheduler.running if self._is_frozen else masker.busy()
        batch = scheduler.schedule(target.load, target.kv_reserve, most_rows, blocked)
        if (released := scheduler.take_released()) or finished:
            target.release(released)
            # A retained sequence keeps KV only on the target. The drafter's is too small for that.
            ended = [*released, *(each.id for each in finished)]
            self._speculator.release(ended)
            masker.release(ended)
        return batch

    def _fail(self, sequence_id: int, error: RequestError) -> None:
        self._publisher.flush()  # Its tokens go before its error.
        self._scheduler.running[sequence_id].abort(error)

    async def _recover(self, step: StepResult) -> None:
        """Recovers from a target that crashed or ran out of KV."""
        scheduler, target = self._scheduler, self._target
        refused = [r for r in step.results if r.outcome.status == common_pb2.ITEM_STATUS_NO_ROOM]
        if target.stream.has_crashed and not step.results:
            scheduled = (each.sequence for each in step.proposals)
            scheduler.note_crash(scheduled, ran_alone=target.was_running_alone)
        elif refused:
            if len(scheduler.running) == 1 and not scheduler.can_free_kv:
                # Another gateway holds the rest, and may be stuck too. Only one should give way.
                free_before = target.load.free_kv_tokens
                await self._wait_for_other_gateways()
                if target.load.free_kv_tokens > free_before:
                    return
            self._context.metrics.preemptions.inc(scheduler.make_room(refused[0].kv_rank))

    async def _wait_for_work(self) -> None:
        if self._target.has_unsent_releases:
            await self._target.sync()
        elif self._scheduler.waiting and not self._scheduler.running:
            await self._wait_for_other_gateways()
        else:
            await self._needs_reschedule.wait()

    async def _wait_for_other_gateways(self) -> None:
        await asyncio.sleep(random.uniform(0, _NO_ROOM_PAUSE_SECONDS))
        await self._target.sync()
