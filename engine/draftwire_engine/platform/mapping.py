"""Memory that comes straight from the kernel, and goes back to it when it is freed."""

import mmap
from contextlib import suppress

import torch


def map_zeros(size: int) -> torch.Tensor:
    """Bytes on huge pages, which become resident only as they are touched."""
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(block, dtype=torch.uint8)
