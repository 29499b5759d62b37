"""Keeps a session with each target that takes work, and moves the sequences of one that ends."""

import asyncio
import logging
import math
import time
from functools import partial

from draftwire.errors import StartupError
from draftwire.v1 import gateway_pb2
from draftwire_gateway.context import Context
from draftwire_gateway.core.scheduler import kv_lacking
from draftwire_gateway.errors import Aborted
from draftwire_gateway.fleet.admission import Admission
from draftwire_gateway.fleet.discovery import Replicas
from draftwire_gateway.fleet.model_state import ModelState
from draftwire_gateway.fleet.router import Router
from draftwire_gateway.fleet.session import ReplicaSession
from draftwire_gateway.workers.compatibility import check_drafter, check_replica
from draftwire_gateway.workers.replica import DraftReplica, TargetReplica

logger = logging.getLogger(__name__)

_NEW_WEIGHTS = "its weights are being replaced"


class Fleet:
    def __init__(self, context: Context, tasks: asyncio.TaskGroup) -> None:
        options, model = context.options, context.model
        self._context, self._options, self._model, self._tasks = context, options, model, tasks
        self._replicas_changed = asyncio.Event()
        self._had_target_at = time.monotonic()
        self.router = Router()
        self.changed = asyncio.Condition()
        tls, wake = options.worker_tls, self._replicas_changed.set
        self.admission = Admission(wake)
        new_target = partial(TargetReplica, adapters_in_use=self._adapters_in_use)
        self.targets = Replicas(
            new_target, options.target_addresses, tls, partial(check_replica, model.info), wake
        )
        self.drafters = Replicas(
            DraftReplica, options.draft_addresses, tls, partial(check_drafter, model.info), wake
        )
        self.state = ModelState(model.info, self.targets, self.drafters, tasks, wake)

    @property
    def is_healthy(self) -> bool:
        """Requests wait for a target that loads new weights, however long that takes."""
        return self._has_target or any(each.is_updating for each in self.targets.up)

    @property
    def _has_target(self) -> bool:
        return any(session.is_up for session in self.router.sessions)

    @property
    def drafter(self) -> str:
        if not self._options.draft_addresses:
            return "" if self._options.num_speculative_tokens == 0 else "ngram"
        clients = (session.drafter for session in self.router.sessions)
        return next((each.info.drafter for each in clients if each.replica), "")

    async def start(self) -> None:
        self._tasks.create_task(self.targets.run())
        self._tasks.create_task(self.drafters.run())
        await asyncio.gather(self.targets.settle(), self.drafters.settle())
        if self._options.draft_addresses and not self.drafters.up:
            if self.drafters.refusal:
                raise StartupError(self.drafters.refusal)
            names = ", ".join(self._options.draft_addresses)
            logger.warning("drafting without a model until a drafter at %s answers", names)
        self.reconcile()
        await asyncio.gather(*(each.capture for each in self.router.sessions if each.capture))
        self._tasks.create_task(self._reconcile_on_change())

    def abort_requests(self) -> None:
        for request in self.admission.running:
            request.fail(Aborted("a pause aborted the request"))

    def _adapters_in_use(self) -> set[str]:
        return {each.version.adapter for each in self.admission.running} - {""}

    async def _reconcile_on_change(self) -> None:
        while True:
            await self._replicas_changed.wait()
            self._replicas_changed.clear()
            self.reconcile()
            async with self.changed:
                self.changed.notify_all()

    def reconcile(self) -> None:
        self._follow_state()
        sessions = self.router.sessions
        for target in self.targets.taking_work:
            is_open = any(session.target.replica is target for session in sessions)
            if not is_open and target.info and self._needs(target, target.info.numerics_id):
                self._open(target)
        for session in sessions:
            if session.target.stream.is_open:
                session.choose_drafter(self.drafters.taking_work)
                if session.needs_capture:
                    session.capture = self._tasks.create_task(self._capture(session))
                self._wind_down(session)
                client = session.target
                if session.scheduler.retained and kv_lacking(client.load, client.kv_reserve) > 0:
                    session.engine.wake()
        is_served = bool(sessions) or self.is_healthy
        if is_served:
            self._had_target_at = time.monotonic()
        if sessions:
            self._offer_context(min(session.target.info.max_model_len for session in sessions))
        self.router.set_outage(None if is_served else self._outage())

    def _follow_state(self) -> None:
        state, admission = self.state, self.admission
        state.reconcile()
        pause = state.current.pause
        admission.hold(bool(pause) or state.is_replacing)
        if pause == gateway_pb2.PAUSE_MODE_ABORT:
            self.abort_requests()
        for request in admission.running:
            if error := state.loss_of(request.version):
                request.fail(error)
        for session in self.router.sessions:
            # A target cannot replace its weights until the requests that have them are finished.
            is_awaited = state.is_awaited(session.target.info.numerics_id)
            session.engine.freeze(pause == gateway_pb2.PAUSE_MODE_KEEP and not is_awaited)

    def _needs(self, target: TargetReplica, numerics_id: str) -> bool:
        """Whether to have a session with a target of these weights."""
        if numerics_id == self.state.current.numerics_id and not target.is_updating:
            return True
        return any(each.version.base_id == numerics_id for each in self.admission.running)

    async def _capture(self, session: ReplicaSession) -> None:
        await session.capture_for_head()
        self.router.dispatch()

    def _offer_context(self, length: int) -> None:
        """A target's context can depend on its free memory."""
        if length != self._model.info.max_model_len:
            logger.warning("the context is now %d tokens, the shortest of the targets'", length)
            self._model.info.max_model_len = length

    def _open(self, target: TargetReplica) -> None:
        session = ReplicaSession(target, self._context, self.router.refill)
        self.router.sessions.append(session)
        self._tasks.create_task(self._run(session))

    async def _run(self, session: ReplicaSession) -> None:
        unfinished = await session.run()
        is_for_update = session.target.stream.cause == _NEW_WEIGHTS
        is_planned = is_for_update or session.target.replica.is_leaving
        logger.log(
            logging.INFO if is_planned and not unfinished else logging.WARNING,
            "left the target at %s with %d requests unfinished: %r",
            session.target.replica.address,
            len(unfinished),
            session.target.stream.cause,
        )
        if not is_for_update:
            session.target.replica.info = None  # It must answer and be checked again.
        self._had_target_at = time.monotonic()
        self._context.metrics.moved.inc(len(unfinished))
        self.router.sessions.remove(session)
        self.router.add(*unfinished)
        self._replicas_changed.set()

    def _wind_down(self, session: ReplicaSession) -> None:
        replica, scheduler = session.target.replica, session.scheduler
        if replica.is_stalled and self._has_target:
            session.target.stream.close("its step has stalled", as_crash=True)
        elif not self._needs(replica, session.target.info.numerics_id):
            session.target.stream.close(_NEW_WEIGHTS)
        elif replica.is_leaving:
            waiting = list(scheduler.waiting)
            scheduler.waiting.clear()
            self.router.add(*waiting)
            if not scheduler.running:
                session.target.stream.close("it has drained")

    def _outage(self) -> str | None:
        timeout = self._options.target_timeout
        refusal = self.targets.refusal or self.state.failure
        # Under `draftwire serve` no other target will come, and the files may have changed.
        if refusal and timeout == math.inf and self._options.allowed_weights_path:
            return refusal
        if time.monotonic() < self._had_target_at + timeout:
            return None
        return refusal or f"no target has been up for {timeout:g} s"
