"""Starts and stops a gateway: its fronts, its links to the workers and its round loop."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from draftwire.rpc import Server
from draftwire.tracing import Tracing
from draftwire.v1 import gateway_pb2, gateway_pb2_grpc
from draftwire_gateway.draft_link import DraftLink
from draftwire_gateway.entrance import Entrance
from draftwire_gateway.gateway import Gateway
from draftwire_gateway.grpc_front import GatewayServicer
from draftwire_gateway.http.server import serving_http
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.requests import MAX_REQUEST_BYTES
from draftwire_gateway.target_link import TargetLink

logger = logging.getLogger(__name__)


class Addresses(NamedTuple):
    grpc: str
    url: str


class _Stop(Exception):
    """Ends a task group whose tasks run for ever."""


@asynccontextmanager
async def serving(
    options: GatewayOptions, host: str, grpc_port: int, http_port: int | None, tracing: Tracing
) -> AsyncIterator[Addresses]:
    """Serves during the block, which gets the addresses once the target has answered."""
    entrance = Entrance(tracing)
    server = Server(
        gateway_pb2.DESCRIPTOR.services_by_name["GatewayService"],
        GatewayServicer(entrance),
        gateway_pb2_grpc.add_GatewayServiceServicer_to_server,
        max_request_bytes=MAX_REQUEST_BYTES,
    )
    # gRPC first, so that HTTP's default port gives way to it.
    address = await server.start(host, grpc_port)
    try:
        async with serving_http(entrance, host, http_port) as url, _background_tasks() as tasks:
            gateway = await Gateway.connect(options, tracing, tasks)
            entrance.open(gateway)
            await server.set_serving(True)
            tasks.create_task(_mirror_health(gateway.target, server))
            tasks.create_task(_log_refusals(gateway.target))
            if gateway.draft:
                tasks.create_task(_log_refusals(gateway.draft))
            yield Addresses(address, url)
    finally:
        await server.stop()


@asynccontextmanager
async def _background_tasks() -> AsyncIterator[asyncio.TaskGroup]:
    """A task that crashes ends the block, so a gateway never serves on without its round loop."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
            raise _Stop
    except ExceptionGroup as group:
        if errors := [error for error in group.exceptions if not isinstance(error, _Stop)]:
            raise errors[0] from errors[0].__cause__


async def _mirror_health(target: TargetLink, server: Server) -> None:
    async with target.changed:
        while True:
            await server.set_serving(target.stream is not None)
            await target.changed.wait()


async def _log_refusals(link: TargetLink | DraftLink) -> None:
    """What would have stopped the gateway at start is only logged once it serves."""
    logged = None
    async with link.changed:
        while True:
            await link.changed.wait()
            if link.refusal and link.refusal != logged:
                logger.error("%s", link.refusal)
            logged = link.refusal
