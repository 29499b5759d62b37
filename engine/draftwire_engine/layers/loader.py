"""Hands a model its weights, in the form that the kernels take."""

import copy
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from draftwire_engine.checkpoint.interface import Weights
from draftwire_engine.kernels.interface import Matrix, Ops
from draftwire_engine.layers.rotary import rotary_table
from draftwire_engine.parallel.ranks import ALONE, Ranks
from draftwire_engine.parallel.shards import Extent, length
from draftwire_engine.quantization.online import quantize_to_int4, quantize_to_int8
from draftwire_engine.quantization.scheme import EMBEDDING, OUTPUT, ROUTER
from draftwire_engine.quantization.weight import QuantizedWeight, Weight

WeightsOf = Callable[[int], Sequence[Weight]]


class PassState:
    """A part of a model whose tensors belong to the current pass, and so are not weights."""


@dataclass
class RowSlots(PassState):
    """Tells a model's linear layers each row's LoRA slot. The model sets it before each pass."""

    current: Tensor | None = None


class Loader:
    def __init__(
        self,
        weights: Weights,
        ops: Ops,
        dtype: torch.dtype,
        positions: int,
        ranks: Ranks = ALONE,
        online_quantization: str | None = None,
    ) -> None:
        """`online_quantization` is "int8" or "int4". It skips quantized matrices."""
        self.weights, self.ops, self.ranks = weights, ops, ranks
        self._dtype, self._positions = dtype, positions
        self._online_quantization = online_quantization
        self._tables: dict[str, Tensor] = {}
        self.row_slots = RowSlots()
        self.adaptable: list[Any] = []  # Each `Linear` that may take adapters adds itself.

    def reading_from(self, weights: Weights) -> Self:
        other = copy.copy(self)
        other.weights = weights
        return other

    def stores(self, name: str) -> bool:
        """Tells whether a tensor is stored. While weights are only counted, none is."""
        return self.weights.has(name)

    def weight(self, name: str, *shape: Extent, transposed: bool = False) -> Weight:
        module = name.removesuffix(".weight")
        if re.match(ROUTER, module):  # It is small, and an error in it changes a token's experts.
            return self._read(name, shape, torch.float32, transposed)
        weight = self._read(name, shape, self._dtype, transposed)
        if not self._online_quantization or isinstance(weight, QuantizedWeight):
            return weight
        if not weight.is_meta:
            weight = weight.to(self.ops.device)
        if self._online_quantization == "int8" or re.match(f"{EMBEDDING}|{OUTPUT}", module):
            return quantize_to_int8(weight)
        return quantize_to_int4(weight)

    def _read(
        self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype, transposed: bool
    ) -> Weight:
        return self.weights.weight(name, shape, dtype, transposed=transposed)

    def pack(self, weights: Sequence[Weight]) -> Matrix:
        return self.ops.pack(weights)

    def pack_experts(
        self, count: int, weights_of: WeightsOf, active: float | None = None
    ) -> Matrix:
        """A token reads `active` of the experts on average. The default is all."""
        return self.ops.pack_experts(count, weights_of)

    def floats(self, name: str, *shape: Extent, unrounded: bool = False) -> Tensor:
        """Reads a tensor as f32, after rounding it to the model's dtype unless `unrounded`."""
        tensor = self.weights.tensor(name, shape, torch.float32 if unrounded else self._dtype)
        return tensor.to(self.ops.device, torch.float32, copy=True)

    def integers(self, name: str, *shape: int) -> Tensor:
        return self.weights.tensor(name, shape, torch.int64).to(self.ops.device, copy=True)

    def factor(self, value: float) -> Tensor | None:
        """Makes a constant for `Ops.multiply`, or None if it would change nothing."""
        return None if value == 1 else torch.full((1,), float(value), device=self.ops.device)

    def rotary(self, rope: dict[str, Any], head_dim: int) -> Tensor:
        if (key := f"{rope} {head_dim}") not in self._tables:
            self._tables[key] = rotary_table(rope, head_dim, self._positions).to(self.ops.device)
        return self._tables[key]


@dataclass
class WeightSizes:
    """The size of one rank's weights, once packed."""

    parameters: int = 0
    nbytes: int = 0
    idle_bytes: float = 0  # These hold the experts that a token is not routed to.
    embeddings: dict[str, int] = field(default_factory=dict)  # It maps each embedding to its bytes.

    def pass_bytes(self, tied_embeddings: bool) -> int:
        """Counts the bytes that a pass of one token reads, which leaves out lookup tables."""
        looked_up = sum(
            size
            for module, size in self.embeddings.items()
            if not (tied_embeddings and module.endswith("embed_tokens"))
        )
        return round(self.nbytes - self.idle_bytes - looked_up)


class WeightCounter(Loader):
    """Counts a model's weights without loading them, to learn whether it would fit."""

    def __init__(
        self,
        weights: Weights,
        ops: Ops,
        ranks: Ranks = ALONE,
        dtype: torch.dtype = torch.float32,
        online_quantization: str | None = None,
    ) -> None:
        super().__init__(weights, ops, dtype, 1, ranks, online_quantization)
        self.sizes = WeightSizes()

    @property
    def bytes_per_position(self) -> int:
        return sum(table.nbytes for table in self._tables.values())

    def stores(self, name: str) -> bool:
        return False  # Asking would download weights that may not fit.

    def weight(self, name: str, *shape: Extent, transposed: bool = False) -> Weight:
        weight = super().weight(name, *shape)
        if re.match(EMBEDDING, module := name.removesuffix(".weight")):
            self.sizes.embeddings[module] = weight.nbytes
        return weight

    def _read(
        self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype, transposed: bool
    ) -> Weight:
        return self.weights.placeholder(name, shape, dtype)

    def pack(self, weights: Sequence[Weight]) -> Matrix:
        self._count(weights, 1)

    def pack_experts(
        self, count: int, weights_of: WeightsOf, active: float | None = None
    ) -> Matrix:
        self._count(first := weights_of(0), count)
        self.sizes.idle_bytes += (count - (active or count)) * sum(each.nbytes for each in first)

    def _count(self, weights: Sequence[Weight], copies: int) -> None:
        for each in weights:
            values = each.codes if isinstance(each, QuantizedWeight) else each
            self.sizes.parameters += copies * values.numel()
            self.sizes.nbytes += copies * each.nbytes

    def floats(self, name: str, *shape: Extent, unrounded: bool = False) -> Tensor:
        lengths = [length(each) for each in shape]
        self.sizes.parameters += math.prod(lengths)
        self.sizes.nbytes += math.prod(lengths) * torch.float32.itemsize
        return torch.zeros(lengths)

    def integers(self, name: str, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)
