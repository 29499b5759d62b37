"""DeepSeek's multi-head latent attention (MLA), always in its absorbed form.

The cache holds one entry for a token: its latent, and then its rotary key. `kv_b_proj` would expand
the latent into each head's key and value. Instead its key half is applied to the queries, and its
value half to what they attend to. Prompts use that form too, since the other has different bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.kv_layouts.latent import latent_of
from draftwire_engine.kv_layouts.pages import LayerCache
from draftwire_engine.layers.linear import Linear, ModuleWeight, load_linear, read_module
from draftwire_engine.layers.loader import Loader
from draftwire_engine.quantization.weight import MIN_GROUP, Code, Factor, QuantizedWeight, Weight

# The layer's two inner norms use this, as transformers and DeepSeek's code ignore rms_norm_eps.
_EPSILON = 1e-6
_FP8_BLOCK = 128


@dataclass(frozen=True)
class LatentStyle:
    query_rank: int | None  # It is None if one matrix makes the queries.
    nope_dim: int  # This much of a query or key head is not rotated.
    value_dim: int
    scale: float
    interleaves: bool  # Rotary pairs are neighbours, and otherwise half of rope_dim apart.


def rotary_order(rope_dim: int, *, interleaves: bool) -> Tensor:
    """Puts rotary pairs half of `rope_dim` apart, as the kernels take them. Queries and keys are
    reordered alike, which leaves their products as they were."""
    dims = torch.arange(rope_dim)
    return torch.cat([dims[::2], dims[1::2]]) if interleaves else dims


class LatentAttention:
    """Tensor parallelism splits its heads."""

    def __init__(
        self, loader: Loader, name: str, config: ModelConfig, layer: LayerConfig, style: LatentStyle
    ) -> None:
        pages = latent_of(layer.pages)
        assert pages
        self._ops, self._ranks, self._scale = loader.ops, loader.ranks, style.scale
        rank, rope_dim, nope_dim = pages.rank, pages.rope_dim, style.nope_dim
        hidden, shard = config.hidden_size, loader.ranks.shard
        heads = shard.width(config.query_heads)
        self._rotary = loader.rotary(layer.rope, rope_dim)
        pairs = rotary_order(rope_dim, interleaves=style.interleaves)

        def by_head(module: str, dim: int, inputs: int) -> tuple[ModuleWeight, Tensor]:
            """Returns a weight, and the index of each head's outputs in it: [heads, dim]."""
            outputs = shard.heads(config.query_heads, dim)
            weight = read_module(loader, f"{name}.{module}", inputs, outputs)
            return weight, torch.arange(heads * dim).view(heads, dim)

        weight = read_module(loader, f"{name}.kv_a_proj_with_mqa", hidden, rank + rope_dim)
        self._kv = Linear(loader, weight[torch.cat([torch.arange(rank), rank + pairs])])
        self._kv_norm = loader.floats(f"{name}.kv_a_layernorm.weight", rank)[None]

        self._query_down = None
        if style.query_rank:
            self._query_down = load_linear(loader, f"{name}.q_a_proj", hidden, style.query_rank)
            self._query_norm = loader.floats(f"{name}.q_a_layernorm.weight", style.query_rank)[None]
        module = "q_b_proj" if style.query_rank else "q_proj"
        weight, outputs = by_head(module, nope_dim + rope_dim, style.query_rank or hidden)
        self._nope_queries = Linear(loader, weight[outputs[:, :nope_dim].flatten()])
        self._rope_queries = Linear(loader, weight[outputs[:, nope_dim + pairs].flatten()])

        weight, outputs = by_head("kv_b_proj", nope_dim + style.value_dim, rank)
        kv_b = weight.weight  # It is applied head by head, so it is no Linear.
        keys = _transposed_heads(kv_b[outputs[:, :nope_dim].flatten()], nope_dim)
        self._keys = loader.pack_experts(heads, lambda head: [keys[head]])
        self._values = loader.pack_experts(heads, lambda head: [kv_b[outputs[head, nope_dim:]]])
        attended = shard.heads(config.query_heads, style.value_dim)
        self._out = load_linear(loader, f"{name}.o_proj", attended, hidden)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        queries = self._store_and_query(x, self._query_latent(x), batch, cache)
        return self._output(self._ops.attend(queries, batch, cache, scale=self._scale))

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> None:
        """Writes the rows' cache entries, without attending."""
        kv = self._compress(x)
        self._ops.rotate_and_store_latent(kv, kv[:, :0], kv[:, :0], self._rotary, batch, cache)

    def _query_latent(self, x: Tensor) -> Tensor:
        if self._query_down:
            x = self._query_down.narrow(x)
            self._ops.norm_heads(x, self._query_norm, _EPSILON)
        return x

    def _store_and_query(
        self, x: Tensor, query_latent: Tensor, batch: Batch, cache: LayerCache
    ) -> Tensor:
        ops, kv = self._ops, self._compress(x)
        absorbed = ops.head_linear(self._nope_queries.narrow(query_latent), self._keys)
        rope = self._rope_queries.narrow(query_latent)
        return ops.rotate_and_store_latent(kv, absorbed, rope, self._rotary, batch, cache)

    def _output(self, attended: Tensor) -> Tensor:
        return self._ranks.sum(self._out.narrow(self._ops.head_linear(attended, self._values)))

    def _compress(self, x: Tensor) -> Tensor:
        kv = self._kv.narrow(x)
        self._ops.norm_heads(kv, self._kv_norm, _EPSILON)
        return kv


def _transposed_heads(weight: Weight, dim: int) -> Sequence[Weight]:
    """[heads * dim, inputs] -> a matrix [inputs, dim] for each head, with the same values.

    FP8 in blocks stays packed. Other formats' scales run along one axis only, so they go to f32.
    """
    heads = [weight[first : first + dim] for first in range(0, len(weight), dim)]
    if isinstance(weight, QuantizedWeight) and (group := _outputs_per_block(weight, dim)):
        return [_transposed_blocks(each, group) for each in heads]  # type: ignore[arg-type]
    return [(each if isinstance(each, Tensor) else each.float()).T for each in heads]


def _outputs_per_block(weight: QuantizedWeight, dim: int) -> int:
    """Returns how many of a head's outputs in a row share their scales, or zero if too few."""
    group = _FP8_BLOCK if weight.code is Code.E4M3 and weight.order is None else 0
    while group >= MIN_GROUP:
        if not dim % group:
            blocks = [values.float().unflatten(0, (-1, group)) for values, _ in weight.scales]
            if all(each.is_meta or bool((each == each[:, :1]).all()) for each in blocks):
                return group
        group //= 2
    return 0


def _transposed_blocks(weight: QuantizedWeight, group: int) -> QuantizedWeight:
    inputs = torch.arange(weight.codes.shape[1])
    scales = (Factor(values[::group].T[inputs // size], group) for values, size in weight.scales)
    return replace(weight, codes=weight.codes.T, scales=tuple(scales))
