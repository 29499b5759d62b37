"""Loads new weights beside those that serve, and then exchanges the two in place.

A CUDA graph holds the addresses of the weights, and the KV cache takes the rest of a GPU's memory.
So the new weights wait in host memory, already packed, and are copied over the old ones.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire_engine.kernels.interface import Exchangeable, Matrix
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.layers.loader import Loader, PassState, WeightsOf
from draftwire_engine.parallel.ranks import Ranks
from draftwire_engine.parallel.shards import Extent
from draftwire_engine.quantization.weight import QuantizedWeight, Weight

_Leaf: TypeAlias = Tensor | Exchangeable
_SETTINGS = (int, float, Enum, torch.dtype)


class StagingLoader(Loader):
    """It refuses NaN anywhere, since a test prompt reaches only some embeddings and experts."""

    def pack(self, weights: Sequence[Weight]) -> Matrix:
        return _on_host(super().pack(weights))

    def pack_experts(
        self, count: int, weights_of: WeightsOf, active: float | None = None
    ) -> Matrix:
        return _on_host(super().pack_experts(count, weights_of, active))

    def floats(self, name: str, *shape: Extent, unrounded: bool = False) -> Tensor:
        _require_finite(name, tensor := super().floats(name, *shape, unrounded=unrounded))
        return tensor

    def _read(
        self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype, transposed: bool
    ) -> Weight:
        weight = super()._read(name, shape, dtype, transposed)
        if isinstance(weight, QuantizedWeight):
            for factor in (*weight.scales, *weight.offsets):
                _require_finite(name, factor.values.float())
        else:
            _require_finite(name, weight)
        return weight


class StagedWeights:
    """Pairs each tensor of a serving model with that of a second model, which never runs."""

    def __init__(self, serving: object, staged: object, shared: Sequence[object]) -> None:
        """`shared` are the objects that the models refer to and that hold no weights."""
        old, new = (dict(_walk(each, "model", {*map(id, shared)})) for each in (serving, staged))
        for path in old | new:
            was, now = (_describe(each.get(path)) for each in (old, new))
            # A setting that only the serving model has is a cached property.
            if was != now and (path in new or isinstance(old[path], _Leaf)):
                raise StartupError(f"{path.replace('._', '.')} is {now}, and was {was}")
        paths = [path for path, each in old.items() if isinstance(each, _Leaf)]
        self._held: list[_Leaf] = [old[path] for path in paths]
        self._waiting: list[_Leaf] = [new[path] for path in paths]

    def exchange(self) -> None:
        """Calling it again brings the former weights back."""
        for index, held in enumerate(self._held):
            waiting = self._waiting[index]
            if isinstance(held, Tensor) and isinstance(waiting, Tensor):
                self._waiting[index] = held.to("cpu", copy=True)
                held.copy_(waiting)
            else:
                assert isinstance(held, Exchangeable)
                held.exchange(waiting)
        # Two tensors may share memory, so an exchange is undone in the opposite order.
        self._held.reverse()
        self._waiting.reverse()


def _require_finite(name: str, tensor: Tensor) -> None:
    # A sum is far quicker, but may overflow by itself.
    if not (tensor.sum().isfinite() or tensor.isfinite().all()):
        raise StartupError(f"{name} holds NaN or infinity")


def _on_host(matrix: Matrix) -> Matrix:
    for _, leaf in _walk(matrix, "", set()):
        if isinstance(leaf, Tensor):
            leaf.data = leaf.cpu()
    return matrix


def _walk(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yields the tensors, matrices and settings that `value` refers to, each with its path.

    Layers compute tensors of their own from those that they read, so a loader cannot list them.
    """
    if isinstance(value, _SETTINGS):
        yield path, value
    elif id(value) not in seen and not isinstance(value, Lora | PassState | Ranks | type):
        if isinstance(value, _Leaf):
            seen.add(id(value))
            yield path, value
            return
        if not isinstance(value, tuple):  # Python may or may not share equal tuples.
            seen.add(id(value))
        for key, each in _members(value):
            yield from _walk(each, f"{path}.{key}", seen)


def _members(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, partial):
        yield from enumerate([value.func, *value.args, *value.keywords.values()])
    elif isinstance(value, MethodType):
        yield "self", value.__self__
    elif isinstance(value, FunctionType):
        yield from enumerate(cell.cell_contents for cell in value.__closure__ or ())
    else:
        yield from getattr(value, "__dict__", {}).items()


def _describe(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return f"{leaf.dtype} {list(leaf.shape)}"
    return "absent" if leaf is None else "a matrix" if isinstance(leaf, Exchangeable) else str(leaf)
