"""What multi-head latent attention keeps in the cache: each token's latent and its rotary key.

A sparse layer with an indexer also keeps that indexer's key, which has the same form.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, CacheOps, KvStack, LayerCache, PageLayout
from draftwire_engine.parallel.shards import Shard


@dataclass(frozen=True)
class LatentStack:
    entries: Tensor  # [layers, pages, 1, PAGE_TOKENS, rank + rope_dim]
    rank: int

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self.entries,)

    def layer(self, index: int) -> LayerCache:
        return LayerCache(self.entries[index], self.entries[index, ..., : self.rank])

    def keep_paths(self, ops: CacheOps, batch: Batch, paths: Tensor) -> None:
        ops.keep_paths(batch, paths, KvStack(self.entries, self.entries))


@dataclass(frozen=True)
class Latent:
    """All heads read the same entries, so each tensor-parallel rank holds all of a page."""

    rank: int
    rope_dim: int
    window = 0
    is_recurrent = False

    def sharded(self, shard: Shard) -> "Latent":
        return self

    def page_bytes(self, ops: CacheOps) -> int:
        return PAGE_TOKENS * (self.rank + self.rope_dim) * ops.kv_dtype.itemsize

    def new_stack(self, ops: CacheOps, pages: int, layers: int) -> LatentStack:
        size = layers, pages, 1, PAGE_TOKENS, self.rank + self.rope_dim
        return LatentStack(ops.new_pages(size, ops.kv_dtype), self.rank)


@dataclass(frozen=True)
class IndexedCache:
    latent: LayerCache
    index: LayerCache


@dataclass(frozen=True)
class IndexedStack:
    latent: LatentStack
    index: LatentStack

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.latent.entries, self.index.entries

    def layer(self, index: int) -> IndexedCache:
        return IndexedCache(self.latent.layer(index), self.index.layer(index))

    def keep_paths(self, ops: CacheOps, batch: Batch, paths: Tensor) -> None:
        self.latent.keep_paths(ops, batch, paths)
        self.index.keep_paths(ops, batch, paths)


@dataclass(frozen=True)
class IndexedLatent:
    latent: Latent
    index: Latent  # Its `rank` is the part of the indexer's key that is not rotated.
    window = 0
    is_recurrent = False

    def sharded(self, shard: Shard) -> "IndexedLatent":
        return self

    def page_bytes(self, ops: CacheOps) -> int:
        return self.latent.page_bytes(ops) + self.index.page_bytes(ops)

    def new_stack(self, ops: CacheOps, pages: int, layers: int) -> IndexedStack:
        parts = self.latent, self.index
        return IndexedStack(*(each.new_stack(ops, pages, layers) for each in parts))


def latent_of(layout: PageLayout | None) -> Latent | None:
    if isinstance(layout, IndexedLatent):
        return layout.latent
    return layout if isinstance(layout, Latent) else None
