"""One stream to one target, the rounds that run on it, and the drafter that serves them."""

import random
from collections.abc import Callable, Sequence

from draftwire.tracing import Tracing
from draftwire_gateway.core.engine_loop import Rounds
from draftwire_gateway.core.scheduler import Scheduler
from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.fleet.prefixes import Prefixes
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.speculation.speculator import Drafting
from draftwire_gateway.workers.draft_client import DraftLink
from draftwire_gateway.workers.replica import Drafter, Target
from draftwire_gateway.workers.target_client import TargetLink

# At each look. Every gateway sees the same idle drafter, and they must not all move to it.
_MOVE_CHANCE = 0.1


class Lane:
    """It ends with its stream. A target that comes back gets a new one."""

    def __init__(
        self,
        target: Target,
        options: GatewayOptions,
        tracing: Tracing,
        metrics: Metrics,
        on_retire: Callable[["Lane", Sequence[Generation]], None],
    ) -> None:
        self.target = TargetLink(target)
        self.draft = DraftLink(self.target, options)
        self.scheduler = Scheduler(options.max_num_seqs, self.target.limits.max_pass_rows)
        self.prefixes = Prefixes(target.load.total_kv_tokens)
        drafting = None
        if options.draft_addresses and options.num_speculative_tokens != 0:
            drafting = Drafting(options, self.target, self.draft, tracing, metrics)
        self.rounds = Rounds(
            self.scheduler,
            self.target,
            drafting,
            tracing,
            metrics,
            lambda ended: on_retire(self, ended),
        )

    @property
    def takes_work(self) -> bool:
        return self.target.stream.is_open and self.target.replica.takes_work

    @property
    def sequences(self) -> int:
        """All that the target has to serve, for other gateways too."""
        return len(self.scheduler) + self.target.foreign_sequences

    async def run(self) -> list[Generation]:
        """Returns the requests that were left unfinished, oldest first."""
        try:
            await self.rounds.run()
        finally:
            self.target.stream.close("the gateway is stopping")
            self.draft.disconnect()
        unfinished = [each for each in self.scheduler if not each.done]
        for generation in unfinished:
            generation.evict()
        return unfinished

    def choose_drafter(self, drafters: Sequence[Drafter]) -> None:
        """Takes the one with the fewest streams, of those that take work."""
        best = min(drafters, key=lambda each: (_streams(each), random.random()), default=None)
        if current := self.draft.replica:
            is_crowded = best and _streams(current) > _streams(best) + 1
            has_better = current.is_stalled or (is_crowded and random.random() < _MOVE_CHANCE)
            if not (current.is_leaving or (best and has_better)):
                return
            self.draft.disconnect()
        if best:
            self.draft.connect(best)


def _streams(drafter: Drafter) -> int:
    return drafter.info.status.streams if drafter.info else 0
