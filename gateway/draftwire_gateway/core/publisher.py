"""Does a step's text, streaming, metrics and spans while a worker computes."""

import asyncio
import logging
from collections.abc import Callable

from draftwire_gateway.batch import StepResult, defer
from draftwire_gateway.core.sequence import Sequence, SequenceOutput
from draftwire_gateway.errors import INTERNAL_ERROR, RequestError
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.observability.spans import RoundTrace

Outputs = list[tuple[Sequence, SequenceOutput]]

logger = logging.getLogger(__name__)

# Publishing a larger batch takes longer than a quick drafter's RPC, and would delay the target. So
# it waits for the verify RPC, but no longer than this.
_FEW_OUTPUTS, _MAX_DELAY_SECONDS = 4, 0.01


class Publisher:
    def __init__(self, metrics: Metrics, on_abort: Callable[[], None]) -> None:
        self._metrics, self._on_abort = metrics, on_abort
        self._pending: list[tuple[StepResult, Outputs, RoundTrace]] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, step: StepResult, outputs: Outputs, trace: RoundTrace) -> None:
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

    def _publish(self, step: StepResult, outputs: Outputs, trace: RoundTrace) -> None:
        for sequence, output in outputs:
            try:
                wants_more = sequence.listener(output)
            except Exception:  # One request's fault must not cost the others their tokens.
                logger.exception("processing a request's output failed")
                wants_more = sequence.listener(RequestError(INTERNAL_ERROR))
            if not wants_more and not sequence.is_finished:
                sequence.abort()
                self._on_abort()
        self._metrics.count_step(step)
        trace.record_step(step)
