"""The one form that every quantized format is read into, without changing a weight."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# The kernels take this many inputs with one scale, at the least.
MIN_GROUP = 16
E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


class Code(IntEnum):
    """What a weight is stored as. The values are those of csrc/kernels.h."""

    UINT4 = 0
    UINT5 = 1
    UINT6 = 2
    UINT8 = 3
    E2M1 = 4  # FP4.
    E4M3 = 5  # FP8.

    @property
    def bits(self) -> int:
        return (4, 5, 6, 8, 4, 8)[self]


class Factor(NamedTuple):
    """A number for each output and each group of inputs. The last group may be short."""

    # [outputs, groups]: int8, float8_e4m3fn, float8_e8m0fnu, float16, bfloat16 or float32.
    values: Tensor
    group: int  # A multiple of MIN_GROUP, or at least all the inputs.

    def expanded(self, inputs: int) -> Tensor:
        return self.values.float()[:, torch.arange(inputs, device=self.values.device) // self.group]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix whose weights are `scale * (code - zero) + offset`.

    The scale and the offset are each a product of up to two factors, since formats such as Q4_K
    and NVFP4 quantize their scales too. A backend packs the codes to their bits.
    """

    code: Code
    codes: Tensor  # [outputs, inputs], uint8: one code in each byte.
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...] = ()  # Only with integer codes, as is `zero`.
    zero: int = 0
    # GPTQ's act-order: column i of `codes` multiplies input `order[i]`, or zero if that is -1.
    order: Tensor | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, outputs: slice | Tensor) -> "QuantizedWeight":
        def cut(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
            return tuple(Factor(values[outputs], group) for values, group in factors)

        return replace(
            self, codes=self.codes[outputs], scales=cut(self.scales), offsets=cut(self.offsets)
        )

    @property
    def nbytes(self) -> int:
        """Once packed."""
        factors = sum(each.values.nbytes for each in self.scales + self.offsets)
        return self.codes.numel() * self.code.bits // 8 + factors

    def float(self) -> Tensor:
        """The weights in f32, [outputs, inputs]."""
        weights = self._product(self.scales) * self._values()
        if self.offsets:
            weights += self._product(self.offsets)
        if self.order is None:
            return weights
        return weights[:, self.order.argsort()[int((self.order < 0).sum()) :]]

    def _values(self) -> Tensor:
        if self.code is Code.E4M3:
            return self.codes.view(torch.float8_e4m3fn).float()
        if self.code is Code.E2M1:
            return torch.tensor(E2M1_VALUES, device=self.codes.device)[self.codes.int()]
        return self.codes.float() - self.zero

    def _product(self, factors: tuple[Factor, ...]) -> Tensor:
        first, *rest = (each.expanded(self.codes.shape[1]) for each in factors)
        return first * rest[0] if rest else first


# A linear layer's weights, [outputs, inputs]. Both kinds have `len`, `[outputs]`, `nbytes` and
# `float()`.
Weight: TypeAlias = Tensor | QuantizedWeight
