"""The lightning indexer of sparse attention: it scores each row's tokens, and keeps the best.

A row's visible entries lie in position order, so a tie that goes to the lowest entry goes to the
earliest position. The top-k is found in rounds. Each keeps the best of every chunk, in their order,
until one chunk is left. The choice is exact, so the number of rounds changes nothing.
"""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.acceptance import NODES, PAGE
from draftwire_engine.kernels.triton.rowwise import inverse_root, nan_unless_finite, narrow
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, LayerCache

# Scores are held as integers of the same order. These two are below and above every finite score.
_HIDDEN, _BROKEN = tl.constexpr(-(2**31) + 1), tl.constexpr(2**31 - 1)
_NO_SLOT = tl.constexpr(NO_SLOT)
_BLOCK = 128  # One dot takes this many keys.
# A row's blocks are split among programs. With many rows each gets fewer, which run longer.
_MIN_SPLITS, _SCORE_PROGRAMS = 4, 1024
# A chunk is this many times the top-k, and fits in one program's registers.
_CHUNK_FACTOR = 8
# One launch holds at most this many bytes of scores. A larger pass takes its rows in slices.
_MAX_SCORE_BYTES = 1 << 28


@triton.jit
def _layer_norm(x_ptr, weight_ptr, bias_ptr, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = x_ptr + tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(at, inside, 0.0).to(tl.float32)
    x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= inverse_root(tl.sum(x * x) / WIDTH + epsilon)
    x = x * tl.load(weight_ptr + column, inside, 0.0) + tl.load(bias_ptr + column, inside, 0.0)
    tl.store(at, narrow(x, at), inside)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
    rows, width = x.shape
    launch.launch(
        _layer_norm,
        (rows,),
        x,
        weight,
        bias,
        epsilon,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        num_warps=1,
    )


@triton.jit
def _end_of_view(tree_start, ancestors):
    """Returns the entry after the row's own."""
    node = tl.arange(0, NODES)
    return tree_start + tl.max(tl.where((ancestors >> node) & 1 != 0, node + 1, 0))


@triton.jit
def _ordered(scores):
    """Returns integers that compare as the scores do. Both zeros give the same one."""
    magnitude = tl.abs(scores).to(tl.int32, bitcast=True)
    ordered = tl.where(scores < 0, -magnitude, magnitude)
    return tl.where(tl.abs(scores) < float("inf"), ordered, _BROKEN)


@triton.jit(do_not_specialize=["low", "width"])
def _score_tokens(
    scores_ptr,
    queries_ptr,
    weights_ptr,
    keys_ptr,
    pages_ptr,
    page_starts_ptr,
    tree_starts_ptr,
    ancestors_ptr,
    low,
    width,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Rows are the grid's first axis, so those of a sequence find its keys in the L2 cache."""
    index = tl.program_id(0).to(tl.int64)
    row, head, dim = low + index, tl.arange(0, HEAD_BLOCK), tl.arange(0, DIM_BLOCK)[None, :]
    tree_start = tl.load(tree_starts_ptr + row).to(tl.int32)
    ancestors = tl.load(ancestors_ptr + row)
    end = _end_of_view(tree_start, ancestors)
    if tl.program_id(1) * BLOCK < end:
        heads, exists = row * HEADS + head, head < HEADS
        queries = tl.load(
            queries_ptr + heads[:, None] * DIM + dim, exists[:, None] & (dim < DIM), 0.0
        )
        weights = tl.load(weights_ptr + heads, exists, 0.0)
        pages_ptr += tl.load(page_starts_ptr + row)
        for first in range(tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
            entry = first + tl.arange(0, BLOCK)
            slots = tl.load(pages_ptr + entry // PAGE, entry < end, 0) * PAGE + entry % PAGE
            inside = (entry < end)[:, None] & (dim < DIM)
            keys = tl.load(keys_ptr + slots[:, None] * DIM + dim, inside, 0.0)
            products = tl.dot(keys, tl.trans(queries))
            rectified = nan_unless_finite(tl.maximum(products, 0.0), products)
            scores = _ordered(tl.sum(rectified * weights[None, :], 1))
            # The root is bit 0, which stands for all the entries below it too.
            node = tl.minimum(tl.maximum(entry - tree_start, 0), NODES - 1)
            scores = tl.where((ancestors >> node) & 1 != 0, scores, _HIDDEN)
            tl.store(scores_ptr + index * width + entry, scores, entry < end)


@triton.jit
def _is_among_best(scores, TOP_K: tl.constexpr):
    """Finds the TOP_K-th highest score a bit at a time. Of its equals, the first are taken."""
    cut = tl.where(tl.sum((scores >= 0).to(tl.int32)) >= TOP_K, 0, _HIDDEN - 1)
    for bit in range(30, -1, -1):
        trial = cut + (1 << bit)
        cut = tl.where(tl.sum((scores >= trial).to(tl.int32)) >= TOP_K, trial, cut)
    room = TOP_K - tl.sum((scores > cut).to(tl.int32))
    is_tie = (scores == cut) & (tl.cumsum((scores == cut).to(tl.int32), 0) <= room)
    return ((scores > cut) | is_tie) & (scores != _HIDDEN)


@triton.jit(do_not_specialize=["best_slots_ptr", "low", "width", "earlier_rounds"])
def _keep_best(
    best_scores_ptr,
    best_slots_ptr,
    scores_ptr,
    slots_ptr,
    pages_ptr,
    page_starts_ptr,
    tree_starts_ptr,
    ancestors_ptr,
    low,
    width,
    earlier_rounds,
    TOP_K: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """In the first round a score's place is its entry, and `slots_ptr` is not read."""
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = low + index
    end = _end_of_view(tl.load(tree_starts_ptr + row).to(tl.int32), tl.load(ancestors_ptr + row))
    for _ in range(earlier_rounds):
        end = tl.cdiv(end, CHUNK) * TOP_K
    if chunk * CHUNK < end:
        place = chunk * CHUNK + tl.arange(0, CHUNK)
        scores = tl.load(scores_ptr + index * width + place, place < end, _HIDDEN)
        is_kept = _is_among_best(scores, TOP_K)
        if earlier_rounds == 0:
            pages_at = pages_ptr + tl.load(page_starts_ptr + row) + place // PAGE
            slots = tl.load(pages_at, is_kept, 0).to(tl.int32) * PAGE + place % PAGE
        else:
            slots = tl.load(slots_ptr + index * width + place, is_kept, 0)
        # A broken score is the highest, so it reaches the last round, which then keeps no slot.
        slots = tl.where(tl.max(scores) == _BROKEN, _NO_SLOT, slots)
        first, counts = (index * tl.num_programs(1) + chunk) * TOP_K, is_kept.to(tl.int32)
        at = first + tl.cumsum(counts, 0) - 1
        tl.store(best_scores_ptr + at, scores, is_kept)
        tl.store(best_slots_ptr + at, slots, is_kept)
        spare = tl.sum(counts) + tl.arange(0, TOP_BLOCK)
        tl.store(best_scores_ptr + first + spare, _HIDDEN, spare < TOP_K)
        tl.store(best_slots_ptr + first + spare, _NO_SLOT, spare < TOP_K)


def _rows_at_once(rows: int, width: int) -> int:
    return min(rows, max(_MAX_SCORE_BYTES // (4 * width), 1))


def scratch_bytes(rows: int, top_k: int, longest: int) -> int:
    """Bounds what `select_tokens` holds: its result, the scores, and the first round's best."""
    best = longest // _CHUNK_FACTOR + top_k
    return 4 * (rows * top_k + _rows_at_once(rows, longest) * (longest + 2 * best))


def select_tokens(
    queries: Tensor, weights: Tensor, batch: Batch, cache: LayerCache, top_k: int
) -> Tensor:
    rows, heads, dim = queries.shape
    selected = queries.new_empty((rows, top_k), dtype=torch.int32)
    longest = batch.longest_table * PAGE_TOKENS
    views = batch.pages, batch.page_starts, batch.tree_starts, batch.ancestors
    head_block, dim_block, top_block = map(triton.next_power_of_2, (max(heads, 16), dim, top_k))
    for_scores = {"HEADS": heads, "HEAD_BLOCK": head_block, "DIM": dim, "DIM_BLOCK": dim_block}
    for_best = {"TOP_K": top_k, "TOP_BLOCK": top_block, "CHUNK": _CHUNK_FACTOR * top_block}
    at_once = _rows_at_once(rows, longest)
    for low in range(0, rows, at_once):
        count = min(at_once, rows - low)
        scores = slots = selected.new_empty((count, longest))
        splits = min(max(_SCORE_PROGRAMS // count, _MIN_SPLITS), triton.cdiv(longest, _BLOCK))
        scored = queries, weights, cache.keys, *views, low, longest
        launch.launch(_score_tokens, (count, splits), scores, *scored, **for_scores, BLOCK=_BLOCK)
        for earlier_rounds in itertools.count():
            chunks = triton.cdiv(scores.shape[1], for_best["CHUNK"])
            inputs = scores, slots, *views, low, scores.shape[1], earlier_rounds
            scores = selected.new_empty((count, chunks * top_k))
            slots = selected[low:] if chunks == 1 else torch.empty_like(scores)
            launch.launch(
                _keep_best, (count, chunks), scores, slots, *inputs, **for_best, num_warps=16
            )
            if chunks == 1:
                break
    return selected
