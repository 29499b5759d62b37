"""Latent attention over the slots that an indexer chose for each row.

A row's slots are a page table with pages of one token, so the folds and merges are those of
attention.py. Their order depends on the places in that list alone. Rows have lists of their own,
so a tile holds the heads of one row.
"""

import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.kernels.triton import attention_blocks, launch
from draftwire_engine.kernels.triton.attention import (
    attend_whole,
    for_merging,
    largest_divisor,
    merge_saved,
    new_states,
)
from draftwire_engine.kernels.triton.attention_blocks import (
    LOG2_E,
    Shape,
    fold_split,
    load_heads,
    tile_at,
    tiling,
)
from draftwire_engine.kernels.triton.softmax_state import save_state
from draftwire_engine.kv_layouts.pages import LayerCache

_SPLITS = 8
# With this many rows there are programs enough, so each folds all its splits and saves no states.
_MIN_WHOLE_ROWS = 64


@triton.jit
def _count_slots(slots_ptr, TOP_K: tl.constexpr, TOP_BLOCK: tl.constexpr):
    place = tl.arange(0, TOP_BLOCK)
    return tl.sum((tl.load(slots_ptr + place, place < TOP_K, -1) >= 0).to(tl.int32))


@triton.jit
def _attend_selected(
    out_ptr,
    stats_ptr,
    sums_ptr,
    queries_ptr,
    entries_ptr,
    slots_ptr,
    scale,
    TOP_K: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
    SHAPE: tl.constexpr,
):
    """It saves one split's state. With no states to save into, it stores the whole result."""
    row, group, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    _, heads, exists = tile_at(0, row, 1, group, SHAPE)
    queries = load_heads(queries_ptr, heads, exists, SHAPE)
    cache = entries_ptr, entries_ptr, slots_ptr + row * TOP_K
    ends = tl.where(exists, _count_slots(cache[2], TOP_K, TOP_BLOCK), 0)
    if stats_ptr is None:
        attend_whole(
            out_ptr, None, heads, exists, queries, cache, group, ends * 0, ends, scale, SHAPE
        )
    else:
        peak, total, sums = fold_split(queries, cache, group, split, ends * 0, ends, scale, SHAPE)
        state = heads * SHAPE.splits + split
        save_state(stats_ptr, sums_ptr, state, exists, peak, total, sums, SHAPE.dim)


@triton.jit
def _merge_selected(out_ptr, stats_ptr, sums_ptr, SHAPE: tl.constexpr):
    head = tl.program_id(0).to(tl.int64) * SHAPE.group
    merge_saved(out_ptr, None, stats_ptr, sums_ptr, head, head, SHAPE.splits, SHAPE)


def _shape_of(heads: int, rank: int, rope: int, top_k: int, *, on_hopper: bool) -> Shape:
    sizes = tile, block, _, _ = tiling(rank, is_latent=True, on_hopper=on_hopper, most_pairs=heads)
    run = triton.cdiv(top_k, _SPLITS * block)
    group = largest_divisor(heads, tile)
    return Shape(heads, 1, group, rank, rank, rope, *sizes, run, _SPLITS, page=1)


def scratch_bytes(rows: int, heads: int, rank: int) -> int:
    """Counts the bytes of state that a pass of up to `rows` saves."""
    return 4 * min(rows, _MIN_WHOLE_ROWS) * heads * _SPLITS * (rank + 2)


def attend_selected(queries: Tensor, slots: Tensor, cache: LayerCache, scale: float) -> Tensor:
    (rows, heads, width), rank, top_k = queries.shape, cache.values.shape[3], slots.shape[1]
    on_hopper = attention_blocks.is_hopper(queries.device)
    shape = _shape_of(heads, rank, width - rank, top_k, on_hopper=on_hopper)
    out, is_whole = queries.new_empty((rows, heads * rank)), rows >= _MIN_WHOLE_ROWS
    states = [None, None] if is_whole else new_states(queries, rows, shape)
    launch.launch(
        _attend_selected,
        (rows, heads // shape.group, 1 if is_whole else shape.splits),
        out,
        *states,
        queries,
        cache.keys,
        slots,
        scale * LOG2_E.value,
        TOP_K=top_k,
        TOP_BLOCK=triton.next_power_of_2(top_k),
        SHAPE=shape,
        num_warps=shape.warps,
        num_stages=shape.stages,
    )
    if not is_whole:
        shape = for_merging(shape)
        grid = (rows * heads // shape.group,)
        launch.launch(_merge_selected, grid, out, *states, SHAPE=shape, num_warps=shape.warps)
    return out
