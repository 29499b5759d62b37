"""A matmul whose every output is one accumulation over the inputs, in order.

The sum is never split among programs. Few rows get narrow tiles instead, so that there are still
enough programs to keep the memory bus busy.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.kernels.triton import launch

_DEPTH_BLOCK = 128


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# By rising rows. Each fits the 99 KB of shared memory that the smallest sm_8x chips have.
TILES = (Tile(16, 32, 2, 6), Tile(32, 32, 4, 5), Tile(64, 32, 4, 4), Tile(128, 64, 4, 3))


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out_ptr,
    x_ptr,
    weight_ptr,
    rows,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Row tiles vary fastest, so programs that share weights run together and meet in L2.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    depth = tl.arange(0, DEPTH)
    x_at = x_ptr + row * INPUTS + depth[None, :]
    weight_at = weight_ptr + column * INPUTS + depth[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = depth < (DEPTH if INPUTS % DEPTH == 0 else INPUTS - start)
        x = tl.load(x_at + start, (row < rows) & inside[None, :], other=0.0)
        weight = tl.load(weight_at + start, (column < OUTPUTS) & inside[:, None], other=0.0)
        sums = tl.dot(x, weight, sums)
    tl.store(out_ptr + row * OUTPUTS + column, sums, (row < rows) & (column < OUTPUTS))


def matmul(x: Tensor, weight: Tensor, tile: Tile) -> Tensor:
    """[rows, inputs] times [outputs, inputs] -> [rows, outputs], f32."""
    rows, (outputs, inputs) = x.shape[0], weight.shape
    out = x.new_empty((rows, outputs), dtype=torch.float32)
    launch.launch(
        _matmul,
        (triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.columns)),
        out,
        x,
        weight,
        rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=_DEPTH_BLOCK,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def agreeing_tiles(device: torch.device, dtype: torch.dtype) -> tuple[Tile, ...]:
    """The tiles that give a row the smallest tile's bits, wherever in the tile the row is.

    All add in the same order, but Hopper runs the larger ones on other tensor-core instructions,
    and nothing promises that those round alike. So the device is asked.
    """
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        (torch.randn(shape, generator=generator) * torch.logspace(-2, 1, 512)).to(device, dtype)
        for shape in ((TILES[-1].rows, 512), (128, 512))
    )
    expected, x = matmul(x, weight, TILES[0]).roll(5, 0), x.roll(5, 0)
    return tuple(tile for tile in TILES if torch.equal(matmul(x, weight, tile), expected))
