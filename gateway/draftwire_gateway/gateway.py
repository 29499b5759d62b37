"""The request path that every front shares: validate, queue, stream."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Self

from opentelemetry.trace import Span

from draftwire.errors import StartupError
from draftwire.tracing import Tracing
from draftwire.v1 import gateway_pb2
from draftwire_gateway.answer import Answer
from draftwire_gateway.draft_link import DraftLink
from draftwire_gateway.errors import Overloaded, RequestError
from draftwire_gateway.generation import Generation
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.requests import Request, validate
from draftwire_gateway.rounds import Rounds
from draftwire_gateway.served_model import ServedModel
from draftwire_gateway.spans import describe_finish, describe_request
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
        self._options = options
        self._model = model
        self.target = target
        self.draft = draft
        self.rounds = Rounds(options, model.info, target, draft, tracing)
        self._sequence_ids = itertools.count(1)
        self._validating = 0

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
            draft = DraftLink(options.draft_address, target.model.info, options.draft_timeout)
            tasks.create_task(draft.maintain())
            if not await _settles_soon(draft):
                logger.warning("decoding plainly until the drafter at %s answers", draft.address)
            if draft.refusal:
                raise StartupError(draft.refusal)

        gateway = cls(options, target.model, target, draft, tracing)
        tasks.create_task(gateway.rounds.run())
        return gateway

    def info(self) -> gateway_pb2.GatewayServiceInfoResponse:
        target = self._model.info
        return gateway_pb2.GatewayServiceInfoResponse(
            model=target.model,
            numerics_id=target.numerics_id,
            exact=target.exact,
            max_model_len=target.max_model_len,
            has_chat_template=self._model.codec.has_chat_template,
            drafter=self.draft.info.drafter if self.draft and self.draft.stream else "",
            kernels=target.kernels,
            simulated_acceptance=target.simulated_acceptance,
            running_requests=len(self.rounds.scheduler.running),
            waiting_requests=len(self.rounds.scheduler.waiting),
        )

    async def generate(
        self, message: gateway_pb2.GenerateRequest, span: Span
    ) -> AsyncGenerator[gateway_pb2.GenerateResponse, None]:
        """Raises RequestError. Closing the generator cancels the request."""
        request = await self._validate(message)
        answer = Answer(request, self._model.codec.detokenizer(request.prompt))
        generation = Generation(next(self._sequence_ids), request, answer, span)
        describe_request(span, self._model.info.model, request, is_chat=message.HasField("chat"))
        if not generation.done:
            self.rounds.add(generation)
        try:
            start = gateway_pb2.Start(
                seed=request.sampling.seed,
                prompt_token_ids=request.prompt,
                numerics_id=self._model.info.numerics_id,
                exact=self._model.info.exact,
                simulated_acceptance=self._model.info.simulated_acceptance,
            )
            event: gateway_pb2.GenerateResponse | RequestError
            event = gateway_pb2.GenerateResponse(start=start)
            while not event.HasField("finish"):
                yield event
                event = await generation.events.get()
                if isinstance(event, RequestError):
                    raise event
            describe_finish(span, event.finish)
            yield event
        finally:
            self.rounds.cancel(generation)

    async def _validate(self, message: gateway_pb2.GenerateRequest) -> Request:
        limit = self._options.max_waiting_requests
        if len(self.rounds.scheduler.waiting) + self._validating >= limit:
            raise Overloaded(f"{limit} requests are waiting already; try again later")
        self._validating += 1
        try:
            return await asyncio.to_thread(validate, message, self._model)
        finally:
            self._validating -= 1


async def _settles_soon(link: TargetLink | DraftLink) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(link.settled(), _FIRST_CONTACT_SECONDS)
        return True
    return False
