"""What a gated delta net (Yang et al., 2024) or a Mamba-2 layer keeps in the cache.

For each value head, a token with a key k, a value v, a decay a and a gate beta changes the state S:

    u = beta * (v - a * k @ S)
    S = a * S + outer(k, u)

Mamba-2 (Dao and Gu, 2024) lacks the correction, so its u is beta * v. Its C, B, x and dt are the
query, k, v and beta, and its groups are the key heads.

A page holds the state before its first token, and each token's k, u and a. Those depend on the
token's ancestors alone, so replaying them gives the state after any token or tree node, with the
bits that it first had.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire_engine.batch import Batch
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, CacheOps
from draftwire_engine.parallel.shards import Shard
from draftwire_engine.unsupported import refuse_if

_HEAD_DIMS = (32, 64, 128, 256)
_MAX_TAPS = 8


@dataclass(frozen=True)
class DeltaShape:
    """A delta net's sizes and page layout. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # The short convolution spans this many tokens.

    is_recurrent = True

    def __post_init__(self) -> None:
        """The kernels assume these limits without checking them."""
        refuse_if(
            f"{self.value_heads} linear value heads over {self.key_heads} key heads",
            not 0 < self.key_heads <= self.value_heads or self.value_heads % self.key_heads,
        )
        self._check_dims()
        refuse_if(f"a convolution over {self.taps} tokens", not 1 < self.taps <= _MAX_TAPS)

    def _check_dims(self) -> None:
        for dim in (self.key_dim, self.value_dim):
            refuse_if(f"linear attention heads of {dim} values", dim not in _HEAD_DIMS)

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution has a channel for each value of the queries, keys and values."""
        return 2 * self.key_width + self.value_width

    @property
    def projected_parts(self) -> list[int]:
        """Returns the widths of a row's convolution inputs, its gates z, its b and its a."""
        return [self.channels, self.value_width, self.value_heads, self.value_heads]

    @property
    def entry_parts(self) -> list[int]:
        """Returns the widths of a token's convolution inputs, its k and its u."""
        return [self.channels, self.key_width, self.value_width]

    @property
    def window(self) -> int:
        """The convolution sets the window, since the state needs only the previous token's page."""
        return self.taps

    def sharded(self, shard: Shard) -> "DeltaShape":
        keys, values, size = self.key_heads, self.value_heads, shard.size
        if values % size or (keys % size and size % keys):
            raise StartupError(
                f"--tensor-parallel-size {size} does not fit {values} linear value heads "
                f"over {keys} key heads"
            )
        return replace(self, key_heads=shard.width(keys), value_heads=values // size)

    def page_bytes(self, ops: CacheOps) -> int:
        return sum(prod(shape) * dtype.itemsize for shape, dtype in self._tensors(ops))

    def new_stack(self, ops: CacheOps, pages: int, layers: int) -> "DeltaPages":
        tensors = (ops.new_pages((layers, pages, *s), dtype) for s, dtype in self._tensors(ops))
        return DeltaPages(self, *tensors)

    def _tensors(self, ops: CacheOps) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [
            ((PAGE_TOKENS, sum(self.entry_parts)), ops.kv_dtype),
            ((PAGE_TOKENS, self.value_heads), torch.float32),
            ((self.value_heads, self.key_dim, self.value_dim), torch.float32),
        ]


class MambaShape(DeltaShape):
    def _check_dims(self) -> None:
        """The C kernels take a group's values 32 at a time, and each 16 must lie in one head."""
        refuse_if(f"a Mamba state of {self.key_dim} values", self.key_dim not in _HEAD_DIMS)
        heads, dim = self.value_heads // self.key_heads, self.value_dim
        refuse_if(
            f"groups of {heads} Mamba heads of {dim} values",
            dim < 1 or dim % 16 or heads * dim % 32,
        )

    @property
    def projected_parts(self) -> list[int]:
        """There is no b, since a gives both the decay and beta."""
        return [self.channels, self.value_width, 0, self.value_heads]


@dataclass(frozen=True)
class DeltaPages:
    """One layer's pages, or with one more leading dimension a stack of layers."""

    shape: DeltaShape
    entries: Tensor  # [pages, PAGE_TOKENS, entry_parts]
    decays: Tensor  # [pages, PAGE_TOKENS, value_heads]
    states: Tensor  # [pages, value_heads, key_dim, value_dim]. A backend may permute each head's.

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.entries, self.decays, self.states

    def layer(self, index: int) -> "DeltaPages":
        return DeltaPages(self.shape, *(each[index] for each in self.tensors))

    def keep_paths(self, ops: CacheOps, batch: Batch, paths: Tensor) -> None:
        ops.keep_delta_paths(batch, paths, self)
