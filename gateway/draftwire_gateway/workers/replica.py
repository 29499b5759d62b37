"""One address that a worker may answer at, and what it last said of itself."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import grpc

from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc, target_pb2, target_pb2_grpc

InfoT = TypeVar("InfoT", draft_pb2.DraftServiceInfoResponse, target_pb2.TargetServiceInfoResponse)

# Longer than keepalive takes to find that the whole process is frozen or cut off.
_INFO_SECONDS = 3.0


class Replica(ABC, Generic[InfoT]):
    role: ClassVar[str]

    def __init__(self, address: str, channel: grpc.aio.Channel) -> None:
        self.address, self.channel = address, channel
        self.info: InfoT | None = None  # Only while it answers and is accepted.
        self.load = common_pb2.WorkerLoad()  # From the latest reply, on a stream or to Info.
        self.refusal: str | None = None
        self.is_listed = True  # Whether a name still resolves to it.
        self.is_stalled = False

    @property
    def is_leaving(self) -> bool:
        return not self.is_listed or bool(self.info and self.info.status.draining)

    @property
    def takes_work(self) -> bool:
        return self.info is not None and not self.is_leaving and not self.is_stalled

    async def ask(self) -> InfoT:
        """Raises AioRpcError."""
        load = self.load
        info: InfoT = await self._info_call(_INFO_SECONDS)
        if self.load is load:  # Or a stream has brought a later one.
            self.load = info.load
        self.is_stalled = info.status.overdue_seconds > self._patience(info)
        return info

    @abstractmethod
    def _info_call(self, timeout: float) -> Any: ...

    @abstractmethod
    def _patience(self, info: InfoT) -> float:
        """Seconds that a step may be overdue before the worker counts as stalled."""


class Target(Replica[target_pb2.TargetServiceInfoResponse]):
    role = "target"

    @property
    def stub(self) -> target_pb2_grpc.TargetServiceStub:
        return target_pb2_grpc.TargetServiceStub(self.channel)

    def _info_call(self, timeout: float) -> Any:
        return self.stub.Info(target_pb2.TargetServiceInfoRequest(), timeout=timeout)

    def _patience(self, info: target_pb2.TargetServiceInfoResponse) -> float:
        """Its first full pass is far longer than any before it."""
        return 1.5 + 2 * info.step_seconds * info.max_pass_rows / max(info.cheap_rows, 1)


class Drafter(Replica[draft_pb2.DraftServiceInfoResponse]):
    role = "drafter"

    @property
    def stub(self) -> draft_pb2_grpc.DraftServiceStub:
        return draft_pb2_grpc.DraftServiceStub(self.channel)

    def _info_call(self, timeout: float) -> Any:
        return self.stub.Info(draft_pb2.DraftServiceInfoRequest(), timeout=timeout)

    def _patience(self, info: draft_pb2.DraftServiceInfoResponse) -> float:
        """Rounds have long stopped waiting for it, so there is no hurry."""
        return 5.0
