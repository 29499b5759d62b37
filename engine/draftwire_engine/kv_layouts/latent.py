"""What multi-head latent attention keeps in the cache: each token's latent and its rotary key."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS, CacheOps, KvStack, LayerCache
from draftwire_engine.parallel.shards import Shard
from draftwire_engine.unsupported import refuse_if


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

    def __post_init__(self) -> None:
        """The kernels assume these limits without checking them."""
        refuse_if(f"kv_lora_rank {self.rank}", self.rank not in (32, 64, 128, 256, 512))
        refuse_if(f"qk_rope_head_dim {self.rope_dim}", self.rope_dim not in (16, 32, 64))

    def sharded(self, shard: Shard) -> "Latent":
        return self

    def page_bytes(self, ops: CacheOps) -> int:
        return PAGE_TOKENS * (self.rank + self.rope_dim) * ops.kv_dtype.itemsize

    def new_stack(self, ops: CacheOps, pages: int, layers: int) -> LatentStack:
        size = layers, pages, 1, PAGE_TOKENS, self.rank + self.rope_dim
        return LatentStack(ops.new_pages(size, ops.kv_dtype), self.rank)
