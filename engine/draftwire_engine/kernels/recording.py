"""Notes how a model uses a backend, so that its ops can be compared with the reference ops."""

import random
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftwire_engine.kernels.interface import Layers, Matrix, Ops
from draftwire_engine.quantization.weight import Factor, Weight

# This many outputs are sampled from each half of a matrix, so that few of a tile's are missed.
_SAMPLED_OUTPUTS = 256


@dataclass(frozen=True, eq=False)
class MatrixSample:
    """A packed matrix, and some of its weights as the checkpoint had them, on the host."""

    description: str
    packed: Matrix
    outputs: Tensor  # `weights` has these outputs. Each gate's output comes with its up's.
    weights: list[Weight]


@dataclass(frozen=True, eq=False)
class ExpertsSample:
    description: str
    packed: Matrix
    count: int
    weights: dict[int, list[Weight]]  # It keeps the first and the last expert whole.


class Call(NamedTuple):
    op: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class RecordingOps:
    """Passes everything on to a backend. It samples one matrix of each shape and format."""

    def __init__(self, backend: Ops) -> None:
        self.backend = backend
        self._by_description: dict[str, Any] = {}
        # Each matrix is held, so that its id stays its own.
        self._by_id: dict[int, tuple[Matrix, Any]] = {}
        self._recorded: Container[str] = ()
        self._calls: list[Call] = []

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.backend, name)
        if name not in self._recorded:
            return found

        def record(*arguments: Any, **keywords: Any) -> Any:
            self._calls.append(Call(name, arguments, keywords))
            return found(*arguments, **keywords)

        return record

    @contextmanager
    def recording(self, ops: Container[str]) -> Iterator[list[Call]]:
        self._recorded, self._calls = ops, []
        try:
            yield self._calls
        finally:
            self._recorded, self._calls = (), []

    def run_layers(self, layers: Layers, *arguments: Any) -> list[Tensor]:
        """A backend may replay the layers' ops, which would hide them from a recording."""
        return layers(*arguments) if self._recorded else self.backend.run_layers(layers, *arguments)

    def sample_of(self, matrix: Matrix) -> Any:
        """Returns the sample that stands for a packed matrix, and anything else as it is."""
        return self._by_id.get(id(matrix), (None, matrix))[1]

    def drop_samples(self) -> None:
        self._by_description, self._by_id = {}, {}

    def pack(self, weights: Sequence[Weight]) -> Matrix:
        packed, description = self.backend.pack(weights), _describe(weights)
        if description not in self._by_description:
            outputs, first, kept = _spread(sum(map(len, weights))), 0, []
            for weight in weights:
                own = outputs[(outputs >= first) & (outputs < first + len(weight))] - first
                kept.append(_on_host(weight, own))
                first += len(weight)
            self._by_description[description] = MatrixSample(description, packed, outputs, kept)
        self._by_id[id(packed)] = packed, self._by_description[description]
        return packed

    def pack_experts(self, count: int, weights_of: Callable[[int], Sequence[Weight]]) -> Matrix:
        description, kept = "", {}

        def read(expert: int) -> Sequence[Weight]:
            nonlocal description
            weights = weights_of(expert)
            description = description or f"{count} x {_describe(weights)}"
            if expert in (0, count - 1) and description not in self._by_description:
                kept[expert] = [_on_host(each, torch.arange(len(each))) for each in weights]
            return weights

        packed = self.backend.pack_experts(count, read)
        sample = ExpertsSample(description, packed, count, kept)
        self._by_id[id(packed)] = packed, self._by_description.setdefault(description, sample)
        return packed


def describe_tensor(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _describe(weights: Sequence[Weight]) -> str:
    def describe(weight: Weight) -> str:
        if isinstance(weight, Tensor):
            return describe_tensor(weight)
        words = [f"{weight.code.name.lower()}{list(weight.codes.shape)}"]
        words += [f"scales {describe_tensor(each.values)}" for each in weight.scales]
        words += [f"offsets {describe_tensor(each.values)}" for each in weight.offsets]
        words += [f"zero {weight.zero}"] * bool(weight.zero)
        words += ["act-order"] * (weight.order is not None)
        return " ".join(words)

    return " + ".join(map(describe, weights))


def _spread(outputs: int) -> Tensor:
    """Picks the first output, the last and random others, at the same places in both halves."""
    half = outputs // 2
    if half <= _SAMPLED_OUTPUTS:
        return torch.arange(outputs)
    places = {0, half - 1, *random.Random(0).sample(range(half), _SAMPLED_OUTPUTS)}
    return torch.tensor(sorted({*places, *(half + each for each in places), outputs - 1}))


def _on_host(weight: Weight, outputs: Tensor) -> Weight:
    def cut(tensor: Tensor) -> Tensor:
        return tensor[outputs] if tensor.is_meta else tensor[outputs].cpu()

    def cut_factors(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        # They become f32, since torch cannot index every 8-bit float on every device.
        return tuple(Factor(cut(values.float()), group) for values, group in factors)

    if isinstance(weight, Tensor):
        return cut(weight)
    return replace(
        weight,
        codes=cut(weight.codes),
        scales=cut_factors(weight.scales),
        offsets=cut_factors(weight.offsets),
        order=None if weight.order is None else weight.order.cpu(),
    )
