"""The changes that a trainer may make while the gateway serves. Each raises RequestError."""

import logging
from collections.abc import Callable
from pathlib import Path

from draftwire.errors import StartupError
from draftwire.lora_modules import MAX_ADAPTERS, check_adapter_name
from draftwire.v1 import gateway_pb2, target_pb2
from draftwire.weights_path import FLAG, resolve_within
from draftwire_gateway.context import Context
from draftwire_gateway.errors import Forbidden, InvalidRequest, UnknownModel
from draftwire_gateway.fleet.fleet import Fleet

logger = logging.getLogger(__name__)

_MAX_PATH_LENGTH, _MAX_LABEL_LENGTH = 4096, 256


class Control:
    def __init__(self, context: Context, fleet: Fleet) -> None:
        self._info, self._fleet = context.model.info, fleet
        self._allowed_path = context.options.allowed_weights_path

    def require_enabled(self) -> None:
        """Each change acts on all clients, so none is allowed by default."""
        if self._allowed_path is None:
            raise Forbidden(f"the server takes no changes, since it was started without {FLAG}")

    async def load_adapter(self, request: gateway_pb2.LoadLoraAdapterRequest) -> None:
        name, path = request.lora_name, self._checked_path("lora_path", request.lora_path)
        try:
            check_adapter_name(name)
        except ValueError as error:
            raise InvalidRequest.of("lora_name", str(error)) from error

        def edit(state: target_pb2.ModelState) -> None:
            adapter = next((each for each in state.adapters if each.name == name), None)
            if adapter and not request.load_inplace:
                problem = "an adapter of this name is loaded; load_inplace replaces it"
                raise InvalidRequest.of("lora_name", problem)
            if not adapter and name in (self._info.model, *self._info.model_aliases):
                raise InvalidRequest.of("lora_name", "the served model has this name")
            if not adapter and len(state.adapters) >= MAX_ADAPTERS:
                raise InvalidRequest.of(None, f"{MAX_ADAPTERS} adapters are loaded; unload one")
            adapter = adapter or state.adapters.add(name=name)
            adapter.path, adapter.digest = path, ""

        await self._change(edit)
        logger.info("loaded the adapter %r from %r", name, path)

    async def unload_adapter(self, request: gateway_pb2.UnloadLoraAdapterRequest) -> None:
        self.require_enabled()
        if (name := request.lora_name) == self._info.model:
            raise InvalidRequest.of("lora_name", "the served model cannot be unloaded")

        def edit(state: target_pb2.ModelState) -> None:
            if name not in (names := [each.name for each in state.adapters]):
                raise UnknownModel.of("lora_name", "no adapter of this name is loaded")
            del state.adapters[names.index(name)]

        await self._change(edit)
        logger.info("unloaded the adapter %r", name)

    async def update_weights(self, request: gateway_pb2.UpdateWeightsRequest) -> None:
        path, label = self._checked_path("model_path", request.model_path), request.weight_version
        if len(label) > _MAX_LABEL_LENGTH:
            problem = f"weight_version may have {_MAX_LABEL_LENGTH} characters"
            raise InvalidRequest.of("weight_version", problem)

        def edit(state: target_pb2.ModelState) -> None:
            state.weights_path, state.numerics_id, state.weight_version = path, "", label
            state.aborts_requests = request.abort_all_requests
            state.cache_epoch += 1

        await self._change(edit)
        logger.info("serving the weights in %r", path)

    async def pause(self, request: gateway_pb2.PauseGenerationRequest) -> None:
        self.require_enabled()
        fleet, mode = self._fleet, request.mode or gateway_pb2.PAUSE_MODE_ABORT
        if mode not in gateway_pb2.PauseMode.values():
            raise InvalidRequest.of("mode", "mode must be abort, wait or keep")
        if mode == gateway_pb2.PAUSE_MODE_ABORT:
            fleet.abort_requests()  # An update that waits for them may be ahead of this change.

        def edit(state: target_pb2.ModelState) -> None:
            state.pause = mode
            state.cache_epoch += request.clear_cache

        await self._change(edit)
        async with fleet.changed:
            while (
                fleet.state.current.pause == gateway_pb2.PAUSE_MODE_WAIT and fleet.admission.running
            ):
                await fleet.changed.wait()

    async def resume(self) -> None:
        await self._change(lambda state: state.ClearField("pause"))

    async def reset_prefix_cache(self) -> None:
        def edit(state: target_pb2.ModelState) -> None:
            state.cache_epoch += 1

        await self._change(edit)

    async def _change(self, edit: Callable[[target_pb2.ModelState], None]) -> None:
        self.require_enabled()
        await self._fleet.state.change(edit)
        self._fleet.reconcile()
        await self._fleet.targets.wait_for_other_gateways()

    def _checked_path(self, param: str, path: str) -> str:
        """The workers check it again, and what is in it, on their own disks."""
        self.require_enabled()
        if not 0 < len(path) <= _MAX_PATH_LENGTH:
            raise InvalidRequest.of(param, f"a path has 1 to {_MAX_PATH_LENGTH} characters")
        try:
            resolve_within(self._allowed_path, path)
        except StartupError as error:
            cause = f"the path is not within {FLAG}"
            raise InvalidRequest(str(error), param=param, cause=cause) from error
        return str(Path(path).absolute())
