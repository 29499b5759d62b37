"""A batch-invariant split-K matmul.

The matrix's shape alone sets the splits. Each is accumulated from zero, and their sums are added
in order. So a tile may give each split a program, which fills the GPU when rows are few, or take
them in turn, which saves writing the partial sums when rows are many.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.config import Activation
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.rowwise import activate, narrow

# Outputs times splits: at 64 columns a program, about two programs for each of an H100's 132 SMs.
_FULL_WIDTH = 16384
_MAX_SPLITS = 8
# A shorter split would spend its time filling the load pipeline.
_MIN_SPLIT_DEPTH = 512
# Every tile's depth divides it, so all tiles cut the inputs at the same places.
_SPLIT_ALIGNMENT = 128


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parallel: bool  # Whether each split has a program of its own.


class Epilogue(NamedTuple):
    dtype: torch.dtype = torch.float32
    # If set, the matrix holds gates and then ups, and the result is half as wide.
    activation: Activation | None = None


def split_count(outputs: int, inputs: int) -> int:
    splits = 1
    while (
        splits < _MAX_SPLITS
        and outputs * splits < _FULL_WIDTH
        and inputs >= 2 * splits * _MIN_SPLIT_DEPTH
    ):
        splits *= 2
    return splits


@triton.jit
def _split_sums(
    x_at,
    weight_at,
    has_row,
    has_column,
    first,
    span,
    inputs,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
):
    depth = tl.arange(0, DEPTH)
    x_at += first + depth[None, :]
    weight_at += first + depth[:, None]
    sums = tl.zeros((x_at.shape[0], weight_at.shape[1]), tl.float32)
    for start in range(0, span, DEPTH):
        inside = depth < (DEPTH if EVEN else inputs - first - start)
        x = tl.load(x_at + start, has_row & inside[None, :], other=0.0)
        weight = tl.load(weight_at + start, has_column & inside[:, None], other=0.0)
        sums = tl.dot(x, weight, sums)
    return sums


@triton.jit
def _finish(out_ptr, sums, row, has_row, outputs, GATED: tl.constexpr, GELU: tl.constexpr):
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        result, width = activate(gate, up, GELU), outputs // 2
    else:
        result, width = sums, outputs
    column = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out_ptr + row * width + column, narrow(result, out_ptr), has_row & (column < width))


# Sizes are arguments, not constants, so that a model's matrices share their compilations.
@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out_ptr,
    x_ptr,
    weight_ptr,
    partials_ptr,
    arrivals_ptr,
    rows,
    outputs,
    inputs,
    span,
    SPLITS: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Row tiles vary fastest, so programs that share weights run together and hit in L2.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    has_row, has_column = row < rows, column < outputs
    # A gate and its up become neighbours, which one thread holds.
    source = column // 2 + column % 2 * (outputs // 2) if GATED else column
    x_at, weight_at = x_ptr + row * inputs, weight_ptr + source * inputs
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)

    if partials_ptr is None:
        for split in range(SPLITS):
            sums += _split_sums(
                x_at, weight_at, has_row, has_column, split * span, span, inputs, DEPTH, EVEN
            )
        _finish(out_ptr, sums, row, has_row, outputs, GATED, GELU)
    else:
        own = tl.program_id(2)
        partial = _split_sums(
            x_at, weight_at, has_row, has_column, own * span, span, inputs, DEPTH, EVEN
        )
        partials_at, inside = partials_ptr + row * SPLITS * outputs + column, has_row & has_column
        tl.store(partials_at + own * outputs, partial, inside)
        tl.debug_barrier()  # One thread counts the arrival, and releases all threads' stores.
        arrivals_at = arrivals_ptr + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrivals_at, 1, sem="acq_rel", scope="gpu") == SPLITS - 1:
            # Whichever program is last adds in split order. It bypasses L1, which is per SM.
            for split in tl.static_range(SPLITS):
                sums += tl.load(partials_at + split * outputs, inside, 0.0, cache_modifier=".cg")
            _finish(out_ptr, sums, row, has_row, outputs, GATED, GELU)
            tl.store(arrivals_at, 0)


def new_arrivals(device: torch.device, count: int = 4096) -> Tensor:
    """A counter for each output tile. A launch leaves them at zero, so one stream reuses them."""
    return torch.zeros(count, dtype=torch.int32, device=device)


def matmul(x: Tensor, weight: Tensor, tile: Tile, epilogue: Epilogue, arrivals: Tensor) -> Tensor:
    """[rows, inputs] times [outputs, inputs] -> [rows, outputs], before the epilogue."""
    rows, (outputs, inputs) = x.shape[0], weight.shape
    is_gated = epilogue.activation is not None
    out = x.new_empty((rows, outputs // 2 if is_gated else outputs), dtype=epilogue.dtype)
    splits = split_count(outputs, inputs)
    span = triton.cdiv(inputs, splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT
    grid = [triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.columns)]
    workspace: tuple[Tensor | None, Tensor | None] = None, None
    if tile.parallel and splits > 1:
        if (tiles := grid[0] * grid[1]) > len(arrivals):
            arrivals = new_arrivals(x.device, tiles)
        workspace = x.new_empty((rows, splits, outputs), dtype=torch.float32), arrivals
        grid.append(splits)
    launch.launch(
        _matmul,
        tuple(grid),
        out,
        x,
        weight,
        *workspace,
        rows,
        outputs,
        inputs,
        span,
        SPLITS=splits,
        EVEN=splits * span == inputs,
        GATED=is_gated,
        GELU=epilogue.activation is Activation.GELU,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
