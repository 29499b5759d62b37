"""DeepSeek's sparse attention (DSA): latent attention over the tokens that an indexer scores best.

The lightning indexer has a few small heads, which share one cached key for each token. Its
published kernels round queries and keys to FP8 after a Hadamard transform. That transform changes
no product, so it is left out along with the rounding, as in transformers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.kv_layouts.latent import IndexedCache, IndexedLatent
from draftwire_engine.kv_layouts.pages import LayerCache
from draftwire_engine.layers.latent_attention import LatentAttention, LatentStyle, rotary_order
from draftwire_engine.layers.linear import Linear, load_linear, read_module
from draftwire_engine.layers.loader import Loader, PassState

_EPSILON = 1e-6


class Indexer:
    """Every rank runs all of it, and so chooses the same tokens.

    A head's rotated dimensions come first in the checkpoint. They are moved to its end, which gives
    queries and keys the form of latent attention's.
    """

    def __init__(
        self, loader: Loader, name: str, config: ModelConfig, layer: LayerConfig, query_rank: int
    ) -> None:
        assert layer.indexer
        assert isinstance(layer.pages, IndexedLatent)
        heads, dim = layer.indexer.heads, layer.indexer.head_dim
        self._ops, self._top_k, keys = loader.ops, layer.indexer.top_k, layer.pages.index
        self._rotary = loader.rotary(layer.rope, keys.rope_dim)
        rotated = rotary_order(keys.rope_dim, interleaves=layer.indexer.interleaves)
        others = torch.arange(keys.rope_dim, dim)

        weight = read_module(loader, f"{name}.wq_b", query_rank, heads * dim)
        outputs = torch.arange(heads * dim).view(heads, dim)
        self._nope_queries = Linear(loader, weight[outputs[:, others].flatten()])
        self._rope_queries = Linear(loader, weight[outputs[:, rotated].flatten()])
        order, hidden = torch.cat([others, rotated]), config.hidden_size
        self._keys = Linear(loader, read_module(loader, f"{name}.wk", hidden, dim)[order])
        self._norm = loader.floats(f"{name}.k_norm.weight", dim)[order]
        self._bias = loader.floats(f"{name}.k_norm.bias", dim)[order]
        self._weights = load_linear(loader, f"{name}.weights_proj", hidden, heads)

    def __call__(self, x: Tensor, query_latent: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Returns each row's slots. The scores' constant factors would not change their order."""
        parts = self._nope_queries.narrow(query_latent), self._rope_queries.narrow(query_latent)
        queries = self._ops.rotate_and_store_latent(
            self._key(x), *parts, self._rotary, batch, cache
        )
        return self._ops.select_tokens(queries, self._weights(x), batch, cache, self._top_k)

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> None:
        key = self._key(x)
        self._ops.rotate_and_store_latent(key, key[:, :0], key[:, :0], self._rotary, batch, cache)

    def _key(self, x: Tensor) -> Tensor:
        key = self._keys.narrow(x)
        self._ops.layer_norm(key, self._norm, self._bias, _EPSILON)
        return key


@dataclass
class Selection(PassState):
    """It carries a pass's slots from a layer with an indexer to the layers that share it."""

    slots: Tensor | None = None


class SparseAttention(LatentAttention):
    """Given a cache without an indexer's keys, it attends to the slots in `selection`."""

    def __init__(
        self, loader: Loader, name: str, config: ModelConfig, layer: LayerConfig, style: LatentStyle
    ) -> None:
        super().__init__(loader, name, config, layer, style)
        self.selection = Selection()
        if isinstance(layer.pages, IndexedLatent):
            assert style.query_rank
            self._indexer = Indexer(loader, f"{name}.indexer", config, layer, style.query_rank)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache | IndexedCache) -> Tensor:
        query_latent = self._query_latent(x)
        if isinstance(cache, IndexedCache):
            self.selection.slots = self._indexer(x, query_latent, batch, cache.index)
            cache = cache.latent
        assert self.selection.slots is not None
        queries = self._store_and_query(x, query_latent, batch, cache)
        attended = self._ops.attend_selected(queries, self.selection.slots, cache, self._scale)
        return self._output(attended)

    def store(self, x: Tensor, batch: Batch, cache: LayerCache | IndexedCache) -> None:
        if isinstance(cache, IndexedCache):
            self._indexer.store(x, batch, cache.index)
            cache = cache.latent
        super().store(x, batch, cache)
