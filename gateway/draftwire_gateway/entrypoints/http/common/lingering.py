"""Lets a client finish sending a request that has been refused already.

Closing a socket with unread bytes resets it. A client that writes all before it reads, as urllib
does, would then get the reset and never the 413 or 401.
"""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

LINGER_SECONDS = 30
_IDLE_SECONDS = 5


class LingeringClose:
    """Sends the whole response at once, but ends it only after the request's body has ended."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more = True

        async def read() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def write(message: Message) -> None:
            if has_more and message["type"] == "http.response.body":
                if message.get("more_body"):
                    return await send(message)
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        while has_more:
                            await asyncio.wait_for(read(), _IDLE_SECONDS)
                message = {"type": "http.response.body"}
            return await send(message)

        await self._app(scope, read, write)
