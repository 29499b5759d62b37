"""Grouped-query attention over the paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from draftwire_engine.batch import Batch
from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.kv_layouts.pages import LayerCache
from draftwire_engine.layers.linear import (
    Linear,
    ModuleWeight,
    load_linear,
    read_fused_module,
    read_module,
)
from draftwire_engine.layers.loader import Loader
from draftwire_engine.layers.rotary import NO_ROPE
from draftwire_engine.parallel.shards import length


@dataclass(frozen=True)
class AttentionStyle:
    """The ways in which families' attention differs from Llama's."""

    has_bias: bool = False  # Queries, keys and values have a bias.
    has_output_bias: bool = False
    is_fused: bool = False  # The checkpoint stores q, k and v as one module, qkv_proj.
    norms_heads: bool = False  # Each query and key head goes through an RMSNorm.
    norm_offset: float = 0  # It is added to the weights of those norms.
    norms_values: bool = False  # With `norms_heads`, value heads are normed too, without weights.
    scale: float | None = None  # It multiplies the scores, in place of 1 / sqrt(head_dim).
    has_sinks: bool = False  # Each head has a learned logit that takes a share of its softmax.
    values_from_keys: bool = False  # k_proj makes the values too.
    is_gated: bool = False  # q_proj also makes gates, whose sigmoid multiplies the heads' output.


class Attention:
    """Tensor parallelism splits its heads."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        config: ModelConfig,
        layer: LayerConfig,
        style: AttentionStyle,
        inputs: int = 0,
    ) -> None:
        self._ops, self._epsilon, self._window = loader.ops, config.norm_epsilon, layer.window
        self._ranks, shard, dim = loader.ranks, loader.ranks.shard, layer.kv.head_dim
        query_width, kv_width = shard.heads(config.query_heads, dim), shard.heads(*layer.kv)
        self._absent_kv = 0 if layer.kv_source is None else 2 * length(kv_width)
        inputs, self._gates = inputs or config.hidden_size, None
        if style.is_fused:
            widths = query_width, kv_width, kv_width
            parts = read_fused_module(loader, f"{name}.qkv_proj", inputs, *widths)
        else:
            if style.is_gated:
                queries, gates = _queries_and_gates(loader, name, config.query_heads, dim, inputs)
                self._gates = Linear(loader, gates)
            else:
                queries = read_module(loader, f"{name}.q_proj", inputs, query_width)
            kv = () if self._absent_kv else "kk" if style.values_from_keys else "kv"
            parts = [queries]
            parts += [read_module(loader, f"{name}.{x}_proj", inputs, kv_width) for x in kv]
        self._qkv = Linear(loader, *parts, has_bias=style.has_bias)
        self._out = load_linear(loader, f"{name}.o_proj", query_width, config.hidden_size)
        self._out_bias = self._sinks = None
        if style.has_output_bias:
            self._out_bias = loader.floats(f"{name}.o_proj.bias", config.hidden_size)
        if style.has_sinks:
            self._sinks = loader.floats(f"{name}.sinks", shard.heads(config.query_heads, 1))
        rotary_dim = 2 if layer.rope == NO_ROPE else layer.rotary_dim
        self._rotary, self._scale = loader.rotary(layer.rope, rotary_dim), style.scale
        self._head_norms = None
        if style.norms_heads:
            self._head_norms = _head_norms(loader, name, config, layer, style)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        gates = self._gates.narrow(x) if self._gates else None
        return self.attend(self.store(x, batch, cache), batch, cache, gates)

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Writes the rows' KV, if the layer has its own, and returns their queries."""
        qkv = self._qkv.narrow(x)
        self._norm(qkv)
        if self._window:
            batch = batch.windowed
        if self._absent_kv:
            qkv = functional.pad(qkv, (0, self._absent_kv))
            batch = batch.without_slots
        return self._ops.rotate_and_store(qkv, self._rotary, batch, cache)

    def _norm(self, qkv: Tensor) -> None:
        if self._head_norms is not None:
            self._ops.norm_heads(qkv, self._head_norms, self._epsilon)

    def attend(
        self, queries: Tensor, batch: Batch, cache: LayerCache, gates: Tensor | None = None
    ) -> Tensor:
        if self._window:
            batch = batch.windowed
        attended = self._ops.attend(
            queries, batch, cache, self._window, sinks=self._sinks, scale=self._scale
        )
        if gates is not None:
            self._ops.multiply_by_sigmoid(attended, gates)
        out = self._ranks.sum(self._out.narrow(attended))
        if self._out_bias is not None:  # It is added after the ranks' sum, to count once.
            self._ops.add(out, self._out_bias)
        return out


def _queries_and_gates(
    loader: Loader, name: str, heads: int, dim: int, inputs: int
) -> tuple[ModuleWeight, ModuleWeight]:
    """In q_proj, each head's gates follow its query."""
    both = read_module(loader, f"{name}.q_proj", inputs, loader.ranks.shard.heads(heads, 2 * dim))
    outputs = torch.arange(len(both)).view(-1, 2, dim)
    return both[outputs[:, 0].flatten()], both[outputs[:, 1].flatten()]


def _head_norms(
    loader: Loader, name: str, config: ModelConfig, layer: LayerConfig, style: AttentionStyle
) -> Tensor:
    """Returns a row of weights for each head that is normed."""
    query_heads, kv_heads = map(loader.ranks.shard.width, (config.query_heads, layer.kv.heads))
    dim = layer.kv.head_dim
    rows = [loader.floats(f"{name}.q_norm.weight", dim) + style.norm_offset] * query_heads
    if layer.kv_source is None:
        rows += [loader.floats(f"{name}.k_norm.weight", dim) + style.norm_offset] * kv_heads
        rows += [torch.ones_like(rows[0])] * kv_heads * style.norms_values
    return torch.stack(rows)
