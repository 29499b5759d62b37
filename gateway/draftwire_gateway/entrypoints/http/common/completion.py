"""Runs one HTTP request's prompts, for as long as its client stays."""

import asyncio
import logging
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from draftwire_gateway.entrypoints.http.common.json_wire import as_request_error, route_of
from draftwire_gateway.entrypoints.http.common.reply import Reply
from draftwire_gateway.entrypoints.state import ServerState
from draftwire_gateway.errors import RequestError, Unavailable

logger = logging.getLogger(__name__)


class Completion(Response):
    """A response that finds out its status only once it runs."""

    def __init__(self, state: ServerState, reply: Reply, stopping: asyncio.Future[None]) -> None:
        self._state, self._reply, self._stopping = state, reply, stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        reply.send = send
        work = asyncio.create_task(self._relay_all(reply))
        # The body has been read, so all that is left to receive is the client's leaving.
        left = asyncio.ensure_future(receive())
        pings = asyncio.create_task(reply.keep_alive())
        try:
            await asyncio.wait((work, left, self._stopping), return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (left, pings, work):
                task.cancel()
            await asyncio.wait([work])
        if work.cancelled():
            if self._stopping.done():
                await self._fail(Unavailable("the gateway is stopping"))
        elif error := work.exception():
            await self._fail(error)
        else:
            await reply.end()

    async def _relay_all(self, reply: Reply) -> None:
        """One prompt's failure ends the others."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt in range(len(reply.messages)):
                    tasks.create_task(self._relay(prompt, reply))
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _relay(self, prompt: int, reply: Reply) -> None:
        message = reply.messages[prompt]
        first = prompt * (message.n or 1)
        with self._state.span(reply.request.headers) as span:
            async with aclosing(self._state.gateway.generate(message, span)) as events:
                await reply.start(prompt, (await anext(events)).start)
                async for event in events:
                    match event.WhichOneof("event"):
                        case "chunk":
                            await reply.chunk(first + event.chunk.choice, event.chunk)
                        case "finish":
                            await reply.finish(first + event.finish.choice, event.finish)
                        case "echo":
                            await reply.echo(prompt, event.echo)

    async def _fail(self, error: BaseException) -> None:
        if not isinstance(error, RequestError):
            logger.error("a request failed", exc_info=error)
        reply, failure = self._reply, as_request_error(error)
        failure.param = failure.param and reply.body.field_for(failure.param)
        self._state.refusals.refused(route_of(reply.request), failure.http_status, failure.cause)
        await reply.fail(failure)
