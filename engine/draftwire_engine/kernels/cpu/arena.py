"""Zeroed memory for weights and KV, which becomes resident only as it is touched."""

import mmap
from contextlib import suppress

import torch

_BLOCK_BYTES = 256 << 20
_CACHE_LINE = 64


class Arena:
    """Packs allocations end to end on huge pages: with 4 KB pages, a pass thrashes the TLB."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        size = -(-size // _CACHE_LINE) * _CACHE_LINE
        if size > len(self._spare):
            self._spare = _map(max(size, _BLOCK_BYTES))
        taken, self._spare = self._spare[:size], self._spare[size:]
        return taken


def _map(size: int) -> torch.Tensor:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(block, dtype=torch.uint8)
