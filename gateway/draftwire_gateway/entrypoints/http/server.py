"""uvicorn on the gateway's own event loop, without its handling of signals and logging."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from draftwire.rpc import Service, join_address, listen
from draftwire.tls import Tls
from draftwire_gateway.entrypoints.http.common.json_wire import NO_ROUTE
from draftwire_gateway.entrypoints.http.common.lingering import LINGER_SECONDS, LingeringClose
from draftwire_gateway.entrypoints.http.routes import Routes
from draftwire_gateway.entrypoints.refusals import Refusals
from draftwire_gateway.entrypoints.state import ServerState
from draftwire_gateway.options import GatewayOptions

MAX_HEAD_BYTES = 64 << 10
# Clients and proxies drop an idle connection sooner, so none reuses one just as it closes.
_KEEP_ALIVE_SECONDS = 120
_STOP_GRACE_SECONDS = 0.5
_LONG_HEAD = f"the headers are longer than {MAX_HEAD_BYTES} bytes"
_LONG_HEAD_RESPONSE = (
    "HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n"
    f"content-length: {len(_LONG_HEAD)}\r\n\r\n{_LONG_HEAD}"
).encode()


@asynccontextmanager
async def serving_http(
    state: ServerState, options: GatewayOptions, host: str, port: int, tls: Tls | None
) -> AsyncIterator[Service]:
    """Serves during the block."""
    routes = Routes(state)
    config = uvicorn.Config(
        LingeringClose(_with_cors(routes.app(), options, state.refusals)),
        http=partial(_BoundedHead, state.refusals),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    config.load()
    config.ssl = tls.server_context() if tls else None
    # `Server.serve` would take over the signals, and stop only by polling.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    listener = listen(host, port)
    # Connections inherit it. asyncio sets it only on its own sockets, and tokens would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await server.startup([listener])
    clock = asyncio.create_task(server.main_loop())  # It keeps the Date header current.
    address = join_address(host, listener.getsockname()[1])
    try:
        yield Service(address, partial(_drain, server), f"{'https' if tls else 'http'}://{address}")
    finally:
        clock.cancel()
        routes.stop()
        await _stop(server)


def _with_cors(app: ASGIApp, options: GatewayOptions, refusals: Refusals) -> ASGIApp:
    """CORS wraps the whole app, so that a page can read every error too."""
    if not options.allowed_origins:
        return app

    class Cors(CORSMiddleware):
        def preflight_response(self, request_headers: Headers) -> Response:
            response = super().preflight_response(request_headers)
            if response.status_code >= 400:
                refusals.refused(NO_ROUTE, response.status_code, bytes(response.body).decode())
            return response

    return Cors(
        app,
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
        expose_headers=["x-request-id", "x-should-retry"],
    )


async def _drain(server: uvicorn.Server) -> None:
    """A connection closes after the answer that it carries."""
    for listening in server.servers:
        listening.close()
    state = server.server_state
    for connection in list(state.connections):
        connection.shutdown()
    while state.tasks:
        await asyncio.wait(state.tasks)


async def _stop(server: uvicorn.Server) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_STOP_GRACE_SECONDS):
            await _drain(server)
    state = server.server_state
    for connection in list(state.connections):
        connection.transport.abort()
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=_STOP_GRACE_SECONDS)


class _BoundedHead(HttpToolsProtocol):
    """httptools by itself buffers a URL or a header of any length."""

    _in_head = True
    _head_bytes = 0

    def __init__(self, refusals: Refusals, **settings: Any) -> None:
        super().__init__(**settings)
        self._refusals = refusals

    def send_400_response(self, msg: str) -> None:
        self._refusals.refused(NO_ROUTE, 400, "the request is not valid HTTP")
        super().send_400_response(msg)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:  # It is refused, but may finish sending.
            return
        if self._in_head:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self._refusals.refused(NO_ROUTE, 400, _LONG_HEAD)
            self.transport.write(_LONG_HEAD_RESPONSE)
            self.loop.call_later(LINGER_SECONDS, self.transport.close)

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes = False, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_head = True
        super().on_message_complete()
