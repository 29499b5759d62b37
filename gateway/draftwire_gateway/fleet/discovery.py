"""Finds and polls the replicas behind some names. gRPC never resolves a working name again."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc

from draftwire.rpc import join_address, split_address, worker_channel
from draftwire.tls import Tls
from draftwire.v1 import common_pb2
from draftwire_gateway.workers.compatibility import IncompatibleWorker
from draftwire_gateway.workers.replica import Replica

logger = logging.getLogger(__name__)

ReplicaT = TypeVar("ReplicaT", bound=Replica[Any])

_RESOLVE_SECONDS = 1.0
_POLL_SECONDS = 0.5
_RETRY_SECONDS = 0.2
_SETTLE_SECONDS = 2.0
_MAX_CAUSES = 8  # This bounds one address's log, in case each failure is worded differently.


class Replicas(Generic[ReplicaT]):
    def __init__(
        self,
        kind: Callable[[str, grpc.aio.Channel], ReplicaT],
        names: Sequence[str],
        tls: Tls | None,
        check: Callable[[Any], object],
        on_change: Callable[[], None],
    ) -> None:
        """`check` raises IncompatibleWorker for the Info of a worker that must not be used."""
        self._kind, self._tls, self._check, self._on_change = kind, tls, check, on_change
        self._by_name: dict[str, dict[str, ReplicaT]] = {name: {} for name in names}
        self._untried: set[object] = set(names)  # It has names first, and then their replicas.
        self._settled = asyncio.Event()
        # An address's set is cleared when its state changes.
        self._logged: dict[str, set[str]] = {}

    def __iter__(self) -> Iterator[ReplicaT]:
        """Yields them in the order of the names."""
        return (each for replicas in self._by_name.values() for each in replicas.values())

    @property
    def up(self) -> list[ReplicaT]:
        return [each for each in self if each.info]

    @property
    def taking_work(self) -> list[ReplicaT]:
        return [each for each in self if each.takes_work]

    @property
    def refusal(self) -> str | None:
        return next((each.refusal for each in self if each.refusal), None)

    def loads(self) -> list[common_pb2.WorkerLoad]:
        return [each.load for each in self.up]

    async def settle(self) -> None:
        """Waits until each has been tried once, but not for one that is slow to answer."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS):
                if self._untried:
                    await self._settled.wait()

    async def wait_for_other_gateways(self) -> None:
        """Gives each gateway that shares a replica the time to poll it."""
        if any(each.info and each.info.status.streams > 1 for each in self):
            await asyncio.sleep(2 * _POLL_SECONDS)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for name in self._by_name:
                tasks.create_task(self._follow(name, tasks))

    async def _follow(self, name: str, tasks: asyncio.TaskGroup) -> None:
        replicas = self._by_name[name]
        while True:
            # A name that fails keeps its replicas, so that they outlive a fault of the DNS.
            if addresses := await self._resolve(name):
                for address in sorted(addresses - replicas.keys()):
                    replica = self._kind(address, worker_channel(address, name, self._tls))
                    replicas[address] = replica
                    self._untried.add(replica)
                    tasks.create_task(self._watch(replica, replicas))
                for address, replica in replicas.items():
                    replica.is_listed = address in addresses
            self._note_tried(name)
            await asyncio.sleep(_RESOLVE_SECONDS)

    async def _resolve(self, name: str) -> set[str]:
        host, port = split_address(name)
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError) as error:
            self._log_once(name, logging.WARNING, f"cannot resolve {host}: {error}")
            return set()
        return {join_address(str(address[0]), port) for *_, address in found}

    async def _watch(self, replica: ReplicaT, siblings: dict[str, ReplicaT]) -> None:
        try:
            while replica.is_listed or replica.info:
                await self._poll(replica)
                self._note_tried(replica)
                self._on_change()
                await asyncio.sleep(_POLL_SECONDS if replica.info else _RETRY_SECONDS)
        finally:
            del siblings[replica.address]
            self._logged.pop(replica.address, None)
            await replica.channel.close()

    async def _poll(self, replica: ReplicaT) -> None:
        who, refusal = f"the {replica.role} at {replica.address}", None
        try:
            info = await replica.ask()
            self._check(info)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and replica.info:
                replica.is_stalled = True
                return
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                refusal = f"it is not a {replica.role} service"
            elif error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                refusal = error.details()
            else:
                self._log_once(
                    replica.address, logging.INFO, f"cannot reach {who}: {error.details()!r}"
                )
            info = None
        except IncompatibleWorker as mismatch:
            info, refusal = None, str(mismatch)
        replica.info = None if info is None or self._is_known_elsewhere(replica, info) else info
        replica.refusal = refusal and f"cannot use {who}: {refusal}"
        if replica.refusal:
            self._log_once(replica.address, logging.ERROR, replica.refusal)
        elif replica.info:
            self._log_once(replica.address, logging.INFO, f"found {who}")

    def _is_known_elsewhere(self, replica: ReplicaT, info: Any) -> bool:
        """A name such as localhost leads to one worker by two addresses."""
        others = (each.info for each in self if each is not replica and each.is_listed)
        return any(other and other.status.worker_id == info.status.worker_id for other in others)

    def _note_tried(self, what: object) -> None:
        self._untried.discard(what)
        if not self._untried:
            self._settled.set()

    def _log_once(self, subject: str, level: int, message: str) -> None:
        """Logs each cause once, since tries that fail often alternate between a few."""
        logged, state = self._logged.setdefault(subject, set()), message.partition(": ")[0]
        if not all(each.startswith(state) for each in logged):
            logged.clear()
        if message not in logged and len(logged) < _MAX_CAUSES:
            logged.add(message)
            logger.log(level, "%s", message)
