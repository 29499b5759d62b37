"""Does a step's text, streaming, metrics and spans while a worker computes."""

import asyncio
from collections.abc import Callable

from draftwire_gateway.batch import Step, defer
from draftwire_gateway.core.sequence import Sequence, SequenceOutput
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.observability.spans import RoundTrace

Outputs = list[tuple[Sequence, SequenceOutput]]

# The outputs of more sequences than this outlast a quick drafter's RPC, and so would delay the
# target's. They wait for that one, unless the drafter takes this long.
_FEW_OUTPUTS, _MAX_DELAY_SECONDS = 4, 0.01


class Publisher:
    def __init__(self, metrics: Metrics, on_abort: Callable[[], None]) -> None:
        self._metrics, self._on_abort = metrics, on_abort
        self._pending: list[tuple[Step, Outputs, RoundTrace]] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, step: Step, outputs: Outputs, trace: RoundTrace) -> None:
        self._pending.append((step, outputs, trace))
        if len(outputs) <= _FEW_OUTPUTS or (step.rpc.response and step.rpc.response.more):
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_MAX_DELAY_SECONDS, self.flush)

    def flush(self) -> None:
        """Publishes all that was added, once the next RPC has left."""
        if self._timer:
            self._timer.cancel()
        for each in self._pending:
            defer(self._publish, *each)
        self._pending, self._timer = [], None

    def _publish(self, step: Step, outputs: Outputs, trace: RoundTrace) -> None:
        for sequence, output in outputs:
            if not sequence.listener(output) and not sequence.is_finished:
                sequence.abort()
                self._on_abort()
        self._metrics.count_step(step)
        trace.record_step(step)
