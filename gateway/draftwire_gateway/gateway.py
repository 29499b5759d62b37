"""The request path that every API shares: validate, queue, stream."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from opentelemetry.trace import Span

from draftwire.tracing import Tracing
from draftwire.v1 import gateway_pb2
from draftwire_gateway.context import Context
from draftwire_gateway.control import Control
from draftwire_gateway.core.sequence import Sequence
from draftwire_gateway.errors import OtherNumerics, RequestError, UnknownModel
from draftwire_gateway.fleet.admission import Admitted
from draftwire_gateway.fleet.fleet import Fleet
from draftwire_gateway.fleet.handshake import handshake
from draftwire_gateway.inputs.processor import InputProcessor
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.observability.request_log import logging_request
from draftwire_gateway.observability.spans import describe_finish, describe_request
from draftwire_gateway.observability.stats import SequenceStats
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.outputs.choice_stream import ChoiceStream
from draftwire_gateway.outputs.coalescer import Coalescer, Events
from draftwire_gateway.outputs.logprobs import echo_prompt
from draftwire_gateway.outputs.processor import OutputProcessor
from draftwire_gateway.request import ModelVersion, Request

logger = logging.getLogger(__name__)


class Gateway:
    def __init__(self, context: Context, tasks: asyncio.TaskGroup) -> None:
        self.options, self.model, self.metrics = context.options, context.model, context.metrics
        self.fleet = Fleet(context, tasks)
        self.control = Control(context, self.fleet)
        self._tracing = context.tracing
        self._router = self.fleet.router
        self._inputs = InputProcessor(context, self._router)
        self._exact = self.model.info.exact and self.options.accept != "rejection"
        self._coalescer = Coalescer()
        self._sequence_ids = itertools.count(1)
        self._watch()

    @classmethod
    async def connect(
        cls, options: GatewayOptions, tracing: Tracing, tasks: asyncio.TaskGroup
    ) -> Self:
        """Waits for a target for as long as it takes, and for the other workers only briefly."""
        model = await handshake(options)
        if simulated := model.info.simulated_acceptance:
            logger.warning(
                "the target simulates %g tokens a round; its text is not real", simulated
            )
        gateway = cls(Context(options, model, tracing, Metrics(model.info.model)), tasks)
        await gateway.fleet.start()
        logger.info(
            "serving %s, drafter: %s, kernels: %s, context: %s tokens, KV cache: %s tokens",
            model.info.model,
            gateway.fleet.drafter or "none",
            model.info.kernels,
            f"{model.info.max_model_len:,}",
            f"{sum(load.total_kv_tokens for load in gateway.fleet.targets.loads()):,}",
        )
        return gateway

    def info(self) -> gateway_pb2.GatewayServiceInfoResponse:
        target, state = self.model.info, self.fleet.state
        served, adapters = state.version(""), state.current.adapters
        return gateway_pb2.GatewayServiceInfoResponse(
            model=target.model,
            numerics_id=served.numerics_id,
            exact=self._exact,
            max_model_len=target.max_model_len,
            has_chat_template=bool(self.model.codec.chat_template),
            drafter=self.fleet.drafter,
            kernels=target.kernels,
            simulated_acceptance=target.simulated_acceptance,
            running_requests=self._router.running,
            waiting_requests=self._router.waiting + self.fleet.admission.held,
            targets=sum(each.is_up for each in self._router.sessions),
            drafters=len(self.fleet.drafters.taking_work),
            lora_adapters=[
                gateway_pb2.LoraAdapter(
                    name=each.name,
                    path=each.path,
                    numerics_id=replace(served, adapter=each.digest).numerics_id,
                )
                for each in adapters
            ],
            weight_version=served.weight_version,
            paused=bool(state.current.pause),
        )

    async def generate(
        self,
        message: gateway_pb2.GenerateRequest,
        span: Span,
        *,
        is_turn: bool = False,
        earlier: Collection[int] = (),
        on_start: Callable[[Sequence, OutputProcessor], None] = lambda *_: None,
    ) -> AsyncGenerator[gateway_pb2.GenerateResponse, None]:
        """Raises RequestError. Closing the generator cancels the request.

        The keywords are for conversations. `earlier` has the tokens before the prompt, and
        `on_start` gets each sequence before it is queued.
        """
        choices: list[tuple[Sequence, ChoiceStream]] = []
        events, finishes = Events(), list[gateway_pb2.Finish]()

        def start(processor: OutputProcessor) -> None:
            stats = SequenceStats(self.metrics, len(request.prompt), record.arrived)
            stream = ChoiceStream(
                processor, stats, self._coalescer, events, message.stream_interval
            )
            sequence = Sequence(next(self._sequence_ids), processor.request, stream.take)
            record.choices.append(stats)
            choices.append((sequence, stream))
            admitted.sequences.append(sequence)
            on_start(sequence, processor)
            if stream.is_open:
                self._router.add(sequence)

        def fail(error: RequestError) -> None:
            admitted.is_starting = False
            for sequence, stream in choices:
                stream.flush()
                self._router.abort(sequence)
            events.put_nowait(error)

        with (
            logging_request(message.request_id, span, self._tracing) as record,
            ExitStack() as stack,
        ):
            self._inputs.check_queue()
            with self._inputs.expecting(1):
                await self.fleet.admission.wait()
            version, stale = self._version_for(message, is_turn)
            admitted = Admitted(version, fail)
            stack.enter_context(self.fleet.admission.tracking(admitted))
            first, *others = await self._inputs.process(
                message, version, earlier, span, record.request_id
            )
            if stale and not first.finish_reason:
                raise stale
            request, record.queued = first.request, time.monotonic()
            describe_request(span, version.name, request, is_chat=message.HasField("chat"))
            try:
                start(first)
                # The other choices wait until the prompt is in the prefix cache.
                with self._inputs.expecting(len(others)):
                    yield gateway_pb2.GenerateResponse(start=self._describe_start(request))
                    event = await events.get()
                for processor in others:
                    start(processor)
                admitted.is_starting = False
                if request.echo and not isinstance(event, RequestError):
                    is_whole = not (earlier or message.truncate_prompt_tokens)
                    yield await self._echo(choices[0][1], message.text if is_whole else "")
                while not isinstance(event, RequestError):
                    if event.HasField("finish"):
                        finishes.append(event.finish)
                        if len(finishes) == request.choices:
                            describe_finish(span, finishes)
                            yield event
                            return
                    yield event
                    event = await events.get()
                raise event
            finally:
                for sequence, stream in choices:
                    stream.close("abort")
                    self._router.abort(sequence)

    def _version_for(
        self, message: gateway_pb2.GenerateRequest, is_turn: bool
    ) -> tuple[ModelVersion, RequestError | None]:
        """After a failover, a client replays its conversation's finished turns, whose weights may
        be gone. Such a turn's error is returned, to be raised only if it needs more tokens."""
        state, began = self.fleet.state, message.resume.numerics_id
        try:
            version = state.version(message.model)
            if began and began != version.numerics_id:
                raise OtherNumerics(
                    f"the stream began with numerics id {began[:64]!r}, but this gateway serves "
                    f"{version.numerics_id!r}, so it cannot go on with the same text",
                    cause="a resumed stream began with another numerics id",
                )
        except (UnknownModel, OtherNumerics) as error:
            if is_turn and began and state.current.revision:
                return state.version(""), error
            raise
        return version, None

    def _describe_start(self, request: Request) -> gateway_pb2.Start:
        return gateway_pb2.Start(
            seed=request.sampling.seed,
            prompt_token_ids=request.prompt,
            model=request.version.name,
            numerics_id=request.version.numerics_id,
            weight_version=request.version.weight_version,
            exact=self._exact,
            simulated_acceptance=self.model.info.simulated_acceptance,
        )

    async def _echo(self, stream: ChoiceStream, text: str) -> gateway_pb2.GenerateResponse:
        request = stream.processor.request
        scores = None if request.prompt_logprobs is None else stream.prompt_logprobs
        echo = await asyncio.to_thread(echo_prompt, self.model.codec, request.prompt, text, scores)
        return gateway_pb2.GenerateResponse(echo=echo)

    def _watch(self) -> None:
        metrics, router, fleet = self.metrics, self._router, self.fleet
        metrics.watch("vllm:num_requests_running", "In rounds.", lambda: router.running)
        metrics.watch("vllm:num_requests_waiting", "In the queue.", self._inputs.waiting)
        metrics.watch("draftwire_held_conversations", "With KV.", lambda: router.retained)
        metrics.watch_targets(self.model.info.load, fleet.targets.loads)
        if self.options.draft_addresses:
            metrics.watch_workers("draft", fleet.drafters.loads)
