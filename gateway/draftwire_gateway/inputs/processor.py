"""Lets requests in: refuses them when the queue is full, and validates them out of others' way."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from llguidance import LLMatcher

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest, Overloaded
from draftwire_gateway.fleet.router import Router
from draftwire_gateway.inputs.validation import Request, validate
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.outputs.processor import Answer
from draftwire_gateway.served_model import ServedModel
from draftwire_gateway.structured.compiler import GrammarCompiler

# Below this, tokenizing takes about as long as handing the request to a thread.
_SMALL_REQUEST_BYTES = 1024
_THREADS = 8


class Intake:
    def __init__(
        self, model: ServedModel, router: Router, options: GatewayOptions, metrics: Metrics
    ) -> None:
        self._model = model
        self._router = router
        self._limit = options.max_waiting_requests
        self._metrics = metrics
        self._expected = 0  # On their way to the router's queue.
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tokenize")
        self._compiler = GrammarCompiler(model.codec.vocabulary) if model.codec.vocabulary else None

    def waiting(self) -> int:
        return self._router.waiting + self._expected

    @contextmanager
    def expecting(self, count: int) -> Iterator[None]:
        self._expected += count
        try:
            yield
        finally:
            self._expected -= count

    async def admit(
        self, message: gateway_pb2.GenerateRequest, earlier: Sequence[int]
    ) -> tuple[Request, list[Answer], LLMatcher | None]:
        """Returns the request, an answer for each choice, and the compiled grammar."""
        try:
            if self.waiting() >= self._limit:
                raise Overloaded(f"{self._limit} requests are waiting already; try again later")
            with self.expecting(1):
                request, answers = await self._validate(message, earlier)
                if request.grammar and self._compiler:
                    return request, answers, await self._compiler.compile(request.grammar)
                return request, answers, None
        except (InvalidRequest, Overloaded) as error:
            self._metrics.refused[Overloaded if type(error) is Overloaded else InvalidRequest].inc()
            raise

    async def _validate(
        self, message: gateway_pb2.GenerateRequest, earlier: Sequence[int]
    ) -> tuple[Request, list[Answer]]:
        def work() -> tuple[Request, list[Answer]]:
            request = validate(message, self._model, earlier)
            return request, [Answer(request, self._model.codec, i) for i in range(request.choices)]

        if message.ByteSize() < _SMALL_REQUEST_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)
