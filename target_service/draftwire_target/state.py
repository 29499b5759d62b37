"""A target's adapters and weights, which gateways change while it serves. See ModelState."""

import asyncio
import logging
import time
from collections.abc import Iterable
from functools import partial

from draftwire.errors import StartupError
from draftwire.v1 import target_pb2
from draftwire.weights_path import readable_folder, require_allowed
from draftwire.worker.server import WorkerHost
from draftwire_engine.lora.adapter import Adapter
from draftwire_target.worker import TargetWorker

logger = logging.getLogger(__name__)

# An adapter that has left the state is kept this long after a gateway's poll last named it.
KEEP_UNUSED_SECONDS = 5.0
_CHANGED = "the files in {} have changed since they were loaded"


class TargetState:
    """Use it on the event loop."""

    def __init__(
        self,
        host: WorkerHost[TargetWorker],
        worker: TargetWorker,
        first: target_pb2.ModelState,
        allowed_path: str | None,
    ) -> None:
        self._host, self._engine, self._adapters = host, worker.engine, worker.adapters
        self._state, self._allowed_path = first, allowed_path
        self._first_paths = {each.path for each in first.adapters}
        self._id_suffix = first.numerics_id.removeprefix(self._engine.numerics_id)
        self._missing: dict[str, str] = {}
        self._used_at: dict[str, float] = {}
        self._changing = asyncio.Lock()
        self._is_loading = self._aborts_requests = False

    def describe(self, info: target_pb2.TargetServiceInfoResponse) -> None:
        info.state.CopyFrom(self._state)
        info.numerics_id = self._state.numerics_id
        info.aborts_requests = self._aborts_requests
        info.held_adapters.extend(self._adapters.held)
        info.missing_adapters.update(self._missing)

    def can_open_stream(self, numerics_id: object) -> bool:
        return not self._is_loading and numerics_id in (None, self._state.numerics_id)

    def keep_adapters(self, in_use: Iterable[str]) -> None:
        """Frees the adapters that neither the state nor any gateway has named lately."""
        now, held = time.monotonic(), self._adapters.held
        named = {*in_use, *(each.digest for each in self._state.adapters)}
        used_at = {each: now if each in named else self._used_at[each] for each in held}
        self._used_at = {x: at for x, at in used_at.items() if now - at < KEEP_UNUSED_SECONDS}
        self._adapters.held = {each: held[each] for each in self._used_at}

    async def take(self, request: target_pb2.SetStateRequest) -> None:
        """Raises StartupError. It goes on if the caller leaves, so that no change is half made."""
        require_allowed(self._allowed_path)
        await asyncio.shield(self._take(request.state, request.known_revision))

    async def _take(self, wanted: target_pb2.ModelState, known_revision: int) -> None:
        async with self._changing:
            if self._state.revision > known_revision:
                return
            adapters, missing = await self._read_adapters(wanted)
            if wanted.numerics_id != self._state.numerics_id:
                await self._replace_weights(wanted)
            elif wanted.cache_epoch != self._state.cache_epoch:
                await self._host.between_steps(self._engine.pool.reset_prefix_cache)
            self._adapters.held = {**self._adapters.held, **adapters}
            before, self._state, self._missing = self._state, wanted, missing
            self.keep_adapters(each.digest for each in before.adapters)

    async def _read_adapters(
        self, wanted: target_pb2.ModelState
    ) -> tuple[dict[str, Adapter], dict[str, str]]:
        """An earlier adapter that cannot be read again must not stop the base and the others."""
        adapters, missing = dict(self._adapters.held), {}
        for named in wanted.adapters:
            try:
                if named.digest not in adapters:
                    adapter = await asyncio.to_thread(self._read_adapter, named)
                    check = partial(self._adapters.require_finite, named.path, adapter)
                    await self._host.between_steps(check)
                    named.digest, adapters[adapter.digest] = adapter.digest, adapter
            except StartupError as error:
                if not named.digest:
                    raise
                if named.digest not in self._missing:
                    logger.error("cannot serve the adapter %r: %r", named.name, str(error))
                missing[named.digest] = str(error)
        return {
            x.digest: adapters[x.digest] for x in wanted.adapters if x.digest in adapters
        }, missing

    def _read_adapter(self, named: target_pb2.NamedAdapter) -> Adapter:
        if not self._engine.options.enable_lora:
            raise StartupError("the target was started without --enable-lora")
        try:
            named.path = str(readable_folder(self._allowed_path, named.path))
        except StartupError as error:
            if named.digest and named.path in self._first_paths:  # The start found other contents.
                raise StartupError(_CHANGED.format(named.path)) from error
            raise
        adapter = self._engine.read_adapter(named.path)
        if named.digest not in ("", adapter.digest):
            raise StartupError(_CHANGED.format(named.path))
        return adapter

    async def _replace_weights(self, wanted: target_pb2.ModelState) -> None:
        """The gateways end their requests only once the new weights have passed every check. No
        stream outlives the change, so no sequence can have KV of both."""
        host, path = self._host, wanted.weights_path
        folder = str(await asyncio.to_thread(readable_folder, self._allowed_path, path))
        await host.between_steps(partial(self._stage, folder))
        self._aborts_requests = wanted.aborts_requests
        try:
            with host.updating():
                await host.wait_for_streams_to_end()
                self._is_loading = True
                expected = wanted.numerics_id.removesuffix(self._id_suffix)
                await host.between_steps(partial(self._engine.take_staged_model, expected))
        finally:
            self._is_loading = self._aborts_requests = False
        wanted.weights_path, wanted.numerics_id = folder, self._engine.numerics_id + self._id_suffix
        logger.info("loaded the weights in %r, with numerics id %s", folder, wanted.numerics_id)

    def _stage(self, folder: str) -> None:
        self._engine.stage_model(folder)
        if self._host.has_streams:  # Without any, the test prompt of the change itself is enough.
            self._engine.try_staged_model()
