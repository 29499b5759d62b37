"""The target's gRPC service."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing

import grpc

from draftwire.errors import StartupError
from draftwire.rpc import NUMERICS_HEADER, Context, Endpoint, Server, Service, refuse
from draftwire.tracing import Tracing
from draftwire.v1 import target_pb2, target_pb2_grpc
from draftwire.worker.server import WorkerHost
from draftwire.worker.version import require_same_version
from draftwire.worker.watchdog import DEFAULT_TIMEOUT_SECONDS, Watchdog
from draftwire_target.startup.loading import TargetOptions, load_target
from draftwire_target.state import TargetState
from draftwire_target.verify.modes import VerifyModes
from draftwire_target.worker import TargetWorker

_PIECE_BYTES = 1 << 20


class TargetServicer(target_pb2_grpc.TargetServiceServicer):
    _state: TargetState  # The load sets it.

    def __init__(self, options: TargetOptions, tracing: Tracing, watchdog: Watchdog) -> None:
        self._options = options
        self._info = target_pb2.TargetServiceInfoResponse()
        self._text_config = b""
        self.host = WorkerHost(self._load, tracing, "target.verify", watchdog, VerifyModes())

    def _load(self) -> TargetWorker:
        loaded = load_target(self._options)
        self._info, self._text_config = loaded.info, loaded.text_config.SerializeToString()
        allowed_path = self._options.allowed_weights_path
        self._state = TargetState(self.host, loaded.worker, loaded.info.state, allowed_path)
        return loaded.worker

    async def Info(
        self, request: target_pb2.TargetServiceInfoRequest, context: Context
    ) -> target_pb2.TargetServiceInfoResponse:
        await require_same_version(request.protocol_version, context)
        worker = await self.host.worker()
        self._state.keep_adapters(request.adapters_in_use)
        return self._describe(worker)

    async def SetState(
        self, request: target_pb2.SetStateRequest, context: Context
    ) -> target_pb2.SetStateResponse:
        worker = await self.host.worker()
        try:
            await self._state.take(request)
        except StartupError as error:
            await refuse(context, error)
        return target_pb2.SetStateResponse(info=self._describe(worker))

    def _describe(self, worker: TargetWorker) -> target_pb2.TargetServiceInfoResponse:
        info = target_pb2.TargetServiceInfoResponse(
            load=worker.load(), graphs=worker.verifier.graph_status(), status=self.host.status()
        )
        info.MergeFrom(self._info)
        self._state.describe(info)
        return info

    async def GetTextConfig(
        self, request: object, context: object
    ) -> AsyncIterator[target_pb2.GetTextConfigResponse]:
        await self.host.worker()
        for start in range(0, len(self._text_config), _PIECE_BYTES):
            piece = self._text_config[start : start + _PIECE_BYTES]
            yield target_pb2.GetTextConfigResponse(piece=piece)

    async def Verify(self, requests: AsyncIterator[object], context: Context) -> None:
        await self.host.worker()
        headers = dict(context.invocation_metadata() or ())
        if not self._state.can_open_stream(headers.get(NUMERICS_HEADER)):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "its weights have changed")
        await self.host.answer(requests, context.write)

    async def ReadAuxTransfer(
        self, request: target_pb2.ReadAuxTransferRequest, context: Context
    ) -> None:
        worker = await self.host.worker()
        async with aclosing(worker.transfers.read(request.ticket)) as pieces:
            async for piece in pieces:
                await context.write(piece)


def serving(
    options: TargetOptions,
    endpoint: Endpoint,
    tracing: Tracing,
    watchdog_timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> AbstractAsyncContextManager[Service]:
    """Serves during the block, which is entered once the model is warm."""
    servicer = TargetServicer(options, tracing, Watchdog(watchdog_timeout))
    service = target_pb2.DESCRIPTOR.services_by_name["TargetService"]
    server = Server(service, servicer, target_pb2_grpc.add_TargetServiceServicer_to_server)
    return servicer.host.serving(server, endpoint)
