"""The one form that every quantized format is read into, without changing a weight."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple, TypeAlias

import torch
from gguf import quants
from torch import Tensor

# The kernels take this many inputs with one scale, at the least.
MIN_GROUP = 16


class Code(IntEnum):
    """What a weight is stored as."""

    UINT2 = auto()
    UINT3 = auto()
    UINT4 = auto()
    UINT5 = auto()
    UINT6 = auto()  # Its zero is always 32.
    UINT8 = auto()
    E4M3 = auto()  # FP8.
    # The others are indices of a table.
    E2M1 = auto()  # FP4.
    SIGN = auto()
    IQ1 = auto()
    IQ2 = auto()
    IQ3_XXS = auto()
    IQ3_S = auto()
    IQ4 = auto()

    @property
    def table(self) -> tuple[float, ...]:
        """Each value is an int8 over a power of two. It is empty if the code has no table."""
        return _TABLES.get(self, ())

    @cached_property
    def bits(self) -> int:
        if self.table:
            return (len(self.table) - 1).bit_length()
        return 8 if self is Code.E4M3 else int(self.name.removeprefix("UINT"))

    @cached_property
    def divisor(self) -> int:
        """The least number that makes the table's values integers."""
        return max((each.as_integer_ratio()[1] for each in self.table), default=1)


def _with_sign_bit(sizes: Iterable[float], divisor: int = 1) -> tuple[float, ...]:
    positive = [each / divisor for each in sizes]
    return *positive, *(-each for each in positive)


_TABLES = {
    Code.E2M1: _with_sign_bit((0, 0.5, 1, 1.5, 2, 3, 4, 6)),
    Code.SIGN: (-1.0, 1.0),
    Code.IQ1: _with_sign_bit([*(x + float(quants.IQ1_M.delta) for x in quants.IQ1_M.grid_map), 0]),
    # The divisors leave these types' sub-scales as integers.
    Code.IQ2: _with_sign_bit([*quants.IQ2_S.grid_map, 0], 8),
    Code.IQ3_XXS: _with_sign_bit(quants.IQ3_XXS.grid_map, 4),
    Code.IQ3_S: _with_sign_bit(quants.IQ3_S.grid_map),
    Code.IQ4: tuple(map(float, quants.IQ4_NL.kvalues)),
}


class Factor(NamedTuple):
    """A number for each output and each group of inputs. The last group may be short."""

    # [outputs, groups]: int8, float8_e4m3fn, float8_e8m0fnu, float16, bfloat16 or float32.
    values: Tensor
    group: int  # A multiple of MIN_GROUP, or at least all the inputs.

    def expanded(self, inputs: int) -> Tensor:
        return self.values.float()[:, torch.arange(inputs, device=self.values.device) // self.group]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix whose weights are `scale * (code - zero) + offset`, or `scale * table[code]`.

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
    # Whether the offset is minus the only scale, times an int8 that moves each group's zero.
    has_zero_points: bool = False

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
        """Counts the bytes that the weight takes once it is packed."""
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
        if self.code.table:
            return torch.tensor(self.code.table, device=self.codes.device)[self.codes.int()]
        return self.codes.float() - self.zero

    def _product(self, factors: tuple[Factor, ...]) -> Tensor:
        first, *rest = (each.expanded(self.codes.shape[1]) for each in factors)
        return first * rest[0] if rest else first


# A linear layer's weights, [outputs, inputs]. Both kinds have `len`, `[outputs]`, `nbytes` and
# `float()`.
Weight: TypeAlias = Tensor | QuantizedWeight
