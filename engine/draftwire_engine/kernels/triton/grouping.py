"""Sorts (row, expert) pairs by expert for the grouped matmul, and adds up each row's results.

Pair `row * top_k + place` is that row with its expert in that place. The host never learns the
groups' sizes: a grid has as many tiles as any routing could need, and the spare ones exit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.kernels.triton import launch

_SORT_BLOCK = 1024
_SUM_BLOCK = 256


class Groups(NamedTuple):
    rows: int
    top_k: int
    first: int  # It is the id of this rank's first expert.
    experts: int  # This rank has this many.
    # These are the experts' ids as [rows, top_k], this rank's pairs sorted by expert, and each
    # expert's count. With no tables, each row takes every expert. A single row needs only the ids,
    # which saves a launch. Absent tables are left out, since Triton 3.6 fails on None in a tuple.
    tables: tuple[Tensor, ...] = ()

    @property
    def expert_ids(self) -> Tensor | None:
        return self.tables[0] if self.tables else None

    def most_tiles(self, tile_rows: int) -> int:
        pairs = self.rows * self.top_k
        if len(self.tables) <= 1:
            return self.top_k * -(-self.rows // tile_rows)
        return min(pairs, (pairs + self.experts * (tile_rows - 1)) // tile_rows)


@triton.jit(do_not_specialize=["first", "pairs"])
def _sort_pairs(pairs_ptr, sizes_ptr, ids_ptr, first, pairs, BLOCK: tl.constexpr):
    """Sorts the pairs by expert with a counting sort, in a program for each expert."""
    own, lane = first + tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        ids = tl.load(ids_ptr + start + lane, start + lane < pairs, -1)
        earlier += ((ids >= first) & (ids < own)).to(tl.int32)
    pairs_ptr += tl.sum(earlier)
    size = 0
    for start in range(0, pairs, BLOCK):
        is_own = tl.load(ids_ptr + start + lane, start + lane < pairs, -1) == own
        ones = is_own.to(tl.int32)
        tl.store(pairs_ptr + size + tl.cumsum(ones, 0) - 1, start + lane, is_own)
        size += tl.sum(ones)
    tl.store(sizes_ptr + tl.program_id(0), size)


def group(expert_ids: Tensor, first: int, count: int) -> Groups:
    expert_ids, (rows, top_k) = expert_ids.contiguous(), expert_ids.shape
    if rows == 1:
        return Groups(rows, top_k, first, count, (expert_ids,))
    pairs, sizes = (expert_ids.new_empty(n, dtype=torch.int32) for n in (rows * top_k, count))
    arguments = pairs, sizes, expert_ids, first, len(pairs)
    launch.launch(_sort_pairs, (count,), *arguments, BLOCK=_SORT_BLOCK)
    return Groups(rows, top_k, first, count, (expert_ids, pairs, sizes))


@triton.jit
def find_tile(tile, groups, pairs, ROWS: tl.constexpr, EXPERT_BLOCK: tl.constexpr):
    """Returns a tile's expert, its pairs, and their number. A spare tile has none."""
    first, count, tables = groups
    lane = tl.arange(0, ROWS)
    if len(tables) == 0:
        rows = pairs // count
        expert, done = tile // tl.cdiv(rows, ROWS), tile % tl.cdiv(rows, ROWS) * ROWS
        pair, size = (done + lane) * count + expert, rows - done
    elif len(tables) == 1:
        expert = tl.load(tables[0] + tile) - first
        pair, size = tile + lane, ((expert >= 0) & (expert < count)).to(tl.int32)
    else:
        pairs_ptr, sizes_ptr, each = tables[1], tables[2], tl.arange(0, EXPERT_BLOCK)
        sizes = tl.load(sizes_ptr + each, each < count, 0)
        tiles = tl.cdiv(sizes, ROWS)
        is_earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_earlier.to(tl.int32))
        done = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS
        size = tl.sum(tl.where(each == expert, sizes, 0)) - done
        start = tl.sum(tl.where(is_earlier, sizes, 0)) + done
        pair = tl.load(pairs_ptr + start + lane, lane < size, 0)
    return expert.to(tl.int64), pair, size


@triton.jit(do_not_specialize=["first", "count"])
def _sum_experts(
    out_ptr,
    results_ptr,
    ids_ptr,
    weights_ptr,
    first,
    count,
    width,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        pair = row * TOP_K + place
        expert = tl.load(ids_ptr + pair) - first
        # Nothing was written for another rank's expert.
        is_written = (column < width) & (expert >= 0) & (expert < count)
        result = tl.load(results_ptr + pair * width + column, is_written, 0.0)
        total += result * tl.load(weights_ptr + pair)
    tl.store(out_ptr + row * width + column, total, column < width)


def weighted_sum(results: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    """[pairs, width] -> [rows, width], added in the order of each row's experts."""
    (rows, top_k), width = weights.shape, results.shape[1]
    out = results.new_empty((rows, width))
    arguments = out, results, groups.expert_ids, weights.contiguous(), groups.first, groups.experts
    grid = (rows, triton.cdiv(width, _SUM_BLOCK))
    launch.launch(_sum_experts, grid, *arguments, width, TOP_K=top_k, BLOCK=_SUM_BLOCK, num_warps=2)
    return out
