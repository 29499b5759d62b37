"""Decides whether a checkpoint may take the place of the one that serves."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.checkpoint.weight_files import open_weights
from draftwire_engine.config import ModelConfig
from draftwire_engine.footprint import Footprint
from draftwire_engine.memory import usable_memory
from draftwire_engine.options import EngineOptions
from draftwire_engine.quantization.stored import FLOATS

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.gguf")


def require_same_model(old: ModelConfig, new: ModelConfig) -> None:
    if old.dtype != new.dtype:
        was, now = (str(each.dtype).removeprefix("torch.") for each in (old, new))
        raise StartupError(
            f"its dtype is {now}, and was {was}; a server started with --dtype {was} converts it"
        )
    if difference := next(_differences(old, new, "config"), None):
        raise StartupError(difference)


def require_room(options: EngineOptions, footprint: Footprint, ranks: int) -> None:
    """The new weights wait in host memory, whatever the device."""
    memory = usable_memory(options, torch.device("cpu"), 0, ranks)
    if footprint.weights.nbytes > memory.free:
        raise StartupError(
            f"it needs {footprint.weights.nbytes / 1e6:,.0f} MB of host memory while the old "
            f"weights still serve, but only {memory.free / 1e6:,.0f} MB {memory.where}"
        )


@contextmanager
def unchanged(checkpoint: Checkpoint) -> Iterator[None]:
    """Refuses weights that a trainer was still writing while the block read them."""

    def state(path: Path) -> object:
        return path.exists() and (path.stat().st_size, path.stat().st_mtime_ns)

    before = {path: state(path) for each in _WEIGHT_FILES for path in checkpoint.folder.glob(each)}
    for path in checkpoint.folder.glob("model*.safetensors"):
        with reading(f"{path.name} of {checkpoint.name}"):
            _require_filled(path)
    yield
    if changed := next((path for path in before if state(path) != before[path]), None):
        raise StartupError(f"{changed.name} changed while it was being read")


def _require_filled(path: Path) -> None:
    """Parallel downloads and some writers give a file its full size first, so that a half-written
    one is valid, and ends in zeros."""
    file = open_weights(path)
    for name, header in reversed(file.headers.items()):
        if not hasattr(torch, header.dtype):  # No model reads such a tensor.
            continue
        is_matrix = header.dtype in FLOATS and len(header.shape) > 1
        # The last row nearly always settles it, without reading the rest.
        parts = [(slice(-1, None),), ()] if is_matrix else [()]
        if any(file.read(name, part).view(-1).view(torch.uint8).any() for part in parts):
            return
        if is_matrix:
            raise ValueError(f"it seems half written, since it has only zeros from {name} on")


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if old == new:
        return
    if is_dataclass(old) and type(old) is type(new):
        for name in (each.name for each in fields(old)):
            yield from _differences(getattr(old, name), getattr(new, name), f"{path}.{name}")
    elif type(old) is type(new) is tuple and len(old) != len(new):
        yield f"{path} has {len(new)} entries, and had {len(old)}"
    elif type(old) is type(new) is tuple:
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]")
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key != "type":  # It is the old name of `rope_type`, which is always there too.
                yield from _differences(old.get(key), new.get(key), f"{path}.{key}")
    else:
        yield f"{path} is {new}, and was {old}"
