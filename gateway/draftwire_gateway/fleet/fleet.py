"""Keeps a lane open to each target that takes work, and hands on the requests of one that ends."""

import asyncio
import logging
import time
from functools import partial

from draftwire.errors import StartupError
from draftwire.tracing import Tracing
from draftwire_gateway.fleet.discovery import Replicas
from draftwire_gateway.fleet.router import Router
from draftwire_gateway.fleet.session import Lane
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.served_model import ServedModel
from draftwire_gateway.workers.compatibility import check_pairing, check_replica
from draftwire_gateway.workers.replica import Drafter, Target

logger = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        options: GatewayOptions,
        model: ServedModel,
        tracing: Tracing,
        metrics: Metrics,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._options, self._model, self._tasks = options, model, tasks
        self._tracing, self._metrics = tracing, metrics
        self._news = asyncio.Event()
        self._had_lanes_at = time.monotonic()
        self.router = Router()
        self.reviewed = asyncio.Condition()
        tls, wake = options.worker_tls, self._news.set
        self.targets = Replicas(
            Target, options.target_addresses, tls, partial(check_replica, model.info), wake
        )
        self.drafters = Replicas(
            Drafter, options.draft_addresses, tls, partial(check_pairing, model.info), wake
        )

    @property
    def has_target(self) -> bool:
        return any(lane.takes_work for lane in self.router.lanes)

    @property
    def drafter(self) -> str:
        links = (lane.draft for lane in self.router.lanes)
        return next((link.info.drafter for link in links if link.replica), "")

    async def start(self) -> None:
        self._tasks.create_task(self.targets.run())
        self._tasks.create_task(self.drafters.run())
        await asyncio.gather(self.targets.settle(), self.drafters.settle())
        if self._options.draft_addresses and not self.drafters.up:
            if self.drafters.refusal:
                raise StartupError(self.drafters.refusal)
            names = ", ".join(self._options.draft_addresses)
            logger.warning("decoding plainly until a drafter at %s answers", names)
        self._review()
        # So that no request waits for the graphs that keep a head's features.
        await asyncio.gather(
            *(lane.target.refresh_load() for lane in self.router.lanes if lane.target.features)
        )
        self._tasks.create_task(self._review_news())

    async def _review_news(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            self._review()
            async with self.reviewed:
                self.reviewed.notify_all()

    def _review(self) -> None:
        lanes = self.router.lanes
        for target in self.targets.taking_work:
            if not any(lane.target.replica is target for lane in lanes):
                self._open(target)
        for lane in lanes:
            if lane.target.stream.is_open:
                lane.choose_drafter(self.drafters.taking_work)
                self._wind_down(lane)
                if lane.scheduler.parked and lane.target.may_starve_others:
                    lane.rounds.wake()
        if lanes:
            self._had_lanes_at = time.monotonic()
            self._offer_context(min(lane.target.limits.max_model_len for lane in lanes))
        self.router.set_outage(None if lanes else self._outage())

    def _offer_context(self, length: int) -> None:
        """A target's context can depend on its free memory."""
        if length != self._model.info.max_model_len:
            logger.warning("the context is now %d tokens, the shortest of the targets'", length)
            self._model.info.max_model_len = length

    def _open(self, target: Target) -> None:
        lane = Lane(target, self._options, self._tracing, self._metrics, self.router.refill)
        self.router.lanes.append(lane)
        self._tasks.create_task(self._run(lane))

    async def _run(self, lane: Lane) -> None:
        unfinished = await lane.run()
        logger.log(
            logging.WARNING if unfinished or not lane.target.replica.is_leaving else logging.INFO,
            "left the target at %s with %d requests unfinished: %r",
            lane.target.replica.address,
            len(unfinished),
            lane.target.stream.cause,
        )
        lane.target.replica.info = None  # Until it has answered again, as itself.
        self._had_lanes_at = time.monotonic()
        self._metrics.moved.inc(len(unfinished))
        self.router.lanes.remove(lane)
        self.router.take_back(unfinished)
        self._news.set()

    def _wind_down(self, lane: Lane) -> None:
        replica, scheduler = lane.target.replica, lane.scheduler
        if replica.is_stalled and self.has_target:
            lane.target.stream.close("its step has stalled", as_crash=True)
        elif replica.is_leaving:
            waiting = list(scheduler.waiting)
            scheduler.waiting.clear()
            self.router.take_back(waiting)
            if not scheduler.running:
                lane.target.stream.close("it has drained")

    def _outage(self) -> str | None:
        timeout = self._options.target_timeout
        if time.monotonic() < self._had_lanes_at + timeout:
            return None
        return self.targets.refusal or f"no target has been up for {timeout:g} s"
