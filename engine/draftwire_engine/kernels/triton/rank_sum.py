"""Adds the ranks' parts of an all-reduce in one launch, to the bits of `add_in_order`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwire_engine.kernels.triton import launch

_BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["size"])
def _add_ranks(total_ptr, parts_ptr, size, RANKS: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    inside, part_ptrs = index < size, parts_ptr + index
    total = tl.load(part_ptrs, inside).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        part_ptrs += size
        total += tl.load(part_ptrs, inside).to(tl.float32)
    tl.store(total_ptr + index, total, inside)


def add_ranks(parts: Tensor) -> Tensor:
    """[ranks, ...] -> [...], f32."""
    total = parts.new_empty(parts.shape[1:], dtype=torch.float32)
    grid = (triton.cdiv(total.numel(), _BLOCK.value),)
    launch.launch(_add_ranks, grid, total, parts.contiguous(), total.numel(), RANKS=len(parts))
    return total
