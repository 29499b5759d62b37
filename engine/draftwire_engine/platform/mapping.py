"""Memory that comes straight from the kernel, and goes back to it when it is freed."""

import mmap
from contextlib import suppress

import torch

_HUGE_PAGE_BYTES = 2 << 20


def map_zeros(size: int) -> torch.Tensor:
    """Maps zeros on huge pages, which become resident only as they are touched."""
    return torch.frombuffer(_map(size), dtype=torch.uint8)


def map_layers(layers: int, layer_bytes: int) -> torch.Tensor:
    """Works like `map_zeros`, but each layer starts on small pages.

    A cache's first token touches every layer, which would otherwise take a huge page for each.
    """
    block = _map(layers * layer_bytes)
    with suppress(AttributeError, OSError):
        for start in range(0, len(block), layer_bytes):
            block.madvise(mmap.MADV_NOHUGEPAGE, start - start % mmap.PAGESIZE, _HUGE_PAGE_BYTES)
    return torch.frombuffer(block, dtype=torch.uint8)


def _map(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
