"""Random weights, for measuring a model of which only the config is at hand."""

import zlib

import torch
import xxhash

from draftwire_engine.parallel.shards import Extent, locate
from draftwire_engine.quantization.dummy import placeholder, random_weight
from draftwire_engine.quantization.scheme import Quantization
from draftwire_engine.quantization.stored import MatrixPart
from draftwire_engine.quantization.weight import Weight

_SCALE = 0.02


class DummyWeights:
    """Each tensor is seeded by its name, so processes on one kind of device agree."""

    def __init__(self, device: torch.device, quantization: Quantization | None = None) -> None:
        self._device, self._quantization = device, quantization
        self._digest = xxhash.xxh3_128(f"dummy {device.type} torch-{torch.__version__}".encode())

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def has(self, name: str) -> bool:
        """Only optional tensors are asked about, and dummy weights have none."""
        return False

    def is_copy(self, name: str, original: str) -> bool:
        return False

    def refuse_unread(self, unneeded: str) -> None:
        pass

    def tensor(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> torch.Tensor:
        whole, part = locate(shape)
        return self._whole(name, whole, dtype)[part].contiguous()

    def weight(
        self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype, *, transposed: bool = False
    ) -> Weight:
        part = MatrixPart(name, shape)
        seed = name + "".join(f" {expert.start}" for expert in part.expert)
        if self._quantization and (scheme := self._quantization.expected(part.module)):
            self._digest.update(f"{seed} {scheme}".encode())
            return random_weight(scheme, part, _SCALE, self._generator(seed))
        return self.tensor(seed, shape[-2:], dtype)

    def placeholder(self, name: str, shape: tuple[Extent, ...], dtype: torch.dtype) -> Weight:
        return placeholder(self._quantization, name, shape, dtype)

    def _whole(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        weight = torch.empty(shape, dtype=dtype, device=self._device)
        if not dtype.is_floating_point:
            return weight.zero_()
        if len(shape) == 1:  # A vector is taken for a norm's weights.
            return weight.fill_(1)
        return weight.uniform_(-_SCALE, _SCALE, generator=self._generator(name))

    def _generator(self, seed: str) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(zlib.crc32(seed.encode()))
