"""Random weights, for measuring a model of which only the config is at hand."""

import zlib

import torch

from draftwire_engine.parallel.shards import Extent, locate
from draftwire_engine.quantization.weight import Weight

_SCALE = 0.02


class DummyWeights:
    """Seeded by name, so every process on the same kind of device gets the same weights."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.digest = f"dummy {device.type} torch-{torch.__version__}"

    def has(self, name: str) -> bool:
        """Only optional tensors are asked about, and dummy weights have none."""
        return False

    def is_copy(self, name: str, original: str) -> bool:
        return False

    def refuse_unread(self, unneeded: str) -> None:
        """A tensor exists only once it is read."""

    def tensor(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> torch.Tensor:
        whole, part = locate(shape)
        return self._whole(name, whole, dtype)[part].contiguous()

    def weight(
        self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype, *, transposed: bool = False
    ) -> Weight:
        return self.tensor(name, shape, dtype).flatten(0, -2)

    def _whole(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        weight = torch.empty(shape, dtype=dtype, device=self._device)
        if not dtype.is_floating_point:
            return weight.zero_()
        if len(shape) == 1:  # A norm's scale.
            return weight.fill_(1)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return weight.uniform_(-_SCALE, _SCALE, generator=generator)
