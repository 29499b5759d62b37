"""Runs one HTTP request's prompts, for as long as its client stays."""

import asyncio
import logging
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.choices import Choice
from draftwire_gateway.entrypoints.http.options import Options
from draftwire_gateway.entrypoints.http.replies import Reply, StreamedReply, WholeReply
from draftwire_gateway.entrypoints.http.responses import as_request_error
from draftwire_gateway.entrypoints.state import ServerState
from draftwire_gateway.errors import InvalidRequest, RequestError, Unavailable

logger = logging.getLogger(__name__)


class Completion(Response):
    """A response that finds out its status only once it runs."""

    def __init__(
        self,
        state: ServerState,
        request: Request,
        body: Options,
        messages: list[gateway_pb2.GenerateRequest],
        kind: type[Choice],
        stopping: asyncio.Future[None],
    ) -> None:
        self._state = state
        self._request = request
        self._body = body
        self._messages = messages
        self._kind = kind
        self._stopping = stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply(send)
        work = asyncio.create_task(self._relay_all(reply))
        # The body has been read, so all that is left to receive is the client's leaving.
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, left, self._stopping), return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
            await asyncio.wait([work])
        if work.cancelled():
            if self._stopping.done():
                await reply.fail(Unavailable("the gateway is stopping"))
        elif error := work.exception():
            await reply.fail(self._explained(error))
        else:
            await reply.end()

    def _reply(self, send: Send) -> Reply:
        common = (self._request, send, self._state.gateway.model.info.model, len(self._messages))
        if self._body.stream:
            return StreamedReply(*common, self._body.stream_options)
        return WholeReply(*common)

    async def _relay_all(self, reply: Reply) -> None:
        """One prompt's failure ends the others."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt in range(len(self._messages)):
                    tasks.create_task(self._relay(prompt, reply))
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _relay(self, prompt: int, reply: Reply) -> None:
        message = self._messages[prompt]
        first = prompt * (message.n or 1)
        with self._state.span(self._request.headers) as span:
            async with aclosing(self._state.gateway.generate(message, span)) as events:
                start = (await anext(events)).start
                choices = [  # Only now is `n` known to be within its limit.
                    self._kind(
                        first + choice,
                        start.prompt_token_ids,
                        logprobs=message.HasField("logprobs"),
                        token_ids=self._body.return_token_ids,
                    )
                    for choice in range(message.n or 1)
                ]
                await reply.start(prompt, start, choices)
                async for event in events:
                    match event.WhichOneof("event"):
                        case "chunk":
                            await reply.chunk(first + event.chunk.choice, event.chunk)
                        case "finish":
                            await reply.finish(first + event.finish.choice, event.finish)
                        case "echo":
                            for each in choices:
                                each.echo = event.echo

    def _explained(self, error: BaseException) -> RequestError:
        if not isinstance(error, RequestError):
            logger.error("a request failed", exc_info=error)
        elif isinstance(error, InvalidRequest) and error.param is None:
            error.param = self._body.field_named_by(str(error))
        return as_request_error(error)
