"""How attention cuts its work into tiles, blocks and splits, and how a program reads them."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from draftwire_engine.kernels.triton.softmax_state import add_values, empty_state, weigh
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS

LOG2_E = tl.constexpr(math.log2(math.e))  # The kernels use powers of two.
# Triton shares the stages between a page's number and the KV that it leads to, so five load two
# blocks ahead, and three load one.
_STAGES, _FEW_STAGES = 5, 3
_MAX_BLOCK, _MIN_BLOCK, BLOCK_ELEMENTS = 64, 16, 64 * 128


@dataclass(frozen=True)
class Shape:
    """The kernels' compile-time sizes, which follow from the model and the GPU's architecture."""

    heads: int
    cached_heads: int
    group: int  # A program takes this many query heads, which share a KV head.
    head_dim: int
    dim: int  # It is `head_dim`, rounded up to a power of two.
    rope: int  # In a latent cache a key is its value and then this many dimensions more.
    tile: int  # This many (row, query head) pairs share a program's reads.
    block: int  # A program reads this many positions at a time.
    warps: int
    stages: int  # The software pipeline that loads the blocks has this many.
    run: int  # This many consecutive blocks go to one split.
    splits: int
    window: int = 0
    page: int = PAGE_TOKENS  # With 1, a page table is a list of slots.

    @property
    def group_block(self) -> int:
        return 1 << (self.group - 1).bit_length()


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def tiling(
    dim: int, *, is_latent: bool, on_hopper: bool, most_pairs: int = _MAX_BLOCK
) -> tuple[int, int, int, int]:
    """A Shape's tile, block, warps and stages. Every kernel of a layer has the same, so that all
    their dots compile alike.

    Wide heads get small blocks, which fit in shared memory. A latent block holds no separate
    values, which leaves room for twice the queries. Hopper has room for 64 of each.
    """
    block = max(min(BLOCK_ELEMENTS // dim, _MAX_BLOCK), _MIN_BLOCK)
    if not is_latent or min(most_pairs, _MAX_BLOCK) <= block:
        return block, block, 4, _STAGES
    if on_hopper and most_pairs >= _MAX_BLOCK:
        return _MAX_BLOCK, _MAX_BLOCK, 8, _FEW_STAGES
    return 2 * block, block, 4, _STAGES


@triton.jit
def tile_at(first_pair, first_row, rows, group, SHAPE: tl.constexpr):
    """Returns the row and query head of each of a tile's pairs, and which of them exist."""
    pair = first_pair + tl.arange(0, SHAPE.tile)
    row = first_row + pair // SHAPE.group
    heads = row * SHAPE.heads + group * SHAPE.group + pair % SHAPE.group
    return row, heads, pair < rows * SHAPE.group


@triton.jit
def load_columns(pointer, heads, mask, columns, SHAPE: tl.constexpr):
    at = pointer + heads[:, None] * (SHAPE.head_dim + SHAPE.rope) + columns[None, :]
    return tl.load(at, mask[:, None] & (columns[None, :] < SHAPE.head_dim), 0.0)


@triton.jit
def load_heads(pointer, heads, mask, SHAPE: tl.constexpr):
    """Loads [heads, dim] and [heads, rope] from a tensor whose rows are head_dim + rope wide."""
    head = load_columns(pointer, heads, mask, tl.arange(0, SHAPE.dim), SHAPE)
    if SHAPE.rope:
        at = pointer + heads[:, None] * (SHAPE.head_dim + SHAPE.rope) + SHAPE.head_dim
        rope = tl.load(at + tl.arange(0, SHAPE.rope)[None, :], mask[:, None], 0.0)
    else:
        rope = head  # This stand-in is never read.
    return head, rope


@triton.jit
def read_keys(queries, cache, group, entry, mask, SHAPE: tl.constexpr):
    """Returns the queries' products with the keys at `entry`, those keys, and their places."""
    keys_ptr, _, pages_ptr = cache
    page = tl.load(pages_ptr + entry // SHAPE.page, mask, other=0).to(tl.int64)
    kv_head = group // (SHAPE.heads // SHAPE.cached_heads // SHAPE.group)
    places = (page * SHAPE.cached_heads + kv_head) * SHAPE.page + entry % SHAPE.page
    keys, rope_keys = load_heads(keys_ptr, places, mask, SHAPE)
    products = tl.dot(queries[0], tl.trans(keys))
    if SHAPE.rope:
        products = tl.dot(queries[1], tl.trans(rope_keys), products)
    return products, keys, places


@triton.jit
def oldest_seen(position, SHAPE: tl.constexpr):
    return tl.maximum(position + 1 - SHAPE.window, 0) if SHAPE.window else position * 0


@triton.jit
def blocks_before(block, split, SHAPE: tl.constexpr):
    """Counts a split's blocks that come before `block`."""
    TURN: tl.constexpr = SHAPE.splits * SHAPE.run
    in_last_turn = tl.minimum(tl.maximum(block % TURN - split * SHAPE.run, 0), SHAPE.run)
    return block // TURN * SHAPE.run + in_last_turn


@triton.jit
def fold_split(queries, cache, group, split, oldest, ends, scale, SHAPE: tl.constexpr):
    """Returns one split's softmax state, over each query's committed entries from `oldest` on."""
    peak, total, sums = empty_state(SHAPE.tile, SHAPE.dim)
    end = tl.max(ends)
    first = blocks_before(tl.min(tl.where(ends > 0, oldest, end)) // SHAPE.block, split, SHAPE)
    for index in range(first, blocks_before(tl.cdiv(end, SHAPE.block), split, SHAPE)):
        block = (index // SHAPE.run * SHAPE.splits + split) * SHAPE.run + index % SHAPE.run
        entry = block * SHAPE.block + tl.arange(0, SHAPE.block)
        products, keys, places = read_keys(queries, cache, group, entry, entry < end, SHAPE)
        values = keys if SHAPE.rope else load_heads(cache[1], places, entry < end, SHAPE)[0]
        visible = (entry[None, :] >= oldest[:, None]) & (entry[None, :] < ends[:, None])
        peak, total, decay, weights = weigh(peak, total, products, visible, scale, values.dtype)
        sums = add_values(sums, decay, weights, values)
    return peak, total, sums
