"""The layout of a linear layer's LoRA slots, which every backend reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# The C kernels read whole panels, and so up to this many values past the end of a matrix.
_PADDING = 32


@dataclass(frozen=True, eq=False)
class Lora:
    """A fused layer has a part for each module. A part's columns gain `scale * (x @ A @ B)`.

    A is [inputs, rank] and B is [rank, columns]. Both are dense at the adapter's own rank, so a
    higher `max_rank` costs no time and changes no bit.
    """

    max_rank: int
    inputs: int
    columns: tuple[int, ...]  # Part i makes the columns from entry i to entry i + 1.
    bounds: Tensor  # It holds `columns` on the device.
    a: Tensor  # [slots, values], f16. Part i starts at i * inputs * max_rank.
    b: Tensor  # [slots, values], f16. Part i starts at columns[i] * max_rank.
    ranks: Tensor  # [slots, parts], int64. It is zero where an adapter leaves a module alone.
    scales: Tensor  # [slots, parts], f32

    @staticmethod
    def empty(
        slots: int,
        max_rank: int,
        inputs: int,
        columns: tuple[int, ...],
        zeros: Callable[[Sequence[int], torch.dtype], Tensor],
    ) -> "Lora":
        parts = len(columns) - 1
        return Lora(
            max_rank,
            inputs,
            columns,
            zeros([parts + 1], torch.int64).copy_(torch.tensor(columns)),
            zeros([slots, parts * inputs * max_rank + _PADDING], torch.float16),
            zeros([slots, columns[-1] * max_rank + _PADDING], torch.float16),
            zeros([slots, parts], torch.int64),
            zeros([slots, parts], torch.float32),
        )

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.bounds, self.a, self.b, self.ranks, self.scales

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Returns the slots, the parts, `max_rank`, and the strides of `a` and `b`."""
        return *self.ranks.shape, self.max_rank, self.a.stride(0), self.b.stride(0)

    @cached_property
    def struct(self) -> tuple[int, ...]:
        """Returns `struct lora` of csrc/kernels.h."""
        return *self.sizes, *(each.data_ptr() for each in self.tensors)

    def matrices(self, slot: int, part: int, rank: int) -> tuple[Tensor, Tensor]:
        """Returns views of A and B."""
        first, end = self.columns[part : part + 2]
        a = self.a[slot, part * self.inputs * self.max_rank :][: self.inputs * rank]
        b = self.b[slot, first * self.max_rank :][: rank * (end - first)]
        return a.view(self.inputs, rank), b.view(rank, end - first)

    def set(self, slot: int, part: int, a: Tensor, b: Tensor, scale: float) -> None:
        assert len(b) <= self.max_rank
        for goal, source in zip(self.matrices(slot, part, len(b)), (a, b), strict=True):
            goal.copy_(source)
        self.ranks[slot, part], self.scales[slot, part] = len(b), scale
