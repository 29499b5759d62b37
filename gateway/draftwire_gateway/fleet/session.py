"""One stream to one target replica, with its scheduler, its engine loop and its drafter."""

import asyncio
import random
from collections.abc import Callable
from functools import partial

from draftwire_gateway.context import Context
from draftwire_gateway.core.engine_loop import EngineLoop
from draftwire_gateway.core.scheduler import Scheduler
from draftwire_gateway.core.sequence import Sequence
from draftwire_gateway.fleet.prefixes import Prefixes
from draftwire_gateway.request import ModelVersion
from draftwire_gateway.speculation.speculator import PlainDecoding, Speculator
from draftwire_gateway.workers.draft_client import DraftClient
from draftwire_gateway.workers.replica import DraftReplica, TargetReplica
from draftwire_gateway.workers.target_client import TargetClient

# A session moves to an idler drafter with this probability at each poll. Every gateway sees the
# same idle drafter, and they must not all move to it at once.
_MOVE_PROBABILITY = 0.1


class ReplicaSession:
    """A session ends with its stream. A target that restarts or has new weights gets another."""

    def __init__(
        self,
        target: TargetReplica,
        context: Context,
        on_finished: Callable[["ReplicaSession", list[Sequence]], None],
    ) -> None:
        self.target, options = TargetClient(target), context.options
        self.drafter = DraftClient(self.target, options)
        self.scheduler = Scheduler(options.max_num_seqs, self.target.info.max_pass_rows)
        self.prefixes = Prefixes(target.load.total_kv_tokens)
        speculator = PlainDecoding()
        if options.num_speculative_tokens != 0:
            speculator = Speculator(context, self.target, self.drafter)
        refill = partial(on_finished, self)
        self.engine = EngineLoop(context, self.scheduler, self.target, speculator, refill)
        self.capture: asyncio.Task[None] | None = None  # It runs `capture_for_head`.
        self._captured_layers: set[int] = set()

    @property
    def is_up(self) -> bool:
        return self.target.stream.is_open and self.target.replica.takes_work

    def takes(self, version: ModelVersion) -> bool:
        """It takes none while it captures CUDA graphs, since another target may be free."""
        has_base = version.base_id == self.target.info.numerics_id
        has_weights = has_base and self.target.replica.holds(version.adapter)
        return has_weights and self.is_up and not self.capture

    @property
    def needs_capture(self) -> bool:
        return not self.capture and not self._head_layers <= self._captured_layers

    @property
    def _head_layers(self) -> set[int]:
        spec = self.target.hidden_state_spec
        return set(spec.state_layers if spec else ())

    async def capture_for_head(self) -> None:
        self._captured_layers |= self._head_layers
        await self.target.capture_graphs()
        self.capture = None

    @property
    def num_sequences(self) -> int:
        """Counts the target's sequences, other gateways' included."""
        return len(self.scheduler) + self.target.foreign_sequences

    async def run(self) -> list[Sequence]:
        """Returns the sequences that were left unfinished, oldest first."""
        try:
            await self.engine.run()
        finally:
            self.target.stream.close("the gateway is stopping")
            self.drafter.disconnect()
        return self.scheduler.evict_all()

    def choose_drafter(self, drafters: list[DraftReplica]) -> None:
        """Takes the drafter with the fewest streams, of those that take work."""
        best = min(drafters, key=lambda each: (_streams(each), random.random()), default=None)
        if current := self.drafter.replica:
            is_crowded = best and _streams(current) > _streams(best) + 1
            has_better = current.is_stalled or (is_crowded and random.random() < _MOVE_PROBABILITY)
            if not (current.is_leaving or (best and has_better)):
                return
            self.drafter.disconnect()
        if best:
            self.drafter.connect(best)


def _streams(drafter: DraftReplica) -> int:
    return drafter.info.status.streams if drafter.info else 0
