"""The calls that change a running server. docs/fine-tuning.md describes them."""

import os
from abc import ABC, abstractmethod
from typing import Any, Generic, Literal, TypeVar

from draftwire.client.shapes import invalid, naming
from draftwire.v1 import gateway_pb2

Done = TypeVar("Done")

_PAUSE_MODES = {
    "abort": gateway_pb2.PAUSE_MODE_ABORT,
    "wait": gateway_pb2.PAUSE_MODE_WAIT,
    "keep": gateway_pb2.PAUSE_MODE_KEEP,
}


class Controls(ABC, Generic[Done]):
    """A path is on the server's disk, within its --allowed-weights-path."""

    def load_lora_adapter(
        self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> Done:
        """Requests may then give `model=name`. `load_inplace` replaces an adapter of that name."""
        fields = {"lora_name": name, "lora_path": os.fspath(path), "load_inplace": load_inplace}
        return self._build_and_call("LoadLoraAdapter", **fields)

    def unload_lora_adapter(self, name: str) -> Done:
        """The requests that have the adapter finish with it."""
        return self._build_and_call("UnloadLoraAdapter", lora_name=name)

    def update_weights(
        self,
        path: str | os.PathLike[str],
        *,
        weight_version: str = "",
        abort_all_requests: bool = False,
    ) -> Done:
        """Replaces the base model's weights, once the running requests have finished."""
        fields = {"weight_version": weight_version, "abort_all_requests": abort_all_requests}
        return self._build_and_call("UpdateWeights", model_path=os.fspath(path), **fields)

    def pause_generation(
        self, mode: Literal["abort", "wait", "keep"] = "abort", *, clear_cache: bool = False
    ) -> Done:
        """New requests wait for `resume_generation`. Running ones fail, finish or stand still."""
        if mode not in _PAUSE_MODES:
            raise invalid(f"mode must be abort, wait or keep, not {mode!r}")
        fields = {"mode": _PAUSE_MODES[mode], "clear_cache": clear_cache}
        return self._build_and_call("PauseGeneration", **fields)

    def resume_generation(self) -> Done:
        return self._build_and_call("ResumeGeneration")

    def reset_prefix_cache(self) -> Done:
        return self._build_and_call("ResetPrefixCache")

    def _build_and_call(self, method: str, **fields: Any) -> Done:
        with naming(method):
            request = getattr(gateway_pb2, f"{method}Request")(**fields)
        return self._control(method, request)

    @abstractmethod
    def _control(self, method: str, request: object) -> Done: ...
