"""Lays weights out as the C kernels read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire_engine.kernels.cpu import _native
from draftwire_engine.kernels.cpu.arena import Arena
from draftwire_engine.kernels.interface import Exchangeable
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight, Weight

# csrc/kernels.h numbers these in this order, after the integer codes, whose ids are their bits.
_FLOATS = (torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32)
_DTYPE_IDS = {dtype: id for id, dtype in enumerate((*_FLOATS, torch.int8, torch.float8_e8m0fnu), 9)}
# A group of this size covers any depth.
_WHOLE_DEPTH = 1 << 40


class Part(NamedTuple):
    """`struct matrix` of csrc/kernels.h: columns of one format, in consecutive panels."""

    panels: int
    columns: int
    order: int
    format: tuple[int, ...]  # The rest of the struct, from the depth on.


def struct_array(parts: Sequence[Part]) -> Tensor:
    return torch.tensor([(*part[:-1], *part.format) for part in parts], dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class PackedMatrix(Exchangeable):
    """A fused matrix, or one for each of `experts`. Each has the same number of parts."""

    parts: list[Part]
    structs: Tensor
    storage: list[Tensor]
    inputs: int
    experts: int = 1

    @cached_property
    def struct(self) -> tuple[int, int]:
        """`struct fused`, of the first expert."""
        return self.structs.data_ptr(), len(self.parts) // self.experts

    @cached_property
    def outputs(self) -> int:
        return sum(part.columns for part in self.parts) // self.experts

    @cached_property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.storage)


class Packer:
    def __init__(self, isa: int, panel_columns: int, arena: Arena) -> None:
        self._isa, self._panel_columns, self._arena = isa, panel_columns, arena

    def pack(self, count: int, weights_of: Callable[[int], Sequence[Weight]]) -> PackedMatrix:
        parts: list[Part] = []
        storage: list[Tensor] = []
        for expert in range(count):
            weights = weights_of(expert)
            own = [self._pack_part(weight, storage) for weight in weights]
            # Experts may differ in format, so only a lone matrix's parts are joined.
            parts += own if count > 1 else self._joined(own)
        return PackedMatrix(parts, struct_array(parts), storage, _inputs_of(weights[0]), count)

    def _pack_part(self, weight: Weight, storage: list[Tensor]) -> Part:
        layout, sources = _describe(weight)
        part = Part(0, len(weight), 0, layout)
        storage.append(panels := self._arena.take(self._bytes_of(part)))
        part = part._replace(panels=panels.data_ptr())
        if isinstance(weight, QuantizedWeight) and weight.order is not None:
            storage.append(order := weight.order.long().contiguous())
            part = part._replace(order=order.data_ptr())
        struct = struct_array([part])
        addresses = tuple(0 if each is None else each.data_ptr() for each in sources)
        _native.pack(self._isa, struct.data_ptr(), addresses)
        return part

    def _joined(self, parts: list[Part]) -> list[Part]:
        """Parts that continue one another become one, so that activations are prepared once."""
        joined = parts[:1]
        for part in parts[1:]:
            last = joined[-1]
            is_next = last.panels + self._bytes_of(last) == part.panels
            if is_next and last[2:] == part[2:] and not last.columns % self._panel_columns:
                joined[-1] = last._replace(columns=last.columns + part.columns)
            else:
                joined.append(part)
        return joined

    def _bytes_of(self, part: Part) -> int:
        struct = struct_array([part])
        panels = -(-part.columns // self._panel_columns)
        return panels * _native.panel_bytes(self._isa, struct.data_ptr())


def _inputs_of(weight: Weight) -> int:
    if not isinstance(weight, QuantizedWeight):
        return weight.shape[1]
    return weight.codes.shape[1] if weight.order is None else int((weight.order >= 0).sum())


def _describe(weight: Weight) -> tuple[tuple[int, ...], list[Tensor | None]]:
    """A part's format, and the tensors that it is packed from."""
    factors: list[Factor | None] = [None] * 4
    if isinstance(weight, QuantizedWeight):
        values, layout = weight.codes, _describe_code(weight.code, weight.zero)
        factors[: len(weight.scales)] = weight.scales
        factors[2 : 2 + len(weight.offsets)] = weight.offsets
    else:
        values, layout = weight, _describe_floats(weight.dtype)
    depth = values.shape[1]
    for each in factors:
        group = each and (each.group if each.group < depth else _WHOLE_DEPTH)
        layout += (_DTYPE_IDS[each.values.dtype], group) if each and group else (0, 0)
    sources = [values.contiguous(), *(each and each.values.contiguous() for each in factors)]
    return (depth, *layout), sources


def _describe_floats(dtype: torch.dtype) -> list[int]:
    return [_DTYPE_IDS[dtype], 0, 1, 0, False, 0, 0]


def _describe_code(code: Code, zero: int) -> list[int]:
    """The fields of `struct matrix` from `dtype` to `levels`."""
    if code is Code.E4M3:
        return _describe_floats(torch.float8_e4m3fn)
    if not code.table:
        assert code is not Code.UINT6 or zero == 32
        return [code.bits, zero, 1, max(zero, (1 << code.bits) - 1 - zero), False, 0, 0]
    values = [int(each * code.divisor) for each in code.table]
    levels = bytes(each - min(values) for each in values).ljust(16, b"\0")
    peak = max(map(abs, values))
    return [code.bits, -min(values), code.divisor, peak, True, *memoryview(levels).cast("q")]
