"""Zeroed memory for weights and KV, which becomes resident only as it is touched."""

import torch

from draftwire_engine.platform.mapping import map_zeros

_BLOCK_BYTES = 256 << 20
_CACHE_LINE = 64


class Arena:
    """Packs allocations end to end on huge pages: with 4 KB pages, a pass thrashes the TLB."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        size = -(-size // _CACHE_LINE) * _CACHE_LINE
        if size > len(self._spare):
            self._spare = map_zeros(max(size, _BLOCK_BYTES))
        taken, self._spare = self._spare[:size], self._spare[size:]
        return taken
