"""One address that a worker may answer at, and what it last said of itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, TypeVar

import grpc

from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc, target_pb2, target_pb2_grpc
from draftwire.worker.version import PROTOCOL_VERSION

InfoT = TypeVar("InfoT", draft_pb2.DraftServiceInfoResponse, target_pb2.TargetServiceInfoResponse)

# This is longer than keepalive takes to find that the whole process is frozen or cut off.
_INFO_SECONDS = 3.0
_LEAST_TARGET_STALL_SECONDS, _DRAFT_STALL_SECONDS = 1.5, 5.0


class Replica(ABC, Generic[InfoT]):
    role: ClassVar[str]

    def __init__(self, address: str, channel: grpc.aio.Channel) -> None:
        self.address, self.channel = address, channel
        self.info: InfoT | None = None  # It is set only while the worker answers and is accepted.
        self.load = common_pb2.WorkerLoad()  # Both Info and the streams update it.
        self.refusal: str | None = None
        self.is_listed = True  # It is False once no name resolves to this address.
        self.is_stalled = False
        self.is_sent_weights = False  # It is True while a call of ours has it replace its weights.

    @property
    def is_updating(self) -> bool:
        return self.is_sent_weights or bool(self.info and self.info.status.updating)

    @property
    def is_leaving(self) -> bool:
        return not self.is_listed or bool(self.info and self.info.status.draining)

    @property
    def takes_work(self) -> bool:
        return self.info is not None and not self.is_leaving and not self.is_stalled

    async def ask(self) -> InfoT:
        """Raises AioRpcError."""
        load = self.load
        info: InfoT = await self._info_call()
        if self.load is load:  # Otherwise a stream has brought a later one.
            self.load = info.load
        self.is_stalled = info.status.overdue_seconds > self._stall_seconds(info)
        return info

    @abstractmethod
    def _info_call(self) -> Any: ...

    @abstractmethod
    def _stall_seconds(self, info: InfoT) -> float:
        """Seconds that a step may be overdue before the worker counts as stalled."""


class TargetReplica(Replica[target_pb2.TargetServiceInfoResponse]):
    role = "target"

    def __init__(
        self,
        address: str,
        channel: grpc.aio.Channel,
        adapters_in_use: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        super().__init__(address, channel)
        self._adapters_in_use = adapters_in_use

    def holds(self, adapter: str) -> bool:
        return not adapter or bool(self.info and adapter in self.info.held_adapters)

    @property
    def stub(self) -> target_pb2_grpc.TargetServiceStub:
        return target_pb2_grpc.TargetServiceStub(self.channel)

    def _info_call(self) -> Any:
        request = target_pb2.TargetServiceInfoRequest(
            protocol_version=PROTOCOL_VERSION, adapters_in_use=self._adapters_in_use()
        )
        return self.stub.Info(request, timeout=_INFO_SECONDS)

    def _stall_seconds(self, info: target_pb2.TargetServiceInfoResponse) -> float:
        """Allows for the target's first full pass, which is far longer than any before it."""
        full_pass = info.step_seconds * info.max_pass_rows / max(info.cheap_rows, 1)
        return _LEAST_TARGET_STALL_SECONDS + 2 * full_pass


class DraftReplica(Replica[draft_pb2.DraftServiceInfoResponse]):
    role = "drafter"

    @property
    def stub(self) -> draft_pb2_grpc.DraftServiceStub:
        return draft_pb2_grpc.DraftServiceStub(self.channel)

    @property
    def takes_work(self) -> bool:
        return super().takes_work and not self.is_updating

    def _info_call(self) -> Any:
        return self.stub.Info(
            draft_pb2.DraftServiceInfoRequest(protocol_version=PROTOCOL_VERSION),
            timeout=_INFO_SECONDS,
        )

    def _stall_seconds(self, info: draft_pb2.DraftServiceInfoResponse) -> float:
        """The limit is generous, since rounds have their own timeout for a drafter."""
        return _DRAFT_STALL_SECONDS
