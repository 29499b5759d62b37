"""The draft's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from draftwire.errors import StartupError
from draftwire.rpc import Context, Endpoint, Server, Service, refuse
from draftwire.tracing import Tracing
from draftwire.v1 import draft_pb2, draft_pb2_grpc
from draftwire.weights_path import readable_folder
from draftwire.worker.modes import RequestModes
from draftwire.worker.server import WorkerHost
from draftwire.worker.version import require_same_version
from draftwire.worker.watchdog import DEFAULT_TIMEOUT_SECONDS, Watchdog
from draftwire_draft.interface import Drafter
from draftwire_draft.worker import DraftWorker


class DraftServicer(draft_pb2_grpc.DraftServiceServicer):
    def __init__(
        self,
        load: Callable[[], Drafter],
        tracing: Tracing,
        watchdog: Watchdog,
        allowed_path: str | None,
    ) -> None:
        self._allowed_path, self._following = allowed_path, asyncio.Lock()
        self.host = WorkerHost(
            lambda: DraftWorker(load()), tracing, "draft.propose", watchdog, RequestModes()
        )

    async def Info(
        self, request: draft_pb2.DraftServiceInfoRequest, context: Context
    ) -> draft_pb2.DraftServiceInfoResponse:
        await require_same_version(request.protocol_version, context)
        return await self._describe()

    async def FollowTarget(
        self, request: draft_pb2.FollowTargetRequest, context: Context
    ) -> draft_pb2.FollowTargetResponse:
        worker, path = await self.host.worker(), request.weights_path
        try:
            folder = await asyncio.to_thread(readable_folder, self._allowed_path, path)
            async with self._following:
                with self.host.updating():
                    follow = partial(worker.follow_target, folder, request.numerics_id)
                    await self.host.between_steps(follow)
        except StartupError as error:
            await refuse(context, error)
        return draft_pb2.FollowTargetResponse(info=await self._describe())

    async def _describe(self) -> draft_pb2.DraftServiceInfoResponse:
        info = (await self.host.worker()).describe()
        info.status.CopyFrom(self.host.status())
        return info

    async def Propose(self, requests: AsyncIterator[object], context: Context) -> None:
        await self.host.answer(requests, context.write)


def serving(
    load: Callable[[], Drafter],
    endpoint: Endpoint,
    tracing: Tracing,
    watchdog_timeout: float = DEFAULT_TIMEOUT_SECONDS,
    allowed_weights_path: str | None = None,
) -> AbstractAsyncContextManager[Service]:
    """Serves during the block, which is entered once `load` is done."""
    servicer = DraftServicer(load, tracing, Watchdog(watchdog_timeout), allowed_weights_path)
    service = draft_pb2.DESCRIPTOR.services_by_name["DraftService"]
    server = Server(service, servicer, draft_pb2_grpc.add_DraftServiceServicer_to_server)
    return servicer.host.serving(server, endpoint)
