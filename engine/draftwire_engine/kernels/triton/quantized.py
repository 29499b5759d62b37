"""Reads packed weights: the matmul's inner loop for them, and the embedding lookup.

No weight is rounded. Every code is exact in 16 bits, so the codes themselves go into the dot, and a
group's f32 sum is then multiplied by its scale. Its offset multiplies the sum of its inputs.
Zero points, NVFP4's FP8 scales and Q4_K's minimums go into the dots, since that too is exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.kernels.triton import launch, packing, unpacking
from draftwire_engine.kernels.triton.grouping import Groups
from draftwire_engine.kernels.triton.packing import PackedWeight

_BLOCK = tl.constexpr(packing.BLOCK)
# FP4 codes that an FP8 has scaled are held this many times too small, so that the scale fits.
_SCALED_UNIT = tl.constexpr(128)
_REORDER_BLOCK = 1024


@triton.jit
def _inner_factor(weights, place, AT: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """Returns the zero point's addend or the FP8 scale's gain, for `unpacking.values`."""
    _, scales, offsets = weights
    if FORMAT.has_zero_points:
        zero = _factor(offsets[0], place, AT, FORMAT, 1) + FORMAT.zero
        inner = (zero * (-1 / unpacking.unit(FORMAT, DTYPE))).to(DTYPE)
    else:
        word = _factor_word(scales[0], place, AT, FORMAT, 0).to(tl.uint32)
        inner = unpacking.fp8_in_word(word, AT // FORMAT.scales[0].group % 4, DTYPE)
        inner *= 2.0 ** (DTYPE.exponent_bias - 1) / _SCALED_UNIT
    return inner


@triton.jit
def _minimums(words_ptr, place, AT: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """Returns the offset's first factor in the codes' type and unit."""
    word = _factor_word(words_ptr, place, AT, FORMAT, len(FORMAT.scales)).to(tl.uint32)
    return unpacking.int8_in_word(word, AT // FORMAT.offsets[0].group % 4, DTYPE)


@triton.jit
def _joined_values(
    block_at,
    step,
    weights,
    place,
    AT: tl.constexpr,
    COUNT: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """Joins the pieces of `COUNT` inputs from `AT` on. No value changes threads, so this is
    free."""
    if FORMAT.piece == COUNT:
        inner = None
        if FORMAT.has_zero_points or FORMAT.scales_codes:
            inner = _inner_factor(weights, place, AT, FORMAT, DTYPE)
        values = unpacking.values(block_at, step, inner, AT // COUNT, FORMAT, DTYPE)
    else:
        HALF: tl.constexpr = COUNT // 2
        left = _joined_values(block_at, step, weights, place, AT, HALF, FORMAT, DTYPE)
        right = _joined_values(block_at, step, weights, place, AT + HALF, HALF, FORMAT, DTYPE)
        values = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], COUNT)
    return values


@triton.jit
def _spread_like(values, numbers):
    """Broadcasts by way of the values, so that Triton lays both out alike. LLVM folds that away.

    Before Hopper it does not pipeline a load of `x` that feeds dots of two layouts.
    """
    zeros = values.to(tl.uint16, bitcast=True).to(tl.uint32) >> 16
    bits = zeros.to(tl.uint16) | tl.cast(numbers, values.dtype).to(tl.uint16, bitcast=True)
    return bits.to(values.dtype, bitcast=True)


@triton.jit
def _factor_word(words_ptr, place, AT: tl.constexpr, FORMAT: tl.constexpr, INDEX: tl.constexpr):
    """Loads the word that has the factor's value for the input `AT` of a block."""
    FACTOR: tl.constexpr = FORMAT.factors[INDEX]
    expert, column, start, outputs, padded = place
    SPAN: tl.constexpr = FACTOR.group * FACTOR.per_word
    words_at = words_ptr + expert * tl.cdiv(padded, SPAN) * outputs + column
    # Groups in one word get the same expression, so the compiler loads it once.
    return tl.load(words_at + (start + (AT - AT % FACTOR.word_span)) // SPAN * outputs)


@triton.jit
def _factor(words_ptr, place, AT: tl.constexpr, FORMAT: tl.constexpr, INDEX: tl.constexpr):
    """Returns the factor's value for the input `AT` of a block."""
    FACTOR: tl.constexpr = FORMAT.factors[INDEX]
    if FACTOR.has_fixed_places:
        shift = AT // FACTOR.group % FACTOR.per_word * FACTOR.bits
    else:
        # Inputs in one group get the same expression, so the compiler converts its value once.
        group = (place[2] + (AT - AT % FACTOR.group_span)) // FACTOR.group
        shift = (group % FACTOR.per_word * FACTOR.bits).to(tl.int32)
    bits = _factor_word(words_ptr, place, AT, FORMAT, INDEX) >> shift
    if FACTOR.dtype == "int8":
        value = bits.to(tl.int8).to(tl.float32)
    elif FACTOR.dtype == "float8_e4m3fn":
        value = unpacking.fp8_as_f32(bits)
    elif FACTOR.dtype == "float8_e8m0fnu":  # Its zero is 2**-127, a subnormal.
        value = tl.maximum((bits & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif FACTOR.dtype == "float16":
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:  # bf16 is the top half of an f32.
        value = (bits << 32 - FACTOR.bits).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _product(pointers, place, AT: tl.constexpr, FORMAT: tl.constexpr, FIRST: tl.constexpr):
    """Multiplies the format's factors from `FIRST` on. Triton 3.6 cannot pass a tuple of them."""
    value = _factor(pointers[0], place, AT, FORMAT, FIRST)
    if len(pointers) > 1:
        value *= _factor(pointers[1], place, AT, FORMAT, FIRST + 1)
    return value


@triton.jit
def split_sums(
    x_at,
    has_row,
    weights,
    column,
    expert,
    first,
    span,
    outputs,
    inputs,
    FORMAT: tl.constexpr,
    EVEN: tl.constexpr,
    STAGES: tl.constexpr,
):
    """[rows, columns]. Every column must exist.

    It multiplies the transposes, since Hopper takes only a dot's left operand from registers.
    """
    codes_ptr, scales, offsets = weights
    GROUP: tl.constexpr = FORMAT.group
    ITEMS: tl.constexpr = FORMAT.piece_items
    HAS_OFFSETS: tl.constexpr = len(offsets) > 0 and not FORMAT.has_zero_points
    DTYPE: tl.constexpr = x_at.dtype.element_ty
    UNIT: tl.constexpr = _SCALED_UNIT if FORMAT.scales_codes else unpacking.unit(FORMAT, DTYPE)
    SHAPE: tl.constexpr = column.shape[0], x_at.shape[1]
    # Deep dots take the fewest instructions, but with many rows they would spill.
    DEPTH: tl.constexpr = GROUP if SHAPE[1] < 64 else max(FORMAT.piece, min(GROUP, 64))
    depth, padded = tl.arange(0, DEPTH), tl.cdiv(inputs, _BLOCK) * _BLOCK
    codes_at = codes_ptr + column * ITEMS + tl.arange(0, ITEMS)[None, :]
    sums = tl.zeros(SHAPE, tl.float32)
    end = tl.minimum(first + span, padded) // _BLOCK
    # With `num_stages`, the factors' loads are pipelined too, though they feed no dot.
    for block in tl.range(first // _BLOCK, end, num_stages=STAGES):
        start = block * _BLOCK
        block_at = codes_at + (expert * (padded // _BLOCK) + block) * FORMAT.block_items * outputs
        place = expert, column, tl.cast(start, tl.uint32), outputs, padded
        x_sums = tl.zeros(SHAPE, tl.float32)
        for group in tl.static_range(0, _BLOCK, GROUP):
            products = tl.zeros(SHAPE, tl.float32)
            for at in tl.static_range(group, group + GROUP, DEPTH):
                position = start + at + depth[:, None]
                x = tl.load(
                    x_at + position, has_row if EVEN else has_row & (position < inputs), 0.0
                )
                values = _joined_values(
                    block_at, outputs * ITEMS, weights, place, at, DEPTH, FORMAT, DTYPE
                )
                products = tl.dot(values, x, products)
                # A dot sums the inputs, since `tl.sum`'s order depends on the tile.
                if FORMAT.multiplies_offsets:
                    minimums = _minimums(offsets[0], place, group, FORMAT, DTYPE)
                    x_sums = tl.dot(_spread_like(values, minimums), x, x_sums)
                elif HAS_OFFSETS:
                    x_sums = tl.dot(_spread_like(values, 1 / UNIT), x, x_sums)
            if FORMAT.scales_codes:
                scale = _factor(scales[1], place, group, FORMAT, 1)
            else:
                scale = _product(scales, place, group, FORMAT, 0)
            sums = tl.fma(products, tl.broadcast_to(scale, SHAPE), sums)
            if HAS_OFFSETS and not FORMAT.multiplies_offsets:
                offset = _product(offsets, place, group, FORMAT, len(scales))
                sums = tl.fma(x_sums, tl.broadcast_to(offset, SHAPE), sums)
                x_sums = tl.zeros(SHAPE, tl.float32)
        if FORMAT.multiplies_offsets:
            offset = _factor(offsets[1], place, 0, FORMAT, len(scales) + 1)
            sums = tl.fma(x_sums, tl.broadcast_to(offset, SHAPE), sums)
    return tl.trans(sums * UNIT)


@triton.jit
def _embed(out_ptr, ids_ptr, weights, order_ptr, outputs, inputs, width, FORMAT: tl.constexpr):
    codes_ptr, scales, offsets = weights
    PIECE: tl.constexpr = FORMAT.piece
    ITEMS: tl.constexpr = FORMAT.piece_items
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * _BLOCK
    token, depth = tl.load(ids_ptr + row), tl.arange(0, PIECE)
    block_at = codes_ptr + start // _BLOCK * FORMAT.block_items * outputs
    block_at += token * ITEMS + tl.arange(0, ITEMS)
    place = 0, token, start, outputs, inputs
    for at in tl.static_range(0, _BLOCK, PIECE):
        values = unpacking.values(block_at, outputs * ITEMS, None, at // PIECE, FORMAT, tl.float16)
        weight = values.to(tl.float32) * unpacking.unit(FORMAT, tl.float16)
        if FORMAT.has_zero_points:
            weight -= _factor(offsets[0], place, at, FORMAT, 1)
        weight *= _product(scales, place, at, FORMAT, 0)
        if len(offsets) > 0 and not FORMAT.has_zero_points:
            weight += _product(offsets, place, at, FORMAT, len(scales))
        goal = start + at + depth
        if order_ptr is not None:
            goal = tl.load(order_ptr + goal, goal < inputs, -1)
        tl.store(out_ptr + row * width + goal, weight, (goal >= 0) & (goal < width))


def embed(table: PackedWeight, token_ids: Tensor) -> Tensor:
    out = token_ids.new_empty((len(token_ids), table.width), dtype=torch.float32)
    grid = (len(token_ids), triton.cdiv(table.shape[1], packing.BLOCK))
    weights = table.codes, table.scales, table.offsets
    arguments = out, token_ids.contiguous(), weights, table.order, *table.shape, table.width
    launch.launch(_embed, grid, *arguments, FORMAT=table.format, num_warps=1)
    return out


@triton.jit(do_not_specialize=["first", "count", "fan_out"])
def _reorder(
    out_ptr, x_ptr, order_ptr, ids_ptr, first, count, fan_out, width, inputs, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    expert = row % count if ids_ptr is None else tl.load(ids_ptr + row) - first
    # Any order will do for another rank's expert.
    order_ptr += tl.minimum(tl.maximum(expert, 0), count - 1) * inputs
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(order_ptr + column, column < inputs, -1)
    x = tl.load(x_ptr + row // fan_out * width + source, source >= 0, 0.0)
    tl.store(out_ptr + row * inputs + column, x, column < inputs)


def reorder(x: Tensor, order: Tensor, groups: Groups | None) -> Tensor:
    """Gathers the inputs ahead of the matmul, whose loads would otherwise not be vectorized.

    Each expert has its own order, so the result then has a row for each pair.
    """
    groups = groups or Groups(len(x), top_k=1, first=0, experts=1)
    rows, inputs = groups.rows * groups.top_k, order.shape[-1]
    out = x.new_empty((rows, inputs))
    sizes = groups.first, groups.experts, rows // len(x), x.shape[1], inputs
    grid = (rows, triton.cdiv(inputs, _REORDER_BLOCK))
    launch.launch(_reorder, grid, out, x, order, groups.expert_ids, *sizes, BLOCK=_REORDER_BLOCK)
    return out
