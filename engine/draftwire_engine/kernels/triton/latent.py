"""Assembles latent attention's queries and cache entries: a latent, and then a rotated part."""

import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.kernels.triton import launch
from draftwire_engine.kernels.triton.rowwise import fits, narrow
from draftwire_engine.kv_layouts.pages import LayerCache

_HEAD_BLOCK = 8


@triton.constexpr_function
def _padded(size):
    return 1 << (size - 1).bit_length()


@triton.jit
def _load_parts(latent_at, rope_at, angles_ptr, mask, RANK: tl.constexpr, HALF: tl.constexpr):
    """Loads the latent and the two rotated halves, in f32. Pointers and mask are [heads, 1]."""
    dim, pair = tl.arange(0, _padded(RANK))[None, :], tl.arange(0, HALF)[None, :]
    latent = tl.load(latent_at + dim, mask & (dim < RANK), 0.0).to(tl.float32)
    first = tl.load(rope_at + pair, mask, 0.0).to(tl.float32)
    second = tl.load(rope_at + HALF + pair, mask, 0.0).to(tl.float32)
    cos, sin = tl.load(angles_ptr + pair), tl.load(angles_ptr + HALF + pair)
    return latent, first * cos - second * sin, second * cos + first * sin


@triton.jit
def _store_parts(out_at, latent, first, second, mask, RANK: tl.constexpr, HALF: tl.constexpr):
    dim, pair = tl.arange(0, _padded(RANK))[None, :], tl.arange(0, HALF)[None, :]
    tl.store(out_at + dim, narrow(latent, out_at), mask & (dim < RANK))
    tl.store(out_at + RANK + pair, narrow(first, out_at), mask)
    tl.store(out_at + RANK + HALF + pair, narrow(second, out_at), mask)


@triton.jit
def _storable(values, pointer):
    """Zeroes the values that the pointer's type cannot hold, and also returns their number."""
    is_sound = fits(values, pointer)
    return tl.where(is_sound, values, 0.0), tl.sum(tl.where(is_sound, 0, 1))


@triton.jit
def _rotate_and_store_latent(
    queries_ptr,
    entries_ptr,
    kv_ptr,
    absorbed_ptr,
    rope_ptr,
    rotary_ptr,
    positions_ptr,
    slots_ptr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    width = RANK + 2 * HALF
    angles_ptr = rotary_ptr + tl.load(positions_ptr + row) * 2 * HALF
    one = tl.zeros((1, 1), tl.int64)
    kv_at = kv_ptr + row * width + one
    latent, first, second = _load_parts(kv_at, kv_at + RANK, angles_ptr, one == 0, RANK, HALF)
    latent, in_latent = _storable(latent, entries_ptr)
    first, in_first = _storable(first, entries_ptr)
    second, in_second = _storable(second, entries_ptr)
    if block == 0:
        slot = tl.load(slots_ptr + row + one)
        _store_parts(entries_ptr + slot * width, latent, first, second, slot >= 0, RANK, HALF)
    else:
        head = ((block - 1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
        index, exists = row * HEADS + head, head < HEADS
        absorbed_at, rope_at = absorbed_ptr + index * RANK, rope_ptr + index * 2 * HALF
        absorbed, left, right = _load_parts(absorbed_at, rope_at, angles_ptr, exists, RANK, HALF)
        left = tl.where(in_latent + in_first + in_second == 0, left, float("nan"))
        _store_parts(queries_ptr + index * width, absorbed, left, right, exists, RANK, HALF)


def rotate_and_store_latent(
    kv: Tensor, absorbed: Tensor, rope: Tensor, rotary: Tensor, batch: Batch, cache: LayerCache
) -> Tensor:
    (rows, width), rank = kv.shape, cache.values.shape[3]
    heads = absorbed.shape[1] // rank
    queries = kv.new_empty((rows, heads, width), dtype=cache.keys.dtype)
    launch.launch(
        _rotate_and_store_latent,
        (rows, 1 + triton.cdiv(heads, _HEAD_BLOCK)),
        queries,
        cache.keys,
        kv,
        absorbed,
        rope,
        rotary,
        batch.positions,
        batch.slots,
        HEADS=heads,
        RANK=rank,
        HALF=rotary.shape[1] // 2,
        HEAD_BLOCK=_HEAD_BLOCK,
    )
    return queries
