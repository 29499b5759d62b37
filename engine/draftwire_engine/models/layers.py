"""The parts that every family and every drafter's head is made of, on any kernel backend."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from draftwire_engine.batch import NO_SLOT, Batch
from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.loader import Loader
from draftwire_engine.pages import LayerCache


class Norm:
    def __init__(self, loader: Loader, name: str, config: ModelConfig, width: int = 0) -> None:
        self._ops, self._epsilon = loader.ops, config.norm_epsilon
        self._weight = loader.floats(f"{name}.weight", width or config.hidden_size)

    def __call__(self, x: Tensor, delta: Tensor | None = None) -> Tensor:
        """A `delta` is first added into `x`, in place."""
        return self._ops.add_norm(x.float(), delta, self._weight, self._epsilon)


class Linear:
    def __init__(
        self, loader: Loader, name: str, inputs: int, outputs: int, *, has_bias: bool = False
    ) -> None:
        self._ops, self._matrix = loader.ops, loader.matrix(inputs, (name, outputs))
        self._bias = loader.floats(f"{name}.bias", outputs) if has_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        out = self._ops.linear(x, self._matrix)
        if self._bias is not None:
            self._ops.add(out, self._bias)
        return out

    def rows(self, indices: Tensor) -> Tensor:
        """As an embedding."""
        return self._ops.embed(self._matrix, indices)


class Mlp:
    def __init__(self, loader: Loader, name: str, config: ModelConfig, layer: LayerConfig) -> None:
        hidden, inner = config.hidden_size, layer.intermediate_size
        self._ops, self._activation = loader.ops, config.activation
        self._gate_up = loader.matrix(
            hidden, (f"{name}.gate_proj", inner), (f"{name}.up_proj", inner)
        )
        self._down = Linear(loader, f"{name}.down_proj", inner, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._ops.gated(self._ops.linear(x, self._gate_up), self._activation))


@dataclass(frozen=True)
class AttentionStyle:
    has_bias: bool = False  # On queries, keys and values.
    norms_heads: bool = False  # Those of queries and keys.
    norms_values: bool = False  # Without weights. It needs `norms_heads`, as does `is_unscaled`.
    is_unscaled: bool = False  # Scores are not divided by the root of the head's size.
    values_from_keys: bool = False  # One projection makes both.


class Attention:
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
        dim = layer.kv.head_dim
        query_width, kv_width = config.query_heads * dim, layer.kv.heads * dim
        parts = [(f"{name}.q_proj", query_width)]
        if layer.kv_source is None:
            values = "k_proj" if style.values_from_keys else "v_proj"
            parts += [(f"{name}.k_proj", kv_width), (f"{name}.{values}", kv_width)]
        self._absent_kv = 0 if layer.kv_source is None else 2 * kv_width
        self._qkv = loader.matrix(inputs or config.hidden_size, *parts)
        self._out = Linear(loader, f"{name}.o_proj", query_width, config.hidden_size)
        self._rotary = loader.rotary(layer.rope, dim)
        self._bias = self._head_norms = None
        if style.has_bias:
            self._bias = torch.cat([loader.floats(f"{part}.bias", width) for part, width in parts])
        if style.norms_heads:
            self._head_norms = _head_norms(loader, name, config, layer, style)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self.attend(self.store(x, batch, cache), batch, cache)

    def store(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Writes the rows' KV, if the layer has its own, and returns their queries."""
        qkv = self._ops.linear(x, self._qkv)
        if self._bias is not None:
            self._ops.add(qkv, self._bias)
        if self._head_norms is not None:
            self._ops.norm_heads(qkv, self._head_norms, self._epsilon)
        if self._absent_kv:
            qkv = functional.pad(qkv, (0, self._absent_kv))
            batch = replace(batch, slots=torch.full_like(batch.slots, NO_SLOT))
        return self._ops.rotate_and_store(qkv, self._rotary, batch, cache)

    def attend(self, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self._out(self._ops.attend(queries, batch, cache, self._window))


def _head_norms(
    loader: Loader, name: str, config: ModelConfig, layer: LayerConfig, style: AttentionStyle
) -> Tensor:
    """A row of weights for each head that is normed."""
    kv_heads, dim = layer.kv
    # The kernels always scale, so the queries undo it.
    gain = math.sqrt(dim) if style.is_unscaled else 1
    rows = [loader.floats(f"{name}.q_norm.weight", dim) * gain] * config.query_heads
    if layer.kv_source is None:
        rows += [loader.floats(f"{name}.k_norm.weight", dim)] * kv_heads
        rows += [torch.ones_like(rows[0])] * kv_heads * style.norms_values
    return torch.stack(rows)


class Block:
    """A Llama layer. Its caller runs the attention, as heads feed that in their own ways."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        config: ModelConfig,
        layer: LayerConfig,
        style: AttentionStyle,
        attention_inputs: int = 0,
    ) -> None:
        self.attention = Attention(
            loader, f"{name}.self_attn", config, layer, style, attention_inputs
        )
        self._mlp_norm = Norm(loader, f"{name}.post_attention_layernorm", config)
        self._mlp = Mlp(loader, f"{name}.mlp", config, layer)

    def feed_forward(self, residual: Tensor, attended: Tensor) -> Tensor:
        """Adds `attended` into `residual`, and returns what is still to be added."""
        return self._mlp(self._mlp_norm(residual, attended))
