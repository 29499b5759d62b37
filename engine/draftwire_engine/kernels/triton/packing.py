"""The layout of weights on the device. Quantized ones keep their bits and their factors' types.

A row is cut into blocks of 128 inputs, and a block into pieces, each of which lies within one group
of every factor. Each half of an int32 holds one input of each piece, in a stream of bits that goes
on in the next piece of words. So shifts and masks unpack two neighbouring codes at once, and move
nothing between threads. FP8 stays in bytes, which newer GPUs convert themselves.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from draftwire.errors import StartupError
from draftwire_engine.quantization.weight import Code, Factor, QuantizedWeight, Weight

BLOCK = 128
# A factor with one value for each output has this group, whatever the matrix's width.
_WHOLE_ROW = 1 << 24
# This many codes are packed at a time, which bounds the temporaries on the device.
_CHUNK = 1 << 24


@dataclass(frozen=True)
class FactorFormat:
    group: int
    dtype: str
    bits: int

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def group_span(self) -> int:
        """This many inputs of a block share a value."""
        return math.gcd(BLOCK, self.group)

    @property
    def word_span(self) -> int:
        """This many inputs of a block share a word."""
        return math.gcd(BLOCK, self.group * self.per_word)

    @property
    def has_fixed_places(self) -> bool:
        """Whether an input's value is at the same place in its word in every block."""
        return self.per_word == 1 or self.word_span == self.group * self.per_word


@dataclass(frozen=True)
class Format:
    """The kernels are compiled for each weight format that this describes."""

    code: Code
    zero: int
    scales: tuple[FactorFormat, ...]
    offsets: tuple[FactorFormat, ...]
    # If set, `offsets` holds only the numbers that move each group's zero. They are subtracted from
    # the codes, which saves the dot that sums a group's inputs.
    has_zero_points: bool = False

    @property
    def factors(self) -> tuple[FactorFormat, ...]:
        return self.scales + self.offsets

    @property
    def bits(self) -> int:
        return self.code.bits

    @property
    def exponent_bits(self) -> int:
        return {Code.E2M1: 2, Code.E4M3: 4}.get(self.code, 0)

    @property
    def table_words(self) -> tuple[int, ...]:
        """Packs the table's values times `divisor`, plus 128, as the bytes of four words."""
        if self.exponent_bits or not self.code.table:
            return ()
        levels = bytes(int(each * self.code.divisor) + 128 for each in self.code.table)
        return tuple(int.from_bytes(levels[i : i + 4], "little") for i in range(0, 16, 4))

    @property
    def scales_codes(self) -> bool:
        """Whether the first scale multiplies the codes before the dot, as NVFP4's does.

        An FP4 times an FP8 is exact in 16 bits, and one dot then takes many groups.
        """
        first, *others = self.scales
        is_fp8 = first.dtype == "float8_e4m3fn" and first.has_fixed_places
        return self.code is Code.E2M1 and is_fp8 and bool(others)

    @property
    def multiplies_offsets(self) -> bool:
        """Whether the offset's first factor goes into a dot, as Q4_K's minimums do.

        An int8 is exact in 16 bits, and the other factor then applies once for each block.
        """
        if len(self.offsets) < 2:
            return False
        first, second = self.offsets
        return first.dtype == "int8" and first.has_fixed_places and second.group_span == BLOCK

    @property
    def group(self) -> int:
        """This many inputs of a block share all the factors that are applied after the dot."""
        return math.gcd(BLOCK, *(each.group for each in self.factors[self.scales_codes :]))

    @property
    def piece(self) -> int:
        """A block has enough pieces that their codes fill whole halves, or bytes."""
        most = BLOCK * math.gcd(self.bits, 16) // (16 if self.is_paired else 8)
        return math.gcd(most, *(each.group for each in self.factors))

    @property
    def is_paired(self) -> bool:
        return self.code is not Code.E4M3

    @property
    def piece_items(self) -> int:
        """A piece is read from this many items of `codes`."""
        return self.piece // 2 if self.is_paired else self.piece

    @property
    def block_items(self) -> int:
        return BLOCK * self.bits // (32 if self.is_paired else 8)


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """For experts, each tensor has a leading dimension more, as does `shape`."""

    format: Format
    shape: torch.Size  # [outputs, inputs], where the inputs are `order`'s entries if it is set.
    codes: Tensor  # [pieces, outputs, piece_items], so that a tile's load is contiguous.
    # Each is int32 [words, outputs]. A word holds several groups, as smaller loads are synchronous.
    scales: tuple[Tensor, ...]
    offsets: tuple[Tensor, ...]
    order: Tensor | None
    width: int  # It counts the inputs before `order` is applied.


# A dense part is [outputs, inputs], or [experts, outputs, inputs].
Part: TypeAlias = Tensor | PackedWeight
# Fused weights that differ in format stay apart.
Packed: TypeAlias = Part | tuple[Part, ...]


def parts_of(matrix: Packed) -> tuple[Part, ...]:
    return matrix if isinstance(matrix, tuple) else (matrix,)


def tensors_of(part: Part) -> list[Tensor]:
    if isinstance(part, Tensor):
        return [part]
    return [part.codes, *part.scales, *part.offsets, *([] if part.order is None else [part.order])]


def format_of(part: Part) -> Format | None:
    return part.format if isinstance(part, PackedWeight) else None


def pack(weights: Sequence[Weight], device: torch.device, dtype: torch.dtype) -> Packed:
    parts = tuple(_pack_run(run, device, dtype) for run in _runs(weights, fuses_orders=True))
    return parts if len(parts) > 1 else parts[0]


def pack_experts(
    count: int,
    weights_of: Callable[[int], Sequence[Weight]],
    device: torch.device,
    dtype: torch.dtype,
) -> Packed:
    """Holds one expert at a time beside the result."""
    stacked: tuple[Part, ...] = ()
    for expert in range(count):
        # A gate and its up may have one order in some experts, and two in others.
        runs = _runs(weights_of(expert), fuses_orders=False)
        parts = [_pack_run(run, device, dtype) for run in runs]
        stacked = stacked or tuple(_empty_stack(count, part) for part in parts)
        if [_layout(part, 0) for part in parts] != [_layout(part, 1) for part in stacked]:
            raise StartupError(f"expert {expert} is not stored in the format of its layer's first")
        for whole, part in zip(stacked, parts, strict=True):
            for goal, source in zip(tensors_of(whole), tensors_of(part), strict=True):
                goal[expert] = source
    return stacked if len(stacked) > 1 else stacked[0]


def _layout(part: Part, first_dimension: int) -> object:
    return format_of(part), [each.shape[first_dimension:] for each in tensors_of(part)]


def _empty_stack(count: int, part: Part) -> Part:
    def empty(tensor: Tensor) -> Tensor:
        return tensor.new_empty((count, *tensor.shape))

    if isinstance(part, Tensor):
        return empty(part)
    return replace(
        part,
        shape=torch.Size((count, *part.shape)),
        codes=empty(part.codes),
        scales=tuple(map(empty, part.scales)),
        offsets=tuple(map(empty, part.offsets)),
        order=None if part.order is None else empty(part.order),
    )


def _format(weight: QuantizedWeight) -> Format:
    def formats(factors: tuple[Factor, ...]) -> tuple[FactorFormat, ...]:
        return tuple(
            FactorFormat(
                group if values.shape[1] > 1 else _WHOLE_ROW,
                str(values.dtype).removeprefix("torch."),
                8 * values.itemsize,
            )
            for values, group in factors
        )

    offsets = _kept_offsets(weight)
    has_zero_points = len(offsets) < len(weight.offsets)
    return Format(
        weight.code, weight.zero, formats(weight.scales), formats(offsets), has_zero_points
    )


def _kept_offsets(weight: QuantizedWeight) -> tuple[Factor, ...]:
    if not (weight.has_zero_points and weight.code is Code.UINT4):
        return weight.offsets
    # Unless their places are fixed, Triton moves the unpacked codes through shared memory.
    values, group = weight.offsets[1]
    fits_a_block = values.shape[1] > 1 and group in (16, 32, 64)
    return (Factor(values.half() if fits_a_block else values.float(), group),)


def _runs(weights: Sequence[Weight], *, fuses_orders: bool) -> list[list[Weight]]:
    """Groups neighbouring weights that one launch can multiply."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if not (runs and _can_fuse(runs[-1][0], weight, fuses_orders)):
            runs.append([])
        runs[-1].append(weight)
    return runs


def _can_fuse(first: Weight, second: Weight, fuses_orders: bool) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if _format(first) != _format(second):
        return False
    if first.order is None or second.order is None:
        return first.order is second.order
    return fuses_orders and torch.equal(first.order, second.order)


def _pack_run(run: list[Weight], device: torch.device, dtype: torch.dtype) -> Part:
    weights = [each for each in run if isinstance(each, QuantizedWeight)]
    if not weights:
        return torch.cat([each.to(device, dtype) for each in run if isinstance(each, Tensor)])
    form, order, inputs = _format(weights[0]), weights[0].order, weights[0].codes.shape[1]
    outputs, padded = sum(map(len, weights)), inputs + -inputs % BLOCK
    size = (padded // BLOCK * form.block_items // form.piece_items, outputs, form.piece_items)
    codes = torch.empty(size, dtype=torch.int32 if form.is_paired else torch.uint8, device=device)
    first = 0
    for weight in weights:
        for chunk in weight.codes.split(max(_CHUNK // inputs, 1)):
            whole_blocks = functional.pad(chunk.to(device), (0, padded - inputs))
            codes[:, first : first + len(chunk)] = _pack_codes(whole_blocks.contiguous(), form)
            first += len(chunk)
    if form.code is Code.E4M3 and converts_fp8(device):
        codes = codes.view(torch.float8_e4m3fn)

    def factors(of_each: list[tuple[Factor, ...]]) -> tuple[Tensor, ...]:
        return tuple(_pack_factor(same, padded, device) for same in zip(*of_each, strict=True))

    return PackedWeight(
        form,
        torch.Size((outputs, inputs)),
        codes,
        factors([each.scales for each in weights]),
        factors([_kept_offsets(each) for each in weights]),
        None if order is None else order.to(device, torch.int32),
        inputs if order is None else int((order >= 0).sum()),
    )


def _pack_codes(codes: Tensor, form: Format) -> Tensor:
    if not form.is_paired:
        return codes.view(len(codes), -1, form.piece).transpose(0, 1)
    if form.code is Code.E2M1:  # The kernels want the sign as the lowest bit.
        codes = (codes << 1 | codes >> 3) & 0xF
    # This many pieces fill whole bytes.
    count = 8 // math.gcd(form.bits, 8)
    pieces = codes.view(len(codes), -1, count, form.piece)
    stream = codes.new_zeros((*pieces.shape[:2], count * form.bits // 8, form.piece))
    for index, piece in enumerate(pieces.unbind(2)):
        byte, at = divmod(index * form.bits, 8)
        stream[:, :, byte] |= piece << at
        if at + form.bits > 8:
            stream[:, :, byte + 1] |= piece >> 8 - at
    halves = stream.view(len(codes), -1, 2, form.piece).transpose(2, 3).flatten(2)
    return halves.view(torch.int32).transpose(0, 1)


def _pack_factor(factors: Sequence[Factor], inputs: int, device: torch.device) -> Tensor:
    first, group = factors[0]
    groups = -(-inputs // group) if first.shape[1] > 1 else 1
    words = -(-groups * first.itemsize // 4)
    values = torch.cat([each.values.to(device).flatten() for each in factors])
    values = values.view(torch.uint8).view(-1, first.shape[1] * first.itemsize)
    return functional.pad(values, (0, 4 * words - values.shape[1])).view(torch.int32).T.contiguous()


def converts_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
