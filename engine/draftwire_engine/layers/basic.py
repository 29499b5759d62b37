"""The parts that model families and draft heads are made of, on any kernel backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from draftwire_engine.batch import Batch
from draftwire_engine.config import LayerConfig, ModelConfig
from draftwire_engine.kernels.interface import Routing
from draftwire_engine.kv_layouts.pages import LayerCache
from draftwire_engine.layers.loader import Loader
from draftwire_engine.parallel.shards import Extent, Span, length
from draftwire_engine.quantization.weight import Weight


class Norm:
    def __init__(
        self, loader: Loader, name: str, config: ModelConfig, width: int = 0, offset: float = 0
    ) -> None:
        """`offset` is added to the weights. It is 1 where they are centred on zero."""
        self._ops, self._epsilon = loader.ops, config.norm_epsilon
        self._weight = loader.floats(f"{name}.weight", width or config.hidden_size) + offset

    def __call__(self, x: Tensor, delta: Tensor | None = None) -> Tensor:
        """A `delta` is first added into `x`, in place."""
        assert delta is None or x.dtype == torch.float32, "the sum would go into a copy"
        return self._ops.add_norm(x.float(), delta, self._weight, self._epsilon)


class Projection:
    """Linear modules with one input, fused. Each part is a module's name and its output size."""

    def __init__(
        self,
        loader: Loader,
        inputs: Extent,
        *parts: tuple[str, Extent],
        has_bias: bool = False,
        leading: Sequence[Weight] = (),
    ) -> None:
        """`leading` weights, which the caller has read, come before the parts and have no bias."""
        weights = [loader.weight(f"{name}.weight", width, inputs) for name, width in parts]
        self._ops, self._matrix = loader.ops, loader.pack([*leading, *weights])
        self._bias = None
        if has_bias:
            self._bias = torch.cat([loader.floats(f"{name}.bias", width) for name, width in parts])

    def __call__(self, x: Tensor) -> Tensor:
        return self._biased(self._ops.linear(x, self._matrix))

    def narrow(self, x: Tensor) -> Tensor:
        """The same, but a backend may return 16-bit values."""
        return self._biased(self._ops.narrow_linear(x, self._matrix))

    def route(self, x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """The experts that its outputs choose, and their weights."""
        return self._ops.route_linear(x, self._matrix, self._bias, routing)

    def _biased(self, out: Tensor) -> Tensor:
        if self._bias is not None:
            self._ops.add(out, self._bias)
        return out


class Linear(Projection):
    def __init__(
        self, loader: Loader, name: str, inputs: Extent, outputs: Extent, *, has_bias: bool = False
    ) -> None:
        super().__init__(loader, inputs, (name, outputs), has_bias=has_bias)

    def rows(self, indices: Tensor) -> Tensor:
        """Looks rows of the weight up, as an embedding does."""
        return self._ops.embed(self._matrix, indices)


class _SplitVocabulary(Linear):
    """Vocabulary-parallel: each rank holds some tokens' rows, and all get the whole result."""

    def __init__(self, loader: Loader, name: str, inputs: int, tokens: Span) -> None:
        super().__init__(loader, name, inputs, tokens)
        self._ranks, self._tokens = loader.ranks, tokens
        self._padding = loader.ranks.shard.width(tokens.whole) - length(tokens)

    def __call__(self, x: Tensor) -> Tensor:
        own = super().__call__(x)
        *others, last = self._ranks.stack(functional.pad(own, (0, self._padding)))
        rest = self._tokens.whole - len(others) * last.shape[1]
        return torch.cat([*others, last[:, :rest]], dim=1)

    def rows(self, indices: Tensor) -> Tensor:
        nearest = indices.clamp(self._tokens.start, self._tokens.stop - 1)
        rows = super().rows(nearest - self._tokens.start)
        return self._ranks.sum(rows.masked_fill_((nearest != indices)[:, None], 0))


def vocabulary_table(loader: Loader, name: str, width: int, vocab_size: int) -> Linear:
    """A row for each token: an embedding, or the output layer."""
    tokens = loader.ranks.shard.part(vocab_size)
    if isinstance(tokens, Span):
        return _SplitVocabulary(loader, name, width, tokens)
    return Linear(loader, name, width, tokens)


class Mlp:
    """A gated MLP. Tensor parallelism splits its intermediate size."""

    def __init__(self, loader: Loader, name: str, config: ModelConfig, layer: LayerConfig) -> None:
        hidden, inner = config.hidden_size, loader.ranks.shard.part(layer.intermediate_size)
        self._ops, self._ranks, self._activation = loader.ops, loader.ranks, config.activation
        self._gate_up = loader.matrix(
            hidden, (f"{name}.gate_proj", inner), (f"{name}.up_proj", inner)
        )
        self._down = Linear(loader, f"{name}.down_proj", inner, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ranks.sum(self.partial(x))

    def partial(self, x: Tensor) -> Tensor:
        """This rank's share of the output."""
        return self._down.narrow(self._ops.gated_linear(x, self._gate_up, self._activation))


@dataclass(frozen=True)
class AttentionStyle:
    has_bias: bool = False  # On queries, keys and values.
    has_output_bias: bool = False
    norms_heads: bool = False  # An RMSNorm on each query and key head.
    norm_offset: float = 0  # Added to those norms' weights.
    norms_values: bool = False  # One without weights on each value head. Needs `norms_heads`.
    scale: float | None = None  # It multiplies the scores, in place of 1 / sqrt(head_dim).
    has_sinks: bool = False  # A logit for each head, which takes a share of its softmax.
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
        parts = [(f"{name}.q_proj", query_width)]
        if layer.kv_source is None:
            values = "k_proj" if style.values_from_keys else "v_proj"
            parts += [(f"{name}.k_proj", kv_width), (f"{name}.{values}", kv_width)]
        self._absent_kv = 0 if layer.kv_source is None else 2 * length(kv_width)
        inputs, self._gates = inputs or config.hidden_size, None
        if style.is_gated:
            queries, gates = _queries_and_gates(loader, name, config.query_heads, dim, inputs)
            self._qkv = Projection(loader, inputs, *parts[1:], leading=[queries])
            self._gates = Projection(loader, inputs, leading=[gates])
        else:
            self._qkv = Projection(loader, inputs, *parts, has_bias=style.has_bias)
        self._out = Linear(loader, f"{name}.o_proj", query_width, config.hidden_size)
        self._out_bias = self._sinks = None
        if style.has_output_bias:
            self._out_bias = loader.floats(f"{name}.o_proj.bias", config.hidden_size)
        if style.has_sinks:
            self._sinks = loader.floats(f"{name}.sinks", shard.heads(config.query_heads, 1))
        self._rotary, self._scale = loader.rotary(layer.rope, layer.rotary_dim), style.scale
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
        if self._out_bias is not None:  # After the sum, so that it counts once.
            self._ops.add(out, self._out_bias)
        return out


def _queries_and_gates(
    loader: Loader, name: str, heads: int, dim: int, inputs: int
) -> tuple[Weight, Weight]:
    """In q_proj, each head's gates follow its query."""
    both = loader.weight(f"{name}.q_proj.weight", loader.ranks.shard.heads(heads, 2 * dim), inputs)
    outputs = torch.arange(len(both)).view(-1, 2, dim)
    return both[outputs[:, 0].flatten()], both[outputs[:, 1].flatten()]


def _head_norms(
    loader: Loader, name: str, config: ModelConfig, layer: LayerConfig, style: AttentionStyle
) -> Tensor:
    """A row of weights for each head that is normed."""
    query_heads, kv_heads = map(loader.ranks.shard.width, (config.query_heads, layer.kv.heads))
    dim = layer.kv.head_dim
    rows = [loader.floats(f"{name}.q_norm.weight", dim) + style.norm_offset] * query_heads
    if layer.kv_source is None:
        rows += [loader.floats(f"{name}.k_norm.weight", dim) + style.norm_offset] * kv_heads
        rows += [torch.ones_like(rows[0])] * kv_heads * style.norms_values
    return torch.stack(rows)


class Block:
    """A Llama layer. The caller runs its attention, since draft heads vary in its input."""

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
        """Adds `attended` into `residual`, and returns the MLP's output, not yet added."""
        return self._mlp(self._mlp_norm(residual, attended))

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer, from its input and its attention's output. Overwrites `x`."""
        delta = self.feed_forward(x, attended)
        return x + delta
