"""Batch-invariant paged attention with grouped queries, for prefill, decode and trees.

Keys come in blocks of TILE positions. Block b belongs to split b % SPLITS; a split folds its
blocks in order, and the splits are merged in order. TILE and SPLITS follow from the model's shape,
so the order depends on absolute positions alone. A block that a window hides, or an empty split,
leaves a query's state exactly as it was, so it may be skipped or not.

Trees and plain steps take two kernels. `_attend_prefix` reads the blocks below a tree once for all
its rows, one split to a program. `_attend_tail` gathers the rest of each row's keys, its ancestors
among them, into position order, folds those and merges. Prefill chunks take `_attend_chunk`, which
does the same folds and merges in one program, and so saves no states.

In a latent cache a key is its value and then ROPE more dimensions, so a block is loaded once.
A KV head with more query heads than fit in a tile counts as several, COPIES of them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.softmax_state import (
    empty_state,
    fold,
    load_state,
    merge,
    save_state,
)
from draftwire_engine.pages import PAGE_TOKENS, LayerCache

PAGE = tl.constexpr(PAGE_TOKENS)
LOG2_E = tl.constexpr(math.log2(math.e))  # The kernels use powers of two.
# A tree must span fewer blocks than there are splits.
_MIN_SPLITS, _MAX_SPLITS = 8, 32
# KV heads times splits: about one program for each of an H100's SMs, from a single request.
_REQUEST_PROGRAMS = 128
# Floats of saved state for a row, past which more splits cost more traffic than they gain.
_MAX_ROW_STATE = 1 << 16
# Past this a program takes several segments. Most of a graph's segments are padding.
_MAX_PREFIX_PROGRAMS = 512
# Merges are unrolled this far, so that their loads overlap.
MERGED_AT_ONCE = tl.constexpr(_MIN_SPLITS)
# Shorter chunks give `_attend_chunk` too few programs.
_MIN_CHUNK_ROWS = 64
# TILE is also the (row, query head) pairs in a tile. It is the same in every kernel, so that all
# dots compile alike. Wide heads get a smaller one, which fits in shared memory.
_MAX_TILE, _MIN_TILE, _TILE_ELEMENTS = 64, 16, 64 * 128


@triton.jit
def _load_heads(
    pointer, heads, mask, HEAD_DIM: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr
):
    """[len(heads), DIM] and [len(heads), ROPE] from a tensor seen as [heads, HEAD_DIM + ROPE]."""
    at, dim = pointer + heads[:, None] * (HEAD_DIM + ROPE), tl.arange(0, DIM)[None, :]
    head = tl.load(at + dim, mask[:, None] & (dim < HEAD_DIM), 0.0)
    if ROPE:
        rope = tl.load(at + HEAD_DIM + tl.arange(0, ROPE)[None, :], mask[:, None], 0.0)
    else:
        rope = head  # Never read.
    return head, rope


@triton.jit
def _read_block(
    queries,
    rope_queries,
    keys_ptr,
    values_ptr,
    heads,
    mask,
    HEAD_DIM: tl.constexpr,
    ROPE: tl.constexpr,
):
    """The queries' products with a block's keys, and the block's values."""
    keys, rope_keys = _load_heads(keys_ptr, heads, mask, HEAD_DIM, queries.shape[1], ROPE)
    products = tl.dot(queries, tl.trans(keys))
    if ROPE:
        products, values = tl.dot(rope_queries, tl.trans(rope_keys), products), keys
    else:
        values, _ = _load_heads(values_ptr, heads, mask, HEAD_DIM, queries.shape[1], ROPE)
    return products, values


@triton.jit
def _store_result(out_ptr, heads, mask, total, sums, HEAD_DIM: tl.constexpr):
    dim = tl.arange(0, sums.shape[1])[None, :]
    result = tl.div_rn(sums, tl.where(mask, total, 1.0)[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + heads[:, None] * HEAD_DIM + dim, result, mask[:, None] & (dim < HEAD_DIM))


@triton.jit
def _first_state(sinks_ptr, head, exists, DIM: tl.constexpr):
    """What the splits are merged into: nothing, or each head's sink as a key without a value."""
    peak, total, sums = empty_state(head.shape[0], DIM)
    if sinks_ptr is not None:
        peak, total = tl.load(sinks_ptr + head, exists, other=0.0) * LOG2_E, total + 1
    return peak, total, sums


@triton.jit
def _cache_heads(pages_ptr, entry, mask, kv_head, KV_HEADS: tl.constexpr, COPIES: tl.constexpr):
    page = tl.load(pages_ptr + entry // PAGE, mask, other=0)
    return (page * (KV_HEADS // COPIES) + kv_head // COPIES) * PAGE + entry % PAGE


@triton.jit
def _oldest(position, WINDOW: tl.constexpr):
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def _fold_split(
    queries,
    rope_queries,
    oldest,
    ends,
    split,
    keys_ptr,
    values_ptr,
    pages_ptr,
    kv_head,
    scale,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    COPIES: tl.constexpr,
    ROPE: tl.constexpr,
):
    """One split's state over each query's entries from `oldest` to its end, which lie in place."""
    peak, total, sums = empty_state(TILE, queries.shape[1])
    end = tl.max(ends)
    skipped = tl.min(tl.where(ends > 0, oldest, end)) // (SPLITS * TILE) * (SPLITS * TILE)
    for start in range(skipped + split * TILE, end, SPLITS * TILE):
        entry = start + tl.arange(0, TILE)
        heads = _cache_heads(pages_ptr, entry, entry < end, kv_head, KV_HEADS, COPIES)
        products, values = _read_block(
            queries, rope_queries, keys_ptr, values_ptr, heads, entry < end, HEAD_DIM, ROPE
        )
        visible = (entry[None, :] >= oldest[:, None]) & (entry[None, :] < ends[:, None])
        peak, total, sums = fold(peak, total, sums, products, values, visible, scale)
    return peak, total, sums


@triton.jit
def _tile(
    first_pair,
    first_row,
    rows,
    kv_head,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
):
    """The row and query head of each of a tile's pairs, and which of them exist."""
    pair = first_pair + tl.arange(0, TILE)
    row = first_row + pair // GROUP
    return row, (row * KV_HEADS + kv_head) * GROUP + pair % GROUP, pair < rows * GROUP


@triton.jit
def _attend_chunk(
    out_ptr,
    sinks_ptr,
    queries_ptr,
    keys_ptr,
    values_ptr,
    pages_ptr,
    page_starts_ptr,
    row_starts_ptr,
    row_counts_ptr,
    positions_ptr,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    COPIES: tl.constexpr,
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
):
    first_pair, segment, kv_head = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    first_row, rows = tl.load(row_starts_ptr + segment), tl.load(row_counts_ptr + segment)
    if first_pair < rows * GROUP:
        row, heads, exists = _tile(first_pair, first_row, rows, kv_head, KV_HEADS, GROUP, TILE)
        queries, rope_queries = _load_heads(queries_ptr, heads, exists, HEAD_DIM, DIM, ROPE)
        ends = tl.load(positions_ptr + row, exists, other=-1).to(tl.int32) + 1
        pages = pages_ptr + tl.load(page_starts_ptr + first_row)
        peak, total, sums = _first_state(sinks_ptr, heads % (KV_HEADS * GROUP), exists, DIM)
        for split in range(tl.minimum(tl.cdiv(tl.max(ends), TILE), SPLITS)):
            split_peak, split_total, split_sums = _fold_split(
                queries,
                rope_queries,
                _oldest(ends - 1, WINDOW),
                ends,
                split,
                keys_ptr,
                values_ptr,
                pages,
                kv_head,
                scale,
                KV_HEADS,
                HEAD_DIM,
                TILE,
                SPLITS,
                COPIES,
                ROPE,
            )
            peak, total, sums = merge(peak, total, sums, split_peak, split_total, split_sums)
        _store_result(out_ptr, heads, exists, total, sums, HEAD_DIM)


@triton.jit(do_not_specialize=["segments"])
def _attend_prefix(
    stats_ptr,
    sums_ptr,
    queries_ptr,
    keys_ptr,
    values_ptr,
    pages_ptr,
    page_starts_ptr,
    row_starts_ptr,
    row_counts_ptr,
    positions_ptr,
    tree_starts_ptr,
    segments,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    COPIES: tl.constexpr,
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
):
    split, kv_head = tl.program_id(0), tl.program_id(1)
    for segment in range(tl.program_id(2), segments, tl.num_programs(2)):
        first_row, rows = tl.load(row_starts_ptr + segment), tl.load(row_counts_ptr + segment)
        for first_pair in range(0, rows.to(tl.int32) * GROUP, TILE):
            row, heads, exists = _tile(first_pair, first_row, rows, kv_head, KV_HEADS, GROUP, TILE)
            ends = tl.load(tree_starts_ptr + row, exists, other=0).to(tl.int32) // TILE * TILE
            oldest = _oldest(tl.load(positions_ptr + row, exists, other=0).to(tl.int32), WINDOW)
            takes_part = ends > split * TILE
            queries, rope_queries = _load_heads(queries_ptr, heads, takes_part, HEAD_DIM, DIM, ROPE)
            pages = pages_ptr + tl.load(page_starts_ptr + first_row)
            peak, total, sums = _fold_split(
                queries,
                rope_queries,
                oldest,
                ends,
                split,
                keys_ptr,
                values_ptr,
                pages,
                kv_head,
                scale,
                KV_HEADS,
                HEAD_DIM,
                TILE,
                SPLITS,
                COPIES,
                ROPE,
            )
            save_state(
                stats_ptr, sums_ptr, heads * SPLITS + split, takes_part, peak, total, sums, DIM
            )


@triton.jit
def _entries_at(position, tree_start, ancestors):
    """Where a row's keys lie: below its tree, in place; at depth d, at its d-th ancestor."""
    ancestors_up_to = tl.cumsum(((ancestors >> tl.arange(0, 64)) & 1).to(tl.int32), 0)
    depth = position - tree_start
    node = tl.sum((ancestors_up_to[None, :] <= depth[:, None]).to(tl.int32), 1)
    return tl.where(depth < 0, position, tree_start + node)


@triton.jit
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
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    COPIES: tl.constexpr,
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
):
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    oldest = _oldest(tl.load(positions_ptr + row).to(tl.int32), WINDOW)
    tree_start = tl.load(tree_starts_ptr + row).to(tl.int32)
    ancestors = tl.load(ancestors_ptr + row)
    newest = tree_start + tl.sum(((ancestors >> tl.arange(0, 64)) & 1).to(tl.int32)) - 1
    pages = pages_ptr + tl.load(page_starts_ptr + row)
    _, heads, exists = _tile(0, row, 1, kv_head, KV_HEADS, GROUP, TILE)
    queries, rope_queries = _load_heads(queries_ptr, heads, exists, HEAD_DIM, DIM, ROPE)

    # Each of these blocks is the last of its split. Not pipelined: the loop writes what it reads.
    for block in tl.range(tree_start // TILE, newest // TILE + 1, num_stages=1):
        position = block * TILE + tl.arange(0, TILE)
        visible = (position >= oldest) & (position <= newest)
        entry = _entries_at(position, tree_start, ancestors)
        cached = _cache_heads(pages, entry, visible, kv_head, KV_HEADS, COPIES)
        products, values = _read_block(
            queries, rope_queries, keys_ptr, values_ptr, cached, visible, HEAD_DIM, ROPE
        )
        state = heads * SPLITS + block % SPLITS
        begun = tl.where(block >= SPLITS, exists, False)
        peak, total, sums = load_state(stats_ptr, sums_ptr, state, begun, DIM)
        peak, total, sums = fold(peak, total, sums, products, values, visible[None, :], scale)
        tl.debug_barrier()  # Several threads may hold one value, and all must have read it.
        save_state(stats_ptr, sums_ptr, state, exists, peak, total, sums, DIM)
    tl.debug_barrier()

    member = tl.arange(0, GROUP_BLOCK)
    group = (row * KV_HEADS + kv_head) * GROUP + member
    all_peak, all_total, all_sums = _first_state(
        sinks_ptr, kv_head * GROUP + member, member < GROUP, DIM
    )
    for first in range(0, tl.minimum(newest // TILE + 1, SPLITS), MERGED_AT_ONCE):
        for offset in tl.static_range(MERGED_AT_ONCE):
            split = first + offset
            present = tl.where(newest >= split * TILE, member < GROUP, False)
            its_peak, its_total, its_sums = load_state(
                stats_ptr, sums_ptr, group * SPLITS + split, present, DIM
            )
            all_peak, all_total, all_sums = merge(
                all_peak, all_total, all_sums, its_peak, its_total, its_sums
            )
    _store_result(out_ptr, group, member < GROUP, all_total, all_sums, HEAD_DIM)


def split_count(heads: int, kv_heads: int, dim: int) -> int:
    splits = _MAX_SPLITS
    while splits > _MIN_SPLITS and (
        splits * kv_heads > _REQUEST_PROGRAMS or splits * heads * dim > _MAX_ROW_STATE
    ):
        splits //= 2
    return splits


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
    segments, dim = batch.row_starts.shape[0], max(16, triton.next_power_of_2(head_dim))
    tile = max(min(_TILE_ELEMENTS // dim, _MAX_TILE), _MIN_TILE)
    group = next(each for each in range(tile, 0, -1) if not heads // cached_heads % each)
    kv_heads = heads // group
    out = queries.new_empty((rows, heads * head_dim))
    inputs = queries, cache.keys, cache.values, batch.pages, batch.page_starts
    spans = batch.row_starts, batch.row_counts, batch.positions
    scale = (scale or query_dim**-0.5) * LOG2_E.value
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "HEAD_DIM": head_dim, "DIM": dim}
    shape |= {"COPIES": kv_heads // cached_heads, "ROPE": query_dim - head_dim}
    splits = split_count(heads, kv_heads, dim)
    shape |= {"TILE": tile, "SPLITS": splits, "WINDOW": window}
    settings = {**shape, "num_warps": 4, "num_stages": 2}

    if batch.longest_chunk >= _MIN_CHUNK_ROWS:
        grid = (triton.cdiv(batch.longest_chunk * group, tile), segments, kv_heads)
        launch.launch(_attend_chunk, grid, out, sinks, *inputs, *spans, scale, **settings)
        return out

    states = [
        queries.new_empty((rows, heads, splits, width), dtype=torch.float32) for width in (2, dim)
    ]
    # No sequence is longer than the batch's pages.
    used = min(splits, triton.cdiv(batch.pages.shape[0] * PAGE_TOKENS, tile))
    grid = (used, kv_heads, min(segments, triton.cdiv(_MAX_PREFIX_PROGRAMS, used * kv_heads)))
    trees = batch.tree_starts, segments
    launch.launch(_attend_prefix, grid, *states, *inputs, *spans, *trees, scale, **settings)
    launch.launch(
        _attend_tail,
        (rows, kv_heads),
        out,
        sinks,
        *states,
        *inputs,
        batch.positions,
        batch.tree_starts,
        batch.ancestors,
        scale,
        GROUP_BLOCK=triton.next_power_of_2(group),
        **settings,
    )
    return out
