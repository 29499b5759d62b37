"""Learns from one target which model the gateway serves."""

import asyncio
import logging
from contextlib import suppress

import grpc

from draftwire.errors import StartupError
from draftwire.v1 import target_pb2
from draftwire_gateway.fleet.discovery import Replicas
from draftwire_gateway.formats.selection import check_parser_names
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.served_model import ServedModel
from draftwire_gateway.workers.compatibility import check_protocol
from draftwire_gateway.workers.replica import TargetReplica

logger = logging.getLogger(__name__)


async def handshake(options: GatewayOptions) -> ServedModel:
    """Waits for as long as it takes. Of the targets that answer, the first one listed decides."""
    check_parser_names(options.reasoning_parser, options.tool_call_parser)
    changed = asyncio.Event()
    targets = Replicas(
        TargetReplica, options.target_addresses, options.worker_tls, check_protocol, changed.set
    )
    watching = asyncio.create_task(targets.run())
    try:
        await targets.settle()
        if not targets.up and not targets.refusal:
            logger.info("waiting for a target at %s", ", ".join(options.target_addresses))
        while True:
            for target in targets.up:
                with suppress(grpc.aio.AioRpcError):
                    return await _read_model(target, options)
            if targets.refusal and not targets.up:
                raise StartupError(targets.refusal)
            changed.clear()
            await changed.wait()
    finally:
        watching.cancel()
        await asyncio.wait([watching])


async def _read_model(target: TargetReplica, options: GatewayOptions) -> ServedModel:
    info = await target.ask()
    call = target.stub.GetTextConfig(target_pb2.GetTextConfigRequest())
    text = target_pb2.TextConfig.FromString(b"".join([each.piece async for each in call]))
    return await asyncio.to_thread(
        ServedModel,
        info,
        text,
        options.reasoning_parser,
        options.tool_call_parser,
        options.default_chat_template_kwargs,
    )
