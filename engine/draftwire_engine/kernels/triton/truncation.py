"""Finds the lowest logit that min-p, top-k and top-p keep, without sorting.

Three kernels give each block of a row a program. They find the row's range, weigh the tokens above
evenly spaced levels, and copy those that can still move the cut to a shortlist. One program then
bisects that. Weights are integers, so neither the blocks nor the shortlist's order can move a cut.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Sampling
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.logit_rows import (
    LIMIT,
    block_shape,
    load_logits,
    mass_of,
    survey,
)

LEVELS = tl.constexpr(32)
# The levels reach this far below the peak, in logits for top-k and in temperatures for top-p. A
# token further down has no mass. The last level takes in all the rest.
REACH = tl.constexpr(28.0)
# A row with more candidates is bisected whole.
_SHORTLIST = 16384


@triton.jit
def _rule(options, VOCAB: tl.constexpr):
    """Loads the row's temperature, top-k, top-p and min-p gap. For a greedy row they cut
    nothing."""
    temperatures_ptr, top_ks_ptr, top_ps_ptr, gaps_ptr = options
    row = tl.program_id(0)
    temperature, top_k = tl.load(temperatures_ptr + row).to(tl.float32), tl.load(top_ks_ptr + row)
    top_k = tl.where((temperature > 0) & (top_k < VOCAB), top_k, 0)
    top_p = tl.where(temperature > 0, tl.load(top_ps_ptr + row), 1.0)
    gap = tl.where(temperature > 0, tl.load(gaps_ptr + row).to(tl.float32), float("inf"))
    return temperature, top_k, top_p, gap


@triton.jit
def _levels(
    ranges_ptr,
    temperature,
    top_k,
    gap,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Returns the row's peak, and levels that fall from it to min-p's floor."""
    block = tl.arange(0, BLOCKS)
    at = ranges_ptr + (tl.program_id(0) * BLOCKS + block) * 2
    peak = tl.max(tl.load(at, block * BLOCK < VOCAB, other=-LIMIT))
    lowest = tl.min(tl.load(at + 1, block * BLOCK < VOCAB, other=LIMIT))
    floor = tl.maximum(peak - gap, -LIMIT)
    reach = tl.minimum(
        peak - tl.maximum(lowest, floor), tl.where(top_k > 0, 1.0, temperature) * REACH
    )
    level = tl.arange(0, LEVELS)
    levels = tl.maximum(peak - level * (reach * (1 / LEVELS)), floor)
    return peak, tl.where(level < LEVELS - 1, levels, floor)


@triton.jit
def _share(top_p, total):
    return tl.ceil(top_p * total.to(tl.float64)).to(tl.int64)


@triton.jit
def _bracket(
    weights_ptr,
    levels,
    top_k,
    top_p,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Returns the two levels around the first cut, its goal, and the weight above the higher."""
    block = tl.arange(0, BLOCKS)[:, None]
    at = weights_ptr + (tl.program_id(0) * BLOCKS + block) * LEVELS + tl.arange(0, LEVELS)[None, :]
    weights = tl.sum(tl.load(at, block * BLOCK < VOCAB, other=0), 0)
    goal = tl.where(top_k > 0, top_k, _share(top_p, tl.max(weights)))
    low = tl.max(tl.where(weights >= goal, levels, tl.min(levels)))
    # Top-p weighs every token that top-k keeps, so with top-k none above the cut is set aside.
    is_above = (weights < goal) & (top_k <= 0)
    high = tl.min(tl.where(is_above, levels, float("inf")))
    return low, high, goal, tl.max(tl.where(is_above, weights, 0))


@triton.jit
def _range_of_block(
    ranges_ptr,
    lengths_ptr,
    logits_ptr,
    temperatures_ptr,
    top_ks_ptr,
    top_ps_ptr,
    gaps_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    _, top_k, top_p, gap = _rule((temperatures_ptr, top_ks_ptr, top_ps_ptr, gaps_ptr), VOCAB)
    if (top_k > 0) | (top_p < 1) | (gap < LIMIT):
        logits = load_logits(logits_ptr + row * VOCAB, block * BLOCK + tl.arange(0, BLOCK), VOCAB)
        at = ranges_ptr + (row * BLOCKS + block) * 2
        tl.store(at, tl.max(logits))
        # Masked logits are left out.
        tl.store(at + 1, tl.min(tl.where(logits > -LIMIT, logits, LIMIT)))
        tl.store(lengths_ptr + row, 0, block == 0)


@triton.jit
def _weigh_block(
    weights_ptr,
    ranges_ptr,
    logits_ptr,
    temperatures_ptr,
    top_ks_ptr,
    top_ps_ptr,
    gaps_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    temperature, top_k, top_p, gap = _rule(
        (temperatures_ptr, top_ks_ptr, top_ps_ptr, gaps_ptr), VOCAB
    )
    if (top_k > 0) | (top_p < 1):
        peak, levels = _levels(ranges_ptr, temperature, top_k, gap, VOCAB, BLOCK, BLOCKS)
        logits = load_logits(logits_ptr + row * VOCAB, block * BLOCK + tl.arange(0, BLOCK), VOCAB)
        weights = tl.where(top_k > 0, 1, mass_of(logits, peak, temperature))
        for index in range(LEVELS):
            level = tl.max(tl.where(tl.arange(0, LEVELS) == index, levels, -LIMIT))
            weight = tl.sum(tl.where(logits >= level, weights, 0))
            tl.store(weights_ptr + (row * BLOCKS + block) * LEVELS + index, weight)


@triton.jit
def _shortlist_block(
    shortlists_ptr,
    lengths_ptr,
    weights_ptr,
    ranges_ptr,
    logits_ptr,
    temperatures_ptr,
    top_ks_ptr,
    top_ps_ptr,
    gaps_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROOM: tl.constexpr,
):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    temperature, top_k, top_p, gap = _rule(
        (temperatures_ptr, top_ks_ptr, top_ps_ptr, gaps_ptr), VOCAB
    )
    if (top_k > 0) | (top_p < 1):
        levels = _levels(ranges_ptr, temperature, top_k, gap, VOCAB, BLOCK, BLOCKS)[1]
        low, high, _goal, _above = _bracket(weights_ptr, levels, top_k, top_p, VOCAB, BLOCK, BLOCKS)
        logits = load_logits(logits_ptr + row * VOCAB, token, VOCAB)
        listed = (logits >= low) & (logits < high)
        first = tl.atomic_add(lengths_ptr + row, tl.sum(listed.to(tl.int32)), sem="relaxed")
        place = first + tl.cumsum(listed.to(tl.int32), 0) - 1
        tl.store(shortlists_ptr + row * ROOM + place, logits, listed & (place < ROOM))


@triton.jit
def _highest_cut(
    row_ptr,
    low,
    peak,
    goal,
    temperature,
    BY_MASS: tl.constexpr,
    length,
    BLOCK: tl.constexpr,
):
    """Bisects for the highest logit from which the tokens still weigh `goal`.

    Both ends snap to real logits, so it takes about a dozen passes and not a float's 32.
    """
    high = peak
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where(middle > low, middle, high)
        weight, above, below = survey(row_ptr, middle, peak, temperature, BY_MASS, length, BLOCK)
        low = tl.where(weight >= goal, above, low)
        high = tl.where(weight >= goal, high, below)
    return low


@triton.jit
def _floor_among(row_ptr, length, low, peak, goal, temperature, top_k, top_p, BLOCK: tl.constexpr):
    if top_k > 0:
        low = _highest_cut(row_ptr, low, peak, goal, temperature, False, length, BLOCK)
        if top_p < 1:
            goal = _share(top_p, survey(row_ptr, low, peak, temperature, True, length, BLOCK)[0])
    if top_p < 1:
        low = _highest_cut(row_ptr, low, peak, goal, temperature, True, length, BLOCK)
    return low


@triton.jit
def _find_floors(
    floors_ptr,
    shortlists_ptr,
    lengths_ptr,
    weights_ptr,
    ranges_ptr,
    logits_ptr,
    temperatures_ptr,
    top_ks_ptr,
    top_ps_ptr,
    gaps_ptr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROOM: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, gap = _rule(
        (temperatures_ptr, top_ks_ptr, top_ps_ptr, gaps_ptr), VOCAB
    )
    floor = tl.full((), -LIMIT, tl.float32)
    if (top_k > 0) | (top_p < 1) | (gap < LIMIT):
        peak, levels = _levels(ranges_ptr, temperature, top_k, gap, VOCAB, BLOCK, BLOCKS)
        floor = tl.min(levels)
        if (top_k > 0) | (top_p < 1):
            low, _high, goal, above = _bracket(
                weights_ptr, levels, top_k, top_p, VOCAB, BLOCK, BLOCKS
            )
            length = tl.load(lengths_ptr + row)
            if length <= ROOM:
                floor = _floor_among(
                    shortlists_ptr + row * ROOM,
                    length,
                    low,
                    peak,
                    goal - above,
                    temperature,
                    top_k,
                    top_p,
                    BLOCK,
                )
            else:
                floor = _floor_among(
                    logits_ptr + row * VOCAB,
                    VOCAB,
                    low,
                    peak,
                    goal,
                    temperature,
                    top_k,
                    top_p,
                    BLOCK,
                )
    tl.store(floors_ptr + row, floor)


def find_floors(logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows]: the lowest logit that truncation keeps."""
    (rows, vocab), shape = logits.shape, block_shape(logits)
    grid, room = (rows, triton.cdiv(vocab, shape["BLOCK"])), min(vocab, _SHORTLIST)
    blocks = triton.next_power_of_2(grid[1])
    settings = {**shape, "BLOCKS": blocks, "num_warps": 8}
    # Each block has its highest and lowest logit.
    ranges = logits.new_empty((rows, blocks, 2), dtype=torch.float32)
    weights = logits.new_empty((rows, blocks, LEVELS.value), dtype=torch.int64)
    shortlists = logits.new_empty((rows, room), dtype=torch.float32)
    lengths = logits.new_empty(rows, dtype=torch.int32)
    floors = logits.new_empty(rows, dtype=torch.float32)

    inputs = logits, sampling.temperatures, sampling.top_ks, sampling.top_ps, sampling.gaps
    found = shortlists, lengths, weights, ranges
    launch.launch(_range_of_block, grid, ranges, lengths, *inputs, **settings)
    launch.launch(_weigh_block, grid, weights, ranges, *inputs, **settings)
    launch.launch(_shortlist_block, grid, *found, *inputs, ROOM=room, **settings)
    launch.launch(_find_floors, (rows,), floors, *found, *inputs, ROOM=room, **settings)
    return floors
