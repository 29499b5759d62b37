"""Starts, drains and stops a gateway: its gRPC and HTTP servers, and its fleet."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from draftwire.rpc import Endpoint, Server, Service
from draftwire.tracing import Tracing
from draftwire.v1 import gateway_pb2, gateway_pb2_grpc
from draftwire_gateway.entrypoints.auth import ApiKeys
from draftwire_gateway.entrypoints.grpc_server import GatewayServicer
from draftwire_gateway.entrypoints.http.server import serving_http
from draftwire_gateway.entrypoints.state import ServerState
from draftwire_gateway.fleet.fleet import Fleet
from draftwire_gateway.gateway import Gateway
from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES
from draftwire_gateway.options import GatewayOptions

# A drain waits this long for calls that were sent before their client heard of it.
_STRAGGLER_SECONDS = 0.5


class _Stop(Exception):
    """Ends a task group whose tasks run for ever."""


@asynccontextmanager
async def serving(
    options: GatewayOptions, endpoint: Endpoint, http_port: int, tracing: Tracing
) -> AsyncIterator[Service]:
    """Serves during the block, which is entered once a target has answered."""
    state = ServerState(tracing, ApiKeys(options))
    server = Server(
        gateway_pb2.DESCRIPTOR.services_by_name["GatewayService"],
        GatewayServicer(state),
        gateway_pb2_grpc.add_GatewayServiceServicer_to_server,
        max_request_bytes=MAX_REQUEST_BYTES,
    )
    address = await server.start(endpoint)
    try:
        async with (
            serving_http(state, options, endpoint.host, http_port, endpoint.tls) as http,
            _background_tasks() as tasks,
        ):
            gateway = await Gateway.connect(options, tracing, tasks)
            state.open(gateway)
            await server.set_serving(True)
            tasks.create_task(_mirror_health(gateway.fleet, server))

            async def drain() -> None:
                state.is_draining = True
                # Its end is not awaited, since idle conversations and health watches delay it.
                refusing = tasks.create_task(server.refuse_new_calls())
                await asyncio.gather(
                    http.drain(), asyncio.wait([refusing], timeout=_STRAGGLER_SECONDS)
                )
                await state.emptied()

            yield Service(address, drain, http.url)
    finally:
        await server.stop()


@asynccontextmanager
async def _background_tasks() -> AsyncIterator[asyncio.TaskGroup]:
    """A task that crashes ends the block, so a gateway never serves on without its engine loop."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
            raise _Stop
    except ExceptionGroup as group:
        if errors := [error for error in group.exceptions if not isinstance(error, _Stop)]:
            raise errors[0] from errors[0].__cause__


async def _mirror_health(fleet: Fleet, server: Server) -> None:
    async with fleet.changed:
        while True:
            await server.set_serving(fleet.is_healthy)
            await fleet.changed.wait()
