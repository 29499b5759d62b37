"""The request path that every front shares: validate, queue, stream."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import Self

from llguidance import LLMatcher
from opentelemetry.trace import Span

from draftwire.tracing import Tracing
from draftwire.v1 import gateway_pb2
from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.errors import RequestError
from draftwire_gateway.fleet.fleet import Fleet
from draftwire_gateway.fleet.handshake import learn_model
from draftwire_gateway.inputs.processor import Intake
from draftwire_gateway.inputs.validation import Request
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.observability.spans import describe_finish, describe_request
from draftwire_gateway.observability.stats import Tally
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.outputs.coalescer import Courier, Events
from draftwire_gateway.outputs.logprobs import echo_prompt
from draftwire_gateway.outputs.processor import Answer
from draftwire_gateway.served_model import ServedModel
from draftwire_gateway.structured.constraint import Constraint

logger = logging.getLogger(__name__)


class Gateway:
    def __init__(
        self,
        options: GatewayOptions,
        model: ServedModel,
        tracing: Tracing,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.options = options
        self.model = model
        self.metrics = Metrics(model.info.model)
        self.fleet = Fleet(options, model, tracing, self.metrics, tasks)
        self._router = self.fleet.router
        self._intake = Intake(model, self._router, options, self.metrics)
        self._exact = model.info.exact and options.accept != "rejection"
        self._courier = Courier()
        self._sequence_ids = itertools.count(1)
        self._watch()

    @classmethod
    async def connect(
        cls, options: GatewayOptions, tracing: Tracing, tasks: asyncio.TaskGroup
    ) -> Self:
        """Waits for a target for as long as it takes, and for the other workers only briefly."""
        model = await learn_model(options)
        if simulated := model.info.simulated_acceptance:
            logger.warning(
                "the target simulates %g tokens a round; its text is not real", simulated
            )
        gateway = cls(options, model, tracing, tasks)
        await gateway.fleet.start()
        return gateway

    def info(self) -> gateway_pb2.GatewayServiceInfoResponse:
        target = self.model.info
        return gateway_pb2.GatewayServiceInfoResponse(
            model=target.model,
            numerics_id=target.numerics_id,
            exact=self._exact,
            max_model_len=target.max_model_len,
            has_chat_template=self.model.codec.has_chat_template,
            drafter=self.fleet.drafter,
            kernels=target.kernels,
            simulated_acceptance=target.simulated_acceptance,
            running_requests=self._router.running,
            waiting_requests=self._router.waiting,
            targets=sum(lane.takes_work for lane in self._router.lanes),
            drafters=len(self.fleet.drafters.taking_work),
        )

    async def generate(
        self,
        message: gateway_pb2.GenerateRequest,
        span: Span,
        *,
        earlier: Sequence[int] = (),
        on_start: Callable[[Generation], None] = lambda _: None,
    ) -> AsyncGenerator[gateway_pb2.GenerateResponse, None]:
        """Raises RequestError. Closing the generator cancels the request.

        The keywords are for conversations: the tokens before the prompt, and a look at the answer.
        """
        arrived, events = time.monotonic(), Events()
        request, answers, grammar = await self._intake.admit(message, earlier)
        describe_request(span, self.model.info.model, request, is_chat=message.HasField("chat"))
        start_choice = partial(self._start_choice, request, grammar, arrived, events, span)
        first = start_choice(answers[0])
        generations, finishes = [first], list[gateway_pb2.Finish]()
        try:
            on_start(first)
            # The other choices wait until the prompt is in the prefix cache.
            with self._intake.expecting(request.choices - 1):
                yield gateway_pb2.GenerateResponse(start=self._describe_start(request))
                event = await events.get()
            generations += map(start_choice, answers[1:])
            if request.echo and not isinstance(event, RequestError):
                yield await self._echo(first, "" if earlier else message.text)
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
            for generation in generations:
                self._router.cancel(generation)

    def _start_choice(
        self,
        request: Request,
        grammar: LLMatcher | None,
        arrived: float,
        events: Events,
        span: Span,
        answer: Answer,
    ) -> Generation:
        model = self.model
        generation = Generation(
            next(self._sequence_ids),
            request,
            answer,
            Constraint(grammar, model.info.vocab_size, model.eos_token_ids) if grammar else None,
            Tally(self.metrics, len(request.prompt), answer.length, arrived),
            self._courier,
            events,
            span,
        )
        if not generation.done:
            self._router.add(generation)
        return generation

    def _describe_start(self, request: Request) -> gateway_pb2.Start:
        return gateway_pb2.Start(
            seed=request.sampling.seed,
            prompt_token_ids=request.prompt,
            numerics_id=self.model.info.numerics_id,
            exact=self._exact,
            simulated_acceptance=self.model.info.simulated_acceptance,
        )

    async def _echo(self, generation: Generation, text: str) -> gateway_pb2.GenerateResponse:
        request = generation.request
        scores = None if request.logprobs is None else generation.prompt_logprobs
        echo = await asyncio.to_thread(echo_prompt, self.model.codec, request.prompt, text, scores)
        return gateway_pb2.GenerateResponse(echo=echo)

    def _watch(self) -> None:
        metrics, router, fleet = self.metrics, self._router, self.fleet
        metrics.watch("vllm:num_requests_running", "In rounds.", lambda: router.running)
        metrics.watch("vllm:num_requests_waiting", "In the queue.", self._intake.waiting)
        metrics.watch("draftwire_held_conversations", "With KV.", lambda: router.parked)
        metrics.watch_targets(self.model.info.load, fleet.targets.loads)
        if self.options.draft_addresses:
            metrics.watch_workers("draft", fleet.drafters.loads)
