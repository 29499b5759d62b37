"""Decides whether a checkpoint may take the place of the one that serves."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.files import read_index
from draftwire_engine.checkpoint.unfinished import Stamp
from draftwire_engine.config import ModelConfig
from draftwire_engine.footprint import Footprint
from draftwire_engine.memory import usable_memory
from draftwire_engine.options import EngineOptions

# A copy writes a config and an index within this long of each other, unless shards lie between.
_COPY_NS = 2 * 10**9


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


def require_one_save(files: Mapping[Path, Stamp], served: Mapping[Path, Stamp]) -> None:
    """Refuses a folder in which a trainer has overwritten some shards, and not yet the others."""
    for path in (each for each in files if each.name.endswith(".index.json")):
        shards = {path.with_name(name) for name in read_index(path).values()} & files.keys()
        old = {each for each in shards if files[each] == served.get(each)}
        old = old or _before_unfinished_save(shards, path, files)
        if old and old != shards:
            raise StartupError(
                f"its shards seem to be of two saves, since {min(shards - old).name} was rewritten "
                f"and {min(old).name} was not; if that is meant, touch every shard"
            )


def _before_unfinished_save(
    shards: set[Path], index: Path, files: Mapping[Path, Stamp]
) -> set[Path]:
    """transformers writes the config, the shards and then the index, so a save that is under way
    has shards that are newer than the config, and others that are older than the former index."""
    ended, config = files[index].written_ns, files.get(index.with_name("config.json"))
    if not config or config.written_ns < ended + _COPY_NS:
        return set()
    old = {each for each in shards if files[each].written_ns < config.written_ns}
    return old if all(files[each].written_ns <= ended for each in old) else set()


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
