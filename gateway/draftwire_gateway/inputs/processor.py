"""Refuses requests when the queue is full, and tokenizes large ones off the event loop."""

import asyncio
import random
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from opentelemetry.trace import Span

from draftwire.v1 import gateway_pb2
from draftwire_gateway.context import Context
from draftwire_gateway.errors import InvalidRequest, Overloaded
from draftwire_gateway.fleet.router import Router
from draftwire_gateway.inputs.grammar import naming_the_field, needs_grammar, write_grammar
from draftwire_gateway.inputs.prefill import prefill_of
from draftwire_gateway.inputs.validation import validate
from draftwire_gateway.outputs.processor import OutputProcessor
from draftwire_gateway.request import ModelVersion
from draftwire_gateway.structured.compiler import GrammarCompiler

# Below this, tokenizing takes about as long as handing the request to a thread.
_SMALL_REQUEST_BYTES = 1024
_THREADS = 8

T = TypeVar("T")


class InputProcessor:
    def __init__(self, context: Context, router: Router) -> None:
        self._model, self._metrics, self._router = context.model, context.metrics, router
        self._limit = context.options.max_waiting_requests
        self._processes_logprobs = context.options.logprobs_mode == "processed_logprobs"
        seed = context.options.seed
        self._seeds = None if seed is None else random.Random(seed)
        self._expected = 0  # On their way to the router's queue.
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tokenize")
        vocabulary = context.model.codec.vocabulary
        self._compiler = GrammarCompiler(vocabulary) if vocabulary else None

    def waiting(self) -> int:
        return self._router.waiting + self._expected

    @contextmanager
    def expecting(self, count: int) -> Iterator[None]:
        self._expected += count
        try:
            yield
        finally:
            self._expected -= count

    def check_queue(self) -> None:
        if self.waiting() >= self._limit:
            self._metrics.refused[Overloaded].inc()
            raise Overloaded(f"{self._limit} requests are waiting already; try again later")

    async def process(
        self,
        message: gateway_pb2.GenerateRequest,
        version: ModelVersion,
        earlier: Collection[int],
        span: Span,
        request_id: str,
    ) -> list[OutputProcessor]:
        """Returns an output processor, with its frozen request, for each choice."""
        try:
            if self._seeds and not (message.HasField("seed") or message.HasField("resume")):
                message.seed = self._seeds.getrandbits(53)
            with self.expecting(1):
                return await self._process(message, version, earlier, span, request_id)
        except (InvalidRequest, Overloaded) as error:
            self._metrics.refused[Overloaded if type(error) is Overloaded else InvalidRequest].inc()
            raise

    async def _process(
        self,
        message: gateway_pb2.GenerateRequest,
        version: ModelVersion,
        earlier: Collection[int],
        span: Span,
        request_id: str,
    ) -> list[OutputProcessor]:
        async def run(work: Callable[[], T]) -> T:
            if message.ByteSize() < _SMALL_REQUEST_BYTES:
                return work()
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)

        codec = self._model.codec
        request = await run(lambda: validate(message, self._model, earlier))
        if needs_grammar(message):
            with naming_the_field(message):
                source = await run(lambda: write_grammar(message, self._model, request.parsing))
                assert self._compiler
                grammar = await self._compiler.compile(source, request.cache_salt)
                prefill = prefill_of(message, self._model, request.prompt, request.parsing)
            request = replace(request, grammar=await self._compiler.after(grammar, prefill))
        request = replace(
            request,
            version=version,
            cache_salt=version.salted(request.cache_salt),
            processed_logprobs=self._processes_logprobs and request.logprobs is not None,
        )
        if span.is_recording() and span.get_span_context().trace_flags.sampled:
            request = replace(request, span=span, request_id=request_id)
        processors = (OutputProcessor(request.for_choice(i), codec) for i in range(request.choices))
        # A resumed request has tokens to replay, which takes time.
        return await run(lambda: list(processors)) if request.resumed_answers else list(processors)
