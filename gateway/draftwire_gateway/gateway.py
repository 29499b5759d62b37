"""The request path that every front shares: validate, queue, stream."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from llguidance import LLMatcher
from opentelemetry.trace import Span

from draftwire.errors import StartupError
from draftwire.tracing import Tracing
from draftwire.v1 import gateway_pb2
from draftwire_gateway.answer import Answer
from draftwire_gateway.constraint import Constraint
from draftwire_gateway.courier import Courier, Events
from draftwire_gateway.draft_link import DraftLink
from draftwire_gateway.errors import RequestError
from draftwire_gateway.generation import Generation
from draftwire_gateway.intake import Intake
from draftwire_gateway.logprobs import echo_prompt
from draftwire_gateway.metrics import Metrics
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.requests import Request
from draftwire_gateway.rounds import Rounds
from draftwire_gateway.served_model import ServedModel
from draftwire_gateway.spans import describe_finish, describe_request
from draftwire_gateway.tally import Tally
from draftwire_gateway.target_link import TargetLink

logger = logging.getLogger(__name__)

_FIRST_CONTACT_SECONDS = 2.0


class Gateway:
    def __init__(
        self,
        options: GatewayOptions,
        model: ServedModel,
        target: TargetLink,
        draft: DraftLink | None,
        tracing: Tracing,
    ) -> None:
        self.options = options
        self.model = model
        self.target = target
        self.draft = draft
        self.metrics = Metrics(model.info.model)
        self.rounds = Rounds(options, model.info, target, draft, tracing, self.metrics)
        self._intake = Intake(model, self.rounds.scheduler, options, self.metrics)
        self._exact = model.info.exact and options.accept != "rejection"
        self._courier = Courier()
        self._sequence_ids = itertools.count(1)
        self._watch()

    @classmethod
    async def connect(
        cls, options: GatewayOptions, tracing: Tracing, tasks: asyncio.TaskGroup
    ) -> Self:
        """Waits for the target for as long as it takes, and for the drafter only briefly."""
        target = TargetLink(options.target_address)
        tasks.create_task(target.maintain())
        if not await _settles_soon(target):
            logger.info("waiting for the target at %s", target.address)
            await target.settled()
        if target.model is None:
            raise StartupError(target.refusal)

        if simulated := target.model.info.simulated_acceptance:
            logger.warning(
                "the target simulates %g tokens a round; its text is not real", simulated
            )

        draft = None
        if options.draft_address:
            draft = DraftLink(options.draft_address, target, options)
            tasks.create_task(draft.maintain())
            if not await _settles_soon(draft):
                logger.warning("decoding plainly until the drafter at %s answers", draft.address)
            if draft.refusal:
                raise StartupError(draft.refusal)
            if target.features:  # So that no request waits for graphs that keep them.
                await target.refresh_load()

        gateway = cls(options, target.model, target, draft, tracing)
        tasks.create_task(gateway.rounds.run())
        return gateway

    def info(self) -> gateway_pb2.GatewayServiceInfoResponse:
        target = self.model.info
        return gateway_pb2.GatewayServiceInfoResponse(
            model=target.model,
            numerics_id=target.numerics_id,
            exact=self._exact,
            max_model_len=target.max_model_len,
            has_chat_template=self.model.codec.has_chat_template,
            drafter=self.draft.info.drafter if self.draft and self.draft.stream else "",
            kernels=target.kernels,
            simulated_acceptance=target.simulated_acceptance,
            running_requests=len(self.rounds.scheduler.running),
            waiting_requests=len(self.rounds.scheduler.waiting),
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
        request, grammar = await self._intake.admit(message, earlier)
        describe_request(span, self.model.info.model, request, is_chat=message.HasField("chat"))
        start_choice = partial(self._start_choice, request, grammar, arrived, events, span)
        first = start_choice(0)
        generations, finishes = [first], list[gateway_pb2.Finish]()
        try:
            on_start(first)
            # The other choices wait until the prompt is in the prefix cache.
            with self._intake.expecting(request.choices - 1):
                yield gateway_pb2.GenerateResponse(start=self._describe_start(request))
                event = await events.get()
            generations += map(start_choice, range(1, request.choices))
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
                self.rounds.cancel(generation)

    def _start_choice(
        self,
        request: Request,
        grammar: LLMatcher | None,
        arrived: float,
        events: Events,
        span: Span,
        choice: int,
    ) -> Generation:
        model = self.model
        generation = Generation(
            next(self._sequence_ids),
            request,
            Answer(request, model.codec, choice),
            Constraint(grammar, model.info.vocab_size, model.eos_token_ids) if grammar else None,
            Tally(self.metrics, len(request.prompt), arrived),
            self._courier,
            events,
            span,
        )
        if not generation.done:
            self.rounds.add(generation)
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
        metrics, scheduler, target = self.metrics, self.rounds.scheduler, self.target
        metrics.watch("vllm:num_requests_running", "In rounds.", lambda: len(scheduler.running))
        metrics.watch("vllm:num_requests_waiting", "In the queue.", self._intake.waiting)
        metrics.watch("draftwire_held_conversations", "With KV.", lambda: len(scheduler.parked))
        metrics.watch(
            "vllm:kv_cache_usage_perc",
            "Share of the target's KV that sequences hold, from 0 to 1.",
            lambda: 1 - target.load.free_kv_tokens / target.load.total_kv_tokens,
        )
        metrics.describe_cache(target.load)
        metrics.watch_worker("target", lambda: bool(target.stream), lambda: target.load)
        if draft := self.draft:
            metrics.watch_worker("draft", lambda: bool(draft.stream), lambda: draft.load)


async def _settles_soon(link: TargetLink | DraftLink) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(link.settled(), _FIRST_CONTACT_SECONDS)
        return True
    return False
