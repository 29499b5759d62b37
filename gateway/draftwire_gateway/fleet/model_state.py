"""Keeps the workers and this gateway on the newest adapters and weights. See ModelState.

The targets store the state, so gateways need not know of one another, and a new one learns it. Each
gateway has a copy too, from which it restores a target that has restarted.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import grpc

from draftwire.v1 import draft_pb2, target_pb2
from draftwire_gateway.errors import (
    Aborted,
    InvalidRequest,
    OtherNumerics,
    RequestError,
    Unavailable,
    UnknownModel,
)
from draftwire_gateway.fleet.discovery import Replicas
from draftwire_gateway.request import ModelVersion
from draftwire_gateway.workers.replica import DraftReplica, Replica, TargetReplica

logger = logging.getLogger(__name__)

# The files may yet reach a worker's disk, but each try may read all the weights.
_RETRY_SECONDS = 10.0


class ModelState:
    def __init__(
        self,
        served: target_pb2.TargetServiceInfoResponse,
        targets: Replicas[TargetReplica],
        drafters: Replicas[DraftReplica],
        tasks: asyncio.TaskGroup,
        on_change: Callable[[], None],
    ) -> None:
        self.current = deepcopy(served.state)  # It is replaced, and never changed in place.
        self._served, self._targets, self._drafters = served, targets, drafters
        self._tasks, self._on_change = tasks, on_change
        self._changing = asyncio.Lock()
        self._updates: dict[Replica[Any], asyncio.Task[None]] = {}
        # For each replica, this has the worker and revision of the last try, and when it ended.
        self._tried = WeakKeyDictionary[Replica[Any], tuple[tuple[str, int], float]]()
        self._failures = WeakKeyDictionary[Replica[Any], str]()

    def version(self, name: str) -> ModelVersion:
        """Raises UnknownModel. An adapter that has the served model's name takes its place."""
        state, served = self.current, self._served
        name = served.model if not name or name in served.model_aliases else name
        adapter = next((each.digest for each in state.adapters if each.name == name), "")
        if not adapter and name != served.model:
            raise UnknownModel(
                f"the model {name[:200]!r} is not served here; {served.model!r} is",
                param="model",
                cause=f"the model is not served here; {served.model!r} is",
            )
        label = state.weight_version or state.numerics_id
        return ModelVersion(
            name, state.numerics_id, adapter, label, state.cache_epoch, served.lora_numerics_id
        )

    @property
    def is_replacing(self) -> bool:
        """Whether a target waits for this gateway's requests to end, or loads newer weights."""
        served = self.current.numerics_id
        return any(x.is_updating and x.info and x.info.numerics_id == served for x in self._targets)

    def is_awaited(self, numerics_id: str) -> bool:
        """Whether a target has accepted new weights, and waits for the requests that have these."""
        infos = (each.info for each in self._targets if each.info)
        return any(each.status.updating and each.numerics_id == numerics_id for each in infos)

    @property
    def failure(self) -> str | None:
        """Why a target cannot have the served weights."""
        return next((self._failures[x] for x in self._targets.up if x in self._failures), None)

    def loss_of(self, version: ModelVersion) -> RequestError | None:
        """The error for a request whose weights no target has, or is about to get."""
        infos = [each.info for each in self._targets if each.info]
        alike = [each for each in infos if each.numerics_id == version.base_id]
        if any(each.aborts_requests for each in alike):
            return Aborted("new weights aborted the request")
        if not alike and version.base_id != self.current.numerics_id:
            return OtherNumerics.of(None, "the weights that the request began with are replaced")
        if not version.adapter or any(version.adapter in each.held_adapters for each in alike):
            return None
        if not alike or any(each.state.revision < self.current.revision for each in alike):
            return None
        cause = alike[0].missing_adapters.get(version.adapter, "it has been removed or replaced")
        problem = "no target has the contents of the request's adapter"
        return OtherNumerics(f"{problem}: {cause}", param="model", cause=problem)

    def reconcile(self) -> None:
        """Takes the newest state that a target has, and updates each worker that lags."""
        states = (each.info.state for each in self._targets if each.info)
        newest = max(states, key=lambda each: each.revision, default=self.current)
        if newest.revision > self.current.revision:
            self.current, self._served.numerics_id = newest, newest.numerics_id
            self._served.state.first_numerics_id = newest.first_numerics_id
        if not (state := self.current).revision:
            return
        for target in self._targets:
            if info := target.info:
                if info.state.revision < state.revision or info.missing_adapters:
                    self._start_update(target, info.numerics_id != state.numerics_id)
                else:
                    self._failures.pop(target, None)
        for drafter in self._drafters if state.weights_path else ():
            is_head = drafter.info and drafter.info.HasField("aux_spec")
            if is_head and drafter.info and drafter.info.target_numerics_id != state.numerics_id:
                self._start_update(drafter, has_weights=True)

    async def change(self, edit: Callable[[target_pb2.ModelState], None]) -> None:
        """One target takes the edited state first, so a refusal changes nothing. That target also
        orders the changes of several gateways. Raises RequestError."""
        async with self._changing:
            while not await self._try(edit):
                pass  # Another gateway came first, and the edit must apply to its state.
            if self._updates:
                await asyncio.wait(self._updates.values())

    async def _try(self, edit: Callable[[target_pb2.ModelState], None]) -> bool:
        known, wanted = self.current, deepcopy(self.current)
        edit(wanted)
        wanted.revision = max(time.time_ns(), known.revision + 1)
        ranked = [
            (each.info.numerics_id != known.numerics_id, each.info.status.worker_id, each)
            for each in self._targets.taking_work
            if each.info
        ]
        if not ranked:
            raise Unavailable("the gateway has no target")
        is_behind, _, target = min(ranked, key=lambda each: each[:2])
        if update := self._updates.get(target):
            await asyncio.wait([update])
            return False
        target.is_sent_weights = is_behind or not wanted.numerics_id
        self._on_change()
        try:
            await _set_state(target, wanted, known.revision)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                cause = "the target cannot make the change"
                raise InvalidRequest(f"{cause}: {error.details()}", cause=cause) from error
            raise Unavailable(f"the target failed during the change: {error.details()}") from error
        finally:
            target.is_sent_weights = False
            self._on_change()
        self.reconcile()
        return bool(target.info and target.info.state.revision == wanted.revision)

    def _start_update(self, replica: TargetReplica | DraftReplica, has_weights: bool) -> None:
        assert replica.info
        attempt = replica.info.status.worker_id, self.current.revision
        tried, ended = self._tried.get(replica, (None, 0.0))
        is_too_soon = tried == attempt and time.monotonic() < ended + _RETRY_SECONDS
        if not (is_too_soon or replica.is_updating or replica in self._updates):
            if tried != attempt:
                self._failures.pop(replica, None)
            replica.is_sent_weights = has_weights
            self._updates[replica] = self._tasks.create_task(self._update(replica, attempt))

    async def _update(
        self, replica: TargetReplica | DraftReplica, attempt: tuple[str, int]
    ) -> None:
        state = self.current
        try:
            if isinstance(replica, TargetReplica):
                await _set_state(replica, state, state.revision)
            else:
                request = draft_pb2.FollowTargetRequest(
                    weights_path=state.weights_path, numerics_id=state.numerics_id
                )
                replica.info = (await replica.stub.FollowTarget(request)).info
        except grpc.aio.AioRpcError as error:
            who = f"the {replica.role} at {replica.address}"
            cause = f"{who} cannot take the new weights: {error.details()}"
            if cause != self._failures.get(replica):
                logger.error("%r", cause)
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                self._failures[replica] = cause
        finally:
            self._tried[replica], replica.is_sent_weights = (attempt, time.monotonic()), False
            del self._updates[replica]
            self._on_change()


async def _set_state(target: TargetReplica, state: target_pb2.ModelState, known: int) -> None:
    """It has no deadline, since a load takes as long as the disk does."""
    request = target_pb2.SetStateRequest(state=state, known_revision=known)
    target.info = (await target.stub.SetState(request)).info
