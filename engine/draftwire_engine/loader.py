"""Hands a model its weights, in the form that the kernels take."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from draftwire_engine.checkpoint import Weights
from draftwire_engine.kernels.interface import Matrix, Ops
from draftwire_engine.parallel.ranks import ALONE, Ranks
from draftwire_engine.parallel.shards import Extent, length
from draftwire_engine.quantization.weight import Weight
from draftwire_engine.rotary import rotary_table

WeightsOf = Callable[[int], Sequence[Weight]]


class Loader:
    def __init__(
        self, weights: Weights, ops: Ops, dtype: torch.dtype, positions: int, ranks: Ranks = ALONE
    ) -> None:
        self.weights, self.ops, self.ranks = weights, ops, ranks
        self._dtype, self._positions = dtype, positions
        self._tables: dict[str, Tensor] = {}

    def reading_from(self, weights: Weights) -> "Loader":
        return Loader(weights, self.ops, self._dtype, self._positions, self.ranks)

    def stores(self, name: str) -> bool:
        """For a choice among tensors that seldom changes the model's size."""
        return self.weights.has(name)

    def matrix(self, inputs: Extent, *parts: tuple[str, Extent]) -> Matrix:
        """Fuses the weights of modules with one input. Each part is a name and an output size."""
        return self.pack([self.weight(f"{name}.weight", width, inputs) for name, width in parts])

    def weight(self, name: str, *shape: Extent, transposed: bool = False) -> Weight:
        """For a model that must select or reorder a matrix's outputs before it is packed."""
        return self.weights.weight(name, shape, self._dtype, transposed=transposed)

    def pack(self, weights: Sequence[Weight]) -> Matrix:
        return self.ops.pack(weights)

    def pack_experts(
        self, count: int, weights_of: WeightsOf, active: float | None = None
    ) -> Matrix:
        """`active` is how many of them a token reads, on average. The default is all."""
        return self.ops.pack_experts(count, weights_of)

    def floats(self, name: str, *shape: Extent, unrounded: bool = False) -> Tensor:
        """In f32, after rounding to the model's dtype unless `unrounded`."""
        tensor = self.weights.tensor(name, shape, torch.float32 if unrounded else self._dtype)
        return tensor.to(self.ops.device, torch.float32, copy=True)

    def integers(self, name: str, *shape: int) -> Tensor:
        return self.weights.tensor(name, shape, torch.int64).to(self.ops.device, copy=True)

    def rotary(self, rope: dict[str, Any], head_dim: int) -> Tensor:
        if (key := f"{rope} {head_dim}") not in self._tables:
            self._tables[key] = rotary_table(rope, head_dim, self._positions).to(self.ops.device)
        return self._tables[key]


class WeightCounter(Loader):
    """Counts a model's weights without loading them, to learn whether it would fit."""

    def __init__(self, weights: Weights, ops: Ops, ranks: Ranks = ALONE) -> None:
        super().__init__(weights, ops, torch.float32, positions=1, ranks=ranks)
        self.count = 0

    @property
    def bytes_per_position(self) -> int:
        return sum(table.nbytes for table in self._tables.values())

    def reading_from(self, weights: Weights) -> Loader:
        return self

    def stores(self, name: str) -> bool:
        return False  # Asking would download weights that may not fit.

    def weight(self, name: str, *shape: Extent, transposed: bool = False) -> Weight:
        return torch.empty([length(each) for each in shape[-2:]], device="meta")

    def pack(self, weights: Sequence[Weight]) -> Matrix:
        self.count += sum(each.nbytes for each in weights) // torch.float32.itemsize

    def pack_experts(
        self, count: int, weights_of: WeightsOf, active: float | None = None
    ) -> Matrix:
        self.pack([*weights_of(0)] * count)

    def floats(self, name: str, *shape: Extent, unrounded: bool = False) -> Tensor:
        lengths = [length(each) for each in shape]
        self.count += math.prod(lengths)
        return torch.zeros(lengths)

    def integers(self, name: str, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)
