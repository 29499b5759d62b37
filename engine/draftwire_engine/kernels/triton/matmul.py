"""A batch-invariant split-K matmul.

The matrix's shape alone sets the splits. Each is accumulated from zero, and their sums are added
in order. So a tile may give each split a program, which fills the GPU when rows are few, or take
them in turn, which saves writing the partial sums when rows are many.

Quantized weights have an inner loop of their own. With experts, a tile's rows are those of one
expert, and each is summed as it would be in a dense matrix of that shape.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.config import Activation
from draftwire_engine.kernels.triton import grouping, launch, packing, quantized
from draftwire_engine.kernels.triton.grouping import Groups
from draftwire_engine.kernels.triton.packing import PackedWeight, Part
from draftwire_engine.kernels.triton.rowwise import activate, narrow

# Outputs times splits aim at this, which gives each of an H100's 132 SMs about two programs.
_FULL_WIDTH = 16384
_MAX_SPLITS = 8
# A shorter split would spend its time filling the load pipeline.
_MIN_SPLIT_DEPTH = 512
# Every tile's depth divides it, so all tiles cut the inputs at the same places.
_SPLIT_ALIGNMENT = packing.BLOCK


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # Quantized weights are always read a block at a time.
    warps: int
    stages: int
    parallel: bool  # If it is true, each split has a program of its own.


class Epilogue(NamedTuple):
    dtype: torch.dtype = torch.float32
    # With a gated activation, the matrix holds gates and then ups, and the result is half as wide.
    activation: Activation | None = None
    # The matrix holds two terms of each weight, and the result, half as wide, is their sum.
    adds_halves: bool = False

    @property
    def is_paired(self) -> bool:
        """Tells whether an output is made of a column from each half of the matrix."""
        return self.adds_halves or (self.activation is not None and self.activation.is_gated)

    @property
    def function(self) -> str | None:
        """Names what the kernel applies to its sums."""
        if self.activation is not None:
            return self.activation.name
        return "SUM" if self.adds_halves else None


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
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    if FORMAT is None:
        depth = tl.arange(0, DEPTH)
        x_at = x_at[:, None] + first + depth[None, :]
        weight_at = weights + (expert * outputs + column[None, :]) * inputs + first + depth[:, None]
        sums = tl.zeros((x_at.shape[0], weight_at.shape[1]), tl.float32)
        for start in range(0, span, DEPTH):
            inside = depth < (DEPTH if EVEN else inputs - first - start)
            x = tl.load(x_at + start, has_row[:, None] & inside[None, :], other=0.0)
            sums = tl.dot(x, tl.load(weight_at + start, inside[:, None], other=0.0), sums)
    else:
        sums = quantized.split_sums(
            x_at[None, :],
            has_row[None, :],
            weights,
            column[:, None],
            expert,
            first,
            span,
            outputs,
            inputs,
            FORMAT,
            EVEN,
            STAGES,
        )
    return sums


@triton.jit
def _finish(out_ptr, sums, bias_at, row, has_row, outputs, stride, ACTIVATION: tl.constexpr):
    if bias_at is not None:
        sums += tl.load(bias_at)[None, :]
    if ACTIVATION == "RELU2":
        sums = activate(sums, sums, ACTIVATION)
    elif ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        sums = gate + up if ACTIVATION == "SUM" else activate(gate, up, ACTIVATION)
        outputs, stride = outputs // 2, stride // 2
    column = tl.program_id(1) * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    inside = has_row[:, None] & (column < outputs)
    tl.store(out_ptr + row[:, None] * stride + column, narrow(sums, out_ptr), inside)


# Sizes are arguments, not constants, so that a model's matrices share their compilations.
@triton.jit(do_not_specialize=["rows", "fan_out"])
def _matmul(
    out_ptr,
    x_ptr,
    weights,
    bias_ptr,
    groups,
    partials_ptr,
    arrivals_ptr,
    rows,
    fan_out,
    outputs,
    inputs,
    stride,
    span,
    FORMAT: tl.constexpr,
    SPLITS: tl.constexpr,
    EVEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    # Row tiles vary fastest, so programs that share weights run together and hit in L2.
    if groups is None:
        expert, row = tl.zeros((), tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        has_row, x_row = row < rows, row
    else:
        expert, row, size = grouping.find_tile(tl.program_id(0), groups, rows, ROWS, EXPERT_BLOCK)
        if size <= 0:
            return
        has_row, x_row = tl.arange(0, ROWS) < size, row // fan_out
    row, x_at = row.to(tl.int64), x_ptr + x_row.to(tl.int64) * inputs
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    # Columns past the end read the first ones, so the weights' loads need no mask.
    source = column % outputs
    if ACTIVATION is not None and ACTIVATION != "RELU2":  # A gate and its up become neighbours.
        source = source // 2 + source % 2 * (outputs // 2)
    bias_at = None if bias_ptr is None else bias_ptr + expert * stride + source
    operands = x_at, has_row, weights, source, expert
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)

    if partials_ptr is None:
        for split in range(SPLITS):
            sums += _split_sums(
                *operands, split * span, span, outputs, inputs, FORMAT, EVEN, DEPTH, STAGES
            )
        _finish(out_ptr, sums, bias_at, row, has_row, outputs, stride, ACTIVATION)
    else:
        own = tl.program_id(2)
        partial = _split_sums(
            *operands, own * span, span, outputs, inputs, FORMAT, EVEN, DEPTH, STAGES
        )
        partials_at = partials_ptr + row[:, None] * SPLITS * outputs + column[None, :]
        inside = has_row[:, None] & (column[None, :] < outputs)
        tl.store(partials_at + own * outputs, partial, inside)
        tl.debug_barrier()  # One thread counts the arrival, and releases all threads' stores.
        arrivals_at = arrivals_ptr + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrivals_at, 1, sem="acq_rel", scope="gpu") == SPLITS - 1:
            # Whichever program is last adds in split order. It bypasses L1, which is per SM.
            for split in tl.static_range(SPLITS):
                sums += tl.load(partials_at + split * outputs, inside, 0.0, cache_modifier=".cg")
            _finish(out_ptr, sums, bias_at, row, has_row, outputs, stride, ACTIVATION)
            tl.store(arrivals_at, 0)


def new_arrivals(device: torch.device, count: int = 1 << 16) -> Tensor:
    """Makes a counter for each output tile. A launch leaves them at zero, for the next to reuse."""
    return torch.zeros(count, dtype=torch.int32, device=device)


def matmul(
    x: Tensor,
    weight: Part,
    tile: Tile,
    epilogue: Epilogue,
    arrivals: Tensor,
    groups: Groups | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """[rows, inputs] times [outputs, inputs] -> [rows, outputs], before the epilogue.

    With `groups` the result has a row for each pair, and `x` has one for each pair or each row.
    `x` is already in a packed weight's order.
    `out` and `bias` may be the same columns of wider tensors, if there is no activation.
    """
    outputs, inputs = weight.shape[-2:]
    rows = len(x) if groups is None else groups.rows * groups.top_k
    is_paired = epilogue.is_paired
    if out is None:
        out = x.new_empty((rows, outputs // 2 if is_paired else outputs), dtype=epilogue.dtype)
    splits = split_count(outputs, inputs)
    span = triton.cdiv(inputs, splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT
    row_tiles = triton.cdiv(rows, tile.rows) if groups is None else groups.most_tiles(tile.rows)
    grid = [row_tiles, triton.cdiv(outputs, tile.columns)]
    workspace: tuple[Tensor | None, Tensor | None] = None, None
    if tile.parallel and splits > 1:
        if (tiles := grid[0] * grid[1]) > len(arrivals):
            arrivals = new_arrivals(x.device, tiles)
        workspace = x.new_empty((rows, splits, outputs), dtype=torch.float32), arrivals
        grid.append(splits)
    packed = weight if isinstance(weight, PackedWeight) else None
    launch.launch(
        _matmul,
        tuple(grid),
        out,
        x,
        (packed.codes, packed.scales, packed.offsets) if packed else weight,
        bias,
        None if groups is None else groups[2:],
        *workspace,
        rows,
        rows // max(len(x), 1),
        outputs,
        inputs,
        outputs if is_paired else out.stride(0),
        span,
        FORMAT=packing.format_of(weight),
        SPLITS=splits,
        EVEN=inputs % packing.BLOCK == 0 if packed else splits * span == inputs,
        ACTIVATION=epilogue.function,
        EXPERT_BLOCK=0 if groups is None else triton.next_power_of_2(groups.experts),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
