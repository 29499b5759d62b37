"""Gemma 4's text model.

Between kernels it uses torch's elementwise sums and products, which are batch-invariant.
"""

import math

import torch
from torch import Tensor

from draftwire_engine.batch import Batch
from draftwire_engine.config import LayerConfig, ModelConfig, MoeConfig
from draftwire_engine.kernels.interface import AuxLayers, Routing
from draftwire_engine.kv_layouts.pages import KvCache, KvShape, LayerCache
from draftwire_engine.layers.basic import (
    Attention,
    AttentionStyle,
    Linear,
    Mlp,
    Norm,
    vocabulary_table,
)
from draftwire_engine.layers.experts import MoeLayout, RoutedExperts, Router, load_experts
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models.family import Family, Model
from draftwire_engine.models.hf_config import model_config, windows_by_type
from draftwire_engine.unsupported import refuse_if


class Gemma4(Family):
    def _configure(self) -> ModelConfig:
        source, layers = self.source, []
        moe = None
        if getattr(source, "enable_moe_block", False):
            moe = MoeConfig(source.num_experts, source.top_k_experts, source.moe_intermediate_size)
        refuse_if("bidirectional attention", source.use_bidirectional_attention == "all")
        is_short = self.layer_input_width and source.vocab_size_per_layer_input < source.vocab_size
        refuse_if("per-layer inputs for only some tokens", is_short)
        for index, window in enumerate(windows_by_type(source)):
            kind, own = source.layer_types[index], source.per_layer_config[index]
            is_sharing = index >= source.num_hidden_layers - source.num_kv_shared_layers
            widening = 2 if is_sharing and source.use_double_wide_mlp else 1
            layer = LayerConfig(
                KvShape(own.num_key_value_heads, own.head_dim),
                source.intermediate_size * widening,
                dict(source.rope_parameters[kind]),
                window,
                self.last_layer_with_kv(kind) if is_sharing else None,
                moe=moe,
            )
            layers.append(layer)
        return model_config(source, layers)

    def last_layer_with_kv(self, kind: str) -> int:
        owners = self.source.num_hidden_layers - self.source.num_kv_shared_layers
        return max(index for index in range(owners) if self.source.layer_types[index] == kind)

    def build(self, loader: Loader) -> Model:
        return _Decoder(self, loader)

    @property
    def unneeded(self) -> str:
        """Layers that share KV are published with key and value weights that nothing reads."""
        layers = enumerate(self.config.layers)
        sharing = "|".join(str(index) for index, each in layers if each.kv_source is not None)
        return rf"{super().unneeded}|\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\.weight$"

    @property
    def layer_input_width(self) -> int:
        """The size of a per-layer input. The Unified models differ only in having none."""
        return getattr(self.source, "hidden_size_per_layer_input", 0)

    @property
    def embedding_scale(self) -> float:
        return _root(self.config.hidden_size, self.config.dtype)


class MultimodalGemma4(Gemma4):
    """Only its text model is read."""

    prefix = "model.language_model"

    @property
    def unneeded(self) -> str:
        towers = "vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder"
        return rf"{super().unneeded}|^model\.({towers})\."


def _root(size: int, dtype: torch.dtype) -> float:
    """Rounded to the weights' type, as transformers does."""
    return torch.tensor(math.sqrt(size), dtype=dtype).item()


class _Experts:
    """They run beside the dense MLP. Each of the two has norms of its own."""

    def __init__(self, loader: Loader, name: str, config: ModelConfig, moe: MoeConfig) -> None:
        self._ops, self._ranks, self._epsilon = loader.ops, loader.ranks, config.norm_epsilon
        hidden = config.hidden_size
        self._router_norm = loader.floats(f"{name}.router.scale", hidden) * hidden**-0.5
        routing = Routing(moe.top_k, loader.floats(f"{name}.router.per_expert_scale", moe.experts))
        self._router = Router(loader, f"{name}.router.proj", hidden, routing)
        self._experts = RoutedExperts(loader, load_experts(loader, name, config, moe, MoeLayout()))
        self._before = Norm(loader, f"{name}.pre_feedforward_layernorm_2", config)
        self._after = Norm(loader, f"{name}.post_feedforward_layernorm_2", config)
        self._after_dense = Norm(loader, f"{name}.post_feedforward_layernorm_1", config)

    def __call__(self, x: Tensor, dense: Tensor) -> Tensor:
        chosen = self._router(self._ops.add_norm(x, None, self._router_norm, self._epsilon))
        routed = self._experts(self._before(x), *chosen)
        return self._after_dense(dense).float() + self._after(self._ranks.sum(routed))


class GemmaLayer:
    def __init__(
        self, loader: Loader, name: str, family: Gemma4, index: int, attention_inputs: int = 0
    ) -> None:
        config = family.config
        layer, hidden = config.layers[index], config.hidden_size
        k_eq_v = family.source.attention_k_eq_v and not layer.window
        style = AttentionStyle(
            norms_heads=True, norms_values=True, scale=1.0, values_from_keys=k_eq_v
        )
        self._ops, self._activation = loader.ops, config.activation
        self.attention = Attention(
            loader, f"{name}.self_attn", config, layer, style, attention_inputs
        )
        self._mlp = Mlp(loader, f"{name}.mlp", config, layer)
        self._experts = _Experts(loader, name, config, layer.moe) if layer.moe else None
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            Norm(loader, f"{name}.{part}_layernorm", config)
            for part in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._scale = loader.floats(f"{name}.layer_scalar", 1)
        if width := family.layer_input_width:
            self._input_gate = Linear(loader, f"{name}.per_layer_input_gate", hidden, width)
            self._input_projection = Linear(loader, f"{name}.per_layer_projection", width, hidden)
            self._after_input = Norm(loader, f"{name}.post_per_layer_input_norm", config)

    def __call__(
        self, x: Tensor, batch: Batch, cache: LayerCache, layer_input: Tensor | None = None
    ) -> Tensor:
        return self.finish(x, self.attention(self._before_attention(x), batch, cache), layer_input)

    def finish(self, x: Tensor, attended: Tensor, layer_input: Tensor | None = None) -> Tensor:
        """The rest of the layer, from its input and its attention's output."""
        x = x + self._after_attention(attended)
        dense = self._mlp(self._before_mlp(x))
        x += self._after_mlp(self._experts(x, dense) if self._experts else dense)
        if layer_input is not None:
            gate_up = torch.cat([self._input_gate(x), layer_input], dim=1)
            x += self._after_input(
                self._input_projection(self._ops.gated(gate_up, self._activation))
            )
        return x.mul_(self._scale)


class _LayerInputs:
    """Each layer's own embedding of a token, mixed with a projection of the common one."""

    def __init__(self, loader: Loader, family: Gemma4) -> None:
        config, prefix, source = family.config, family.prefix, family.source
        width, self._layers = family.layer_input_width, len(config.layers)
        self._table = vocabulary_table(
            loader,
            f"{prefix}.embed_tokens_per_layer",
            self._layers * width,
            source.vocab_size_per_layer_input,
        )
        self._projection = Linear(
            loader, f"{prefix}.per_layer_model_projection", config.hidden_size, self._layers * width
        )
        self._norm = Norm(loader, f"{prefix}.per_layer_projection_norm", config, width)
        self._table_scale, self._projection_scale = (
            _root(width, config.dtype),
            config.hidden_size**-0.5,
        )

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> tuple[Tensor, ...]:
        own = self._table.rows(token_ids) * self._table_scale
        projected = self._projection(embedded) * self._projection_scale
        normed = self._norm(projected.view(len(own) * self._layers, -1)).view_as(own)
        return ((own + normed) * 2**-0.5).chunk(self._layers, dim=1)


class _Decoder(Model):
    def __init__(self, family: Gemma4, loader: Loader) -> None:
        self._ops, self._config, self._scale = loader.ops, family.config, family.embedding_scale
        self._embedding = family.load_embedding(loader)
        self._output = family.load_output(loader, self._embedding)
        self._final_norm = Norm(loader, f"{family.prefix}.norm", family.config)
        self._layers = [
            GemmaLayer(loader, f"{family.prefix}.layers.{index}", family, index)
            for index in range(len(family.config.layers))
        ]
        has_inputs = family.layer_input_width
        self._layer_inputs = _LayerInputs(loader, family) if has_inputs else None

    def forward(
        self, batch: Batch, cache: KvCache, aux_layers: AuxLayers
    ) -> tuple[Tensor, list[Tensor]]:
        x, states = self._embedding.rows(batch.token_ids) * self._scale, []
        inputs = self._layer_inputs(batch.token_ids, x) if self._layer_inputs else None
        for index, layer in enumerate(self._layers):
            if index in aux_layers:
                states.append(x)
            source = self._config.layers[index].kv_source
            kv = cache.layers[index if source is None else source]
            x = layer(x, batch, kv, inputs[index] if inputs else None)
        final = self._final_norm(x)
        logits = self._output(final.index_select(0, batch.output_rows))
        if cap := self._config.logit_cap:
            self._ops.soft_cap(logits, float(cap))
        return logits, [*states, final][: len(aux_layers)]
