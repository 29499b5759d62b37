"""Batch-invariant paged attention with grouped queries, for prefill, decode and trees.

Keys come in blocks, and runs of blocks are dealt to the splits in turn. A split folds its blocks in
order, and the splits are merged in order. All sizes follow from the model and the GPU, so the
order depends on absolute positions alone. A block that a window hides, or an empty split, leaves a
query's state exactly as it was, so it may be skipped or not.

Trees and plain steps take two kernels. `_attend_prefix` reads the blocks below a tree, one split
and one tile of its rows to a program. `_attend_tail` gathers the rest of each row's keys, its
ancestors among them, into position order, folds those and merges. Prefill chunks take
`_attend_chunk`, which does the same folds and merges in one program, and so saves no states.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.kernels.triton import attention_blocks, launch
from draftwire_engine.kernels.triton.attention_blocks import (
    BLOCK_ELEMENTS,
    LOG2_E,
    Shape,
    blocks_before,
    fold_split,
    load_columns,
    load_heads,
    oldest_seen,
    read_keys,
    tile_at,
    tiling,
)
from draftwire_engine.kernels.triton.softmax_state import (
    add_values,
    empty_state,
    load_state,
    load_stats,
    merge,
    save_state,
    save_stats,
    weigh,
)
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, LayerCache

# One launch saves at most this much state. A larger pass takes its rows a slice at a time.
_MAX_STATE_BYTES = 1 << 28
_MIN_SPLITS, _MAX_SPLITS = 8, 128
# One request's groups times splits give about one program for each of an H100's SMs.
_REQUEST_PROGRAMS = 128
# A run has this many positions for each head of a group, so that its state is at most an eighth of
# its KV. At 32k tokens, even the longest run leaves one for each split.
_RUN_PER_HEAD, _MAX_RUN = 16, 256
# Past this a program takes several tiles. Most of a graph's segments are padding, and have none.
_MAX_PREFIX_PROGRAMS = 1024
_SEGMENT_BLOCK = 128
# One program merges at most this many floats of saved state. A larger group is cut up.
_MAX_MERGED = 1 << 14
# Merges are unrolled this far, so that their loads overlap.
MERGED_AT_ONCE = tl.constexpr(_MIN_SPLITS)
# The tail updates this many saved sums at a time. A whole tile of latents would spill.
_TAIL_SUMS = tl.constexpr(BLOCK_ELEMENTS)
# Shorter chunks give `_attend_chunk` too few programs.
_MIN_CHUNK_ROWS = 64
# Prefill is bound by arithmetic, and gains more from room for two programs on an SM than from
# loading far ahead.
_CHUNK_STAGES = 3


@triton.jit
def _first_state(sinks_ptr, heads, exists, SHAPE: tl.constexpr):
    """Returns the state that merging starts from: empty, or each head's sink as a valueless key."""
    peak, total, sums = empty_state(heads.shape[0], SHAPE.dim)
    if sinks_ptr is not None:
        peak, total = tl.load(sinks_ptr + heads % SHAPE.heads, exists, 0.0) * LOG2_E, total + 1
    return peak, total, sums


@triton.jit
def _store_result(out_ptr, heads, mask, total, sums, HEAD_DIM: tl.constexpr):
    dim = tl.arange(0, sums.shape[1])[None, :]
    inverse = tl.div_rn(1.0, tl.where(mask, total, 1.0))
    result = (sums * inverse[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + heads[:, None] * HEAD_DIM + dim, result, mask[:, None] & (dim < HEAD_DIM))


@triton.jit
def attend_whole(
    out_ptr,
    sinks_ptr,
    heads,
    exists,
    queries,
    cache,
    group,
    oldest,
    ends,
    scale,
    SHAPE: tl.constexpr,
):
    """Folds and merges every split of a tile, and stores the result.

    A tile of latents has no room in its registers for two states. The compiler keeps the merged one
    in memory, which costs less than narrower tiles that each compute the same scores.
    """
    peak, total, sums = _first_state(sinks_ptr, heads, exists, SHAPE)
    for split in range(tl.minimum(tl.cdiv(tl.max(ends), SHAPE.run * SHAPE.block), SHAPE.splits)):
        its_peak, its_total, its_sums = fold_split(
            queries, cache, group, split, oldest, ends, scale, SHAPE
        )
        peak, total, sums = merge(peak, total, sums, its_peak, its_total, its_sums)
    _store_result(out_ptr, heads, exists, total, sums, SHAPE.head_dim)


@triton.jit
def merge_saved(
    out_ptr, sinks_ptr, stats_ptr, sums_ptr, first_head, first_state, runs, SHAPE: tl.constexpr
):
    """Merges the saved splits of a group of heads, and stores the result."""
    member = tl.arange(0, SHAPE.group_block)
    heads, exists = first_head + member, member < SHAPE.group
    peak, total, sums = _first_state(sinks_ptr, heads, exists, SHAPE)
    for first in range(0, tl.minimum(runs, SHAPE.splits), MERGED_AT_ONCE):
        for offset in tl.static_range(MERGED_AT_ONCE):
            split = first + offset
            saved = (first_state + member) * SHAPE.splits + split
            its_peak, its_total, its_sums = load_state(
                stats_ptr, sums_ptr, saved, tl.where(split < runs, exists, False), SHAPE.dim
            )
            peak, total, sums = merge(peak, total, sums, its_peak, its_total, its_sums)
    _store_result(out_ptr, heads, exists, total, sums, SHAPE.head_dim)


@triton.jit
def _attend_chunk(
    out_ptr,
    sinks_ptr,
    queries_ptr,
    keys_ptr,
    values_ptr,
    pages_ptr,
    page_starts_ptr,
    positions_ptr,
    row_starts_ptr,
    row_counts_ptr,
    scale,
    SHAPE: tl.constexpr,
):
    first_pair, segment, group = tl.program_id(0) * SHAPE.tile, tl.program_id(1), tl.program_id(2)
    first_row, rows = tl.load(row_starts_ptr + segment), tl.load(row_counts_ptr + segment)
    if first_pair < rows * SHAPE.group:
        row, heads, exists = tile_at(first_pair, first_row, rows, group, SHAPE)
        queries = load_heads(queries_ptr, heads, exists, SHAPE)
        ends = tl.load(positions_ptr + row, exists, other=-1).to(tl.int32) + 1
        cache = keys_ptr, values_ptr, pages_ptr + tl.load(page_starts_ptr + first_row)
        oldest = oldest_seen(ends - 1, SHAPE)
        attend_whole(
            out_ptr, sinks_ptr, heads, exists, queries, cache, group, oldest, ends, scale, SHAPE
        )


@triton.jit
def _spans(row_starts_ptr, row_counts_ptr, segment, segments, low, high):
    """Returns each segment's first row from `low` on, and its number of rows below `high`."""
    start = tl.load(row_starts_ptr + segment, segment < segments, 0).to(tl.int32)
    end = start + tl.load(row_counts_ptr + segment, segment < segments, 0).to(tl.int32)
    start = tl.maximum(start, low)
    return start, tl.maximum(tl.minimum(end, high) - start, 0)


@triton.jit(do_not_specialize=["segments", "low", "high"])
def _attend_prefix(
    stats_ptr,
    sums_ptr,
    queries_ptr,
    keys_ptr,
    values_ptr,
    pages_ptr,
    page_starts_ptr,
    positions_ptr,
    tree_starts_ptr,
    row_starts_ptr,
    row_counts_ptr,
    segments,
    low,
    high,
    scale,
    SHAPE: tl.constexpr,
    SEGMENT_BLOCK: tl.constexpr,
):
    """Attends for the rows from `low` up to `high`. The grid's first axis shares out their tiles,
    so that programs which read the same blocks run together, and find them in the L2 cache."""
    group, split = tl.program_id(1), tl.program_id(2)
    for first_segment in range(0, segments, SEGMENT_BLOCK):
        each = first_segment + tl.arange(0, SEGMENT_BLOCK)
        _, counts = _spans(row_starts_ptr, row_counts_ptr, each, segments, low, high)
        tiles = tl.cdiv(counts * SHAPE.group, SHAPE.tile)
        for tile in range(tl.program_id(0), tl.sum(tiles), tl.num_programs(0)):
            is_earlier = tl.cumsum(tiles, 0) <= tile
            segment = first_segment + tl.sum(is_earlier.to(tl.int32))
            first_pair = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * SHAPE.tile
            first_row, rows = _spans(row_starts_ptr, row_counts_ptr, segment, segments, low, high)
            row, heads, exists = tile_at(first_pair, first_row, rows, group, SHAPE)
            blocks = tl.load(tree_starts_ptr + row, exists, 0).to(tl.int32) // SHAPE.block
            oldest = oldest_seen(tl.load(positions_ptr + row, exists, 0).to(tl.int32), SHAPE)
            takes_part = blocks > split * SHAPE.run
            queries = load_heads(queries_ptr, heads.to(tl.int64), takes_part, SHAPE)
            cache = keys_ptr, values_ptr, pages_ptr + tl.load(page_starts_ptr + first_row)
            peak, total, sums = fold_split(
                queries, cache, group, split, oldest, blocks * SHAPE.block, scale, SHAPE
            )
            state = (heads - low * SHAPE.heads) * SHAPE.splits + split
            save_state(stats_ptr, sums_ptr, state, takes_part, peak, total, sums, SHAPE.dim)


@triton.jit
def _entries_at(position, tree_start, ancestors):
    """Maps positions to cache entries. Within the tree, depth d is the row's d-th ancestor."""
    ancestors_up_to = tl.cumsum(((ancestors >> tl.arange(0, 64)) & 1).to(tl.int32), 0)
    depth = position - tree_start
    node = tl.sum((ancestors_up_to[None, :] <= depth[:, None]).to(tl.int32), 1)
    return tl.where(depth < 0, position, tree_start + node)


@triton.jit(do_not_specialize=["low"])
def _attend_tail(
    out_ptr,
    sinks_ptr,
    stats_ptr,
    sums_ptr,
    queries_ptr,
    keys_ptr,
    values_ptr,
    pages_ptr,
    page_starts_ptr,
    positions_ptr,
    tree_starts_ptr,
    ancestors_ptr,
    low,
    scale,
    SHAPE: tl.constexpr,
):
    row, group = low + tl.program_id(0).to(tl.int64), tl.program_id(1)
    oldest = oldest_seen(tl.load(positions_ptr + row).to(tl.int32), SHAPE)
    tree_start = tl.load(tree_starts_ptr + row).to(tl.int32)
    ancestors = tl.load(ancestors_ptr + row)
    newest = tree_start + tl.sum(((ancestors >> tl.arange(0, 64)) & 1).to(tl.int32)) - 1
    cache = keys_ptr, values_ptr, pages_ptr + tl.load(page_starts_ptr + row)
    _, heads, exists = tile_at(0, row, 1, group, SHAPE)
    queries = load_heads(queries_ptr, heads, exists, SHAPE)
    # It indexes the saved states.
    first_head = tl.program_id(0) * SHAPE.heads + group * SHAPE.group
    WIDTH: tl.constexpr = min(SHAPE.dim, _TAIL_SUMS // SHAPE.tile)

    # The loop is not pipelined, since it writes what it reads. Hoisted addresses would spill.
    for block in tl.range(
        tree_start // SHAPE.block, newest // SHAPE.block + 1, num_stages=1, disable_licm=True
    ):
        position = block * SHAPE.block + tl.arange(0, SHAPE.block)
        visible = (position >= oldest) & (position <= newest)
        entry = _entries_at(position, tree_start, ancestors)
        products, keys, places = read_keys(queries, cache, group, entry, visible, SHAPE)
        own = block // SHAPE.run % SHAPE.splits
        state = (first_head + tl.arange(0, SHAPE.tile)) * SHAPE.splits + own
        begun = tl.where(blocks_before(block, own, SHAPE) > 0, exists, False)
        peak, total = load_stats(stats_ptr, state, begun)
        seen = visible[None, :]
        peak, total, decay, weights = weigh(peak, total, products, seen, scale, keys.dtype)
        for first in tl.range(0, SHAPE.dim, WIDTH, num_stages=1):
            columns = first + tl.arange(0, WIDTH)
            values = load_columns(values_ptr, places, visible, columns, SHAPE)
            sums_at = sums_ptr + state[:, None] * SHAPE.dim + columns[None, :]
            sums = add_values(tl.load(sums_at, begun[:, None], 0.0), decay, weights, values)
            tl.debug_barrier()  # Several threads may hold one value, and all must have read it.
            tl.store(sums_at, sums, exists[:, None])
        save_stats(stats_ptr, state, exists, peak, total)
        tl.debug_barrier()

    runs, head = newest // (SHAPE.run * SHAPE.block) + 1, row * SHAPE.heads + group * SHAPE.group
    merge_saved(out_ptr, sinks_ptr, stats_ptr, sums_ptr, head, first_head, runs, SHAPE)


def largest_divisor(number: int, most: int) -> int:
    return next(each for each in range(max(most, 1), 0, -1) if not number % each)


def shape_of(
    heads: int,
    cached_heads: int,
    head_dim: int,
    rope: int = 0,
    window: int = 0,
    *,
    on_hopper: bool = False,
) -> Shape:
    dim = max(16, triton.next_power_of_2(head_dim))
    sizes = tile, block, _, _ = tiling(dim, is_latent=rope > 0, on_hopper=on_hopper)
    group = largest_divisor(heads // cached_heads, tile)
    run = max(min(triton.next_power_of_2(group) * _RUN_PER_HEAD, _MAX_RUN) // block, 1)
    wanted = triton.cdiv(_REQUEST_PROGRAMS, heads // group)
    if window:  # A window has few blocks, so each may as well have a split.
        run, wanted = 1, min(wanted, triton.cdiv(window, block))
    splits = min(max(triton.next_power_of_2(wanted), _MIN_SPLITS), _MAX_SPLITS)
    return Shape(heads, cached_heads, group, head_dim, dim, rope, *sizes, run, splits, window)


def for_merging(shape: Shape) -> Shape:
    """Gives a program fewer heads. A large tile's programs cost more to start, so they take
    more."""
    most = _MAX_MERGED * max(shape.tile * shape.dim // BLOCK_ELEMENTS, 1)
    return replace(shape, group=largest_divisor(shape.group, most // (shape.splits * shape.dim)))


def new_states(queries: Tensor, rows: int, shape: Shape) -> list[Tensor]:
    return [
        queries.new_empty((rows, shape.heads, shape.splits, width), dtype=torch.float32)
        for width in (2, shape.dim)
    ]


def rows_at_once(shape: Shape, rows: int) -> int:
    return min(rows, max(_MAX_STATE_BYTES // (4 * shape.heads * shape.splits * shape.dim), 1))


def attend(
    queries: Tensor,
    batch: Batch,
    cache: LayerCache,
    window: int = 0,
    *,
    sinks: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    (rows, heads, query_dim), (_, cached_heads, _, head_dim) = queries.shape, cache.values.shape
    rope, on_hopper = query_dim - head_dim, attention_blocks.is_hopper(queries.device)
    shape = shape_of(heads, cached_heads, head_dim, rope, window, on_hopper=on_hopper)
    segments, groups = batch.row_starts.shape[0], heads // shape.group
    out = queries.new_empty((rows, heads * head_dim))
    inputs = queries, cache.keys, cache.values, batch.pages, batch.page_starts, batch.positions
    spans = batch.row_starts, batch.row_counts
    scale = (scale or query_dim**-0.5) * LOG2_E.value

    if batch.longest_chunk >= _MIN_CHUNK_ROWS:
        grid = (triton.cdiv(batch.longest_chunk * shape.group, shape.tile), segments, groups)
        chunk = out, sinks, *inputs, *spans, scale
        settings = {"num_warps": shape.warps, "num_stages": _CHUNK_STAGES}
        launch.launch(_attend_chunk, grid, *chunk, SHAPE=shape, **settings)
        return out

    at_once = rows_at_once(shape, rows)
    # No sequence is longer than the batch's pages.
    runs = triton.cdiv(batch.pages.shape[0] * PAGE_TOKENS, shape.run * shape.block)
    splits = min(shape.splits, runs)
    most_tiles = (at_once * shape.group + segments * (shape.tile - 1)) // shape.tile
    tiles = min(most_tiles, at_once, triton.cdiv(_MAX_PREFIX_PROGRAMS, splits * groups))
    for_prefix = {"SHAPE": shape, "SEGMENT_BLOCK": _SEGMENT_BLOCK, "num_stages": shape.stages}
    tail_shape = for_merging(shape)
    shared = *new_states(queries, at_once, shape), *inputs, batch.tree_starts
    for low in range(0, rows, at_once):
        high = min(low + at_once, rows)
        prefix = *shared, *spans, segments, low, high, scale
        launch.launch(
            _attend_prefix, (tiles, groups, splits), *prefix, **for_prefix, num_warps=shape.warps
        )
        tail = out, sinks, *shared, batch.ancestors, low, scale
        launch.launch(
            _attend_tail,
            (high - low, heads // tail_shape.group),
            *tail,
            SHAPE=tail_shape,
            num_warps=shape.warps,
        )
    return out
