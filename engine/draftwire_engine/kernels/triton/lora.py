"""LoRA in two launches: `_shrink` multiplies by A, and `_expand` by B.

A program takes a tile of rows and one slot, and masks the rows of other slots. The tiles and the
splits are the same for any batch, so a row's bits depend only on its own adapter. TF32 holds both
f16 and bf16 exactly, which lets the adapters stay in f16 beside either type of activation.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.kernels.lora import Lora
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.rowwise import narrow

_TILE = {"ROWS": 16, "RANKS": 16, "SPLITS": 8}
_DEPTH = _COLUMNS = 128
_SIZES = ["rows", "parts", "max_rank", "slot_stride"]


@triton.jit
def _tile_rows(slots_ptr, rows, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, tl.load(slots_ptr + row, row < rows, other=-1)


@triton.jit(do_not_specialize=_SIZES)
def _shrink(
    partials_ptr,
    x_ptr,
    a_ptr,
    ranks_ptr,
    slots_ptr,
    rows,
    parts,
    max_rank,
    slot_stride,
    inputs,
    span,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    slot, part, split = tl.program_id(1), tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    row, row_slot = _tile_rows(slots_ptr, rows, ROWS)
    is_own = (row_slot == slot)[:, None]
    # A slot that has no rows in the tile counts as having rank zero.
    rank = tl.load(ranks_ptr + slot * parts + part).to(tl.int32) * tl.max(is_own.to(tl.int32))
    a_ptr += slot.to(tl.int64) * slot_stride + part * inputs * max_rank
    partials_at = partials_ptr + ((row[:, None] * parts + part) * SPLITS + split) * max_rank
    for first in range(0, rank, RANKS):
        column = first + tl.arange(0, RANKS)[None, :]
        sums = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(0, span, DEPTH):
            depth = split * span + start + tl.arange(0, DEPTH)
            inside = depth < inputs
            x_at = x_ptr + row[:, None] * inputs + depth[None, :]
            x = tl.load(x_at, is_own & inside[None, :], other=0.0)
            a_at = a_ptr + depth[:, None] * rank + column
            a = tl.load(a_at, inside[:, None] & (column < rank), other=0.0)
            sums = tl.dot(x.to(tl.float32), a.to(tl.float32), sums, input_precision="tf32")
        tl.store(partials_at + column, sums, is_own & (column < rank))


@triton.jit(do_not_specialize=_SIZES)
def _expand(
    out_ptr,
    base_ptr,
    partials_ptr,
    b_ptr,
    ranks_ptr,
    scales_ptr,
    bounds_ptr,
    slots_ptr,
    rows,
    parts,
    max_rank,
    slot_stride,
    outputs,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A row of the base counts as slot -1, whose rank is zero, so it is only copied."""
    slot, part = tl.program_id(2) // parts - 1, tl.program_id(2) % parts
    row, row_slot = _tile_rows(slots_ptr, rows, ROWS)
    is_own = ((row_slot == slot) & (row < rows))[:, None]
    first_column = tl.load(bounds_ptr + part)
    columns = tl.load(bounds_ptr + part + 1) - first_column
    if (tl.max(is_own.to(tl.int32)) == 0) | (tl.program_id(1) * COLUMNS >= columns):
        return
    rank = tl.load(ranks_ptr + slot * parts + part, slot >= 0, other=0).to(tl.int32)
    scale = tl.load(scales_ptr + slot * parts + part, slot >= 0, other=0.0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    b_at = b_ptr + slot.to(tl.int64) * slot_stride + first_column * max_rank + column
    partials_at = partials_ptr + (row[:, None] * parts + part) * SPLITS * max_rank
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rank, RANKS):
        depth = first + tl.arange(0, RANKS)
        shrunk = tl.zeros((ROWS, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            at = partials_at + split * max_rank + depth[None, :]
            shrunk += tl.load(at, is_own & (depth[None, :] < rank), other=0.0)
        inside = (depth[:, None] < rank) & (column < columns)
        b = tl.load(b_at + depth[:, None] * columns, inside, other=0.0)
        sums = tl.dot(shrunk * scale, b.to(tl.float32), sums, input_precision="tf32")
    place, inside = row[:, None] * outputs + first_column + column, is_own & (column < columns)
    base = tl.load(base_ptr + place, inside, other=0.0)
    tl.store(out_ptr + place, narrow(tl.where(rank > 0, base + sums, base), out_ptr), inside)


@triton.jit(do_not_specialize=["a_stride", "b_stride"])
def _expand_rows(
    out_ptr,
    token_ids_ptr,
    slots_ptr,
    a_ptr,
    b_ptr,
    ranks_ptr,
    scales_ptr,
    a_stride,
    b_stride,
    width,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + row)
    rank = tl.load(ranks_ptr + slot, slot >= 0, other=0).to(tl.int32)
    if rank == 0:
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    a_at = a_ptr + slot * a_stride + tl.load(token_ids_ptr + row) * rank
    b_at, scale = b_ptr + slot * b_stride + column, tl.load(scales_ptr + slot)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for depth in range(rank):
        b = tl.load(b_at + depth * width, column < width, other=0.0)
        sums += tl.load(a_at + depth).to(tl.float32) * scale * b.to(tl.float32)
    out_at = out_ptr + row * width + column
    tl.store(out_at, tl.load(out_at, column < width) + sums, column < width)


def add_lora_rows(out: Tensor, token_ids: Tensor, lora: Lora, slots: Tensor) -> None:
    rows, width = out.shape
    launch.launch(
        _expand_rows,
        (rows, triton.cdiv(width, _COLUMNS)),
        *(out, token_ids, slots, lora.a, lora.b, lora.ranks, lora.scales),
        *(lora.a.stride(0), lora.b.stride(0), width),
        COLUMNS=_COLUMNS,
    )


def add_lora(base: Tensor, x: Tensor, lora: Lora, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the sum in `dtype`. `base` is f32, and may be overwritten."""
    (rows, outputs), (count, parts, max_rank, a_stride, b_stride) = base.shape, lora.sizes
    out = base if dtype == base.dtype else torch.empty_like(base, dtype=dtype)
    splits, tiles = _TILE["SPLITS"], triton.cdiv(rows, _TILE["ROWS"])
    partials = base.new_empty((rows, parts, splits, max_rank))
    span = triton.cdiv(lora.inputs, splits * _DEPTH) * _DEPTH
    launch.launch(
        _shrink,
        (tiles, count, parts * splits),
        *(partials, x, lora.a, lora.ranks, slots),
        *(rows, parts, max_rank, a_stride, lora.inputs, span),
        **_TILE,
        DEPTH=_DEPTH,
    )
    widest = max(end - first for first, end in pairwise(lora.columns))
    launch.launch(
        _expand,
        (tiles, triton.cdiv(widest, _COLUMNS), (count + 1) * parts),
        *(out, base, partials, lora.b, lora.ranks, lora.scales, lora.bounds, slots),
        *(rows, parts, max_rank, b_stride, outputs),
        **_TILE,
        COLUMNS=_COLUMNS,
    )
    return out
