"""Lets requests in: refuses them when the queue is full, and validates them out of others' way."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest, Overloaded
from draftwire_gateway.grammar import needs_grammar
from draftwire_gateway.metrics import Metrics
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.requests import Request, validate
from draftwire_gateway.scheduler import Scheduler
from draftwire_gateway.served_model import ServedModel

# Below this, tokenizing takes about as long as handing the request to a thread.
_SMALL_REQUEST_BYTES = 1024
_THREADS = 8


class Intake:
    def __init__(
        self, model: ServedModel, scheduler: Scheduler, options: GatewayOptions, metrics: Metrics
    ) -> None:
        self._model = model
        self._scheduler = scheduler
        self._limit = options.max_waiting_requests
        self._metrics = metrics
        self._expected = 0  # On their way to the scheduler's queue.
        # Apart, so that hard grammars keep no prompt from being tokenized.
        self._tokenizing = ThreadPoolExecutor(_THREADS, thread_name_prefix="tokenize")
        self._compiling = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")

    def waiting(self) -> int:
        return len(self._scheduler.waiting) + self._expected

    @contextmanager
    def expecting(self, count: int) -> Iterator[None]:
        self._expected += count
        try:
            yield
        finally:
            self._expected -= count

    async def validate(
        self, message: gateway_pb2.GenerateRequest, earlier: Sequence[int]
    ) -> Request:
        try:
            if self.waiting() >= self._limit:
                raise Overloaded(f"{self._limit} requests are waiting already; try again later")
            is_constrained = needs_grammar(message)
            if message.ByteSize() < _SMALL_REQUEST_BYTES and not is_constrained:
                return validate(message, self._model, earlier)
            threads = self._compiling if is_constrained else self._tokenizing
            with self.expecting(1):
                return await asyncio.get_running_loop().run_in_executor(
                    threads, validate, message, self._model, earlier
                )
        except (InvalidRequest, Overloaded) as error:
            self._metrics.refused[Overloaded if type(error) is Overloaded else InvalidRequest].inc()
            raise
